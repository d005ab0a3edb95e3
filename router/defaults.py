"""What a request gets for the sampling fields that it leaves unset: the flags' values, else the checkpoint's."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pd.checkpoint.files import GENERATION_CONFIG, ModelFiles
from pd.config import RoutingSettings
from pd.errors import StartupError
from pd.textfiles import read_json
from wire.messages import SamplingParams

OVERRIDABLE_SAMPLING_FIELDS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)

_UNSUPPORTED: dict[str, object] = {
    "num_beams": 1,
    "penalty_alpha": 0,
    "dola_layers": None,
    "guidance_scale": 1,
    "typical_p": 1,
    "top_h": None,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "exponential_decay_length_penalty": None,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "sequence_bias": [],
    "bad_words_ids": [],
    "force_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "stop_strings": [],
    "token_healing": False,
    "watermarking_config": None,
}
"""The keys that would change transformers' replies, each with the value at which it does nothing."""


@dataclass(frozen=True)
class SamplingDefaults:
    sampling: dict[str, float]
    max_tokens: int | None


def load_defaults(settings: RoutingSettings, files: ModelFiles) -> SamplingDefaults:
    file, stored = _read(settings.generation_config, files)
    for name, neutral in _UNSUPPORTED.items():
        if stored.get(name) not in (None, neutral):
            advice = "remove it, or start with --generation-config none and set the --default-* flags"
            raise StartupError(f"{file}: {name} = {stored[name]!r:.80} is not supported; {advice}")

    values: dict[str, Any] = {name: stored.get(name) for name in OVERRIDABLE_SAMPLING_FIELDS} | {
        "max_tokens": stored.get("max_new_tokens")
    }
    values["top_k"] = 0 if values["top_k"] == -1 else values["top_k"]
    if stored.get("do_sample") is False:
        values["temperature"] = 0
    for name in values:
        if (flagged := getattr(settings, f"default_{name}")) is not None:
            values[name] = flagged

    given = {name: value for name, value in values.items() if value is not None}
    try:
        checked = SamplingParams(**{"seed": 0, "max_tokens": 1} | given)
    except ValidationError as error:
        first = error.errors()[0]
        raise StartupError(f"{file}: {first['loc'][0]} is {first['input']!r:.80}: {first['msg']}") from error
    tuning = {name: getattr(checked, name) for name in OVERRIDABLE_SAMPLING_FIELDS if name in given}
    return SamplingDefaults(tuning, checked.max_tokens if "max_tokens" in given else None)


def _read(setting: str, files: ModelFiles) -> tuple[str, dict[str, Any]]:
    """The file's name, and its fields. Like transformers, this turns to config.json if there is no other."""
    if setting in ("none", "vllm"):
        return setting, {}
    if setting != "auto":
        path = Path(setting) / GENERATION_CONFIG if Path(setting).is_dir() else Path(setting)
        return str(path), read_json(path)
    if files.optional(GENERATION_CONFIG) is not None:
        return GENERATION_CONFIG, files.optional_json(GENERATION_CONFIG)

    config = files.config()
    nested = config.get("text_config")
    fields = (nested if isinstance(nested, dict) else {}) | {k: v for k, v in config.items() if v is not None}
    fields.pop("do_sample", None)  # Older transformers wrote its default, false, into configs that never chose it.
    return "config.json", fields
