"""Deals a host's cores and memory out to its nodes."""

from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from pd.config.settings import EngineSettings, NodeSettings
from pd.core.page_pool import pages_for
from pd.core.recurrent_state import SLOTS_PER_SEQUENCE
from pd.errors import StartupError
from pd.models.base import DTYPE_BYTES, CacheDtype, Dtype, ModelConfig
from wire.kv.layout import Layout
from wire.transports.base import TransportOptions

PAGE_TOKENS = 16
PROCESS_BYTES = 500 * 2**20
"""A rank's Python, torch, compiler and activations."""

POOL_SHARE = 0.5
"""Of the memory that weights and processes leave, how much goes to pools that size themselves."""

SMALLEST_POOL_TOKENS = 256

# A recurrent state is as large as the KV of a few thousand tokens. A pool has room for this many, and a few at least.
TOKENS_PER_SEQUENCE = 1024
TOKENS_PER_CHECKPOINT = 4096
FEWEST_STATES = 4


@dataclass(frozen=True)
class MemoryPlan:
    """Of one rank."""

    dtype: Dtype
    layout: Layout
    pages: int
    threads: int
    max_sequences: int
    local_ranks: int = 1
    draft_tokens: int = 0  # the most that a step verifies

    @property
    def kv_tokens(self) -> int:
        return self.pages * self.layout.page_tokens

    @property
    def sequences(self) -> int:
        """How many can hold pages at once."""
        if not self.layout.state_bytes:
            return self.max_sequences
        return min(self.max_sequences, max(FEWEST_STATES, self.kv_tokens // TOKENS_PER_SEQUENCE))

    @property
    def state_slots(self) -> int:
        checkpoints = max(FEWEST_STATES, self.kv_tokens // TOKENS_PER_CHECKPOINT)
        return SLOTS_PER_SEQUENCE * self.sequences + checkpoints + self.draft_tokens if self.layout.state_bytes else 0

    @property
    def pool_bytes(self) -> int:
        """The pages and then the states, each with a spare one that padding is written to."""
        return (self.pages + 1) * self.layout.page_bytes + (self.state_slots + 1) * self.layout.state_bytes


class RankCounts(NamedTuple):
    ranks: int = 1
    local_ranks: int = 1  # on this host

    @classmethod
    def on_one_host(cls, ranks: int) -> Self:
        return cls(ranks, ranks)


ONE_RANK = RankCounts()


def plan_nodes(
    settings: EngineSettings, config: ModelConfig, shapes: list[RankCounts], cores: int, memory: int
) -> list[MemoryPlan]:
    """For a rank of each of a host's nodes. They get equal cores, and pools of as many tokens."""
    dtype = config.served_dtype(settings.dtype)
    cache_dtype: CacheDtype = "float8_e4m3fn" if settings.kv_cache_dtype == "fp8" else dtype
    weight_bytes = 1 if (settings.quantize, settings.backend) == ("int8", "cpu") else DTYPE_BYTES[dtype]
    predicts = settings.speculate == "mtp"
    weights = weight_bytes * sum(_weights(config, shape, predicts) for shape in set(shapes))  # Equal nodes share them.
    fixed = weights + sum(shape.local_ranks for shape in shapes) * PROCESS_BYTES
    tiers = len(shapes) * int(settings.offload_host_gib * 2**30) if settings.offload else 0

    planes = config.planes(cache_dtype) + (config.mtp_planes(cache_dtype) if predicts else ())
    guesses = 0 if settings.speculate == "none" else settings.draft_tokens

    def size_of(shape: RankCounts, pages: int) -> MemoryPlan:
        layout = Layout(planes=planes, page_tokens=PAGE_TOKENS, ranks=shape.ranks)
        threads = settings.threads or max(1, cores // len(shapes) // shape.local_ranks)
        return MemoryPlan(dtype, layout, pages, threads, settings.max_sequences, shape.local_ranks, guesses)

    def pools(pages: int) -> int:
        counts = Counter(shapes).items()
        return sum(nodes * shape.local_ranks * size_of(shape, pages).pool_bytes for shape, nodes in counts)

    pages = pages_for(settings.kv_tokens or SMALLEST_POOL_TOKENS, PAGE_TOKENS)
    useful = range(1, settings.max_sequences * pages_for(config.context, PAGE_TOKENS) + 1)
    if settings.device == "cuda":  # This is the most. Each rank measures its GPU once it has loaded.
        return [size_of(shape, pages if settings.kv_tokens else len(useful)) for shape in shapes]
    if settings.kv_tokens is None:
        pages = min(len(useful), max(pages, bisect_right(useful, (memory - fixed - tiers) * POOL_SHARE, key=pools)))

    if fixed + (kv := pools(pages)) > memory:
        remedy = "lower --kv-tokens" if settings.kv_tokens and fixed < memory else "use a smaller model or fewer nodes"
        raise StartupError(
            f"too little memory: {format_bytes(memory)} is free, and this needs {format_bytes(fixed + kv)} "
            f"(weights {format_bytes(weights)}, KV {format_bytes(kv)}, processes {format_bytes(fixed - weights)}); {remedy}"
        )
    if fixed + kv + tiers > memory:
        sizes = (
            f"{format_bytes(memory - fixed - kv)} is free beside the pools, and --offload takes {format_bytes(tiers)}"
        )
        raise StartupError(f"too little memory: {sizes}; lower --offload-host-gib")
    return [size_of(shape, pages) for shape in shapes]


def plan_node(
    settings: EngineSettings, config: ModelConfig, nodes: int, cores: int, memory: int, shape: RankCounts = ONE_RANK
) -> MemoryPlan:
    """For one of `nodes` equal nodes."""
    return plan_nodes(settings, config, nodes * [shape], cores, memory)[0]


def plan_this_node(
    settings: NodeSettings, config: ModelConfig, cores: int, memory: int, shape: RankCounts = ONE_RANK
) -> MemoryPlan:
    """For the node that is starting. Its siblings may have taken their memory already, so a given pool is its own."""
    if settings.kv_tokens is None:
        return plan_node(settings, config, settings.host_nodes, cores, memory, shape)
    return plan_node(settings, config, 1, cores // settings.host_nodes, memory, shape)


def fit_kv_cache(size: MemoryPlan, room: int, *, is_given: bool) -> MemoryPlan:
    """To the bytes that a GPU has left."""
    pages = bisect_right(range(1, size.pages + 1), room, key=lambda pages: replace(size, pages=pages).pool_bytes)
    least = size if is_given else replace(size, pages=min(size.pages, SMALLEST_POOL_TOKENS // PAGE_TOKENS))
    if pages < least.pages:
        remedy = "lower --kv-tokens" if is_given and pages else "use more ranks or fewer nodes, or raise --gpu-memory"
        raise StartupError(
            f"too little GPU memory: weights and activations leave {format_bytes(max(0, room))}, and "
            f"{least.kv_tokens:,} tokens of KV need {format_bytes(least.pool_bytes)}; {remedy}"
        )
    return replace(size, pages=pages)


def transport_options(settings: EngineSettings, size: MemoryPlan) -> TransportOptions:
    on_device = settings.device == "cuda"
    return TransportOptions(
        settings.transport, size.pool_bytes, settings.libucp, settings.nic, on_device, settings.cluster_host
    )


def _weights(config: ModelConfig, shape: RankCounts, predicts: bool) -> int:
    census = config.count_weights(shape.ranks, with_mtp=predicts)
    return census.parameters if shape.ranks == 1 else shape.local_ranks * census.shard_parameters


def format_bytes(count: int) -> str:
    return f"{count / 2**30:,.2f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"
