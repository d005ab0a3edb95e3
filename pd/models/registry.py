"""The table of model families, keyed by the `model_type` in config.json."""

from typing import Any

from pydantic import ValidationError

from pd.errors import StartupError
from pd.models.base import ModelConfig
from pd.models.deepseek import DeepseekV3Config, DeepseekV32Config
from pd.models.glm import GlmConfig
from pd.models.llama import LlamaConfig
from pd.models.qwen import Qwen2Config, Qwen3Config, Qwen3MoeConfig
from pd.models.qwen3_5 import Qwen35Config, Qwen35MoeConfig

MODELS: dict[str, type[ModelConfig]] = {
    "llama": LlamaConfig,
    "qwen2": Qwen2Config,
    "qwen3": Qwen3Config,
    "qwen3_moe": Qwen3MoeConfig,
    "qwen3_5": Qwen35Config,
    "qwen3_5_text": Qwen35Config,
    "qwen3_5_moe": Qwen35MoeConfig,
    "qwen3_5_moe_text": Qwen35MoeConfig,
    "deepseek_v3": DeepseekV3Config,
    "deepseek_v32": DeepseekV32Config,
    "glm_moe_dsa": GlmConfig,
}


def parse_config(fields: dict[str, Any]) -> ModelConfig:
    """Parses the contents of config.json. Raises a StartupError that names the first field that pd cannot honour."""
    model_type = fields.get("model_type")
    if not isinstance(model_type, str) or model_type not in MODELS:
        raise StartupError(f"the architecture {model_type!r} is not supported; pd serves {', '.join(MODELS)}")

    try:
        return MODELS[model_type].model_validate(_text_model_fields(fields))
    except ValidationError as error:
        first = error.errors()[0]
        name = ".".join(map(str, first["loc"]))
        if first["type"] == "missing":
            raise StartupError(f"config.json lacks {name}") from error
        if first["type"] == "value_error":
            raise StartupError(f"config.json: {first['ctx']['error']}") from error
        raise StartupError(f"config.json: {name} = {first['input']!r:.80} is not supported: {first['msg']}") from error


def _text_model_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields of the text model, which a multimodal checkpoint nests under `text_config`."""
    text_config = fields.get("text_config")
    if not isinstance(text_config, dict):
        return fields
    outer = {name: fields[name] for name in ("model_type", "tie_word_embeddings") if fields.get(name)}
    return fields | {name: value for name, value in text_config.items() if value is not None} | outer
