"""A pool in a GPU's memory, with its copies and checksums. Under Triton's interpreter the device is the CPU."""

import contextlib
import threading
import weakref
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from pd.backends.cuda.cudart import CudaRuntime
from pd.backends.cuda.kv_copy import copy, weighted_sum
from wire.kv.memory import DeviceError, DevicePool, PeerPool, StagingBuffer
from wire.kv.plan import Copies, Ranges

STAGE_BYTES = 8 * 2**20
"""Pinned for each link that needs a stage."""


class DeviceMemory(DevicePool):
    """Zeroed bytes, which last as long as any view of `tensor`. Raises DeviceError if the device lacks the room.

    They do not come from torch's allocator. A handle names a whole allocation, and an expandable segment has none.
    """

    _lock = threading.Lock()  # For all pools, since the interpreter runs one kernel at a time in a process.

    def __init__(self, size: int, device: torch.device | str) -> None:
        device = torch.device(device)
        self._runtime: CudaRuntime | None = None
        self._stream: torch.cuda.Stream | None = None
        if device.type == "cpu":
            self.tensor = torch.empty(size, dtype=torch.uint8)
        else:
            device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
            self._stream = torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]
            self._runtime = CudaRuntime(device.index)
            self.tensor = _allocate(self._runtime, size, device)

        self.kind = "rocm" if torch.version.hip else "cuda"
        self.address, self.size = self.tensor.data_ptr(), size
        with self._own_stream():
            self.tensor.zero_()
        self._warm()

    def attach_thread(self) -> None:
        if self._runtime is not None:
            self._runtime.attach()

    def checksum(self, ranges: Ranges, *, peer_on_device: bool) -> int:
        if self._runtime is not None:
            self._runtime.flush_remote_writes()
        with self._own_stream():
            return int(weighted_sum(self.tensor, ranges))

    def copy(self, source: Tensor, target: Tensor, copies: Copies) -> None:
        with self._own_stream():
            copy(source, target, copies)

    def new_staging_buffer(self) -> StagingBuffer:
        with self._own_stream():
            pinned = torch.empty(STAGE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=self._stream is not None)
        return _PinnedStagingBuffer(self, pinned)

    def export(self) -> bytes:
        return self._require_runtime().export(self.address)

    def open(self, handle: bytes, size: int) -> PeerPool:
        return _MappedPool(self, self._require_runtime(), handle, size)

    def _warm(self) -> None:
        """Compiles the kernels, for ranges of words and of whole vectors, so that no transfer waits for that."""
        stage = self.new_staging_buffer()
        for length in (4, 16):
            first = Ranges(np.array([0]), np.array([length]))
            stage.copy_from_pool(first)
            self.checksum(first, peer_on_device=True)

    def _require_runtime(self) -> CudaRuntime:
        if self._runtime is None:
            raise DeviceError("Triton's interpreter has no memory to share between processes")
        return self._runtime

    @contextlib.contextmanager
    def _own_stream(self) -> Iterator[None]:
        """It waits for no step, and ends only when its work has, also after an error."""
        with self._lock:
            if self._stream is None:
                yield
                return

            self.attach_thread()
            try:
                with torch.cuda.stream(self._stream):
                    try:
                        yield
                    finally:
                        self._stream.synchronize()
            except RuntimeError as error:
                raise DeviceError(str(error).partition("\n")[0]) from error


class _PinnedStagingBuffer(StagingBuffer):
    """The kernel itself reads and writes it: pinned memory has one address on the host and on every GPU."""

    def __init__(self, pool: DeviceMemory, pinned: Tensor) -> None:
        super().__init__(pinned.numpy())
        self._pool = pool
        self._tensor = _tensor_at(self.address, self.size, pool.tensor.device)

    def copy_from_pool(self, ranges: Ranges) -> None:
        self._pool.copy(self._pool.tensor, self._tensor, Copies(ranges, ranges.packed()))

    def copy_to_pool(self, ranges: Ranges) -> None:
        self._pool.copy(self._tensor, self._pool.tensor, Copies(ranges.packed(), ranges))


class _MappedPool(PeerPool):
    def __init__(self, pool: DeviceMemory, runtime: CudaRuntime, handle: bytes, size: int) -> None:
        self._pool = pool
        self._runtime = runtime
        self._tensor = _tensor_at(runtime.open(handle), size, pool.tensor.device)

    def write(self, copies: Copies) -> None:
        self._pool.copy(self._pool.tensor, self._tensor, copies)

    def close(self) -> None:
        self._runtime.close(self._tensor.data_ptr())


def _allocate(runtime: CudaRuntime, size: int, device: torch.device) -> Tensor:
    tensor = _tensor_at(runtime.allocate(size), size, device)
    weakref.finalize(tensor.untyped_storage(), runtime.free, tensor.data_ptr()).atexit = False
    return tensor


def _tensor_at(address: int, size: int, device: torch.device) -> Tensor:
    """Bytes that this device's kernels can reach. `as_tensor` would copy them if another device held them."""
    storage = torch._C._construct_storage_from_data_pointer(address, device, size)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)
