"""The memory that a pool lives in."""

import contextlib
import mmap
import os

import numpy as np
from numpy.typing import NDArray


class PoolMemory:
    """Zeroed bytes, which take no physical memory until they are touched.

    Where Linux offers it this is a memfd: another process can map it, no size of /dev/shm limits it, and it
    vanishes with the last process that holds it.
    """

    def __init__(self, size: int, *, shareable: bool) -> None:
        self.descriptor: int | None = None
        if shareable and hasattr(os, "memfd_create"):
            self.descriptor = os.memfd_create("pd-kv")
            os.ftruncate(self.descriptor, size)
            mapping = mmap.mmap(self.descriptor, size)
        else:
            mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
        self.bytes: NDArray[np.uint8] = np.frombuffer(mapping, np.uint8)
