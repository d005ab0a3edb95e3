"""Bounds the memory that requests hold in the router, and returns freed memory to the operating system.

A request reserves its estimated size from a budget, and gets a 429 if the budget is spent. JSON is measured before it
is parsed, because the parser holds the GIL until it is done, and the three bytes `{},` become 70 bytes of objects.
"""

import asyncio
import ctypes
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from router.errors import invalid, overloaded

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

MAX_JSON_PARTS = 250_000
"""The most objects, arrays and strings (keys included) in one body. A chat of 10,000 messages with tool calls has about
150,000."""

_PART_BYTES = 256  # with the pydantic model that may be made of it
_ELEMENT_BYTES = 16


@dataclass
class _Budget:
    limit: int
    used: int = 0


class MallocTrimmer:
    """Makes malloc return its free pages. glibc would keep most of what the tokenizer and large bodies have freed."""

    def __init__(self) -> None:
        self._is_scheduled = False

    def trim_soon(self) -> None:
        if _IS_GLIBC and not self._is_scheduled:
            self._is_scheduled = True
            asyncio.get_running_loop().call_later(TRIM_DELAY_S, self._trim)

    def _trim(self) -> None:
        self._is_scheduled = False
        asyncio.get_running_loop().run_in_executor(None, _libc.malloc_trim, 0)


class MemoryReservation:
    """The memory that one request is charged for. `made_at` also serves as the request's time of arrival."""

    def __init__(self, medium: _Budget, large: _Budget, trimmer: MallocTrimmer) -> None:
        self.size = 0
        self.made_at = time.monotonic()
        self._medium = medium
        self._large = large
        self._trimmer = trimmer
        self._budget: _Budget | None = None

    def resize(self, size: int) -> None:
        """Sets the reserved size, or raises a 429 if its budget has no room.

        A request that is alone in its budget always has room, whatever its size.
        """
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
    """The memory budgets of all requests.

    Medium and large requests have one each, so large ones cannot crowd out the rest.
    """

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


def tune_malloc() -> None:
    """Fixes glibc's mmap and trim thresholds.

    Otherwise glibc raises them as large blocks are freed, until every thread keeps up to 64 MiB of free memory.
    """
    if _IS_GLIBC:
        _libc.mallopt(_M_MMAP_THRESHOLD, 2**20)
        _libc.mallopt(_M_TRIM_THRESHOLD, 2 * 2**20)


def measure_json(text: bytes) -> int:
    """Estimates the bytes that a body takes once it is parsed, and raises a 400 if it has too many parts.

    Text that is not JSON is left for the parser to refuse.
    """
    syntax = _without_strings(text)
    parts = _count_parts(syntax)
    _check_parts(parts, None)
    return len(text) + _PART_BYTES * parts + _ELEMENT_BYTES * syntax.count(b",")


def check_json_texts(texts: Iterable[str], param: str) -> None:
    """Applies the limit on parts to the JSON that a field holds inside strings."""
    encoded = [text.encode() for text in texts]
    if sum(map(len, encoded)) > MAX_JSON_PARTS:
        _check_parts(sum(_count_parts(_without_strings(text)) for text in encoded), param)


def _without_strings(text: bytes) -> bytes:
    """Returns the JSON text with each string reduced to its closing quote."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    codes = np.frombuffer(unescaped, np.uint8)
    in_string = np.logical_xor.accumulate(codes == ord('"'))
    return codes[~in_string].tobytes()


def _count_parts(syntax: bytes) -> int:
    return syntax.count(b"{") + syntax.count(b"[") + syntax.count(b'"')


def _check_parts(parts: int, param: str | None) -> None:
    if parts > MAX_JSON_PARTS:
        what = "the body" if param is None else f"the JSON in `{param}`"
        raise invalid(param, f"{what} has {parts:,} objects, arrays and strings; the limit is {MAX_JSON_PARTS:,}")
