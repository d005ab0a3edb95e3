"""The ranks that a process starts beside itself. They end with it, and it with any of them."""

import asyncio
import json
import os
import socket
import subprocess

from pd.distributed.channel import RankLost
from pd.distributed.rank_info import RANK_VARIABLE, RankInfo
from pd.runtime.cpu_sharing import busy_flags_descriptors
from pd.runtime.process import PARENT_VARIABLE, StartupEvent
from wire.process import describe_exit, module_command


class LocalRank:
    """It takes the settings from the environment, as this process did."""

    def __init__(self, place: RankInfo, rank: int, leader: str) -> None:
        self._rank = rank
        self._channel, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                module_command(f"{place.role}_node"),
                env=os.environ | {PARENT_VARIABLE: str(theirs.fileno()), RANK_VARIABLE: f"{rank} {leader}"},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), *busy_flags_descriptors()],
            )

    async def watch(self) -> None:
        """Returns if the rank has left with its drained node."""
        reader, self._writer = await asyncio.open_connection(sock=self._channel)
        async for line in reader:
            if (report := StartupEvent(**json.loads(line))).kind == "failed":
                raise RankLost(report.text)
        if status := await asyncio.to_thread(self._process.wait):
            raise RankLost(f"rank {self._rank} {describe_exit(status)}")
