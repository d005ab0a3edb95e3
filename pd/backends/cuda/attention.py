"""Batch-invariant paged attention over a ragged batch, with one formula for prefill and decode.

The context is cut into segments of SEGMENT_TOKENS, which are assigned round-robin to NUM_KV_SPLITS KV splits. Each
split has its own online softmax, and a token's splits are merged in ascending order. All this follows from absolute
positions alone, so neither the batch nor the chunking of a prompt changes a bit.

A sequence with a short query, as in decode, has its splits computed in parallel, and another kernel merges them. With
a long query, each program takes a taller tile, and computes and merges the splits in turn. So the scratch memory grows
neither with the context nor with the chunk.

A row of a query tile is one query head of one token, and a tile's rows belong to one sequence and one KV head. Keys
that only the later rows of a tile may see have weight zero for the earlier rows, and leave their sums unchanged.

The two tiles differ only in their number of rows. They take the same blocks of keys through the same matrix
instructions, and every other sum has its order written out here. Each tile has one configuration whatever the batch
holds, and the start-up self-test compares the two.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pd.backends.base import Batch
from pd.backends.cuda.dtypes import TRITON_DTYPES, dot, load_as, store_rounded
from pd.backends.cuda.launcher import (
    PagedCache,
    StridedRows,
    TritonLauncher,
    ceil_div,
    next_power_of_2,
    paged_cache,
    strided_rows,
)
from pd.backends.cuda.row_sums import sum_rows

SEGMENT_TOKENS = tl.constexpr(256)
NUM_KV_SPLITS = tl.constexpr(32)

MAX_SHORT_QUERY = 16
"""The most tokens of a short query. The self-test's sequence is longer, so that it always counts as a long one."""

_ROUND_TOKENS = tl.constexpr(NUM_KV_SPLITS.value * SEGMENT_TOKENS.value)  # from one segment of a split to its next
_INITIAL_MAX = tl.constexpr(-1e30)  # Finite, so that a split in which a row sees no key has weight zero and not NaN.
_SCRATCH_TOKENS = 256  # The scratch memory has room for this many query tokens, or for one of each sequence.
_SPLIT_PROGRAMS = 2048  # About how many programs compute the splits of short queries, in the whole batch.
_MAX_BLOCK_DV = 128  # Two accumulators must fit in registers, so several programs share the values of a wider head.


class _AttentionShape(NamedTuple):
    """The compile-time constants that both tiles share."""

    NUM_KV_HEADS: tl.constexpr
    GROUP_SIZE: tl.constexpr  # query heads for each KV head
    HEAD_DIM: tl.constexpr
    PAGE_TOKENS: tl.constexpr
    SCALE: tl.constexpr  # of the scores, for a softmax that uses exp2
    BLOCK_N: tl.constexpr  # keys in each iteration
    BLOCK_D: tl.constexpr  # HEAD_DIM, padded
    BLOCK_DV: tl.constexpr  # value dimensions of one program
    NUM_DV_BLOCKS: tl.constexpr
    DTYPE: tl.constexpr


class _BatchArrays(NamedTuple):
    """A kernel argument for the parts of a `Batch` that attention reads."""

    positions: Tensor  # [num_tokens]
    seq_ids: Tensor  # [num_tokens]
    query_start_loc: Tensor  # [sequences + 1]
    page_table: Tensor  # [sequences, pages]


class _SplitScratch(NamedTuple):
    """The softmax state of each KV split of the short queries."""

    row_max: Tensor  # [sequences, KV heads, NUM_KV_SPLITS, short_query_len * GROUP_SIZE]
    row_sum: Tensor  # the same
    acc: Tensor  # the same, by HEAD_DIM


def paged_attention(ops: TritonLauncher, queries: Tensor, keys: Tensor, values: Tensor, batch: Batch) -> Tensor:
    _, num_kv_heads, page_tokens, head_dim = keys.shape
    num_tokens = len(queries)
    num_heads = queries.shape[1] // head_dim
    group_size = num_heads // num_kv_heads

    block_d = max(16, next_power_of_2(head_dim))
    block_dv = min(block_d, _MAX_BLOCK_DV)
    short_block_m = 32 if ops.dtype is torch.float32 else 64
    block_n = short_block_m if block_d <= 128 else short_block_m // 2
    num_dv_blocks = ceil_div(head_dim, block_dv)
    shape = _AttentionShape(
        NUM_KV_HEADS=tl.constexpr(num_kv_heads),
        GROUP_SIZE=tl.constexpr(group_size),
        HEAD_DIM=tl.constexpr(head_dim),
        PAGE_TOKENS=tl.constexpr(page_tokens),
        SCALE=tl.constexpr(math.log2(math.e) / math.sqrt(head_dim)),
        BLOCK_N=tl.constexpr(block_n),
        BLOCK_D=tl.constexpr(block_d),
        BLOCK_DV=tl.constexpr(block_dv),
        NUM_DV_BLOCKS=tl.constexpr(num_dv_blocks),
        DTYPE=tl.constexpr(TRITON_DTYPES[ops.dtype]),
    )

    # A query of up to `short_query_len` tokens fits in one tile. `split_programs` programs share its KV splits.
    num_seqs = min(num_tokens, len(batch.query_start_loc) - 1)
    short_query_len = min(num_tokens, MAX_SHORT_QUERY, short_block_m // group_size, max(1, _SCRATCH_TOKENS // num_seqs))
    max_segments = ceil_div(batch.page_table.shape[1] * page_tokens, SEGMENT_TOKENS.value)
    split_programs = min(NUM_KV_SPLITS.value, max(4, _SPLIT_PROGRAMS // (num_seqs * num_kv_heads)), max_segments)
    slots = num_seqs * short_query_len * num_heads * NUM_KV_SPLITS.value
    scratch = _SplitScratch(*(ops.empty(slots, width, dtype=torch.float32) for width in (1, 1, head_dim)))
    out = queries.new_empty(num_tokens, num_heads * head_dim)

    arrays = _BatchArrays(batch.positions, batch.seq_ids, batch.query_start_loc, batch.page_table)
    inputs = strided_rows(queries), paged_cache(keys), paged_cache(values), arrays, batch.page_table.stride(0)
    programs_per_tile = num_kv_heads * num_dv_blocks
    num_stages = min(3, ops.num_stages(block_n * (block_d + block_dv) * ops.dtype.itemsize, programs_per_sm=2))
    if short_query_len:
        ops.launch(
            _short_query_kernel,
            (num_seqs * split_programs * programs_per_tile,),
            *(*inputs, scratch, num_tokens, short_query_len, split_programs, shape),
            BLOCK_M=short_block_m,
            num_stages=num_stages,
        )
        merge_rows = 8
        ops.launch(
            _merge_splits_kernel,
            (num_seqs, ceil_div(short_query_len * num_heads, merge_rows)),
            *(scratch, out, arrays, num_tokens, short_query_len, shape),
            BLOCK_M=merge_rows,
        )
    if num_tokens > short_query_len:
        # One tall tile takes the place of two, and loads their keys once. Small shared memories lack the room for it.
        height = 2 if num_stages == 3 or ops.device.type == "cpu" else 1
        long_block_m = height * short_block_m
        ops.launch(
            _long_query_kernel,
            ((ceil_div(num_tokens * group_size, long_block_m) + num_seqs) * programs_per_tile,),
            *(*inputs, out, num_tokens, short_query_len, shape),
            BLOCK_M=long_block_m,
            num_warps=4 * height,
            num_stages=num_stages,
        )
    return out


@triton.jit(do_not_specialize=["page_table_stride", "num_tokens", "short_query_len", "split_programs"])
def _short_query_kernel(
    queries: StridedRows,  # [num_tokens, heads * HEAD_DIM]
    keys: PagedCache,
    values: PagedCache,
    batch: _BatchArrays,
    page_table_stride: tl.tensor,
    scratch: _SplitScratch,
    num_tokens: tl.tensor,
    short_query_len: tl.tensor,
    split_programs: tl.tensor,
    shape: _AttentionShape,
    BLOCK_M: tl.constexpr,
) -> None:
    """Computes some KV splits of one short query, and writes them to the scratch memory."""
    work, kv_head, offs_dv = _program_coordinates(shape)
    seq = work // split_programs
    first_split = work % split_programs
    if seq > tl.load(batch.seq_ids + num_tokens - 1):
        return
    query_start = tl.load(batch.query_start_loc + seq)
    query_len = tl.load(batch.query_start_loc + seq + 1) - query_start
    if (query_len > short_query_len) | (query_len == 0):
        return
    first_position = tl.load(batch.positions + query_start)
    last_position = first_position + query_len - 1
    if first_split * SEGMENT_TOKENS > last_position:
        return

    row = tl.arange(0, BLOCK_M)
    token = row // shape.GROUP_SIZE
    head = kv_head * shape.GROUP_SIZE + row % shape.GROUP_SIZE
    row_mask = row < query_len * shape.GROUP_SIZE
    q = _load_queries(queries, query_start + token, head, row_mask, shape)
    pages_ptr = batch.page_table + seq.to(tl.int64) * page_table_stride

    for split in range(first_split, tl.minimum(last_position // SEGMENT_TOKENS + 1, NUM_KV_SPLITS), split_programs):
        row_max, row_sum, acc = _empty_softmax(BLOCK_M, shape.BLOCK_DV)
        start = split * SEGMENT_TOKENS
        pages = _load_pages(pages_ptr, start, last_position, shape)
        for _ in range(_count_blocks(split, last_position, shape)):
            next_start = _next_in_split(start, shape)
            next_pages = _load_pages(pages_ptr, next_start, last_position, shape)
            k, v = _load_block(keys, values, pages, start, last_position, kv_head, offs_dv, shape)
            scores = _causal_scores(q, k, start - first_position, token, shape)
            row_max, row_sum, acc = _update_softmax(row_max, row_sum, acc, scores, v, shape)
            start = next_start
            pages = next_pages

        slot = _first_slot(seq, kv_head, split, short_query_len, shape)
        tl.store(scratch.row_max + slot + row, row_max, mask=row_mask)
        tl.store(scratch.row_sum + slot + row, row_sum, mask=row_mask)
        acc_ptrs = scratch.acc + slot * shape.HEAD_DIM + (row[:, None] * shape.HEAD_DIM + offs_dv)
        tl.store(acc_ptrs, acc, mask=row_mask[:, None] & (offs_dv < shape.HEAD_DIM))


@triton.jit(do_not_specialize=["page_table_stride", "num_tokens", "short_query_len"])
def _long_query_kernel(
    queries: StridedRows,  # [num_tokens, heads * HEAD_DIM]
    keys: PagedCache,
    values: PagedCache,
    batch: _BatchArrays,
    page_table_stride: tl.tensor,
    out_ptr: tl.tensor,  # [num_tokens, heads * HEAD_DIM]
    num_tokens: tl.tensor,
    short_query_len: tl.tensor,
    shape: _AttentionShape,
    BLOCK_M: tl.constexpr,
) -> None:
    """Computes one tile of a long query. One loop takes all its KV splits, so the pipeline of loads never drains."""
    work, kv_head, offs_dv = _program_coordinates(shape)
    seq, tile = _find_tile(work, batch, num_tokens, shape.GROUP_SIZE, BLOCK_M)
    if seq > tl.load(batch.seq_ids + num_tokens - 1):
        return
    query_start = tl.load(batch.query_start_loc + seq)
    query_len = tl.load(batch.query_start_loc + seq + 1) - query_start
    if (query_len <= short_query_len) | (tile * BLOCK_M >= query_len * shape.GROUP_SIZE):
        return

    first_token = tile * BLOCK_M // shape.GROUP_SIZE  # within the sequence's query
    last_token = tl.minimum((tile * BLOCK_M + BLOCK_M - 1) // shape.GROUP_SIZE, query_len - 1)
    first_position = tl.load(batch.positions + query_start + first_token)
    last_position = first_position + last_token - first_token
    row = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    token = row // shape.GROUP_SIZE
    head = kv_head * shape.GROUP_SIZE + row % shape.GROUP_SIZE
    q = _load_queries(queries, query_start + token, head, token < query_len, shape)
    pages_ptr = batch.page_table + seq.to(tl.int64) * page_table_stride

    row_max, row_sum, acc = _empty_softmax(BLOCK_M, shape.BLOCK_DV)
    split_max, split_sum, split_acc = _empty_softmax(BLOCK_M, shape.BLOCK_DV)
    start = work * 0
    pages = _load_pages(pages_ptr, start, last_position, shape)
    for _ in range(last_position // shape.BLOCK_N + 1):
        # A split is merged when the next one starts. With the merge at the loop's end, ptxas waits for every wgmma.
        if (start % SEGMENT_TOKENS == 0) & (start > 0) & (start < _ROUND_TOKENS):
            row_max, row_sum, acc = _merge_softmax(row_max, row_sum, acc, split_max, split_sum, split_acc)
            split_max, split_sum, split_acc = _empty_softmax(BLOCK_M, shape.BLOCK_DV)

        next_start = _next_in_split(start, shape)
        next_split = start // SEGMENT_TOKENS % NUM_KV_SPLITS + 1
        next_start = tl.where(next_start > last_position, next_split * SEGMENT_TOKENS, next_start)
        next_pages = _load_pages(pages_ptr, next_start, last_position, shape)
        k, v = _load_block(keys, values, pages, start, last_position, kv_head, offs_dv, shape)
        scores = _causal_scores(q, k, start - first_position, token - first_token, shape)

        split_max, split_sum, split_acc = _update_softmax(split_max, split_sum, split_acc, scores, v, shape)
        start = next_start
        pages = next_pages

    row_max, row_sum, acc = _merge_softmax(row_max, row_sum, acc, split_max, split_sum, split_acc)
    out_row = (query_start + token).to(tl.int64) * shape.NUM_KV_HEADS * shape.GROUP_SIZE + head
    out_mask = (token < query_len)[:, None] & (offs_dv < shape.HEAD_DIM)
    store_rounded(out_ptr + out_row[:, None] * shape.HEAD_DIM + offs_dv, _normalize(acc, row_sum), out_mask)


@triton.jit
def _program_coordinates(shape: _AttentionShape) -> tuple[tl.tensor, ...]:
    """Returns the index of this program's work, its KV head, and its value dimensions as [1, BLOCK_DV]."""
    program = tl.program_id(0) // shape.NUM_DV_BLOCKS
    offs_dv = tl.program_id(0) % shape.NUM_DV_BLOCKS * shape.BLOCK_DV + tl.arange(0, shape.BLOCK_DV)[None, :]
    return program // shape.NUM_KV_HEADS, program % shape.NUM_KV_HEADS, offs_dv


@triton.jit
def _find_tile(
    work: tl.tensor, batch: _BatchArrays, num_tokens: tl.tensor, GROUP_SIZE: tl.constexpr, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Maps a program's work to a sequence and one of its query tiles. The caller must check that they exist.

    Each tile but a sequence's first follows a full tile. That full tile holds exactly one row whose index in the batch
    is a multiple of BLOCK_M, and is found through that row. These tiles are scheduled from last to first, so that those
    with the longest context start first. The sequences' first tiles follow.
    """
    num_later_tiles = (num_tokens * GROUP_SIZE + BLOCK_M - 1) // BLOCK_M
    if work < num_later_tiles:
        row = (num_later_tiles - 1 - work) * BLOCK_M
        seq = tl.load(batch.seq_ids + row // GROUP_SIZE)
        tile = (row - tl.load(batch.query_start_loc + seq) * GROUP_SIZE) // BLOCK_M + 1
    else:
        seq = work - num_later_tiles
        tile = work * 0
    return seq, tile


@triton.jit
def _count_blocks(split: tl.tensor, last_position: tl.tensor, shape: _AttentionShape) -> tl.tensor:
    """Returns the number of blocks of keys in a KV split that is not empty."""
    BLOCKS_PER_SEGMENT: tl.constexpr = SEGMENT_TOKENS // shape.BLOCK_N
    full_rounds = (last_position - split * SEGMENT_TOKENS) // _ROUND_TOKENS
    remainder = (last_position - split * SEGMENT_TOKENS) % _ROUND_TOKENS
    return full_rounds * BLOCKS_PER_SEGMENT + tl.minimum(remainder // shape.BLOCK_N + 1, BLOCKS_PER_SEGMENT)


@triton.jit
def _next_in_split(start: tl.tensor, shape: _AttentionShape) -> tl.tensor:
    """Returns the start of the block of keys that follows the one at `start` in its KV split."""
    end = start + shape.BLOCK_N
    return tl.where(end % SEGMENT_TOKENS == 0, end - SEGMENT_TOKENS + _ROUND_TOKENS, end)


@triton.jit
def _load_queries(
    queries: StridedRows, token: tl.tensor, head: tl.tensor, row_mask: tl.tensor, shape: _AttentionShape
) -> tl.tensor:
    offs_d = tl.arange(0, shape.BLOCK_D)[None, :]
    row_ptrs = queries.ptr + token.to(tl.int64) * queries.stride + head * shape.HEAD_DIM
    return load_as(row_ptrs[:, None] + offs_d, row_mask[:, None] & (offs_d < shape.HEAD_DIM), shape.DTYPE)


@triton.jit
def _load_pages(pages_ptr: tl.tensor, start: tl.tensor, last_position: tl.tensor, shape: _AttentionShape) -> tl.tensor:
    """Returns the page of each key in a block.

    The loops load these one iteration early. Otherwise the compiler spends half the pipeline's stages on them.
    """
    offs_n = tl.arange(0, shape.BLOCK_N)
    first_page_ptr = pages_ptr + start // shape.PAGE_TOKENS
    return tl.load(first_page_ptr + offs_n // shape.PAGE_TOKENS, mask=offs_n <= last_position - start, other=0)


@triton.jit
def _load_block(
    keys: PagedCache,
    values: PagedCache,
    pages: tl.tensor,  # [BLOCK_N]
    start: tl.tensor,
    last_position: tl.tensor,
    kv_head: tl.tensor,
    offs_dv: tl.tensor,  # [1, BLOCK_DV]
    shape: _AttentionShape,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns a block's keys, [BLOCK_N, BLOCK_D], and values, [BLOCK_N, BLOCK_DV]. Past the last one they are zero."""
    offs_n = tl.arange(0, shape.BLOCK_N)[:, None]
    offs_d = tl.arange(0, shape.BLOCK_D)[None, :]
    is_stored = offs_n <= last_position - start
    k_ptrs = _block_pointers(keys, pages, kv_head, offs_d, shape)
    v_ptrs = _block_pointers(values, pages, kv_head, offs_dv, shape)
    k = load_as(k_ptrs, is_stored & (offs_d < shape.HEAD_DIM), shape.DTYPE)
    v = load_as(v_ptrs, is_stored & (offs_dv < shape.HEAD_DIM), shape.DTYPE)
    return k, v


@triton.jit
def _block_pointers(
    cache: PagedCache, pages: tl.tensor, kv_head: tl.tensor, offs_d: tl.tensor, shape: _AttentionShape
) -> tl.tensor:
    tl.static_assert(shape.BLOCK_N % shape.PAGE_TOKENS == 0)
    slot = tl.arange(0, shape.BLOCK_N)[:, None] % shape.PAGE_TOKENS
    in_page = kv_head * cache.head_stride + slot * shape.HEAD_DIM + offs_d

    # With unsigned 32-bit factors, the 64-bit product is one instruction and not four.
    page_start = pages.to(tl.uint32).to(tl.int64) * tl.cast(cache.page_stride, tl.uint32).to(tl.int64)
    return cache.ptr + in_page + page_start[:, None]


@triton.jit
def _causal_scores(
    q: tl.tensor,  # [BLOCK_M, BLOCK_D]
    k: tl.tensor,  # [BLOCK_N, BLOCK_D]
    key_offset: tl.tensor,  # the position of the block's first key, less that of the tile's first token
    token_offset: tl.tensor,  # [BLOCK_M]: the same for each row's token
    shape: _AttentionShape,
) -> tl.tensor:
    """Returns a block's unscaled scores, [BLOCK_M, BLOCK_N]. A block before the diagonal skips the causal mask."""
    scores = dot(q, tl.trans(k), None, shape.DTYPE)
    if key_offset + shape.BLOCK_N > 1:
        is_visible = tl.arange(0, shape.BLOCK_N)[None, :] <= (token_offset - key_offset)[:, None]
        scores = tl.where(is_visible, scores, float("-inf"))
    return scores


@triton.jit
def _update_softmax(
    row_max: tl.tensor, row_sum: tl.tensor, acc: tl.tensor, scores: tl.tensor, v: tl.tensor, shape: _AttentionShape
) -> tuple[tl.tensor, ...]:
    """Adds one block of keys to an online softmax."""
    new_max = tl.maximum(row_max, tl.max(scores, 1) * shape.SCALE)
    probs = tl.exp2(tl.fma(scores, shape.SCALE, -new_max[:, None]))
    rescale = tl.exp2(row_max - new_max)
    new_sum = tl.fma(row_sum, rescale, sum_rows(probs))
    return new_max, new_sum, dot(probs, v, acc * rescale[:, None], shape.DTYPE)


@triton.jit(do_not_specialize=["num_tokens", "short_query_len"])
def _merge_splits_kernel(
    scratch: _SplitScratch,
    out_ptr: tl.tensor,  # [num_tokens, heads * HEAD_DIM]
    batch: _BatchArrays,
    num_tokens: tl.tensor,
    short_query_len: tl.tensor,
    shape: _AttentionShape,
    BLOCK_M: tl.constexpr,
) -> None:
    """Merges the KV splits of BLOCK_M rows of one short query, and writes their result."""
    NUM_HEADS: tl.constexpr = shape.NUM_KV_HEADS * shape.GROUP_SIZE
    seq = tl.program_id(0)
    first_row = tl.program_id(1) * BLOCK_M
    if seq > tl.load(batch.seq_ids + num_tokens - 1):
        return
    query_start = tl.load(batch.query_start_loc + seq)
    query_len = tl.load(batch.query_start_loc + seq + 1) - query_start
    if (query_len > short_query_len) | (first_row >= query_len * NUM_HEADS):
        return

    row = first_row + tl.arange(0, BLOCK_M)
    kv_head = row % NUM_HEADS // shape.GROUP_SIZE
    tile_row = row // NUM_HEADS * shape.GROUP_SIZE + row % shape.GROUP_SIZE
    offs_d = tl.arange(0, shape.BLOCK_D)[None, :]
    row_mask = row < query_len * NUM_HEADS
    mask = row_mask[:, None] & (offs_d < shape.HEAD_DIM)
    last_position = tl.max(tl.load(batch.positions + query_start + row // NUM_HEADS, mask=row_mask, other=0), 0)

    row_max, row_sum, acc = _empty_softmax(BLOCK_M, shape.BLOCK_D)
    for split in tl.range(tl.minimum(last_position // SEGMENT_TOKENS + 1, NUM_KV_SPLITS), loop_unroll_factor=4):
        slot = _first_slot(seq, kv_head, split, short_query_len, shape) + tile_row
        split_max = tl.load(scratch.row_max + slot, mask=row_mask, other=0)
        split_sum = tl.load(scratch.row_sum + slot, mask=row_mask, other=1)
        split_acc = tl.load(scratch.acc + slot[:, None] * shape.HEAD_DIM + offs_d, mask=mask, other=0)
        row_max, row_sum, acc = _merge_softmax(row_max, row_sum, acc, split_max, split_sum, split_acc)
    out_ptrs = out_ptr + (query_start.to(tl.int64) * NUM_HEADS + row[:, None]) * shape.HEAD_DIM + offs_d
    store_rounded(out_ptrs, _normalize(acc, row_sum), mask)


@triton.jit
def _first_slot(
    seq: tl.tensor, kv_head: tl.tensor, split: tl.tensor, short_query_len: tl.tensor, shape: _AttentionShape
) -> tl.tensor:
    """Returns where a tile's split starts in the scratch memory. Its rows are adjacent, and so need few registers."""
    index = (seq * shape.NUM_KV_HEADS + kv_head) * NUM_KV_SPLITS + split
    return index.to(tl.int64) * (short_query_len * shape.GROUP_SIZE)


@triton.jit
def _empty_softmax(BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Returns the `row_max`, `row_sum` and `acc` of an online softmax that has seen no key."""
    zeros = tl.full((BLOCK_M,), 0, tl.float32)
    return zeros + _INITIAL_MAX, zeros, tl.full((BLOCK_M, BLOCK_D), 0, tl.float32)


@triton.jit
def _merge_softmax(
    row_max: tl.tensor,
    row_sum: tl.tensor,
    acc: tl.tensor,
    split_max: tl.tensor,
    split_sum: tl.tensor,
    split_acc: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """Merges one split into the running softmax state.

    The merge is elementwise, and the compiler may fuse nothing, so both kernels get the same bits from it.
    """
    new_max = tl.maximum(row_max, split_max)
    rescale = tl.exp2(row_max - new_max)
    split_scale = tl.exp2(split_max - new_max)
    new_sum = tl.fma(split_sum, split_scale, row_sum * rescale)
    return new_max, new_sum, tl.fma(split_acc, split_scale[:, None], acc * rescale[:, None])


@triton.jit
def _normalize(acc: tl.tensor, row_sum: tl.tensor) -> tl.tensor:
    return acc * tl.div_rn(tl.full(row_sum.shape, 1, tl.float32), row_sum)[:, None]
