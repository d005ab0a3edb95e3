"""Multi-head latent attention (MLA), and the indexer that picks the top-k keys for its sparse form.

A program takes one query token, so prefill and decode are the same computation. The token's keys are cut into segments
of _SEGMENT_KEYS, which are assigned round-robin to a fixed number of KV splits, and the splits are merged in ascending
order. All this follows from the order of the keys alone, so the result is batch-invariant.
"""

import math
from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from pd.backends.base import Batch, TensorPair
from pd.backends.cuda.dtypes import TRITON_DTYPES, dot, fp8_as_bytes, load_as, store_rounded
from pd.backends.cuda.launcher import TritonLauncher, ceil_div, next_power_of_2
from pd.backends.cuda.sampling import SCAN_BLOCK, SCAN_WARPS, select_top_k

_SCRATCH_FLOATS = 2**26
"""A batch is launched in slices that need at most this much scratch memory, unless a single token needs more."""

_SEGMENT_KEYS = tl.constexpr(512)
_NUM_KV_SPLITS = tl.constexpr(32)
_NUM_INDEXER_SPLITS = tl.constexpr(64)
_INFINITY = tl.constexpr(math.inf)


def mla_attention(
    ops: TritonLauncher,
    queries: TensorPair,
    caches: TensorPair,
    batch: Batch,
    scale: float,
    topk_indices: Tensor | None = None,
) -> Tensor:
    q_nope, q_rope = queries
    latents, rope_keys = caches
    _, _, page_tokens, latent_dim = latents.shape
    rope_dim = rope_keys.shape[3]
    num_heads = q_nope.shape[1] // latent_dim
    max_keys = batch.page_table.shape[1] * page_tokens if topk_indices is None else topk_indices.shape[1]
    num_splits = min(ceil_div(max_keys, _SEGMENT_KEYS.value), _NUM_KV_SPLITS.value)
    is_short_of_registers = ops.dtype is torch.float32 or (ops.is_amd and latents.dtype is torch.float8_e4m3fn)
    block_n = 16 if is_short_of_registers else 32
    block_h = min(block_n, _dot_block(num_heads))

    out = q_nope.new_empty(q_nope.shape)
    slice_tokens = _tokens_per_slice(len(q_nope), num_heads * num_splits * (latent_dim + 2))
    split_acc = ops.empty(slice_tokens, num_heads, num_splits, latent_dim)
    split_stats = ops.empty(slice_tokens, num_heads, num_splits, 2)
    for first_token, num_tokens in _slices(len(q_nope), slice_tokens):
        _mla_kernel[num_tokens * ceil_div(num_heads, block_h), num_splits](
            *(q_nope, q_nope.stride(0), q_rope, q_rope.stride(0), scale),
            *(fp8_as_bytes(latents), latents.stride(0), fp8_as_bytes(rope_keys), rope_keys.stride(0)),
            *(batch.page_table, batch.page_table.stride(0), batch.positions, batch.seq_ids),
            *(topk_indices, 0 if topk_indices is None else topk_indices.stride(0), max_keys),
            *(split_acc, split_stats, first_token),
            NUM_HEADS=num_heads,
            LATENT_DIM=latent_dim,
            ROPE_DIM=rope_dim,
            PAGE_TOKENS=page_tokens,
            BLOCK_H=block_h,
            BLOCK_N=block_n,
            BLOCK_LATENT=_dot_block(latent_dim),
            BLOCK_ROPE=_dot_block(rope_dim),
            DTYPE=TRITON_DTYPES[ops.dtype],
            num_warps=_num_warps(ops),
            num_stages=2,
            enable_fp_fusion=False,
        )
        _merge_splits_kernel[num_tokens, num_heads](
            *(split_acc, split_stats, num_splits, batch.positions, max_keys, out, first_token),
            LATENT_DIM=latent_dim,
            BLOCK_LATENT=_dot_block(latent_dim),
            enable_fp_fusion=False,
        )
    return out


def _dot_block(size: int) -> int:
    """Returns the smallest side of a `dot` operand that holds this many elements."""
    return max(16, next_power_of_2(size))


def _num_warps(ops: TritonLauncher) -> int:
    """Returns the warps that make 256 threads. With more, each thread would get too few registers."""
    return 4 if ops.is_amd else 8


def _tokens_per_slice(num_tokens: int, floats_per_token: int) -> int:
    return max(1, min(num_tokens, _SCRATCH_FLOATS // floats_per_token))


def _slices(num_tokens: int, slice_tokens: int) -> Iterator[tuple[int, int]]:
    """Yields the first token and the length of each slice of a batch."""
    for first in range(0, num_tokens, slice_tokens):
        yield first, min(slice_tokens, num_tokens - first)


@triton.jit(do_not_specialize=["page_table_stride", "max_keys", "first_token"])
def _mla_kernel(
    q_nope_ptr: tl.tensor,  # [tokens, NUM_HEADS * LATENT_DIM]
    q_nope_stride: tl.tensor,
    q_rope_ptr: tl.tensor,  # [tokens, NUM_HEADS * ROPE_DIM]
    q_rope_stride: tl.tensor,
    scale: tl.tensor,
    latents_ptr: tl.tensor,  # [pages, 1, PAGE_TOKENS, LATENT_DIM]
    latent_page_stride: tl.tensor,
    rope_keys_ptr: tl.tensor,  # [pages, 1, PAGE_TOKENS, ROPE_DIM]
    rope_page_stride: tl.tensor,
    page_table_ptr: tl.tensor,  # [sequences, pages]
    page_table_stride: tl.tensor,
    positions_ptr: tl.tensor,  # [tokens]
    seq_ids_ptr: tl.tensor,  # [tokens]
    topk_ptr: tl.tensor,  # [tokens, max_keys]: the positions that each token sees, or None for all
    topk_stride: tl.tensor,
    max_keys: tl.tensor,
    split_acc_ptr: tl.tensor,  # [tokens of the slice, NUM_HEADS, splits, LATENT_DIM]
    split_stats_ptr: tl.tensor,  # [tokens of the slice, NUM_HEADS, splits, 2]: row_max and row_sum
    first_token: tl.tensor,
    NUM_HEADS: tl.constexpr,
    LATENT_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_LATENT: tl.constexpr,
    BLOCK_ROPE: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    """Runs the online softmax of BLOCK_H heads of one token over one KV split, and stores its state."""
    NUM_HEAD_BLOCKS: tl.constexpr = (NUM_HEADS + BLOCK_H - 1) // BLOCK_H
    slice_token = tl.program_id(0) // NUM_HEAD_BLOCKS
    split = tl.program_id(1)
    token = (first_token + slice_token).to(tl.int64)
    num_keys = tl.minimum(tl.load(positions_ptr + token) + 1, max_keys)
    if split * _SEGMENT_KEYS >= num_keys:
        return

    head = tl.program_id(0) % NUM_HEAD_BLOCKS * BLOCK_H + tl.arange(0, BLOCK_H)
    head_mask = head < NUM_HEADS
    q_nope_ptrs = q_nope_ptr + token * q_nope_stride + head * LATENT_DIM
    q_nope = _load_rows(q_nope_ptrs, head_mask, LATENT_DIM, BLOCK_LATENT, DTYPE)  # [BLOCK_H, BLOCK_LATENT]
    q_rope_ptrs = q_rope_ptr + token * q_rope_stride + head * ROPE_DIM
    q_rope = _load_rows(q_rope_ptrs, head_mask, ROPE_DIM, BLOCK_ROPE, DTYPE)  # [BLOCK_H, BLOCK_ROPE]
    pages_ptr = page_table_ptr + tl.load(seq_ids_ptr + token).to(tl.int64) * page_table_stride

    row_max = tl.full([BLOCK_H], -_INFINITY, tl.float32)
    row_sum = tl.zeros([BLOCK_H], tl.float32)
    acc = tl.zeros([BLOCK_H, BLOCK_LATENT], tl.float32)
    for segment in range(split * _SEGMENT_KEYS, num_keys, _NUM_KV_SPLITS * _SEGMENT_KEYS):
        for start in range(segment, tl.minimum(segment + _SEGMENT_KEYS, num_keys), BLOCK_N):
            offs_n = start + tl.arange(0, BLOCK_N)
            mask = offs_n < num_keys
            position = offs_n if topk_ptr is None else tl.load(topk_ptr + token * topk_stride + offs_n, mask, other=0)
            page = tl.load(pages_ptr + position // PAGE_TOKENS, mask, other=0).to(tl.int64)
            slot = position % PAGE_TOKENS
            latent_ptrs = latents_ptr + page * latent_page_stride + slot * LATENT_DIM
            latent = _load_rows(latent_ptrs, mask, LATENT_DIM, BLOCK_LATENT, DTYPE)  # both key and value
            k_rope_ptrs = rope_keys_ptr + page * rope_page_stride + slot * ROPE_DIM
            k_rope = _load_rows(k_rope_ptrs, mask, ROPE_DIM, BLOCK_ROPE, DTYPE)

            scores = dot(q_nope, tl.trans(latent), dot(q_rope, tl.trans(k_rope), None, DTYPE), DTYPE)
            scores = tl.where(mask[None, :], scores * scale, -_INFINITY)  # [BLOCK_H, BLOCK_N]
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            probs = tl.exp(scores - new_max[:, None])
            rescale = tl.exp(row_max - new_max)
            acc = dot(probs, latent, acc * rescale[:, None], DTYPE)
            row_max = new_max
            row_sum = row_sum * rescale + tl.sum(probs, 1)

    entry = (slice_token * NUM_HEADS + head) * tl.num_programs(1) + split
    dim = tl.arange(0, BLOCK_LATENT)[None, :]
    tl.store(split_acc_ptr + entry[:, None] * LATENT_DIM + dim, acc, head_mask[:, None] & (dim < LATENT_DIM))
    tl.store(split_stats_ptr + 2 * entry, row_max, head_mask)
    tl.store(split_stats_ptr + 2 * entry + 1, row_sum, head_mask)


@triton.jit
def _load_rows(
    row_ptrs: tl.tensor, row_mask: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Loads WIDTH elements from each pointer, as a tile of [rows, BLOCK] that is padded with zeros."""
    column = tl.arange(0, BLOCK)[None, :]
    return load_as(row_ptrs[:, None] + column, row_mask[:, None] & (column < WIDTH), DTYPE)


@triton.jit(do_not_specialize=["num_splits", "max_keys", "first_token"])
def _merge_splits_kernel(
    split_acc_ptr: tl.tensor,
    split_stats_ptr: tl.tensor,
    num_splits: tl.tensor,
    positions_ptr: tl.tensor,
    max_keys: tl.tensor,
    out_ptr: tl.tensor,  # [tokens, heads * LATENT_DIM]
    first_token: tl.tensor,
    LATENT_DIM: tl.constexpr,
    BLOCK_LATENT: tl.constexpr,
) -> None:
    """Merges the KV splits of one head of one token, and writes its result."""
    slice_token = tl.program_id(0)
    head = tl.program_id(1)
    num_heads = tl.num_programs(1)
    token = (first_token + slice_token).to(tl.int64)
    first_entry = (slice_token * num_heads + head) * num_splits
    num_keys = tl.minimum(tl.load(positions_ptr + token) + 1, max_keys)
    dim = tl.arange(0, BLOCK_LATENT)

    row_max = tl.cast(-_INFINITY, tl.float32)
    row_sum = tl.cast(0, tl.float32)
    acc = tl.zeros([BLOCK_LATENT], tl.float32)
    for split in range(tl.minimum(tl.cdiv(num_keys, _SEGMENT_KEYS), num_splits)):
        entry = first_entry + split
        split_max = tl.load(split_stats_ptr + 2 * entry)
        new_max = tl.maximum(row_max, split_max)
        split_scale = tl.exp(split_max - new_max)
        rescale = tl.exp(row_max - new_max)
        acc = acc * rescale + split_scale * tl.load(split_acc_ptr + entry * LATENT_DIM + dim, dim < LATENT_DIM)
        row_max = new_max
        row_sum = row_sum * rescale + split_scale * tl.load(split_stats_ptr + 2 * entry + 1)
    store_rounded(out_ptr + (token * num_heads + head) * LATENT_DIM + dim, acc / row_sum, dim < LATENT_DIM)


def indexer_topk(
    ops: TritonLauncher, queries: Tensor, weights: Tensor, keys: Tensor, batch: Batch, top_k: int
) -> Tensor:
    _, _, page_tokens, head_dim = keys.shape
    num_heads = weights.shape[1]
    num_segments = ceil_div(batch.page_table.shape[1] * page_tokens, _SEGMENT_KEYS.value)
    floats_per_token = 2 * num_segments * _SEGMENT_KEYS.value + SCAN_BLOCK  # the scores, and `select_top_k`'s buffers

    topk_indices = batch.positions.new_empty(len(queries), top_k)
    scratch = ops.empty(_tokens_per_slice(len(queries), floats_per_token), floats_per_token)
    for first_token, num_tokens in _slices(len(queries), len(scratch)):
        _indexer_score_kernel[num_tokens, min(num_segments, _NUM_INDEXER_SPLITS.value)](
            *(queries, queries.stride(0), weights, weights.stride(0), fp8_as_bytes(keys), keys.stride(0)),
            *(batch.page_table, batch.page_table.stride(0), batch.positions, batch.seq_ids),
            *(scratch, floats_per_token, first_token),
            TOP_K=top_k,
            NUM_HEADS=num_heads,
            HEAD_DIM=head_dim,
            PAGE_TOKENS=page_tokens,
            BLOCK_H=_dot_block(num_heads),
            BLOCK_N=32 if ops.dtype is torch.float32 else 128,
            BLOCK_D=_dot_block(head_dim),
            DTYPE=TRITON_DTYPES[ops.dtype],
            num_warps=_num_warps(ops),
            num_stages=2,
            enable_fp_fusion=False,
        )
        _indexer_select_kernel[(num_tokens,)](
            *(scratch, floats_per_token, batch.positions, topk_indices, first_token),
            TOP_K=top_k,
            BLOCK=SCAN_BLOCK,
            num_warps=SCAN_WARPS,
            enable_fp_fusion=False,
        )
    return topk_indices


@triton.jit(do_not_specialize=["page_table_stride", "first_token"])
def _indexer_score_kernel(
    queries_ptr: tl.tensor,  # [tokens, NUM_HEADS * HEAD_DIM]
    query_stride: tl.tensor,
    weights_ptr: tl.tensor,  # [tokens, NUM_HEADS]
    weight_stride: tl.tensor,
    keys_ptr: tl.tensor,  # [pages, 1, PAGE_TOKENS, HEAD_DIM]
    page_stride: tl.tensor,
    page_table_ptr: tl.tensor,
    page_table_stride: tl.tensor,
    positions_ptr: tl.tensor,
    seq_ids_ptr: tl.tensor,
    scratch_ptr: tl.tensor,  # [tokens of the slice, scratch_stride]: each row starts with the score of each position
    scratch_stride: tl.tensor,
    first_token: tl.tensor,
    TOP_K: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    """Scores the keys of one split for one token, as `weights @ relu(queries @ key)`. NaN becomes minus infinity."""
    token = (first_token + tl.program_id(0)).to(tl.int64)
    split = tl.program_id(1)
    num_keys = tl.load(positions_ptr + token) + 1
    if num_keys <= TOP_K or split * _SEGMENT_KEYS >= num_keys:
        return

    head = tl.arange(0, BLOCK_H)
    q_ptrs = queries_ptr + token * query_stride + head * HEAD_DIM
    q = tl.trans(_load_rows(q_ptrs, head < NUM_HEADS, HEAD_DIM, BLOCK_D, DTYPE))  # [BLOCK_D, BLOCK_H]
    head_weights = load_as(weights_ptr + token * weight_stride + head, head < NUM_HEADS)
    pages_ptr = page_table_ptr + tl.load(seq_ids_ptr + token).to(tl.int64) * page_table_stride
    scores_ptr = scratch_ptr + tl.program_id(0) * scratch_stride

    for segment in range(split * _SEGMENT_KEYS, num_keys, _NUM_INDEXER_SPLITS * _SEGMENT_KEYS):
        for start in range(segment, tl.minimum(segment + _SEGMENT_KEYS, num_keys), BLOCK_N):
            position = start + tl.arange(0, BLOCK_N)
            mask = position < num_keys
            page = tl.load(pages_ptr + position // PAGE_TOKENS, mask, other=0).to(tl.int64)
            k_ptrs = keys_ptr + page * page_stride + position % PAGE_TOKENS * HEAD_DIM
            k = _load_rows(k_ptrs, mask, HEAD_DIM, BLOCK_D, DTYPE)  # [BLOCK_N, BLOCK_D]
            scores = tl.sum(tl.maximum(dot(k, q, None, DTYPE), 0.0) * head_weights[None, :], 1)
            tl.store(scores_ptr + position, tl.where(scores == scores, scores, -_INFINITY), mask)


@triton.jit(do_not_specialize=["first_token"])
def _indexer_select_kernel(
    scratch_ptr: tl.tensor,
    scratch_stride: tl.tensor,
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
        scores_ptr = scratch_ptr + tl.program_id(0) * scratch_stride
        ids_ptr = (scores_ptr + num_keys).to(tl.pointer_type(tl.int32))
        select_top_k(scores_ptr, num_keys, TOP_K, scores_ptr, ids_ptr, out_ptr, scores_ptr + 2 * num_keys, BLOCK)
