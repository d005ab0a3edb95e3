"""Times work on the device, and measures the device's own limits. Under Triton's interpreter the device is the CPU."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

import torch
import triton
from torch.autograd import DeviceType  # type: ignore[attr-defined]
from torch.profiler import ProfilerActivity, profile

from benchmarks.gpu.results import KernelTime, Outcome
from benchmarks.gpu.shapes import Sizes
from benchmarks.limits import seconds

Work = Callable[[], object]

IS_INTERPRETED = bool(triton.knobs.runtime.interpret)
DEVICE = torch.device("cpu") if IS_INTERPRETED else torch.device("cuda", 0)
DTYPE = torch.bfloat16

_EVICTION_SHARE = 4
"""A read of this fraction of the bandwidth test's bytes, many times any L2 cache, precedes each timed run."""


class Cost(NamedTuple):
    """The least memory traffic and arithmetic that some work needs."""

    num_bytes: float
    flop: float = 0


@dataclass(frozen=True)
class Limits:
    """The best that this device was seen to do."""

    bytes_per_s: float
    flop_per_s: float
    launch_s: float  # what `Timer.device_s` gives for a kernel that does next to nothing

    def roofline_s(self, cost: Cost) -> float:
        return max(cost.num_bytes / self.bytes_per_s, cost.flop / self.flop_per_s)

    def outcome(self) -> Outcome:
        gb_per_s = self.bytes_per_s / 1e9
        tflop_per_s = self.flop_per_s / 1e12
        launch_us = self.launch_s * 1e6
        text = f"{gb_per_s:,.0f} GB/s; {tflop_per_s:,.0f} TFLOP/s; the smallest kernel takes {launch_us:.1f} us"
        return Outcome(text, {"gb_per_s": gb_per_s, "tflop_per_s": tflop_per_s, "launch_us": launch_us})


class Timer:
    """Times work by the device's clock or by the host's."""

    def __init__(self, sizes: Sizes) -> None:
        self._rounds = sizes.rounds
        self._eviction_buffer = torch.zeros(sizes.bandwidth_bytes // _EVICTION_SHARE // 4, device=DEVICE)

    def device_s(self, work: Work) -> float:
        """Returns the median time of work that never waits for the device, when it is replayed as a CUDA graph.

        A large read precedes each replay. It evicts the work's inputs from the L2 cache, as the rest of a step evicts a
        layer's weights. It also keeps the device busy while the host launches the replay, so no host time is counted.
        """
        if IS_INTERPRETED:
            return median(seconds(work) for _ in range(self._rounds))

        work()  # Kernels are compiled, and libraries set up, outside the capture.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
        graph.replay()

        spans = [(_timing_event(), _timing_event()) for _ in range(self._rounds)]
        for start, end in spans:
            self._eviction_buffer.sum()
            start.record()
            graph.replay()
            end.record()
        synchronize()
        return median(float(start.elapsed_time(end)) for start, end in spans) / 1e3

    def host_s(self, work: Work) -> float:
        """Returns the median time of work that waits for its own results."""
        work()
        return median(seconds(work) for _ in range(self._rounds))


def measure_limits(sizes: Sizes) -> Limits:
    """Measures the bandwidth as the faster of a sum and a copy, and the vendor's matmul on a large square matrix.

    The copy's writes count as traffic too.
    """
    timer = Timer(sizes)
    memory = torch.zeros(2, sizes.bandwidth_bytes // 8, device=DEVICE)
    square = torch.randn(sizes.matmul_side, sizes.matmul_side, dtype=DTYPE, device=DEVICE)
    memory_s = min(timer.device_s(memory.sum), timer.device_s(lambda: memory[0].copy_(memory[1])))
    return Limits(
        bytes_per_s=memory.nbytes / memory_s,
        flop_per_s=2 * sizes.matmul_side**3 / timer.device_s(lambda: square @ square.T),
        launch_s=timer.device_s(lambda: memory[0, :1].add_(1)),
    )


def profile_kernels(step: Work, num_steps: int) -> list[KernelTime]:
    """Returns each kernel's mean part of a step, longest first. Under the interpreter it lists torch's operators."""
    synchronize()
    with profile(activities=[ProfilerActivity.CPU if IS_INTERPRETED else ProfilerActivity.CUDA]) as profiler:
        for _ in range(num_steps):
            step()
        synchronize()

    kernels = []
    for event in profiler.key_averages():
        if event.device_type == (DeviceType.CPU if IS_INTERPRETED else DeviceType.CUDA):
            total_us = event.self_cpu_time_total if IS_INTERPRETED else event.self_device_time_total
            kernels.append(KernelTime(event.key, event.count / num_steps, total_us / num_steps))
    return sorted(kernels, key=lambda kernel: -kernel.time_us)


def synchronize() -> None:
    if not IS_INTERPRETED:
        torch.cuda.synchronize()


def release_cached_memory() -> None:
    """Hands what torch's allocator has cached back to the device. It does nothing under the interpreter."""
    torch.cuda.empty_cache()


def _timing_event() -> torch.cuda.Event:
    return torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
