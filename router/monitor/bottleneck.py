"""Names the pool that requests wait for, and the remedy."""

from dataclasses import dataclass

NOTABLE = 0.5
"""Fewer requests than this, waiting on average, are no bottleneck."""

IDLE = 0.005
NEARLY_FULL = 0.8


@dataclass(frozen=True)
class PoolLoad:
    """Means over the last few seconds."""

    nodes: int = 0
    busy: float = 0.0  # the share of time in steps
    queued: float = 0.0  # requests that waited in the router for room there
    slowed: float = 0.0  # requests that waited for each other on its nodes

    @property
    def waiting(self) -> float:
        return self.queued + self.slowed


@dataclass(frozen=True)
class ClusterLoad:
    prefill: PoolLoad
    decode: PoolLoad
    transfer: float  # requests that were computed, and waited for their KV to arrive
    decode_mostly_prefills: bool  # more prompt tokens than it generated

    def by_pool(self) -> dict[str, float]:
        return {"prefill": self.prefill.waiting, "decode": self.decode.waiting, "transfer": self.transfer}


@dataclass(frozen=True)
class Bottleneck:
    pool: str | None
    sentence: str


def diagnose(waits: ClusterLoad) -> Bottleneck:
    prefill, decode = waits.prefill, waits.decode
    if not decode.nodes:
        return Bottleneck("decode", "no decode node is ready: start one")

    pool, waiting = max(waits.by_pool().items(), key=lambda pair: pair[1])
    if waiting < NOTABLE:
        return Bottleneck(None, _all_is_well(prefill, decode))
    if pool == "transfer":
        return Bottleneck(pool, "requests wait for their KV to arrive: use RDMA or a faster network")
    if pool == "prefill":
        return Bottleneck(pool, f"requests wait for prefill; decode is {decode.busy:.0%} busy: add a prefill node")
    if waits.decode_mostly_prefills and (not prefill.nodes or prefill.busy >= NEARLY_FULL):
        return Bottleneck("prefill", "requests wait while decode nodes read prompts: add a prefill node")

    other = f"; prefill is {prefill.busy:.0%} busy" if prefill.nodes else ""
    if decode.queued > decode.slowed:
        remedy = "add a decode node, or raise --kv-tokens and --max-sequences"
        return Bottleneck(pool, f"requests wait for room in the decode pool{other}: {remedy}")
    return Bottleneck(pool, f"requests wait for decode{other}: add a decode node")


def _all_is_well(prefill: PoolLoad, decode: PoolLoad) -> str:
    name, busiest = max(("decode", decode), ("prefill", prefill), key=lambda pair: pair[1].busy)
    if busiest.busy < IDLE:
        return "nothing waits; the cluster is idle"
    outlook = ", and will fill first" if busiest.busy >= NEARLY_FULL else ""
    return f"nothing waits; {name} is {busiest.busy:.0%} busy{outlook}"
