"""The receiver's side of the handoff: who may write to which pages, and when they can be reused.

This is a state machine without I/O or clock. Each event appends to `effects` what the node must then do.
"""

from collections import Counter, deque
from dataclasses import dataclass, field
from enum import StrEnum

from wire.handoff.tombstones import Tombstones
from wire.kv.layout import Layout
from wire.kv.plan import PageTable, RankPair, RankRoute, Span, writer_pairs
from wire.messages import (
    Accepted,
    Admit,
    AttemptId,
    Cancel,
    Done,
    FromWriter,
    Reason,
    Received,
    Stopped,
    TenancyId,
    ToWriter,
    WriterId,
    WriterRejected,
    Written,
)

LEASE_TTL_S = 15.0
CANCEL_REPEAT_S = 1.0
FENCE_AFTER_S = 5.0


class TenancyState(StrEnum):
    FREE = "free"
    RESERVED = "reserved"
    TRANSFERRING = "transferring"
    COMPLETE = "complete"
    CANCELLING = "cancelling"


_MOVES = {
    TenancyState.RESERVED: {TenancyState.TRANSFERRING, TenancyState.COMPLETE, TenancyState.FREE},
    TenancyState.TRANSFERRING: {TenancyState.COMPLETE, TenancyState.CANCELLING, TenancyState.FREE},
    TenancyState.COMPLETE: {TenancyState.FREE},
    TenancyState.CANCELLING: {TenancyState.FREE},
}


@dataclass
class AdmittedWriter:
    writer_id: WriterId
    incarnation: str
    peer: bytes
    on_device: bool
    written_to: int
    live: bool = True  # It may still touch the pages.


@dataclass(eq=False)
class Tenancy:
    attempt: AttemptId
    id: TenancyId
    table: PageTable  # the unshared pages that writers fill
    end_token: int
    opened_at: float
    renewed_at: float
    state: TenancyState = TenancyState.RESERVED
    source: Layout | None = None
    from_external_engine: bool = False
    expected: set[RankPair] = field(default_factory=set)
    writers: dict[RankPair, AdmittedWriter] = field(default_factory=dict)
    unchecked_spans: int = 0
    writers_cached_tokens: int = 0
    cancelled_at: float = 0.0
    reminded_at: float = 0.0

    @property
    def live_writers(self) -> list[AdmittedWriter]:
        return [writer for writer in self.writers.values() if writer.live]


@dataclass(frozen=True)
class ReplyToWriter:
    peer: bytes
    message: ToWriter


@dataclass(frozen=True)
class AllowWrites:
    """Let this writer's link write to the tenancy's pages, until it is Completed or Freed. Accepted waits for this."""

    tenancy: Tenancy
    writer_id: WriterId


@dataclass(frozen=True)
class VerifySpan:
    """Hash the bytes at which this span has landed, and report through `checked`."""

    tenancy_id: TenancyId
    route: RankRoute
    table: PageTable
    span: Span
    checksum: int
    from_device: bool

    @property
    def rank(self) -> int:
        return self.route.ranks.target


@dataclass(frozen=True)
class StartFence:
    """End this link, and report through `link_down` once it can write no more."""

    link: str


@dataclass(frozen=True)
class TenancyCompleted:
    tenancy: Tenancy


@dataclass(frozen=True)
class TenancyFailed:
    """The attempt cannot go on here. Its pages stay held until it is Freed."""

    tenancy: Tenancy
    detail: str


@dataclass(frozen=True)
class TenancyFreed:
    tenancy: Tenancy


Effect = ReplyToWriter | AllowWrites | VerifySpan | StartFence | TenancyCompleted | TenancyFailed | TenancyFreed


class Tenancies:
    def __init__(self, incarnation: str, fingerprint: str, layout: Layout, slots: int, max_writers: int) -> None:
        self.effects: deque[Effect] = deque()
        self.by_attempt: dict[AttemptId, Tenancy] = {}
        self.tombstones = Tombstones()
        self.rejections: Counter[Reason] = Counter()
        self.bad_checksums = 0
        self.fences = 0

        self._incarnation = incarnation
        self._fingerprint = fingerprint
        self._layout = layout
        self._max_writers = max_writers
        self._by_ticket: dict[TenancyId, Tenancy] = {}
        self._generations = [0] * slots
        self._free_slots = deque(range(slots))
        self._links: set[str] = set()
        self._fenced: dict[str, str] = {}  # each link's writer

    @property
    def has_free_slot(self) -> bool:
        return bool(self._free_slots)

    def reserve(self, attempt: AttemptId, table: PageTable, end_token: int, now: float) -> Tenancy:
        """Opens a tenancy that waits for the tokens from `table.first_token` to `end_token`, if any."""
        assert attempt not in self.by_attempt and attempt not in self.tombstones
        slot = self._free_slots.popleft()
        self._generations[slot] += 1
        ticket = TenancyId(self._incarnation, slot, self._generations[slot])

        tenancy = Tenancy(attempt, ticket, table, end_token, opened_at=now, renewed_at=now)
        self.by_attempt[attempt] = self._by_ticket[ticket] = tenancy
        if end_token <= table.first_token:
            self._move(tenancy, TenancyState.COMPLETE)
        return tenancy

    def renew(self, attempt: AttemptId, now: float) -> None:
        if tenancy := self.by_attempt.get(attempt):
            tenancy.renewed_at = now

    def release(self, attempt: AttemptId, now: float) -> None:
        self.tombstones.add(attempt, now)
        tenancy = self.by_attempt.get(attempt)
        if tenancy is None or tenancy.state is TenancyState.CANCELLING:
            return

        if tenancy.live_writers:
            self._move(tenancy, TenancyState.CANCELLING)
            tenancy.cancelled_at = now
            self._send_cancels(tenancy, now)
        else:
            self._move(tenancy, TenancyState.FREE)

    def on_message(self, peer: bytes, message: FromWriter, now: float) -> None:
        tenancy = self._by_ticket.get(message.writer_id.tenancy_id)
        if isinstance(message, Admit):
            answer = self._admit(tenancy, peer, message)
            if isinstance(answer, WriterRejected):
                self.rejections[answer.reason] += 1
            self.effects.append(ReplyToWriter(peer, answer))
            return

        writer = tenancy.writers.get(message.writer_id.ranks) if tenancy else None
        if tenancy is None or writer is None or writer.writer_id != message.writer_id:
            if isinstance(message, Done):
                self.effects.append(ReplyToWriter(peer, _stale(message.writer_id)))
        elif isinstance(message, Stopped):
            self._lose_writer(tenancy, writer, "its writer stopped", now)
        else:
            self._take_span(tenancy, writer, message, now)

    def on_span_verified(self, ticket: TenancyId, agrees: bool, now: float) -> None:
        tenancy = self._by_ticket.get(ticket)
        if tenancy is None or tenancy.state is not TenancyState.TRANSFERRING:
            return

        tenancy.unchecked_spans -= 1
        finished = tenancy.expected == tenancy.writers.keys() and not tenancy.live_writers
        if not agrees:
            self.bad_checksums += 1
            self._break(tenancy, "the KV that arrived failed its checksum", now)
        elif finished and tenancy.unchecked_spans == 0:
            self._move(tenancy, TenancyState.COMPLETE)

    def on_link_up(self, link: str) -> None:
        self._links.add(link)

    def on_link_down(self, link: str, now: float) -> None:
        """No byte can arrive on this link any more."""
        self._links.discard(link)
        self._fenced.pop(link, None)
        for tenancy in list(self.by_attempt.values()):
            for writer in tenancy.live_writers:
                if writer.writer_id.link == link:
                    self._lose_writer(tenancy, writer, "its writer's link was lost", now)

    def tick(self, now: float) -> None:
        self.tombstones.expire(now)
        for tenancy in list(self.by_attempt.values()):
            if tenancy.state is TenancyState.CANCELLING:
                self._press_writers(tenancy, now)
            elif now - tenancy.renewed_at >= LEASE_TTL_S:
                self._break(tenancy, "its lease expired", now)

    def _admit(self, tenancy: Tenancy | None, peer: bytes, admit: Admit) -> Accepted | WriterRejected:
        claim = admit.writer_id
        if tenancy is None or tenancy.state is TenancyState.CANCELLING:
            return _stale(claim)

        writer = tenancy.writers.get(claim.ranks)
        if writer is None or writer.writer_id != claim:
            if objection := self._objection(tenancy, admit):
                return WriterRejected(writer_id=claim, reason=objection[0], detail=objection[1])
            if tenancy.state is TenancyState.RESERVED:
                tenancy.source, tenancy.from_external_engine = admit.layout, admit.from_external_engine
                tenancy.expected = writer_pairs(admit.layout, self._layout)
                self._move(tenancy, TenancyState.TRANSFERRING)
            start = tenancy.table.first_token
            tenancy.writers[claim.ranks] = AdmittedWriter(
                claim, admit.incarnation, peer, admit.on_device, written_to=start
            )
            self.effects.append(AllowWrites(tenancy, claim))

        table = tenancy.table
        return Accepted(
            writer_id=claim, first_token=table.first_token, pages=table.pages, state_offset=table.state_offset
        )

    def _objection(self, tenancy: Tenancy, admit: Admit) -> tuple[Reason, str] | None:
        claim = admit.writer_id
        if claim.ranks in tenancy.writers:
            return Reason.DUPLICATE_RANK, f"another process writes ranks {tuple(claim.ranks)}"
        if tenancy.state is TenancyState.COMPLETE:
            return Reason.STALE, "the tenancy needs no more KV"
        if admit.fingerprint != self._fingerprint:
            return Reason.INCOMPATIBLE, f"fingerprint {admit.fingerprint} is not {self._fingerprint}"
        if admit.layout.planes != self._layout.planes or tenancy.source not in (None, admit.layout):
            return Reason.INCOMPATIBLE, "the writer's layout does not fit this transfer"
        if claim.ranks not in writer_pairs(admit.layout, self._layout):
            return Reason.INCOMPATIBLE, f"ranks {tuple(claim.ranks)} have nothing to write"
        if admit.end_token != tenancy.end_token:
            reason = Reason.TOO_LONG if admit.end_token > tenancy.end_token else Reason.INCOMPATIBLE
            return reason, f"the writer has {admit.end_token:,} tokens; the tenancy takes {tenancy.end_token:,}"
        if admit.incarnation in self._fenced.values():
            return Reason.CANCELLING, "a link of this writer is being fenced"
        if claim.link not in self._links:
            return Reason.BUSY, "this writer's link is not set up yet"
        if sum(len(other.live_writers) for other in self.by_attempt.values()) >= self._max_writers:
            return Reason.BUSY, f"the node has its limit of {self._max_writers} writers"
        return None

    def _take_span(self, tenancy: Tenancy, writer: AdmittedWriter, message: Written | Done, now: float) -> None:
        span = Span(message.start, message.end, last=isinstance(message, Done))
        if span.last:
            self.effects.append(ReplyToWriter(writer.peer, Received(writer_id=writer.writer_id)))
        if not writer.live or (span.end <= writer.written_to and not span.last):
            return  # a repeat

        writer.live = not span.last
        in_order = writer.written_to == span.start < span.end <= tenancy.end_token
        if tenancy.state is TenancyState.CANCELLING:
            self._free_if_quiet(tenancy)
        elif not in_order or span.last != (span.end == tenancy.end_token):
            self._break(tenancy, f"tokens {span.start} to {span.end} came when {writer.written_to} was due", now)
        else:
            assert tenancy.source is not None
            writer.written_to = span.end
            tenancy.unchecked_spans += 1
            if isinstance(message, Done):
                tenancy.writers_cached_tokens = message.cached_tokens
            route = RankRoute(tenancy.source, self._layout, writer.writer_id.ranks)
            self.effects.append(VerifySpan(tenancy.id, route, tenancy.table, span, message.checksum, writer.on_device))

    def _lose_writer(self, tenancy: Tenancy, writer: AdmittedWriter, detail: str, now: float) -> None:
        if not writer.live:
            return
        writer.live = False
        if tenancy.state is TenancyState.CANCELLING:
            self._free_if_quiet(tenancy)
        else:
            self._break(tenancy, detail, now)

    def _break(self, tenancy: Tenancy, detail: str, now: float) -> None:
        self.effects.append(TenancyFailed(tenancy, detail))
        self.release(tenancy.attempt, now)

    def _free_if_quiet(self, tenancy: Tenancy) -> None:
        if not tenancy.live_writers:
            self._move(tenancy, TenancyState.FREE)

    def _press_writers(self, tenancy: Tenancy, now: float) -> None:
        """Time alone never frees a page: a paused writer would wake and finish its copy."""
        if now - tenancy.reminded_at >= CANCEL_REPEAT_S:
            self._send_cancels(tenancy, now)
        for writer in tenancy.live_writers if now - tenancy.cancelled_at >= FENCE_AFTER_S else ():
            if writer.writer_id.link not in self._fenced:
                self._fenced[writer.writer_id.link] = writer.incarnation
                self.fences += 1
                self.effects.append(StartFence(writer.writer_id.link))

    def _send_cancels(self, tenancy: Tenancy, now: float) -> None:
        tenancy.reminded_at = now
        self.effects.extend(
            ReplyToWriter(writer.peer, Cancel(writer_id=writer.writer_id)) for writer in tenancy.live_writers
        )

    def _move(self, tenancy: Tenancy, state: TenancyState) -> None:
        assert state in _MOVES[tenancy.state]
        assert state in (TenancyState.TRANSFERRING, TenancyState.CANCELLING) or not tenancy.live_writers
        tenancy.state = state

        if state is TenancyState.COMPLETE:
            self.effects.append(TenancyCompleted(tenancy))
        elif state is TenancyState.FREE:
            del self.by_attempt[tenancy.attempt], self._by_ticket[tenancy.id]
            self._free_slots.append(tenancy.id.slot)
            self.effects.append(TenancyFreed(tenancy))


def _stale(claim: WriterId) -> WriterRejected:
    return WriterRejected(writer_id=claim, reason=Reason.STALE, detail="the tenancy has ended")
