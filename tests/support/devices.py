"""Makes pools of each kind, and gives tests access to their bytes. Only the real device pools import torch."""

import mmap
import os

import numpy as np

from wire.kv.checksum import weighted_sum
from wire.kv.memory import DeviceError, DevicePool, PeerPool, PoolMemory, StagingBuffer

STAGE_BYTES = 20_000
"""The size of the staging buffer: less than any transfer, and no multiple of a range's length."""


def _each(ranges):
    return zip(ranges.offsets.tolist(), (ranges.offsets + ranges.lengths).tolist(), strict=True)


class StandIn(DevicePool):
    """A GPU's pool in host memory. It has neither `bytes` nor `descriptor`, so a transport must use the interface."""

    kind = "cuda"
    has_address = False  # Without one, not even a libucp that knows GPUs can register it.

    def __init__(self, size):
        self._memory = PoolMemory(size, shareable=True)
        self.hidden = self._memory.bytes
        self.address = self._memory.address if self.has_address else 0
        self.size = size

    def attach_thread(self):
        """Does nothing, since every thread can use this pool."""

    def checksum(self, ranges, *, peer_on_device):
        return weighted_sum(self.hidden, ranges)

    def new_staging_buffer(self):
        return StandInStage(self.hidden)

    def export(self):
        return f"/proc/{os.getpid()}/fd/{self._memory.descriptor}".encode()

    def open(self, handle, size):
        with os.fdopen(os.open(handle, os.O_RDWR), "r+b") as file:
            return StandInPeer(self.hidden, np.frombuffer(mmap.mmap(file.fileno(), size), np.uint8))


class StandInStage(StagingBuffer):
    def __init__(self, pool):
        super().__init__(np.zeros(STAGE_BYTES, np.uint8))
        self._pool = pool

    def copy_from_pool(self, ranges):
        packed = np.concatenate([self._pool[start:end] for start, end in _each(ranges)])
        self.bytes[: len(packed)] = packed

    def copy_to_pool(self, ranges):
        rest = self.bytes
        for start, end in _each(ranges):
            self._pool[start:end] = rest[: end - start]
            rest = rest[end - start :]


class StandInPeer(PeerPool):
    def __init__(self, source, target):
        self._source = source
        self._target = target

    def write(self, copies):
        for source, target in zip(copies.source.slices(), copies.target.slices(), strict=True):
            self._target[target] = self._source[source]

    def close(self):
        del self._target


def fail(*_):
    raise DeviceError("the device said no")


def make_pool(where, size, *, shareable):
    """Returns a pool. `where` is "host", "stand-in", or the name of a torch device."""
    if where == "host":
        return PoolMemory(size, shareable=shareable)
    if where == "stand-in":
        return StandIn(size)

    from pd.backends.cuda.memory import DeviceMemory

    return DeviceMemory(size, where)


def bytes_of(pool):
    """Returns a view of the pool's bytes, or a copy if they are on a GPU."""
    if isinstance(pool, PoolMemory):
        return pool.bytes
    return pool.hidden if isinstance(pool, StandIn) else pool.tensor.cpu().numpy()


def fill(pool, contents):
    if isinstance(pool, PoolMemory | StandIn):
        bytes_of(pool)[:] = contents
    else:
        pool.tensor.copy_(pool.tensor.new_tensor(contents))
        pool.tensor[0].item()  # waits for the copy
