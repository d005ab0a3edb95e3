"""Starts a node's other ranks on this host as child processes. If the parent or any child dies, they all exit."""

import asyncio

from pd.distributed.channel import RankLost
from pd.distributed.rank_info import RANK_VARIABLE, RankInfo
from pd.runtime.cpu_sharing import busy_flags_descriptors
from pd.runtime.process import STARTUP_EVENTS, start_service
from wire.channel import AsyncChannel
from wire.process import describe_exit


class LocalRank:
    """One rank's child process. It takes its settings from the environment, as this process did.

    The parent learns only of the child's start-up failure and its exit through this class. Commands go over the ranks'
    ZeroMQ channel, which unlike a child's socket also reaches the ranks on other hosts.
    """

    def __init__(self, parent: RankInfo, rank: int, leader: str) -> None:
        """Starts the rank, which joins rank 0 at the address `leader`."""
        self._rank = rank
        variables = {RANK_VARIABLE: f"{rank} {leader}"}
        self._process = start_service(f"{parent.role}_node", variables, busy_flags_descriptors())

    async def watch(self) -> None:
        """Raises RankLost if the rank fails or dies. Returns if it exits cleanly, with its drained node."""
        reader, writer = await asyncio.open_connection(sock=self._process.socket)
        # The channel must outlive this call: dropping it would close the socket, and so end the rank.
        self._channel = AsyncChannel(STARTUP_EVENTS, STARTUP_EVENTS, reader, writer)
        async for event in self._channel.messages():
            if event.kind == "failed":
                raise RankLost(event.text)
        if status := await asyncio.to_thread(self._process.wait):
            raise RankLost(f"rank {self._rank} {describe_exit(status)}")
