"""The table of model families."""

from typing import Any

from pydantic import ValidationError

from pd.errors import StartupError
from pd.models.base import ModelConfig
from pd.models.llama import LlamaConfig

FAMILIES: dict[str, type[ModelConfig]] = {"llama": LlamaConfig}


def parse_config(fields: dict[str, Any]) -> ModelConfig:
    model_type = fields.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise StartupError(f"the architecture {model_type!r} is not supported; pd serves {', '.join(FAMILIES)}")

    try:
        return FAMILIES[model_type].model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        name = ".".join(map(str, first["loc"]))
        if first["type"] == "missing":
            raise StartupError(f"config.json lacks {name}") from error
        if first["type"] == "value_error":
            raise StartupError(f"config.json: {first['ctx']['error']}") from error
        raise StartupError(f"config.json: {name} = {first['input']!r:.80} is not supported: {first['msg']}") from error
