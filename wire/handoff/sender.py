"""The writer's side of the handoff: get admitted, write each span as it is computed, and stop cleanly.

This is a state machine without I/O or clock. Each event appends to `effects` what the node must then do.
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
WINDOW_S = 10.0
"""The longest wait for admission, and for the answer to Done."""


class WriterPhase(Enum):
    LINKING = auto()
    ADMITTING = auto()
    BACKING_OFF = auto()
    WRITING = auto()
    FINISHING = auto()
    STOPPING = auto()  # A copy is in flight, and nothing will follow it.
    ENDED = auto()


@dataclass(frozen=True)
class SendMessage:
    message: FromWriter


@dataclass(frozen=True)
class WriteSpan:
    """Copy this span to these pages, and report through `written` or `write_failed`."""

    target: PageTable
    span: Span


@dataclass(frozen=True)
class WriterEnded:
    """No copy reads the source pages any more."""

    error: str | None


Effect = SendMessage | WriteSpan | WriterEnded


class HandoffSender:
    def __init__(self, admit: Admit, jitter: random.Random, now: float, span_tokens: int | None = None) -> None:
        self.effects: deque[Effect] = deque()
        self.phase = WriterPhase.LINKING

        self._admit = admit
        self._jitter = jitter
        self._span_tokens = span_tokens or admit.end_token
        self._tries = 0
        self._give_up_at = now + WINDOW_S
        self._repeat_at = now
        self._target = PageTable(())
        self._computed = 0
        self._cached = 0
        self._sent = 0
        self._in_flight: Span | None = None
        self._done: Done | None = None
        self._error = ""

    @property
    def writer_id(self) -> WriterId:
        return self._admit.writer_id

    def relink(self, link: str) -> None:
        """A writer that was turned away has no part in the tenancy yet, so it may come back on another link."""
        assert self.phase is WriterPhase.BACKING_OFF
        self._admit = self._admit.model_copy(update={"writer_id": self.writer_id._replace(link=link)})
        self.phase = WriterPhase.LINKING

    def on_link_ready(self, now: float) -> None:
        if self.phase is WriterPhase.LINKING:
            self._ask(now)

    def on_computed(self, tokens: int, cached: int = 0) -> None:
        """The source pool now holds the sequence's first `tokens` tokens, of which it had `cached` already."""
        self._computed, self._cached = tokens, cached
        self._write_next()

    def on_message(self, message: ToWriter, now: float) -> None:
        match message:
            case Accepted() if self.phase in (WriterPhase.ADMITTING, WriterPhase.BACKING_OFF):
                self.phase = WriterPhase.WRITING
                self._target = PageTable(message.pages, message.first_token, message.state_offset)
                self._sent = message.first_token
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
        span, self._in_flight = self._in_flight, None
        assert span is not None
        if self.phase is WriterPhase.STOPPING:
            self.stop(self._error)
        elif span.last:
            self.phase = WriterPhase.FINISHING
            self._done = Done(
                writer_id=self.writer_id, start=span.start, end=span.end, checksum=checksum, cached_tokens=self._cached
            )
            self._give_up_at = now + WINDOW_S
            self._send_awaiting_reply(self._done, now)
        else:
            self.effects.append(
                SendMessage(Written(writer_id=self.writer_id, start=span.start, end=span.end, checksum=checksum))
            )
            self._write_next()

    def on_write_failed(self, error: str) -> None:
        self._in_flight = None
        self.stop(error)

    def stop(self, error: str) -> None:
        """Stopped is a promise to write no more, so it waits for the copy in flight."""
        if self.phase is WriterPhase.ENDED:
            return
        self._error = self._error or error
        if self._in_flight is not None:
            self.phase = WriterPhase.STOPPING
        else:
            self.effects.append(SendMessage(Stopped(writer_id=self.writer_id)))
            self._end(self._error)

    def tick(self, now: float) -> None:
        if self.phase in (WriterPhase.WRITING, WriterPhase.STOPPING, WriterPhase.ENDED):
            return
        if now >= self._give_up_at:
            awaited = "answer Done" if self._done else "admit the writer"
            self.stop(f"the decode node did not {awaited} within {WINDOW_S:g} s")
        elif now >= self._repeat_at and self._done is not None:
            self._send_awaiting_reply(self._done, now)
        elif now >= self._repeat_at and self.phase is not WriterPhase.LINKING:
            self._ask(now)

    def _ask(self, now: float) -> None:
        self.phase = WriterPhase.ADMITTING
        self._send_awaiting_reply(self._admit, now)

    def _send_awaiting_reply(self, message: Admit | Done, now: float) -> None:
        self._repeat_at = now + REPLY_WAIT_S
        self.effects.append(SendMessage(message))

    def _back_off(self, rejection: WriterRejected, now: float) -> None:
        self._tries += 1
        if self._tries >= ADMISSION_TRIES:
            self.stop(f"the decode node said {rejection.reason} {self._tries} times: {rejection.detail}")
            return
        self.phase = WriterPhase.BACKING_OFF
        wait_s = FIRST_BACKOFF_S * 2 ** (self._tries - 1)
        self._repeat_at = now + wait_s * self._jitter.uniform(1 - JITTER, 1 + JITTER)

    def _write_next(self) -> None:
        if self.phase is WriterPhase.WRITING and self._in_flight is None and self._sent < self._computed:
            end = min(self._computed, self._sent + self._span_tokens)
            self._in_flight = Span(self._sent, end, last=end == self._admit.end_token)
            self._sent = end
            self.effects.append(WriteSpan(self._target, self._in_flight))

    def _end(self, error: str | None) -> None:
        self.phase = WriterPhase.ENDED
        self.effects.append(WriterEnded(error))
