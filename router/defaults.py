"""What a request gets for the sampling fields that it leaves unset: the flags' values, else the checkpoint's."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pd.checkpoint.files import ModelFiles
from pd.config import RoutingSettings
from pd.errors import StartupError
from pd.textfiles import read_json
from wire.messages import Sampling

TUNING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_FILE = "generation_config.json"


@dataclass(frozen=True)
class Defaults:
    tuning: dict[str, float]
    max_tokens: int | None


def load_defaults(settings: RoutingSettings, files: ModelFiles) -> Defaults:
    stored = _read(settings.generation_config, files)
    values: dict[str, Any] = {name: stored.get(name) for name in TUNING} | {"max_tokens": stored.get("max_new_tokens")}
    values["top_k"] = 0 if values["top_k"] == -1 else values["top_k"]
    for name in values:
        if (flagged := getattr(settings, f"default_{name}")) is not None:
            values[name] = flagged

    given = {name: value for name, value in values.items() if value is not None}
    try:
        checked = Sampling(**{"seed": 0, "max_tokens": 1} | given)
    except ValidationError as error:
        first = error.errors()[0]
        raise StartupError(f"{_FILE}: {first['loc'][0]} is {first['input']!r:.80}: {first['msg']}") from error
    tuning = {name: getattr(checked, name) for name in TUNING if name in given}
    return Defaults(tuning, checked.max_tokens if "max_tokens" in given else None)


def _read(setting: str, files: ModelFiles) -> dict[str, Any]:
    if setting == "auto":
        return files.optional_json(_FILE)
    if setting in ("none", "vllm"):
        return {}
    return read_json(Path(setting) / _FILE if Path(setting).is_dir() else Path(setting))
