"""One try at a request: its orders to nodes, and what it holds on them."""

from collections.abc import Callable

from router.cluster.nodes import Assignment, NodeState
from router.cluster.placement import Placement
from router.cluster.request import Request
from wire.messages import AttemptId, FromRouter, Prefill, Release, Reserve, TenancyId

ASK_AGAIN_S = 6.0

SendToNode = Callable[[NodeState, FromRouter], None]


class Attempt:
    """An attempt holds a slot on its decode node and a place in its prefill node's queue. `ask` asks for the lease."""

    def __init__(self, request: Request, number: int, placement: Placement, send: SendToNode, now: float) -> None:
        self.id = AttemptId(request.id, number)
        self.decode = placement.decode
        self.prefill = placement.prefill
        self.leased = False
        self.has_tokens = False
        self.began_at = now
        self._request = request
        self._send = send

        reads = self.decode.uncached_tokens(request) if self.prefill is None else 0
        self.decode.assign(self.id, Assignment(now, self.decode.new_pages(request), reads))
        if self.prefill is not None:
            self._queue_on(self.prefill, now)
        self._order = Reserve(
            attempt=self.id,
            prompt=request.prompt,
            generated=tuple(request.generated),
            sampling=request.sampling,
            local_below=placement.local_below,
            salt=request.salt,
            check=request.validates is not None,
        )
        self._asked_at: float | None = None

    def send_reserve(self, now: float) -> None:
        """Again and again until there is a lease, since the node would hold one whose grant was lost for ever."""
        if not self.leased and (self._asked_at is None or now >= self._asked_at + ASK_AGAIN_S):
            self._asked_at = now
            self._send(self.decode, self._order)

    @property
    def nodes(self) -> list[NodeState]:
        return [self.decode] if self.prefill is None else [self.prefill, self.decode]

    @property
    def computing_on(self) -> NodeState | None:
        return (self.prefill or self.decode) if self.leased else None

    def start_prefill(self, prefill: NodeState, ticket: TenancyId, now: float) -> None:
        target, (*tokens, last) = self.decode.hello.target, (*self._request.prompt, *self._request.generated)
        assert target is not None
        if prefill is self.prefill:
            prefill.assignments[self.id].heard_at = now
        else:
            self._queue_on(prefill, now)
        salt = self._request.salt
        order = Prefill(
            attempt=self.id, tokens=tuple(tokens), tenancy_id=ticket, target=target, salt=salt, next_token=last
        )
        self._send(prefill, order)

    def drop_prefill(self) -> None:
        if self.prefill is not None:
            self.prefill.unassign(self.id)
            self.prefill = None

    def release(self) -> None:
        for node in self.nodes:
            node.unassign(self.id)
            if self._asked_at is not None:
                self._send(node, Release(attempt=self.id))

    def _queue_on(self, prefill: NodeState, now: float) -> None:
        self.prefill = prefill
        tokens = prefill.uncached_tokens(self._request)
        prefill.assign(self.id, Assignment(now, tokens=tokens, is_in_short_prompt_slot=not prefill.has_general_slot))
