"""The online softmax of attention, as in FlashAttention, over blocks of BLOCK_N keys.

A query is one head of one token. A masked key adds an exact zero, so a query's result does not depend on the other
queries of its task.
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
    """The layout of an attention task's scratch memory."""

    scores: Floats  # [queries, BLOCK_N]; `update_softmax` turns them into unnormalized probabilities
    queries: Floats  # [queries, stride], already scaled
    acc: Floats  # [queries, stride], the weighted sum of values so far
    row_sum: Floats  # [queries, 16], the sum of probabilities so far, kept by lane
    row_max: Floats  # [queries, 16], the highest score so far, in every lane
    kv_buffer: Floats  # the rest of the scratch memory, for a block's keys and values
    value_size: int
    stride: int  # a whole number of tiles


def state_floats(num_queries: int, stride: int) -> int:
    """Returns the size of a SoftmaxState, without its KV buffer."""
    return num_queries * (BLOCK_N + 2 * stride + 2 * LANES)


@inline
def init_state(scratch: Floats, num_queries: int, value_size: int, stride: int) -> SoftmaxState:
    """Lays a state out in scratch memory, as it is before the first block. The caller fills in the queries."""
    queries = scratch + num_queries * BLOCK_N
    acc = queries + num_queries * stride
    row_sum = acc + num_queries * stride
    row_max = row_sum + num_queries * LANES
    for index in range(0, num_queries * (stride + LANES), LANES):  # This clears `row_sum` too.
        store(acc + index, splat(0.0))
    for query in range(num_queries):
        store(row_max + query * LANES, splat(-math.inf))
    return SoftmaxState(scratch, queries, acc, row_sum, row_max, row_max + num_queries * LANES, value_size, stride)


@inline
def copy_scaled(source: Floats, size: int, scale: float, target: Floats) -> None:
    for index in range(0, size, LANES):
        store(target + index, load(source + index) * splat(scale))


@inline
def update_softmax(state: SoftmaxState, query: int, visible: int) -> None:
    """Turns a query's scores into probabilities, and rescales its sums if the maximum has risen.

    Only the block's first `visible` keys count. The others are masked.
    """
    scores = state.scores + query * BLOCK_N
    if visible < BLOCK_N:
        for key in range(0, BLOCK_N, LANES):
            masked = where_less(lane_indices(), splat(visible - key), load(scores + key), splat(-math.inf))
            store(scores + key, masked)

    row_max = load(state.row_max + query * LANES)
    lane_max = row_max
    for key in range(0, BLOCK_N, LANES):
        lane_max = maximum(lane_max, load(scores + key))
    row_sum = load(state.row_sum + query * LANES)

    if reduce_max(lane_max) > state.row_max[query * LANES]:  # This gets rarer as the context grows.
        old_max = row_max
        row_max = splat(reduce_max(lane_max))
        store(state.row_max + query * LANES, row_max)
        rescale = small_exp(old_max - row_max)
        row_sum = row_sum * rescale
        for index in range(0, state.value_size, LANES):
            acc = state.acc + (query * state.stride + index)
            store(acc, load(acc) * rescale)

    for key in range(0, BLOCK_N, LANES):
        probs = small_exp(load(scores + key) - row_max)
        store(scores + key, probs)
        row_sum = row_sum + probs
    store(state.row_sum + query * LANES, row_sum)


@inline
def write_output(state: SoftmaxState, query: int, out: Floats) -> None:
    """Writes a query's attention output, which is `acc / row_sum`."""
    row_sum = splat(reduce_sum(load(state.row_sum + query * LANES)))
    for index in range(0, state.value_size, LANES):
        store(out + index, load(state.acc + (query * state.stride + index)) / row_sum)
