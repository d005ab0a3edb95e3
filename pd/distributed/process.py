"""What every rank of a node does about the others: it starts some, watches all, and ends when one is lost."""

import asyncio
import contextlib
import socket
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from typing import NoReturn

from pd.distributed.channel import RANK_HEARTBEAT_S, STARTUP_STALL_TIMEOUTS, RankLost, ThreadSafeChannel
from pd.distributed.local_ranks import LocalRank
from pd.distributed.rank_info import RankInfo
from pd.errors import StartupError
from pd.runtime.process import first_error
from wire.transports.sockets import local_address_towards, split_address
from wire.transports.ucx.devices import interface_of

FLUSH_S = 0.5
BETTER_CAUSE_S = 1.0
LAST_LETTER_S = 0.1


class RankProcess(ABC):
    store: ThreadSafeChannel
    """The way to the addresses that the process group is formed from."""

    def __init__(self, place: RankInfo, stall_timeout: float) -> None:
        self.place = place
        self.start_wait_s = STARTUP_STALL_TIMEOUTS * stall_timeout
        self._fault: str | None = None

    @property
    def interface(self) -> str:
        """The one that faces rank 0, for collectives. They prove no secret, so they listen on no other."""
        host, port = split_address(self.place.leader)
        return interface_of(local_address_towards(f"{host}:{port or 1}") or socket.gethostbyname(host))

    def give_up(self, cause: str) -> NoReturn:
        """From the thread of a step that can never be finished. A collective fails before it is known who died."""
        time.sleep(BETTER_CAUSE_S)
        self._fault = cause
        while True:
            threading.Event().wait()

    @contextlib.asynccontextmanager
    async def together(self) -> AsyncIterator[None]:
        """The body is cancelled if a rank is lost. Its own end is the other ranks' too."""
        address, cause = self._open(), None
        try:
            async with asyncio.TaskGroup() as group:
                children = [LocalRank(self.place, rank, address) for rank in self.place.to_start]
                jobs = [self._listen(), self._keep_pulsing(), *(child.watch() for child in children)]
                tasks = [group.create_task(job) for job in jobs]
                yield
                for task in tasks:
                    task.cancel()
        except ExceptionGroup as errors:
            error = first_error(errors)
            cause = self._blame(error if isinstance(error, StartupError) else StartupError(repr(error)))
            raise
        finally:
            self._close(cause)

    async def _keep_pulsing(self) -> NoReturn:
        while self._fault is None:
            try:
                self._pulse()
            except RankLost:
                await asyncio.sleep(LAST_LETTER_S)  # A rank that has gone may have said why, in a letter not yet read.
                raise
            await asyncio.sleep(RANK_HEARTBEAT_S)
        raise RankLost(self._fault)

    def _blame(self, error: StartupError) -> str:
        return str(error) if isinstance(error, RankLost) else f"rank {self.place.rank}: {error}"

    @abstractmethod
    def _open(self) -> str:
        """Returns rank 0's address."""

    @abstractmethod
    async def _listen(self) -> None: ...

    @abstractmethod
    def _pulse(self) -> None: ...

    @abstractmethod
    def _close(self, cause: str | None) -> None: ...
