"""What keeps a node's engine going.

The event loop of a loaded node. Its thread owns the engine and the role; steps compute on another.
"""

import asyncio
import math
import signal
import time
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from typing import NoReturn, Protocol

from pd.config.settings import NodeSettings
from pd.core.page_pool import PagePool
from pd.node.membership import Membership
from pd.node.role import LoadedEngine, NodeContext, NodeRole
from pd.node.routers import RouterConnections
from pd.runtime.watchdog import ProgressCheck, start_watchdog
from wire.messages import DRAINED, Hello


class EngineDriver(Protocol):
    pool: PagePool
    stall: ProgressCheck

    def wake(self) -> None:
        """There may be a step to run."""

    async def drive(self, role: NodeRole, changed: Callable[[], None]) -> NoReturn: ...


class EngineLoop:
    """Drives pd's own engine. Steps compute on the worker's thread."""

    def __init__(self, parts: LoadedEngine, worker: Executor) -> None:
        self.pool = parts.engine.pool
        self.stall = ProgressCheck(lambda: (self._steps, parts.progress()) if self._is_stepping else None)
        self._parts = parts
        self._engine = parts.engine
        self._worker = worker
        self._work = asyncio.Event()
        self._steps = 0
        self._is_stepping = False

    def wake(self) -> None:
        self._work.set()

    async def drive(self, role: NodeRole, changed: Callable[[], None]) -> NoReturn:
        loop = asyncio.get_running_loop()
        self._engine.masks.on_ready = partial(loop.call_soon_threadsafe, self.wake)
        while True:
            self._work.clear()
            step = self._engine.schedule()
            role.on_step([])
            self._is_stepping = step is not None
            self._parts.cores.set_busy(self._is_stepping)
            if step is None:
                await self._work.wait()
                continue

            await loop.run_in_executor(self._worker, step.launch)
            self._steps += 1
            held = self._engine.pool.held
            role.on_step(self._engine.commit(step))
            if self._engine.pool.held < held:
                changed()


HEARTBEAT_S = 0.5
BUSY_TICK_S = 0.05
"""How often timers are looked at while there are requests."""

FLUSH_S = 1.0
TRANSFER_PATIENCE = 5
"""In stall timeouts. A link whose peer stands still should fail by its own deadline first."""


class NodeService:
    def __init__(
        self,
        settings: NodeSettings,
        driver: EngineDriver,
        shell: NodeContext,
        routers: RouterConnections,
        role: NodeRole,
        hello: Hello,
    ) -> None:
        self._settings = settings
        self._driver = driver
        self._transfers = shell.transfers
        self._routers = routers
        self._beat_is_due = False
        self._ticks = 0

        self.role = role
        self.hello = hello
        self.membership = Membership(hello, role, driver.pool, routers.send)

    async def run(self, on_joining: Callable[[], None]) -> None:
        """Returns once the node is drained."""
        self._guard()
        async with asyncio.TaskGroup() as group:
            driving = self._driver.drive(self.role, self.changed)
            jobs = [self.role.serve(), driving, self._routers.serve(self.membership, on_joining)]
            tasks = [group.create_task(job) for job in jobs]
            await self._tick_until_drained()
            for task in tasks:
                task.cancel()
        self.leave(DRAINED, drained=True)

    def leave(self, detail: str, *, drained: bool) -> None:
        self.membership.say_goodbye(detail, drained=drained)
        self._routers.close(FLUSH_S)

    def _guard(self) -> None:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self.membership.drain)

        def last_words(cause: str) -> None:
            loop.call_soon_threadsafe(partial(self.membership.say_goodbye, cause, drained=False))

        stalls = {"engine": self._driver.stall, "event loop": ProgressCheck(lambda: self._ticks)}
        stalls["copy or checksum"] = ProgressCheck(self._transfers.oldest, TRANSFER_PATIENCE)
        start_watchdog(stalls, self._settings.stall_timeout, last_words)

    def changed(self) -> None:
        self._driver.wake()
        if not self._beat_is_due:
            self._beat_is_due = True
            asyncio.get_running_loop().call_soon(self._beat)

    def _beat(self) -> None:
        self._beat_is_due = False
        self.membership.send_heartbeats()

    async def _tick_until_drained(self) -> None:
        beat_at, leave_at = 0.0, math.inf
        while not self.membership.is_drained and (now := time.monotonic()) < leave_at:
            self._ticks += 1
            self.role.tick()
            if now >= beat_at:
                beat_at = now + HEARTBEAT_S
                self.membership.send_heartbeats()
            if self.membership.is_draining:
                leave_at = min(leave_at, now + self._settings.drain_timeout)
            await asyncio.sleep(BUSY_TICK_S if self.role.load().requests else HEARTBEAT_S)
