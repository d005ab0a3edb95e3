"""The memory that holds a KV pool. Host memory is implemented here, and a GPU backend implements DevicePool."""

import contextlib
import mmap
import os
import weakref
from abc import ABC, abstractmethod
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from wire.kv.checksum import weighted_sum, xxh3_checksum
from wire.kv.plan import Copies, Ranges

MemoryKind = Literal["host", "cuda", "rocm"]


class DeviceError(OSError):
    """A call to a GPU's runtime failed."""


class Memory(ABC):
    """A contiguous region of bytes that transports copy from or to."""

    kind: MemoryKind
    address: int
    size: int

    @property
    def on_device(self) -> bool:
        return self.kind != "host"

    @abstractmethod
    def checksum(self, ranges: Ranges, *, peer_on_device: bool) -> int:
        """Returns the checksum of the ranges' bytes, of the kind that the peer computes too.

        Two host pools use XXH3. That hash is too serial for a GPU, so any other pair uses the weighted sum.
        """

    @abstractmethod
    def attach_thread(self) -> None:
        """Lets other libraries, such as UCX, use the address on the calling thread."""


class HostBytes(Memory):
    """Host memory, seen as a numpy array of bytes."""

    kind: MemoryKind = "host"

    def __init__(self, array: NDArray[np.uint8]) -> None:
        self.bytes = array
        self.address = array.ctypes.data
        self.size = array.size

    def checksum(self, ranges: Ranges, *, peer_on_device: bool) -> int:
        if peer_on_device:
            return weighted_sum(self.bytes, ranges)
        return xxh3_checksum(self.bytes, ranges)

    def attach_thread(self) -> None:
        """Does nothing, since every thread can use host memory."""


class PoolMemory(HostBytes):
    """A KV pool in host memory. It starts as zeros, and takes no physical memory until it is touched.

    A shareable pool is a memfd where Linux offers one: another process can map it, the size of /dev/shm does not limit
    it, and it vanishes with the last process that holds it. The descriptor is closed with this object, and the mapping
    with the last view of `bytes`.
    """

    def __init__(self, size: int, *, shareable: bool) -> None:
        self.descriptor: int | None = None
        if shareable and hasattr(os, "memfd_create"):
            self.descriptor = os.memfd_create("pd-kv")
            weakref.finalize(self, os.close, self.descriptor)
            os.ftruncate(self.descriptor, size)
            mapping = mmap.mmap(self.descriptor, size)
        else:
            mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
        super().__init__(np.frombuffer(mapping, np.uint8))


class StagingBuffer(HostBytes):
    """Pinned host memory through which one link reads or writes a GPU's pool.

    The ranges of a copy lie in it end to end, from its start.
    """

    @abstractmethod
    def copy_from_pool(self, ranges: Ranges) -> None:
        """Copies these ranges of the pool into the buffer."""

    @abstractmethod
    def copy_to_pool(self, ranges: Ranges) -> None:
        """Copies the buffer's bytes into these ranges of the pool."""


class PeerPool(ABC):
    """Another process's GPU pool, mapped into this process."""

    @abstractmethod
    def write(self, copies: Copies) -> None:
        """Copies into this pool from the local pool that opened it."""

    @abstractmethod
    def close(self) -> None: ...


class DevicePool(Memory):
    """A KV pool in a GPU's memory, which the host cannot address. Any thread may call its methods.

    Its methods, and those of its staging buffers and peer pools, are synchronous: they return or raise only once the
    GPU has finished all their work.
    """

    @abstractmethod
    def new_staging_buffer(self) -> StagingBuffer:
        """Returns a buffer through which the host can read and write this pool."""

    @abstractmethod
    def export(self) -> bytes:
        """Returns a handle with which other processes of this host can open the pool."""

    @abstractmethod
    def open(self, handle: bytes, size: int) -> PeerPool:
        """Maps the pool that another process has exported."""
