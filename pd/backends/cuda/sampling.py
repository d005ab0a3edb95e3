"""The sampler: temperature, min-p, top-k, top-p and logprobs in one kernel, with no sort and no wait on the host.

One program takes one row of logits. Each filter finds its threshold by binary search, and compacts the tokens that it
keeps into a candidate list, in the order of their ids. A cheap bound shortens the list before each search, so that few
passes go over the whole vocabulary.

`logits` are the model's own, and give the logprobs. `processed` are the logits after penalties and grammar masks, and
give the token. A token's weight is its unnormalized probability, which is 1 for the most likely token.
"""

import math

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from pd.backends.cuda.launcher import TritonLauncher, next_power_of_2
from pd.backends.device import upload
from pd.core.sampling import NO_TOKEN, RowSampling, read_tokens
from wire.messages import MAX_TOP_LOGPROBS, Token

SCAN_BLOCK = 4096
"""How many values a program takes at a time, as it scans a vocabulary or a candidate list."""

SCAN_WARPS = 16

_RESULTS = tl.constexpr(1 + MAX_TOP_LOGPROBS)  # the sampled token, and then the most likely tokens
_NO_TOKEN = tl.constexpr(NO_TOKEN)
_INFINITY = tl.constexpr(math.inf)

# The columns of the parameters that `_pack_params` returns.
_INV_TEMPERATURE, _MIN_P_GAP, _TOP_K, _TOP_P, _UNIFORM, _NUM_LOGPROBS, _TARGET_TOKEN = map(tl.constexpr, range(7))


class CudaSamplerOutput:
    """The tokens of a sampling kernel that may still be running. Their copy to the host is already queued."""

    def __init__(self, ids: Tensor, results: Tensor, num_logprobs: list[int]) -> None:
        self.ids = ids
        """[rows], int32, on the device. A row that gets no token still has a valid id here."""

        self._results = results  # [rows, 2, _RESULTS]: ids, and the bits of their logprobs
        self._num_logprobs = num_logprobs
        self._copied = None
        if results.is_cuda:
            self._results = torch.empty_like(results, device="cpu", pin_memory=True).copy_(results, non_blocking=True)
            self._copied = torch.cuda.current_stream(results.device).record_event()

    def read(self) -> list[Token | None]:
        """Waits for these tokens and returns them. It does not wait for work that was queued later."""
        if self._copied is not None:
            self._copied.synchronize()

        results = self._results.numpy()
        return read_tokens(results[:, 0], results[:, 1].view(np.float32), self._num_logprobs)


def sample(
    ops: TritonLauncher, logits: Tensor, params: list[RowSampling], processed_logits: Tensor | None = None
) -> list[Token | None]:
    return sample_async(ops, logits, params, processed_logits).read()


def sample_async(
    ops: TritonLauncher, logits: Tensor, params: list[RowSampling], processed_logits: Tensor | None = None
) -> CudaSamplerOutput:
    """Queues the sampling of one token for each row, and returns without waiting for the device."""
    num_rows, vocab_size = logits.shape
    processed_logits = logits if processed_logits is None else processed_logits
    block = min(SCAN_BLOCK, next_power_of_2(vocab_size))
    packed = upload(np.array([_pack_params(row, vocab_size) for row in params], np.float64), logits.device)
    ids = logits.new_empty(num_rows, dtype=torch.int32)
    results = logits.new_empty(num_rows, 2, _RESULTS.value, dtype=torch.int32)
    scratch = logits.new_empty(num_rows, 2 * vocab_size + block)

    _sample_kernel[(num_rows,)](
        *(logits, logits.stride(0), processed_logits, processed_logits.stride(0), int(processed_logits is not logits)),
        *(packed, packed.stride(0), ids, results, scratch, vocab_size),
        BLOCK=block,
        BLOCK_LOGPROBS=next_power_of_2(MAX_TOP_LOGPROBS),
        num_warps=SCAN_WARPS,
        enable_fp_fusion=False,
    )
    return CudaSamplerOutput(ids, results, [min(row.top_logprobs, vocab_size) for row in params])


def _pack_params(row: RowSampling, vocab_size: int) -> tuple[float, ...]:
    """Returns one row's parameters as the kernel reads them.

    An `inv_temperature` of 0 means greedy. `min_p_gap` is how far below the highest logit min-p still keeps a token.
    """
    inv_temperature = max(1 / row.temperature, 1e-37) if row.temperature else 0.0
    min_p_gap = -math.log(row.min_p) * row.temperature if row.min_p else math.inf
    top_k = row.top_k if row.top_k < vocab_size else 0
    target_token = NO_TOKEN if row.target_token is None else row.target_token
    return inv_temperature, min_p_gap, top_k, row.top_p, row.uniform, row.top_logprobs, target_token


@triton.jit(do_not_specialize=["logits_stride", "processed_stride", "has_processed", "vocab_size"])
def _sample_kernel(
    logits_ptr: tl.tensor,  # [rows, vocab_size]
    logits_stride: tl.tensor,
    processed_ptr: tl.tensor,  # [rows, vocab_size]
    processed_stride: tl.tensor,
    has_processed: tl.tensor,  # 0 if `processed_ptr` is `logits_ptr`
    params_ptr: tl.tensor,  # [rows, 7], float64
    params_stride: tl.tensor,
    sampled_ids_ptr: tl.tensor,  # [rows]
    results_ptr: tl.tensor,  # [rows, 2, _RESULTS]
    scratch_ptr: tl.tensor,  # [rows, 2 * vocab_size + BLOCK]: the candidates' values and ids, and one block
    vocab_size: tl.tensor,
    BLOCK: tl.constexpr,
    BLOCK_LOGPROBS: tl.constexpr,
) -> None:
    """Samples one row's token, and writes its logprob and those of the most likely tokens."""
    row = tl.program_id(0).to(tl.int64)
    logits_ptr += row * logits_stride
    processed_ptr += row * processed_stride
    params_ptr += row * params_stride
    results_ptr += row * 2 * _RESULTS
    values_ptr = scratch_ptr + row * (2 * vocab_size + BLOCK)
    ids_ptr = (values_ptr + vocab_size).to(tl.pointer_type(tl.int32))
    lane_max_ptr = values_ptr + 2 * vocab_size

    max_logit, token = _max_and_argmax(logits_ptr, vocab_size, BLOCK)
    max_processed = max_logit
    if has_processed != 0:
        max_processed, token = _max_and_argmax(processed_ptr, vocab_size, BLOCK)
    if tl.abs(max_logit) == _INFINITY or tl.abs(max_processed) == _INFINITY:
        tl.store(sampled_ids_ptr + row, 0)
        tl.store(results_ptr, _NO_TOKEN)
        return

    target_token = tl.load(params_ptr + _TARGET_TOKEN).to(tl.int32)
    if target_token != _NO_TOKEN:
        token = target_token
    elif tl.load(params_ptr + _INV_TEMPERATURE) > 0:
        token = _filter_and_sample(
            processed_ptr, vocab_size, max_processed, params_ptr, values_ptr, ids_ptr, lane_max_ptr, BLOCK
        )
    log_sum = tl.log(_sum_weights(logits_ptr, vocab_size, max_logit, 1.0, BLOCK)).to(tl.float32)
    tl.store(sampled_ids_ptr + row, token)
    _store_results(results_ptr, token, tl.load(logits_ptr + token) - max_logit - log_sum, None)

    count = tl.load(params_ptr + _NUM_LOGPROBS).to(tl.int32)
    if count > 0:
        count = select_top_k(logits_ptr, vocab_size, count, values_ptr, ids_ptr, ids_ptr, lane_max_ptr, BLOCK)
        index = tl.arange(0, BLOCK_LOGPROBS)
        top = tl.load(values_ptr + index, index < count, other=-_INFINITY)

        # The candidates are in the order of their ids. Counting those that rank before each one sorts them.
        before = (top[None, :] > top[:, None]) | ((top[None, :] == top[:, None]) & (index[None, :] < index[:, None]))
        top_ptrs = results_ptr + (1 + tl.sum(before.to(tl.int32), 1))
        _store_results(top_ptrs, tl.load(ids_ptr + index, index < count), top - max_logit - log_sum, index < count)


@triton.jit
def _store_results(ptrs: tl.tensor, tokens: tl.tensor, logprobs: tl.tensor, mask: tl.tensor) -> None:
    tl.store(ptrs, tokens, mask)
    tl.store(ptrs + _RESULTS, logprobs.to(tl.int32, bitcast=True), mask)


@triton.jit
def _filter_and_sample(
    logits_ptr: tl.tensor,
    vocab_size: tl.tensor,
    row_max: tl.tensor,
    params_ptr: tl.tensor,
    values_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    lane_max_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Applies top-k, min-p and top-p, and returns a token sampled from the candidates that are left.

    Top-k and min-p each keep a prefix of the ranking, so their order does not matter.
    """
    inv_temperature = tl.load(params_ptr + _INV_TEMPERATURE).to(tl.float32)
    floor = (row_max - tl.load(params_ptr + _MIN_P_GAP)).to(tl.float32)
    top_k = tl.load(params_ptr + _TOP_K).to(tl.int32)
    top_p = tl.load(params_ptr + _TOP_P)
    if top_k > 0:
        length = select_top_k(logits_ptr, vocab_size, top_k, values_ptr, ids_ptr, ids_ptr, lane_max_ptr, BLOCK)
        length = _compact(values_ptr, ids_ptr, length, floor, length, values_ptr, ids_ptr, BLOCK)
    else:
        length = _compact(logits_ptr, None, vocab_size, floor, vocab_size, values_ptr, ids_ptr, BLOCK)

    if top_p < 1:
        goal = tl.maximum(top_p * _sum_weights(values_ptr, length, row_max, inv_temperature, BLOCK), 1.0)
        # All tokens below this floor weigh less together than what top-p drops, since the best one alone weighs 1.
        floor = (row_max + tl.log((1 - top_p) / length) / inv_temperature).to(tl.float32)
        length = _compact(values_ptr, ids_ptr, length, floor, length, values_ptr, ids_ptr, BLOCK)

        threshold, weight_above = _find_threshold(values_ptr, length, goal, row_max, inv_temperature, BLOCK)
        ties = tl.ceil((goal - weight_above) / tl.maximum(_weights(threshold, row_max, inv_temperature), 1e-30))
        max_ties = tl.minimum(ties, length).to(tl.int32)
        length = _compact(values_ptr, ids_ptr, length, threshold, max_ties, values_ptr, ids_ptr, BLOCK)

    uniform = tl.load(params_ptr + _UNIFORM)
    token = tl.load(ids_ptr + _inverse_cdf(values_ptr, length, uniform, row_max, inv_temperature, BLOCK))
    tl.debug_barrier()
    return token


@triton.jit
def _inverse_cdf(
    values_ptr: tl.tensor,
    length: tl.tensor,
    uniform: tl.tensor,
    row_max: tl.tensor,
    inv_temperature: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Returns the index of the last candidate that has weight, and whose predecessors' share is at most `uniform`."""
    goal = uniform * _sum_weights(values_ptr, length, row_max, inv_temperature, BLOCK)
    cumulative = tl.cast(0, tl.float64)
    start = 0
    found = 0
    while start < length and cumulative <= goal:
        index = start + tl.arange(0, BLOCK)
        values = tl.load(values_ptr + index, index < length, other=-_INFINITY)
        weights = _weights(values, row_max, inv_temperature).to(tl.float64)
        is_reached = (cumulative + (tl.cumsum(weights, 0) - weights) <= goal) & (weights > 0)
        found = tl.max(tl.where(is_reached, index, found))
        cumulative += tl.sum(weights)
        start += BLOCK
    return found


@triton.jit
def _max_and_argmax(values_ptr: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the highest value and its first index. NaN counts as infinity."""
    lane_max = tl.full([BLOCK], -_INFINITY, tl.float32)
    lane_argmax = tl.zeros([BLOCK], tl.int32)
    for start in range(0, length, BLOCK):
        index = start + tl.arange(0, BLOCK)
        values = tl.load(values_ptr + index, index < length, other=-_INFINITY)
        values = tl.where(values == values, values, _INFINITY)
        lane_argmax = tl.where(values > lane_max, index, lane_argmax)
        lane_max = tl.maximum(values, lane_max)

    row_max = tl.max(lane_max)
    return row_max, tl.min(tl.where(lane_max == row_max, lane_argmax, length))


@triton.jit
def _weights(values: tl.tensor, row_max: tl.tensor, inv_temperature: tl.tensor) -> tl.tensor:
    return tl.exp((values - row_max) * inv_temperature)


@triton.jit
def _sum_weights(
    values_ptr: tl.tensor, length: tl.tensor, row_max: tl.tensor, inv_temperature: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """Returns the softmax's denominator, in float64."""
    acc = tl.zeros([BLOCK], tl.float32)
    for start in range(0, length, BLOCK):
        index = start + tl.arange(0, BLOCK)
        acc += _weights(tl.load(values_ptr + index, index < length, other=-_INFINITY), row_max, inv_temperature)
    return tl.sum(acc.to(tl.float64))


@triton.jit
def select_top_k(
    source_ptr: tl.tensor,  # [length]
    length: tl.tensor,
    k: tl.tensor,
    values_ptr: tl.tensor,  # [length], which may be the source
    ids_ptr: tl.tensor,  # [length]: scratch, which may be `out_ids_ptr`
    out_ids_ptr: tl.tensor,  # [k]
    lane_max_ptr: tl.tensor,  # [BLOCK]: scratch
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Writes the `k` highest values to `values_ptr` and their indices to `out_ids_ptr`, and returns their number.

    They are in ascending order of index, and ties go to the lower index.
    """
    lane_max = tl.full([BLOCK], -_INFINITY, tl.float32)
    for start in range(0, length, BLOCK):
        index = start + tl.arange(0, BLOCK)
        lane_max = tl.maximum(lane_max, tl.load(source_ptr + index, index < length, other=-_INFINITY))
    tl.store(lane_max_ptr + tl.arange(0, BLOCK), lane_max)
    tl.debug_barrier()

    # If the maxima of `k` lanes reach a value, then so do `k` of the source's values.
    floor, _ = _find_threshold(lane_max_ptr, BLOCK, k, None, None, BLOCK)
    length = _compact(source_ptr, None, length, floor, k, values_ptr, ids_ptr, BLOCK)
    threshold, num_above = _find_threshold(values_ptr, length, k, None, None, BLOCK)
    return _compact(values_ptr, ids_ptr, length, threshold, k - num_above.to(tl.int32), values_ptr, out_ids_ptr, BLOCK)


@triton.jit
def _find_threshold(
    values_ptr: tl.tensor,
    length: tl.tensor,
    goal: tl.tensor,
    row_max: tl.tensor,
    inv_temperature: tl.tensor,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the highest threshold at or above which the values weigh at least `goal`, and the weight above it.

    The threshold is minus infinity if all values together weigh less. If `row_max` is None, each value weighs 1.
    """
    low = tl.cast(-_INFINITY, tl.float32)
    high = tl.cast(_INFINITY, tl.float32)
    weight_above = tl.cast(0, tl.float32)
    while low < high:
        middle = _float_midpoint(low, high)
        acc = tl.zeros([BLOCK], tl.float32)
        min_kept = acc + _INFINITY
        max_dropped = acc - _INFINITY
        for start in range(0, length, BLOCK):
            index = start + tl.arange(0, BLOCK)
            values = tl.load(values_ptr + index, index < length, other=-_INFINITY)
            is_kept = values >= middle
            acc += tl.where(is_kept, 1.0 if row_max is None else _weights(values, row_max, inv_temperature), 0.0)
            min_kept = tl.where(is_kept, tl.minimum(min_kept, values), min_kept)
            max_dropped = tl.where(is_kept, max_dropped, tl.maximum(max_dropped, values))

        weight = tl.sum(acc)
        if weight >= goal:
            low = tl.min(min_kept)
        else:
            high = tl.max(max_dropped)
            weight_above = weight
    return low, weight_above


@triton.jit
def _float_midpoint(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Returns a float above `low` that halves the number of floats up to `high`. So any search ends in 32 steps."""
    low_key = _sortable_bits(low.to(tl.int32, bitcast=True))
    high_key = _sortable_bits(high.to(tl.int32, bitcast=True))
    middle = _sortable_bits(((low_key.to(tl.int64) + high_key + 1) >> 1).to(tl.int32)).to(tl.float32, bitcast=True)
    return tl.where(middle > low, middle, high)  # -0.0 and 0.0 have different keys, but compare equal.


@triton.jit
def _sortable_bits(bits: tl.tensor) -> tl.tensor:
    """Maps a float's bits to an integer that sorts as the float does. The map is its own inverse."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _compact(
    values_ptr: tl.tensor,
    ids_ptr: tl.tensor,  # None if each value's id is its index
    length: tl.tensor,
    threshold: tl.tensor,
    max_ties: tl.tensor,
    out_values_ptr: tl.tensor,
    out_ids_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Copies the values above the threshold, and the first `max_ties` that equal it, and returns their number.

    The output may be the input.
    """
    num_kept = 0
    max_ties = tl.cast(max_ties, tl.int32)
    for start in range(0, length, BLOCK):
        index = start + tl.arange(0, BLOCK)
        mask = index < length
        values = tl.load(values_ptr + index, mask, other=-_INFINITY)
        ids = index if ids_ptr is None else tl.load(ids_ptr + index, mask)

        # One scan counts both kinds: higher values in the low 16 bits, and ties in the high 16.
        is_higher = values > threshold
        is_tied = mask & (values == threshold)
        flags = is_higher.to(tl.int32) + (is_tied.to(tl.int32) << 16)
        counts = tl.cumsum(flags, 0)
        total = tl.sum(flags)
        is_kept = is_higher | (is_tied & (counts >> 16 <= max_ties))
        out_index = num_kept + (counts & 0xFFFF) + tl.minimum(counts >> 16, max_ties) - 1

        tl.debug_barrier()
        tl.store(out_values_ptr + out_index, values, is_kept)
        tl.store(out_ids_ptr + out_index, ids, is_kept)
        num_kept += (total & 0xFFFF) + tl.minimum(total >> 16, max_ties)
        max_ties -= tl.minimum(total >> 16, max_ties)

    tl.debug_barrier()
    return num_kept
