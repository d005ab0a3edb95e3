"""Chooses the nodes for a request's next attempt."""

from collections.abc import Collection
from dataclasses import dataclass, field

from router.pools import Node, Pools
from router.request import Request

ALWAYS_LOCAL = 2**32
FAILURES_BEFORE_LOCAL = 2
SPILL_FACTOR = 16
"""While every prefill queue is full, decode nodes read suffixes this many times longer than usual."""


@dataclass
class Lessons:
    """What a request's attempts have found out since it last gained a token."""

    arithmetic_id: str | None = None  # of the node that made that token
    failures: int = 0
    failed_on: set[Node] = field(default_factory=set)
    needs_prefill: bool = False  # The hints promised a prefix that the decode node did not have.
    is_out_of_time: bool = False
    declined: dict[Node, int] = field(default_factory=dict)
    """Decode nodes that had no room, with their count of heartbeats then. The next one may bring news."""

    @property
    def is_local_only(self) -> bool:
        return self.is_out_of_time or self.failures >= FAILURES_BEFORE_LOCAL


@dataclass(frozen=True)
class Placement:
    decode: Node
    prefill: Node | None
    local_below: int


def big_enough(pools: Pools, request: Request) -> list[Node]:
    """The decode nodes whose pool could hold the request to its end."""
    reply = 1 if request.open_ended else request.sampling.max_tokens
    return [node for node in pools.ready("decode") if node.pool_tokens >= len(request.prompt) + reply]


@dataclass(frozen=True)
class Search:
    pools: Pools
    request: Request
    lessons: Lessons
    barred: Collection[Node]

    def place(self, local_below: int) -> Placement | None:
        """None if the request must wait. It takes no lease that it could only give back."""
        for decode in sorted(self._with_room(big_enough(self.pools, self.request)), key=self._decode_rank):
            if self.lessons.is_local_only or not self._partners(decode):
                return Placement(decode, None, ALWAYS_LOCAL)

            prefill = self.prefill_for(decode)
            below = local_below if prefill else local_below * SPILL_FACTOR
            if not self.lessons.needs_prefill and decode.uncached_tokens(self.request) < max(1, below):
                return Placement(decode, None, below)
            if prefill:
                return Placement(decode, prefill, below)
        return None

    def prefill_for(self, decode: Node) -> Node | None:
        candidates = self._with_room(self._partners(decode))
        return min(candidates, key=lambda node: (node in self.lessons.failed_on, node.cost(self.request)), default=None)

    def _decode_rank(self, decode: Node) -> tuple[bool, bool, bool, int]:
        arithmetic = decode.hello.arithmetic_id
        changes_arithmetic = self.lessons.arithmetic_id not in (None, arithmetic)
        mixes_arithmetic = any(node.hello.arithmetic_id != arithmetic for node in self._partners(decode))
        return changes_arithmetic, decode in self.lessons.failed_on, mixes_arithmetic, decode.cost(self.request)

    def _partners(self, decode: Node) -> list[Node]:
        """The prefill nodes that could serve this decode node: those of its own arithmetic, if there are any."""
        able = [
            node
            for node in self.pools.ready("prefill")
            if node.pool_tokens >= self.request.length - 1 and set(node.hello.transports) & set(decode.hello.transports)
        ]
        return [node for node in able if node.hello.arithmetic_id == decode.hello.arithmetic_id] or able

    def _with_room(self, nodes: list[Node]) -> list[Node]:
        return [
            node
            for node in nodes
            if node not in self.barred
            and self.lessons.declined.get(node) != node.heartbeats
            and node.may_have_room(self.request)
        ]
