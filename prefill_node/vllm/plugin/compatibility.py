"""The settings of vLLM under which its cache is not what pd expects."""

from pathlib import Path
from typing import Any

_ONLY_ONE = (
    "pipeline_parallel_size",
    "data_parallel_size",
    "prefill_context_parallel_size",
    "decode_context_parallel_size",
    "nnodes",
)
_CACHE_DTYPES = ("auto", "bfloat16")


def rejection_reason(config: Any, model: str) -> str | None:
    """To a VllmConfig that should serve the model in this folder."""
    for name in _ONLY_ONE:
        if (count := getattr(config.parallel_config, name)) != 1:
            return (
                f"its --{name.replace('_', '-')} is {count}; pd takes tensor-parallel ranks on one host, and no others"
            )
    if config.parallel_config.distributed_executor_backend not in ("uni", "mp"):
        return f"its --distributed-executor-backend is {config.parallel_config.distributed_executor_backend}, not mp"
    if config.lora_config is not None:
        return "it has --enable-lora, and decode nodes have no adapters"
    if config.speculative_config is not None:
        return "it has a --speculative-config, and a prefill node samples nothing"
    if config.cache_config.cache_dtype not in _CACHE_DTYPES:
        return f"its --kv-cache-dtype is {config.cache_config.cache_dtype}; pd reads {' and '.join(_CACHE_DTYPES)}"
    if config.load_config.load_format == "dummy":
        return "it has other weights: --load-format dummy makes random ones"
    return _other_model(config.model_config, model)


def _other_model(theirs: Any, model: str) -> str | None:
    """The check's prompt is too short to show a changed rotary scaling, and its limit too wide for rounded weights."""
    if Path(theirs.model).resolve() != Path(model).resolve():
        return f"it has other weights: those of {theirs.model}, and this node has {model}"
    if theirs.hf_overrides or theirs.hf_config_path:
        return (
            "it has --hf-overrides or --hf-config-path, which decode nodes would not follow; edit config.json for all"
        )
    if theirs.quantization and not getattr(theirs.hf_config, "quantization_config", None):
        return f"it has other weights: --quantization {theirs.quantization} rounds the checkpoint's"
    return None
