"""Bounds the memory that requests hold in the router, and gives freed memory back to the operating system."""

import asyncio
import ctypes
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from router.errors import overloaded

UNCOUNTED_BYTES = 32 * 2**10
"""A request of up to this size is never refused for memory. The queue and the cap on connections bound their number."""

MEDIUM_BYTES = 256 * 2**10
MEDIUM_BUDGET_BYTES = 64 * 2**20
LARGE_BUDGET_BYTES = 160 * 2**20

TRIM_DELAY_S = 1.0

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_libc = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_libc, "malloc_trim")


def tune_malloc() -> None:
    """Fixes two thresholds that glibc raises after each large block, until every thread keeps up to 64 MiB."""
    if _IS_GLIBC:
        _libc.mallopt(_M_MMAP_THRESHOLD, 2**20)
        _libc.mallopt(_M_TRIM_THRESHOLD, 2 * 2**20)


class MallocTrimmer:
    """Has malloc return its free pages. glibc would keep most of what the tokenizer and large bodies have freed."""

    def __init__(self) -> None:
        self._is_scheduled = False

    def trim_soon(self) -> None:
        if _IS_GLIBC and not self._is_scheduled:
            self._is_scheduled = True
            asyncio.get_running_loop().call_later(TRIM_DELAY_S, self._trim)

    def _trim(self) -> None:
        self._is_scheduled = False
        asyncio.get_running_loop().run_in_executor(None, _libc.malloc_trim, 0)


@dataclass
class _Budget:
    limit: int
    used: int = 0


class MemoryReservation:
    """One request's share of the memory. Medium and large requests have separate budgets."""

    def __init__(self, medium: _Budget, large: _Budget, trimmer: MallocTrimmer) -> None:
        self.size = 0
        self.made_at = time.monotonic()
        self._medium = medium
        self._large = large
        self._trimmer = trimmer
        self._budget: _Budget | None = None

    def resize(self, size: int) -> None:
        """Raises a 429 if there is no room. A request that is alone always has room."""
        self.shrink_by(self.size)
        if size > UNCOUNTED_BYTES:
            budget = self._medium if size <= MEDIUM_BYTES else self._large
            if budget.used and budget.used + size > budget.limit:
                raise overloaded(f"requests of this size hold all of their {budget.limit >> 20} MiB in this router")
            budget.used += size
            self._budget = budget
        self.size = size

    def shrink_by(self, size: int) -> None:
        freed = min(size, self.size)
        self.size -= freed
        if self._budget is not None:
            self._budget.used -= freed
            self._trimmer.trim_soon()
        if not self.size:
            self._budget = None


class RequestMemory:
    def __init__(self, trimmer: MallocTrimmer) -> None:
        self._medium = _Budget(MEDIUM_BUDGET_BYTES)
        self._large = _Budget(LARGE_BUDGET_BYTES)
        self._trimmer = trimmer

    @contextmanager
    def reserve(self) -> Iterator[MemoryReservation]:
        reservation = MemoryReservation(self._medium, self._large, self._trimmer)
        try:
            yield reservation
        finally:
            reservation.shrink_by(reservation.size)
