"""Checks each operation that a model uses against the reference backend, which runs on the host."""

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
from pd.self_test.tracing import TracedCall, trace_calls, with_traced_dtypes
from pd.worker.executor import BatchLimits, LocalExecutor

TOLERANCE = 2**-8
"""The error that a float32 result may have, relative to its own size plus the results' root mean square."""

ROUNDING_EPSILONS = 8
"""The further error, in epsilons of the served dtype, of an operation that rounds intermediate results to it."""

BATCH_SIZES = (64, 160, 544)
"""The token limits of the large batches. With the one sequence and the single token, they cover each canonical tile."""


class OperationResult(NamedTuple):
    """The result of checking one call."""

    error: float  # the largest error, as a multiple of the tolerance
    difference: str | None  # a sentence on how its bits depended on the batch, if they did


def check_operations(device: Device, executor: LocalExecutor, dtype: torch.dtype, limits: BatchLimits) -> list[str]:
    """Checks every call that the model makes, and returns a sentence for each one that is not batch-invariant.

    A backend that does not claim to be exact gets no such sentences. A wrong result raises StartupError. All ranks must
    call this together, since it runs one forward pass.
    """
    differences = []
    for call in model_calls(device, executor):
        try:
            with device.startup_errors():
                outcome = check_call(call, device, dtype, limits)
        except StartupError as error:
            raise StartupError(f"the self-test could not run {call}: {error}") from error
        if outcome.error > 1:
            size = f"{outcome.error:.3g} times the tolerance" if math.isfinite(outcome.error) else "not one of rounding"
            where = f"{device.torch_device} ({device.ops.arithmetic_id})"
            raise StartupError(
                f"the self-test failed: {call} gives wrong results on {where}, "
                f"with an error that is {size}; try another version of torch and Triton, or use --device cpu"
            )
        if outcome.difference:
            differences.append(outcome.difference)
    return differences


def model_calls(device: Device, executor: LocalExecutor) -> list[TracedCall]:
    """Returns one call for each operation and shape that the model and the sampler use."""
    logits: list[Tensor] = []
    with device.startup_errors():
        calls = trace_calls(device.ops, CASES, lambda: logits.append(executor.run_eagerly()))
    calls += [TracedCall(name, {"logits": logits[0]}) for name in ("apply_penalties", "apply_token_bitmask")]
    return [*calls, TracedCall("sample", {"logits": logits[0], "params": [], "processed_logits": None})]


def check_call(call: TracedCall, device: Device, dtype: torch.dtype, limits: BatchLimits) -> OperationResult:
    """Runs the call's case as one sequence, as a single token, and in large batches.

    The device gets the inputs in the dtypes that the model passes, and the reference backend gets them in float32. Each
    result is compared with the reference backend's, and its bits with those of the one sequence.
    """
    case = CASES[call.operation]
    alone = SyntheticBatch((case.num_tokens,))
    on_host = InputFactory(ReferenceBackend(dtype), torch.device("cpu"), dtype, limits.context)
    expected = case.build(on_host, **call.arguments)(alone)
    ops = with_traced_dtypes(device.ops, call)
    run = case.build(InputFactory(ops, device.torch_device, dtype, limits.context), **call.arguments)

    # The cuda backend is not exact only if it uses the vendor's matmul, which rounds its results to the dtype.
    rounds = case.rounds_to_dtype or not device.ops.exact
    tolerance = TOLERANCE + (ROUNDING_EPSILONS * torch.finfo(dtype).eps if rounds else 0)

    alone_results = [result.cpu() for result in run(alone)]
    error = max(_error(*pair, tolerance) for pair in zip(alone_results, expected, strict=True))
    difference = None
    for step in _other_batches(case, limits.tokens):
        for result, alone_result, wanted in zip(run(step), alone_results, expected, strict=True):
            found = result.cpu()
            if same_bits(found, step.take(alone_result)):
                continue
            error = max(error, _error(found, step.take(wanted), tolerance))
            if device.ops.exact:
                sizes = f"in a batch of {len(step.rows)} than in one of {case.num_tokens}"
                difference = f"{call} gives a token other bits {sizes}"
    return OperationResult(error, difference)


def same_bits(first: Tensor, second: Tensor) -> bool:
    ours, theirs = (tensor.contiguous().flatten().view(torch.uint8) for tensor in (first, second))
    return torch.equal(ours, theirs)


def _other_batches(case: OperationCase, max_tokens: int) -> Iterator[SyntheticBatch]:
    """Yields a single token, and then batches of one token and many whole sequences, of at most `max_tokens`."""
    yield SyntheticBatch((1,))
    if case.batched:
        counts = {(min(size, max_tokens) - 1) // case.num_tokens for size in BATCH_SIZES}
        for sequences in sorted(counts - {0}):
            yield SyntheticBatch((1, *sequences * [case.num_tokens]))


def _error(found: Tensor, expected: Tensor, tolerance: float) -> float:
    """Returns the largest error as a multiple of what is allowed. A wrong integer or a NaN is infinitely wrong."""
    if not expected.is_floating_point():
        return 0.0 if torch.equal(found, expected) else math.inf

    # An activation or a number in the KV cache may be rounded to either neighbour, and so be off by one ULP.
    stored = torch.finfo(found.dtype)
    expected = expected.float()
    ulp = stored.eps * expected.abs().clamp(min=stored.smallest_normal)
    allowed = tolerance * (expected.abs() + expected.square().mean().sqrt())
    excess = ((found.float() - expected).abs() - ulp).clamp(min=0)
    errors = excess / allowed.clamp(min=torch.finfo(torch.float32).smallest_normal)
    return float(errors.nan_to_num(nan=math.inf, posinf=math.inf).max())
