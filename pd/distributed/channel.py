"""Carries commands and their replies, within a process or between two ranks."""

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
from wire.fault_points import fault_point

RANK_HEARTBEAT_S = 0.25
STARTUP_STALL_TIMEOUTS = 10
"""How many stall timeouts ranks wait for each other at start-up. A follower always waits this long for rank 0."""

OnReply = Callable[[Any], None]


class RankLost(StartupError):
    """A rank has died, fallen silent or disagreed with the others, so the node cannot go on."""


def no_reply(reply: object) -> None:
    """The OnReply for a command that has no reply."""


class RankHandler(Protocol):
    """Takes commands for one rank, in the order given. That rank may be this process or another one.

    Commands are submitted, and replies arrive, on the event loop's thread.
    """

    def submit(self, command: AnyRankMessage, on_reply: OnReply = no_reply) -> None: ...


@dataclass(frozen=True)
class ThreadSafeChannel:
    """Lets other threads submit commands to a RankHandler."""

    loop: asyncio.AbstractEventLoop
    handler: RankHandler

    def submit(self, command: AnyRankMessage) -> Future[Any]:
        reply: Future[Any] = Future()
        self.loop.call_soon_threadsafe(self.handler.submit, command, reply.set_result)
        return reply


class RankChannel:
    """One end of the connection between rank 0 and another rank. It is the RankHandler of the rank at the other end.

    ZeroMQ may drop a message, and a rank that missed one would have other pages or other grants than the rest. So
    messages are numbered, and a gap ends the node.
    """

    def __init__(
        self, rank: int, send: Callable[[Envelope], Delivery], on_command: Callable[[AnyRankMessage, OnReply], None]
    ) -> None:
        self.rank = rank  # at the other end
        self.num_received = 0
        self._send = send
        self._on_command = on_command
        self._num_sent = 0
        self._silent_heartbeats = 0
        self._is_broken = False
        self._awaiting_reply: dict[int, OnReply] = {}  # by the command's number

    def submit(self, command: AnyRankMessage, on_reply: OnReply = no_reply) -> None:
        self._post(command)
        if on_reply is not no_reply:
            self._awaiting_reply[self._num_sent] = on_reply

    def leave(self, cause: str | None) -> None:
        self._send(Envelope(body=Leave(cause=cause)))

    def on_envelope(self, envelope: Envelope) -> None:
        """Passes a reply to the callback of its command, and a command to `on_command`."""
        fault_point("rank.message", envelope.body)
        if envelope.number != self.num_received + 1:
            raise RankLost(f"a message from rank {self.rank} was lost")
        self.num_received = envelope.number
        self._silent_heartbeats = 0

        if envelope.reply_to:
            on_reply = self._awaiting_reply[envelope.reply_to]
            if envelope.body.is_last_reply:
                del self._awaiting_reply[envelope.reply_to]
            on_reply(envelope.body)
        elif not isinstance(envelope.body, RankHeartbeat):
            self._on_command(envelope.body, partial(self._post, reply_to=envelope.number))

    def heartbeat(self, timeout_s: float) -> None:
        """Sends a heartbeat, and raises RankLost if the other rank has gone or has been silent for too long.

        It counts heartbeats and not seconds, so suspending all ranks at once (SIGSTOP) causes no timeout.
        """
        self._post(RankHeartbeat())
        self._silent_heartbeats += 1
        if self._is_broken:
            raise RankLost(f"rank {self.rank} has gone")
        if self._silent_heartbeats * RANK_HEARTBEAT_S > timeout_s:
            raise RankLost(f"rank {self.rank} was silent for {timeout_s:g} s")

    def _post(self, body: AnyRankMessage, reply_to: int = 0) -> None:
        self._num_sent += 1
        if self._send(Envelope(number=self._num_sent, reply_to=reply_to, body=body)) is not Delivery.QUEUED:
            self._is_broken = True
