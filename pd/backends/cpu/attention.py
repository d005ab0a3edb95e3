"""Paged causal attention, with one formula for prefill and decode.

Keys are taken in blocks of BLOCK_N whose boundaries are absolute positions, so chunking cannot change the order of a
sum. A task is one KV head and a run of one sequence's tokens. A query is one head of one token, and all queries of the
task share one read of each block.

With AVX512-BF16 and a bfloat16 cache, queries and probabilities are rounded to bfloat16 before they are multiplied, as
on a GPU. Scores and all sums are float32. `attention_tiles` has the matmuls.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pd.backends.base import Batch
from pd.backends.cpu.attention_tiles import (
    CACHE_LINE_BYTES,
    add_cached_values,
    pack_keys,
    pack_values,
    score_cached_keys,
)
from pd.backends.cpu.jit import Floats, Ints, Pointer, inline, retype, routine
from pd.backends.cpu.kernel_graph import KernelCall
from pd.backends.cpu.launcher import CpuKernelLauncher, pointer
from pd.backends.cpu.packed_tiles import Rows, packed_matmul
from pd.backends.cpu.packing import padded
from pd.backends.cpu.softmax import (
    BLOCK_N,
    SoftmaxState,
    copy_scaled,
    init_state,
    scores_to_probs,
    state_floats,
    write_output,
)
from pd.backends.cpu.tiles import TILE_COLUMNS, TILE_ROWS
from pd.backends.cpu.vectors import LANES, prefetch

BLOCK_M = 192  # the queries of a task, rounded down to whole tokens
SLICE_M = 4 * TILE_ROWS  # the queries whose scores are held at once, so that they stay in the L1 cache
MAX_UNPACKED_QUERIES = 2 * TILE_ROWS


class PagedAttentionArgs(NamedTuple):
    queries: Floats  # [tokens, heads * head_size]
    query_stride: int
    keys: Floats  # [pages, KV heads, page_tokens, head_size]
    values: Floats  # likewise
    page_stride: int
    page_shift: int  # log2(page_tokens)
    head_size: int
    padded_size: int  # the head size, rounded up to whole tiles
    cache_line_size: int  # how many of the KV cache's elements fill a cache line
    operand: Floats  # null; its type is that of the matmuls' operands
    word_shift: int  # log2 of the operands in a word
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
    assert page_tokens >= LANES and page_tokens.bit_count() == 1 and keys.stride() == values.stride()
    group_size = queries.shape[1] // (num_kv_heads * head_size)
    is_paired = ops.uses_bfloat16_dot and keys.dtype is torch.bfloat16
    out = ops.empty(*queries.shape)
    args = PagedAttentionArgs(
        queries=pointer(queries),
        query_stride=queries.stride(0),
        keys=pointer(keys),
        values=pointer(values),
        page_stride=keys.stride(0),
        page_shift=page_tokens.bit_length() - 1,
        head_size=head_size,
        padded_size=padded(head_size),
        cache_line_size=CACHE_LINE_BYTES // keys.itemsize,
        operand=pointer(None, torch.bfloat16 if is_paired else torch.float32),
        word_shift=int(is_paired),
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
    scratch = state_floats(args.task_tokens * group_size, args.padded_size) + 2 * BLOCK_N * args.padded_size
    call = KernelCall(_paged_attention, args, task_rows=1, parts=num_kv_heads, scratch_floats=scratch)
    ops.launch(call, len(queries))
    return out


class _Task(NamedTuple):
    pages: Ints  # the sequence's row of the page table
    kv_head: int
    position: int  # of the first token
    seq_len: int  # up to and including the last token
    num_queries: int


class _Slice(NamedTuple):
    """Some of a task's queries against one block. Their scores lie at the start of the state's."""

    start: int  # the block's first position
    first: int
    end: int


@inline
def _kv_offset(args: PagedAttentionArgs, task: _Task, position: int) -> int:
    """Returns where a position's key or value starts in its cache."""
    page_index = position >> args.page_shift
    row = ((task.kv_head - page_index) << args.page_shift) + position
    return task.pages[page_index] * args.page_stride + row * args.head_size


@inline
def _panel_offset(args: PagedAttentionArgs, task: _Task, position: int) -> int:
    """Returns where the 16 keys or values from this position start, or the task's last ones if it ends before."""
    return _kv_offset(args, task, min(position, (task.seq_len - 1) & -LANES))


@inline
def _prefetch_rows(args: PagedAttentionArgs, task: _Task, cache: Floats, start: int, end: int) -> None:
    """Prefetches the keys or values of those of these positions that the task has, 16 at a time."""
    for position in range(start, min(end, task.seq_len), LANES):
        rows = cache + _kv_offset(args, task, position)
        for index in range(0, LANES * args.head_size, args.cache_line_size):
            prefetch(rows + index)


@inline
def _update_softmax(args: PagedAttentionArgs, task: _Task, state: SoftmaxState, part: _Slice) -> None:
    """Replaces the slice's scores by probabilities."""
    first_visible = task.position + 1 - part.start
    for query in range(part.first, part.end):
        visible = BLOCK_N if first_visible >= BLOCK_N else first_visible + query // args.group_size
        scores = state.scores + (query - part.first) * BLOCK_N
        scores_to_probs(state, query, visible, scores, retype(scores, args.operand))


@inline
def _pack_keys(args: PagedAttentionArgs, task: _Task, start: int, keys: Floats) -> None:
    """Packs a block's keys. Slots past the sequence's end may be copied too, and are masked."""
    for key in range(0, min(BLOCK_N, task.seq_len - start), LANES):
        pack_keys(args.keys + _kv_offset(args, task, start + key), args.head_size, retype(keys + key, args.operand))


@inline
def _pack_values(args: PagedAttentionArgs, task: _Task, start: int, values: Floats) -> None:
    """Packs a block's values, as one matrix for each 64 columns."""
    for key in range(0, min(BLOCK_N, task.seq_len - start), LANES):
        offset = _kv_offset(args, task, start + key)
        count = min(LANES, task.seq_len - start - key)
        for column in range(0, args.head_size, LANES):
            within_tile = column % TILE_COLUMNS
            line = (column - within_tile + key) >> args.word_shift
            packed = retype(values + (line * TILE_COLUMNS + within_tile), args.operand)
            pack_values(args.values + (offset + column), args.head_size, count, packed)


@inline
def _score_keys(args: PagedAttentionArgs, task: _Task, state: SoftmaxState, part: _Slice, keys: Floats) -> None:
    """Computes Q @ K.T. Each tile prefetches 16 keys of the next block."""
    lines = args.head_size >> args.word_shift
    upcoming = part.start + BLOCK_N
    for query in range(part.first, part.end, TILE_ROWS):
        queries = Rows(retype(state.queries + query * state.stride, args.operand), state.stride)
        scores = Rows(state.scores + (query - part.first) * BLOCK_N, BLOCK_N)
        upcoming_keys = args.keys + _panel_offset(args, task, upcoming)
        packed_matmul(min(TILE_ROWS, part.end - query), queries, keys, lines, scores, False, upcoming_keys)
        upcoming += LANES
    _prefetch_rows(args, task, args.keys, upcoming, part.start + 2 * BLOCK_N)


@inline
def _accumulate_values(
    args: PagedAttentionArgs, task: _Task, state: SoftmaxState, part: _Slice, values: Floats
) -> None:
    """Adds P @ V to the accumulators. Each tile prefetches 16 values of the next block."""
    visible = min(BLOCK_N, task.position + 1 - part.start + (part.end - 1) // args.group_size)
    lines = ((visible - 1) >> args.word_shift) + 1
    for column in range(0, state.stride, TILE_COLUMNS):
        packed = values + (column >> args.word_shift) * BLOCK_N
        upcoming = part.start + BLOCK_N
        for query in range(part.first, part.end, TILE_ROWS):
            probs = Rows(retype(state.scores + (query - part.first) * BLOCK_N, args.operand), BLOCK_N)
            acc = Rows(state.acc + (query * state.stride + column), state.stride)
            upcoming_values = args.values + (_panel_offset(args, task, upcoming) + column * LANES)
            packed_matmul(min(TILE_ROWS, part.end - query), probs, packed, lines, acc, True, upcoming_values)
            upcoming += LANES
    _prefetch_rows(args, task, args.values, upcoming, part.start + 2 * BLOCK_N)


@routine
def _attend_packed(args_ptr: Pointer[PagedAttentionArgs], task: _Task, state: SoftmaxState) -> None:
    """Attends to each block through a packed copy of it."""
    args = args_ptr[0]
    keys = state.kv_buffer
    # A lone slice is done with the keys before it needs the values, so these take their place in the L1 cache.
    values = keys + (0 if task.num_queries <= SLICE_M else (args.head_size >> args.word_shift) * BLOCK_N)

    for start in range(0, task.seq_len, BLOCK_N):
        _pack_keys(args, task, start, keys)
        num_masked = max(0, start - task.position) * args.group_size  # queries that see nothing of this block
        for first in range(num_masked, task.num_queries, SLICE_M):
            part = _Slice(start, first, min(first + SLICE_M, task.num_queries))
            _score_keys(args, task, state, part, keys)
            _update_softmax(args, task, state, part)
            if first == num_masked:
                _pack_values(args, task, start, values)
            _accumulate_values(args, task, state, part, values)


@routine
def _attend_unpacked(args_ptr: Pointer[PagedAttentionArgs], task: _Task, state: SoftmaxState) -> None:
    """Attends to each block straight from the cache, whose heads must be whole tiles.

    Memory is slower than this arithmetic, so each cache line that is read has one prefetch beside it: the keys fetch
    their values, and the values fetch the next block's keys.
    """
    args = args_ptr[0]
    head_size = args.head_size
    num_tiles = (task.num_queries + TILE_ROWS - 1) // TILE_ROWS
    tile_rows = (task.num_queries + num_tiles - 1) // num_tiles

    for start in range(0, task.seq_len, BLOCK_N):
        visible = min(BLOCK_N, task.seq_len - start)
        for key in range(0, visible, LANES):
            offset = _kv_offset(args, task, start + key)
            for tile in range(num_tiles):
                query = tile * tile_rows
                rows = min(tile_rows, task.num_queries - query)
                queries = retype(state.queries + query * head_size, args.operand)
                scores = state.scores + (query * BLOCK_N + key)
                score_cached_keys(rows, queries, args.keys + offset, head_size, scores, args.values + offset)

        _update_softmax(args, task, state, _Slice(start, 0, task.num_queries))

        for key in range(0, visible, LANES):
            values = args.values + _kv_offset(args, task, start + key)
            upcoming = args.keys + _panel_offset(args, task, start + BLOCK_N + key)
            count = min(LANES, visible - key)
            for tile in range(num_tiles):
                query = tile * tile_rows
                rows = min(tile_rows, task.num_queries - query)
                probs = retype(state.scores + query * BLOCK_N, args.operand) + key
                for column in range(0, head_size, TILE_COLUMNS):
                    acc = state.acc + (query * head_size + column)
                    add_cached_values(rows, probs, values + column, head_size, count, acc, upcoming + column)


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
    position = 0 + args.positions[row]  # Adding 0 widens the int32.
    task = _Task(args.page_table + seq * args.page_table_stride, kv_head, position, position + num_tokens, num_queries)
    _prefetch_rows(args, task, args.keys, 0, BLOCK_N)

    state = init_state(scratch, num_queries, args.head_size, args.padded_size)
    for query in range(num_queries):
        token, head_in_group = divmod(query, args.group_size)
        column = (kv_head * args.group_size + head_in_group) * args.head_size
        source = args.queries + ((row + token) * args.query_stride + column)
        target = retype(state.queries + query * state.stride, args.operand)
        copy_scaled(source, args.head_size, 1 / math.sqrt(args.head_size), target)

    if num_queries > MAX_UNPACKED_QUERIES or args.head_size != args.padded_size:
        _attend_packed(args_ptr, task, state)
    else:
        _attend_unpacked(args_ptr, task, state)

    for query in range(num_queries):
        token, head_in_group = divmod(query, args.group_size)
        column = (kv_head * args.group_size + head_in_group) * args.head_size
        write_output(state, query, args.out + ((row + token) * args.out_stride + column))
