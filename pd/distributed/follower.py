"""The side of a rank other than 0: it joins, and hands over the orders that come."""

import asyncio
import secrets
import signal
from collections.abc import Callable, Sequence

from pd.distributed.channel import RANK_HEARTBEAT_S, OnReply, RankChannel, RankLost, ThreadSafeChannel
from pd.distributed.envelope import ENVELOPES, AnyRankMessage, Envelope
from pd.distributed.messages import Join, Leave, Terminate
from pd.distributed.process import FLUSH_S, RankProcess
from pd.distributed.rank_info import RankInfo
from pd.errors import StartupError
from wire.control import ControlClient, Delivery
from wire.messages import MessageRefused


class FollowerRank(RankProcess):
    def __init__(
        self,
        place: RankInfo,
        stall_timeout: float,
        cluster_secrets: Sequence[str],
        serve: Callable[[AnyRankMessage, OnReply], None],
    ) -> None:
        super().__init__(place, stall_timeout)
        self.pulses = 0
        self._secrets = cluster_secrets
        self._line = RankChannel(0, self._send, serve)
        self.store = ThreadSafeChannel(asyncio.get_running_loop(), self._line)
        self._join: Join | None = None
        self._knocks = 0
        self._is_drained = asyncio.Event()

    async def follow(self, join: Join) -> None:
        """Returns once the node is drained."""
        self._join = join
        await self._is_drained.wait()

    def pass_on_sigterm(self) -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._line.submit, Terminate())

    def _open(self) -> str:
        """The client queues, so that rank 0's last letter outlasts its connection."""
        try:
            self._client = ControlClient(self.place.leader, secrets.token_hex(8), self._secrets, queue_while_down=True)
        except OSError as error:
            raise StartupError(f"cannot dial --leader {self.place.leader!r:.80}: {error.strerror}") from error
        return self.place.leader

    def _send(self, letter: Envelope) -> Delivery:
        return Delivery.DISCONNECTED if self._client.is_broken else self._client.send(letter)

    async def _listen(self) -> None:
        async for letter in self._client.receive_as(ENVELOPES):
            match letter:
                case MessageRefused():
                    raise RankLost(f"rank 0 refused rank {self.place.rank}: {letter.detail}")
                case Envelope(body=Leave(cause=None)):
                    self._is_drained.set()
                case Envelope(body=Leave(cause=cause)):
                    raise RankLost(cause)
                case _:
                    self._line.on_envelope(letter)

    def _pulse(self) -> None:
        self.pulses += 1
        if self._line.heard:
            self._line.heartbeat(self.start_wait_s)
        elif self._join is not None:
            self._knock(self._join)

    def _knock(self, join: Join) -> None:
        self._client.send(Envelope(body=join))
        self._knocks += 1
        if self._knocks * RANK_HEARTBEAT_S > self.start_wait_s:
            hint = "; does it have another secret?" if self._client.failed_handshakes else ""
            raise RankLost(f"rank 0 did not answer at {self.place.leader} within {self.start_wait_s:g} s{hint}")

    def _close(self, cause: str | None) -> None:
        if cause is not None:
            self._line.leave(cause)
        self._client.close(FLUSH_S)
