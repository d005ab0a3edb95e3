"""A decode node's logic: grants leases, runs each sequence once its KV is whole, and reports its tokens."""

import secrets
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from decode_node.grammar.backend import GrammarMatcher
from decode_node.grammar.compiler import PendingCompile, load_compiler
from decode_node.kv_validation import KVValidator
from decode_node.transfer import TransferServer
from pd.config.capabilities import CACHE_CAPABILITIES, SAMPLER_CAPABILITIES
from pd.core.engine import SequenceOutput
from pd.core.sequence import Sequence
from pd.errors import GrammarError
from pd.node.role import LoadedEngine, NodeContext, NodeRole
from wire.handoff.tenancy import Tenancies, Tenancy, TenancyCompleted, TenancyFailed, TenancyFreed, TenancyState
from wire.messages import (
    CHECKS_KV,
    AttemptId,
    Checked,
    Failed,
    NodeStats,
    Prefill,
    Reason,
    RequestDeclined,
    Reserve,
    Reserved,
    Token,
    TokenOutput,
    Tokens,
)

PREFILL_TOKENS_PER_STEP = 4
"""Even the slowest prefill node reads about this many tokens in the time of one decode step."""


@dataclass(frozen=True)
class Lease:
    router: str
    sequence: Sequence
    reply: Reserved
    is_check: bool
    matcher: GrammarMatcher | None


class DecodeRole(NodeRole):
    def __init__(
        self, parts: LoadedEngine, shell: NodeContext, make_receiver: type[TransferServer] = TransferServer
    ) -> None:
        self._parts = parts
        self._engine = parts.engine
        self._shell = shell
        self._leases: dict[AttemptId, Lease] = {}
        self._foreign_handoffs = 0

        self._tenancies = Tenancies(
            shell.incarnation, parts.fingerprint, parts.layout, parts.max_requests, parts.max_writers
        )
        self._receiver = make_receiver(parts, shell, self._tenancies, self._settle)
        self._compiler = load_compiler(parts)
        self._examiner = KVValidator(parts, shell.ranks, self._judge)

    def capabilities(self) -> set[str]:
        optional = {"grammar": self._compiler is not None, CHECKS_KV: self._examiner.is_able}
        return {*CACHE_CAPABILITIES, *SAMPLER_CAPABILITIES, *(name for name, has in optional.items() if has)}

    async def open(self) -> None:
        self.target = await self._receiver.open()

    async def serve(self) -> None:
        await self._receiver.serve()

    def on_request(self, router: str, order: Reserve | Prefill) -> None:
        if not isinstance(order, Reserve):
            return
        if objection := self._objection(order):
            self._shell.to_router(
                router, RequestDeclined(attempt=order.attempt, reason=objection[0], detail=objection[1])
            )
        elif order.attempt in self._leases:
            self._shell.to_router(router, self._leases[order.attempt].reply)
        elif order.sampling.grammar is None:
            self._answer(router, order, None)
        else:
            assert self._compiler is not None
            self._compiler.start(router, order, partial(self._answer, router, order))

    def renew(self, attempt: AttemptId) -> None:
        self._tenancies.renew(attempt, self._shell.now())

    def release(self, attempt: AttemptId) -> None:
        if self._compiler is not None:
            self._compiler.cancel(attempt)
        self._tenancies.release(attempt, self._shell.now())
        self._settle()

    def on_step(self, progress: list[SequenceOutput]) -> None:
        outputs: defaultdict[str, list[TokenOutput]] = defaultdict(list)
        for item in progress:
            sequence = item.sequence
            attempt, router = sequence.attempt, self._leases[sequence.attempt].router
            if item.error is not None:
                failure = Failed(attempt=attempt, detail=item.error.detail, retry=False, reason=item.error.reason)
                self._shell.to_router(router, failure)
            elif item.tokens:
                outputs[router].append(_output(sequence, item.tokens))
            if item.error is not None or (item.tokens and sequence.finish is not None):
                self._tenancies.release(attempt, self._shell.now())

        for router, batch in outputs.items():
            self._shell.to_router(router, Tokens(outputs=tuple(batch)))
        self._examiner.stepped()
        self._settle()

    def tick(self) -> None:
        self._tenancies.tick(self._shell.now())
        self._settle()

    def attempts(self, router: str) -> tuple[AttemptId, ...]:
        leased = (
            attempt
            for attempt, tenancy in self._tenancies.by_attempt.items()
            if tenancy.state is not TenancyState.CANCELLING and self._leases[attempt].router == router
        )
        return (*leased, *(attempt for attempt, waiting in self._compiling.items() if waiting.router == router))

    def load(self) -> NodeStats:
        own = {
            "requests": len(self._leases) + len(self._compiling),
            "kv_bytes_received": self._receiver.bytes_received,
            "foreign_handoffs": self._foreign_handoffs,
            "bad_checksums": self._tenancies.bad_checksums,
            "fences": self._tenancies.fences,
            "rejections": dict(self._tenancies.rejections),
        }
        return self._engine.metrics().model_copy(update=own)

    def routes(self) -> dict[str, Callable[[], Any]]:
        return {"tenancies": lambda: {"tenancies": list(map(self._describe, self._tenancies.by_attempt.values()))}}

    @property
    def _compiling(self) -> dict[AttemptId, PendingCompile]:
        return self._compiler.waiting if self._compiler else {}

    def _objection(self, order: Reserve) -> tuple[Reason, str] | None:
        sampling = order.sampling
        if order.attempt in self._tenancies.tombstones:
            return Reason.STALE, "the attempt has ended"
        if len(order.generated) >= sampling.max_tokens:
            return Reason.INCOMPATIBLE, "no token is left to generate"
        if sampling.grammar is not None and self._compiler is None:
            return Reason.INCOMPATIBLE, "this node cannot enforce grammars"
        if order.check and not (self._examiner.is_able and len(order.prompt) > 1):
            return Reason.INCOMPATIBLE, "this node cannot check that KV"
        named = order.prompt + order.generated + sampling.referenced_tokens
        return self._parts.rejection_reason(named, len(order.prompt) + sampling.max_tokens)

    def _answer(self, router: str, order: Reserve, matcher: GrammarMatcher | Exception | None) -> None:
        if isinstance(matcher, Exception):
            reason = Reason.BAD_GRAMMAR if isinstance(matcher, GrammarError) else Reason.INCOMPATIBLE
            self._shell.to_router(router, RequestDeclined(attempt=order.attempt, reason=reason, detail=str(matcher)))
            return

        reply = self._reserve(router, order, matcher)
        if matcher is not None and isinstance(reply, RequestDeclined):
            matcher.close()
        self._shell.to_router(router, reply)
        self._settle()

    def _reserve(self, router: str, order: Reserve, matcher: GrammarMatcher | None) -> Reserved | RequestDeclined:
        attempt, tokens = order.attempt, order.prompt + order.generated
        salt = secrets.token_bytes(16) if order.check else order.salt  # Nothing may be cached of a check.
        sequence = Sequence(attempt, list(tokens), len(order.prompt), order.sampling, salt, matcher)
        missing = len(tokens) - 1 - self._engine.cached_tokens(sequence)
        transferred = missing if missing >= order.local_below and not sequence.pending_prompt_logprobs else 0
        if not self._make_room(sequence, transferred):
            return RequestDeclined(attempt=attempt, reason=Reason.BUSY, detail="the pool is full")

        cached = sequence.num_computed_tokens
        end = len(tokens) - 1 if transferred else cached
        tenancy = self._tenancies.reserve(
            attempt, self._parts.page_table(sequence, cached, end), end, self._shell.now()
        )

        reply = Reserved(attempt=attempt, tenancy_id=tenancy.id, cached_tokens=cached, needs_transfer=end > cached)
        self._leases[attempt] = Lease(router, sequence, reply, order.check, matcher)
        self._shell.notify_load_changed()
        return reply

    def _make_room(self, sequence: Sequence, transferred: int) -> bool:
        """Preempted sequences get their pages back before a newcomer gets any.

        A tenancy that waits for KV cannot be preempted, so it leaves running streams room to grow meanwhile.
        """
        if not self._tenancies.has_free_slot or self._engine.metrics().waiting:
            return False
        spare_pages = self._engine.pages_needed_for(transferred // PREFILL_TOKENS_PER_STEP) if transferred else 0
        return self._engine.allocate(sequence, spare_pages, for_transfer=transferred > 0)

    def _settle(self) -> None:
        while self._tenancies.effects:
            match effect := self._tenancies.effects.popleft():
                case TenancyCompleted(tenancy) if self._leases[tenancy.attempt].is_check:
                    self._receiver.revoke(tenancy.id)
                    self._examiner.begin(self._leases[tenancy.attempt].sequence)
                    self._shell.notify_load_changed()
                case TenancyCompleted(tenancy):
                    self._receiver.revoke(tenancy.id)
                    sequence = self._leases[tenancy.attempt].sequence
                    sequence.num_computed_tokens = tenancy.end_token
                    self._foreign_handoffs += tenancy.from_external_engine
                    if tenancy.writers:  # A prefill node computes all that it lacks itself, whatever is cached here.
                        sequence.num_cached_tokens = tenancy.writers_cached_tokens
                    self._engine.submit(sequence)
                    self._shell.notify_load_changed()
                case TenancyFailed(tenancy, detail):
                    failure = Failed(attempt=tenancy.attempt, detail=f"the tenancy ended: {detail}", retry=True)
                    self._shell.to_router(self._leases[tenancy.attempt].router, failure)
                case TenancyFreed(tenancy):
                    self._receiver.revoke(tenancy.id)
                    self._examiner.end(tenancy.attempt)
                    lease = self._leases.pop(tenancy.attempt)
                    self._engine.abort(lease.sequence)
                    if lease.matcher is not None:
                        lease.matcher.close()
                    self._shell.notify_load_changed()
                case _:
                    self._receiver.perform(effect)

    def _judge(self, verdict: Checked | Failed) -> None:
        self._shell.to_router(self._leases[verdict.attempt].router, verdict)
        self.release(verdict.attempt)

    def _describe(self, tenancy: Tenancy) -> dict[str, Any]:
        return {
            "request": tenancy.attempt.request,
            "attempt": tenancy.attempt.number,
            "state": tenancy.state,
            "slot": tenancy.id.slot,
            "generation": tenancy.id.generation,
            "live_writers": len(tenancy.live_writers),
            "age_s": round(self._shell.now() - tenancy.opened_at, 3),
        }


def _output(sequence: Sequence, tokens: tuple[Token, ...]) -> TokenOutput:
    is_first = sequence.num_generated_tokens == len(tokens)
    return TokenOutput(
        attempt=sequence.attempt,
        first_index=sequence.num_generated_tokens - len(tokens),
        tokens=tokens,
        finish=sequence.finish,
        used_sparse_kv=sequence.used_sparse_kv,
        cached_tokens=(sequence.num_cached_tokens or 0) if is_first else 0,
        prompt_logprobs=tuple(sequence.prompt_logprobs) if is_first else (),
    )
