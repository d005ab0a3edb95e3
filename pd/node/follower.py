"""The process of a rank other than 0. It has no router, scheduler or status routes, and only runs rank 0's commands."""

import asyncio
import os
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

from pd.distributed.channel import STARTUP_STALL_TIMEOUTS, OnReply
from pd.distributed.envelope import AnyRankMessage
from pd.distributed.follower import FollowerRank
from pd.distributed.messages import Join, ModelCommand
from pd.distributed.rank_info import RankInfo, shared_config_of
from pd.node.planning import with_pages
from pd.node.role import MakeTransferHandler
from pd.runtime.process import StartupEvent, StartupReporter
from pd.runtime.watchdog import ProgressCheck, start_watchdog
from pd.worker.spec import WorkerSpec
from wire.transports.base import Binding, Transport


class WorkerProcess:
    """Joins rank 0 and loads a worker. Then it runs model commands on the step thread, and KV transfers on the loop."""

    def __init__(self, info: RankInfo, spec: WorkerSpec, secrets: Sequence[str], report: StartupReporter) -> None:
        self._info = info
        self._spec = spec
        self._report = report
        self._commands: asyncio.Queue[tuple[AnyRankMessage, OnReply]] = asyncio.Queue()  # Rank 0 bounds their number.
        self._follower = FollowerRank(info, spec.settings.stall_timeout, secrets, self._enqueue)
        self._step_thread = ThreadPoolExecutor(1, thread_name_prefix="step")

    async def run(self, transports: tuple[Transport, ...], binding: Binding, make_handler: MakeTransferHandler) -> None:
        """Runs the rank, and returns once the node is drained."""
        spec = self._spec
        self._report_progress(f"joining rank 0 at {self._info.leader}")
        join = Join(
            rank=self._info.rank,
            host=socket.gethostname(),
            pid=os.getpid(),
            shared_config=shared_config_of(self._info, spec.settings, spec.config),
            pages=spec.plan.pages,
        )
        async with self._follower.connected(), asyncio.TaskGroup() as group:
            serving = group.create_task(self._load_and_serve(transports, binding, make_handler))
            await self._follower.follow(join)
            serving.cancel()

    async def _load_and_serve(
        self, transports: tuple[Transport, ...], binding: Binding, make_handler: MakeTransferHandler
    ) -> NoReturn:
        spec = with_pages(self._spec, await self._follower.agreed_pages)
        await asyncio.get_running_loop().run_in_executor(self._step_thread, self._load, spec)
        self._follower.forward_sigterm()
        self._start_watchdog()
        self._report(StartupEvent("ready", f"rank {self._info.rank} of {self._info.world_size} is ready"))

        transfers = make_handler(self._info.rank, self._worker.memory, spec.plan.layout, transports, binding)
        while True:
            command, on_reply = await self._commands.get()
            if isinstance(command, ModelCommand):
                self._start_pass(command, on_reply)
            else:
                transfers.submit(command, on_reply)

    def _load(self, spec: WorkerSpec) -> None:
        spec.files.weights()

        # torch takes seconds to import, so that waits until the cheap checks have passed.
        from pd.distributed.collectives import TorchTPGroup
        from pd.distributed.executor import RankExecutor
        from pd.node.loading import load_rank

        tp = TorchTPGroup(self._follower)
        self._worker = load_rank(spec, tp, self._report_progress)
        self._executor = RankExecutor(self._worker.executor, tp)

    def _enqueue(self, command: AnyRankMessage, on_reply: OnReply) -> None:
        self._commands.put_nowait((command, on_reply))

    def _start_pass(self, command: ModelCommand, on_reply: OnReply) -> None:
        running = asyncio.get_running_loop().run_in_executor(self._step_thread, self._executor.execute, command)
        running.add_done_callback(lambda done: on_reply(done.result()))

    def _report_progress(self, text: str) -> None:
        self._report(StartupEvent("progress", text))

    def _start_watchdog(self) -> None:
        """Starts a watchdog for the event loop alone. Rank 0 notices any other stall, and ends the node."""
        checks = {"event loop": ProgressCheck(lambda: self._follower.num_heartbeats, STARTUP_STALL_TIMEOUTS)}
        start_watchdog(checks, self._spec.settings.stall_timeout, lambda cause: None)
