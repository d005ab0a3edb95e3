"""The indexer of sparse attention, which selects the positions that each token attends to.

A task is a run of one sequence's tokens, which share each transposed block of keys. A token's scores do not depend on
the other tokens of its task.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from pd.backends.base import Batch
from pd.backends.cpu.jit import Floats, Ints, Pointer, inline, retype
from pd.backends.cpu.kernel_graph import KernelCall
from pd.backends.cpu.launcher import CpuKernelLauncher, pointer, with_stride
from pd.backends.cpu.mla import MIN_LONG_ROWS, to_panels
from pd.backends.cpu.packing import padded
from pd.backends.cpu.softmax import BLOCK_N
from pd.backends.cpu.tiles import TILE_ROWS, TRANSPOSED_ROWS, Panels, tile_matmul
from pd.backends.cpu.vectors import LANES, fma, load, maximum, splat, store

_MAX_TASK_TOKENS = 8
_MAX_TASK_SCORES = 2**20  # A task takes fewer tokens if theirs could be more than this, but at least one.


class IndexerArgs(NamedTuple):
    queries: Floats  # [tokens, num_heads * head_size]
    query_stride: int
    weights: Floats  # [tokens, num_heads]
    weight_stride: int
    keys: Floats  # [pages, 1, page_tokens, head_size]
    page_stride: int
    topk_indices: Ints  # [tokens, top_k], the output
    top_k: int
    page_table: Ints
    page_table_stride: int
    positions: Ints
    seq_ids: Ints
    query_start_loc: Ints
    page_tokens: int
    head_size: int
    num_heads: int
    task_tokens: int  # in a long sequence
    score_stride: int  # the longest context, rounded up to whole blocks


def indexer_topk(
    ops: CpuKernelLauncher, queries: Tensor, weights: Tensor, keys: Tensor, batch: Batch, top_k: int
) -> Tensor:
    _, _, page_tokens, head_size = keys.shape
    assert page_tokens % TRANSPOSED_ROWS == 0
    topk_indices = ops.empty(len(queries), top_k, torch.int32)
    score_stride = padded(batch.page_table.shape[1] * page_tokens)
    args = IndexerArgs(
        *with_stride(queries),
        *with_stride(weights),
        *with_stride(keys),
        *with_stride(topk_indices),
        *with_stride(batch.page_table),
        positions=pointer(batch.positions),
        seq_ids=pointer(batch.seq_ids),
        query_start_loc=pointer(batch.query_start_loc),
        page_tokens=page_tokens,
        head_size=head_size,
        num_heads=weights.shape[1],
        task_tokens=max(1, min(_MAX_TASK_TOKENS, _MAX_TASK_SCORES // score_stride)),
        score_stride=score_stride,
    )
    # Scratch memory holds a block's keys as panels, one tile of their products, and then each token's scores.
    scratch = (head_size + TILE_ROWS) * BLOCK_N + args.task_tokens * score_stride
    ops.launch(KernelCall(_indexer_topk, args, task_rows=1, scratch_floats=scratch), len(queries))
    return topk_indices


@inline
def _load_keys(args: IndexerArgs, seq: int, start: int, num_keys: int, scratch: Floats) -> None:
    """Converts a block's keys to float32 panels."""
    pages = args.page_table + seq * args.page_table_stride
    head_size = args.head_size
    for key in range(0, num_keys, TRANSPOSED_ROWS):
        page_index, within_page = divmod(start + key, args.page_tokens)
        rows = args.keys + (pages[page_index] * args.page_stride + within_page * head_size)
        panel, column = divmod(key, LANES)
        to_panels(rows, head_size, TRANSPOSED_ROWS, head_size, scratch + (panel * head_size * LANES + column))


@inline
def _score_block(args: IndexerArgs, row: int, scratch: Floats, scores: Floats) -> None:
    """Writes a token's `weights @ relu(queries @ key)` for each key of the loaded block."""
    head_size = args.head_size
    keys = Panels(scratch, head_size, LANES, head_size * LANES)
    products = scratch + head_size * BLOCK_N  # [TILE_ROWS, BLOCK_N]
    for key in range(0, BLOCK_N, LANES):
        store(scores + key, splat(0.0))
    for first_head in range(0, args.num_heads, TILE_ROWS):
        num_heads = min(TILE_ROWS, args.num_heads - first_head)
        queries = args.queries + (row * args.query_stride + first_head * head_size)
        tile_matmul(num_heads, queries, head_size, keys, products, BLOCK_N, False)
        for head in range(num_heads):
            weight = splat(args.weights[row * args.weight_stride + first_head + head])
            for key in range(0, BLOCK_N, LANES):
                relu = maximum(load(products + (head * BLOCK_N + key)), splat(0.0))
                store(scores + key, fma(weight, relu, load(scores + key)))


@inline
def _count_at_least(values: Ints, length: int, threshold: int) -> int:
    count = 0
    for index in range(length):
        count += values[index] >= threshold
    return count


@inline
def _select_topk(score_bits: Ints, length: int, topk_indices: Ints, top_k: int) -> None:
    """Writes the positions of the `top_k` highest scores in ascending order, without a sort.

    The scores' bits are overwritten with integers that order as the floats do. Bisection then finds the lowest of
    them that is kept.
    """
    for index in range(length):
        score_bits[index] ^= (score_bits[index] >> 31) & 0x7FFFFFFF
    threshold = -(2**31)
    for bit in range(31, -1, -1):
        if _count_at_least(score_bits, length, threshold + (1 << bit)) >= top_k:
            threshold += 1 << bit

    ties_left = top_k - _count_at_least(score_bits, length, threshold + 1)
    num_kept = 0
    for position in range(length):
        ties_left -= score_bits[position] == threshold
        if score_bits[position] > threshold or (score_bits[position] == threshold and ties_left >= 0):
            topk_indices[num_kept] = position
            num_kept += 1


def _indexer_topk(args_ptr: Pointer[IndexerArgs], row: int, row_end: int, part: int, scratch: Floats) -> None:
    """Selects the positions of a run of tokens. A token that sees no more than `top_k` keeps them all.

    It is called for each row, and returns at once unless the row starts a run.
    """
    args = args_ptr[0]
    seq = args.seq_ids[row]
    first_row = args.query_start_loc[seq]
    end_row = args.query_start_loc[seq + 1]
    task_tokens = args.task_tokens if end_row - first_row >= MIN_LONG_ROWS else 1
    if (row - first_row) % task_tokens != 0:
        return

    num_tokens = min(task_tokens, end_row - row)
    position = args.positions[row]
    num_keeping_all = max(0, min(num_tokens, args.top_k - position))
    for token in range(num_keeping_all):
        for index in range(position + token + 1):
            args.topk_indices[(row + token) * args.top_k + index] = index
    if num_keeping_all == num_tokens:
        return

    scores = scratch + (args.head_size + TILE_ROWS) * BLOCK_N
    for start in range(0, position + num_tokens, BLOCK_N):
        _load_keys(args, seq, start, min(BLOCK_N, position + num_tokens - start), scratch)
        for token in range(max(num_keeping_all, start - position), num_tokens):
            _score_block(args, row + token, scratch, scores + (token * args.score_stride + start))

    for token in range(num_keeping_all, num_tokens):
        topk_indices = args.topk_indices + (row + token) * args.top_k
        score_bits = retype(scores + token * args.score_stride, topk_indices)
        _select_topk(score_bits, position + token + 1, topk_indices, args.top_k)
