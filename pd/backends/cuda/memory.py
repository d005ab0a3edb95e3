"""The KV pool in a GPU's memory, with the copies and checksums that KV transfers need.

Under Triton's interpreter the device is the CPU.
"""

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

STAGING_BYTES = 8 * 2**20
"""The pinned host memory of one staging buffer. A link whose transport cannot reach device memory has two."""


class DeviceMemory(DevicePool):
    """A zeroed allocation on a device, which lives as long as any view of `tensor`.

    It bypasses torch's allocator, since a CUDA IPC handle names a whole allocation, and an expandable segment has none.
    The constructor raises DeviceError if the device lacks the room.
    """

    _lock = threading.Lock()  # Shared by all pools, since the interpreter runs one kernel at a time in a process.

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
        self.address = self.tensor.data_ptr()
        self.size = size
        with self._transfer_stream():
            self.tensor.zero_()
        self._warm_up()

    def attach_thread(self) -> None:
        if self._runtime is not None:
            self._runtime.attach()

    def checksum(self, ranges: Ranges, *, peer_on_device: bool) -> int:
        if self._runtime is not None:
            self._runtime.flush_remote_writes()
        with self._transfer_stream():
            return int(weighted_sum(self.tensor, ranges))

    def copy(self, source: Tensor, target: Tensor, copies: Copies) -> None:
        with self._transfer_stream():
            copy(source, target, copies)

    def new_staging_buffer(self) -> StagingBuffer:
        with self._transfer_stream():
            pinned = torch.empty(STAGING_BYTES, dtype=torch.uint8, device="cpu", pin_memory=self._stream is not None)
        return _PinnedStagingBuffer(self, pinned)

    def export(self) -> bytes:
        return self._require_runtime().export(self.address)

    def open(self, handle: bytes, size: int) -> PeerPool:
        return _MappedPool(self, self._require_runtime(), handle, size)

    def _warm_up(self) -> None:
        """Compiles the kernels for both alignments of a range, so that no transfer waits for the compiler."""
        staging = self.new_staging_buffer()
        for length in (4, 16):
            first = Ranges(np.array([0]), np.array([length]))
            staging.copy_from_pool(first)
            self.checksum(first, peer_on_device=True)

    def _require_runtime(self) -> CudaRuntime:
        if self._runtime is None:
            raise DeviceError("Triton's interpreter has no memory to share between processes")
        return self._runtime

    @contextlib.contextmanager
    def _transfer_stream(self) -> Iterator[None]:
        """Runs the block on this pool's own CUDA stream, so that it waits for no forward pass.

        The block's work has finished on the device when the context exits, also after an error.
        """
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
    """A staging buffer that the copy kernel reads and writes directly.

    Pinned memory has the same address on the host and on every GPU.
    """

    def __init__(self, pool: DeviceMemory, pinned: Tensor) -> None:
        super().__init__(pinned.numpy())
        self._pool = pool
        self._tensor = _tensor_at(self.address, self.size, pool.tensor.device)

    def copy_from_pool(self, ranges: Ranges) -> None:
        self._pool.copy(self._pool.tensor, self._tensor, Copies(ranges, ranges.packed()))

    def copy_to_pool(self, ranges: Ranges) -> None:
        self._pool.copy(self._tensor, self._pool.tensor, Copies(ranges.packed(), ranges))


class _MappedPool(PeerPool):
    """Another process's KV pool, mapped into this one through a CUDA IPC handle."""

    def __init__(self, pool: DeviceMemory, runtime: CudaRuntime, handle: bytes, size: int) -> None:
        self._pool = pool
        self._runtime = runtime
        self._tensor = _tensor_at(runtime.open(handle), size, pool.tensor.device)

    def write(self, copies: Copies) -> None:
        self._pool.copy(self._pool.tensor, self._tensor, copies)

    def close(self) -> None:
        self._runtime.close(self._tensor.data_ptr())


def _allocate(runtime: CudaRuntime, size: int, device: torch.device) -> Tensor:
    """Allocates device memory that is freed with the tensor's storage."""
    tensor = _tensor_at(runtime.allocate(size), size, device)
    weakref.finalize(tensor.untyped_storage(), runtime.free, tensor.data_ptr()).atexit = False
    return tensor


def _tensor_at(address: int, size: int, device: torch.device) -> Tensor:
    """Wraps memory that this device's kernels can reach. `as_tensor` would copy it if another device held it."""
    storage = torch._C._construct_storage_from_data_pointer(address, device, size)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)
