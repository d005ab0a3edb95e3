"""The sampling kernel. It needs no sort: top-k and top-p find the lowest logit that they keep by bisection.

A token's weight is its unnormalized probability, `exp((logit - row_max) / temperature)`. A filter drops a token by
setting its weight to zero.
"""

import math
from typing import NamedTuple

import numpy as np

from pd.backends.cpu.jit import Floats, Ints, Pointer, inline, routine
from pd.backends.cpu.scalars import log
from pd.backends.cpu.vectors import LANES, load, maximum, reduce_max, reduce_sum, small_exp, splat, store, where_less
from pd.core.sampling import NO_TOKEN
from wire.messages import MAX_TOP_LOGPROBS

RESULTS = 1 + MAX_TOP_LOGPROBS

# The columns of a row of sampling parameters.
PARAM_FIELDS = 7
_TEMPERATURE, _TOP_K, _TOP_P, _UNIFORM, _MIN_P, _TOP_LOGPROBS, _TARGET_TOKEN = range(PARAM_FIELDS)

_BLOCK = 16 * LANES
"""Weights are summed in float32 over this many tokens, and those sums in float64."""


class SampleArgs(NamedTuple):
    logits: Floats  # [rows, vocab_size]
    logit_stride: int
    processed_logits: Floats  # [rows, vocab_size]
    processed_stride: int
    has_processed: int  # 0 means that they are the raw logits
    vocab_size: int
    params: Floats  # [rows, PARAM_FIELDS], in float64
    tokens: Ints  # [rows, RESULTS], an output: the sampled token, and then the likeliest tokens
    logprobs: Floats  # [rows, RESULTS], an output: those tokens' logprobs


def scratch_floats(vocab_size: int) -> int:
    """Returns room for three padded rows: the logits, the weights, and a row of 1.0 for top-k to count."""
    return 3 * (vocab_size + _BLOCK)


@routine
def _compute_weights(logits: Floats, size: int, row_max: float, temperature: float, weights: Floats) -> None:
    for index in range(0, size, LANES):
        store(weights + index, small_exp((load(logits + index) - splat(row_max)) * splat(1 / temperature)))


@inline
def _block_sum(weights: Floats, start: int) -> float:
    acc = splat(0.0)
    for index in range(start, start + _BLOCK, LANES):
        acc = acc + load(weights + index)
    return np.float64(reduce_sum(acc))


@routine
def _row_sum(weights: Floats, size: int) -> float:
    row_sum = 0.0
    for start in range(0, size, _BLOCK):
        row_sum += _block_sum(weights, start)
    return row_sum


@routine
def _lane_sum(amounts: Floats, size: int) -> float:
    """Returns the sum of all amounts, added in the same order as in `_split_at`."""
    acc = splat(0.0)
    for index in range(0, size, LANES):
        acc = acc + load(amounts + index)
    return float(reduce_sum(acc))


@inline
def _split_at(logits: Floats, size: int, amounts: Floats, threshold: float) -> tuple[float, float, float]:
    """Returns the sum of the amounts of the tokens at or above a logit, and the nearest logits on either side of it."""
    acc = splat(0.0)
    below = splat(-math.inf)
    minus_above = splat(-math.inf)
    for index in range(0, size, LANES):
        lanes = load(logits + index)
        acc = acc + where_less(lanes, splat(threshold), splat(0.0), load(amounts + index))
        below = maximum(where_less(lanes, splat(threshold), lanes, splat(-math.inf)), below)
        minus_above = maximum(where_less(lanes, splat(threshold), splat(-math.inf), splat(0.0) - lanes), minus_above)
    return float(reduce_sum(acc)), reduce_max(below), -reduce_max(minus_above)


@inline
def _lowest_with_weight(logits: Floats, size: int, weights: Floats) -> float:
    negated = splat(-math.inf)
    for index in range(0, size, LANES):
        lanes = where_less(splat(0.0), load(weights + index), splat(0.0) - load(logits + index), splat(-math.inf))
        negated = maximum(lanes, negated)
    return -float(reduce_max(negated))


@routine
def _keep_top(logits: Floats, size: int, row_max: float, amounts: Floats, goal: float, weights: Floats) -> None:
    """Keeps the fewest likeliest tokens whose amounts reach the goal, and zeroes the others' weights.

    The amounts are ones for top-k, and the weights themselves for top-p. Ties go to the lower id.
    """
    # The lowest logit that is kept lies from `low` to `high`, and both are logits of the row. The amounts of the
    # tokens above `high` add up to `kept`, which falls short of the goal.
    low = np.float32(_lowest_with_weight(logits, size, weights))
    high = np.float32(row_max)
    kept = 0.0
    while low < high:
        middle = np.float32(low / 2 + high / 2)
        total, below, above = _split_at(logits, size, amounts, float(middle if middle > low else high))
        if total >= goal:
            low = np.float32(above)
        else:
            high = np.float32(below)
            kept = total

    for start in range(0, size, LANES):
        lanes = load(logits + start)
        store(weights + start, where_less(lanes, splat(float(low)), splat(0.0), load(weights + start)))
        if reduce_max(where_less(splat(float(low)), lanes, splat(-math.inf), lanes)) < low:
            continue
        for token in range(start, start + LANES):
            if logits[token] == low and kept < goal:
                kept += amounts[token]
            elif logits[token] == low:
                weights[token] = 0.0


@inline
def _invert_cdf(weights: Floats, size: int, uniform: float) -> int:
    """Returns the token at which the cumulative weight passes the fraction `uniform` of the whole."""
    goal = uniform * _row_sum(weights, size)
    cumulative = 0.0
    start = 0
    while start + _BLOCK < size and cumulative + _block_sum(weights, start) <= goal:
        cumulative += _block_sum(weights, start)
        start += _BLOCK

    sampled = NO_TOKEN
    for token in range(start, start + _BLOCK):
        if cumulative > goal:
            break
        sampled = token if weights[token] > 0 else sampled
        cumulative += weights[token]
    return sampled


@routine
def _top_tokens(logits: Floats, size: int, count: int, best: Ints) -> None:
    """Writes the `count` likeliest tokens in order, by insertion into `best`."""
    if count == 0:
        return
    found = 0
    for start in range(0, size, LANES):
        if found == count and reduce_max(load(logits + start)) <= logits[best[count - 1]]:
            continue
        for token in range(start, start + LANES):
            slot = found
            while slot > 0 and logits[token] > logits[best[slot - 1]]:
                if slot < count:
                    best[slot] = best[slot - 1]
                slot -= 1
            if slot < count:
                best[slot] = token
                found = min(found + 1, count)


@inline
def _filter_and_sample(logits: Floats, size: int, row_max: float, params: Floats, weights: Floats) -> int:
    """Applies min-p, top-k and top-p in that order, and samples from the tokens that are left."""
    top_k = params[_TOP_K]
    top_p = params[_TOP_P]
    min_p = params[_MIN_P]
    if min_p > 0:
        for index in range(0, size, LANES):
            lanes = load(weights + index)
            store(weights + index, where_less(lanes, splat(min_p), splat(0.0), lanes))
    if top_k > 0:
        ones = weights + size
        for index in range(0, size, LANES):
            store(ones + index, splat(1.0))
        _keep_top(logits, size, row_max, ones, top_k, weights)
    if top_p < 1:
        goal = top_p * _lane_sum(weights, size)
        _keep_top(logits, size, row_max, weights, goal, weights)
    return _invert_cdf(weights, size, params[_UNIFORM])


@routine
def _load_row(row: Floats, vocab_size: int, size: int, padded: Floats) -> float:
    """Copies a row of logits, pads it to `size` with minus infinity, and returns its maximum."""
    whole = vocab_size // LANES * LANES
    for index in range(0, whole, LANES):
        store(padded + index, load(row + index))
    for token in range(whole, vocab_size):
        padded[token] = row[token]
    for token in range(vocab_size, size):
        padded[token] = -math.inf

    lane_max = splat(-math.inf)
    for index in range(0, size, LANES):
        lane_max = maximum(load(padded + index), lane_max)
    return np.float64(reduce_max(lane_max))


def sample(args_ptr: Pointer[SampleArgs], row: int, row_end: int, part: int, scratch: Floats) -> None:
    """Samples one row's token, and writes its logprobs. The token is NO_TOKEN if the logits are not numbers."""
    args = args_ptr[0]
    size = (args.vocab_size + _BLOCK - 1) // _BLOCK * _BLOCK
    raw_logits = args.logits + row * args.logit_stride
    logits = scratch  # a padded copy: first of the raw logits, and then of the processed ones
    weights = scratch + size
    params = args.params + row * PARAM_FIELDS
    tokens = args.tokens + row * RESULTS
    tokens[0] = NO_TOKEN

    raw_max = _load_row(raw_logits, args.vocab_size, size, logits)
    _compute_weights(logits, size, raw_max, 1.0, weights)
    log_row_sum = log(_row_sum(weights, size))
    if math.isnan(log_row_sum):
        return
    num_top = int(params[_TOP_LOGPROBS])
    _top_tokens(logits, size, num_top, tokens + 1)

    row_max = raw_max
    if args.has_processed:
        row_max = _load_row(args.processed_logits + row * args.processed_stride, args.vocab_size, size, logits)
    if not math.isfinite(row_max):
        return
    temperature = params[_TEMPERATURE]
    if params[_TARGET_TOKEN] != NO_TOKEN:
        tokens[0] = int(params[_TARGET_TOKEN])
    elif temperature == 0:
        _top_tokens(logits, size, 1, tokens)
    else:
        if args.has_processed or temperature != 1:
            _compute_weights(logits, size, row_max, temperature, weights)
        tokens[0] = _filter_and_sample(logits, size, row_max, params, weights)

    if tokens[0] != NO_TOKEN:
        for index in range(1 + num_top):
            args.logprobs[row * RESULTS + index] = raw_logits[tokens[index]] - raw_max - log_row_sum
