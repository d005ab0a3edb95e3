"""The running softmax of attention, over blocks of 64 keys. A query is one head of one token.

A masked key adds an exact zero, so a query's result does not depend on the queries that share its task.
"""

import math
from typing import NamedTuple

from pd.backends.cpu.jit import Floats, inline
from pd.backends.cpu.tiles import TILE_COLUMNS
from pd.backends.cpu.vectors import (
    LANES,
    lane_indices,
    load,
    maximum,
    reduce_max,
    reduce_sum,
    small_exp,
    splat,
    store,
    where_less,
)

BLOCK_N = TILE_COLUMNS


class SoftmaxState(NamedTuple):
    """A task's scratch memory."""

    scores: Floats  # [queries, 64]
    queries: Floats  # [queries, stride], scaled
    acc: Floats  # [queries, stride], the weighted values so far
    row_sum: Floats  # [queries, 16], the weights so far, by lane
    row_max: Floats  # [queries, 16], the highest score so far, in every lane
    block: Floats  # the rest, for keys and values
    value_size: int
    stride: int  # a whole number of tiles


def state_floats(queries: int, stride: int) -> int:
    """Without the block."""
    return queries * (BLOCK_N + 2 * stride + 2 * LANES)


@inline
def init_state(scratch: Floats, queries: int, value_size: int, stride: int) -> SoftmaxState:
    scaled = scratch + queries * BLOCK_N
    sums = scaled + queries * stride
    masses = sums + queries * stride
    peaks = masses + queries * LANES
    for index in range(0, queries * (stride + LANES), LANES):
        store(sums + index, splat(0.0))
    for query in range(queries):
        store(peaks + query * LANES, splat(-math.inf))
    return SoftmaxState(scratch, scaled, sums, masses, peaks, peaks + queries * LANES, value_size, stride)


@inline
def copy_scaled(source: Floats, size: int, scale: float, target: Floats) -> None:
    for index in range(0, size, LANES):
        store(target + index, load(source + index) * splat(scale))


@inline
def update_softmax(work: SoftmaxState, query: int, visible: int) -> None:
    """Turns a query's scores into weights, and rescales its sums to the new peak."""
    scores = work.scores + query * BLOCK_N
    if visible < BLOCK_N:
        for key in range(0, BLOCK_N, LANES):
            seen = where_less(lane_indices(), splat(visible - key), load(scores + key), splat(-math.inf))
            store(scores + key, seen)

    peak = highest = load(work.row_max + query * LANES)
    for key in range(0, BLOCK_N, LANES):
        highest = maximum(highest, load(scores + key))
    mass = load(work.row_sum + query * LANES)

    if reduce_max(highest) > work.row_max[query * LANES]:  # Ever more rarely, as the context grows.
        old_peak, peak = peak, splat(reduce_max(highest))
        store(work.row_max + query * LANES, peak)
        shrink = small_exp(old_peak - peak)
        mass = mass * shrink
        for index in range(0, work.value_size, LANES):
            cell = work.acc + (query * work.stride + index)
            store(cell, load(cell) * shrink)

    for key in range(0, BLOCK_N, LANES):
        weights = small_exp(load(scores + key) - peak)
        store(scores + key, weights)
        mass = mass + weights
    store(work.row_sum + query * LANES, mass)


@inline
def write_output(work: SoftmaxState, query: int, target: Floats) -> None:
    mass = splat(reduce_sum(load(work.row_sum + query * LANES)))
    for index in range(0, work.value_size, LANES):
        store(target + index, load(work.acc + (query * work.stride + index)) / mass)
