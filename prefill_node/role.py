"""A prefill node's logic: computes each prompt, and sends every chunk while the next one computes."""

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
from wire.handoff.sender import HandoffSender, SendMessage, WriterEnded, WriterPhase, WriteSpan
from wire.handoff.tenancy import LEASE_TTL_S
from wire.handoff.tombstones import Tombstones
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
    """One pair of ranks' part in a job."""

    route: RankRoute
    peer: DecodeConnection
    sender: HandoffSender


@dataclass
class PrefillJob:
    router: str
    sequence: Sequence
    target: TransferTarget
    writers: list[PrefillWriter]  # those that have not ended
    taken_at: float
    renewed_at: float
    began_at: float | None = None
    computed_at: float | None = None
    retry: bool = True
    reason: Reason | None = None  # if the request itself is at fault
    error: str | None = None

    def stop(self, error: str) -> None:
        for writer in self.writers:
            writer.sender.stop(error)

    def note_progress(self, now: float) -> None:
        if self.began_at is None and self.sequence.num_cached_tokens is not None:
            self.began_at = now
        if self.computed_at is None and not self.sequence.num_uncomputed_tokens:
            self.computed_at = now
        for writer in self.writers:
            writer.sender.on_computed(self.sequence.num_computed_tokens, self.sequence.num_cached_tokens or 0)

    def report(self, now: float) -> Prefilled:
        assert self.began_at is not None and self.computed_at is not None
        waited_s, transfer_s = self.began_at - self.taken_at, now - self.computed_at
        return Prefilled(attempt=self.sequence.attempt, waited_s=waited_s, transfer_s=transfer_s)


class PrefillRole(NodeRole):
    def __init__(
        self,
        source: PrefillEngineInfo,
        shell: NodeContext,
        make_peer: type[DecodeConnection] = DecodeConnection,
        *,
        is_external_engine: bool = False,
    ) -> None:
        self._is_foreign = is_external_engine
        self._source = source
        self._engine = source.engine
        self._shell = shell
        self._make_peer = make_peer
        self._jobs: dict[AttemptId, PrefillJob] = {}
        self._peers: dict[tuple[str, RankPair], DecodeConnection] = {}  # by the decode node's incarnation
        self._broken_peers: list[DecodeConnection] = []  # closed once their last job has ended
        self._tombstones = Tombstones()
        self._sent_bytes: defaultdict[str, int] = defaultdict(int)  # by transport
        self._sending_s: defaultdict[str, float] = defaultdict(float)
        self._jitter = random.Random(shell.incarnation)

    def capabilities(self) -> set[str]:
        return set(CACHE_CAPABILITIES)

    async def serve(self) -> None:
        """Each peer runs its own socket."""

    def on_request(self, router: str, order: Reserve | Prefill) -> None:
        if not isinstance(order, Prefill) or order.attempt in self._jobs:
            return
        if objection := self._objection(order):
            self._shell.to_router(
                router, RequestDeclined(attempt=order.attempt, reason=objection[0], detail=objection[1])
            )
            return

        self._probe()
        now, pairs = self._shell.now(), writer_pairs(self._source.layout, order.target.layout)
        sequence = Sequence(order.attempt, list(order.tokens), len(order.tokens), sampling=None, salt=order.salt)
        sequence.next_token = order.next_token
        writers = [self._writer(order, ranks) for ranks in sorted(pairs)]
        self._jobs[order.attempt] = PrefillJob(router, sequence, order.target, writers, now, now)
        self._engine.submit(sequence)
        self._settle()
        self._shell.notify_load_changed()

    def renew(self, attempt: AttemptId) -> None:
        if job := self._jobs.get(attempt):
            job.renewed_at = self._shell.now()

    def release(self, attempt: AttemptId) -> None:
        self._tombstones.add(attempt, self._shell.now())
        if job := self._jobs.get(attempt):
            job.stop("the router released the attempt")
            self._settle()

    def fail(self, attempt: AttemptId, detail: str, *, retry: bool, reason: Reason | None = None) -> None:
        """The engine cannot compute it. `stepped` must follow."""
        job = self._jobs[attempt]
        job.retry, job.reason = retry, reason
        job.stop(detail)

    def on_step(self, progress: list[SequenceOutput]) -> None:
        for item in progress:
            if item.error is not None:
                self.fail(item.sequence.attempt, item.error.detail, retry=False)
        for job in self._jobs.values():
            job.note_progress(self._shell.now())
        self._settle()

    def tick(self) -> None:
        now = self._shell.now()
        self._tombstones.expire(now)
        self._probe()
        for job in self._jobs.values():
            for writer in job.writers:
                writer.sender.tick(now)
            if now - job.renewed_at >= LEASE_TTL_S:
                job.stop("its lease expired")
        self._settle()

    def attempts(self, router: str) -> tuple[AttemptId, ...]:
        return tuple(attempt for attempt, job in self._jobs.items() if job.router == router)

    def load(self) -> NodeStats:
        own = {"requests": len(self._jobs), "sent_bytes": dict(self._sent_bytes), "sending_s": dict(self._sending_s)}
        return self._engine.metrics().model_copy(update=own)

    def _objection(self, order: Prefill) -> tuple[Reason, str] | None:
        if order.attempt in self._tombstones:
            return Reason.STALE, "the attempt has ended"
        if order.target.layout.planes != self._source.layout.planes:
            return Reason.INCOMPATIBLE, "this node cannot write the decode node's layout"
        if objection := self._source.rejection_reason((*order.tokens, order.next_token or 0), len(order.tokens)):
            return objection
        return (Reason.BUSY, "the queue is full") if len(self._jobs) >= self._source.max_requests else None

    def _probe(self) -> None:
        for peer in self._peers.values():
            peer.probe()

    def _writer(self, order: Prefill, ranks: RankPair) -> PrefillWriter:
        peer = self._peer(order.tenancy_id.incarnation, ranks, order.target)
        admit = Admit(
            writer_id=WriterId(order.tenancy_id, ranks, peer.link_name),
            incarnation=self._shell.incarnation,
            fingerprint=self._source.fingerprint,
            layout=self._source.layout,
            end_token=len(order.tokens),
            on_device=self._source.on_device,
            from_external_engine=self._is_foreign,
        )
        route = RankRoute(self._source.layout, order.target.layout, ranks)
        return PrefillWriter(
            route, peer, HandoffSender(admit, self._jitter, self._shell.now(), self._source.span_tokens)
        )

    def _writers(self) -> Iterator[PrefillWriter]:
        return (writer for job in self._jobs.values() for writer in job.writers)

    def _peer(self, incarnation: str, ranks: RankPair, target: TransferTarget) -> DecodeConnection:
        key = incarnation, ranks
        if key in self._peers and self._peers[key].error is not None:
            self._broken_peers.append(self._peers.pop(key))
        if key not in self._peers:
            outlet = self._shell.ranks[ranks.source]
            self._peers[key] = self._make_peer(target, ranks, outlet, self._settle, self._heard)
        return self._peers[key]

    def _heard(self, peer: DecodeConnection, message: ToWriter) -> None:
        writer = next((writer for writer in self._writers() if writer.sender.writer_id == message.writer_id), None)
        if writer is not None:
            writer.sender.on_message(message, self._shell.now())
            self._settle()
        elif isinstance(message, Cancel):
            peer.send(Stopped(writer_id=message.writer_id))

    def _wrote(self, writer: PrefillWriter, transfer: int, copied: Copied | None) -> None:
        self._shell.transfers.end(transfer)
        if copied is None:
            writer.sender.on_write_failed(writer.peer.error or "the write failed")
        else:
            self._sent_bytes[writer.peer.transport] += copied.size
            self._sending_s[writer.peer.transport] += copied.seconds
            writer.sender.on_written(copied.checksum, self._shell.now())
        self._settle()

    def _settle(self) -> None:
        for job in list(self._jobs.values()):
            for writer in job.writers:
                self._follow_link(job, writer)
            while busy := next((writer for writer in job.writers if writer.sender.effects), None):
                self._perform(job, busy, busy.sender.effects.popleft())

        for key in [key for key, peer in self._peers.items() if peer.error is not None]:
            self._broken_peers.append(self._peers.pop(key))
        for peer in [peer for peer in self._broken_peers if all(each.peer is not peer for each in self._writers())]:
            self._broken_peers.remove(peer)
            peer.close()

    def _follow_link(self, job: PrefillJob, writer: PrefillWriter) -> None:
        sender = writer.sender
        if writer.peer.error is not None and sender.phase is WriterPhase.BACKING_OFF:
            writer.peer = self._peer(sender.writer_id.tenancy_id.incarnation, sender.writer_id.ranks, job.target)
            sender.relink(writer.peer.link_name)
        if writer.peer.error is not None:
            sender.stop(writer.peer.error)
        elif writer.peer.is_linked:
            sender.on_link_ready(self._shell.now())

    def _perform(self, job: PrefillJob, writer: PrefillWriter, effect: SendMessage | WriteSpan | WriterEnded) -> None:
        match effect:
            case SendMessage(message):
                writer.peer.send(message)
            case WriteSpan(target, span):
                ticket, _, link = writer.sender.writer_id
                source = self._source.page_table(job.sequence, 0, span.end)
                order = Copy(
                    link=link,
                    ticket=ticket,
                    route=writer.route,
                    source=source,
                    target=target,
                    span=span,
                    to_device=job.target.on_device,
                )
                writer.peer.write(order, partial(self._wrote, writer, self._shell.transfers.begin()))
            case WriterEnded(error):
                job.writers.remove(writer)
                if error is not None and job.error is None:
                    job.error = error
                    job.stop(error)
                if not job.writers:
                    self._end(job)

    def _end(self, job: PrefillJob) -> None:
        """No copy of any rank reads its pages any more."""
        attempt = job.sequence.attempt
        del self._jobs[attempt]
        self._tombstones.add(attempt, self._shell.now())
        self._engine.abort(job.sequence)
        if job.error is None:
            self._shell.to_router(job.router, job.report(self._shell.now()))
        else:
            failure = Failed(attempt=attempt, detail=job.error, retry=job.retry, reason=job.reason)
            self._shell.to_router(job.router, failure)
        self._shell.notify_load_changed()
