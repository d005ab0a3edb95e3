"""Sampling without a sort: top-k and top-p find their lowest logit by bisection."""

import math
from typing import NamedTuple

import numpy as np

from pd.backends.cpu.jit import Floats, Ints, Pointer, inline, routine
from pd.backends.cpu.scalars import log
from pd.backends.cpu.vectors import LANES, load, maximum, reduce_max, reduce_sum, small_exp, splat, store, where_less
from wire.messages import MAX_TOP_LOGPROBS

RESULTS = 1 + MAX_TOP_LOGPROBS
NO_TOKEN = -1
PARAM_FIELDS = 7

_RUN = 16 * LANES
"""Weights are summed in float32 over this many tokens, and those sums in float64."""


class SampleArgs(NamedTuple):
    logits: Floats
    logit_stride: int
    scores: Floats
    score_stride: int
    has_scores: int  # else they are the logits
    vocabulary: int
    draws: Floats  # [rows, 7]: temperature, top-k, top-p, uniform, min-p, top logprobs, a given token
    tokens: Ints  # [rows, RESULTS]: the pick, and then the likeliest tokens
    logprobs: Floats  # [rows, RESULTS]


def scratch_floats(vocabulary: int) -> int:
    return 3 * (vocabulary + _RUN)


@routine
def _weigh(logits: Floats, size: int, peak: float, temperature: float, weights: Floats) -> None:
    for index in range(0, size, LANES):
        store(weights + index, small_exp((load(logits + index) - splat(peak)) * splat(1 / temperature)))


@inline
def _run_mass(weights: Floats, start: int) -> float:
    lanes = splat(0.0)
    for index in range(start, start + _RUN, LANES):
        lanes = lanes + load(weights + index)
    return np.float64(reduce_sum(lanes))


@routine
def _mass(weights: Floats, size: int) -> float:
    mass = 0.0
    for start in range(0, size, _RUN):
        mass += _run_mass(weights, start)
    return mass


@routine
def _amount_from(logits: Floats, size: int, amounts: Floats, threshold: float) -> float:
    """The sum of the amounts of the tokens whose logit is at least the threshold."""
    lanes = splat(0.0)
    for index in range(0, size, LANES):
        lanes = lanes + where_less(load(logits + index), splat(threshold), splat(0.0), load(amounts + index))
    return float(reduce_sum(lanes))


@routine
def _keep_best(logits: Floats, size: int, peak: float, amounts: Floats, goal: float, weights: Floats) -> None:
    """Keeps the fewest likeliest tokens whose amounts reach the goal, and zeroes the others' weights."""
    low = np.float32(peak)
    for token in range(size):
        if weights[token] > 0 and logits[token] < low:
            low = np.float32(logits[token])

    # Tokens from `high` up fall short of the goal. When the two are neighbours, `low` is the last logit kept.
    high = np.float32(peak + max(1.0, abs(peak)))
    middle = np.float32(low / 2 + high / 2)
    while low < middle < high:
        if _amount_from(logits, size, amounts, float(middle)) >= goal:
            low = middle
        else:
            high = middle
        middle = np.float32(low / 2 + high / 2)

    kept = _amount_from(logits, size, amounts, float(high))
    for token in range(size):
        if logits[token] == low and kept < goal:
            kept += amounts[token]
        elif logits[token] <= low:
            weights[token] = 0.0


@inline
def _pick(weights: Floats, size: int, uniform: float) -> int:
    goal, passed, start = uniform * _mass(weights, size), 0.0, 0
    while start + _RUN < size and passed + _run_mass(weights, start) <= goal:
        passed += _run_mass(weights, start)
        start += _RUN

    picked = NO_TOKEN
    for token in range(start, start + _RUN):
        if weights[token] > 0 and passed <= goal:
            picked = token
            passed += weights[token]
    return picked


@routine
def _rank(logits: Floats, size: int, count: int, best: Ints) -> None:
    """Writes the `count` likeliest tokens in order."""
    found = 0
    for start in range(0, size if count else 0, LANES):
        if found == count and reduce_max(load(logits + start)) <= logits[best[count - 1]]:
            continue
        for token in range(start, start + LANES):
            place = found
            while place > 0 and logits[token] > logits[best[place - 1]]:
                if place < count:
                    best[place] = best[place - 1]
                place -= 1
            if place < count:
                best[place] = token
                found = min(found + 1, count)


@inline
def _draw(logits: Floats, size: int, peak: float, draw: Floats, weights: Floats) -> int:
    top_k, top_p, uniform, min_p = draw[1], draw[2], draw[3], draw[4]
    if min_p > 0:
        for index in range(0, size, LANES):
            lanes = load(weights + index)
            store(weights + index, where_less(lanes, splat(min_p), splat(0.0), lanes))
    if top_k > 0:
        ones = weights + size
        for index in range(0, size, LANES):
            store(ones + index, splat(1.0))
        _keep_best(logits, size, peak, ones, top_k, weights)
    if top_p < 1:
        goal = top_p * _amount_from(logits, size, weights, -math.inf)
        _keep_best(logits, size, peak, weights, goal, weights)
    return _pick(weights, size, uniform)


@routine
def _read_row(row: Floats, vocabulary: int, size: int, padded: Floats) -> float:
    """Returns the highest value."""
    for token in range(vocabulary):
        padded[token] = row[token]
    for token in range(vocabulary, size):
        padded[token] = -math.inf

    peaks = splat(-math.inf)
    for index in range(0, size, LANES):
        peaks = maximum(load(padded + index), peaks)
    return np.float64(reduce_max(peaks))


def sample(arguments: Pointer[SampleArgs], row: int, end: int, part: int, scratch: Floats) -> None:
    call = arguments[0]
    size = (call.vocabulary + _RUN - 1) // _RUN * _RUN
    logits, values, weights = call.logits + row * call.logit_stride, scratch, scratch + size
    draw, tokens = call.draws + row * PARAM_FIELDS, call.tokens + row * RESULTS
    tokens[0] = NO_TOKEN

    peak = top_score = _read_row(logits, call.vocabulary, size, values)
    _weigh(values, size, peak, 1.0, weights)
    log_mass = log(_mass(weights, size))
    if math.isnan(log_mass):
        return
    count = int(draw[5])
    _rank(values, size, count, tokens + 1)

    if call.has_scores:
        top_score = _read_row(call.scores + row * call.score_stride, call.vocabulary, size, values)
    if not math.isfinite(top_score):
        return
    if draw[6] != NO_TOKEN:
        tokens[0] = int(draw[6])
    elif draw[0] == 0:
        _rank(values, size, 1, tokens)
    else:
        if call.has_scores or draw[0] != 1:
            _weigh(values, size, top_score, draw[0], weights)
        tokens[0] = _draw(values, size, top_score, draw, weights)

    for index in range(1 + count if tokens[0] != NO_TOKEN else 0):
        call.logprobs[row * RESULTS + index] = logits[tokens[index]] - peak - log_mass
