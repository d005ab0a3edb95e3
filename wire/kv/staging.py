"""Moves a GPU pool's bytes through two staging buffers, so that the GPU copies a part while the link carries another.

A link's own thread does all its I/O, and a second thread makes the copies. That thread ends before a call returns or
raises, so the call is as synchronous as the pool's own methods: no copy outlives it. A transfer that fits in one buffer
starts no thread.
"""

import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager

from wire.kv.memory import DevicePool, StagingBuffer
from wire.kv.plan import Ranges


class DoubleBuffer:
    """The two staging buffers of one end of one link. One thread at a time may use it."""

    def __init__(self, pool: DevicePool) -> None:
        self.buffers = pool.new_staging_buffer(), pool.new_staging_buffer()
        self.part_bytes = self.buffers[0].size

    def send(self, ranges: Ranges, send_part: Callable[[StagingBuffer, Ranges], None]) -> None:
        """Calls `send_part` for each part of the ranges in order, with a buffer that holds the part's bytes.

        The buffer is overwritten once that call has returned.
        """
        parts = self._parts(ranges)
        first = next(parts, None)
        if first is None:
            return

        buffer, part = first
        buffer.copy_from_pool(part)
        with _copy_thread() as thread:
            for next_buffer, next_part in parts:
                copying = thread.submit(next_buffer.copy_from_pool, next_part)
                send_part(buffer, part)
                copying.result()
                buffer, part = next_buffer, next_part
        send_part(buffer, part)

    def receive(
        self, ranges: Ranges, fill: Callable[[memoryview], None], guard: Callable[[], AbstractContextManager[None]]
    ) -> None:
        """Has `fill` produce the bytes of each part of the ranges in order, and copies them into the pool.

        Each copy runs from start to end inside a `guard`, which may raise to prevent it.
        """

        def copy(buffer: StagingBuffer, part: Ranges) -> None:
            with guard():
                buffer.copy_to_pool(part)

        bytes_left = ranges.size
        copying: Future[None] | None = None
        with _copy_thread() as thread:
            for buffer, part in self._parts(ranges):
                fill(buffer.bytes.data[: part.size])
                bytes_left -= part.size
                if copying is not None:
                    copying.result()  # The other buffer is now free for the next part.
                if bytes_left:
                    copying = thread.submit(copy, buffer, part)
                else:
                    copy(buffer, part)

    def _parts(self, ranges: Ranges) -> Iterator[tuple[StagingBuffer, Ranges]]:
        return zip(itertools.cycle(self.buffers), ranges.split(self.part_bytes))


def _copy_thread() -> ThreadPoolExecutor:
    """Returns a context whose thread starts with its first copy, and is joined when the context exits."""
    return ThreadPoolExecutor(1, thread_name_prefix="kv-staging")
