"""The sampler: temperature, min-p, top-k, top-p and logprobs, with no sort and no wait on the host.

A row of logits is cut into slices of SLICE_TOKENS. The first three kernels have a program for each slice, so that
even one row spreads over the card. The cuts follow from the vocabulary alone, and so no bit depends on the batch.

1. `_summarize_kernel` finds each slice's maximum, its part of the softmax's denominator, and its most likely tokens.
2. `_histogram_kernel` cuts the row's range of values into bins, and measures each slice down to each bin's edge.
3. `_collect_kernel` finds the bin in which top-k or top-p stops, and copies out the few values that can decide where.
4. `_choose_kernel` has a program for each row. It finds the exact threshold among those candidates, then the slice in
   which the cumulative distribution reaches the row's random number, and reads that slice alone.

Kernels 2 and 3 do nothing for a row that does not need them, and are not launched if every row is greedy.

`logits` are the model's own, and give the logprobs. `processed` are the logits after penalties and grammar masks, and
give the token. A token's weight is its unnormalized probability, which is 1 for the most likely token.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from pd.backends.cuda.launcher import TritonLauncher, ceil_div, next_power_of_2
from pd.backends.cuda.top_k import float_midpoint
from pd.backends.device import upload
from pd.core.sampling import NO_TOKEN, RowSampling, read_tokens
from wire.messages import MAX_TOP_LOGPROBS, Token

SLICE_TOKENS = 4096
"""How many logits a program takes at a time. Sums are cut at these borders, so this is part of the numerics."""

_SLICE_WARPS = 8
_NUM_BINS = tl.constexpr(16)
_TOP_K_SPAN = tl.constexpr(32.0)  # How far below the highest logit the bins of top-k reach. The last bin has the rest.
_TOP_SLOTS = tl.constexpr(next_power_of_2(MAX_TOP_LOGPROBS))
_RESULTS = tl.constexpr(1 + MAX_TOP_LOGPROBS)  # the sampled token, and then the most likely tokens
_NO_TOKEN = tl.constexpr(NO_TOKEN)
_NO_ID = tl.constexpr(2**31 - 1)
_INFINITY = tl.constexpr(math.inf)

# The columns of the parameters that `_pack_params` returns.
_INV_TEMPERATURE, _MIN_P_GAP, _TOP_K, _TOP_P, _UNIFORM, _NUM_LOGPROBS, _TARGET_TOKEN, _NUM_PARAMS = map(
    tl.constexpr, range(8)
)

# The fields of a slice's record in the scratch memory. Each is a float32 or an int32.
_MAX_LOGIT = tl.constexpr(0)
_SUM_EXP = tl.constexpr(1)  # of the logits less `_MAX_LOGIT`
_MAX_PROCESSED = tl.constexpr(2)
_ARGMAX = tl.constexpr(3)
_MIN_PROCESSED = tl.constexpr(4)  # of those that are not minus infinity
_WEIGHT_ABOVE = tl.constexpr(5)  # of the tokens that lie above the candidates, and so are kept in any case
_NUM_CANDIDATES = tl.constexpr(6)
_HISTOGRAM = tl.constexpr(16)  # [_NUM_BINS]: the weight at or above each bin's lower edge, or for top-k the count
_TOP_LOGITS = tl.constexpr(_HISTOGRAM.value + _NUM_BINS.value)  # [_TOP_SLOTS]
_TOP_IDS = tl.constexpr(_TOP_LOGITS.value + _TOP_SLOTS.value)  # [_TOP_SLOTS]
_CANDIDATES = tl.constexpr(_TOP_IDS.value + _TOP_SLOTS.value)  # [SLICE]


class _Slicing(NamedTuple):
    """How a row is cut. These are compile-time constants, so the order of every sum is fixed with the vocabulary."""

    VOCAB_SIZE: tl.constexpr
    SLICE: tl.constexpr  # tokens in a slice
    NUM_SLICES: tl.constexpr
    BLOCK_SLICES: tl.constexpr  # NUM_SLICES, padded
    BLOCK_CANDIDATES: tl.constexpr  # how many candidates of every slice are taken at a time
    RECORD: tl.constexpr  # the size of a slice's record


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
    slicing = _slicing(vocab_size)
    packed = _pack_params(params, vocab_size)

    ids = logits.new_empty(num_rows, dtype=torch.int32)
    results = logits.new_empty(num_rows, 2, _RESULTS.value, dtype=torch.int32)
    records = logits.new_empty(num_rows, slicing.NUM_SLICES.value, slicing.RECORD.value)
    shared = processed_logits, processed_logits.stride(0), upload(packed, logits.device), records, slicing
    options = {"num_warps": _SLICE_WARPS, "enable_fp_fusion": False}
    each_slice = num_rows, slicing.NUM_SLICES.value

    _summarize_kernel[each_slice](*shared, logits, logits.stride(0), int(processed_logits is not logits), **options)
    if packed[:, _INV_TEMPERATURE.value].any():
        _histogram_kernel[each_slice](*shared, **options)
        _collect_kernel[each_slice](*shared, **options)
    _choose_kernel[(num_rows,)](*shared, logits, logits.stride(0), ids, results, **options)
    return CudaSamplerOutput(ids, results, packed[:, _NUM_LOGPROBS.value].astype(np.int64).tolist())


def _slicing(vocab_size: int) -> _Slicing:
    slice_tokens = min(SLICE_TOKENS, next_power_of_2(vocab_size))
    num_slices = ceil_div(vocab_size, slice_tokens)
    block_slices = next_power_of_2(num_slices)
    return _Slicing(
        VOCAB_SIZE=tl.constexpr(vocab_size),
        SLICE=tl.constexpr(slice_tokens),
        NUM_SLICES=tl.constexpr(num_slices),
        BLOCK_SLICES=tl.constexpr(block_slices),
        BLOCK_CANDIDATES=tl.constexpr(ceil_div(slice_tokens, block_slices)),
        RECORD=tl.constexpr(_CANDIDATES.value + slice_tokens),
    )


def _pack_params(params: list[RowSampling], vocab_size: int) -> NDArray[np.float64]:
    """Returns the rows' parameters as the kernels read them. No Python code runs for each row.

    An `inv_temperature` of 0 means that nothing is sampled: the row is greedy, or has a target token. `min_p_gap` is
    how far below the highest logit min-p still keeps a token.
    """
    flat = np.fromiter(itertools.chain.from_iterable(params), np.float64)  # None becomes NaN.
    fields = flat.reshape(-1, len(RowSampling._fields))
    temperature, top_k, top_p, uniform, top_logprobs, min_p, target_token = fields.T
    has_target = ~np.isnan(target_token)
    with np.errstate(divide="ignore", invalid="ignore"):
        inv_temperature = np.where(has_target | (temperature == 0), 0, np.maximum(1 / temperature, 1e-37))
        min_p_gap = np.where(min_p > 0, -np.log(min_p) * temperature, math.inf)
    top_k = np.where(top_k < vocab_size, top_k, 0)
    num_logprobs = np.minimum(top_logprobs, vocab_size)
    target_token = np.where(has_target, target_token, NO_TOKEN)
    return np.stack([inv_temperature, min_p_gap, top_k, top_p, uniform, num_logprobs, target_token], axis=1)


# No kernel specializes on a stride. A row's alignment would choose the width of its loads, and so the order of a sum.
@triton.jit(do_not_specialize=["processed_stride", "logits_stride", "has_processed"])
def _summarize_kernel(
    processed_ptr: tl.tensor,  # [rows, VOCAB_SIZE]
    processed_stride: tl.tensor,
    params_ptr: tl.tensor,  # [rows, _NUM_PARAMS], float64
    records_ptr: tl.tensor,  # [rows, NUM_SLICES, RECORD]
    slicing: _Slicing,
    logits_ptr: tl.tensor,  # [rows, VOCAB_SIZE]
    logits_stride: tl.tensor,
    has_processed: tl.tensor,  # 0 if `processed_ptr` is `logits_ptr`
) -> None:
    """Records all that needs no other slice. NaN counts as infinity."""
    processed_ptr, params_ptr, records_ptr = _row_of(processed_ptr, processed_stride, params_ptr, records_ptr, slicing)
    record_ptr = records_ptr + tl.program_id(1) * slicing.RECORD
    ids, logits = _load_slice(logits_ptr + tl.program_id(0).to(tl.int64) * logits_stride, tl.program_id(1), slicing)
    processed = logits
    if has_processed != 0:
        _, processed = _load_slice(processed_ptr, tl.program_id(1), slicing)
    logits = tl.where(logits == logits, logits, _INFINITY)
    processed = tl.where(processed == processed, processed, _INFINITY)

    max_logit = tl.max(logits)
    tl.store(record_ptr + _MAX_LOGIT, max_logit)
    tl.store(record_ptr + _SUM_EXP, tl.sum(tl.where(logits > -_INFINITY, tl.exp(logits - max_logit), 0.0)))
    max_processed, argmax = _highest(processed, ids)
    tl.store(record_ptr + _MAX_PROCESSED, max_processed)
    tl.store(_as_ints(record_ptr) + _ARGMAX, argmax)
    tl.store(record_ptr + _MIN_PROCESSED, tl.min(tl.where(processed > -_INFINITY, processed, _INFINITY)))

    ids = tl.where(ids < slicing.VOCAB_SIZE, ids, _NO_ID)
    for rank in range(tl.load(params_ptr + _NUM_LOGPROBS).to(tl.int32)):
        top_logit, top_id = _highest(logits, ids)
        tl.store(record_ptr + _TOP_LOGITS + rank, top_logit)
        tl.store(_as_ints(record_ptr) + _TOP_IDS + rank, top_id)
        logits, ids = _without(logits, ids, top_id)


@triton.jit(do_not_specialize=["processed_stride"])
def _histogram_kernel(
    processed_ptr: tl.tensor,
    processed_stride: tl.tensor,
    params_ptr: tl.tensor,
    records_ptr: tl.tensor,
    slicing: _Slicing,
) -> None:
    """Records a slice's histogram. A row with neither top-k nor top-p keeps all its tokens, and needs only the sum."""
    processed_ptr, params_ptr, records_ptr = _row_of(processed_ptr, processed_stride, params_ptr, records_ptr, slicing)
    record_ptr = records_ptr + tl.program_id(1) * slicing.RECORD
    inv_temperature, top_k, top_p = _load_filters(params_ptr)
    if inv_temperature == 0:
        return

    row_max, floor = _value_range(params_ptr, records_ptr, slicing)
    _, values = _load_slice(processed_ptr, tl.program_id(1), slicing)
    values = tl.where(values >= floor, values, -_INFINITY)
    weights = _weights(values, row_max, inv_temperature)
    if (top_k == 0) & (top_p >= 1):
        tl.store(record_ptr + _WEIGHT_ABOVE, tl.sum(weights))
        return

    amounts = tl.where(top_k > 0, (values > -_INFINITY).to(tl.float32), weights)
    bin_width = _bin_width(row_max, floor, params_ptr, records_ptr, slicing)
    for index in range(_NUM_BINS):
        is_above = values >= _lower_edge(index, row_max, bin_width)
        tl.store(record_ptr + _HISTOGRAM + index, tl.sum(tl.where(is_above, amounts, 0.0)))


@triton.jit(do_not_specialize=["processed_stride"])
def _collect_kernel(
    processed_ptr: tl.tensor,
    processed_stride: tl.tensor,
    params_ptr: tl.tensor,
    records_ptr: tl.tensor,
    slicing: _Slicing,
) -> None:
    """Records a slice's candidates, which for top-p alone are the values in the bin where it stops.

    For top-k they include the higher bins too, since top-p may then stop among those.
    """
    processed_ptr, params_ptr, records_ptr = _row_of(processed_ptr, processed_stride, params_ptr, records_ptr, slicing)
    record_ptr = records_ptr + tl.program_id(1) * slicing.RECORD
    inv_temperature, top_k, top_p = _load_filters(params_ptr)
    if (inv_temperature == 0) | ((top_k == 0) & (top_p >= 1)):
        return

    bins = tl.arange(0, _NUM_BINS)
    slices = tl.arange(0, slicing.BLOCK_SLICES)[:, None]
    histograms = tl.load(records_ptr + slices * slicing.RECORD + _HISTOGRAM + bins, slices < slicing.NUM_SLICES, 0.0)
    amounts = tl.sum(histograms.to(tl.float64), 0)
    goal = tl.where(top_k > 0, top_k.to(tl.float64), _top_p_goal(top_p, tl.max(amounts)))
    last_bin = tl.min(tl.where(amounts >= goal, bins, _NUM_BINS - 1))

    row_max, floor = _value_range(params_ptr, records_ptr, slicing)
    bin_width = _bin_width(row_max, floor, params_ptr, records_ptr, slicing)
    lower = tl.maximum(_lower_edge(last_bin, row_max, bin_width), floor)
    has_higher_bins = (top_k == 0) & (last_bin > 0)
    upper = tl.where(has_higher_bins, _lower_edge(last_bin - 1, row_max, bin_width), _INFINITY)
    tl.store(record_ptr + _WEIGHT_ABOVE, tl.load(record_ptr + _HISTOGRAM + last_bin - 1, has_higher_bins, 0.0))

    _, values = _load_slice(processed_ptr, tl.program_id(1), slicing)
    is_candidate = (values >= lower) & (values < upper) & (values > -_INFINITY)
    count = tl.sum(is_candidate.to(tl.int32))
    tl.store(_as_ints(record_ptr) + _NUM_CANDIDATES, count)
    if count > 0:
        tl.store(record_ptr + _CANDIDATES + tl.cumsum(is_candidate.to(tl.int32), 0) - 1, values, is_candidate)


@triton.jit(do_not_specialize=["processed_stride", "logits_stride"])
def _choose_kernel(
    processed_ptr: tl.tensor,
    processed_stride: tl.tensor,
    params_ptr: tl.tensor,
    records_ptr: tl.tensor,
    slicing: _Slicing,
    logits_ptr: tl.tensor,
    logits_stride: tl.tensor,
    sampled_ids_ptr: tl.tensor,  # [rows]
    results_ptr: tl.tensor,  # [rows, 2, _RESULTS]
) -> None:
    """Chooses one row's token, and writes its logprob and those of the most likely tokens."""
    processed_ptr, params_ptr, records_ptr = _row_of(processed_ptr, processed_stride, params_ptr, records_ptr, slicing)
    row = tl.program_id(0).to(tl.int64)
    results_ptr += row * 2 * _RESULTS
    slice_max = _load_field(records_ptr, _MAX_LOGIT, -_INFINITY, slicing)
    max_logit = tl.max(slice_max)
    max_processed, token = _highest(
        _load_field(records_ptr, _MAX_PROCESSED, -_INFINITY, slicing),
        _load_field(_as_ints(records_ptr), _ARGMAX, _NO_ID, slicing),
    )
    if tl.abs(max_logit) == _INFINITY or tl.abs(max_processed) == _INFINITY:
        tl.store(sampled_ids_ptr + row, 0)
        tl.store(results_ptr, _NO_TOKEN)
        return

    target_token = tl.load(params_ptr + _TARGET_TOKEN).to(tl.int32)
    if target_token != _NO_TOKEN:
        token = target_token
    elif tl.load(params_ptr + _INV_TEMPERATURE) > 0:
        token = _sample_token(processed_ptr, params_ptr, records_ptr, token, slicing)
    sums = _load_field(records_ptr, _SUM_EXP, 0.0, slicing) * tl.exp(slice_max - max_logit)
    log_sum = tl.log(tl.sum(sums.to(tl.float64))).to(tl.float32)
    tl.store(sampled_ids_ptr + row, token)
    _store_result(results_ptr, token, tl.load(logits_ptr + row * logits_stride + token) - max_logit - log_sum)

    count = tl.load(params_ptr + _NUM_LOGPROBS).to(tl.int32)
    slices = tl.arange(0, slicing.BLOCK_SLICES)[:, None]
    ranks = tl.arange(0, _TOP_SLOTS)[None, :]
    top_ptrs = records_ptr + slices * slicing.RECORD + ranks
    mask = (slices < slicing.NUM_SLICES) & (ranks < count)
    top_logits = tl.load(top_ptrs + _TOP_LOGITS, mask, other=-_INFINITY)
    top_ids = tl.load(_as_ints(top_ptrs) + _TOP_IDS, mask, other=_NO_ID)
    for rank in range(count):
        top_logit, top_id = _highest(top_logits, top_ids)
        _store_result(results_ptr + 1 + rank, top_id, top_logit - max_logit - log_sum)
        top_logits, top_ids = _without(top_logits, top_ids, top_id)


@triton.jit
def _sample_token(
    processed_ptr: tl.tensor, params_ptr: tl.tensor, records_ptr: tl.tensor, argmax: tl.tensor, slicing: _Slicing
) -> tl.tensor:
    """Inverts the cumulative distribution of the kept tokens, first over the slices and then within one.

    The kept tokens are those above `threshold`, and in each slice the first `ties` of those that equal it.
    """
    inv_temperature, top_k, top_p = _load_filters(params_ptr)
    row_max, threshold = _value_range(params_ptr, records_ptr, slicing)
    slice_weights = _load_field(records_ptr, _WEIGHT_ABOVE, 0.0, slicing).to(tl.float64)
    ties = tl.full([slicing.BLOCK_SLICES], slicing.SLICE, tl.int32)
    if (top_k > 0) | (top_p < 1):
        threshold, max_ties = _apply_filters(params_ptr, records_ptr, row_max, tl.sum(slice_weights), slicing)
        weight_above, num_ties = _split_candidates(records_ptr, threshold, row_max, inv_temperature, slicing)
        ties = tl.minimum(tl.maximum(max_ties - (tl.cumsum(num_ties, 0) - num_ties), 0), num_ties)
        slice_weights += weight_above + ties.to(tl.float64) * _weights(threshold, row_max, inv_temperature)

    goal = tl.load(params_ptr + _UNIFORM) * tl.sum(slice_weights)
    slices = tl.arange(0, slicing.BLOCK_SLICES)
    chosen = tl.maximum(_inverse_cdf(slice_weights, goal), 0)
    goal -= tl.sum(tl.where(slices < chosen, slice_weights, 0.0))

    _, values = _load_slice(processed_ptr, chosen, slicing)
    is_tied = values == threshold
    is_kept_tie = is_tied & (tl.cumsum(is_tied.to(tl.int32), 0) <= tl.sum(tl.where(slices == chosen, ties, 0)))
    weights = tl.where((values > threshold) | is_kept_tie, _weights(values, row_max, inv_temperature), 0.0)
    index = _inverse_cdf(weights.to(tl.float64), goal)
    return tl.where(index < 0, argmax, chosen * slicing.SLICE + index)


@triton.jit
def _apply_filters(
    params_ptr: tl.tensor, records_ptr: tl.tensor, row_max: tl.tensor, weight_above: tl.tensor, slicing: _Slicing
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the lowest value that top-k and top-p keep, and how many tokens with that value they keep.

    `weight_above` is that of the tokens above the candidates. Min-p has been applied: it keeps a prefix of the ranking,
    as top-k does, so their order does not matter.
    """
    inv_temperature, top_k, top_p = _load_filters(params_ptr)
    threshold = tl.cast(-_INFINITY, tl.float32)
    max_ties = tl.cast(slicing.VOCAB_SIZE, tl.int32)
    if top_k > 0:
        threshold, num_above = _find_threshold(records_ptr, top_k, row_max, None, slicing)
        max_ties = top_k - num_above.to(tl.int32)
        weights, num_ties = _split_candidates(records_ptr, threshold, row_max, inv_temperature, slicing)
        kept_ties = tl.minimum(max_ties, tl.sum(num_ties)).to(tl.float64)
        total = tl.sum(weights) + kept_ties * _weights(threshold, row_max, inv_temperature)
    else:
        total = tl.sum(_load_field(records_ptr, _HISTOGRAM + _NUM_BINS - 1, 0.0, slicing).to(tl.float64))

    if top_p < 1:
        goal = _top_p_goal(top_p, total) - weight_above
        lowest, weight = _find_threshold(records_ptr, goal, row_max, inv_temperature, slicing)
        needed = tl.ceil((goal - weight) / tl.maximum(_weights(lowest, row_max, inv_temperature), 1e-30))
        ties = tl.minimum(tl.maximum(needed, 0.0), slicing.VOCAB_SIZE).to(tl.int32)
        if lowest > threshold:
            threshold = lowest
            max_ties = ties
        elif lowest == threshold:
            max_ties = tl.minimum(max_ties, ties)
    return threshold, max_ties


@triton.jit
def _find_threshold(
    records_ptr: tl.tensor, goal: tl.tensor, row_max: tl.tensor, inv_temperature: tl.tensor, slicing: _Slicing
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the highest candidate at or above which the candidates weigh at least `goal`, and the weight above it.

    If all together weigh less, it is the lowest candidate. If `inv_temperature` is None, each weighs 1.
    """
    counts = _load_field(_as_ints(records_ptr), _NUM_CANDIDATES, 0, slicing)
    max_count = tl.max(counts)
    zeros = tl.zeros([slicing.BLOCK_SLICES, slicing.BLOCK_CANDIDATES], tl.float32)
    lowest = zeros + _INFINITY
    highest = zeros - _INFINITY
    for start in range(0, max_count, slicing.BLOCK_CANDIDATES):
        values = _load_candidates(records_ptr, counts, start, slicing)
        lowest = tl.where(values > -_INFINITY, tl.minimum(lowest, values), lowest)
        highest = tl.maximum(highest, values)

    low = tl.min(lowest)
    high = tl.max(highest)
    weight_above = tl.cast(0, tl.float32)
    while low < high:
        middle = float_midpoint(low, high)
        acc = zeros
        min_kept = zeros + _INFINITY
        max_dropped = zeros - _INFINITY
        for start in range(0, max_count, slicing.BLOCK_CANDIDATES):
            values = _load_candidates(records_ptr, counts, start, slicing)
            is_kept = values >= middle
            acc += tl.where(
                is_kept, 1.0 if inv_temperature is None else _weights(values, row_max, inv_temperature), 0.0
            )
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
def _split_candidates(
    records_ptr: tl.tensor, threshold: tl.tensor, row_max: tl.tensor, inv_temperature: tl.tensor, slicing: _Slicing
) -> tuple[tl.tensor, tl.tensor]:
    """Returns, for each slice, the weight of its candidates above the threshold, and the number that equal it."""
    counts = _load_field(_as_ints(records_ptr), _NUM_CANDIDATES, 0, slicing)
    weights = tl.zeros([slicing.BLOCK_SLICES, slicing.BLOCK_CANDIDATES], tl.float32)
    ties = tl.zeros([slicing.BLOCK_SLICES, slicing.BLOCK_CANDIDATES], tl.int32)
    for start in range(0, tl.max(counts), slicing.BLOCK_CANDIDATES):
        values = _load_candidates(records_ptr, counts, start, slicing)
        weights += tl.where(values > threshold, _weights(values, row_max, inv_temperature), 0.0)
        ties += (values == threshold).to(tl.int32)
    return tl.sum(weights.to(tl.float64), 1), tl.sum(ties, 1)


@triton.jit
def _inverse_cdf(weights: tl.tensor, goal: tl.tensor) -> tl.tensor:
    """Returns the last index that has weight and whose predecessors weigh at most `goal`, or -1 if none has weight.

    Rounding may put `goal` a little outside the weights' range. That gives the first or the last such index.
    """
    index = tl.arange(0, weights.shape[0])
    first = tl.min(tl.where(weights > 0, index, _NO_ID))
    is_reached = (tl.cumsum(weights, 0) - weights <= goal) | (index == first)
    return tl.max(tl.where(is_reached & (weights > 0), index, -1))


@triton.jit
def _value_range(params_ptr: tl.tensor, records_ptr: tl.tensor, slicing: _Slicing) -> tuple[tl.tensor, tl.tensor]:
    """Returns the row's highest processed logit, and the lowest value that min-p keeps."""
    row_max = tl.max(_load_field(records_ptr, _MAX_PROCESSED, -_INFINITY, slicing))
    return row_max, (row_max - tl.load(params_ptr + _MIN_P_GAP)).to(tl.float32)


@triton.jit
def _bin_width(
    row_max: tl.tensor, floor: tl.tensor, params_ptr: tl.tensor, records_ptr: tl.tensor, slicing: _Slicing
) -> tl.tensor:
    """Spreads the bins over the values at which the filter can stop. A poor width costs only time."""
    inv_temperature, top_k, top_p = _load_filters(params_ptr)
    row_min = tl.min(_load_field(records_ptr, _MIN_PROCESSED, _INFINITY, slicing))

    # All tokens further down weigh less together than what top-p drops, since the best one alone weighs 1.
    top_p_span = -tl.log(((1 - top_p) / slicing.VOCAB_SIZE).to(tl.float32)) / inv_temperature
    span = tl.minimum(row_max - tl.maximum(row_min, floor), tl.where(top_k > 0, _TOP_K_SPAN, top_p_span))
    return span / _NUM_BINS


@triton.jit
def _lower_edge(index: tl.tensor, row_max: tl.tensor, bin_width: tl.tensor) -> tl.tensor:
    return tl.where(index == _NUM_BINS - 1, -_INFINITY, row_max - (index + 1) * bin_width)


@triton.jit
def _top_p_goal(top_p: tl.tensor, total_weight: tl.tensor) -> tl.tensor:
    """Returns the weight that top-p must keep, which includes the most likely token."""
    return tl.maximum(top_p * total_weight, 1.0)


@triton.jit
def _weights(values: tl.tensor, row_max: tl.tensor, inv_temperature: tl.tensor) -> tl.tensor:
    return tl.exp((values - row_max) * inv_temperature)


@triton.jit
def _highest(values: tl.tensor, ids: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the highest value, and the lowest id that has it."""
    highest = tl.max(values)
    return highest, tl.min(tl.where(values == highest, ids, _NO_ID))


@triton.jit
def _without(values: tl.tensor, ids: tl.tensor, removed_id: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Makes one token rank after all others, even those at minus infinity."""
    return tl.where(ids == removed_id, -_INFINITY, values), tl.where(ids == removed_id, _NO_ID, ids)


@triton.jit
def _row_of(
    processed_ptr: tl.tensor,
    processed_stride: tl.tensor,
    params_ptr: tl.tensor,
    records_ptr: tl.tensor,
    slicing: _Slicing,
) -> tuple[tl.tensor, ...]:
    """Advances the three pointers to this program's row."""
    row = tl.program_id(0).to(tl.int64)
    records_ptr += row * slicing.NUM_SLICES * slicing.RECORD
    return processed_ptr + row * processed_stride, params_ptr + row * _NUM_PARAMS, records_ptr


@triton.jit
def _load_filters(params_ptr: tl.tensor) -> tuple[tl.tensor, ...]:
    """Returns a row's `inv_temperature`, `top_k` and `top_p`."""
    inv_temperature = tl.load(params_ptr + _INV_TEMPERATURE).to(tl.float32)
    return inv_temperature, tl.load(params_ptr + _TOP_K).to(tl.int32), tl.load(params_ptr + _TOP_P)


@triton.jit
def _load_slice(row_ptr: tl.tensor, index: tl.tensor, slicing: _Slicing) -> tuple[tl.tensor, tl.tensor]:
    """Returns the ids and the values of a slice's tokens. Past the vocabulary, the values are minus infinity."""
    ids = index * slicing.SLICE + tl.arange(0, slicing.SLICE)
    return ids, tl.load(row_ptr + ids, ids < slicing.VOCAB_SIZE, other=-_INFINITY)


@triton.jit
def _load_field(records_ptr: tl.tensor, field: tl.constexpr, padding: tl.constexpr, slicing: _Slicing) -> tl.tensor:
    """Returns one field of each slice's record, as [BLOCK_SLICES]."""
    slices = tl.arange(0, slicing.BLOCK_SLICES)
    return tl.load(records_ptr + slices * slicing.RECORD + field, slices < slicing.NUM_SLICES, other=padding)


@triton.jit
def _load_candidates(records_ptr: tl.tensor, counts: tl.tensor, start: tl.tensor, slicing: _Slicing) -> tl.tensor:
    """Returns each slice's candidates from `start` on, padded with minus infinity."""
    index = start + tl.arange(0, slicing.BLOCK_CANDIDATES)[None, :]
    list_ptrs = records_ptr + tl.arange(0, slicing.BLOCK_SLICES)[:, None] * slicing.RECORD + _CANDIDATES
    return tl.load(list_ptrs + index, index < counts[:, None], other=-_INFINITY)


@triton.jit
def _as_ints(ptrs: tl.tensor) -> tl.tensor:
    return ptrs.to(tl.pointer_type(tl.int32))


@triton.jit
def _store_result(ptr: tl.tensor, token: tl.tensor, logprob: tl.tensor) -> None:
    tl.store(ptr, token)
    tl.store(ptr + _RESULTS, logprob.to(tl.int32, bitcast=True))
