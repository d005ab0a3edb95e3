"""Times each operation of a shape, beside its roofline and torch's own."""

import multiprocessing
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from multiprocessing.process import BaseProcess

import torch

from benchmarks.gpu.baselines import BASELINES
from benchmarks.gpu.costs import operation_cost
from benchmarks.gpu.forward import TracedModel, Workload
from benchmarks.gpu.results import Outcome
from benchmarks.gpu.runner import Case
from benchmarks.gpu.shapes import Run, Shape, Sizes
from benchmarks.gpu.timing import DEVICE, DTYPE, Cost, Limits, Timer, Work, measure_limits, synchronize
from pd.backends.base import Backend
from pd.backends.cuda.gpu import open_gpu
from pd.core.sampling import sampling_at
from pd.runtime.gpus import GpuAssignment
from pd.runtime.resources import usable_cores
from pd.self_test.tracing import TracedCall
from wire.messages import SamplingParams
from wire.process import describe_exit

_SAMPLINGS = {
    "greedy": SamplingParams(seed=0, max_tokens=1, temperature=0),
    "top-p": SamplingParams(seed=0, max_tokens=1, top_p=0.9),
}
_LOGITS_STD = 3.0
_CORES_TO_COMPILE_AT_ONCE = 4


def workloads(sizes: Sizes) -> list[Workload]:
    decodes = [Workload(sequences, sizes.decode_context) for sequences in sizes.batch_sizes]
    return [*decodes, Workload(1, sizes.prefill_tokens, is_prefill=True), Workload(1, sizes.long_context)]


def operation_cases(run: Run, shape: Shape) -> Iterator[Case]:
    """Yields a case for each call that the shape makes in each workload, and cases for its sampler."""
    ops = _open_backend(run)
    limits = measure_limits(run.sizes)
    yield Case("limits", limits.outcome)

    model = TracedModel(shape, ops, DEVICE)
    timer = Timer(run.sizes)
    for workload in workloads(run.sizes):
        calls: list[TracedCall] = []
        trace = partial(_trace, model, workload, calls)
        yield Case(f"{workload}: forward pass", trace, is_preparation=True, has_timeout=False)
        for name, call in zip(_unique_names(calls), calls, strict=True):
            yield Case(f"{workload}: {name}", partial(_measure_call, ops, call, workload, timer, limits))

    for rows in run.sizes.batch_sizes:
        for name, params in _SAMPLINGS.items():
            measure = partial(_measure_sampler, ops, rows, shape.config.vocab_size, params, timer, limits)
            yield Case(f"sample {rows}x{shape.config.vocab_size}, {name}", measure)


def compilation_cases(run: Run, shapes: Sequence[Shape]) -> Iterator[Case]:
    """Fills the kernel cache for all shapes at once, with a process for each. No other group runs meanwhile.

    A process compiles on one core, so the groups would otherwise spend much of the budget on it, one after another.
    """
    context = multiprocessing.get_context("fork")  # This process never opens the GPU.
    processes = [context.Process(target=_compile, args=(run, shape)) for shape in shapes]
    if usable_cores() >= _CORES_TO_COMPILE_AT_ONCE:
        for process in processes:
            process.start()
    for shape, process in zip(shapes, processes, strict=True):
        yield Case(shape.name, partial(_await_compilation, process), has_timeout=False)


def _open_backend(run: Run) -> Backend:
    return open_gpu(GpuAssignment(gpu=0, ranks_on_gpu=1), 1.0, DTYPE, run.cache_dir, vendor_matmul=False).ops


def _compile(run: Run, shape: Shape) -> None:
    ops = _open_backend(run)
    model = TracedModel(shape, ops, DEVICE)
    for workload in workloads(run.sizes):
        model.calls(workload)
    _sampler(ops, 1, shape.config.vocab_size, _SAMPLINGS["top-p"])()


def _await_compilation(process: BaseProcess) -> Outcome:
    if process.pid is None:
        process.start()
    process.join()
    if process.exitcode:
        return Outcome(f"its process {describe_exit(process.exitcode)}", status="failed")
    return Outcome("its kernels are in the cache")


def _trace(model: TracedModel, workload: Workload, calls: list[TracedCall]) -> Outcome:
    traced = model.calls(workload)
    synchronize()
    calls += traced
    return Outcome(f"{len(calls)} distinct calls")


def _unique_names(calls: list[TracedCall]) -> Iterator[str]:
    """Yields each call's description, with a number if an earlier call has the same one."""
    seen: Counter[str] = Counter()
    for name in map(str, calls):
        seen[name] += 1
        yield name if seen[name] == 1 else f"{name} #{seen[name]}"


def _measure_call(ops: Backend, call: TracedCall, workload: Workload, timer: Timer, limits: Limits) -> Outcome:
    work = partial(getattr(ops, call.operation), *call.arguments.values())
    cost = operation_cost(call, work(), workload)
    ours = _against_roofline(timer.device_s(work), cost, limits)
    if call.operation not in BASELINES:
        return ours

    try:
        torch_us = timer.device_s(BASELINES[call.operation](workload, **call.arguments)) * 1e6
    except RuntimeError as error:  # Our own figures are still worth keeping.
        return Outcome(f"{ours.text}; torch's own failed: {error!s:.200}", ours.figures)
    text = f"{ours.text}; torch {torch_us:,.1f} us ({ours.figures['time_us'] / torch_us:.2f}x)"
    return Outcome(text, ours.figures | {"torch_us": torch_us})


def _sampler(ops: Backend, rows: int, vocab_size: int, params: SamplingParams) -> Work:
    logits = _LOGITS_STD * torch.randn(rows, vocab_size, device=DEVICE)
    return partial(ops.sample, logits, [sampling_at(params, position) for position in range(rows)])


def _measure_sampler(
    ops: Backend, rows: int, vocab_size: int, params: SamplingParams, timer: Timer, limits: Limits
) -> Outcome:
    """Times the sampler by the host's clock, since the call waits for its tokens."""
    time_s = timer.host_s(_sampler(ops, rows, vocab_size, params))
    return _against_roofline(time_s, Cost(rows * vocab_size * torch.float32.itemsize), limits)


def _against_roofline(time_s: float, cost: Cost, limits: Limits) -> Outcome:
    time_us = time_s * 1e6
    roofline_us = limits.roofline_s(cost) * 1e6
    text = f"{time_us:,.1f} us; roofline {roofline_us:,.1f} us ({time_us / roofline_us:,.2f}x)"
    return Outcome(text, {"time_us": time_us, "roofline_us": roofline_us, "bytes": cost.num_bytes, "flop": cost.flop})
