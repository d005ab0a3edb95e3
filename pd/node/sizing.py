"""Deals a host's cores and memory out to its nodes."""

from dataclasses import dataclass

from pd.config import EngineSettings, NodeSettings
from pd.core.pool import pages_for
from pd.errors import StartupError
from pd.models.base import DTYPE_BYTES, Dtype, ModelConfig
from wire.layout import Layout

PAGE_TOKENS = 16
PROCESS_BYTES = 500 * 2**20
"""A node's Python, torch, compiler and activations."""

POOL_SHARE = 0.5
"""Of the memory that weights and processes leave, how much goes to pools that size themselves."""

SMALLEST_POOL_TOKENS = 256


@dataclass(frozen=True)
class Size:
    dtype: Dtype
    layout: Layout
    pages: int
    threads: int

    @property
    def kv_tokens(self) -> int:
        return self.pages * self.layout.page_tokens

    @property
    def pool_bytes(self) -> int:
        return self.pages * self.layout.page_bytes


def size_node(settings: EngineSettings, config: ModelConfig, nodes: int, cores: int, memory: int) -> Size:
    """For one of `nodes` equal nodes. They map one copy of the weights."""
    dtype = config.served_dtype(settings.dtype)
    layout = Layout(planes=config.planes(dtype), page_tokens=PAGE_TOKENS)
    weights = config.parameter_count() * (
        1 if (settings.quantize, settings.backend) == ("int8", "cpu") else DTYPE_BYTES[dtype]
    )
    fixed = weights + nodes * PROCESS_BYTES

    if settings.kv_tokens is not None:
        pages = pages_for(settings.kv_tokens, PAGE_TOKENS)
    else:
        affordable = int((memory - fixed) * POOL_SHARE) // (nodes * layout.page_bytes)
        useful = settings.max_sequences * pages_for(config.max_position_embeddings, PAGE_TOKENS)
        pages = min(useful, max(affordable, SMALLEST_POOL_TOKENS // PAGE_TOKENS))

    pools = nodes * pages * layout.page_bytes
    if fixed + pools > memory:
        remedy = "lower --kv-tokens" if settings.kv_tokens and fixed < memory else "use a smaller model or fewer nodes"
        raise StartupError(
            f"too little memory: {readable(memory)} is free, and this needs {readable(fixed + pools)} "
            f"(weights {readable(weights)}, KV {readable(pools)}, processes {readable(fixed - weights)}); {remedy}"
        )
    return Size(dtype, layout, pages, settings.threads or max(1, cores // nodes))


def size_own(settings: NodeSettings, config: ModelConfig, cores: int, memory: int) -> Size:
    """For the node that is starting. Its siblings may have taken their memory already, so a given pool is its own."""
    if settings.kv_tokens is None:
        return size_node(settings, config, settings.host_nodes, cores, memory)
    return size_node(settings, config, 1, cores // settings.host_nodes, memory)


def readable(count: int) -> str:
    return f"{count / 2**30:,.2f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"
