"""The memory that a pool lives in: the host's, or a device's, whose copies and checksums a back end hands in."""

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
    """A device's runtime refused a call."""


class Memory(ABC):
    kind: MemoryKind
    address: int
    size: int

    @property
    def on_device(self) -> bool:
        return self.kind != "host"

    @abstractmethod
    def checksum(self, ranges: Ranges, *, peer_on_device: bool) -> int:
        """XXH3 between two host pools. It is too serial for a device, so any other pair takes the weighted sum."""

    @abstractmethod
    def attach_thread(self) -> None:
        """Lets other libraries use the address on this thread."""


class HostBytes(Memory):
    kind: MemoryKind = "host"

    def __init__(self, array: NDArray[np.uint8]) -> None:
        self.bytes = array
        self.address, self.size = array.ctypes.data, array.size

    def checksum(self, ranges: Ranges, *, peer_on_device: bool) -> int:
        return (weighted_sum if peer_on_device else xxh3_checksum)(self.bytes, ranges)

    def attach_thread(self) -> None:
        """Every thread can use it."""


class PoolMemory(HostBytes):
    """Zeroed bytes, which take no physical memory until they are touched.

    Where Linux offers it this is a memfd: another process can map it, no size of /dev/shm limits it, and it
    vanishes with the last process that holds it. The descriptor is closed with this object, and the mapping with
    the last view of `bytes`.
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
    """A pinned buffer through which one link reaches a device pool. Ranges lie in it end to end, from its start."""

    @abstractmethod
    def copy_from_pool(self, ranges: Ranges) -> None:
        """From the pool."""

    @abstractmethod
    def copy_to_pool(self, ranges: Ranges) -> None:
        """Into the pool."""


class PeerPool(ABC):
    """Another process's device pool, mapped into this one."""

    @abstractmethod
    def write(self, copies: Copies) -> None:
        """From the pool that opened it."""

    @abstractmethod
    def close(self) -> None: ...


class DevicePool(Memory):
    """Bytes that the host cannot touch. Any thread may call a method.

    Here, on a stage and on a peer pool, a call returns or raises only once the device has ended all its work.
    """

    @abstractmethod
    def new_staging_buffer(self) -> StagingBuffer: ...

    @abstractmethod
    def export(self) -> bytes:
        """A handle that other processes of this host can open."""

    @abstractmethod
    def open(self, handle: bytes, size: int) -> PeerPool: ...
