"""A decode node's logic: grants leases, runs each sequence once its KV is whole, and reports its tokens."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from decode_node.receiver import Receiver
from pd.core.pool import pages_for
from pd.core.sequence import Sequence
from pd.engine import Progress
from pd.node.role import NodeRole, Parts, Shell
from wire.messages import AttemptId, Declined, Failed, Load, Output, Prefill, Reason, Reserve, Reserved, Tokens
from wire.plan import PageTable
from wire.tenancy import Broken, Completed, Freed, State, Tenancies, Tenancy

PREFILL_TOKENS_PER_STEP = 4
"""Even the slowest prefill node reads about this many tokens in the time of one decode step."""


@dataclass(frozen=True)
class Lease:
    router: str
    sequence: Sequence
    reply: Reserved


class DecodeRole(NodeRole):
    def __init__(self, parts: Parts, shell: Shell, make_receiver: type[Receiver] = Receiver) -> None:
        self._parts = parts
        self._engine = parts.engine
        self._shell = shell
        self._leases: dict[AttemptId, Lease] = {}

        self._tenancies = Tenancies(
            shell.incarnation, parts.fingerprint, parts.layout, parts.max_requests, parts.max_writers
        )
        self._receiver = make_receiver(parts, shell, self._tenancies, self._settle)
        self.target = self._receiver.target

    async def serve(self) -> None:
        await self._receiver.serve()

    def take(self, router: str, order: Reserve | Prefill) -> None:
        if isinstance(order, Reserve):
            self._shell.to_router(router, self._reserve(router, order))
            self._settle()

    def renew(self, attempt: AttemptId) -> None:
        self._tenancies.renew(attempt, self._shell.now())

    def release(self, attempt: AttemptId) -> None:
        self._tenancies.release(attempt, self._shell.now())
        self._settle()

    def stepped(self, progress: list[Progress]) -> None:
        outputs: defaultdict[str, list[Output]] = defaultdict(list)
        for item in progress:
            sequence = item.sequence
            attempt, router = sequence.attempt, self._leases[sequence.attempt].router
            if item.error is not None:
                self._shell.to_router(router, Failed(attempt=attempt, detail=item.error, retry=False))
            elif item.token is not None:
                index = sequence.generated - 1
                outputs[router].append(
                    Output(attempt=attempt, first_index=index, tokens=(item.token,), finish=sequence.finish)
                )
            if item.error is not None or (item.token is not None and sequence.finish is not None):
                self._tenancies.release(attempt, self._shell.now())

        for router, batch in outputs.items():
            self._shell.to_router(router, Tokens(outputs=tuple(batch)))
        self._settle()

    def tick(self) -> None:
        self._tenancies.tick(self._shell.now())
        self._settle()

    def attempts(self, router: str) -> tuple[AttemptId, ...]:
        return tuple(
            attempt
            for attempt, tenancy in self._tenancies.by_attempt.items()
            if tenancy.state is not State.CANCELLING and self._leases[attempt].router == router
        )

    def load(self) -> Load:
        own = {
            "requests": len(self._leases),
            "kv_bytes_received": self._receiver.bytes_received,
            "bad_checksums": self._tenancies.bad_checksums,
            "fences": self._tenancies.fences,
            "rejections": dict(self._tenancies.rejections),
        }
        return self._engine.metrics().model_copy(update=own)

    def routes(self) -> dict[str, Callable[[], Any]]:
        return {"tenancies": lambda: {"tenancies": list(map(self._describe, self._tenancies.by_attempt.values()))}}

    def _reserve(self, router: str, order: Reserve) -> Reserved | Declined:
        attempt, tokens = order.attempt, order.prompt + order.generated
        if attempt in self._tenancies.tombstones:
            return Declined(attempt=attempt, reason=Reason.STALE, detail="the attempt has ended")
        if attempt in self._leases:
            return self._leases[attempt].reply
        if len(order.generated) >= order.sampling.max_tokens:
            return Declined(attempt=attempt, reason=Reason.INCOMPATIBLE, detail="no token is left to generate")
        if objection := self._parts.objection(tokens, len(order.prompt) + order.sampling.max_tokens):
            return Declined(attempt=attempt, reason=objection[0], detail=objection[1])

        sequence = Sequence(attempt, list(tokens), len(order.prompt), order.sampling)
        cached = self._engine.cached_tokens(sequence)
        missing = len(tokens) - 1 - cached
        end = cached + missing if missing >= order.local_below else cached
        if not self._make_room(sequence, transferred=end - cached):
            return Declined(attempt=attempt, reason=Reason.BUSY, detail="the pool is full")

        size = self._parts.layout.page_tokens
        table = PageTable(tuple(sequence.pages[cached // size : pages_for(end, size)]), first_token=cached)
        tenancy = self._tenancies.reserve(attempt, table, end, self._shell.now())

        reply = Reserved(attempt=attempt, ticket=tenancy.ticket, cached_tokens=cached, needs_transfer=end > cached)
        self._leases[attempt] = Lease(router, sequence, reply)
        self._shell.changed()
        return reply

    def _make_room(self, sequence: Sequence, transferred: int) -> bool:
        """Preempted sequences get their pages back before a newcomer gets any.

        A tenancy that waits for KV cannot be preempted, so it leaves running streams room to grow meanwhile.
        """
        if not self._tenancies.has_free_slot or self._engine.metrics().waiting:
            return False
        spare_pages = self._engine.growth(transferred // PREFILL_TOKENS_PER_STEP) if transferred else 0
        return self._engine.place(sequence, spare_pages)

    def _settle(self) -> None:
        while self._tenancies.effects:
            match effect := self._tenancies.effects.popleft():
                case Completed(tenancy):
                    self._receiver.revoke(tenancy.ticket)
                    sequence = self._leases[tenancy.attempt].sequence
                    sequence.computed = tenancy.end_token
                    self._engine.submit(sequence)
                    self._shell.changed()
                case Broken(tenancy, detail):
                    failure = Failed(attempt=tenancy.attempt, detail=f"the tenancy ended: {detail}", retry=True)
                    self._shell.to_router(self._leases[tenancy.attempt].router, failure)
                case Freed(tenancy):
                    self._receiver.revoke(tenancy.ticket)
                    self._engine.abort(self._leases.pop(tenancy.attempt).sequence)
                    self._shell.changed()
                case _:
                    self._receiver.perform(effect)

    def _describe(self, tenancy: Tenancy) -> dict[str, Any]:
        return {
            "request": tenancy.attempt.request,
            "attempt": tenancy.attempt.number,
            "state": tenancy.state,
            "slot": tenancy.ticket.slot,
            "generation": tenancy.ticket.generation,
            "live_writers": len(tenancy.live_writers),
            "age_s": round(self._shell.now() - tenancy.opened_at, 3),
        }
