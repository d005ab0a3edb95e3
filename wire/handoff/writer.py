"""The writer's side of the KV handoff: it gets admitted, writes each span as prefill computes it, and stops cleanly.

A writer waits for its link (LINKING) and sends Admit (ADMITTING). After a rejection that is not final, it waits and
tries again (BACKING_OFF). Once accepted, it copies one span at a time and announces each (WRITING). It announces the
last with Done, which it repeats until Received comes (FINISHING). On any failure it waits for the copy in flight
(STOPPING), and then sends Stopped.

The state machine has no I/O and no clock: its caller passes the time in, and performs whatever each call appends to
`effects`.
"""

import random
from collections import deque
from dataclasses import dataclass
from enum import Enum, auto

from wire.kv.plan import PageTable, Span
from wire.messages import (
    Accepted,
    Admit,
    Cancel,
    Done,
    FromWriter,
    Received,
    Stopped,
    ToWriter,
    WriterId,
    WriterRejected,
    Written,
)

ADMISSION_TRIES = 5
FIRST_BACKOFF_S = 0.2
JITTER = 0.25
REPLY_WAIT_S = 2.0
GIVE_UP_AFTER_S = 10.0
"""The longest wait for admission, and for the answer to Done."""


class WriterPhase(Enum):
    """The stages of a writer's life."""

    LINKING = auto()
    ADMITTING = auto()
    BACKING_OFF = auto()
    WRITING = auto()
    FINISHING = auto()
    STOPPING = auto()  # A copy is in flight, and nothing will follow it.
    ENDED = auto()


@dataclass(frozen=True)
class SendMessage:
    """Send this message to the decode node."""

    message: FromWriter


@dataclass(frozen=True)
class WriteSpan:
    """Copy this span to these pages, and report through `on_written` or `on_write_failed`."""

    target: PageTable
    span: Span


@dataclass(frozen=True)
class WriterEnded:
    """The writer has finished or failed, and no copy of its own reads the source pages any more."""

    error: str | None


Effect = SendMessage | WriteSpan | WriterEnded


class WriterStateMachine:
    """The state machine of one writer: one pair of ranks, in one transfer."""

    def __init__(self, admit: Admit, jitter: random.Random, now: float, span_tokens: int | None = None) -> None:
        """Starts a writer that waits for its link. `span_tokens` limits how many tokens one copy takes."""
        self.effects: deque[Effect] = deque()
        self.phase = WriterPhase.LINKING
        self.admit = admit

        self._jitter = jitter
        self._span_tokens = span_tokens or admit.end_token
        self._tries = 0
        self._give_up_at = now + GIVE_UP_AFTER_S
        self._repeat_at = now  # when to send Admit or Done again
        self._target = PageTable(())
        self._computed_tokens = 0
        self._cached_tokens = 0
        self._sent_tokens = 0
        self._in_flight: Span | None = None
        self._done: Done | None = None
        self._error = ""

    @property
    def writer_id(self) -> WriterId:
        return self.admit.writer_id

    def relink(self, link: str) -> None:
        """Moves a writer that is backing off to another link. It has no part in the tenancy yet, so that is safe."""
        assert self.phase is WriterPhase.BACKING_OFF
        self.admit = self.admit.model_copy(update={"writer_id": self.writer_id._replace(link=link)})
        self.phase = WriterPhase.LINKING

    def on_link_ready(self, now: float) -> None:
        """Asks for admission, if the writer was waiting for its link."""
        if self.phase is WriterPhase.LINKING:
            self._request_admission(now)

    def on_computed(self, tokens: int, cached: int = 0) -> None:
        """Notes that the source pool holds the first `tokens` tokens, of which `cached` were prefix cache hits."""
        self._computed_tokens = tokens
        self._cached_tokens = cached
        self._write_next()

    def on_message(self, message: ToWriter, now: float) -> None:
        """Handles a decode node's message.

        Cancel and a final rejection stop the writer in any phase. Any other message that does not fit the phase is late
        or repeated, and is ignored.
        """
        match message:
            case Accepted() if self.phase in (WriterPhase.ADMITTING, WriterPhase.BACKING_OFF):
                self.phase = WriterPhase.WRITING
                self._target = PageTable(message.pages, message.first_token, message.state_offset)
                self._sent_tokens = message.first_token
                self._write_next()
            case WriterRejected() if message.reason.is_final:
                self.stop(f"the decode node said {message.reason}: {message.detail}")
            case WriterRejected() if self.phase is WriterPhase.ADMITTING:
                self._back_off(message, now)
            case Received() if self.phase is WriterPhase.FINISHING:
                self._end(None)
            case Cancel():
                self.stop("the decode node cancelled the transfer")

    def on_written(self, checksum: int, now: float) -> None:
        """Announces the span whose copy has just finished, and starts the next."""
        span = self._in_flight
        assert span is not None
        self._in_flight = None
        if self.phase is WriterPhase.STOPPING:
            self.stop(self._error)
        elif span.last:
            self.phase = WriterPhase.FINISHING
            self._done = Done(
                writer_id=self.writer_id,
                start=span.start,
                end=span.end,
                checksum=checksum,
                cached_tokens=self._cached_tokens,
            )
            self._give_up_at = now + GIVE_UP_AFTER_S
            self._send_awaiting_reply(self._done, now)
        else:
            written = Written(writer_id=self.writer_id, start=span.start, end=span.end, checksum=checksum)
            self.effects.append(SendMessage(written))
            self._write_next()

    def on_write_failed(self, error: str) -> None:
        self._in_flight = None
        self.stop(error)

    def stop(self, error: str) -> None:
        """Gives up the transfer. Stopped is a promise to write no more, so it is sent only after the copy in flight."""
        if self.phase is WriterPhase.ENDED:
            return
        self._error = self._error or error
        if self._in_flight is not None:
            self.phase = WriterPhase.STOPPING
        else:
            self.effects.append(SendMessage(Stopped(writer_id=self.writer_id)))
            self._end(self._error)

    def tick(self, now: float) -> None:
        """Runs the timers: it repeats an unanswered Admit or Done, ends a back-off, or gives up."""
        if self.phase in (WriterPhase.WRITING, WriterPhase.STOPPING, WriterPhase.ENDED):
            return
        if now >= self._give_up_at:
            awaited = "answer Done" if self._done else "admit the writer"
            self.stop(f"the decode node did not {awaited} within {GIVE_UP_AFTER_S:g} s")
        elif now >= self._repeat_at and self._done is not None:
            self._send_awaiting_reply(self._done, now)
        elif now >= self._repeat_at and self.phase is not WriterPhase.LINKING:
            self._request_admission(now)

    def _request_admission(self, now: float) -> None:
        self.phase = WriterPhase.ADMITTING
        self._send_awaiting_reply(self.admit, now)

    def _send_awaiting_reply(self, message: Admit | Done, now: float) -> None:
        self._repeat_at = now + REPLY_WAIT_S
        self.effects.append(SendMessage(message))

    def _back_off(self, rejection: WriterRejected, now: float) -> None:
        """Schedules another Admit with exponential back-off and jitter, or gives up after ADMISSION_TRIES."""
        self._tries += 1
        if self._tries >= ADMISSION_TRIES:
            self.stop(f"the decode node said {rejection.reason} {self._tries} times: {rejection.detail}")
            return
        self.phase = WriterPhase.BACKING_OFF
        wait_s = FIRST_BACKOFF_S * 2 ** (self._tries - 1)
        self._repeat_at = now + wait_s * self._jitter.uniform(1 - JITTER, 1 + JITTER)

    def _write_next(self) -> None:
        """Starts to copy the tokens that are computed and not yet sent, unless a copy is in flight."""
        if self.phase is WriterPhase.WRITING and self._in_flight is None and self._sent_tokens < self._computed_tokens:
            end = min(self._computed_tokens, self._sent_tokens + self._span_tokens)
            self._in_flight = Span(self._sent_tokens, end, last=end == self.admit.end_token)
            self._sent_tokens = end
            self.effects.append(WriteSpan(self._target, self._in_flight))

    def _end(self, error: str | None) -> None:
        self.phase = WriterPhase.ENDED
        self.effects.append(WriterEnded(error))
