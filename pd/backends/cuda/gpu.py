"""Opens a GPU as a node's device: replays forward passes, times kernels, measures free memory, and explains errors."""

import contextlib
import gc
import subprocess
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from pd.backends.cuda import graphs, sampling
from pd.backends.cuda.backend import CudaBackend
from pd.backends.cuda.cudart import CudaRuntime
from pd.backends.cuda.kernel_cache import check_cached_kernels
from pd.backends.cuda.memory import DeviceMemory
from pd.backends.cuda.tuner import Timer, Timing, Tuner
from pd.backends.cuda.tuning_cache import TuningCache
from pd.backends.device import Device, Replay, SamplerOutput, upload
from pd.core.sampling import RowSampling
from pd.errors import DeviceLost, StartupError
from pd.runtime.gpus import GpuAssignment
from wire.kv.memory import DeviceError, Memory

OUTSIDE_TORCH_BYTES = 2**30
"""Room for what torch's allocator does not count: the context, the kernels and NCCL's buffers."""

_TIMED_REPLAYS = 7
_CACHE_FLUSH_BYTES = 2**28
"""Writing this much evicts a matmul's weights from the L2 cache, as the other layers do in a real step."""


class TritonDevice(Device):
    """A device that runs the cuda backend asynchronously, and captures no CUDA graphs.

    It is the base of `GpuDevice`, and by itself stands in for a GPU under Triton's interpreter.
    """

    ops: CudaBackend
    is_asynchronous = True
    graph_batch_sizes: tuple[int, ...] = (1, 2, 4)

    timer: Timer | None = None
    """Without one, as under the interpreter, nothing is tuned."""

    _tuner: Tuner | None = None

    def enable_tuning(self, cache_dir: Path, report: Callable[[str], None], *, budget_s: float, num_ranks: int) -> None:
        """Makes `available_pool_bytes` tune the matmuls first, so that it profiles the kernels that will serve."""
        if self.timer is not None:
            cache = TuningCache(cache_dir, f"{self.timer.card} {self.ops.dtype} {num_ranks} ranks")
            self._tuner = Tuner(self.ops, self.timer, cache, report, budget_s=budget_s, num_ranks=num_ranks)

    def available_pool_bytes(self, largest_forward: Callable[[], None]) -> int | None:
        self._tune(largest_forward)
        return None

    def upload(self, array: NDArray[Any]) -> Tensor:
        if self.torch_device.type != "cuda":
            array = array.copy()  # A GPU gets a copy too, so the caller may reuse its array.
        return upload(array, self.torch_device)

    def sample(self, logits: Tensor, params: list[RowSampling], processed_logits: Tensor) -> SamplerOutput:
        return sampling.sample_async(self.ops, logits, params, processed_logits)

    def make_pool(self, size: int, *, shareable: bool) -> tuple[Memory, Tensor]:
        memory = DeviceMemory(size, self.torch_device)
        return memory, memory.tensor

    def _tune(self, largest_forward: Callable[[], None]) -> None:
        """Tunes the matmuls that the forward pass calls. Every rank runs that pass, whatever its cache holds."""
        if self._tuner is not None:
            max_tokens = self.ops.choices.record(largest_forward)
            with self._tuning_memory():
                self._tuner.tune(max_tokens, self.graph_batch_sizes)

    def _tuning_memory(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


class GraphTimer:
    """Times a call as a CUDA graph of its own, which leaves out the host's time to launch it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    @property
    def card(self) -> str:
        properties = torch.cuda.get_device_properties(self._device)
        driver = CudaRuntime(self._device.index).driver_version()
        return f"{properties.name}, {properties.multi_processor_count} SMs, driver {driver}"

    def measure(self, call: Callable[[], Tensor]) -> Timing:
        """Takes the fastest replay, since another node that shares the GPU can only make one slower."""
        graph = torch.cuda.CUDAGraph()
        restore_stream = torch.cuda.stream(torch.cuda.current_stream())  # A capture that fails leaves its own current.
        with restore_stream, graphs.capturing(graph):
            result = call()

        flush = torch.empty(_CACHE_FLUSH_BYTES, dtype=torch.uint8, device=self._device)
        spans = [(_timing_event(), _timing_event()) for _ in range(_TIMED_REPLAYS)]
        for start, end in spans:
            flush.zero_()
            start.record()
            graph.replay()
            end.record()
        self.synchronize()
        return Timing(min(start.elapsed_time(end) for start, end in spans) / 1000, result.clone())

    def synchronize(self) -> None:
        _synchronize(self._device)


class GpuDevice(TritonDevice):
    """One GPU, of whose memory this rank may take the fraction `memory_share`."""

    graph_batch_sizes = graphs.GRAPH_BATCH_SIZES

    def __init__(self, ops: CudaBackend, memory_share: float) -> None:
        super().__init__(ops)
        self.torch_device = ops.device
        self.memory_budget = int(torch.cuda.get_device_properties(self.torch_device).total_memory * memory_share)
        self._memory_share = memory_share
        self._graph_pool = graphs.GraphPool()  # A copy from `without_graphs` shares it.
        self.timer = GraphTimer(self.torch_device)

    def startup_errors(self) -> contextlib.AbstractContextManager[None]:
        return _as_startup_errors(self.torch_device)

    def activate(self) -> None:
        torch.cuda.set_device(self.torch_device)

    def synchronize(self) -> None:
        _synchronize(self.torch_device)

    def record_event(self) -> Callable[[], None]:
        event = torch.cuda.current_stream(self.torch_device).record_event()
        return partial(_wait_for, event, self.torch_device)

    def capture(self, function: Replay, max_rows: int) -> Replay:
        """Returns a function that replays a CUDA graph for each of `graph_batch_sizes`, which gains `max_rows`.

        Every batch can then be padded to a graph's size. A graph is captured when its size is first used, and the
        warm-up uses every size.
        """
        if self.graph_batch_sizes:
            self.graph_batch_sizes = tuple(sorted({*self.graph_batch_sizes, max_rows}))

        def has_graph(rows: int) -> bool:
            return rows in self.graph_batch_sizes

        return graphs.GraphedFunction(self.ops, function, max_rows, has_graph, self._graph_pool)

    def available_pool_bytes(self, largest_forward: Callable[[], None]) -> int:
        """Profiles the largest forward pass, and returns the bytes that are left for the KV pool.

        The pass must run on a copy from `without_graphs`. The graphs that serve later need its activations again, in
        their own memory pool. They need buffers for their results, which count twice, since the pass does not run every
        function that it captures. And the driver keeps a record of each, with as many launches as the pass has.
        """
        self._tune(largest_forward)
        _release_cached_memory()
        torch.cuda.reset_peak_memory_stats(self.torch_device)
        weights = torch.cuda.memory_reserved(self.torch_device)
        pool = self._graph_pool
        pool.num_graphs = 0
        pool.result_bytes = 0
        launches_before = self.ops.launches
        largest_forward()
        self.synchronize()
        activations = torch.cuda.max_memory_reserved(self.torch_device) - weights
        record_bytes = pool.num_graphs * (self.ops.launches - launches_before) * graphs.BYTES_PER_LAUNCH
        graph_bytes = activations + 2 * pool.result_bytes + record_bytes

        _release_cached_memory()
        free, _ = torch.cuda.mem_get_info(self.torch_device)
        return min(int(self.memory_budget) - weights, free) - activations - graph_bytes - OUTSIDE_TORCH_BYTES

    @contextlib.contextmanager
    def _tuning_memory(self) -> Iterator[None]:
        """Keeps the tuner within this rank's share, since another node on the GPU may be sizing its pool meanwhile."""
        _release_cached_memory()
        fraction = torch.cuda.get_per_process_memory_fraction(self.torch_device)
        torch.cuda.set_per_process_memory_fraction(min(fraction, self._memory_share), self.torch_device)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(fraction, self.torch_device)

        # A BLAS workspace may lie in a large block that the tuner has freed, which would then count as weights.
        torch._C._cuda_clearCublasWorkspaces()


def count_gpus() -> int:
    """Returns the number of visible GPUs, or raises StartupError if there is none. The interpreter reports 1,024."""
    if triton.knobs.runtime.interpret:
        return 2**10
    if not torch.cuda.is_available():
        cause = "sees no GPU" if torch.version.cuda or torch.version.hip else "was built for the cpu alone"
        raise StartupError(f"--device cuda needs a GPU, and torch {torch.__version__} {cause}")
    return torch.cuda.device_count()


def open_gpu(
    assignment: GpuAssignment, memory_share: float, dtype: torch.dtype, cache_dir: Path, *, vendor_matmul: bool
) -> Device:
    """Returns the device for a rank's GPU. The ranks that share the GPU divide `memory_share` between them."""
    check_cached_kernels(cache_dir)
    if triton.knobs.runtime.interpret:
        return TritonDevice(CudaBackend(dtype, TritonDevice.torch_device, vendor_matmul=vendor_matmul))

    device = torch.device("cuda", assignment.gpu)
    with _as_startup_errors(device):
        torch.cuda.set_device(device)
        _start_triton()
        _check_compute_capability(device)
        ops = CudaBackend(dtype, device, vendor_matmul=vendor_matmul)
        return GpuDevice(ops, memory_share / assignment.ranks_on_gpu)


@contextlib.contextmanager
def _as_startup_errors(device: torch.device) -> Iterator[None]:
    """Turns the errors of torch, Triton and the GPU's runtime into a StartupError that says what to do."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        advice = "use more ranks or a smaller model, or lower --chunk-tokens or --gpu-memory"
        raise StartupError(f"too little memory on {device}; {advice}") from error
    except (RuntimeError, DeviceError, triton.TritonError) as error:
        raise StartupError(f"{device} failed to start: {_first_line(error)}") from error


def _start_triton() -> None:
    """Makes Triton build its driver module now, so that a missing C compiler gets a clear message."""
    try:
        triton.runtime.driver.active.get_current_target()
    except (RuntimeError, OSError, subprocess.CalledProcessError) as error:
        cause = _first_line(error)[:200]
        raise StartupError(f"Triton could not start; it needs a C compiler and Python's headers: {cause}") from error


def _check_compute_capability(device: torch.device) -> None:
    if torch.version.hip:
        return
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        raise StartupError(f"{device} has compute capability {major}.{minor}, and pd needs 8.0")


def _timing_event() -> torch.cuda.Event:
    return torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]


def _synchronize(device: torch.device) -> None:
    with _as_device_lost(device):
        torch.cuda.current_stream(device).synchronize()


def _wait_for(event: torch.cuda.Event, device: torch.device) -> None:
    with _as_device_lost(device):
        event.synchronize()


@contextlib.contextmanager
def _as_device_lost(device: torch.device) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise DeviceLost(f"{device} has failed: {_first_line(error)}") from error


def _release_cached_memory() -> None:
    gc.collect()  # A captured forward pass and its KV pool form a reference cycle.
    torch.cuda.empty_cache()


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
