"""Chooses the nodes for a request's next attempt."""

from dataclasses import dataclass, field

from router.pools import Node, Pools
from router.request import Request

ALWAYS_LOCAL = 2**32


@dataclass
class Lessons:
    """What a request's earlier attempts found out."""

    declined: dict[Node, int] = field(default_factory=dict)
    """Decode nodes that had no room, with their count of heartbeats then. The next one may bring news."""

    needs_prefill: bool = False  # The hints promised a prefix that the decode node did not have.
    local_only: bool = False  # Handoffs keep failing.


@dataclass(frozen=True)
class Placement:
    decode: Node
    prefill: Node | None
    local_below: int


def big_enough(pools: Pools, request: Request) -> list[Node]:
    """The decode nodes whose pool could hold the request to its end."""
    reply = 1 if request.open_ended else request.sampling.max_tokens
    return [node for node in pools.ready("decode") if node.pool_tokens >= len(request.prompt) + reply]


def place(pools: Pools, request: Request, lessons: Lessons, local_below: int) -> Placement | None:
    """None if the request must wait. It takes no lease that it could only give back."""
    candidates = [
        node
        for node in big_enough(pools, request)
        if lessons.declined.get(node) != node.heartbeats and node.may_have_room(request)
    ]
    for decode in sorted(candidates, key=lambda node: node.cost(request)):
        if lessons.local_only or not _able_to_prefill(pools, request, decode):
            return Placement(decode, None, ALWAYS_LOCAL)
        if not lessons.needs_prefill and decode.uncached_tokens(request) < max(1, local_below):
            return Placement(decode, None, local_below)
        if prefill := choose_prefill(pools, request, decode):
            return Placement(decode, prefill, local_below)
    return None


def choose_prefill(pools: Pools, request: Request, decode: Node) -> Node | None:
    candidates = [node for node in _able_to_prefill(pools, request, decode) if node.may_have_room(request)]
    return min(candidates, key=lambda node: node.cost(request), default=None)


def _able_to_prefill(pools: Pools, request: Request, decode: Node) -> list[Node]:
    return [
        node
        for node in pools.ready("prefill")
        if node.pool_tokens >= request.length - 1 and set(node.hello.transports) & set(decode.hello.transports)
    ]
