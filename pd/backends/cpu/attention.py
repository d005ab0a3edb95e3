"""Paged causal attention, with one formula for prefill and decode.

Keys are taken in blocks of BLOCK_N whose boundaries are absolute positions, so chunking cannot change the order of a
sum. A task is one KV head and a run of one sequence's tokens. A query is one head of one token, and all queries of the
task share one read of each block.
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

KEYS_AT_ONCE = TRANSPOSED_ROWS  # Keys that are loaded together must lie in one page.
BLOCK_M = 192  # the queries of a task, rounded down to whole tokens


class PagedAttentionArgs(NamedTuple):
    queries: Floats  # [tokens, heads * head_size]
    query_stride: int
    keys: Floats  # [pages, KV heads, page_tokens, head_size]
    values: Floats  # likewise
    page_stride: int
    page_tokens: int
    head_size: int
    padded_size: int  # the head size, rounded up to whole tiles
    line_size: int  # how many of the KV cache's elements fill a cache line
    group_size: int  # query heads for each KV head
    task_tokens: int
    positions: Ints
    seq_ids: Ints
    query_start_loc: Ints
    page_table: Ints
    page_table_stride: int
    out: Floats  # [tokens, heads * head_size]
    out_stride: int


def paged_attention(ops: CpuKernelLauncher, queries: Tensor, keys: Tensor, values: Tensor, batch: Batch) -> Tensor:
    _, num_kv_heads, page_tokens, head_size = keys.shape
    assert page_tokens % LANES == 0 and keys.stride() == values.stride()
    group_size = queries.shape[1] // (num_kv_heads * head_size)
    out = ops.empty(*queries.shape)
    args = PagedAttentionArgs(
        queries=pointer(queries),
        query_stride=queries.stride(0),
        keys=pointer(keys),
        values=pointer(values),
        page_stride=keys.stride(0),
        page_tokens=page_tokens,
        head_size=head_size,
        padded_size=padded(head_size),
        line_size=64 // keys.itemsize,
        group_size=group_size,
        task_tokens=max(1, BLOCK_M // group_size),
        positions=pointer(batch.positions),
        seq_ids=pointer(batch.seq_ids),
        query_start_loc=pointer(batch.query_start_loc),
        page_table=pointer(batch.page_table),
        page_table_stride=batch.page_table.stride(0),
        out=pointer(out),
        out_stride=out.stride(0),
    )
    # The KV buffer holds a block's keys as [4 panels, head size, 16], and then its values as [BLOCK_N, padded size].
    # The values overwrite the keys, since the L1 cache has no room for both.
    scratch = state_floats(args.task_tokens * group_size, args.padded_size) + BLOCK_N * args.padded_size
    call = KernelCall(_paged_attention, args, task_rows=1, parts=num_kv_heads, scratch_floats=scratch)
    ops.launch(call, len(queries))
    return out


@inline
def _kv_offset(args: PagedAttentionArgs, pages: Ints, kv_head: int, position: int) -> int:
    """Returns where a position's key or value starts in its cache."""
    page_index, within_page = divmod(position, args.page_tokens)
    return pages[page_index] * args.page_stride + (kv_head * args.page_tokens + within_page) * args.head_size


@inline
def _prefetch_rows(args: PagedAttentionArgs, rows: Floats) -> None:
    for index in range(0, KEYS_AT_ONCE * args.head_size, args.line_size):
        prefetch(rows + index)


@inline
def _load_keys(
    args: PagedAttentionArgs, state: SoftmaxState, pages: Ints, kv_head: int, start: int, seq_len: int
) -> None:
    """Converts a block's keys to float32 panels. Slots past the sequence's end may be copied too, and are masked."""
    for key in range(0, min(BLOCK_N, seq_len - start), KEYS_AT_ONCE):
        offset = _kv_offset(args, pages, kv_head, start + key)
        _prefetch_rows(args, args.values + offset)

        panel, column = divmod(key, LANES)
        for index in range(0, args.head_size, LANES):
            lines = state.kv_buffer + ((panel * args.head_size + index) * LANES + column)
            transpose(args.keys + (offset + index), args.head_size, lines)


@inline
def _load_values(
    args: PagedAttentionArgs, state: SoftmaxState, pages: Ints, kv_head: int, start: int, seq_len: int
) -> None:
    """Converts a block's values to float32 rows, and prefetches the next block's keys."""
    for key in range(0, min(BLOCK_N, seq_len - start), KEYS_AT_ONCE):
        offset = _kv_offset(args, pages, kv_head, start + key)
        if start + key + BLOCK_N < seq_len:
            _prefetch_rows(args, args.keys + _kv_offset(args, pages, kv_head, start + key + BLOCK_N))

        for index in range(0, args.head_size, LANES):
            for row in range(KEYS_AT_ONCE):
                value = load(args.values + (offset + row * args.head_size + index))
                store(state.kv_buffer + ((key + row) * args.padded_size + index), value)


@inline
def _score_keys(args: PagedAttentionArgs, state: SoftmaxState, num_queries: int, first_visible: int) -> None:
    """Computes Q @ K.T for the loaded block, and updates the softmax.

    `first_visible` is how many keys the task's first token sees, counted from the block's start.
    """
    stride = args.padded_size
    keys = Panels(state.kv_buffer, args.head_size, LANES, args.head_size * LANES)
    num_masked = max(0, 1 - first_visible) * args.group_size  # queries that see nothing of this block

    for first in range(num_masked, num_queries, TILE_ROWS):
        rows = min(TILE_ROWS, num_queries - first)
        tile_matmul(rows, state.queries + first * stride, stride, keys, state.scores + first * BLOCK_N, BLOCK_N, False)
        for query in range(first, first + rows):
            visible = BLOCK_N if first_visible >= BLOCK_N else first_visible + query // args.group_size
            update_softmax(state, query, visible)


@inline
def _accumulate_values(args: PagedAttentionArgs, state: SoftmaxState, num_queries: int, first_visible: int) -> None:
    """Adds P @ V for the loaded block to the accumulators."""
    stride = args.padded_size
    num_masked = max(0, 1 - first_visible) * args.group_size

    for first in range(num_masked, num_queries, TILE_ROWS):
        rows = min(TILE_ROWS, num_queries - first)
        visible = min(BLOCK_N, first_visible + (first + rows - 1) // args.group_size)
        probs = state.scores + first * BLOCK_N
        for column in range(0, stride, TILE_COLUMNS):
            values = Panels(state.kv_buffer + column, visible, stride, LANES)
            tile_matmul(rows, probs, BLOCK_N, values, state.acc + (first * stride + column), stride, True)


@inline
def _decode_block(
    args: PagedAttentionArgs, state: SoftmaxState, num_queries: int, pages: Ints, kv_head: int, start: int, seq_len: int
) -> None:
    """Attends to one block for a single token, with the same arithmetic as the general path.

    So few queries would not repay converting the block to float32, so the tiles read it in its stored dtype. Memory is
    slower than this arithmetic, so the next block is prefetched in small pieces all the way through.
    """
    head_size = args.head_size
    per_word = args.line_size // LANES  # the cache's elements in four bytes
    visible = min(BLOCK_N, seq_len - start)
    lines = head_size // per_word  # the number of lines in a panel of keys
    prefetch_limit = (seq_len - 1) // LANES * LANES

    # Transpose the keys into panels.
    for key in range(0, visible, KEYS_AT_ONCE):
        if key % LANES == 0:
            upcoming = min(prefetch_limit, start + BLOCK_N + key)
            _prefetch_rows(args, args.keys + _kv_offset(args, pages, kv_head, upcoming))
        rows = args.keys + _kv_offset(args, pages, kv_head, start + key)
        panel, column = divmod(key, LANES)
        for line in range(0, lines, 8):
            panel_lines = state.kv_buffer + ((panel * lines + line) * LANES + column)
            transpose_words(rows + line * per_word, head_size, panel_lines)

    # Q @ K.T, a quarter of the head at a time, with a prefetch before each.
    for quarter in range(4):
        upcoming = min(prefetch_limit, start + BLOCK_N + quarter * LANES) + KEYS_AT_ONCE
        _prefetch_rows(args, args.keys + _kv_offset(args, pages, kv_head, upcoming))
        line = quarter * lines // 4
        first_line = retype(state.kv_buffer + line * LANES, args.keys)
        keys = Panels(first_line, lines // 4, args.line_size, lines * args.line_size)
        for first in range(0, num_queries, TILE_ROWS):
            queries = state.queries + (first * head_size + line * per_word)
            scores = state.scores + first * BLOCK_N
            tile_matmul(min(TILE_ROWS, num_queries - first), queries, head_size, keys, scores, BLOCK_N, quarter > 0)
    for query in range(num_queries):
        update_softmax(state, query, visible)

    # P @ V, straight from the cache.
    for key in range(0, visible, LANES):
        offset = _kv_offset(args, pages, kv_head, start + key)
        prefetch_offset = _kv_offset(args, pages, kv_head, min(prefetch_limit, start + BLOCK_N + key)) - offset
        for column in range(0, head_size, TILE_COLUMNS):
            values = PlainRows(args.values + (offset + column), min(LANES, visible - key), head_size, prefetch_offset)
            for first in range(0, num_queries, TILE_ROWS):
                probs = state.scores + (first * BLOCK_N + key)
                acc = state.acc + (first * head_size + column)
                tile_matmul(min(TILE_ROWS, num_queries - first), probs, BLOCK_N, values, acc, head_size, True)


def _paged_attention(
    args_ptr: Pointer[PagedAttentionArgs], row: int, row_end: int, kv_head: int, scratch: Floats
) -> None:
    """Computes attention for one KV head and a run of tokens.

    It is called for each row, and returns at once unless the row starts a run.
    """
    args = args_ptr[0]
    seq = args.seq_ids[row]
    if (row - args.query_start_loc[seq]) % args.task_tokens != 0:
        return

    num_tokens = min(args.task_tokens, args.query_start_loc[seq + 1] - row)
    num_queries = num_tokens * args.group_size
    position = args.positions[row]
    pages = args.page_table + seq * args.page_table_stride
    state = init_state(scratch, num_queries, args.head_size, args.padded_size)

    for query in range(num_queries):
        token, head_in_group = divmod(query, args.group_size)
        column = (kv_head * args.group_size + head_in_group) * args.head_size
        source = args.queries + ((row + token) * args.query_stride + column)
        copy_scaled(source, args.head_size, 1 / math.sqrt(args.head_size), state.queries + query * state.stride)

    for start in range(0, position + num_tokens, BLOCK_N):
        if num_tokens == 1 and args.head_size == args.padded_size:
            _decode_block(args, state, num_queries, pages, kv_head, start, position + 1)
            continue
        _load_keys(args, state, pages, kv_head, start, position + num_tokens)
        _score_keys(args, state, num_queries, position + 1 - start)
        _load_values(args, state, pages, kv_head, start, position + num_tokens)
        _accumulate_values(args, state, num_queries, position + 1 - start)

    for query in range(num_queries):
        token, head_in_group = divmod(query, args.group_size)
        column = (kv_head * args.group_size + head_in_group) * args.head_size
        write_output(state, query, args.out + ((row + token) * args.out_stride + column))
