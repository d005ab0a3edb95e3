"""Runs the work that grows with a request, such as parsing and tokenizing, off the event loop.

Work is sorted into size classes by its bytes, and each class has its own threads. So small work never waits for large
work, and the memory of the work in progress is bounded. `RequestMemory` bounds how much can wait.
"""

import asyncio
import heapq
import itertools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from router.limits.memory import UNCOUNTED_BYTES, MallocTrimmer

INLINE_BYTES = 1024
"""Work of up to this size runs on the event loop, since it takes about as long as a hop to a thread and back."""

POOL_SIZES = ((32 * 2**10, 2), (256 * 2**10, 2), (math.inf, 1))
"""For each pool, the largest work that it takes in bytes, and its number of threads."""

_DELAY_S_PER_BYTE = 4e-6
"""Within a pool, work is queued as if it had arrived this much later for each of its bytes. So smaller work overtakes
larger work, but cannot starve it."""

Result = TypeVar("Result")


class SizedThreadPools:
    """One thread pool for each size class of work."""

    def __init__(self, trimmer: MallocTrimmer) -> None:
        self._pools = [(largest, _PriorityPool(threads)) for largest, threads in POOL_SIZES]
        self._trimmer = trimmer

    async def run(self, size: int, work: Callable[[], Result], arrived_at: float) -> Result:
        """Runs `work` in the pool for its size, or on the event loop up to INLINE_BYTES, and returns its result.

        `arrived_at` is when the request arrived, so that its next piece of work goes before those of later requests.
        Work that is cancelled while it waits is not run.
        """
        if size <= INLINE_BYTES:
            return work()
        pool = next(pool for largest, pool in self._pools if size <= largest)
        await pool.acquire(arrived_at + size * _DELAY_S_PER_BYTE)
        # Work cannot be interrupted, so it keeps its thread until it ends, even if its request is cancelled.
        return await asyncio.shield(self._start(pool, size, work))

    def _start(self, pool: "_PriorityPool", size: int, work: Callable[[], Result]) -> asyncio.Future[Result]:
        def finish(done: asyncio.Future[Result]) -> None:
            done.exception()  # If its request has left, asyncio would log an error that nobody has read.
            pool.release()
            if size > UNCOUNTED_BYTES:
                self._trimmer.trim_soon()

        running = asyncio.get_running_loop().run_in_executor(pool.executor, work)
        running.add_done_callback(finish)
        return running


class _PriorityPool:
    """A thread pool whose threads are handed out in the order of priority, lowest first."""

    def __init__(self, threads: int) -> None:
        self.executor = ThreadPoolExecutor(threads, thread_name_prefix="request-work")
        self._free_threads = threads
        self._waiting: list[tuple[float, int, asyncio.Future[None]]] = []
        self._numbers = itertools.count()

    async def acquire(self, priority: float) -> None:
        if self._free_threads:
            self._free_threads -= 1
            return
        turn = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (priority, next(self._numbers), turn))
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self.release()
            raise

    def release(self) -> None:
        while self._waiting:
            _, _, turn = heapq.heappop(self._waiting)
            if not turn.cancelled():
                turn.set_result(None)
                return
        self._free_threads += 1
