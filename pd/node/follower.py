"""The life of a rank other than 0. It has no router, no scheduler and no status routes: it does as it is told."""

import asyncio
import os
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NoReturn

from pd.config.settings import NodeSettings
from pd.distributed.channel import STARTUP_STALL_TIMEOUTS, OnReply, RankHandler
from pd.distributed.envelope import AnyRankMessage
from pd.distributed.follower import FollowerRank
from pd.distributed.messages import Finished, InitProcessGroup, Join, LoadModel, ModelCommand, ModelLoaded
from pd.distributed.rank_info import RankInfo, shared_config_of
from pd.node.role import RankPool
from pd.node.survey import Survey
from pd.runtime.process import StartupEvent, StartupReporter
from pd.runtime.watchdog import ProgressCheck, start_watchdog
from wire.transports.base import Binding


class WorkerProcess:
    def __init__(
        self, place: RankInfo, settings: NodeSettings, found: Survey, secrets: Sequence[str], report: StartupReporter
    ) -> None:
        self._place = place
        self._settings = settings
        self._found = found
        self._report = report
        self._orders: asyncio.Queue[tuple[AnyRankMessage, OnReply]] = (
            asyncio.Queue()
        )  # Rank 0 bounds what it has in hand.
        self._follower = FollowerRank(
            place, settings.stall_timeout, secrets, lambda *order: self._orders.put_nowait(order)
        )
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="step")

    async def run(self, binding: Binding, make_io: Callable[[RankPool], RankHandler]) -> None:
        """Returns once the node is drained."""
        place, found = self._place, self._found
        self._report(StartupEvent("progress", f"joining rank 0 at {place.leader}"))
        terms = shared_config_of(place, self._settings, found.config)
        join = Join(rank=place.rank, host=socket.gethostname(), pid=os.getpid(), terms=terms, pages=found.size.pages)
        async with self._follower.together(), asyncio.TaskGroup() as group:
            obeying = group.create_task(self._obey(binding, make_io))
            await self._follower.follow(join)
            obeying.cancel()

    async def _obey(self, binding: Binding, make_io: Callable[[RankPool], RankHandler]) -> NoReturn:
        loop = asyncio.get_running_loop()
        prepare, answer = await self._orders.get()
        assert isinstance(prepare, LoadModel)
        answer(await loop.run_in_executor(self._worker, self._load, prepare.pages))

        meet, answer = await self._orders.get()
        assert isinstance(meet, InitProcessGroup)
        await loop.run_in_executor(self._worker, self._meet)
        answer(Finished())
        self._guard()
        self._report(StartupEvent("ready", f"rank {self._place.rank} of {self._place.world_size} is ready"))

        found = self._found
        io = make_io(RankPool(self._place.rank, self._memory, found.size.layout, found.transports, binding))
        while True:
            order, answer = await self._orders.get()
            if isinstance(order, ModelCommand):
                self._start_pass(order, answer)
            else:
                io.submit(order, answer)

    def _start_pass(self, order: ModelCommand, answer: OnReply) -> None:
        running = asyncio.get_running_loop().run_in_executor(self._worker, self._passes.obey, order)
        running.add_done_callback(lambda ran: answer(ran.result()))

    def _load(self, pages: int) -> ModelLoaded:
        found, size = self._found, replace(self._found.size, pages=pages)
        found.files.weights()

        from pd.distributed.collectives import TorchTPGroup
        from pd.worker.worker import Worker

        role, self._lockstep = self._place.role, TorchTPGroup(self._follower)
        self._share = Worker(
            role, self._settings, found.config, found.files, size, found.cache, self._lockstep, self._progress
        )
        return ModelLoaded(terms=self._share.shared_config)

    def _meet(self) -> None:
        from pd.distributed.executor import RankExecutor
        from pd.node.self_test import check_rank

        self._lockstep.meet(self._share.device)
        self._memory, passes = self._share.open_pool()
        if self._settings.device == "cuda":
            check_rank(self._share, passes, self._lockstep, self._progress)
        self._passes = RankExecutor(passes, self._lockstep)

    def _progress(self, text: str) -> None:
        self._report(StartupEvent("progress", text))

    def _guard(self) -> None:
        """Rank 0 notices what else can stand still here, and this rank follows it out."""
        self._follower.pass_on_sigterm()
        stalls = {"event loop": ProgressCheck(lambda: self._follower.pulses, STARTUP_STALL_TIMEOUTS)}
        start_watchdog(stalls, self._settings.stall_timeout, lambda cause: None)
