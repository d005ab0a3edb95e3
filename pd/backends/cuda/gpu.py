"""A GPU as a node's device: its memory, its graphs, and its failures."""

import contextlib
import gc
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from pd.backends.cuda import sampling
from pd.backends.cuda.backend import CudaBackend
from pd.backends.cuda.kernel_cache import check_cached_kernels
from pd.backends.cuda.memory import DeviceMemory
from pd.backends.device import Device, Replay, SamplerOutput, upload
from pd.core.sampling import RowSampling
from pd.errors import DeviceLost, StartupError
from pd.runtime.gpus import GpuAssignment
from wire.kv.memory import DeviceError, Memory

OUTSIDE_TORCH_BYTES = 2**30
"""For what torch's allocator does not count: the context, kernels, graphs' own records and NCCL's buffers."""


class TritonDevice(Device):
    """A GPU's way of stepping, but for the graphs. By itself it stands in for one under Triton's interpreter."""

    ops: CudaBackend
    is_asynchronous = True
    graph_batch_sizes: tuple[int, ...] = (1, 2, 4)

    def upload(self, array: NDArray[Any]) -> Tensor:
        return upload(array if self.torch_device.type == "cuda" else array.copy(), self.torch_device)

    def sample(self, logits: Tensor, draws: list[RowSampling], scores: Tensor) -> SamplerOutput:
        return sampling.sample_async(self.ops, logits, draws, scores)

    def make_pool(self, size: int, *, shareable: bool) -> tuple[Memory, Tensor]:
        memory = DeviceMemory(size, self.torch_device)
        return memory, memory.tensor


class GpuDevice(TritonDevice):
    graph_batch_sizes = (1, 2, 4, 8, *range(16, 128, 16), *range(128, 385, 32))

    def __init__(self, ops: CudaBackend, share: float) -> None:
        super().__init__(ops)
        self.torch_device = ops.device
        self.memory_budget = int(torch.cuda.get_device_properties(self.torch_device).total_memory * share)
        self._graphs_memory = torch.cuda.graph_pool_handle()

    def startup_errors(self) -> contextlib.AbstractContextManager[None]:
        return _explained(self.torch_device)

    def activate(self) -> None:
        torch.cuda.set_device(self.torch_device)

    def synchronize(self) -> None:
        try:
            torch.cuda.current_stream(self.torch_device).synchronize()
        except RuntimeError as error:
            raise DeviceLost(f"{self.torch_device} has failed: {_first_line(error)}") from error

    def capture(self, function: Replay, max_rows: int) -> Replay:
        """A bucket's graph is captured when it is first used, which start-up sees to."""
        graphs: dict[int, torch.cuda.CUDAGraph] = {}
        results: list[Tensor] = []  # One for all buckets. It is not in the graphs' memory, which they all overwrite.

        def capture(rows: int) -> torch.cuda.CUDAGraph:
            width = function(rows).shape[1]  # This compiles the kernels, which a capture must not.
            if not results:
                results.append(torch.empty(min(max_rows, self.graph_batch_sizes[-1]), width, device=self.torch_device))
            graph = torch.cuda.CUDAGraph()
            with _no_collecting(), torch.cuda.graph(graph, self._graphs_memory, capture_error_mode="thread_local"):
                results[0][:rows] = function(rows)
            return graph

        def replay(rows: int) -> Tensor:
            if rows not in self.graph_batch_sizes:
                return function(rows)
            if rows not in graphs:
                graphs[rows] = capture(rows)
            graphs[rows].replay()
            self.ops.launches += 1
            return results[0][:rows]

        return replay

    def available_pool_bytes(self, largest_pass: Callable[[], None]) -> int:
        """The activations count twice, since the graphs keep theirs apart."""
        _give_memory_back()
        torch.cuda.reset_peak_memory_stats(self.torch_device)
        weights = torch.cuda.memory_reserved(self.torch_device)
        largest_pass()
        self.synchronize()
        activations = torch.cuda.max_memory_reserved(self.torch_device) - weights

        _give_memory_back()
        free, _ = torch.cuda.mem_get_info(self.torch_device)
        return min(int(self.memory_budget) - weights, free) - 2 * activations - OUTSIDE_TORCH_BYTES


def count_gpus() -> int:
    if triton.knobs.runtime.interpret:
        return 2**10
    if not torch.cuda.is_available():
        cause = "sees no GPU" if torch.version.cuda or torch.version.hip else "was built for the cpu alone"
        raise StartupError(f"--device cuda needs a GPU, and torch {torch.__version__} {cause}")
    return torch.cuda.device_count()


def open_gpu(
    seat: GpuAssignment, memory_share: float, dtype: torch.dtype, cache: Path, *, vendor_matmul: bool
) -> Device:
    check_cached_kernels(cache)
    if triton.knobs.runtime.interpret:
        return TritonDevice(CudaBackend(dtype, TritonDevice.torch_device, vendor_matmul=vendor_matmul))

    place = torch.device("cuda", seat.gpu)
    with _explained(place):
        torch.cuda.set_device(place)
        _start_triton()
        if not torch.version.hip and (capability := torch.cuda.get_device_capability(place)) < (8, 0):
            raise StartupError(f"{place} has compute capability {capability[0]}.{capability[1]}, and pd needs 8.0")
        return GpuDevice(CudaBackend(dtype, place, vendor_matmul=vendor_matmul), memory_share / seat.ranks_on_gpu)


@contextlib.contextmanager
def _explained(place: torch.device) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        advice = "use more ranks or a smaller model, or lower --chunk-tokens or --gpu-memory"
        raise StartupError(f"too little memory on {place}; {advice}") from error
    except (RuntimeError, DeviceError, triton.TritonError) as error:
        raise StartupError(f"{place} failed to start: {_first_line(error)}") from error


def _start_triton() -> None:
    try:
        triton.runtime.driver.active.get_current_target()
    except (RuntimeError, OSError, subprocess.CalledProcessError) as error:
        cause = _first_line(error)[:200]
        raise StartupError(f"Triton could not start; it needs a C compiler and Python's headers: {cause}") from error


def _give_memory_back() -> None:
    gc.collect()  # A recorded pass and its pool are in a cycle.
    torch.cuda.empty_cache()


@contextlib.contextmanager
def _no_collecting() -> Iterator[None]:
    """A dead pool or graph would be freed in the middle of a capture, which CUDA forbids."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
