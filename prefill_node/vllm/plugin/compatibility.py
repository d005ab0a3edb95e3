"""Finds the settings of vLLM under which its cache is not what pd expects."""

from pathlib import Path
from typing import Any

_MUST_BE_ONE = (
    "pipeline_parallel_size",
    "data_parallel_size",
    "prefill_context_parallel_size",
    "decode_context_parallel_size",
    "nnodes",
)
_CACHE_DTYPES = ("auto", "bfloat16")


def rejection_reason(config: Any, model: str) -> str | None:
    """Returns why a VllmConfig cannot prefill for the model in this directory, or None if it can."""
    for name in _MUST_BE_ONE:
        count = getattr(config.parallel_config, name)
        if count != 1:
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
    return _model_mismatch(config.model_config, model)


def _model_mismatch(model_config: Any, model: str) -> str | None:
    """Returns how vLLM's model differs from this node's, or None.

    KV validation could miss these: its prompt is too short to show a changed RoPE scaling, and its tolerance is too
    wide to show quantized weights.
    """
    if Path(model_config.model).resolve() != Path(model).resolve():
        return f"it has other weights: those of {model_config.model}, and this node has {model}"
    if model_config.hf_overrides or model_config.hf_config_path:
        return (
            "it has --hf-overrides or --hf-config-path, which decode nodes would not follow; edit config.json for all"
        )
    if model_config.quantization and not getattr(model_config.hf_config, "quantization_config", None):
        return f"it has other weights: --quantization {model_config.quantization} rounds the checkpoint's"
    return None
