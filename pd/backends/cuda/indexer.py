"""The indexer of sparse MLA, which scores every key that a token sees and then selects the best.

A tile has the keys as its rows, and the heads of several tokens of one sequence as its columns, so those tokens read a
key once. A score is a sum over one token's heads, in the same order wherever the token lies in a tile.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pd.backends.base import Batch
from pd.backends.cuda.dtypes import TRITON_DTYPES, dot, load_as
from pd.backends.cuda.formulas import BatchIndex, batch_index
from pd.backends.cuda.launcher import PagedCache, StridedRows, TritonLauncher, ceil_div, paged_cache, strided_rows
from pd.backends.cuda.mla_tiles import cache_rows, dot_block, load_pages, load_rows, wide_program_warps
from pd.backends.cuda.top_k import SCAN_BLOCK, SCAN_WARPS, select_top_k

_SCRATCH_FLOATS = 2**26
"""A batch is launched in slices that need at most this much scratch memory, unless a single token needs more."""

_SCORE_PROGRAMS = 4096  # About how many programs share the keys of a slice's tokens.
_MIN_PROGRAM_KEYS = tl.constexpr(512)


class _IndexerShape(NamedTuple):
    """The compile-time constants of the kernel that scores the keys."""

    TOP_K: tl.constexpr
    NUM_HEADS: tl.constexpr
    HEAD_DIM: tl.constexpr
    PAGE_TOKENS: tl.constexpr
    TILE_TOKENS: tl.constexpr
    BLOCK_H: tl.constexpr  # NUM_HEADS, padded
    BLOCK_N: tl.constexpr  # keys in each iteration
    BLOCK_D: tl.constexpr  # HEAD_DIM, padded
    DTYPE: tl.constexpr


def indexer_topk(
    ops: TritonLauncher, queries: Tensor, weights: Tensor, keys: Tensor, batch: Batch, top_k: int
) -> Tensor:
    _, _, page_tokens, head_dim = keys.shape
    num_tokens, num_heads = weights.shape
    tile_side = 32 if ops.dtype is torch.float32 else 128
    shape = _IndexerShape(
        TOP_K=tl.constexpr(top_k),
        NUM_HEADS=tl.constexpr(num_heads),
        HEAD_DIM=tl.constexpr(head_dim),
        PAGE_TOKENS=tl.constexpr(page_tokens),
        TILE_TOKENS=tl.constexpr(max(1, tile_side // dot_block(num_heads))),
        BLOCK_H=tl.constexpr(dot_block(num_heads)),
        BLOCK_N=tl.constexpr(tile_side),
        BLOCK_D=tl.constexpr(dot_block(head_dim)),
        DTYPE=tl.constexpr(TRITON_DTYPES[ops.dtype]),
    )
    max_splits = ceil_div(batch.page_table.shape[1] * page_tokens, _MIN_PROGRAM_KEYS.value)
    floats_per_token = 2 * max_splits * _MIN_PROGRAM_KEYS.value + SCAN_BLOCK  # the scores, and `select_top_k`'s buffers
    slice_tokens = max(1, min(num_tokens, _SCRATCH_FLOATS // floats_per_token))
    num_splits = min(max_splits, ceil_div(_SCORE_PROGRAMS, slice_tokens))

    topk_indices = ops.empty(num_tokens, top_k, dtype=torch.int32)
    scratch = strided_rows(ops.empty(slice_tokens, floats_per_token, dtype=torch.float32))
    for first_token in range(0, num_tokens, slice_tokens):
        length = min(slice_tokens, num_tokens - first_token)
        ops.launch(
            _indexer_score_kernel,
            (length, num_splits),
            *(strided_rows(queries), strided_rows(weights), paged_cache(keys)),
            *(batch.page_table, batch.page_table.stride(0), batch_index(batch), scratch, first_token, shape),
            num_warps=wide_program_warps(ops),
            num_stages=2 if ops.is_amd else 3,
        )
        ops.launch(
            _indexer_select_kernel,
            (length,),
            *(scratch, batch.positions, topk_indices, first_token),
            TOP_K=top_k,
            BLOCK=SCAN_BLOCK,
            num_warps=SCAN_WARPS,
        )
    return topk_indices


@triton.jit(do_not_specialize=["page_table_stride", "first_token"])
def _indexer_score_kernel(
    queries: StridedRows,  # [tokens, NUM_HEADS * HEAD_DIM]
    weights: StridedRows,  # [tokens, NUM_HEADS]
    keys: PagedCache,
    page_table_ptr: tl.tensor,  # [sequences, pages]
    page_table_stride: tl.tensor,
    batch: BatchIndex,
    scratch: StridedRows,  # a row for each token of the slice, which starts with the score of each position
    first_token: tl.tensor,
    shape: _IndexerShape,
) -> None:
    """Scores a share of the keys for the tile that begins at one token, if any does. NaN becomes minus infinity."""
    tile_start = first_token + tl.program_id(0)
    seq = tl.load(batch.seq_ids + tile_start)
    start = tl.maximum(tl.load(batch.query_start_loc + seq), first_token)
    end = tl.minimum(tl.load(batch.query_start_loc + seq + 1), first_token + tl.num_programs(0))
    tile_tokens = tl.minimum(end - tile_start, shape.TILE_TOKENS)
    num_keys = tl.load(batch.positions + tile_start) + tile_tokens
    num_blocks = (num_keys + shape.BLOCK_N - 1) // shape.BLOCK_N
    program_keys = tl.maximum((num_blocks - 1) // tl.num_programs(1) + 1, _MIN_PROGRAM_KEYS // shape.BLOCK_N)
    program_keys *= shape.BLOCK_N
    first_key = tl.program_id(1) * program_keys
    if ((tile_start - start) % shape.TILE_TOKENS != 0) | (num_keys <= shape.TOP_K) | (first_key >= num_keys):
        return

    column = tl.arange(0, shape.TILE_TOKENS * shape.BLOCK_H)
    token = tile_start.to(tl.int64) + column // shape.BLOCK_H
    head = column % shape.BLOCK_H
    column_mask = (column // shape.BLOCK_H < tile_tokens) & (head < shape.NUM_HEADS)
    q_ptrs = queries.ptr + token * queries.stride + head * shape.HEAD_DIM
    q = tl.trans(load_rows(q_ptrs, column_mask, shape.HEAD_DIM, shape.BLOCK_D, shape.DTYPE))  # [BLOCK_D, columns]
    head_weights = load_as(weights.ptr + token * weights.stride + head, column_mask)
    pages_ptr = page_table_ptr + seq.to(tl.int64) * page_table_stride
    tile_token = tl.arange(0, shape.TILE_TOKENS)[None, :]
    score_ptrs = scratch.ptr + (tl.program_id(0) + tile_token) * scratch.stride

    for block_start in range(first_key, tl.minimum(first_key + program_keys, num_keys), shape.BLOCK_N):
        position = block_start + tl.arange(0, shape.BLOCK_N)
        mask = position < num_keys
        page = load_pages(pages_ptr, position, mask, shape.PAGE_TOKENS)
        k_ptrs = cache_rows(keys, page, position, shape.HEAD_DIM, shape.PAGE_TOKENS)
        k = load_rows(k_ptrs, mask, shape.HEAD_DIM, shape.BLOCK_D, shape.DTYPE)  # [BLOCK_N, BLOCK_D]
        terms = tl.maximum(dot(k, q, None, shape.DTYPE), 0.0) * head_weights[None, :]
        scores = tl.sum(terms.reshape(shape.BLOCK_N, shape.TILE_TOKENS, shape.BLOCK_H), 2)
        scores = tl.where(scores == scores, scores, float("-inf"))
        # The scores of a tile's later positions are not read for its earlier tokens.
        tl.store(score_ptrs + position[:, None], scores, mask[:, None] & (tile_token < tile_tokens))


@triton.jit(do_not_specialize=["first_token"])
def _indexer_select_kernel(
    scratch: StridedRows,
    positions_ptr: tl.tensor,
    topk_ptr: tl.tensor,  # [tokens, TOP_K]
    first_token: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes the positions of one token's TOP_K best keys. A token with no more keys than that sees them all."""
    token = (first_token + tl.program_id(0)).to(tl.int64)
    num_keys = tl.load(positions_ptr + token) + 1
    out_ptr = topk_ptr + token * TOP_K
    if num_keys <= TOP_K:
        for start in range(0, TOP_K, BLOCK):
            position = start + tl.arange(0, BLOCK)
            tl.store(out_ptr + position, position, position < TOP_K)
    else:
        scores_ptr = scratch.ptr + tl.program_id(0) * scratch.stride
        ids_ptr = (scores_ptr + num_keys).to(tl.pointer_type(tl.int32))
        select_top_k(scores_ptr, num_keys, TOP_K, scores_ptr, ids_ptr, out_ptr, scores_ptr + 2 * num_keys, BLOCK)
