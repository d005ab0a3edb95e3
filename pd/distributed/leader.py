"""Rank 0's side: it lets the other ranks join, and has a line to each."""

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
from pd.distributed.messages import Finished, Join, Leave, LoadModel, StoreGet, StorePut, Terminate
from pd.distributed.process import FLUSH_S, RankProcess
from pd.distributed.rank_info import RankInfo, describe_mismatch
from pd.errors import StartupError
from pd.runtime.http import cannot_listen
from wire.control import ControlServer
from wire.transports.sockets import split_address


class LeaderRank(RankProcess):
    def __init__(self, place: RankInfo, stall_timeout: float, secret: str) -> None:
        super().__init__(place, stall_timeout)
        self.joins: dict[int, Join] = {}
        self.store = ThreadSafeChannel(asyncio.get_running_loop(), self)
        self.prepared: list[Future[Any]] = []
        self.patience_s = self.start_wait_s
        self._secret = secret
        self._lines: dict[bytes, RankChannel] = {}
        self._has_news = asyncio.Event()
        self._stored: defaultdict[str, Future[StorePut]] = defaultdict(Future)

    @property
    def channels(self) -> list[RankChannel]:
        return sorted(self._lines.values(), key=lambda line: line.rank)

    async def assemble(self, terms: dict[str, str], pages: int) -> int:
        """Waits for all ranks, and has them load. Returns the size of pool that each has room for."""
        missing = set(range(1, self.place.world_size))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.start_wait_s):
                while missing := self._missing(terms):
                    self._has_news.clear()
                    await self._has_news.wait()
        if missing:
            ranks = f"rank{'s' * (len(missing) > 1)} {', '.join(map(str, sorted(missing)))}"
            raise RankLost(f"{ranks} did not join at {self._server.address} within {self.start_wait_s:g} s")

        pages = min(pages, *(join.pages for join in self.joins.values()))
        self.prepared = self.broadcast(LoadModel(pages=pages))
        return pages

    def broadcast(self, order: AnyRankMessage) -> list[Future[Any]]:
        """From any thread, once they have all joined. The answers are in rank order."""
        answers: list[Future[Any]] = [Future() for _ in self._lines]

        def ask() -> None:
            for line, answer in zip(self.channels, answers, strict=True):
                line.submit(order, answer.set_result)

        self.store.loop.call_soon_threadsafe(ask)
        return answers

    def submit(self, order: AnyRankMessage, answer: OnReply = no_reply) -> None:
        """What any rank may want of this one."""
        match order:
            case StorePut():
                self._stored[order.key].set_result(order)
                answer(Finished())
            case StoreGet():
                self._stored[order.key].add_done_callback(lambda stored: answer(stored.result()))
            case Terminate():
                signal.raise_signal(signal.SIGTERM)

    def _missing(self, terms: dict[str, str]) -> set[int]:
        for rank, join in self.joins.items():
            if cause := describe_mismatch(terms, rank, join.terms):
                raise RankLost(cause)
        return set(range(1, self.place.world_size)) - self.joins.keys()

    def _open(self) -> str:
        host, port = split_address(self.place.leader)
        try:
            self._server = ControlServer(socket.gethostbyname(host), port, self._secret)
        except OSError as error:
            raise cannot_listen(host, port, error, "--leader") from error
        except UnicodeError as error:
            raise StartupError(f"--leader has {host!r:.80}, which is no host name") from error
        return self._server.address

    async def _listen(self) -> None:
        async for peer, letter in self._server.receive_as(ENVELOPES):
            match letter, self._lines.get(peer):
                case Envelope(body=Join() as join), None:
                    self._admit(peer, join)
                case Envelope(body=Leave(cause=cause)), RankChannel(rank=rank):
                    raise RankLost(cause or f"rank {rank} has left")
                case Envelope(number=number) as letter, RankChannel() as line if number:
                    line.on_envelope(letter)

    def _admit(self, peer: bytes, join: Join) -> None:
        """A process that comes by mistake does not end a node that has its ranks."""
        line = RankChannel(join.rank, partial(self._server.send, peer), self.submit)
        if join.rank in self.joins or len(self.joins) == self.place.world_size - 1:
            line.leave(f"the node at {self._server.address} has no place left for a rank {join.rank}")
        else:
            self._lines[peer], self.joins[join.rank] = line, join
            self._has_news.set()

    def _pulse(self) -> None:
        for line in self._lines.values():
            line.heartbeat(self.patience_s)

    def _close(self, cause: str | None) -> None:
        for line in self._lines.values():
            line.leave(cause)
        self._server.close(FLUSH_S)
