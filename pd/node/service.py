"""The event loop of a loaded node. Its thread owns the engine and the role, and steps compute on the step thread."""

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

HEARTBEAT_S = 0.5
BUSY_TICK_S = 0.05
"""How often the role checks its deadlines while there are requests."""

FLUSH_S = 1.0
TRANSFER_STALL_TIMEOUTS = 5
"""How many stall timeouts a copy may take. A link whose peer has stalled should fail by its own deadline first."""


class EngineDriver(Protocol):
    """Keeps an engine running for a NodeService. There is one for pd's own engine, and one for vLLM."""

    pool: PagePool
    progress_check: ProgressCheck

    def wake(self) -> None:
        """Says that there may be a step to run."""

    async def drive(self, role: NodeRole, notify_load_changed: Callable[[], None]) -> NoReturn:
        """Runs the engine for ever, and calls `role.on_step` whenever sequences have advanced."""


class EngineLoop:
    """Drives pd's own engine: it schedules a step, runs it on the step thread, commits it, and repeats."""

    def __init__(self, loaded: LoadedEngine, step_thread: Executor) -> None:
        self.pool = loaded.engine.pool
        self.progress_check = ProgressCheck(lambda: (self._steps, loaded.progress()) if self._is_stepping else None)
        self._engine = loaded.engine
        self._cores = loaded.cores
        self._step_thread = step_thread
        self._may_have_work = asyncio.Event()
        self._steps = 0
        self._is_stepping = False

    def wake(self) -> None:
        self._may_have_work.set()

    async def drive(self, role: NodeRole, notify_load_changed: Callable[[], None]) -> NoReturn:
        loop = asyncio.get_running_loop()
        self._engine.masks.on_ready = partial(loop.call_soon_threadsafe, self.wake)
        while True:
            self._may_have_work.clear()
            step = self._engine.schedule()
            # Scheduling may have allocated a sequence from the prefix cache, whose KV can be sent at once.
            role.on_step([])
            self._is_stepping = step is not None
            self._cores.set_busy(self._is_stepping)
            if step is None:
                await self._may_have_work.wait()
                continue

            await loop.run_in_executor(self._step_thread, step.execute)
            self._steps += 1
            held_before = self._engine.pool.held
            role.on_step(self._engine.commit(step))
            if self._engine.pool.held < held_before:
                notify_load_changed()


class NodeService:
    """Runs the tasks of a serving node: the engine, the role, the router connections, heartbeats and the watchdog."""

    def __init__(
        self,
        settings: NodeSettings,
        driver: EngineDriver,
        context: NodeContext,
        routers: RouterConnections,
        role: NodeRole,
        hello: Hello,
    ) -> None:
        self._settings = settings
        self._driver = driver
        self._transfers = context.transfers
        self._routers = routers
        self._is_heartbeat_scheduled = False
        self._ticks = 0

        self.role = role
        self.hello = hello
        self.membership = Membership(hello, role, driver.pool, routers.send)

    async def run(self, on_joined: Callable[[], None]) -> None:
        """Serves until the node is drained. `on_joined` is called when the first router is ready to give it work."""
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self.membership.drain)
        self._start_watchdog()
        async with asyncio.TaskGroup() as group:
            tasks = [
                group.create_task(self.role.serve()),
                group.create_task(self._driver.drive(self.role, self.notify_load_changed)),
                group.create_task(self._routers.serve(self.membership, on_joined)),
            ]
            await self._tick_until_drained()
            for task in tasks:
                task.cancel()
        self.leave(DRAINED, drained=True)

    def leave(self, detail: str, *, drained: bool) -> None:
        """Says goodbye to the routers, and closes the connections."""
        self.membership.say_goodbye(detail, drained=drained)
        self._routers.close(FLUSH_S)

    def notify_load_changed(self) -> None:
        """Wakes the engine, and sends one heartbeat for all the changes in this turn of the event loop."""
        self._driver.wake()
        if not self._is_heartbeat_scheduled:
            self._is_heartbeat_scheduled = True
            asyncio.get_running_loop().call_soon(self._send_scheduled_heartbeat)

    def _send_scheduled_heartbeat(self) -> None:
        self._is_heartbeat_scheduled = False
        self.membership.send_heartbeats()

    def _start_watchdog(self) -> None:
        loop = asyncio.get_running_loop()

        def on_stall(cause: str) -> None:
            loop.call_soon_threadsafe(partial(self.membership.say_goodbye, cause, drained=False))

        checks = {
            "engine": self._driver.progress_check,
            "event loop": ProgressCheck(lambda: self._ticks),
            "copy or checksum": ProgressCheck(self._transfers.oldest, TRANSFER_STALL_TIMEOUTS),
        }
        start_watchdog(checks, self._settings.stall_timeout, on_stall)

    async def _tick_until_drained(self) -> None:
        """Ticks the role and sends heartbeats, until a drain has finished or has run out of time."""
        heartbeat_at = 0.0
        leave_at = math.inf
        while not self.membership.is_drained and (now := time.monotonic()) < leave_at:
            self._ticks += 1
            self.role.tick()
            if now >= heartbeat_at:
                heartbeat_at = now + HEARTBEAT_S
                self.membership.send_heartbeats()
            if self.membership.is_draining:
                leave_at = min(leave_at, now + self._settings.drain_timeout)
            await asyncio.sleep(BUSY_TICK_S if self.role.stats().requests else HEARTBEAT_S)
