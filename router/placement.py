"""Chooses the nodes for a request's next attempt."""

from collections.abc import Collection
from dataclasses import dataclass, field

from router.errors import RequestError, too_long, unavailable
from router.pools import Node, Pools
from router.request import Request
from router.suspects import Stay
from wire.messages import Role

ALWAYS_LOCAL = 2**32
FAILURES_BEFORE_LOCAL = 2
SPILL_FACTOR = 16
"""While every prefill queue is full, decode nodes read suffixes this many times longer than usual."""


@dataclass
class Lessons:
    """What a request's attempts have found out since it last gained a token."""

    arithmetic_id: str | None = None  # of the node that made that token
    failures: int = 0
    failed_on: dict[Node, Stay] = field(default_factory=dict)
    needs_prefill: bool = False  # The hints promised a prefix that the decode node did not have.
    is_out_of_time: bool = False
    declined: dict[Node, int] = field(default_factory=dict)
    """Decode nodes that had no room, with their count of heartbeats then. The next one may bring news."""


@dataclass(frozen=True)
class Placement:
    decode: Node
    prefill: Node | None
    local_below: int


def capable(pools: Pools, request: Request) -> list[Node]:
    return [
        node
        for node in pools.ready("decode")
        if request.needs.keys() <= node.capabilities and request.fingerprint in (None, node.hello.fingerprint)
    ]


def suitable(pools: Pools, request: Request) -> list[Node]:
    """The decode nodes that can honour the request, and whose pool could hold it to its end."""
    reply = len(request.generated) + 1 if request.open_ended else request.sampling.max_tokens
    return [node for node in capable(pools, request) if node.pool_tokens >= len(request.prompt) + reply]


def misfit(pools: Pools, request: Request) -> RequestError | None:
    """Why none of the decode nodes would ever take the request. With no nodes there is no telling."""
    nodes = pools.ready("decode")
    if not nodes or suitable(pools, request):
        return None
    if able := capable(pools, request):
        max_tokens = None if request.open_ended else request.sampling.max_tokens
        limit = max(node.pool_tokens for node in able)
        return too_long(limit, len(request.prompt), max_tokens, " here, as the KV pool holds no more")
    lacking = min((sorted(request.needs.keys() - node.capabilities) for node in nodes), key=len)[0]
    return unavailable(request.needs[lacking], lacking)


@dataclass(frozen=True)
class Search:
    pools: Pools
    request: Request
    lessons: Lessons
    is_on_trial: bool  # Then it goes to a prefill node if it can, which the cluster can better spare.
    barred: Collection[Node]

    def place(self, local_below: int) -> Placement | None:
        """None if the request must wait. It takes no lease that it could only give back."""
        request, nodes = self.request, suitable(self.pools, self.request)
        is_new = not request.generated and not self.lessons.failures
        if home := [node for node in nodes if node.peer == request.follows and is_new]:
            return Placement(home[0], None, ALWAYS_LOCAL) if self._with_room(home) else None

        scores_prompt = request.sampling.score_prompt and not request.generated
        keeps_failing = self.lessons.failures >= FAILURES_BEFORE_LOCAL + self.is_on_trial
        local_below = 0 if self.is_on_trial else local_below
        for decode in sorted(self._with_room(nodes), key=self._decode_rank):
            if self.lessons.is_out_of_time or keeps_failing or scores_prompt or not self._partners(decode):
                return Placement(decode, None, ALWAYS_LOCAL)

            prefill = self.prefill_for(decode)
            below = local_below if prefill else local_below * SPILL_FACTOR
            if not self.lessons.needs_prefill and decode.uncached_tokens(self.request) < max(1, below):
                return Placement(decode, None, below)
            if prefill:
                return Placement(decode, prefill, below)
        return None

    def lacks(self) -> Role:
        """The pool that a request waits for, if it must."""
        return "prefill" if self._with_room(suitable(self.pools, self.request)) else "decode"

    def prefill_for(self, decode: Node) -> Node | None:
        candidates = self._with_room(self._partners(decode))
        return min(candidates, key=lambda node: (node in self.lessons.failed_on, node.cost(self.request)), default=None)

    def _decode_rank(self, decode: Node) -> tuple[int, ...]:
        arithmetic = decode.hello.arithmetic_id
        changes_arithmetic = self.lessons.arithmetic_id not in (None, arithmetic)
        mixes_arithmetic = any(node.hello.arithmetic_id != arithmetic for node in self._partners(decode))
        request, has_failed = self.request, decode in self.lessons.failed_on
        cuts_short = bool(request.generated) and decode.pool_tokens < len(request.prompt) + request.sampling.max_tokens
        return changes_arithmetic, cuts_short, has_failed, mixes_arithmetic, decode.cost(request)

    def _partners(self, decode: Node) -> list[Node]:
        """The prefill nodes that could serve this decode node: those of its own arithmetic, if there are any."""
        able = [
            node
            for node in self.pools.ready("prefill")
            if node.pool_tokens >= self.request.length - 1
            and (not self.request.salt or "cache_salt" in node.capabilities)
            and set(node.hello.transports) & set(decode.hello.transports)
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
