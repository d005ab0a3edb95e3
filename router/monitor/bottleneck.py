"""Names the pool that requests wait for, and tells the operator what would help."""

from dataclasses import dataclass

MIN_WAITING = 0.5
"""If fewer requests than this wait on average, there is no bottleneck."""

IDLE = 0.005
NEARLY_FULL = 0.8


@dataclass(frozen=True)
class PoolLoad:
    """One pool's load, averaged over the last few seconds."""

    nodes: int = 0
    busy: float = 0.0  # the share of time that its nodes spent in steps
    queued: float = 0.0  # requests that waited in the router for room there
    slowed: float = 0.0  # requests that waited for each other on its nodes

    @property
    def waiting(self) -> float:
        return self.queued + self.slowed


@dataclass(frozen=True)
class ClusterLoad:
    """The average number of requests that waited for each pool, and for KV transfers."""

    prefill: PoolLoad
    decode: PoolLoad
    transfer: float  # requests that were computed, and waited for their KV to arrive
    decode_mostly_prefills: bool  # The decode nodes prefilled more tokens than they generated.

    def by_pool(self) -> dict[str, float]:
        return {"prefill": self.prefill.waiting, "decode": self.decode.waiting, "transfer": self.transfer}


@dataclass(frozen=True)
class Bottleneck:
    """The diagnosis, as /pool_status shows it. `pool` is "prefill", "decode", "transfer" or None."""

    pool: str | None
    sentence: str


def diagnose(load: ClusterLoad) -> Bottleneck:
    """Returns the bottleneck, which is what most requests wait for."""
    prefill, decode = load.prefill, load.decode
    if not decode.nodes:
        return Bottleneck("decode", "no decode node is ready: start one")

    pool, waiting = max(load.by_pool().items(), key=lambda pair: pair[1])
    if waiting < MIN_WAITING:
        return Bottleneck(None, _describe_no_bottleneck(prefill, decode))
    if pool == "transfer":
        return Bottleneck(pool, "requests wait for their KV to arrive: use RDMA or a faster network")
    if pool == "prefill":
        return Bottleneck(pool, f"requests wait for prefill; decode is {decode.busy:.0%} busy: add a prefill node")
    if load.decode_mostly_prefills and (not prefill.nodes or prefill.busy >= NEARLY_FULL):
        return Bottleneck("prefill", "requests wait while decode nodes read prompts: add a prefill node")

    other = f"; prefill is {prefill.busy:.0%} busy" if prefill.nodes else ""
    if decode.queued > decode.slowed:
        remedy = "add a decode node, or raise --kv-tokens and --max-sequences"
        return Bottleneck(pool, f"requests wait for room in the decode pool{other}: {remedy}")
    return Bottleneck(pool, f"requests wait for decode{other}: add a decode node")


def _describe_no_bottleneck(prefill: PoolLoad, decode: PoolLoad) -> str:
    name, busiest = max(("decode", decode), ("prefill", prefill), key=lambda pair: pair[1].busy)
    if busiest.busy < IDLE:
        return "nothing waits; the cluster is idle"
    outlook = ", and will fill first" if busiest.busy >= NEARLY_FULL else ""
    return f"nothing waits; {name} is {busiest.busy:.0%} busy{outlook}"
