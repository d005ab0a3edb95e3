"""Connects rank 0 to the rest of its node: it admits the other ranks, and keeps a channel to each."""

import asyncio
import contextlib
import signal
import socket
from collections import defaultdict
from concurrent.futures import Future
from functools import partial
from typing import Any

from pd.distributed.channel import OnReply, RankChannel, RankLost, ThreadSafeChannel, no_reply
from pd.distributed.envelope import ENVELOPES, AnyRankMessage, Envelope
from pd.distributed.messages import (
    Finished,
    InitProcessGroup,
    Join,
    Leave,
    LoadModel,
    ModelLoaded,
    StoreGet,
    StorePut,
    Terminate,
)
from pd.distributed.process import FLUSH_S, RankProcess
from pd.distributed.rank_info import RankInfo, describe_mismatch
from pd.errors import StartupError
from pd.runtime.http import cannot_listen
from wire.control import ControlServer
from wire.transports.sockets import split_address


class LeaderRank(RankProcess):
    """Rank 0. It listens for the other ranks, sends them commands, and keeps the rendezvous store."""

    def __init__(self, info: RankInfo, stall_timeout: float, secret: str) -> None:
        super().__init__(info, stall_timeout)
        self.joins: dict[int, Join] = {}  # by rank
        self.store = ThreadSafeChannel(asyncio.get_running_loop(), self)
        self.silence_timeout_s = self.startup_timeout_s
        """How long another rank may be silent. Start-up lowers it once all have loaded."""

        self._secret = secret
        self._channels: dict[bytes, RankChannel] = {}  # by ZeroMQ peer
        self._rank_joined = asyncio.Event()
        self._loaded: list[Future[ModelLoaded]] = []
        self._stored: defaultdict[str, Future[StorePut]] = defaultdict(Future)

    @property
    def channels(self) -> list[RankChannel]:
        """The channels to the other ranks, in rank order."""
        return sorted(self._channels.values(), key=lambda channel: channel.rank)

    async def admit_ranks(self, shared_config: dict[str, str], pages: int) -> int:
        """Waits until all ranks have joined, and tells them to load. Returns the pages that every rank has room for."""
        missing = set(range(1, self.info.world_size))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.startup_timeout_s):
                while missing := self._missing_ranks(shared_config):
                    self._rank_joined.clear()
                    await self._rank_joined.wait()
        if missing:
            ranks = f"rank{'s' * (len(missing) > 1)} {', '.join(map(str, sorted(missing)))}"
            raise RankLost(f"{ranks} did not join at {self._server.address} within {self.startup_timeout_s:g} s")

        pages = min(pages, *(join.pages for join in self.joins.values()))
        self._loaded = self.broadcast(LoadModel(pages=pages))
        return pages

    def wait_until_all_loaded(self, shared_config: dict[str, str]) -> None:
        for rank, loaded in enumerate(self._loaded, 1):
            if cause := describe_mismatch(shared_config, rank, loaded.result().shared_config):
                raise RankLost(cause)
        self.broadcast(InitProcessGroup())

    def broadcast(self, command: AnyRankMessage) -> list[Future[Any]]:
        """Sends a command to all other ranks, and returns a future for each one's reply, in rank order.

        Any thread may call it, once all ranks have joined.
        """
        replies: list[Future[Any]] = [Future() for _ in self._channels]

        def submit_all() -> None:
            for channel, reply in zip(self.channels, replies, strict=True):
                channel.submit(command, reply.set_result)

        self.store.loop.call_soon_threadsafe(submit_all)
        return replies

    def submit(self, command: AnyRankMessage, on_reply: OnReply = no_reply) -> None:
        """Handles a command to rank 0, from any rank."""
        match command:
            case StorePut():
                self._stored[command.key].set_result(command)
                on_reply(Finished())
            case StoreGet():
                self._stored[command.key].add_done_callback(lambda stored: on_reply(stored.result()))
            case Terminate():
                signal.raise_signal(signal.SIGTERM)

    def _missing_ranks(self, shared_config: dict[str, str]) -> set[int]:
        """Returns the ranks that have yet to join. It raises RankLost if one has joined with another config."""
        for rank, join in self.joins.items():
            if cause := describe_mismatch(shared_config, rank, join.shared_config):
                raise RankLost(cause)
        return set(range(1, self.info.world_size)) - self.joins.keys()

    def _open(self) -> str:
        host, port = split_address(self.info.leader)
        try:
            self._server = ControlServer(socket.gethostbyname(host), port, self._secret)
        except OSError as error:
            raise cannot_listen(host, port, error, "--leader") from error
        except UnicodeError as error:
            raise StartupError(f"--leader has {host!r:.80}, which is no host name") from error
        return self._server.address

    async def _listen(self) -> None:
        async for peer, envelope in self._server.receive_as(ENVELOPES):
            match envelope, self._channels.get(peer):
                case Envelope(body=Join() as join), None:
                    self._on_join(peer, join)
                case Envelope(body=Leave(cause=cause)), RankChannel(rank=rank):
                    raise RankLost(cause or f"rank {rank} has left")
                case Envelope(number=number) as envelope, RankChannel() as channel if number:
                    channel.on_envelope(envelope)

    def _on_join(self, peer: bytes, join: Join) -> None:
        """Admits a rank. A surplus process is turned away, so that a mistake does not end a complete node."""
        channel = RankChannel(join.rank, partial(self._server.send, peer), self.submit)
        if join.rank in self.joins or len(self.joins) == self.info.world_size - 1:
            channel.leave(f"the node at {self._server.address} has no place left for a rank {join.rank}")
        else:
            self._channels[peer] = channel
            self.joins[join.rank] = join
            self._rank_joined.set()

    def _heartbeat(self) -> None:
        for channel in self._channels.values():
            channel.heartbeat(self.silence_timeout_s)

    def _close(self, cause: str | None) -> None:
        for channel in self._channels.values():
            channel.leave(cause)
        self._server.close(FLUSH_S)
