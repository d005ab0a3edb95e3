"""What keeps a node's engine going."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from typing import NoReturn, Protocol

from pd.core.pool import PagePool
from pd.node.role import LoadedEngine, NodeRole
from pd.node.watchdog import ProgressCheck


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
