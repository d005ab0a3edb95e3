"""What a node whose engine is vLLM refuses before it starts vLLM."""

import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from pd.config.compatibility import check_compatibility
from pd.config.settings import NodeSettings, flag
from pd.errors import StartupError
from pd.files import read_text
from pd.models.base import ModelConfig
from pd.models.layers.mla import MLAConfig, SparseMLAConfig

_NOT_BUILT = ("kv_cache_dtype", "quantize", "offload", "resident_tokens", "compress_above", "leader", "local_ranks")
_OF_THE_NODE = ("--kv-transfer-config", "--uds", "--host", "--port", "--api-key", "--ssl-", "--headless", "--grpc")


def check_vllm_settings(settings: NodeSettings, flags: list[str]) -> None:
    """Guesses are a decode node's affair, but for those of a layer whose KV a prefill node must compute."""
    for name in _NOT_BUILT:
        if getattr(settings, name) != NodeSettings.model_fields[name].default:
            raise StartupError(f"{flag(name)} is not built for --engine vllm")
    check_compatibility(settings)
    if settings.speculate == "mtp":
        raise StartupError("--speculate mtp is not built for --engine vllm")
    if settings.prefill_tp != 1:
        raise StartupError("--prefill-tp is for pd's own engine; give vLLM its --tensor-parallel-size, after --")

    for name in (word.partition("=")[0].replace("_", "-") for word in (*flags, *_configured(flags))):
        if name.startswith(_OF_THE_NODE):
            raise StartupError(
                f"vLLM cannot be given {name!r:.40}: this node sets its connector and its private server"
            )


def _configured(flags: list[str]) -> Iterator[str]:
    """The flags that the outermost keys in vLLM's own --config file stand for."""
    for name, value in pairwise(part for word in flags for part in word.split("=", 1)):
        if name == "--config":
            yield from (f"--{key}" for key in re.findall(r"^[\"']?([\w-]+)[\"']?\s*:", read_text(Path(value)), re.M))


def check_vllm_model(config: ModelConfig) -> None:
    if any(plane.per == "sequence" for plane in config.planes("bfloat16")):
        raise StartupError(f"{config.model_type} has recurrent state, which pd cannot take from vLLM")
    if isinstance(config, SparseMLAConfig):
        raise StartupError(f"{config.model_type} has an indexer, whose keys pd cannot take from vLLM")
    if isinstance(config, MLAConfig) and not config.rope_interleave:
        raise StartupError("config.json has rope_interleave = false, which vLLM does not honour")
