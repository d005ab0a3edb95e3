"""The decode node's side of the KV handoff: who may write to which pages, and when the pages can be reused.

A tenancy is the KV memory that is preallocated for one attempt. Its life goes like this:

1. The router reserves it. It takes a slot and that slot's next generation, which together make its id, so a late
   message for an earlier tenant of the slot matches nothing.
2. Each writer (a pair of a prefill rank and a decode rank) asks to be admitted. Once admitted it is *live*: it may
   write to the pages at any moment, until it says Done or Stopped, or its link goes down.
3. Writers announce spans of tokens in order, each with a checksum, and the node verifies the bytes that arrived.
4. Once every expected writer is done and every span is verified, the tenancy is complete, and the sequence may run.
5. A release, an expired lease or a failed transfer ends it. If no writer is live, its pages are free at once.
   Otherwise it repeats Cancel, then fences (forcibly closes) the writers' links, and holds the pages until the last
   writer is gone.

The invariant is that pages are neither used nor freed while a writer is live. No timeout overrides this, because a
paused writer could wake and finish its copy into another sequence's KV.

`TRANSITIONS` lists every change of state, as docs/internals/protocol.md does. The state machine has no I/O and no
clock: its caller passes the time in, and performs whatever each call appends to `effects`.
"""

from collections import Counter, deque
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto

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
    """The stages of a tenancy's life. `/tenancies` shows these values."""

    FREE = "free"
    RESERVED = "reserved"
    TRANSFERRING = "transferring"
    COMPLETE = "complete"
    CANCELLING = "cancelling"


class TenancyEvent(Enum):
    """What can change a tenancy's state."""

    RESERVE_GRANTED = auto()
    NOTHING_TO_TRANSFER = auto()  # The node has the tokens cached, or will prefill them itself.
    WRITER_ADMITTED = auto()
    ALL_SPANS_VERIFIED = auto()  # Every expected writer has sent Done, and every checksum agrees.
    ENDED = auto()  # It was released, its lease expired or its transfer failed, and no writer is live.
    ENDED_WITH_LIVE_WRITER = auto()  # The same, while a writer is live.
    LAST_WRITER_GONE = auto()  # The last live writer sent Stopped or Done, or its link went down.


TRANSITIONS: dict[TenancyState, dict[TenancyEvent, TenancyState]] = {
    TenancyState.FREE: {
        TenancyEvent.RESERVE_GRANTED: TenancyState.RESERVED,
    },
    TenancyState.RESERVED: {
        TenancyEvent.NOTHING_TO_TRANSFER: TenancyState.COMPLETE,
        TenancyEvent.WRITER_ADMITTED: TenancyState.TRANSFERRING,
        TenancyEvent.ENDED: TenancyState.FREE,
    },
    TenancyState.TRANSFERRING: {
        TenancyEvent.WRITER_ADMITTED: TenancyState.TRANSFERRING,
        TenancyEvent.ALL_SPANS_VERIFIED: TenancyState.COMPLETE,
        TenancyEvent.ENDED: TenancyState.FREE,
        TenancyEvent.ENDED_WITH_LIVE_WRITER: TenancyState.CANCELLING,
    },
    TenancyState.COMPLETE: {
        TenancyEvent.ENDED: TenancyState.FREE,
    },
    TenancyState.CANCELLING: {
        TenancyEvent.LAST_WRITER_GONE: TenancyState.FREE,
    },
}
"""The next state, by state and event. A pair that is not listed cannot happen."""


@dataclass
class AdmittedWriter:
    """What a tenancy knows of one writer that it has accepted."""

    writer_id: WriterId
    incarnation: str  # of the prefill node
    peer: bytes  # its name on the control socket
    on_device: bool
    written_to: int  # the token at which its next span must start
    live: bool = True  # It may still write to the pages.


@dataclass(eq=False)
class Tenancy:
    """The pages that are preallocated for one attempt, and the progress of the transfer into them."""

    attempt: AttemptId
    id: TenancyId
    table: PageTable  # the unshared pages that writers fill
    end_token: int
    opened_at: float
    renewed_at: float
    state: TenancyState = TenancyState.FREE

    # The first writer to be admitted sets these three.
    source_layout: Layout | None = None
    from_external_engine: bool = False
    expected_writers: set[RankPair] = field(default_factory=set)

    writers: dict[RankPair, AdmittedWriter] = field(default_factory=dict)
    unverified_spans: int = 0
    writers_cached_tokens: int = 0  # the prefill node's prefix cache hit
    cancelled_at: float = 0.0
    cancel_sent_at: float = 0.0

    @property
    def live_writers(self) -> list[AdmittedWriter]:
        return [writer for writer in self.writers.values() if writer.live]


@dataclass(frozen=True)
class ReplyToWriter:
    """Send this message to that peer of the control socket."""

    peer: bytes
    message: ToWriter


@dataclass(frozen=True)
class AllowWrites:
    """Let this writer's link write to the tenancy's pages, until the tenancy is completed or freed.

    The Accepted that follows must not be sent before this holds.
    """

    tenancy: Tenancy
    writer_id: WriterId


@dataclass(frozen=True)
class VerifySpan:
    """Compute the checksum of the bytes that this span was written to, and report through `on_span_verified`."""

    tenancy_id: TenancyId
    route: RankRoute
    table: PageTable
    span: Span
    checksum: int  # the writer's
    from_device: bool

    @property
    def rank(self) -> int:
        """The decode rank whose pool holds the bytes."""
        return self.route.ranks.target


@dataclass(frozen=True)
class StartFence:
    """End this link, and report through `on_link_down` once it can write no more."""

    link: str


@dataclass(frozen=True)
class TenancyCompleted:
    """All the KV is in place and verified, so the sequence may run."""

    tenancy: Tenancy


@dataclass(frozen=True)
class TenancyFailed:
    """The attempt cannot go on here. Its pages stay held until TenancyFreed."""

    tenancy: Tenancy
    detail: str


@dataclass(frozen=True)
class TenancyFreed:
    """No writer can touch the pages any more, so they may be reused."""

    tenancy: Tenancy


Effect = ReplyToWriter | AllowWrites | VerifySpan | StartFence | TenancyCompleted | TenancyFailed | TenancyFreed


class Tenancies:
    """The state machine of all the tenancies of one decode node."""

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
        self._by_id: dict[TenancyId, Tenancy] = {}
        self._generations = [0] * slots
        self._free_slots = deque(range(slots))
        self._links: set[str] = set()  # those that are up
        self._fenced: dict[str, str] = {}  # the writer's incarnation, for each link that is being fenced

    @property
    def has_free_slot(self) -> bool:
        return bool(self._free_slots)

    def reserve(self, attempt: AttemptId, table: PageTable, end_token: int, now: float) -> Tenancy:
        """Opens a tenancy that waits for the tokens from `table.first_token` to `end_token`, if there are any."""
        assert attempt not in self.by_attempt and attempt not in self.tombstones
        slot = self._free_slots.popleft()
        self._generations[slot] += 1
        tenancy_id = TenancyId(self._incarnation, slot, self._generations[slot])

        tenancy = Tenancy(attempt, tenancy_id, table, end_token, opened_at=now, renewed_at=now)
        self.by_attempt[attempt] = tenancy
        self._by_id[tenancy_id] = tenancy
        self._transition(tenancy, TenancyEvent.RESERVE_GRANTED)
        if end_token <= table.first_token:
            self._transition(tenancy, TenancyEvent.NOTHING_TO_TRANSFER)
        return tenancy

    def renew(self, attempt: AttemptId, now: float) -> None:
        """Extends the attempt's lease by LEASE_TTL_S from now."""
        if tenancy := self.by_attempt.get(attempt):
            tenancy.renewed_at = now

    def release(self, attempt: AttemptId, now: float) -> None:
        """Ends the attempt's tenancy. It leaves a tombstone even if there is none, since Reserve may still come."""
        self.tombstones.add(attempt, now)
        tenancy = self.by_attempt.get(attempt)
        if tenancy is None or tenancy.state is TenancyState.CANCELLING:
            return

        if tenancy.live_writers:
            self._transition(tenancy, TenancyEvent.ENDED_WITH_LIVE_WRITER)
            tenancy.cancelled_at = now
            self._send_cancels(tenancy, now)
        else:
            self._transition(tenancy, TenancyEvent.ENDED)

    def on_message(self, peer: bytes, message: FromWriter, now: float) -> None:
        """Handles a writer's message, which may be late or repeated."""
        writer_id = message.writer_id
        tenancy = self._by_id.get(writer_id.tenancy_id)
        if isinstance(message, Admit):
            reply = self._admit(tenancy, peer, message)
            if isinstance(reply, WriterRejected):
                self.rejections[reply.reason] += 1
            self.effects.append(ReplyToWriter(peer, reply))
            return

        writer = tenancy.writers.get(writer_id.ranks) if tenancy else None
        if tenancy is None or writer is None or writer.writer_id != writer_id:
            if isinstance(message, Done):  # Its sender waits for a reply.
                self.effects.append(ReplyToWriter(peer, _reject_as_stale(writer_id)))
        elif isinstance(message, Stopped):
            self._on_writer_lost(tenancy, writer, "its writer stopped", now)
        else:
            self._on_span(tenancy, writer, message, now)

    def on_span_verified(self, tenancy_id: TenancyId, agrees: bool, now: float) -> None:
        """Takes the result of a VerifySpan: whether the checksum agrees with the writer's."""
        tenancy = self._by_id.get(tenancy_id)
        if tenancy is None or tenancy.state is not TenancyState.TRANSFERRING:
            return

        tenancy.unverified_spans -= 1
        all_writers_done = tenancy.expected_writers == tenancy.writers.keys() and not tenancy.live_writers
        if not agrees:
            self.bad_checksums += 1
            self._fail(tenancy, "the KV that arrived failed its checksum", now)
        elif all_writers_done and tenancy.unverified_spans == 0:
            self._transition(tenancy, TenancyEvent.ALL_SPANS_VERIFIED)

    def on_link_up(self, link: str) -> None:
        """Notes that writers may now be admitted on this link."""
        self._links.add(link)

    def on_link_down(self, link: str, now: float) -> None:
        """Ends the link's writers. The transport promises that no byte can arrive on it any more."""
        self._links.discard(link)
        self._fenced.pop(link, None)
        for tenancy in list(self.by_attempt.values()):
            for writer in tenancy.live_writers:
                if writer.writer_id.link == link:
                    self._on_writer_lost(tenancy, writer, "its writer's link was lost", now)

    def tick(self, now: float) -> None:
        """Runs the timers: leases and tombstones expire, Cancel is repeated, and links are fenced."""
        self.tombstones.expire(now)
        for tenancy in list(self.by_attempt.values()):
            if tenancy.state is TenancyState.CANCELLING:
                if now - tenancy.cancel_sent_at >= CANCEL_REPEAT_S:
                    self._send_cancels(tenancy, now)
                if now - tenancy.cancelled_at >= FENCE_AFTER_S:
                    self._fence_live_writers(tenancy)
            elif now - tenancy.renewed_at >= LEASE_TTL_S:
                self._fail(tenancy, "its lease expired", now)

    def _transition(self, tenancy: Tenancy, event: TenancyEvent) -> None:
        """Moves the tenancy to its next state. Nothing else changes a state."""
        assert event in TRANSITIONS[tenancy.state], f"{event.name} cannot happen in {tenancy.state.name}"
        state = TRANSITIONS[tenancy.state][event]
        assert state in (TenancyState.TRANSFERRING, TenancyState.CANCELLING) or not tenancy.live_writers
        tenancy.state = state

        if state is TenancyState.COMPLETE:
            self.effects.append(TenancyCompleted(tenancy))
        elif state is TenancyState.FREE:
            del self.by_attempt[tenancy.attempt]
            del self._by_id[tenancy.id]
            self._free_slots.append(tenancy.id.slot)
            self.effects.append(TenancyFreed(tenancy))

    def _admit(self, tenancy: Tenancy | None, peer: bytes, admit: Admit) -> Accepted | WriterRejected:
        """Returns the reply to an Admit. A writer that is admitted already gets the same Accepted again."""
        writer_id = admit.writer_id
        if tenancy is None or tenancy.state is TenancyState.CANCELLING:
            return _reject_as_stale(writer_id)

        table = tenancy.table
        writer = tenancy.writers.get(writer_id.ranks)
        if writer is None or writer.writer_id != writer_id:
            if rejection := self._rejection_reason(tenancy, admit):
                reason, detail = rejection
                return WriterRejected(writer_id=writer_id, reason=reason, detail=detail)
            if not tenancy.writers:
                tenancy.source_layout = admit.layout
                tenancy.from_external_engine = admit.from_external_engine
                tenancy.expected_writers = writer_pairs(admit.layout, self._layout)
            self._transition(tenancy, TenancyEvent.WRITER_ADMITTED)
            tenancy.writers[writer_id.ranks] = AdmittedWriter(
                writer_id, admit.incarnation, peer, admit.on_device, written_to=table.first_token
            )
            self.effects.append(AllowWrites(tenancy, writer_id))

        return Accepted(
            writer_id=writer_id, first_token=table.first_token, pages=table.pages, state_offset=table.state_offset
        )

    def _rejection_reason(self, tenancy: Tenancy, admit: Admit) -> tuple[Reason, str] | None:
        """Returns why a new writer cannot be admitted, or None if it can. Final reasons come first."""
        writer_id = admit.writer_id
        if writer_id.ranks in tenancy.writers:
            return Reason.DUPLICATE_RANK, f"another process writes ranks {tuple(writer_id.ranks)}"
        if tenancy.state is TenancyState.COMPLETE:
            return Reason.STALE, "the tenancy needs no more KV"
        if admit.fingerprint != self._fingerprint:
            return Reason.INCOMPATIBLE, f"fingerprint {admit.fingerprint} is not {self._fingerprint}"
        if admit.layout.planes != self._layout.planes or tenancy.source_layout not in (None, admit.layout):
            return Reason.INCOMPATIBLE, "the writer's layout does not fit this transfer"
        if writer_id.ranks not in writer_pairs(admit.layout, self._layout):
            return Reason.INCOMPATIBLE, f"ranks {tuple(writer_id.ranks)} have nothing to write"
        if admit.end_token != tenancy.end_token:
            reason = Reason.TOO_LONG if admit.end_token > tenancy.end_token else Reason.INCOMPATIBLE
            return reason, f"the writer has {admit.end_token:,} tokens; the tenancy takes {tenancy.end_token:,}"
        if admit.incarnation in self._fenced.values():
            return Reason.CANCELLING, "a link of this writer is being fenced"
        if writer_id.link not in self._links:
            return Reason.BUSY, "this writer's link is not set up yet"
        if sum(len(other.live_writers) for other in self.by_attempt.values()) >= self._max_writers:
            return Reason.BUSY, f"the node has its limit of {self._max_writers} writers"
        return None

    def _on_span(self, tenancy: Tenancy, writer: AdmittedWriter, message: Written | Done, now: float) -> None:
        """Starts to verify an announced span. A repeat is ignored, and a span out of order fails the tenancy."""
        span = Span(message.start, message.end, last=isinstance(message, Done))
        if span.last:
            self.effects.append(ReplyToWriter(writer.peer, Received(writer_id=writer.writer_id)))
        is_repeat = not writer.live or (span.end <= writer.written_to and not span.last)
        if is_repeat:
            return

        writer.live = not span.last
        in_order = writer.written_to == span.start < span.end <= tenancy.end_token
        reaches_end = span.end == tenancy.end_token
        if tenancy.state is TenancyState.CANCELLING:
            self._free_if_no_writer_is_live(tenancy)
        elif not in_order or span.last != reaches_end:
            self._fail(tenancy, f"tokens {span.start} to {span.end} came when {writer.written_to} was due", now)
        else:
            assert tenancy.source_layout is not None
            writer.written_to = span.end
            tenancy.unverified_spans += 1
            if isinstance(message, Done):
                tenancy.writers_cached_tokens = message.cached_tokens
            route = RankRoute(tenancy.source_layout, self._layout, writer.writer_id.ranks)
            self.effects.append(VerifySpan(tenancy.id, route, tenancy.table, span, message.checksum, writer.on_device))

    def _on_writer_lost(self, tenancy: Tenancy, writer: AdmittedWriter, detail: str, now: float) -> None:
        """Handles a writer that will write no more. Unless it was done already, the transfer cannot complete."""
        if not writer.live:
            return
        writer.live = False
        if tenancy.state is TenancyState.CANCELLING:
            self._free_if_no_writer_is_live(tenancy)
        else:
            self._fail(tenancy, detail, now)

    def _fail(self, tenancy: Tenancy, detail: str, now: float) -> None:
        self.effects.append(TenancyFailed(tenancy, detail))
        self.release(tenancy.attempt, now)

    def _free_if_no_writer_is_live(self, tenancy: Tenancy) -> None:
        if not tenancy.live_writers:
            self._transition(tenancy, TenancyEvent.LAST_WRITER_GONE)

    def _send_cancels(self, tenancy: Tenancy, now: float) -> None:
        tenancy.cancel_sent_at = now
        for writer in tenancy.live_writers:
            self.effects.append(ReplyToWriter(writer.peer, Cancel(writer_id=writer.writer_id)))

    def _fence_live_writers(self, tenancy: Tenancy) -> None:
        """Starts to fence each live writer's link, once. The pages stay held until the link is down."""
        for writer in tenancy.live_writers:
            link = writer.writer_id.link
            if link not in self._fenced:
                self._fenced[link] = writer.incarnation
                self.fences += 1
                self.effects.append(StartFence(link))


def _reject_as_stale(writer_id: WriterId) -> WriterRejected:
    return WriterRejected(writer_id=writer_id, reason=Reason.STALE, detail="the tenancy has ended")
