"""Rejects the settings and the models that a vLLM prefill node cannot serve, before vLLM is started."""

import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from pd.config.compatibility import check_compatibility, conditions_of
from pd.config.rules import UnsupportedByVllm
from pd.config.settings import NodeSettings
from pd.errors import StartupError
from pd.files import read_text
from pd.models.base import ModelConfig
from pd.models.layers.mla import MLAConfig, SparseMLAConfig

_RESERVED_FLAGS = ("--kv-transfer-config", "--uds", "--host", "--port", "--api-key", "--ssl-", "--headless", "--grpc")


def check_vllm_settings(settings: NodeSettings, flags: list[str]) -> None:
    """Rejects pd's settings that vLLM cannot honour, and those of vLLM's flags that this node sets itself.

    `--speculate ngram` and `draft` affect only decode nodes, so they pass. `mtp` needs the MTP layer's KV from prefill,
    so it is rejected.
    """
    for condition in conditions_of(UnsupportedByVllm):
        if condition.holds(settings):
            raise StartupError(f"{condition.as_flag} is not built for --engine vllm")
    check_compatibility(settings)
    if settings.prefill_tp != 1:
        raise StartupError("--prefill-tp is for pd's own engine; give vLLM its --tensor-parallel-size, after --")

    for word in (*flags, *_flags_in_config_file(flags)):
        name = word.partition("=")[0].replace("_", "-")
        if name.startswith(_RESERVED_FLAGS):
            raise StartupError(
                f"vLLM cannot be given {name!r:.40}: this node sets its connector and its private server"
            )


def _flags_in_config_file(flags: list[str]) -> Iterator[str]:
    """Yields the flags that the outermost keys in vLLM's own --config file stand for."""
    for name, value in pairwise(part for word in flags for part in word.split("=", 1)):
        if name == "--config":
            yield from (f"--{key}" for key in re.findall(r"^[\"']?([\w-]+)[\"']?\s*:", read_text(Path(value)), re.M))


def check_vllm_model(config: ModelConfig) -> None:
    """Rejects a model whose cache pd cannot take from vLLM."""
    if any(plane.per == "sequence" for plane in config.planes("bfloat16")):
        raise StartupError(f"{config.model_type} has recurrent state, which pd cannot take from vLLM")
    if isinstance(config, SparseMLAConfig):
        raise StartupError(f"{config.model_type} has an indexer, whose keys pd cannot take from vLLM")
    if isinstance(config, MLAConfig) and not config.rope_interleave:
        raise StartupError("config.json has rope_interleave = false, which vLLM does not honour")
