"""A rank's link to the others: it exchanges heartbeats, and exits if one is lost.

A host's first rank also starts the other ranks of that host.
"""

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
BETTER_CAUSE_WAIT_S = 1.0
LEAVE_WAIT_S = 0.1


class RankProcess(ABC):
    """This process's membership in a node of several ranks. LeaderRank and FollowerRank are its two kinds."""

    store: ThreadSafeChannel
    """Reaches rank 0's rendezvous store, from which the process group is formed."""

    def __init__(self, info: RankInfo, stall_timeout: float) -> None:
        self.info = info
        self.startup_timeout_s = STARTUP_STALL_TIMEOUTS * stall_timeout
        self._fault: str | None = None

    @property
    def interface(self) -> str:
        """The network interface that faces rank 0. Collectives are not authenticated, so they listen on no other."""
        host, port = split_address(self.info.leader)
        return interface_of(local_address_towards(f"{host}:{port or 1}") or socket.gethostbyname(host))

    @abstractmethod
    def wait_until_all_loaded(self, shared_config: dict[str, str]) -> None:
        """Blocks the loading thread until every rank has loaded its shard. A differing config ends the node."""

    def give_up(self, cause: str) -> NoReturn:
        """Ends the node from the thread of a step that can never finish, and blocks that thread for ever.

        A collective fails before it is known which rank died, so this first leaves time for a better cause to arrive.
        """
        time.sleep(BETTER_CAUSE_WAIT_S)
        self._fault = cause
        while True:
            threading.Event().wait()

    @contextlib.asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        """Starts this process's child ranks, and keeps in touch with the other ranks while the body runs.

        The body is cancelled if a rank is lost. When the body ends, the other ranks are told to end too.
        """
        address = self._open()
        cause = None
        try:
            async with asyncio.TaskGroup() as group:
                children = [LocalRank(self.info, rank, address) for rank in self.info.to_start]
                jobs = [self._listen(), self._heartbeat_loop(), *(child.watch() for child in children)]
                tasks = [group.create_task(job) for job in jobs]
                yield
                for task in tasks:
                    task.cancel()
        except ExceptionGroup as errors:
            cause = self._describe(first_error(errors))
            raise
        finally:
            self._close(cause)

    async def _heartbeat_loop(self) -> NoReturn:
        while self._fault is None:
            try:
                self._heartbeat()
            except RankLost:
                await asyncio.sleep(LEAVE_WAIT_S)  # A rank that has gone may have said why, in a Leave not yet read.
                raise
            await asyncio.sleep(RANK_HEARTBEAT_S)
        raise RankLost(self._fault)

    def _describe(self, error: BaseException) -> str:
        """Returns the cause that the other ranks are told. A RankLost already names its rank."""
        if isinstance(error, RankLost):
            return str(error)
        detail = str(error) if isinstance(error, StartupError) else repr(error)
        return f"rank {self.info.rank}: {detail}"

    @abstractmethod
    def _open(self) -> str:
        """Opens the socket, and returns rank 0's address."""

    @abstractmethod
    async def _listen(self) -> None: ...

    @abstractmethod
    def _heartbeat(self) -> None: ...

    @abstractmethod
    def _close(self, cause: str | None) -> None: ...
