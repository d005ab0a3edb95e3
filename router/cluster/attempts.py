"""An attempt is one try at running a request on a decode node, with or without a prefill node."""

from collections.abc import Callable

from router.cluster.nodes import Assignment, NodeState
from router.cluster.placement import Placement
from router.cluster.request import Request
from wire.messages import AttemptId, FromRouter, Prefill, Release, Reserve, TenancyId

RESEND_RESERVE_S = 6.0

SendToNode = Callable[[NodeState, FromRouter], None]


class Attempt:
    """Sends an attempt's commands to its nodes, and keeps the router's record of what it holds there.

    From its creation until `release`, an attempt counts as a slot on its decode node and as an entry in its prefill
    node's queue. The nodes hear nothing until `send_reserve`.
    """

    def __init__(self, request: Request, number: int, placement: Placement, send: SendToNode, now: float) -> None:
        self.id = AttemptId(request.id, number)
        self.decode = placement.decode
        self.prefill = placement.prefill
        self.leased = False
        self.has_tokens = False
        self.began_at = now
        self._request = request
        self._send = send

        local_tokens = self.decode.uncached_tokens(request) if self.prefill is None else 0
        self.decode.assign(self.id, Assignment(now, self.decode.new_pages(request), local_tokens))
        if self.prefill is not None:
            self._assign_prefill(self.prefill, now)
        self._reserve = Reserve(
            attempt=self.id,
            prompt=request.prompt,
            generated=tuple(request.generated),
            sampling=request.sampling,
            local_below=placement.local_below,
            salt=request.salt,
            check=request.validates is not None,
        )
        self._reserve_sent_at: float | None = None

    def send_reserve(self, now: float) -> None:
        """Asks the decode node for the lease, unless it was granted or was asked for recently.

        The command is repeated because the grant may be lost, and the node would then hold the lease for ever.
        """
        if not self.leased and (self._reserve_sent_at is None or now >= self._reserve_sent_at + RESEND_RESERVE_S):
            self._reserve_sent_at = now
            self._send(self.decode, self._reserve)

    @property
    def nodes(self) -> list[NodeState]:
        return [self.decode] if self.prefill is None else [self.prefill, self.decode]

    @property
    def computing_on(self) -> NodeState | None:
        """The node that is computing the request now, which a crash would be attributed to."""
        return (self.prefill or self.decode) if self.leased else None

    def start_prefill(self, prefill: NodeState, tenancy_id: TenancyId, now: float) -> None:
        """Tells the prefill node to compute the KV of all tokens but the last, and to send it to the decode node."""
        *tokens, last = (*self._request.prompt, *self._request.generated)
        target = self.decode.hello.target
        assert target is not None
        if prefill is self.prefill:
            prefill.assignments[self.id].heard_at = now
        else:
            self._assign_prefill(prefill, now)
        command = Prefill(
            attempt=self.id,
            tokens=tuple(tokens),
            tenancy_id=tenancy_id,
            target=target,
            salt=self._request.salt,
            next_token=last,
            num_generated=len(self._request.generated),
        )
        self._send(prefill, command)

    def drop_prefill(self) -> None:
        """Frees the place on the prefill node, once its work is done or turns out not to be needed."""
        if self.prefill is not None:
            self.prefill.unassign(self.id)
            self.prefill = None

    def release(self) -> None:
        """Ends the attempt on all its nodes."""
        for node in self.nodes:
            node.unassign(self.id)
            if self._reserve_sent_at is not None:
                self._send(node, Release(attempt=self.id))

    def _assign_prefill(self, prefill: NodeState, now: float) -> None:
        self.prefill = prefill
        tokens = prefill.uncached_tokens(self._request)
        prefill.assign(self.id, Assignment(now, tokens=tokens, is_in_short_prompt_slot=not prefill.has_general_slot))
