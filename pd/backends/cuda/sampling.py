"""Sampling without a sort, and without a wait. One program takes a row.

A filter copies the tokens that it keeps to a list, in the order of their ids, and finds the lowest of them by halving.
A cheap bound shortens the list first, so that few passes go over the whole vocabulary.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from pd.backends.device import upload
from pd.core.sampling import RowSampling
from wire.messages import MAX_TOP_LOGPROBS, Token

if TYPE_CHECKING:
    from pd.backends.cuda.backend import CudaBackend

LIST_BLOCK = 4096
LIST_WARPS = 16

_RESULTS = tl.constexpr(1 + MAX_TOP_LOGPROBS)  # the pick, and then the likeliest tokens
_NO_TOKEN = tl.constexpr(-1)
_INFINITY = tl.constexpr(math.inf)


class CudaSamplerOutput:
    """Tokens that the device may still be drawing."""

    def __init__(self, ids: Tensor, results: Tensor, counts: list[int]) -> None:
        self.ids = ids
        """[rows], int32, on the device. A row that gets no token has an id of the vocabulary all the same."""

        self._results = results  # [rows, 2, _RESULTS]: ids, and the bits of their logprobs
        self._counts = counts
        self._arrival = None
        if results.is_cuda:
            self._results = torch.empty_like(results, device="cpu", pin_memory=True).copy_(results, non_blocking=True)
            self._arrival = torch.cuda.current_stream(results.device).record_event()

    def read(self) -> list[Token | None]:
        """Waits for these tokens, and for no work that was queued later."""
        if self._arrival is not None:
            self._arrival.synchronize()

        results = self._results.numpy()
        rows = zip(results[:, 0].tolist(), results[:, 1].view(np.float32), self._counts, strict=True)
        return [_token(ids, logprobs[: 1 + count].tolist()) for ids, logprobs, count in rows]


def sample(
    ops: CudaBackend, logits: Tensor, draws: list[RowSampling], scores: Tensor | None = None
) -> list[Token | None]:
    return sample_async(ops, logits, draws, scores).read()


def sample_async(
    ops: CudaBackend, logits: Tensor, draws: list[RowSampling], scores: Tensor | None = None
) -> CudaSamplerOutput:
    rows, vocabulary = logits.shape
    scores = logits if scores is None else scores
    block = min(LIST_BLOCK, triton.next_power_of_2(vocabulary))
    settings = upload(np.array([_settings(each, vocabulary) for each in draws], np.float64), logits.device)
    ids, results = (logits.new_empty(size, dtype=torch.int32) for size in [(rows,), (rows, 2, _RESULTS.value)])

    _draw[(rows,)](
        *(logits, logits.stride(0), scores, scores.stride(0), int(scores is not logits)),
        *(settings, settings.stride(0), ids, results, logits.new_empty(rows, 2 * vocabulary + block), vocabulary),
        block=block,
        top_block=triton.next_power_of_2(MAX_TOP_LOGPROBS),
        num_warps=LIST_WARPS,
        enable_fp_fusion=False,
    )
    return CudaSamplerOutput(ids, results, [min(each.top_logprobs, vocabulary) for each in draws])


def _settings(draw: RowSampling, vocabulary: int) -> tuple[float, ...]:
    """Coldness is the temperature's inverse, or zero for the likeliest token. Reach is min-p as a gap in scores."""
    coldness = max(1 / draw.temperature, 1e-37) if draw.temperature else 0.0
    reach = -math.log(draw.min_p) * draw.temperature if draw.min_p else math.inf
    top_k = draw.top_k if draw.top_k < vocabulary else 0
    given = _NO_TOKEN.value if draw.target_token is None else draw.target_token
    return coldness, reach, top_k, draw.top_p, draw.uniform, draw.top_logprobs, given


def _token(ids: list[int], logprobs: list[float]) -> Token | None:
    if ids[0] == _NO_TOKEN.value:
        return None
    return Token(id=ids[0], logprob=logprobs[0], top=tuple(zip(ids[1:], logprobs[1:], strict=False)))


@triton.jit(do_not_specialize=["logit_stride", "score_stride", "has_scores", "vocabulary"])
def _draw(
    logits: tl.tensor,
    logit_stride: tl.tensor,
    scores: tl.tensor,
    score_stride: tl.tensor,
    has_scores: tl.tensor,
    settings: tl.tensor,
    setting_stride: tl.tensor,
    picks: tl.tensor,
    results: tl.tensor,
    scratch: tl.tensor,
    vocabulary: tl.tensor,
    block: tl.constexpr,
    top_block: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * logit_stride
    scores += row * score_stride
    settings += row * setting_stride
    results += row * 2 * _RESULTS
    values = scratch + row * (2 * vocabulary + block)
    ids = (values + vocabulary).to(tl.pointer_type(tl.int32))
    peaks = values + 2 * vocabulary

    peak, token = _highest(logits, vocabulary, block)
    top_score = peak
    if has_scores != 0:
        top_score, token = _highest(scores, vocabulary, block)
    if tl.abs(peak) == _INFINITY or tl.abs(top_score) == _INFINITY:
        tl.store(picks + row, 0)
        tl.store(results, _NO_TOKEN)
        return

    given = tl.load(settings + 6).to(tl.int32)
    if given != _NO_TOKEN:
        token = given
    elif tl.load(settings) > 0:
        token = _filter_and_pick(scores, vocabulary, top_score, settings, values, ids, peaks, block)
    log_mass = tl.log(_mass(logits, vocabulary, peak, 1.0, block)).to(tl.float32)
    tl.store(picks + row, token)
    _report(results, token, tl.load(logits + token) - peak - log_mass, None)

    count = tl.load(settings + 5).to(tl.int32)
    if count > 0:
        count = keep_highest(logits, vocabulary, count, values, ids, ids, peaks, block)
        index = tl.arange(0, top_block)
        best = tl.load(values + index, index < count, other=-_INFINITY)
        ahead = (best[None, :] > best[:, None]) | ((best[None, :] == best[:, None]) & (index[None, :] < index[:, None]))
        places = 1 + tl.sum(ahead.to(tl.int32), 1)
        _report(results + places, tl.load(ids + index, index < count), best - peak - log_mass, index < count)


@triton.jit
def _report(results: tl.tensor, tokens: tl.tensor, logprobs: tl.tensor, mask: tl.tensor) -> None:
    tl.store(results, tokens, mask)
    tl.store(results + _RESULTS, logprobs.to(tl.int32, bitcast=True), mask)


@triton.jit
def _filter_and_pick(
    scores: tl.tensor,
    vocabulary: tl.tensor,
    peak: tl.tensor,
    settings: tl.tensor,
    values: tl.tensor,
    ids: tl.tensor,
    peaks: tl.tensor,
    block: tl.constexpr,
) -> tl.tensor:
    """Min-p and top-k each keep a head of the ranking, so either may come first."""
    coldness, floor = tl.load(settings).to(tl.float32), (peak - tl.load(settings + 1)).to(tl.float32)
    top_k, top_p = tl.load(settings + 2).to(tl.int32), tl.load(settings + 3)
    if top_k > 0:
        length = keep_highest(scores, vocabulary, top_k, values, ids, ids, peaks, block)
        length = _keep(values, ids, length, floor, length, values, ids, block)
    else:
        length = _keep(scores, None, vocabulary, floor, vocabulary, values, ids, block)

    if top_p < 1:
        goal = tl.maximum(top_p * _mass(values, length, peak, coldness, block), 1.0)
        # All the tokens below this weigh less together than what top-p drops, since the peak alone weighs one.
        floor = (peak + tl.log((1 - top_p) / length) / coldness).to(tl.float32)
        length = _keep(values, ids, length, floor, length, values, ids, block)

        lowest, above = _lowest_kept(values, length, goal, peak, coldness, block)
        ties = tl.ceil((goal - above) / tl.maximum(_weights(lowest, peak, coldness), 1e-30))
        length = _keep(values, ids, length, lowest, tl.minimum(ties, length).to(tl.int32), values, ids, block)

    token = tl.load(ids + _pick(values, length, tl.load(settings + 4), peak, coldness, block))
    tl.debug_barrier()
    return token


@triton.jit
def _pick(
    values: tl.tensor, length: tl.tensor, uniform: tl.tensor, peak: tl.tensor, coldness: tl.tensor, block: tl.constexpr
) -> tl.tensor:
    """The place of the last value that weighs anything and begins within the uniform's share of the mass."""
    goal = uniform * _mass(values, length, peak, coldness, block)
    passed, start, place = tl.cast(0, tl.float64), 0, 0
    while start < length and passed <= goal:
        index = start + tl.arange(0, block)
        weights = _weights(tl.load(values + index, index < length, other=-_INFINITY), peak, coldness).to(tl.float64)
        begun = (passed + (tl.cumsum(weights, 0) - weights) <= goal) & (weights > 0)
        place = tl.max(tl.where(begun, index, place))
        passed += tl.sum(weights)
        start += block
    return place


@triton.jit
def _highest(values: tl.tensor, length: tl.tensor, block: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The highest value and its first place. What is not a number counts as infinite."""
    peaks, places = tl.full([block], -_INFINITY, tl.float32), tl.zeros([block], tl.int32)
    for start in range(0, length, block):
        index = start + tl.arange(0, block)
        some = tl.load(values + index, index < length, other=-_INFINITY)
        some = tl.where(some == some, some, _INFINITY)
        places = tl.where(some > peaks, index, places)
        peaks = tl.maximum(some, peaks)

    peak = tl.max(peaks)
    return peak, tl.min(tl.where(peaks == peak, places, length))


@triton.jit
def _weights(values: tl.tensor, peak: tl.tensor, coldness: tl.tensor) -> tl.tensor:
    return tl.exp((values - peak) * coldness)


@triton.jit
def _mass(values: tl.tensor, length: tl.tensor, peak: tl.tensor, coldness: tl.tensor, block: tl.constexpr) -> tl.tensor:
    sums = tl.zeros([block], tl.float32)
    for start in range(0, length, block):
        index = start + tl.arange(0, block)
        sums += _weights(tl.load(values + index, index < length, other=-_INFINITY), peak, coldness)
    return tl.sum(sums.to(tl.float64))


@triton.jit
def keep_highest(
    source: tl.tensor,
    length: tl.tensor,
    count: tl.tensor,
    values: tl.tensor,
    ids: tl.tensor,
    target: tl.tensor,
    peaks: tl.tensor,
    block: tl.constexpr,
) -> tl.tensor:
    """Lists the `count` highest numbers in `values` and their places in `target`, in rising order of place.

    Ties go to the earlier. Returns the list's length. `values`, which may be the source, and `ids`, which may be the
    target, need room for the whole source, and `peaks` for a block.
    """
    highest = tl.full([block], -_INFINITY, tl.float32)
    for start in range(0, length, block):
        index = start + tl.arange(0, block)
        highest = tl.maximum(highest, tl.load(source + index, index < length, other=-_INFINITY))
    tl.store(peaks + tl.arange(0, block), highest)
    tl.debug_barrier()

    # If `count` lanes reach a number, then so do `count` of the source's values.
    floor, _ = _lowest_kept(peaks, block, count, None, None, block)
    length = _keep(source, None, length, floor, count, values, ids, block)
    lowest, above = _lowest_kept(values, length, count, None, None, block)
    return _keep(values, ids, length, lowest, count - above.to(tl.int32), values, target, block)


@triton.jit
def _lowest_kept(
    values: tl.tensor, length: tl.tensor, goal: tl.tensor, peak: tl.tensor, coldness: tl.tensor, block: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The highest value from which up the weights reach the goal, or minus infinity; and the weight above that value.

    Without a peak, each value weighs one.
    """
    low, high, above = tl.cast(-_INFINITY, tl.float32), tl.cast(_INFINITY, tl.float32), tl.cast(0, tl.float32)
    while low < high:
        middle = _between(low, high)
        sums = tl.zeros([block], tl.float32)
        over, under = sums + _INFINITY, sums - _INFINITY
        for start in range(0, length, block):
            index = start + tl.arange(0, block)
            some = tl.load(values + index, index < length, other=-_INFINITY)
            reaches = some >= middle
            sums += tl.where(reaches, 1.0 if peak is None else _weights(some, peak, coldness), 0.0)
            over = tl.where(reaches, tl.minimum(over, some), over)
            under = tl.where(reaches, under, tl.maximum(under, some))

        weight = tl.sum(sums)
        if weight >= goal:
            low = tl.min(over)
        else:
            high, above = tl.max(under), weight
    return low, above


@triton.jit
def _between(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Above `low`, and halfway to `high` by the count of floats between them: 32 halvings end any search."""
    first, last = _ordered(low.to(tl.int32, bitcast=True)), _ordered(high.to(tl.int32, bitcast=True))
    middle = _ordered(((first.to(tl.int64) + last + 1) >> 1).to(tl.int32)).to(tl.float32, bitcast=True)
    return tl.where(middle > low, middle, high)  # The two zeros are equal.


@triton.jit
def _ordered(bits: tl.tensor) -> tl.tensor:
    """From a float's bits to an integer of the same order, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _keep(
    values: tl.tensor,
    ids: tl.tensor,
    length: tl.tensor,
    lowest: tl.tensor,
    ties: tl.tensor,
    kept_values: tl.tensor,
    kept_ids: tl.tensor,
    block: tl.constexpr,
) -> tl.tensor:
    """Lists the values above the lowest, and the first `ties` that equal it, in place or not. Returns how many.

    Without ids, a value's id is its place.
    """
    kept, ties = 0, tl.cast(ties, tl.int32)
    for start in range(0, length, block):
        index = start + tl.arange(0, block)
        inside = index < length
        some = tl.load(values + index, inside, other=-_INFINITY)
        their_ids = index if ids is None else tl.load(ids + index, inside)

        # One scan counts both kinds, each in its half of an integer.
        higher, tied = some > lowest, inside & (some == lowest)
        marks = higher.to(tl.int32) + (tied.to(tl.int32) << 16)
        counts, total = tl.cumsum(marks, 0), tl.sum(marks)
        wanted = higher | (tied & (counts >> 16 <= ties))
        places = kept + (counts & 0xFFFF) + tl.minimum(counts >> 16, ties) - 1

        tl.debug_barrier()
        tl.store(kept_values + places, some, wanted)
        tl.store(kept_ids + places, their_ids, wanted)
        kept += (total & 0xFFFF) + tl.minimum(total >> 16, ties)
        ties -= tl.minimum(total >> 16, ties)

    tl.debug_barrier()
    return kept
