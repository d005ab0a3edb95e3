"""Runs the work that grows with a request, such as parsing and tokenizing, off the event loop.

Work is sorted into lanes by its size in bytes, and each lane has its own threads. So small work never waits for large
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
"""Work of up to this size takes about as long as a hop to a thread and back."""

POOL_SIZES = ((32 * 2**10, 2), (256 * 2**10, 2), (math.inf, 1))
"""Each lane's largest size, and its threads."""

_HANDICAP_S_PER_BYTE = 4e-6
"""Within a lane, work waits as if it had come this much later. Smaller work overtakes larger, but not for ever."""

Result = TypeVar("Result")


class SizedThreadPools:
    def __init__(self, trimmer: MallocTrimmer) -> None:
        self._lanes = [(largest, _Lane(threads)) for largest, threads in POOL_SIZES]
        self._trimmer = trimmer

    async def run(self, size: int, work: Callable[[], Result], arrived_at: float) -> Result:
        """Work that is cancelled before its turn is not run.

        `arrived_at` is the request's time, so that its next piece of work goes before those of later requests.
        """
        if size <= INLINE_BYTES:
            return work()
        lane = next(lane for largest, lane in self._lanes if size <= largest)
        await lane.acquire(arrived_at + size * _HANDICAP_S_PER_BYTE)
        # Work cannot be interrupted, so it keeps its thread until it ends, even if its request is cancelled.
        return await asyncio.shield(self._start(lane, size, work))

    def _start(self, lane: "_Lane", size: int, work: Callable[[], Result]) -> asyncio.Future[Result]:
        def finish(done: asyncio.Future[Result]) -> None:
            done.exception()  # If its request has left, asyncio would log an error that nobody has read.
            lane.release()
            if size > UNCOUNTED_BYTES:
                self._trimmer.trim_soon()

        running = asyncio.get_running_loop().run_in_executor(lane.executor, work)
        running.add_done_callback(finish)
        return running


class _Lane:
    """Some threads, and a priority queue for them."""

    def __init__(self, threads: int) -> None:
        self.executor = ThreadPoolExecutor(threads, thread_name_prefix="lane")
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
