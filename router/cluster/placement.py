"""Chooses the decode node and the prefill node for a request's next attempt.

The decode node is chosen first, as the cheapest one with room (see `NodeState.cost`). It prefills the prompt itself if
few of its tokens are uncached there, or if no ready prefill node is compatible with it. Otherwise the cheapest
compatible prefill node with room is added. If all of those are full, the next decode node is considered, and in the end
the request waits.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

from router.cluster import costs
from router.cluster.nodes import NodeRegistry, NodeState
from router.cluster.poison import Interval
from router.cluster.request import Request
from router.errors import RequestError, too_long, unavailable
from wire.messages import CHECKS_KV, Role

ALWAYS_LOCAL = 2**32
"""A threshold that no prompt reaches."""

FAILURES_BEFORE_LOCAL = 2
"""After this many failed attempts in a row, a request does without a prefill node. An isolated one gets one more."""

OVERFLOW_FACTOR = 16
"""While every prefill queue is full, --local-prefill-below is multiplied by this."""


@dataclass
class AttemptHistory:
    """What a request's attempts have found out since it last gained a token. It steers the next placement."""

    arithmetic_id: str | None = None  # of the node that sampled that token
    failures: int = 0
    failed_on: dict[NodeState, Interval] = field(default_factory=dict)
    # The decode node's prefix hints (the cached page hashes that it reports) promised pages that it did not have.
    needs_prefill: bool = False
    is_last_chance: bool = False  # It was about to be rejected, so it may take any decode node for local prefill.
    declined: dict[NodeState, int] = field(default_factory=dict)
    """The decode nodes that had no room, each with its heartbeat count then. They are skipped until their next
    heartbeat."""


@dataclass(frozen=True)
class Placement:
    """The nodes for one attempt.

    The decode node prefills the prompt itself if fewer than `local_below` tokens are uncached.
    """

    decode: NodeState
    prefill: NodeState | None
    local_below: int


def has_capabilities(decode: NodeState, request: Request) -> bool:
    """Returns True if the node has the capabilities that the request needs, and the weights that it began with."""
    return request.needs.keys() <= decode.capabilities and request.fingerprint in (None, decode.hello.fingerprint)


def could_ever_serve(decode: NodeState, request: Request) -> bool:
    """Returns True if the node is capable of the request, and its empty KV pool could hold it to its end.

    An open-ended request needs room for only one more token, since its limit shrinks to fit the pool.
    """
    reply = len(request.generated) + 1 if request.open_ended else request.sampling.max_tokens
    return decode.pool_tokens >= len(request.prompt) + reply and has_capabilities(decode, request)


def can_validate(decode: NodeState, prefill: NodeState) -> bool:
    """Returns True if the decode node can validate the prefill node's KV.

    It needs room for two copies of the prompt.
    """
    has_room = decode.pool_tokens >= 2 * (prefill.hello.check_tokens + decode.hello.layout.page_tokens)
    return CHECKS_KV in decode.capabilities and has_room and _share_a_transport(prefill, decode)


def _share_a_transport(prefill: NodeState, decode: NodeState) -> bool:
    return not set(prefill.hello.transports).isdisjoint(decode.hello.transports)


def smallest_suitable(registry: NodeRegistry, request: Request) -> NodeState | None:
    """Returns the ready decode node with the smallest KV pool that could ever serve the request, full or not."""
    return next((node for node in registry.pools["decode"].smallest_first if could_ever_serve(node, request)), None)


def unservable_reason(registry: NodeRegistry, request: Request) -> RequestError | None:
    """Returns the error for a request that no ready decode node could ever serve.

    It returns None while no decode node is ready.
    """
    nodes = registry.ready("decode")
    if not nodes or smallest_suitable(registry, request):
        return None
    if capable := [node for node in nodes if has_capabilities(node, request)]:
        max_tokens = None if request.open_ended else request.sampling.max_tokens
        limit = max(node.pool_tokens for node in capable)
        return too_long(limit, len(request.prompt), max_tokens, " here, as the KV pool holds no more")
    lacking = min((sorted(request.needs.keys() - node.capabilities) for node in nodes), key=len)[0]
    return unavailable(request.needs[lacking], lacking)


@dataclass(frozen=True)
class NodeSelector:
    """One search for one request's nodes.

    It memoizes results, so it is valid only until the cluster's state changes.
    """

    registry: NodeRegistry
    request: Request
    history: AttemptHistory
    is_isolated: bool  # An isolated request uses a prefill node if it can, since losing one does less harm.
    excluded: Collection[NodeState]  # the nodes that run another isolated request
    _chosen_prefills: dict[tuple[str, ...], NodeState | None] = field(default_factory=dict)  # memoizes `prefill_for`

    def place(self, local_below: int | None) -> Placement | None:
        """Returns the nodes for the next attempt, or None if the request must wait.

        `local_below` is --local-prefill-below, and None leaves that choice to the cost model. A request that needs a
        prefill node waits until one has room, so that it takes no lease that it would have to give back.
        """
        request = self.request
        if request.validates is not None:
            return self._place_validation(self.registry.nodes.get(request.validates))

        # A prompt's later choice waits for the decode node that has just served its first, and so has its KV.
        is_new = not request.generated and not self.history.failures
        leader_node = self.registry.nodes.get(request.follows) if request.follows and is_new else None
        if leader_node and leader_node.hello.layout.state_bytes and self._compatible_prefill(leader_node):
            # A hybrid model's decode node cannot reuse a state that it received. The prefill node has cached it.
            leader_node = None
        if leader_node and not leader_node.is_draining and could_ever_serve(leader_node, request):
            return Placement(leader_node, None, ALWAYS_LOCAL) if self._has_room(leader_node) else None

        needs_prompt_logprobs = request.sampling.prompt_logprobs and not request.generated
        keeps_failing = self.history.failures >= FAILURES_BEFORE_LOCAL + self.is_isolated
        must_be_local = self.history.is_last_chance or keeps_failing or needs_prompt_logprobs
        for decode in self._best_first("decode", self._can_decode_now, self._decode_penalties):
            compatible = None if must_be_local else self._compatible_prefill(decode)
            if compatible is None:
                return Placement(decode, None, ALWAYS_LOCAL)

            prefill = self.prefill_for(decode)
            below = self._local_threshold(local_below, decode, prefill, compatible)
            if not self.history.needs_prefill and decode.uncached_tokens(request) < max(1, below):
                return Placement(decode, None, below)
            if prefill:
                return Placement(decode, prefill, below)
        return None

    def blocking_role(self) -> Role:
        """Returns the role of the nodes that the request is waiting for, given that `place` found none."""
        return "prefill" if any(map(self._can_decode_now, self.registry.ready("decode"))) else "decode"

    def prefill_for(self, decode: NodeState) -> NodeState | None:
        """Returns the best prefill node that has room and can serve this decode node."""
        requirements = (decode.hello.arithmetic_id, *decode.hello.transports)
        if requirements not in self._chosen_prefills:
            may_mix = self._lacks_bit_identical_prefill(decode)

            def fits(node: NodeState) -> bool:
                is_compatible = may_mix or node.is_external or node.hello.arithmetic_id == decode.hello.arithmetic_id
                return is_compatible and self._has_room(node) and self._can_prefill_for(node, decode)

            ranked = self._best_first("prefill", fits, lambda node: (node in self.history.failed_on,))
            self._chosen_prefills[requirements] = next(ranked, None)
        return self._chosen_prefills[requirements]

    def _place_validation(self, prefill: NodeState | None) -> Placement | None:
        if prefill is None or prefill not in self.registry.unvalidated or not self._has_room(prefill):
            return None
        capable = self._best_first("decode", self._can_decode_now, self._decode_penalties)
        return next((Placement(decode, prefill, 0) for decode in capable if can_validate(decode, prefill)), None)

    def _local_threshold(
        self, setting: int | None, decode: NodeState, prefill: NodeState | None, compatible: NodeState
    ) -> int:
        """Returns the threshold for local prefill. It is higher if `prefill` is None, which means that all are full."""
        if self.is_isolated:
            return 0
        if setting is not None:
            return setting if prefill else setting * OVERFLOW_FACTOR
        below = costs.local_prefill_threshold(self.request, decode, prefill or compatible)
        return below if prefill else max(below, costs.OVERFLOW_PREFILL_TOKENS - decode.backlog_tokens)

    def _best_first(
        self, role: Role, fits: Callable[[NodeState], bool], penalties: Callable[[NodeState], tuple[bool, ...]]
    ) -> Iterator[NodeState]:
        """Yields the nodes that fit, best first.

        The whole pool is ranked only if the caller takes none of its shortlist.
        """
        pool = self.registry.pools[role]
        request = self.request
        preferred = [node for node in pool.shortlist(request) if fits(node) and not any(penalties(node))]
        yield from sorted(preferred, key=lambda node: node.cost(request))
        others = [node for node in pool.nodes if node not in preferred and fits(node)]
        yield from sorted(others, key=lambda node: (penalties(node), node.cost(request)))

    def _decode_penalties(self, decode: NodeState) -> tuple[bool, ...]:
        """Returns the reasons to avoid a decode node, as a sort key with the worst reason first."""
        request = self.request
        changes_arithmetic = self.history.arithmetic_id not in (None, decode.hello.arithmetic_id)
        cuts_short = bool(request.generated) and decode.pool_tokens < len(request.prompt) + request.sampling.max_tokens
        return (
            changes_arithmetic,
            cuts_short,
            decode in self.history.failed_on,
            self._lacks_bit_identical_prefill(decode),
        )

    def _lacks_bit_identical_prefill(self, decode: NodeState) -> bool:
        """Returns True if only prefill nodes with another arithmetic id could serve this decode node."""
        compatible = self._compatible_prefill(decode)
        return compatible is not None and compatible.hello.arithmetic_id != decode.hello.arithmetic_id

    def _compatible_prefill(self, decode: NodeState) -> NodeState | None:
        """Returns a prefill node that could serve this decode node, full or not.

        One with the same arithmetic id is preferred.
        """
        compatible = None
        for node in self.registry.ready("prefill"):
            if self._can_prefill_for(node, decode):
                compatible = node
                if node.hello.arithmetic_id == decode.hello.arithmetic_id:
                    break
        return compatible

    def _can_prefill_for(self, prefill: NodeState, decode: NodeState) -> bool:
        return (
            prefill.pool_tokens >= self.request.length - 1
            and (not self.request.salt or "cache_salt" in prefill.capabilities)
            and _share_a_transport(prefill, decode)
        )

    def _can_decode_now(self, node: NodeState) -> bool:
        return self._has_room(node) and could_ever_serve(node, self.request)

    def _has_room(self, node: NodeState) -> bool:
        is_allowed = node not in self.excluded and self.history.declined.get(node) != node.heartbeats
        return is_allowed and node.may_have_room(self.request)
