"""Checks each operation that a model uses against the reference back end, which runs on the host."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from pd.backends.device import Device
from pd.backends.reference import ReferenceBackend
from pd.errors import StartupError
from pd.self_test.cases import CASES, OperationCase
from pd.self_test.inputs import InputFactory, SyntheticBatch
from pd.self_test.tracing import TracedCall, trace_calls
from pd.worker.executor import BatchLimits, LocalExecutor

TOLERANCE = 2**-8
"""The error that a float32 result may have, relative to its own size plus the results' root mean square."""

ROUNDING_EPSILONS = 8
"""The further error, in epsilons of the served dtype, of an operation that rounds intermediate results to it."""

BATCH_ROWS = (64, 160, 544)
"""The most rows of each large batch. With a sequence alone and a single row, they reach every size of matmul tile."""


class OperationResult(NamedTuple):
    """How one operation did."""

    error: float  # the largest, as a multiple of what is allowed
    difference: str | None  # says where its bits depended on the batch


def check_operations(device: Device, passes: LocalExecutor, dtype: torch.dtype, limits: BatchLimits) -> list[str]:
    """Raises StartupError for a wrong result. Returns a sentence for each operation whose bits depend on the batch.

    All ranks call it at once, since it runs one pass of the model.
    """
    differences = []
    for call in model_calls(device, passes):
        try:
            with device.startup_errors():
                outcome = check_call(call, device, dtype, limits)
        except StartupError as error:
            raise StartupError(f"the self-test could not run {call}: {error}") from error
        if outcome.error > 1:
            size = f"{outcome.error:.3g} times the tolerance" if math.isfinite(outcome.error) else "not one of rounding"
            raise StartupError(
                f"the self-test failed: {call} gives wrong results on {device.torch_device} ({device.ops.arithmetic_id}), "
                f"with an error that is {size}; try another version of torch and Triton, or use --device cpu"
            )
        if outcome.difference:
            differences.append(outcome.difference)
    return differences


def model_calls(device: Device, passes: LocalExecutor) -> list[TracedCall]:
    """Returns one call for each operation and shape that the model and the sampler use."""
    logits: list[Tensor] = []
    with device.startup_errors():
        calls = trace_calls(device.ops, CASES, lambda: logits.append(passes.run_eagerly()))
    return [*calls, TracedCall("sample", {"logits": logits[0], "draws": [], "scores": None})]


def check_call(call: TracedCall, device: Device, dtype: torch.dtype, limits: BatchLimits) -> OperationResult:
    """Runs the call's case as one sequence, as a single row, and in large batches."""
    case = CASES[call.operation]
    alone = SyntheticBatch((case.rows,))
    on_host = InputFactory(ReferenceBackend(dtype), torch.device("cpu"), dtype, limits.context)
    expected = case.build(on_host, **call.arguments)(alone)
    run = case.build(InputFactory(device.ops, device.torch_device, dtype, limits.context), **call.arguments)

    # The vendor's matmul, which is not exact, rounds its results to the dtype.
    rounds = case.rounds or not device.ops.exact
    tolerance = TOLERANCE + (ROUNDING_EPSILONS * torch.finfo(dtype).eps if rounds else 0)

    first = [result.cpu() for result in run(alone)]
    error = max(_error(*pair, tolerance) for pair in zip(first, expected, strict=True))
    difference = None
    for step in _other_steps(case, limits.tokens):
        for result, own, wanted in zip(run(step), first, expected, strict=True):
            found = result.cpu()
            if same_bits(found, step.take(own)):
                continue
            error = max(error, _error(found, step.take(wanted), tolerance))
            if device.ops.exact:
                difference = f"{call} gives a row other bits in a batch of {len(step.rows)} than in one of {case.rows}"
    return OperationResult(error, difference)


def same_bits(first: Tensor, second: Tensor) -> bool:
    ours, theirs = (tensor.contiguous().flatten().view(torch.uint8) for tensor in (first, second))
    return torch.equal(ours, theirs)


def _other_steps(case: OperationCase, max_rows: int) -> Iterator[SyntheticBatch]:
    """A single row, and then batches of one row and many whole sequences. None exceeds the node's largest step."""
    yield SyntheticBatch((1,))
    if case.batched:
        counts = {(min(rows, max_rows) - 1) // case.rows for rows in BATCH_ROWS}
        for sequences in sorted(counts - {0}):
            yield SyntheticBatch((1, *sequences * [case.rows]))


def _error(found: Tensor, expected: Tensor, tolerance: float) -> float:
    """Returns the largest error as a multiple of what is allowed. A wrong integer or a NaN is infinitely wrong."""
    if not expected.is_floating_point():
        return 0.0 if torch.equal(found, expected) else math.inf

    # A number that is stored in the KV cache may be rounded to either neighbour, and so be off by one step.
    stored = torch.finfo(expected.dtype)
    expected = expected.float()
    step = stored.eps * expected.abs().clamp(min=stored.smallest_normal)
    allowed = tolerance * (expected.abs() + expected.square().mean().sqrt())
    excess = ((found.float() - expected).abs() - step).clamp(min=0)
    errors = excess / allowed.clamp(min=torch.finfo(torch.float32).smallest_normal)
    return float(errors.nan_to_num(nan=math.inf, posinf=math.inf).max())
