"""Paged causal attention, with one formula for prefill and decode.

Keys are taken in blocks of 64 whose borders are absolute positions. A task is one KV head and a run of one sequence's
tokens. All query heads of the group read each block once.
"""

import math
from typing import NamedTuple

from torch import Tensor

from pd.backends.base import Batch
from pd.backends.cpu.jit import Floats, Ints, Pointer, inline, retype
from pd.backends.cpu.kernel_graph import KernelCall
from pd.backends.cpu.launcher import CpuKernelLauncher, pointer
from pd.backends.cpu.packing import padded
from pd.backends.cpu.softmax import (
    BLOCK_N,
    SoftmaxState,
    copy_scaled,
    init_state,
    state_floats,
    update_softmax,
    write_output,
)
from pd.backends.cpu.tiles import (
    TILE_COLUMNS,
    TILE_ROWS,
    TRANSPOSED_ROWS,
    Panels,
    PlainRows,
    tile_matmul,
    transpose,
    transpose_words,
)
from pd.backends.cpu.vectors import LANES, load, prefetch, store

KEYS_AT_ONCE = TRANSPOSED_ROWS  # They must lie in one page.
_TASK_QUERIES = 192


class PagedAttentionArgs(NamedTuple):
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


def paged_attention(ops: CpuKernelLauncher, queries: Tensor, keys: Tensor, values: Tensor, batch: Batch) -> Tensor:
    _, kv_heads, page_tokens, head_size = keys.shape
    assert page_tokens % LANES == 0 and keys.stride() == values.stride()
    group = queries.shape[1] // (kv_heads * head_size)
    target = ops.empty(*queries.shape)
    arguments = PagedAttentionArgs(
        queries=pointer(queries),
        query_stride=queries.stride(0),
        keys=pointer(keys),
        values=pointer(values),
        page_stride=keys.stride(0),
        page_tokens=page_tokens,
        head_size=head_size,
        padded_size=padded(head_size),
        line_size=64 // keys.itemsize,
        group=group,
        task_tokens=max(1, _TASK_QUERIES // group),
        positions=pointer(batch.positions),
        owners=pointer(batch.seq_ids),
        starts=pointer(batch.query_start_loc),
        tables=pointer(batch.page_table),
        table_stride=batch.page_table.stride(0),
        target=pointer(target),
        target_stride=target.stride(0),
    )
    # The block holds keys as [4 panels, head size, 16] and then values as [64, padded size]. L1 has no room for both.
    scratch = state_floats(arguments.task_tokens * group, arguments.padded_size) + BLOCK_N * arguments.padded_size
    ops.launch(KernelCall(_attend, arguments, 1, kv_heads, scratch), len(queries))
    return target


@inline
def _offset(call: PagedAttentionArgs, table: Ints, head: int, position: int) -> int:
    page_index, within = divmod(position, call.page_tokens)
    return table[page_index] * call.page_stride + (head * call.page_tokens + within) * call.head_size


@inline
def _prefetch_rows(call: PagedAttentionArgs, rows: Floats) -> None:
    for index in range(0, KEYS_AT_ONCE * call.head_size, call.line_size):
        prefetch(rows + index)


@inline
def _read_keys(call: PagedAttentionArgs, work: SoftmaxState, table: Ints, head: int, start: int, length: int) -> None:
    """Widens a block's keys into panels. What lies past the sequence's end comes along, and is masked."""
    for key in range(0, min(BLOCK_N, length - start), KEYS_AT_ONCE):
        offset = _offset(call, table, head, start + key)
        _prefetch_rows(call, call.values + offset)

        panel, column = divmod(key, LANES)
        for index in range(0, call.head_size, LANES):
            lines = work.block + ((panel * call.head_size + index) * LANES + column)
            transpose(call.keys + (offset + index), call.head_size, lines)


@inline
def _read_values(call: PagedAttentionArgs, work: SoftmaxState, table: Ints, head: int, start: int, length: int) -> None:
    for key in range(0, min(BLOCK_N, length - start), KEYS_AT_ONCE):
        offset = _offset(call, table, head, start + key)
        if start + key + BLOCK_N < length:
            _prefetch_rows(call, call.keys + _offset(call, table, head, start + key + BLOCK_N))

        for index in range(0, call.head_size, LANES):
            for row in range(KEYS_AT_ONCE):
                value = load(call.values + (offset + row * call.head_size + index))
                store(work.block + ((key + row) * call.padded_size + index), value)


@inline
def _weigh_keys(call: PagedAttentionArgs, work: SoftmaxState, queries: int, first_visible: int) -> None:
    """`first_visible` is how many keys the first token sees, counted from this block's start."""
    size = call.padded_size
    keys = Panels(work.block, call.head_size, LANES, call.head_size * LANES)
    blind = max(0, 1 - first_visible) * call.group

    for first in range(blind, queries, TILE_ROWS):
        count = min(TILE_ROWS, queries - first)
        tile_matmul(count, work.queries + first * size, size, keys, work.scores + first * BLOCK_N, BLOCK_N, False)
        for query in range(first, first + count):
            visible = BLOCK_N if first_visible >= BLOCK_N else first_visible + query // call.group
            update_softmax(work, query, visible)


@inline
def _add_values(call: PagedAttentionArgs, work: SoftmaxState, queries: int, first_visible: int) -> None:
    size = call.padded_size
    blind = max(0, 1 - first_visible) * call.group

    for first in range(blind, queries, TILE_ROWS):
        count = min(TILE_ROWS, queries - first)
        visible = min(BLOCK_N, first_visible + (first + count - 1) // call.group)
        weights = work.scores + first * BLOCK_N
        for column in range(0, size, TILE_COLUMNS):
            values = Panels(work.block + column, visible, size, LANES)
            tile_matmul(count, weights, BLOCK_N, values, work.acc + (first * size + column), size, True)


@inline
def _attend_in_place(
    call: PagedAttentionArgs, work: SoftmaxState, queries: int, table: Ints, head: int, start: int, length: int
) -> None:
    """A block, for one token. So few queries would not repay widening it, so the tiles read it as it is stored.

    Memory is slower than this arithmetic, so the next block is asked for in small pieces all the way through.
    """
    size, per_word, visible = call.head_size, call.line_size // LANES, min(BLOCK_N, length - start)
    lines, last = size // per_word, (length - 1) // LANES * LANES

    for key in range(0, visible, KEYS_AT_ONCE):
        if key % LANES == 0:
            _prefetch_rows(call, call.keys + _offset(call, table, head, min(last, start + BLOCK_N + key)))
        rows, (panel, column) = call.keys + _offset(call, table, head, start + key), divmod(key, LANES)
        for line in range(0, lines, 8):
            transpose_words(rows + line * per_word, size, work.block + ((panel * lines + line) * LANES + column))

    for quarter in range(4):
        ahead = min(last, start + BLOCK_N + quarter * LANES) + KEYS_AT_ONCE
        _prefetch_rows(call, call.keys + _offset(call, table, head, ahead))
        line = quarter * lines // 4
        keys = Panels(retype(work.block + line * LANES, call.keys), lines // 4, call.line_size, lines * call.line_size)
        for first in range(0, queries, TILE_ROWS):
            source, scores = work.queries + (first * size + line * per_word), work.scores + first * BLOCK_N
            tile_matmul(min(TILE_ROWS, queries - first), source, size, keys, scores, BLOCK_N, quarter > 0)
    for query in range(queries):
        update_softmax(work, query, visible)

    for key in range(0, visible, LANES):
        offset = _offset(call, table, head, start + key)
        ahead = _offset(call, table, head, min(last, start + BLOCK_N + key)) - offset
        for column in range(0, size, TILE_COLUMNS):
            values = PlainRows(call.values + (offset + column), min(LANES, visible - key), size, ahead)
            for first in range(0, queries, TILE_ROWS):
                weights, sums = work.scores + (first * BLOCK_N + key), work.acc + (first * size + column)
                tile_matmul(min(TILE_ROWS, queries - first), weights, BLOCK_N, values, sums, size, True)


def _attend(arguments: Pointer[PagedAttentionArgs], first: int, end: int, head: int, scratch: Floats) -> None:
    """Called for each row. The row that opens a run does the whole run."""
    call = arguments[0]
    owner = call.owners[first]
    if (first - call.starts[owner]) % call.task_tokens != 0:
        return

    tokens = min(call.task_tokens, call.starts[owner + 1] - first)
    queries = tokens * call.group
    position = call.positions[first]
    table = call.tables + owner * call.table_stride
    work = init_state(scratch, queries, call.head_size, call.padded_size)

    for query in range(queries):
        token, member = divmod(query, call.group)
        column = (head * call.group + member) * call.head_size
        source = call.queries + ((first + token) * call.query_stride + column)
        copy_scaled(source, call.head_size, 1 / math.sqrt(call.head_size), work.queries + query * work.stride)

    for start in range(0, position + tokens, BLOCK_N):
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
        write_output(work, query, call.target + ((first + token) * call.target_stride + column))
