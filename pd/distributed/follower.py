"""Connects a rank other than 0 to its node: it joins rank 0, and passes on the commands that arrive."""

import asyncio
import secrets
import signal
import threading
from collections.abc import Callable, Sequence

from pd.distributed.channel import RANK_HEARTBEAT_S, OnReply, RankChannel, RankLost, ThreadSafeChannel, no_reply
from pd.distributed.envelope import ENVELOPES, AnyRankMessage, Envelope
from pd.distributed.messages import Finished, InitProcessGroup, Join, Leave, LoadModel, ModelLoaded, Terminate
from pd.distributed.process import FLUSH_S, RankProcess
from pd.distributed.rank_info import RankInfo
from pd.errors import StartupError
from wire.control import ControlClient, Delivery
from wire.messages import MessageRefused


class FollowerRank(RankProcess):
    """A rank other than 0. It handles the commands of start-up itself, and gives all others to `on_command`."""

    def __init__(
        self,
        info: RankInfo,
        stall_timeout: float,
        cluster_secrets: Sequence[str],
        on_command: Callable[[AnyRankMessage, OnReply], None],
    ) -> None:
        super().__init__(info, stall_timeout)
        loop = asyncio.get_running_loop()
        self.num_heartbeats = 0
        self.agreed_pages: asyncio.Future[int] = loop.create_future()
        """The size of every rank's pool. It is set when rank 0 says to load."""

        self._secrets = cluster_secrets
        self._on_command = on_command
        self._channel = RankChannel(0, self._send, self._dispatch)
        self.store = ThreadSafeChannel(loop, self._channel)

        self._join: Join | None = None
        self._join_attempts = 0
        self._reply_to_load: OnReply = no_reply
        self._all_loaded = threading.Event()
        self._is_drained = asyncio.Event()

    async def follow(self, join: Join) -> None:
        """Joins rank 0, and returns once the node is drained."""
        self._join = join
        await self._is_drained.wait()

    def wait_until_all_loaded(self, shared_config: dict[str, str]) -> None:
        self.store.loop.call_soon_threadsafe(self._reply_to_load, ModelLoaded(shared_config=shared_config))
        self._all_loaded.wait()

    def forward_sigterm(self) -> None:
        """Installs a handler for SIGTERM that asks rank 0 to drain the whole node."""
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._channel.submit, Terminate())

    def _open(self) -> str:
        """Dials rank 0. The client keeps its queues while disconnected, so a last Leave is still read."""
        try:
            self._client = ControlClient(self.info.leader, secrets.token_hex(8), self._secrets, queue_while_down=True)
        except OSError as error:
            raise StartupError(f"cannot dial --leader {self.info.leader!r:.80}: {error.strerror}") from error
        return self.info.leader

    def _send(self, envelope: Envelope) -> Delivery:
        return Delivery.DISCONNECTED if self._client.is_broken else self._client.send(envelope)

    async def _listen(self) -> None:
        async for envelope in self._client.receive_as(ENVELOPES):
            match envelope:
                case MessageRefused():
                    raise RankLost(f"rank 0 refused rank {self.info.rank}: {envelope.detail}")
                case Envelope(body=Leave(cause=None)):
                    self._is_drained.set()
                case Envelope(body=Leave(cause=cause)):
                    raise RankLost(cause)
                case _:
                    self._channel.on_envelope(envelope)

    def _dispatch(self, command: AnyRankMessage, on_reply: OnReply) -> None:
        match command:
            case LoadModel():
                self._reply_to_load = on_reply
                if not self.agreed_pages.cancelled():  # Its waiter is cancelled when this rank is leaving.
                    self.agreed_pages.set_result(command.pages)
            case InitProcessGroup():
                self._all_loaded.set()
                on_reply(Finished())
            case _:
                self._on_command(command, on_reply)

    def _heartbeat(self) -> None:
        self.num_heartbeats += 1
        if self._channel.num_received:
            self._channel.heartbeat(self.startup_timeout_s)
        elif self._join is not None:
            self._send_join(self._join)

    def _send_join(self, join: Join) -> None:
        self._client.send(Envelope(body=join))
        self._join_attempts += 1
        if self._join_attempts * RANK_HEARTBEAT_S > self.startup_timeout_s:
            hint = "; does it have another secret?" if self._client.failed_handshakes else ""
            raise RankLost(f"rank 0 did not answer at {self.info.leader} within {self.startup_timeout_s:g} s{hint}")

    def _close(self, cause: str | None) -> None:
        if cause is not None:
            self._channel.leave(cause)
        self._client.close(FLUSH_S)
