"""Chooses the nodes for a request's next attempt."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

from router.cluster import costs
from router.cluster.nodes import NodeRegistry, NodeState
from router.cluster.poison import Interval
from router.cluster.request import Request
from router.errors import RequestError, too_long, unavailable
from wire.messages import CHECKS_KV, Role

ALWAYS_LOCAL = 2**32
FAILURES_BEFORE_LOCAL = 2
SPILL_FACTOR = 16
"""While every prefill queue is full, decode nodes read suffixes this many times longer than the setting."""


@dataclass
class AttemptHistory:
    """What a request's attempts have found out since it last gained a token."""

    arithmetic_id: str | None = None  # of the node that made that token
    failures: int = 0
    failed_on: dict[NodeState, Interval] = field(default_factory=dict)
    needs_prefill: bool = False  # The hints promised a prefix that the decode node did not have.
    is_out_of_time: bool = False
    declined: dict[NodeState, int] = field(default_factory=dict)
    """Decode nodes that had no room, with their count of heartbeats then. The next one may bring news."""


@dataclass(frozen=True)
class Placement:
    decode: NodeState
    prefill: NodeState | None
    local_below: int


def is_capable(decode: NodeState, request: Request) -> bool:
    return request.needs.keys() <= decode.capabilities and request.fingerprint in (None, decode.hello.fingerprint)


def suits(decode: NodeState, request: Request) -> bool:
    """Whether it can honour the request, and its pool could hold it to its end."""
    reply = len(request.generated) + 1 if request.open_ended else request.sampling.max_tokens
    return decode.pool_tokens >= len(request.prompt) + reply and is_capable(decode, request)


def can_validate(decode: NodeState, prefill: NodeState) -> bool:
    """It holds the prompt twice: as it came, and as it computes it."""
    has_room = decode.pool_tokens >= 2 * (prefill.hello.check_tokens + decode.hello.layout.page_tokens)
    return CHECKS_KV in decode.capabilities and has_room and _share_a_transport(prefill, decode)


def _share_a_transport(prefill: NodeState, decode: NodeState) -> bool:
    return not set(prefill.hello.transports).isdisjoint(decode.hello.transports)


def smallest_suitable(pools: NodeRegistry, request: Request) -> NodeState | None:
    return next((node for node in pools.pools["decode"].smallest_first if suits(node, request)), None)


def unservable_reason(pools: NodeRegistry, request: Request) -> RequestError | None:
    """Why none of the decode nodes would ever take the request. With no nodes there is no telling."""
    nodes = pools.ready("decode")
    if not nodes or smallest_suitable(pools, request):
        return None
    if able := [node for node in nodes if is_capable(node, request)]:
        max_tokens = None if request.open_ended else request.sampling.max_tokens
        limit = max(node.pool_tokens for node in able)
        return too_long(limit, len(request.prompt), max_tokens, " here, as the KV pool holds no more")
    lacking = min((sorted(request.needs.keys() - node.capabilities) for node in nodes), key=len)[0]
    return unavailable(request.needs[lacking], lacking)


@dataclass(frozen=True)
class NodeSelector:
    registry: NodeRegistry
    request: Request
    history: AttemptHistory
    is_isolated: bool  # Then it goes to a prefill node if it can, which the cluster can better spare.
    excluded: Collection[NodeState]
    _prefills: dict[tuple[str, ...], NodeState | None] = field(
        default_factory=dict
    )  # by what a decode node asks of one

    def place(self, local_below: int | None) -> Placement | None:
        """None if the request must wait. It takes no lease that it could only give back."""
        request = self.request
        if request.validates is not None:
            return self._place_check(self.registry.nodes.get(request.validates))

        is_new = not request.generated and not self.history.failures
        home = self.registry.nodes.get(request.follows) if request.follows and is_new else None
        if home and home.hello.layout.state_bytes and self._partner(home):
            home = None  # A recurrent state that was sent is no checkpoint. The prefill node has one.
        if home and not home.is_draining and suits(home, request):
            return Placement(home, None, ALWAYS_LOCAL) if self._has_room(home) else None

        scores_prompt = request.sampling.prompt_logprobs and not request.generated
        keeps_failing = self.history.failures >= FAILURES_BEFORE_LOCAL + self.is_isolated
        must_be_local = self.history.is_out_of_time or keeps_failing or scores_prompt
        for decode in self._best_first("decode", self._could_decode, self._decode_drawbacks):
            if must_be_local or not (partner := self._partner(decode)):
                return Placement(decode, None, ALWAYS_LOCAL)

            prefill = self.prefill_for(decode)
            below = self._local_below(local_below, decode, prefill, partner)
            if not self.history.needs_prefill and decode.uncached_tokens(request) < max(1, below):
                return Placement(decode, None, below)
            if prefill:
                return Placement(decode, prefill, below)
        return None

    def blocking_role(self) -> Role:
        """The pool that a request waits for, if it must."""
        return "prefill" if any(map(self._could_decode, self.registry.ready("decode"))) else "decode"

    def prefill_for(self, decode: NodeState) -> NodeState | None:
        wants = (decode.hello.arithmetic_id, *decode.hello.transports)
        if wants not in self._prefills:
            may_mix = self._mixes_arithmetic(decode)

            def fits(node: NodeState) -> bool:
                is_akin = may_mix or node.is_external or node.hello.arithmetic_id == decode.hello.arithmetic_id
                return is_akin and self._has_room(node) and self._could_serve(node, decode)

            ranked = self._best_first("prefill", fits, lambda node: (node in self.history.failed_on,))
            self._prefills[wants] = next(ranked, None)
        return self._prefills[wants]

    def _place_check(self, prefill: NodeState | None) -> Placement | None:
        if prefill is None or prefill not in self.registry.unvalidated or not self._has_room(prefill):
            return None
        able = self._best_first("decode", self._could_decode, self._decode_drawbacks)
        return next((Placement(decode, prefill, 0) for decode in able if can_validate(decode, prefill)), None)

    def _local_below(
        self, setting: int | None, decode: NodeState, prefill: NodeState | None, partner: NodeState
    ) -> int:
        if self.is_isolated:
            return 0
        if setting is not None:
            return setting if prefill else setting * SPILL_FACTOR
        below = costs.local_prefill_threshold(self.request, decode, prefill or partner)
        return below if prefill else max(below, costs.SPILL_TOKENS - decode.backlog_tokens)

    def _best_first(
        self, role: Role, fits: Callable[[NodeState], bool], drawbacks: Callable[[NodeState], tuple[bool, ...]]
    ) -> Iterator[NodeState]:
        """The whole pool is looked at only if no node of its shortlist will do."""
        pool, request = self.registry.pools[role], self.request
        flawless = [node for node in pool.shortlist(request) if fits(node) and not any(drawbacks(node))]
        yield from sorted(flawless, key=lambda node: node.cost(request))
        others = [node for node in pool.nodes if node not in flawless and fits(node)]
        yield from sorted(others, key=lambda node: (drawbacks(node), node.cost(request)))

    def _decode_drawbacks(self, decode: NodeState) -> tuple[bool, ...]:
        """The worst first."""
        request = self.request
        changes_arithmetic = self.history.arithmetic_id not in (None, decode.hello.arithmetic_id)
        cuts_short = bool(request.generated) and decode.pool_tokens < len(request.prompt) + request.sampling.max_tokens
        return changes_arithmetic, cuts_short, decode in self.history.failed_on, self._mixes_arithmetic(decode)

    def _mixes_arithmetic(self, decode: NodeState) -> bool:
        partner = self._partner(decode)
        return partner is not None and partner.hello.arithmetic_id != decode.hello.arithmetic_id

    def _partner(self, decode: NodeState) -> NodeState | None:
        """Some prefill node that could serve this decode node: one of its own arithmetic, if there is any."""
        partner = None
        for node in self.registry.ready("prefill"):
            if self._could_serve(node, decode):
                partner = node
                if node.hello.arithmetic_id == decode.hello.arithmetic_id:
                    break
        return partner

    def _could_serve(self, prefill: NodeState, decode: NodeState) -> bool:
        return (
            prefill.pool_tokens >= self.request.length - 1
            and (not self.request.salt or "cache_salt" in prefill.capabilities)
            and _share_a_transport(prefill, decode)
        )

    def _could_decode(self, node: NodeState) -> bool:
        return self._has_room(node) and suits(node, self.request)

    def _has_room(self, node: NodeState) -> bool:
        is_allowed = node not in self.excluded and self.history.declined.get(node) != node.heartbeats
        return is_allowed and node.may_have_room(self.request)
