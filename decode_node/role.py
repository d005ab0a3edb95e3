"""A decode node's logic: it grants leases, runs each sequence once its KV is complete, and reports its tokens."""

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
)
from wire.token_outputs import TokenOutput, pack_outputs

PREFILL_TOKENS_PER_STEP = 4
"""A deliberately low estimate of how many tokens a prefill node computes in the time of one decode step."""


@dataclass(frozen=True)
class Lease:
    """What a decode node holds for one attempt, from Reserve until its tenancy is freed."""

    router: str
    sequence: Sequence
    reply: Reserved  # sent again if the Reserve is repeated
    is_validation: bool
    matcher: GrammarMatcher | None


class DecodeRole(NodeRole):
    """Serves routers' Reserve requests. It does no I/O itself, so the simulator runs it too."""

    def __init__(
        self, loaded: LoadedEngine, context: NodeContext, make_transfer_server: type[TransferServer] = TransferServer
    ) -> None:
        self.leases: dict[AttemptId, Lease] = {}

        self._loaded = loaded
        self._engine = loaded.engine
        self._context = context
        self._external_handoffs = 0

        self._tenancies = Tenancies(
            context.incarnation, loaded.fingerprint, loaded.layout, loaded.max_requests, loaded.max_writers
        )
        self._transfer_server = make_transfer_server(loaded, context, self._tenancies, self._apply_effects)
        self._compiler = load_compiler(loaded)
        self._validator = KVValidator(loaded, context.ranks, self._on_validated)

    def capabilities(self) -> set[str]:
        capabilities = {*CACHE_CAPABILITIES, *SAMPLER_CAPABILITIES}
        if self._compiler is not None:
            capabilities.add("grammar")
        if self._validator.is_supported:
            capabilities.add(CHECKS_KV)
        return capabilities

    async def open(self) -> None:
        self.target = await self._transfer_server.open()

    async def serve(self) -> None:
        await self._transfer_server.serve()

    def on_request(self, router: str, request: Reserve | Prefill) -> None:
        """Grants or declines a Reserve, once any grammar is compiled. A repeat of a granted one gets the same reply."""
        if not isinstance(request, Reserve):
            return
        if rejection := self._rejection_reason(request):
            reason, detail = rejection
            self._context.to_router(router, RequestDeclined(attempt=request.attempt, reason=reason, detail=detail))
        elif request.attempt in self.leases:
            self._context.to_router(router, self.leases[request.attempt].reply)
        elif request.sampling.grammar is None:
            self._reply_to_reserve(router, request, None)
        else:
            assert self._compiler is not None
            self._compiler.start(router, request, partial(self._reply_to_reserve, router, request))

    def renew(self, attempt: AttemptId) -> None:
        self._tenancies.renew(attempt, self._context.now())

    def release(self, attempt: AttemptId) -> None:
        if self._compiler is not None:
            self._compiler.cancel(attempt)
        self._tenancies.release(attempt, self._context.now())
        self._apply_effects()

    def on_step(self, outputs: list[SequenceOutput]) -> None:
        """Sends the step's tokens, in one message for each router, and releases finished and failed sequences."""
        by_router: defaultdict[str, list[TokenOutput]] = defaultdict(list)
        for output in outputs:
            attempt = output.sequence.attempt
            router = self.leases[attempt].router
            has_ended = output.error is not None
            if output.error is not None:
                failure = Failed(attempt=attempt, detail=output.error.detail, retry=False, reason=output.error.reason)
                self._context.to_router(router, failure)
            elif output.tokens:
                token_output = _token_output(output.sequence, output.tokens)
                by_router[router].append(token_output)
                has_ended = token_output.finish is not None
            if has_ended:
                self._tenancies.release(attempt, self._context.now())

        for router, batch in by_router.items():
            self._context.to_router(router, pack_outputs(batch))
        self._validator.on_step()
        self._apply_effects()

    def tick(self) -> None:
        self._tenancies.tick(self._context.now())
        self._apply_effects()

    def attempts(self, router: str) -> tuple[AttemptId, ...]:
        leased = [
            attempt
            for attempt, tenancy in self._tenancies.by_attempt.items()
            if tenancy.state is not TenancyState.CANCELLING and self.leases[attempt].router == router
        ]
        compiling = [attempt for attempt, pending in self._compiling.items() if pending.router == router]
        return (*leased, *compiling)

    def stats(self) -> NodeStats:
        own = {
            "requests": len(self.leases) + len(self._compiling),
            "kv_bytes_received": self._transfer_server.bytes_received,
            "foreign_handoffs": self._external_handoffs,
            "bad_checksums": self._tenancies.bad_checksums,
            "fences": self._tenancies.fences,
            "rejections": dict(self._tenancies.rejections),
        }
        return self._engine.stats().model_copy(update=own)

    def routes(self) -> dict[str, Callable[[], Any]]:
        return {"tenancies": lambda: {"tenancies": list(map(self._describe, self._tenancies.by_attempt.values()))}}

    @property
    def _compiling(self) -> dict[AttemptId, PendingCompile]:
        """The attempts that wait for their grammar to compile. They have no lease yet."""
        return self._compiler.waiting if self._compiler else {}

    def _rejection_reason(self, request: Reserve) -> tuple[Reason, str] | None:
        """Returns why this node can never serve the request, or None if it can."""
        sampling = request.sampling
        if request.attempt in self._tenancies.tombstones:
            return Reason.STALE, "the attempt has ended"
        if len(request.generated) >= sampling.max_tokens:
            return Reason.INCOMPATIBLE, "no token is left to generate"
        if sampling.grammar is not None and self._compiler is None:
            return Reason.INCOMPATIBLE, "this node cannot enforce grammars"
        if request.check and not (self._validator.is_supported and len(request.prompt) > 1):
            return Reason.INCOMPATIBLE, "this node cannot check that KV"
        token_ids = request.prompt + request.generated + sampling.referenced_tokens
        return self._loaded.rejection_reason(token_ids, len(request.prompt) + sampling.max_tokens)

    def _reply_to_reserve(self, router: str, request: Reserve, matcher: GrammarMatcher | Exception | None) -> None:
        """Tries to reserve, and sends the reply.

        `matcher` is the compiled grammar, the error from compiling it, or None if the request has no grammar.
        """
        if isinstance(matcher, Exception):
            reason = Reason.BAD_GRAMMAR if isinstance(matcher, GrammarError) else Reason.INCOMPATIBLE
            declined = RequestDeclined(attempt=request.attempt, reason=reason, detail=str(matcher))
            self._context.to_router(router, declined)
            return

        reply = self._reserve(router, request, matcher)
        if matcher is not None and isinstance(reply, RequestDeclined):
            matcher.close()
        self._context.to_router(router, reply)
        self._apply_effects()

    def _reserve(self, router: str, request: Reserve, matcher: GrammarMatcher | None) -> Reserved | RequestDeclined:
        """Allocates the sequence's pages and opens its tenancy, or declines if there is no room.

        The transfer covers the uncached tokens but the last, whose logits this node needs. It is skipped if there are
        fewer than `local_below`, or if prompt logprobs are wanted.
        """
        attempt = request.attempt
        tokens = request.prompt + request.generated
        salt = secrets.token_bytes(16) if request.check else request.salt  # A validation must not hit the cache.
        sequence = Sequence(attempt, list(tokens), len(request.prompt), request.sampling, salt, matcher)
        num_uncached = len(tokens) - 1 - self._engine.cached_tokens(sequence)
        prefills_locally = num_uncached < request.local_below or bool(sequence.pending_prompt_logprobs)
        num_to_transfer = 0 if prefills_locally else num_uncached
        if not self._allocate(sequence, num_to_transfer):
            return RequestDeclined(attempt=attempt, reason=Reason.BUSY, detail="the pool is full")

        cached = sequence.num_computed_tokens
        end = len(tokens) - 1 if num_to_transfer else cached
        table = self._loaded.page_table(sequence, cached, end)
        tenancy = self._tenancies.reserve(attempt, table, end, self._context.now())

        reply = Reserved(attempt=attempt, tenancy_id=tenancy.id, cached_tokens=cached, needs_transfer=end > cached)
        self.leases[attempt] = Lease(router, sequence, reply, request.check, matcher)
        self._context.notify_load_changed()
        return reply

    def _allocate(self, sequence: Sequence, num_to_transfer: int) -> bool:
        """Allocates a new sequence's pages, and returns whether there was room.

        Preempted sequences get their pages back before a new one gets any. A tenancy that waits for KV cannot be
        preempted, so it must leave the pages that decoding sequences will need in the meantime.
        """
        if not self._tenancies.has_free_slot or self._engine.stats().waiting:
            return False
        spare_pages = 0
        if num_to_transfer:
            steps_meanwhile = num_to_transfer // PREFILL_TOKENS_PER_STEP
            spare_pages = self._engine.pages_needed_for(steps_meanwhile)
        return self._engine.allocate(sequence, spare_pages, for_transfer=num_to_transfer > 0)

    def _apply_effects(self) -> None:
        """Performs what the tenancies' state machine asks for. Every event must be followed by a call to this."""
        while self._tenancies.effects:
            effect = self._tenancies.effects.popleft()
            match effect:
                case TenancyCompleted(tenancy):
                    self._on_completed(tenancy)
                case TenancyFailed(tenancy, detail):
                    failure = Failed(attempt=tenancy.attempt, detail=f"the tenancy ended: {detail}", retry=True)
                    self._context.to_router(self.leases[tenancy.attempt].router, failure)
                case TenancyFreed(tenancy):
                    self._on_freed(tenancy)
                case _:
                    self._transfer_server.perform(effect)

    def _on_completed(self, tenancy: Tenancy) -> None:
        """Closes the pages to writers, and submits the sequence to the engine, or else starts its validation."""
        self._transfer_server.revoke(tenancy.id)
        lease = self.leases[tenancy.attempt]
        sequence = lease.sequence
        if lease.is_validation:
            self._validator.begin(sequence)
        else:
            sequence.num_computed_tokens = tenancy.end_token
            if tenancy.from_external_engine:
                self._external_handoffs += 1
            if tenancy.writers:  # Report the prefill node's cache hit, since a hit here saved it no compute.
                sequence.num_cached_tokens = tenancy.writers_cached_tokens
            self._engine.submit(sequence)
        self._context.notify_load_changed()

    def _on_freed(self, tenancy: Tenancy) -> None:
        """Releases everything that the attempt holds. Every lease ends here."""
        self._transfer_server.revoke(tenancy.id)
        self._validator.end(tenancy.attempt)
        lease = self.leases.pop(tenancy.attempt)
        self._engine.abort(lease.sequence)
        if lease.matcher is not None:
            lease.matcher.close()
        self._context.notify_load_changed()

    def _on_validated(self, result: Checked | Failed) -> None:
        """Reports a KV validation's result to the router, and ends its attempt."""
        self._context.to_router(self.leases[result.attempt].router, result)
        self.release(result.attempt)

    def _describe(self, tenancy: Tenancy) -> dict[str, Any]:
        """Returns a tenancy as `/tenancies` shows it."""
        return {
            "request": tenancy.attempt.request,
            "attempt": tenancy.attempt.number,
            "state": tenancy.state,
            "slot": tenancy.id.slot,
            "generation": tenancy.id.generation,
            "live_writers": len(tenancy.live_writers),
            "age_s": round(self._context.now() - tenancy.opened_at, 3),
        }


def _token_output(sequence: Sequence, tokens: tuple[Token, ...]) -> TokenOutput:
    """Returns the output for a sequence's new tokens. The first also has the prompt's cache hit and logprobs."""
    first_index = len(sequence.tokens) - sequence.prompt_length - len(tokens)
    output = TokenOutput(sequence.attempt, first_index, tokens, sequence.finish, sequence.used_sparse_kv)
    if first_index > 0:
        return output
    return output._replace(
        cached_tokens=sequence.num_cached_tokens or 0, prompt_logprobs=tuple(sequence.prompt_logprobs)
    )
