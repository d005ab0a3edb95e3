"""The online softmax of attention, as in FlashAttention, over blocks of BLOCK_N keys.

A query is one head of one token. A masked key adds an exact zero, so a query's result does not depend on the other
queries of its task. The maximum that scores are taken relative to rises only when one exceeds it by _MAX_EXCESS. That
is as accurate, and spares nearly every block a reduction across lanes and a mispredicted branch.
"""

import math
from typing import Any, NamedTuple

from numba import types

from pd.backends.cpu.jit import Floats, inline, primitive
from pd.backends.cpu.tiles import TILE_COLUMNS, emit_dot, emit_to_pairs
from pd.backends.cpu.vectors import (
    LANES,
    VECTOR,
    WORD,
    WORDS,
    Vector,
    any_less,
    emit_store,
    lane_indices,
    load,
    lowered,
    maximum,
    reduce_max,
    reduce_sum,
    softmax_exp,
    splat,
    store,
    where_less,
)

BLOCK_N = TILE_COLUMNS

_MAX_EXCESS = 4.0  # by how much a score may exceed `row_max`
_PAIR_OF_ONES = 0x3F803F80  # in bfloat16


class SoftmaxState(NamedTuple):
    """The layout of an attention task's scratch memory."""

    scores: Floats  # [queries, BLOCK_N]; `update_softmax` turns them into unnormalized probabilities
    queries: Floats  # [queries, stride], already scaled
    acc: Floats  # [queries, stride], the weighted sum of values so far
    row_sum: Floats  # [queries, 16], the sum of probabilities so far, kept by lane
    row_max: Floats  # [queries, 16], within _MAX_EXCESS of the highest score so far, in every lane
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


@primitive
def _store_probs(typing: Any, probs: Any, first: Any, second: Any, row_sum: Any) -> Any:
    """Stores 32 probabilities as float32 or bfloat16, and returns `row_sum` plus the values that were stored."""

    def emit_float32(builder: Any, address: Any, low: Any, high: Any, total: Any) -> Any:
        emit_store(builder, address, low)
        emit_store(builder, builder.gep(address, [WORD(LANES)]), high)
        return builder.fadd(total, builder.fadd(low, high))

    def emit_bfloat16(builder: Any, address: Any, low: Any, high: Any, total: Any) -> Any:
        pairs = emit_to_pairs(builder, low, high)
        emit_store(builder, address, pairs)
        return emit_dot(builder, pairs, WORDS([_PAIR_OF_ONES] * LANES), total)

    emit = emit_bfloat16 if probs.dtype == types.uint16 else emit_float32
    return lowered(VECTOR(probs, VECTOR, VECTOR, VECTOR), emit)


@inline
def _raise_row_max(state: SoftmaxState, query: int, new_max: Vector) -> None:
    rescale = softmax_exp(load(state.row_max + query * LANES) - new_max)
    store(state.row_max + query * LANES, new_max)
    store(state.row_sum + query * LANES, load(state.row_sum + query * LANES) * rescale)
    for index in range(0, state.value_size, LANES):
        acc = state.acc + (query * state.stride + index)
        store(acc, load(acc) * rescale)


@inline
def scores_to_probs(state: SoftmaxState, query: int, visible: int, scores: Floats, probs: Floats) -> None:
    """Turns a query's scores into probabilities, and rescales its sums if the maximum has risen by much.

    Only the block's first `visible` keys count. The others are masked. `probs` is float32 or bfloat16, and may have
    the address of `scores`.
    """
    if visible < BLOCK_N:
        for key in range(0, BLOCK_N, LANES):
            masked = where_less(lane_indices(), splat(visible - key), load(scores + key), splat(-math.inf))
            store(scores + key, masked)

    lane_max = load(scores)
    for key in range(LANES, BLOCK_N, LANES):
        lane_max = maximum(lane_max, load(scores + key))
    if any_less(load(state.row_max + query * LANES) + splat(_MAX_EXCESS), lane_max):
        _raise_row_max(state, query, splat(reduce_max(lane_max)))

    row_max = load(state.row_max + query * LANES)
    row_sum = load(state.row_sum + query * LANES)
    for key in range(0, BLOCK_N, 2 * LANES):
        first = softmax_exp(load(scores + key) - row_max)
        second = softmax_exp(load(scores + (key + LANES)) - row_max)
        row_sum = _store_probs(probs + key, first, second, row_sum)
    store(state.row_sum + query * LANES, row_sum)


@inline
def update_softmax(state: SoftmaxState, query: int, visible: int) -> None:
    """Turns a query's row of `state.scores` into float32 probabilities, of which the first `visible` count."""
    scores = state.scores + query * BLOCK_N
    scores_to_probs(state, query, visible, scores, scores)


@inline
def write_output(state: SoftmaxState, query: int, out: Floats) -> None:
    """Writes a query's attention output, which is `acc / row_sum`."""
    row_sum = splat(reduce_sum(load(state.row_sum + query * LANES)))
    for index in range(0, state.value_size, LANES):
        store(out + index, load(state.acc + (query * state.stride + index)) / row_sum)
