"""Divides a host's cores and memory among its nodes. This module needs no torch.

A rank's pool is one block of memory: the KV pages, one spare page, the slots of recurrent state, and one spare slot.
Padding tokens write to the spare ones. On the CPU the pool is sized here, before anything is loaded. On a GPU the plan
is an upper bound, which `fit_kv_cache` cuts down once the rank has measured its free memory.
"""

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
"""What a rank needs for Python, torch, the compiler and activations."""

POOL_FRACTION = 0.5
"""Without --kv-tokens, the pools get this fraction of the memory that weights and processes leave."""

MIN_POOL_TOKENS = 256

# A recurrent state is as large as the KV of a few thousand tokens, so their number follows the size of the pool: one
# running sequence and one state snapshot for this many tokens of KV, and at least MIN_STATES of each.
TOKENS_PER_SEQUENCE = 1024
TOKENS_PER_SNAPSHOT = 4096
MIN_STATES = 4


def state_area_offset(layout: Layout, pages: int) -> int:
    """Returns the byte at which the state slots begin in a pool: after its pages and the spare page."""
    return (pages + 1) * layout.page_bytes


@dataclass(frozen=True)
class MemoryPlan:
    """The size of one rank's KV pool, and its number of threads."""

    dtype: Dtype
    layout: Layout
    pages: int
    threads: int
    max_sequences: int
    local_ranks: int = 1  # how many of the node's ranks are on this host
    draft_tokens: int = 0  # the most that one step verifies

    @property
    def kv_tokens(self) -> int:
        return self.pages * self.layout.page_tokens

    @property
    def sequences(self) -> int:
        """How many sequences can hold pages at once."""
        if not self.layout.state_bytes:
            return self.max_sequences
        return min(self.max_sequences, max(MIN_STATES, self.kv_tokens // TOKENS_PER_SEQUENCE))

    @property
    def state_slots(self) -> int:
        """How many recurrent states the pool holds, for running sequences, snapshots and draft tokens."""
        if not self.layout.state_bytes:
            return 0
        snapshots = max(MIN_STATES, self.kv_tokens // TOKENS_PER_SNAPSHOT)
        return SLOTS_PER_SEQUENCE * self.sequences + snapshots + self.draft_tokens

    @property
    def pool_bytes(self) -> int:
        return state_area_offset(self.layout, self.pages) + (self.state_slots + 1) * self.layout.state_bytes


class RankCounts(NamedTuple):
    """How many tensor-parallel ranks a node has, in all and on this host."""

    ranks: int = 1
    local_ranks: int = 1

    @classmethod
    def on_one_host(cls, ranks: int) -> Self:
        return cls(ranks, ranks)


ONE_RANK = RankCounts()


def plan_nodes(
    settings: EngineSettings, config: ModelConfig, nodes: list[RankCounts], cores: int, memory: int
) -> list[MemoryPlan]:
    """Returns a plan for each node of a host. The nodes get equal cores, and pools with equal numbers of tokens.

    On the CPU, it raises StartupError if the weights, the processes, the pools and the offload tiers do not fit in
    `memory`. On a GPU it checks nothing, since the pool is fitted to the device after loading.
    """
    dtype = config.served_dtype(settings.dtype)
    cache_dtype: CacheDtype = "float8_e4m3fn" if settings.kv_cache_dtype == "fp8" else dtype
    with_mtp = settings.speculate == "mtp"
    planes = config.planes(cache_dtype) + (config.mtp_planes(cache_dtype) if with_mtp else ())
    draft_tokens = 0 if settings.speculate == "none" else settings.draft_tokens

    bytes_per_weight = 1 if (settings.quantize, settings.backend) == ("int8", "cpu") else DTYPE_BYTES[dtype]
    distinct_nodes = set(nodes)  # Equal nodes map the same weights.
    weight_bytes = bytes_per_weight * sum(_local_parameters(config, node, with_mtp) for node in distinct_nodes)
    process_bytes = sum(node.local_ranks for node in nodes) * PROCESS_BYTES
    fixed_bytes = weight_bytes + process_bytes
    offload_bytes = len(nodes) * int(settings.offload_host_gib * 2**30) if settings.offload else 0

    def plan_of(node: RankCounts, pages: int) -> MemoryPlan:
        layout = Layout(planes=planes, page_tokens=PAGE_TOKENS, ranks=node.ranks)
        threads = settings.threads or max(1, cores // len(nodes) // node.local_ranks)
        return MemoryPlan(dtype, layout, pages, threads, settings.max_sequences, node.local_ranks, draft_tokens)

    def total_pool_bytes(pages: int) -> int:
        return sum(count * node.local_ranks * plan_of(node, pages).pool_bytes for node, count in Counter(nodes).items())

    pages = pages_for(settings.kv_tokens or MIN_POOL_TOKENS, PAGE_TOKENS)
    max_useful_pages = settings.max_sequences * pages_for(config.context, PAGE_TOKENS)
    if settings.device == "cuda":
        return [plan_of(node, pages if settings.kv_tokens else max_useful_pages) for node in nodes]
    if settings.kv_tokens is None:
        budget = (memory - fixed_bytes - offload_bytes) * POOL_FRACTION
        affordable_pages = bisect_right(range(1, max_useful_pages + 1), budget, key=total_pool_bytes)
        pages = min(max_useful_pages, max(pages, affordable_pages))

    kv_bytes = total_pool_bytes(pages)
    needed = fixed_bytes + kv_bytes
    if needed > memory:
        can_shrink = settings.kv_tokens and fixed_bytes < memory
        remedy = "lower --kv-tokens" if can_shrink else "use a smaller model or fewer nodes"
        raise StartupError(
            f"too little memory: {format_bytes(memory)} is free, and this needs {format_bytes(needed)} (weights "
            f"{format_bytes(weight_bytes)}, KV {format_bytes(kv_bytes)}, processes {format_bytes(process_bytes)}); "
            f"{remedy}"
        )
    if needed + offload_bytes > memory:
        raise StartupError(
            f"too little memory: {format_bytes(memory - needed)} is free beside the pools, and --offload takes "
            f"{format_bytes(offload_bytes)}; lower --offload-host-gib"
        )
    return [plan_of(node, pages) for node in nodes]


def plan_node(
    settings: EngineSettings, config: ModelConfig, nodes: int, cores: int, memory: int, counts: RankCounts = ONE_RANK
) -> MemoryPlan:
    """Returns the plan for one of `nodes` equal nodes on a host."""
    return plan_nodes(settings, config, nodes * [counts], cores, memory)[0]


def plan_this_node(
    settings: NodeSettings, config: ModelConfig, cores: int, memory: int, counts: RankCounts = ONE_RANK
) -> MemoryPlan:
    """Returns the plan for the node that is starting.

    The host's other nodes may have taken their memory already, so with --kv-tokens only this node's pool must fit.
    """
    if settings.kv_tokens is None:
        return plan_node(settings, config, settings.host_nodes, cores, memory, counts)
    return plan_node(settings, config, 1, cores // settings.host_nodes, memory, counts)


def fit_kv_cache(plan: MemoryPlan, available: int, *, is_given: bool) -> MemoryPlan:
    """Shrinks the plan to the bytes that a GPU has left. If --kv-tokens `is_given`, it raises instead of shrinking."""
    pages = bisect_right(range(1, plan.pages + 1), available, key=lambda pages: replace(plan, pages=pages).pool_bytes)
    smallest = plan if is_given else replace(plan, pages=min(plan.pages, MIN_POOL_TOKENS // PAGE_TOKENS))
    if pages < smallest.pages:
        remedy = "lower --kv-tokens" if is_given and pages else "use more ranks or fewer nodes, or raise --gpu-memory"
        raise StartupError(
            f"too little GPU memory: weights and activations leave {format_bytes(max(0, available))}, and "
            f"{smallest.kv_tokens:,} tokens of KV need {format_bytes(smallest.pool_bytes)}; {remedy}"
        )
    return replace(plan, pages=pages)


def transport_options(settings: EngineSettings, plan: MemoryPlan) -> TransportOptions:
    """Returns what decides which KV transports can serve a pool of this plan."""
    on_device = settings.device == "cuda"
    return TransportOptions(
        settings.transport, plan.pool_bytes, settings.libucp, settings.nic, on_device, settings.cluster_host
    )


def format_bytes(count: int) -> str:
    return f"{count / 2**30:,.2f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


def _local_parameters(config: ModelConfig, node: RankCounts, with_mtp: bool) -> int:
    counter = config.count_weights(node.ranks, with_mtp=with_mtp)
    if node.ranks > 1:
        return node.local_ranks * counter.shard_parameters
    return max(counter.parameters, counter.shard_parameters)  # The latter counts a matrix that is kept twice.
