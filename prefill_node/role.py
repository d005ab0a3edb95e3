"""A prefill node's logic: it prefills each prompt, and sends each chunk's KV while the next chunk computes."""

import random
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from pd.config.capabilities import CACHE_CAPABILITIES
from pd.core.engine import SequenceOutput
from pd.core.sequence import Sequence
from pd.distributed.transfer_messages import Copied, Copy
from pd.node.role import NodeContext, NodeRole
from prefill_node.decode_connection import DecodeConnection
from prefill_node.engine import PrefillEngineInfo
from wire.handoff.tenancy import LEASE_TTL_S
from wire.handoff.tombstones import Tombstones
from wire.handoff.writer import SendMessage, WriterEnded, WriterPhase, WriterStateMachine, WriteSpan
from wire.kv.plan import RankPair, RankRoute, writer_pairs
from wire.messages import (
    Admit,
    AttemptId,
    Cancel,
    Failed,
    NodeStats,
    Prefill,
    Prefilled,
    Reason,
    RequestDeclined,
    Reserve,
    Stopped,
    ToWriter,
    TransferTarget,
    WriterId,
)


@dataclass(eq=False)
class PrefillWriter:
    """One pair of ranks' part in a job: its route, its connection and its state machine."""

    route: RankRoute
    connection: DecodeConnection
    state: WriterStateMachine


@dataclass
class PrefillJob:
    """One attempt's prefill, and the transfer of its KV."""

    router: str
    sequence: Sequence
    target: TransferTarget
    writers: list[PrefillWriter]  # those that have not ended
    received_at: float
    renewed_at: float
    began_at: float | None = None  # when its first chunk was scheduled
    computed_at: float | None = None  # when its last chunk was computed
    retry: bool = True  # whether, if it fails, a new attempt could fare better
    reason: Reason | None = None  # if the request itself is at fault
    error: str | None = None

    def stop(self, error: str) -> None:
        """Stops every writer. The job ends once none has a copy in flight."""
        for writer in self.writers:
            writer.state.stop(error)

    def note_progress(self, now: float) -> None:
        """Records when prefill began and ended, and tells the writers how many tokens they can send."""
        if self.began_at is None and self.sequence.num_cached_tokens is not None:
            self.began_at = now
        if self.computed_at is None and not self.sequence.num_uncomputed_tokens:
            self.computed_at = now
        for writer in self.writers:
            writer.state.on_computed(self.sequence.num_computed_tokens, self.sequence.num_cached_tokens or 0)

    def report(self, now: float) -> Prefilled:
        """Returns the message that tells the router of success, with the time spent queued and transferring."""
        assert self.began_at is not None and self.computed_at is not None
        waited_s = self.began_at - self.received_at
        transfer_s = now - self.computed_at
        return Prefilled(attempt=self.sequence.attempt, waited_s=waited_s, transfer_s=transfer_s)


class PrefillRole(NodeRole):
    """Serves routers' Prefill requests. It does no I/O itself, so the simulator runs it too."""

    def __init__(
        self,
        info: PrefillEngineInfo,
        context: NodeContext,
        make_connection: type[DecodeConnection] = DecodeConnection,
        *,
        is_external_engine: bool = False,
    ) -> None:
        self.jobs: dict[AttemptId, PrefillJob] = {}

        self._is_external_engine = is_external_engine
        self._info = info
        self._engine = info.engine
        self._context = context
        self._make_connection = make_connection
        self._connections: dict[tuple[str, RankPair], DecodeConnection] = {}  # by decode incarnation and ranks
        self._broken_connections: list[DecodeConnection] = []  # closed once their last job has ended
        self._tombstones = Tombstones()
        self._sent_bytes: defaultdict[str, int] = defaultdict(int)  # by transport
        self._sending_s: defaultdict[str, float] = defaultdict(float)
        self._jitter = random.Random(context.incarnation)

    def capabilities(self) -> set[str]:
        return set(CACHE_CAPABILITIES)

    async def serve(self) -> None:
        """Does nothing, since each DecodeConnection reads its own socket."""

    def on_request(self, router: str, request: Reserve | Prefill) -> None:
        """Starts a job for a Prefill, or declines it. A repeated request is ignored."""
        if not isinstance(request, Prefill) or request.attempt in self.jobs:
            return
        if rejection := self._rejection_reason(request):
            reason, detail = rejection
            self._context.to_router(router, RequestDeclined(attempt=request.attempt, reason=reason, detail=detail))
            return

        self._probe_connections()
        now = self._context.now()
        pairs = writer_pairs(self._info.layout, request.target.layout)
        tokens = list(request.tokens)
        sequence = Sequence(request.attempt, tokens, len(tokens), sampling=None, salt=request.salt)
        sequence.next_token = request.next_token
        sequence.prefill_end = max(0, len(tokens) - request.num_generated)
        writers = [self._new_writer(request, ranks) for ranks in sorted(pairs)]
        self.jobs[request.attempt] = PrefillJob(
            router, sequence, request.target, writers, received_at=now, renewed_at=now
        )
        self._engine.submit(sequence)
        self._apply_effects()
        self._context.notify_load_changed()

    def renew(self, attempt: AttemptId) -> None:
        if job := self.jobs.get(attempt):
            job.renewed_at = self._context.now()

    def release(self, attempt: AttemptId) -> None:
        self._tombstones.add(attempt, self._context.now())
        if job := self.jobs.get(attempt):
            job.stop("the router released the attempt")
            self._apply_effects()

    def fail(self, attempt: AttemptId, detail: str, *, retry: bool, reason: Reason | None = None) -> None:
        """Stops a job whose prompt the engine cannot compute. A call to `on_step` must follow."""
        job = self.jobs[attempt]
        job.retry = retry
        job.reason = reason
        job.stop(detail)

    def on_step(self, outputs: list[SequenceOutput]) -> None:
        """Lets the writers send what the step has computed."""
        for output in outputs:
            if output.error is not None:
                self.fail(output.sequence.attempt, output.error.detail, retry=False)
        for job in self.jobs.values():
            job.note_progress(self._context.now())
        self._apply_effects()

    def tick(self) -> None:
        """Runs the writers' timers, and stops the jobs whose leases have expired."""
        now = self._context.now()
        self._tombstones.expire(now)
        self._probe_connections()
        for job in self.jobs.values():
            for writer in job.writers:
                writer.state.tick(now)
            if now - job.renewed_at >= LEASE_TTL_S:
                job.stop("its lease expired")
        self._apply_effects()

    def attempts(self, router: str) -> tuple[AttemptId, ...]:
        return tuple(attempt for attempt, job in self.jobs.items() if job.router == router)

    def stats(self) -> NodeStats:
        own = {"requests": len(self.jobs), "sent_bytes": dict(self._sent_bytes), "sending_s": dict(self._sending_s)}
        return self._engine.stats().model_copy(update=own)

    def _rejection_reason(self, request: Prefill) -> tuple[Reason, str] | None:
        """Returns why this node cannot take the request, or None if it can."""
        if request.attempt in self._tombstones:
            return Reason.STALE, "the attempt has ended"
        if request.target.layout.planes != self._info.layout.planes:
            return Reason.INCOMPATIBLE, "this node cannot write the decode node's layout"
        if rejection := self._info.rejection_reason((*request.tokens, request.next_token or 0), len(request.tokens)):
            return rejection
        if len(self.jobs) >= self._info.max_requests:
            return Reason.BUSY, "the queue is full"
        return None

    def _probe_connections(self) -> None:
        for connection in self._connections.values():
            connection.probe()

    def _new_writer(self, request: Prefill, ranks: RankPair) -> PrefillWriter:
        """Returns the writer for one pair of ranks. It asks for admission once its link is up."""
        connection = self._connection_to(request.tenancy_id.incarnation, ranks, request.target)
        admit = Admit(
            writer_id=WriterId(request.tenancy_id, ranks, connection.link_name),
            incarnation=self._context.incarnation,
            fingerprint=self._info.fingerprint,
            layout=self._info.layout,
            end_token=len(request.tokens),
            on_device=self._info.on_device,
            from_external_engine=self._is_external_engine,
        )
        route = RankRoute(self._info.layout, request.target.layout, ranks)
        state = WriterStateMachine(admit, self._jitter, self._context.now(), self._info.span_tokens)
        return PrefillWriter(route, connection, state)

    def _writers(self) -> Iterator[PrefillWriter]:
        return (writer for job in self.jobs.values() for writer in job.writers)

    def _connection_to(self, incarnation: str, ranks: RankPair, target: TransferTarget) -> DecodeConnection:
        """Returns a working connection for this decode node and pair of ranks, and opens one if there is none."""
        key = incarnation, ranks
        if key in self._connections and self._connections[key].error is not None:
            self._broken_connections.append(self._connections.pop(key))
        if key not in self._connections:
            kv_sender = self._context.ranks[ranks.source]
            self._connections[key] = self._make_connection(
                target, ranks, kv_sender, self._apply_effects, self._on_writer_message
            )
        return self._connections[key]

    def _on_writer_message(self, connection: DecodeConnection, message: ToWriter) -> None:
        """Passes a decode node's message to its writer. A writer that has ended answers Cancel with Stopped again."""
        writer = next((writer for writer in self._writers() if writer.state.writer_id == message.writer_id), None)
        if writer is not None:
            writer.state.on_message(message, self._context.now())
            self._apply_effects()
        elif isinstance(message, Cancel):
            connection.send(Stopped(writer_id=message.writer_id))

    def _on_copied(self, writer: PrefillWriter, transfer: int, copied: Copied | None) -> None:
        """Takes the result of a copy, which is None if the link failed."""
        self._context.transfers.end(transfer)
        if copied is None:
            writer.state.on_write_failed(writer.connection.error or "the write failed")
        else:
            self._sent_bytes[writer.connection.transport] += copied.size
            self._sending_s[writer.connection.transport] += copied.seconds
            writer.state.on_written(copied.checksum, self._context.now())
        self._apply_effects()

    def _apply_effects(self) -> None:
        """Performs what the writers' state machines ask for. Every event must be followed by a call to this."""
        for job in list(self.jobs.values()):
            for writer in job.writers:
                self._sync_with_link(job, writer)
            # One writer's effect can stop the others, which gives them new effects, so each search starts anew.
            while pending := next((writer for writer in job.writers if writer.state.effects), None):
                self._perform(job, pending, pending.state.effects.popleft())
        self._close_broken_connections()

    def _close_broken_connections(self) -> None:
        """Takes failed connections out of use, and closes each once its last writer has ended."""
        for key, connection in list(self._connections.items()):
            if connection.error is not None:
                self._broken_connections.append(self._connections.pop(key))
        for connection in list(self._broken_connections):
            if all(writer.connection is not connection for writer in self._writers()):
                self._broken_connections.remove(connection)
                connection.close()

    def _sync_with_link(self, job: PrefillJob, writer: PrefillWriter) -> None:
        """Tells a writer that its link has come up or failed.

        A writer whose link fails while it waits to retry its admission gets a new link, and is not stopped.
        """
        state = writer.state
        if writer.connection.error is not None and state.phase is WriterPhase.BACKING_OFF:
            tenancy_id, ranks, _ = state.writer_id
            writer.connection = self._connection_to(tenancy_id.incarnation, ranks, job.target)
            state.relink(writer.connection.link_name)
        if writer.connection.error is not None:
            state.stop(writer.connection.error)
        elif writer.connection.is_linked:
            state.on_link_ready(self._context.now())

    def _perform(self, job: PrefillJob, writer: PrefillWriter, effect: SendMessage | WriteSpan | WriterEnded) -> None:
        """Performs one effect of a writer. The first writer to fail stops the job's others."""
        match effect:
            case SendMessage(message):
                writer.connection.send(message)
            case WriteSpan(target, span):
                tenancy_id, _, link = writer.state.writer_id
                source = self._info.page_table(job.sequence, 0, span.end)
                command = Copy(
                    link=link,
                    tenancy_id=tenancy_id,
                    route=writer.route,
                    source=source,
                    target=target,
                    span=span,
                    to_device=job.target.on_device,
                )
                transfer = self._context.transfers.begin()
                writer.connection.write(command, partial(self._on_copied, writer, transfer))
            case WriterEnded(error):
                job.writers.remove(writer)
                if error is not None and job.error is None:
                    job.error = error
                    job.stop(error)
                if not job.writers:
                    self._finish_job(job)

    def _finish_job(self, job: PrefillJob) -> None:
        """Frees a job's pages, and reports to the router. Every writer has ended, so no copy still reads the pages."""
        attempt = job.sequence.attempt
        del self.jobs[attempt]
        self._tombstones.add(attempt, self._context.now())
        self._engine.abort(job.sequence)
        if job.error is None:
            self._context.to_router(job.router, job.report(self._context.now()))
        else:
            failure = Failed(attempt=attempt, detail=job.error, retry=job.retry, reason=job.reason)
            self._context.to_router(job.router, failure)
        self._context.notify_load_changed()
