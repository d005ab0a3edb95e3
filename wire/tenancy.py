"""The receiver's side of the handoff: who may write to which pages, and when they can be reused.

This is a state machine without I/O or clock. Each event appends to `effects` what the node must then do.
"""

from collections import Counter, deque
from dataclasses import dataclass, field
from enum import StrEnum

from wire.layout import Layout
from wire.messages import (
    Accepted,
    Admit,
    AttemptId,
    Cancel,
    Claim,
    Done,
    FromWriter,
    Reason,
    Received,
    Rejected,
    Stopped,
    Ticket,
    ToWriter,
    Written,
)
from wire.plan import PageTable, RankPair, Route, Span, writer_pairs
from wire.tombstones import Tombstones

LEASE_TTL_S = 15.0
CANCEL_REPEAT_S = 1.0
FENCE_AFTER_S = 5.0


class State(StrEnum):
    FREE = "free"
    RESERVED = "reserved"
    TRANSFERRING = "transferring"
    COMPLETE = "complete"
    CANCELLING = "cancelling"


_MOVES = {
    State.RESERVED: {State.TRANSFERRING, State.COMPLETE, State.FREE},
    State.TRANSFERRING: {State.COMPLETE, State.CANCELLING, State.FREE},
    State.COMPLETE: {State.FREE},
    State.CANCELLING: {State.FREE},
}


@dataclass
class Writer:
    claim: Claim
    incarnation: str
    peer: bytes
    on_device: bool
    written_to: int
    live: bool = True  # It may still touch the pages.


@dataclass(eq=False)
class Tenancy:
    attempt: AttemptId
    ticket: Ticket
    table: PageTable  # the unshared pages that writers fill
    end_token: int
    opened_at: float
    renewed_at: float
    state: State = State.RESERVED
    source: Layout | None = None
    is_foreign: bool = False
    expected: set[RankPair] = field(default_factory=set)
    writers: dict[RankPair, Writer] = field(default_factory=dict)
    unchecked_spans: int = 0
    writers_cached_tokens: int = 0
    cancelled_at: float = 0.0
    reminded_at: float = 0.0

    @property
    def live_writers(self) -> list[Writer]:
        return [writer for writer in self.writers.values() if writer.live]


@dataclass(frozen=True)
class Reply:
    peer: bytes
    message: ToWriter


@dataclass(frozen=True)
class Allow:
    """Let this writer's link write to the tenancy's pages, until it is Completed or Freed. Accepted waits for this."""

    tenancy: Tenancy
    claim: Claim


@dataclass(frozen=True)
class Check:
    """Hash the bytes at which this span has landed, and report through `checked`."""

    ticket: Ticket
    route: Route
    table: PageTable
    span: Span
    checksum: int
    from_device: bool

    @property
    def rank(self) -> int:
        return self.route.ranks.target


@dataclass(frozen=True)
class Fence:
    """End this link, and report through `link_down` once it can write no more."""

    link: str


@dataclass(frozen=True)
class Completed:
    tenancy: Tenancy


@dataclass(frozen=True)
class Broken:
    """The attempt cannot go on here. Its pages stay held until it is Freed."""

    tenancy: Tenancy
    detail: str


@dataclass(frozen=True)
class Freed:
    tenancy: Tenancy


Effect = Reply | Allow | Check | Fence | Completed | Broken | Freed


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
        self._by_ticket: dict[Ticket, Tenancy] = {}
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
        ticket = Ticket(self._incarnation, slot, self._generations[slot])

        tenancy = Tenancy(attempt, ticket, table, end_token, opened_at=now, renewed_at=now)
        self.by_attempt[attempt] = self._by_ticket[ticket] = tenancy
        if end_token <= table.first_token:
            self._move(tenancy, State.COMPLETE)
        return tenancy

    def renew(self, attempt: AttemptId, now: float) -> None:
        if tenancy := self.by_attempt.get(attempt):
            tenancy.renewed_at = now

    def release(self, attempt: AttemptId, now: float) -> None:
        self.tombstones.add(attempt, now)
        tenancy = self.by_attempt.get(attempt)
        if tenancy is None or tenancy.state is State.CANCELLING:
            return

        if tenancy.live_writers:
            self._move(tenancy, State.CANCELLING)
            tenancy.cancelled_at = now
            self._send_cancels(tenancy, now)
        else:
            self._move(tenancy, State.FREE)

    def receive(self, peer: bytes, message: FromWriter, now: float) -> None:
        tenancy = self._by_ticket.get(message.claim.ticket)
        if isinstance(message, Admit):
            answer = self._admit(tenancy, peer, message)
            if isinstance(answer, Rejected):
                self.rejections[answer.reason] += 1
            self.effects.append(Reply(peer, answer))
            return

        writer = tenancy.writers.get(message.claim.ranks) if tenancy else None
        if tenancy is None or writer is None or writer.claim != message.claim:
            if isinstance(message, Done):
                self.effects.append(Reply(peer, _stale(message.claim)))
        elif isinstance(message, Stopped):
            self._lose_writer(tenancy, writer, "its writer stopped", now)
        else:
            self._take_span(tenancy, writer, message, now)

    def checked(self, ticket: Ticket, agrees: bool, now: float) -> None:
        tenancy = self._by_ticket.get(ticket)
        if tenancy is None or tenancy.state is not State.TRANSFERRING:
            return

        tenancy.unchecked_spans -= 1
        finished = tenancy.expected == tenancy.writers.keys() and not tenancy.live_writers
        if not agrees:
            self.bad_checksums += 1
            self._break(tenancy, "the KV that arrived failed its checksum", now)
        elif finished and tenancy.unchecked_spans == 0:
            self._move(tenancy, State.COMPLETE)

    def link_up(self, link: str) -> None:
        self._links.add(link)

    def link_down(self, link: str, now: float) -> None:
        """No byte can arrive on this link any more."""
        self._links.discard(link)
        self._fenced.pop(link, None)
        for tenancy in list(self.by_attempt.values()):
            for writer in tenancy.live_writers:
                if writer.claim.link == link:
                    self._lose_writer(tenancy, writer, "its writer's link was lost", now)

    def tick(self, now: float) -> None:
        self.tombstones.expire(now)
        for tenancy in list(self.by_attempt.values()):
            if tenancy.state is State.CANCELLING:
                self._press_writers(tenancy, now)
            elif now - tenancy.renewed_at >= LEASE_TTL_S:
                self._break(tenancy, "its lease expired", now)

    def _admit(self, tenancy: Tenancy | None, peer: bytes, admit: Admit) -> Accepted | Rejected:
        claim = admit.claim
        if tenancy is None or tenancy.state is State.CANCELLING:
            return _stale(claim)

        writer = tenancy.writers.get(claim.ranks)
        if writer is None or writer.claim != claim:
            if objection := self._objection(tenancy, admit):
                return Rejected(claim=claim, reason=objection[0], detail=objection[1])
            if tenancy.state is State.RESERVED:
                tenancy.source, tenancy.is_foreign = admit.layout, admit.foreign
                tenancy.expected = writer_pairs(admit.layout, self._layout)
                self._move(tenancy, State.TRANSFERRING)
            start = tenancy.table.first_token
            tenancy.writers[claim.ranks] = Writer(claim, admit.incarnation, peer, admit.on_device, written_to=start)
            self.effects.append(Allow(tenancy, claim))

        table = tenancy.table
        return Accepted(claim=claim, first_token=table.first_token, pages=table.pages, state_offset=table.state_offset)

    def _objection(self, tenancy: Tenancy, admit: Admit) -> tuple[Reason, str] | None:
        claim = admit.claim
        if claim.ranks in tenancy.writers:
            return Reason.DUPLICATE_RANK, f"another process writes ranks {tuple(claim.ranks)}"
        if tenancy.state is State.COMPLETE:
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

    def _take_span(self, tenancy: Tenancy, writer: Writer, message: Written | Done, now: float) -> None:
        span = Span(message.start, message.end, last=isinstance(message, Done))
        if span.last:
            self.effects.append(Reply(writer.peer, Received(claim=writer.claim)))
        if not writer.live or (span.end <= writer.written_to and not span.last):
            return  # a repeat

        writer.live = not span.last
        in_order = writer.written_to == span.start < span.end <= tenancy.end_token
        if tenancy.state is State.CANCELLING:
            self._free_if_quiet(tenancy)
        elif not in_order or span.last != (span.end == tenancy.end_token):
            self._break(tenancy, f"tokens {span.start} to {span.end} came when {writer.written_to} was due", now)
        else:
            assert tenancy.source is not None
            writer.written_to = span.end
            tenancy.unchecked_spans += 1
            if isinstance(message, Done):
                tenancy.writers_cached_tokens = message.cached_tokens
            route = Route(tenancy.source, self._layout, writer.claim.ranks)
            self.effects.append(Check(tenancy.ticket, route, tenancy.table, span, message.checksum, writer.on_device))

    def _lose_writer(self, tenancy: Tenancy, writer: Writer, detail: str, now: float) -> None:
        if not writer.live:
            return
        writer.live = False
        if tenancy.state is State.CANCELLING:
            self._free_if_quiet(tenancy)
        else:
            self._break(tenancy, detail, now)

    def _break(self, tenancy: Tenancy, detail: str, now: float) -> None:
        self.effects.append(Broken(tenancy, detail))
        self.release(tenancy.attempt, now)

    def _free_if_quiet(self, tenancy: Tenancy) -> None:
        if not tenancy.live_writers:
            self._move(tenancy, State.FREE)

    def _press_writers(self, tenancy: Tenancy, now: float) -> None:
        """Time alone never frees a page: a paused writer would wake and finish its copy."""
        if now - tenancy.reminded_at >= CANCEL_REPEAT_S:
            self._send_cancels(tenancy, now)
        for writer in tenancy.live_writers if now - tenancy.cancelled_at >= FENCE_AFTER_S else ():
            if writer.claim.link not in self._fenced:
                self._fenced[writer.claim.link] = writer.incarnation
                self.fences += 1
                self.effects.append(Fence(writer.claim.link))

    def _send_cancels(self, tenancy: Tenancy, now: float) -> None:
        tenancy.reminded_at = now
        self.effects.extend(Reply(writer.peer, Cancel(claim=writer.claim)) for writer in tenancy.live_writers)

    def _move(self, tenancy: Tenancy, state: State) -> None:
        assert state in _MOVES[tenancy.state]
        assert state in (State.TRANSFERRING, State.CANCELLING) or not tenancy.live_writers
        tenancy.state = state

        if state is State.COMPLETE:
            self.effects.append(Completed(tenancy))
        elif state is State.FREE:
            del self.by_attempt[tenancy.attempt], self._by_ticket[tenancy.ticket]
            self._free_slots.append(tenancy.ticket.slot)
            self.effects.append(Freed(tenancy))


def _stale(claim: Claim) -> Rejected:
    return Rejected(claim=claim, reason=Reason.STALE, detail="the tenancy has ended")
