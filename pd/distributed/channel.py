"""Orders and their answers, within a process or between two ranks."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from pd.distributed.envelope import AnyRankMessage, Envelope
from pd.distributed.messages import Leave, RankHeartbeat
from pd.errors import StartupError
from wire.control import Delivery

RANK_HEARTBEAT_S = 0.25
STARTUP_STALL_TIMEOUTS = 10
"""In stall timeouts: how long ranks wait for each other, and for word from rank 0 or from one that loads."""

OnReply = Callable[[Any], None]


class RankLost(StartupError):
    """The node cannot go on."""


def no_reply(answer: object) -> None:
    """For an order that has no answer."""


class RankHandler(Protocol):
    """Takes orders in the order given. Orders and answers pass on the event loop's thread."""

    def submit(self, order: AnyRankMessage, answer: OnReply = no_reply) -> None: ...


@dataclass(frozen=True)
class ThreadSafeChannel:
    """For other threads."""

    loop: asyncio.AbstractEventLoop
    io: RankHandler

    def submit(self, order: AnyRankMessage) -> Future[Any]:
        answer: Future[Any] = Future()
        self.loop.call_soon_threadsafe(self.io.submit, order, answer.set_result)
        return answer


class RankChannel:
    """One end of the way between rank 0 and another rank.

    ZeroMQ may drop a letter, and a rank that missed one would have other pages or other grants. So that ends the node.
    """

    def __init__(
        self, rank: int, send: Callable[[Envelope], Delivery], serve: Callable[[AnyRankMessage, OnReply], None]
    ) -> None:
        self.rank = rank  # at the other end
        self.heard = 0
        self._send = send
        self._serve = serve
        self._sent = 0
        self._silent_pulses = 0
        self._is_cut = False
        self._waiting: dict[int, OnReply] = {}

    def submit(self, order: AnyRankMessage, answer: OnReply = no_reply) -> None:
        self._post(order)
        if answer is not no_reply:
            self._waiting[self._sent] = answer

    def leave(self, cause: str | None) -> None:
        self._send(Envelope(body=Leave(cause=cause)))

    def on_envelope(self, letter: Envelope) -> None:
        if letter.number != self.heard + 1:
            raise RankLost(f"a message from rank {self.rank} was lost")
        self.heard, self._silent_pulses = letter.number, 0

        if letter.answers:
            find = self._waiting.pop if letter.body.is_last_answer else self._waiting.__getitem__
            find(letter.answers)(letter.body)
        elif not isinstance(letter.body, RankHeartbeat):
            self._serve(letter.body, partial(self._post, answers=letter.number))

    def heartbeat(self, patience_s: float) -> None:
        """Counts pulses and not seconds, so ranks that were stopped and continued together go on."""
        self._post(RankHeartbeat())
        self._silent_pulses += 1
        if self._is_cut:
            raise RankLost(f"rank {self.rank} has gone")
        if self._silent_pulses * RANK_HEARTBEAT_S > patience_s:
            raise RankLost(f"rank {self.rank} was silent for {patience_s:g} s")

    def _post(self, body: AnyRankMessage, answers: int = 0) -> None:
        self._sent += 1
        self._is_cut |= self._send(Envelope(number=self._sent, answers=answers, body=body)) is not Delivery.QUEUED
