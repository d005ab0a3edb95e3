"""Copies whole pages, or whole recurrent states, between a pool's memory and host memory."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from wire.kv.memory import DevicePool, HostBytes, Memory
from wire.kv.plan import Ranges

Bytes = NDArray[np.uint8]


class PageCopier:
    """Copies pages of `size` bytes that lie end to end from `offset`. A copy has ended when it returns or raises.

    A pool on a GPU is reached through a staging buffer, in as many parts as that takes.
    """

    def __init__(self, memory: Memory, size: int, offset: int = 0) -> None:
        self.size = size
        self._memory = memory
        self._offset = offset
        self._staging = memory.new_staging_buffer() if isinstance(memory, DevicePool) else None

    def read(self, page: int) -> Bytes:
        """Returns a copy of a page's bytes."""
        if self._staging is None:
            return self._view(page).copy()

        data = np.empty(self.size, np.uint8)
        for ranges, part in self._parts(page, data, self._staging.size):
            self._staging.copy_from_pool(ranges)
            part[:] = self._staging.bytes[: part.size]
        return data

    def write(self, page: int, data: Bytes) -> None:
        """Overwrites a page with these bytes."""
        assert data.size == self.size
        if self._staging is None:
            self._view(page)[:] = data
            return

        for ranges, part in self._parts(page, data, self._staging.size):
            self._staging.bytes[: part.size] = part
            self._staging.copy_to_pool(ranges)

    def _view(self, page: int) -> Bytes:
        assert isinstance(self._memory, HostBytes)
        start = self._offset + page * self.size
        return self._memory.bytes[start : start + self.size]

    def _parts(self, page: int, data: Bytes, limit: int) -> Iterator[tuple[Ranges, Bytes]]:
        """Cuts a page into parts of at most `limit` bytes, and yields each one's pool range and view of `data`."""
        for start in range(0, self.size, limit):
            part = data[start : start + limit]
            yield Ranges(np.array([self._offset + page * self.size + start]), np.array([part.size])), part
