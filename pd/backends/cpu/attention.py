"""Paged causal attention, with one formula for prefill and decode.

Keys are taken in blocks of 64 whose borders are absolute positions, with a running softmax. A masked key
adds an exact zero. So a query's result does not depend on the queries that share its task.

A task is one KV head and a run of one sequence's tokens. All query heads of the group read each block once.
"""

import math
from typing import NamedTuple

from pd.backends.cpu.jit import Floats, Ints, Pointer, inline, retype
from pd.backends.cpu.tiles import TILE_COLUMNS, TILE_ROWS, Panels, PlainRows, multiply, transpose, transpose_words
from pd.backends.cpu.vectors import (
    LANES,
    lane_numbers,
    larger,
    largest,
    load,
    prefetch,
    small_exp,
    splat,
    store,
    total,
    where_less,
)

BLOCK_KEYS = TILE_COLUMNS
KEYS_AT_ONCE = 8
"""How many keys are transposed together. They must lie in one page."""

_TASK_QUERIES = 192


class Attend(NamedTuple):
    queries: Floats
    query_stride: int
    keys: Floats
    values: Floats
    page_stride: int
    page_tokens: int
    head_size: int
    padded_size: int  # the head size, rounded up to whole tiles
    line_size: int  # how many of the cache's numbers fill a cache line
    group: int  # query heads for each KV head
    task_tokens: int
    positions: Ints
    owners: Ints
    starts: Ints
    tables: Ints
    table_stride: int
    target: Floats
    target_stride: int


class _Work(NamedTuple):
    """A task's scratch memory. A query is one head of one token."""

    block: Floats  # keys as [4 panels, head size, 16] and then values as [64, padded size]: both would not fit in L1
    scores: Floats  # [queries, 64]
    queries: Floats  # [queries, padded size], scaled
    sums: Floats  # [queries, padded size], the weighted values so far
    masses: Floats  # [queries, 16], the weights so far, by lane
    peaks: Floats  # [queries, 16], the highest score so far, in every lane


def task_tokens(group: int) -> int:
    return max(1, _TASK_QUERIES // group)


def scratch_floats(group: int, padded_size: int) -> int:
    queries = task_tokens(group) * group
    return (padded_size + queries) * BLOCK_KEYS + 2 * queries * (padded_size + LANES)


@inline
def _divide(call: Attend, scratch: Floats, queries: int) -> _Work:
    scores = scratch + BLOCK_KEYS * call.padded_size
    scaled = scores + queries * BLOCK_KEYS
    sums = scaled + queries * call.padded_size
    masses = sums + queries * call.padded_size
    return _Work(scratch, scores, scaled, sums, masses, masses + queries * LANES)


@inline
def _begin(call: Attend, work: _Work, query: int, source: Floats) -> None:
    scale = splat(1 / math.sqrt(call.head_size))
    for index in range(0, call.head_size, LANES):
        store(work.queries + (query * call.padded_size + index), load(source + index) * scale)
    for index in range(0, call.padded_size, LANES):
        store(work.sums + (query * call.padded_size + index), splat(0.0))
    store(work.masses + query * LANES, splat(0.0))
    store(work.peaks + query * LANES, splat(-math.inf))


@inline
def _offset(call: Attend, table: Ints, head: int, position: int) -> int:
    page_index, within = divmod(position, call.page_tokens)
    return table[page_index] * call.page_stride + (head * call.page_tokens + within) * call.head_size


@inline
def _prefetch_rows(call: Attend, rows: Floats) -> None:
    for index in range(0, KEYS_AT_ONCE * call.head_size, call.line_size):
        prefetch(rows + index)


@inline
def _read_keys(call: Attend, work: _Work, table: Ints, head: int, start: int, length: int) -> None:
    """Widens a block's keys into panels. What lies past the sequence's end comes along, and is masked."""
    for key in range(0, min(BLOCK_KEYS, length - start), KEYS_AT_ONCE):
        offset = _offset(call, table, head, start + key)
        _prefetch_rows(call, call.values + offset)

        panel, column = divmod(key, LANES)
        for index in range(0, call.head_size, LANES):
            lines = work.block + ((panel * call.head_size + index) * LANES + column)
            transpose(call.keys + (offset + index), call.head_size, lines)


@inline
def _read_values(call: Attend, work: _Work, table: Ints, head: int, start: int, length: int) -> None:
    for key in range(0, min(BLOCK_KEYS, length - start), KEYS_AT_ONCE):
        offset = _offset(call, table, head, start + key)
        if start + key + BLOCK_KEYS < length:
            _prefetch_rows(call, call.keys + _offset(call, table, head, start + key + BLOCK_KEYS))

        for index in range(0, call.head_size, LANES):
            for row in range(KEYS_AT_ONCE):
                value = load(call.values + (offset + row * call.head_size + index))
                store(work.block + ((key + row) * call.padded_size + index), value)


@inline
def _soften(call: Attend, work: _Work, query: int, scores: Floats, visible: int) -> None:
    """Turns a query's scores into weights, and rescales its sums to the new peak."""
    if visible < BLOCK_KEYS:
        for key in range(0, BLOCK_KEYS, LANES):
            seen = where_less(lane_numbers(), splat(visible - key), load(scores + key), splat(-math.inf))
            store(scores + key, seen)

    peak = highest = load(work.peaks + query * LANES)
    for key in range(0, BLOCK_KEYS, LANES):
        highest = larger(highest, load(scores + key))
    mass = load(work.masses + query * LANES)

    if largest(highest) > work.peaks[query * LANES]:  # Ever more rarely, as the context grows.
        old_peak, peak = peak, splat(largest(highest))
        store(work.peaks + query * LANES, peak)
        shrink = small_exp(old_peak - peak)
        mass = mass * shrink
        for index in range(0, call.head_size, LANES):
            cell = work.sums + (query * call.padded_size + index)
            store(cell, load(cell) * shrink)

    for key in range(0, BLOCK_KEYS, LANES):
        weights = small_exp(load(scores + key) - peak)
        store(scores + key, weights)
        mass = mass + weights
    store(work.masses + query * LANES, mass)


@inline
def _weigh_keys(call: Attend, work: _Work, queries: int, first_visible: int) -> None:
    """`first_visible` is how many keys the first token sees, counted from this block's start."""
    size = call.padded_size
    keys = Panels(work.block, call.head_size, LANES, call.head_size * LANES)
    blind = max(0, 1 - first_visible) * call.group

    for first in range(blind, queries, TILE_ROWS):
        count = min(TILE_ROWS, queries - first)
        multiply(count, work.queries + first * size, size, keys, work.scores + first * BLOCK_KEYS, BLOCK_KEYS, False)
        for query in range(first, first + count):
            visible = BLOCK_KEYS if first_visible >= BLOCK_KEYS else first_visible + query // call.group
            _soften(call, work, query, work.scores + query * BLOCK_KEYS, visible)


@inline
def _add_values(call: Attend, work: _Work, queries: int, first_visible: int) -> None:
    size = call.padded_size
    blind = max(0, 1 - first_visible) * call.group

    for first in range(blind, queries, TILE_ROWS):
        count = min(TILE_ROWS, queries - first)
        visible = min(BLOCK_KEYS, first_visible + (first + count - 1) // call.group)
        weights = work.scores + first * BLOCK_KEYS
        for column in range(0, size, TILE_COLUMNS):
            values = Panels(work.block + column, visible, size, LANES)
            multiply(count, weights, BLOCK_KEYS, values, work.sums + (first * size + column), size, True)


@inline
def _attend_in_place(call: Attend, work: _Work, queries: int, table: Ints, head: int, start: int, length: int) -> None:
    """A block, for one token. So few queries would not repay widening it, so the tiles read it as it is stored.

    Memory is slower than this arithmetic, so the next block is asked for in small pieces all the way through.
    """
    size, per_word, visible = call.head_size, call.line_size // LANES, min(BLOCK_KEYS, length - start)
    lines, last = size // per_word, (length - 1) // LANES * LANES

    for key in range(0, visible, KEYS_AT_ONCE):
        if key % LANES == 0:
            _prefetch_rows(call, call.keys + _offset(call, table, head, min(last, start + BLOCK_KEYS + key)))
        rows, (panel, column) = call.keys + _offset(call, table, head, start + key), divmod(key, LANES)
        for line in range(0, lines, 8):
            transpose_words(rows + line * per_word, size, work.block + ((panel * lines + line) * LANES + column))

    for quarter in range(4):
        ahead = min(last, start + BLOCK_KEYS + quarter * LANES) + KEYS_AT_ONCE
        _prefetch_rows(call, call.keys + _offset(call, table, head, ahead))
        line = quarter * lines // 4
        keys = Panels(retype(work.block + line * LANES, call.keys), lines // 4, call.line_size, lines * call.line_size)
        for first in range(0, queries, TILE_ROWS):
            source, scores = work.queries + (first * size + line * per_word), work.scores + first * BLOCK_KEYS
            multiply(min(TILE_ROWS, queries - first), source, size, keys, scores, BLOCK_KEYS, quarter > 0)
    for query in range(queries):
        _soften(call, work, query, work.scores + query * BLOCK_KEYS, visible)

    for key in range(0, visible, LANES):
        offset = _offset(call, table, head, start + key)
        ahead = _offset(call, table, head, min(last, start + BLOCK_KEYS + key)) - offset
        for column in range(0, size, TILE_COLUMNS):
            values = PlainRows(call.values + (offset + column), min(LANES, visible - key), size, ahead)
            for first in range(0, queries, TILE_ROWS):
                weights, sums = work.scores + (first * BLOCK_KEYS + key), work.sums + (first * size + column)
                multiply(min(TILE_ROWS, queries - first), weights, BLOCK_KEYS, values, sums, size, True)


def attend(arguments: Pointer[Attend], first: int, end: int, head: int, scratch: Floats) -> None:
    """Called for each row. The row that opens a run does the whole run."""
    call = arguments[0]
    owner = call.owners[first]
    if (first - call.starts[owner]) % call.task_tokens != 0:
        return

    tokens = min(call.task_tokens, call.starts[owner + 1] - first)
    queries = tokens * call.group
    position = call.positions[first]
    table = call.tables + owner * call.table_stride
    work = _divide(call, scratch, queries)

    for query in range(queries):
        token, member = divmod(query, call.group)
        column = (head * call.group + member) * call.head_size
        _begin(call, work, query, call.queries + ((first + token) * call.query_stride + column))

    for start in range(0, position + tokens, BLOCK_KEYS):
        if tokens == 1 and call.head_size == call.padded_size:
            _attend_in_place(call, work, queries, table, head, start, position + 1)
            continue
        _read_keys(call, work, table, head, start, position + tokens)
        _weigh_keys(call, work, queries, position + 1 - start)
        _read_values(call, work, table, head, start, position + tokens)
        _add_values(call, work, queries, position + 1 - start)

    for query in range(queries):
        token, member = divmod(query, call.group)
        column = (head * call.group + member) * call.head_size
        target = call.target + ((first + token) * call.target_stride + column)
        mass = splat(total(load(work.masses + query * LANES)))
        for index in range(0, call.head_size, LANES):
            store(target + index, load(work.sums + (query * call.padded_size + index)) / mass)
