"""Batch-invariant paged attention over a ragged batch, with one kernel for prefill and decode.

The context is cut into segments of SEGMENT_TOKENS, which are assigned round-robin to NUM_KV_SPLITS KV splits. Each
split has its own online softmax, and a token's splits are merged in ascending order. All this follows from absolute
positions alone, so neither the batch nor the chunking of a prompt changes a bit.

A sequence with a short query, as in decode, has its splits computed in parallel, and a second kernel merges them. With
a long query, each program computes and merges the splits in turn. So the scratch memory grows neither with the context
nor with the chunk.

A row of a query tile is one query head of one token, and a tile's rows belong to one sequence and one KV head. Keys
that only the later rows of a tile may see have weight zero for the earlier rows, and leave their sums unchanged.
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

SEGMENT_TOKENS = tl.constexpr(256)
NUM_KV_SPLITS = tl.constexpr(32)

_INITIAL_MAX = tl.constexpr(-1e30)  # Finite, so that a split in which a row sees no key has weight zero and not NaN.
_SCRATCH_TOKENS = 256  # The scratch memory has room for this many query tokens, or for one of each sequence.
_SPLIT_PROGRAMS = 2048  # About how many programs compute the splits of short queries, in the whole batch.
_MAX_BLOCK_DV = 128  # Two accumulators must fit in registers, so several programs share the values of a wider head.


class _AttentionShape(NamedTuple):
    """The compile-time constants of the attention kernel."""

    NUM_KV_HEADS: tl.constexpr
    GROUP_SIZE: tl.constexpr  # query heads for each KV head
    HEAD_DIM: tl.constexpr
    PAGE_TOKENS: tl.constexpr
    BLOCK_M: tl.constexpr  # rows of a query tile
    BLOCK_N: tl.constexpr  # keys in each iteration
    BLOCK_D: tl.constexpr  # HEAD_DIM, padded
    BLOCK_DV: tl.constexpr  # value dimensions of one program
    NUM_DV_BLOCKS: tl.constexpr
    DTYPE: tl.constexpr


class _SplitScratch(NamedTuple):
    """The softmax state of each KV split of the short queries."""

    row_max: Tensor  # [sequences, short_query_len, heads, NUM_KV_SPLITS]
    row_sum: Tensor  # the same
    acc: Tensor  # [sequences, short_query_len, heads, NUM_KV_SPLITS, head_dim]


def paged_attention(ops: TritonLauncher, queries: Tensor, keys: Tensor, values: Tensor, batch: Batch) -> Tensor:
    _, num_kv_heads, page_tokens, head_dim = keys.shape
    num_tokens = len(queries)
    num_heads = queries.shape[1] // head_dim
    group_size = num_heads // num_kv_heads

    block_d = max(16, next_power_of_2(head_dim))
    block_dv = min(block_d, _MAX_BLOCK_DV)
    block_m = 32 if ops.dtype is torch.float32 else 64
    block_n = block_m if block_d <= 128 else block_m // 2
    num_dv_blocks = ceil_div(head_dim, block_dv)
    shape = _AttentionShape(
        NUM_KV_HEADS=tl.constexpr(num_kv_heads),
        GROUP_SIZE=tl.constexpr(group_size),
        HEAD_DIM=tl.constexpr(head_dim),
        PAGE_TOKENS=tl.constexpr(page_tokens),
        BLOCK_M=tl.constexpr(block_m),
        BLOCK_N=tl.constexpr(block_n),
        BLOCK_D=tl.constexpr(block_d),
        BLOCK_DV=tl.constexpr(block_dv),
        NUM_DV_BLOCKS=tl.constexpr(num_dv_blocks),
        DTYPE=tl.constexpr(TRITON_DTYPES[ops.dtype]),
    )

    # A query of up to `short_query_len` tokens fits in one tile. `split_programs` programs share its KV splits.
    num_seqs = min(num_tokens, len(batch.query_start_loc) - 1)
    short_query_len = min(num_tokens, block_m // group_size, max(1, _SCRATCH_TOKENS // num_seqs))
    max_segments = ceil_div(batch.page_table.shape[1] * page_tokens, SEGMENT_TOKENS.value)
    split_programs = min(NUM_KV_SPLITS.value, max(4, _SPLIT_PROGRAMS // (num_seqs * num_kv_heads)), max_segments)
    slots = num_seqs * short_query_len * num_heads * NUM_KV_SPLITS.value
    scratch = _SplitScratch(*(ops.empty(slots, width).float() for width in (1, 1, head_dim)))

    out = queries.new_empty(num_tokens, num_heads * head_dim)
    scale = math.log2(math.e) / math.sqrt(head_dim)  # The kernel's softmax uses exp2.
    num_later_tiles = ceil_div(num_tokens * group_size, block_m)
    stage_bytes = block_n * (block_d + block_dv) * ops.dtype.itemsize
    ops.launch(
        _attention_kernel,
        ((num_later_tiles + num_seqs * split_programs) * num_kv_heads * num_dv_blocks,),
        *(strided_rows(queries), paged_cache(keys), paged_cache(values), scratch, out, scale),
        *(batch.positions, batch.seq_ids, batch.query_start_loc, batch.page_table, batch.page_table.stride(0)),
        *(num_tokens, short_query_len, split_programs, shape),
        num_stages=min(3, ops.num_stages(stage_bytes, programs_per_sm=2)),
    )
    merge_rows = 8
    ops.launch(
        _merge_splits_kernel,
        (num_seqs, ceil_div(short_query_len * num_heads, merge_rows)),
        *(scratch, out, batch.positions, batch.seq_ids, batch.query_start_loc, num_tokens, short_query_len),
        NUM_HEADS=num_heads,
        HEAD_DIM=head_dim,
        BLOCK_M=merge_rows,
        BLOCK_D=block_d,
    )
    return out


@triton.jit(do_not_specialize=["page_table_stride", "num_tokens", "short_query_len", "split_programs"])
def _attention_kernel(
    queries: StridedRows,  # [num_tokens, heads * HEAD_DIM]
    keys: PagedCache,
    values: PagedCache,
    scratch: _SplitScratch,
    out_ptr: tl.tensor,  # [num_tokens, heads * HEAD_DIM]
    scale: tl.tensor,
    positions_ptr: tl.tensor,  # [num_tokens]
    seq_ids_ptr: tl.tensor,  # [num_tokens]
    query_start_loc_ptr: tl.tensor,  # [sequences + 1]
    page_table_ptr: tl.tensor,  # [sequences, pages]
    page_table_stride: tl.tensor,
    num_tokens: tl.tensor,
    short_query_len: tl.tensor,
    split_programs: tl.tensor,
    shape: _AttentionShape,
) -> None:
    """Computes one query tile. A long query's result goes to `out_ptr`, and a short query's splits to the scratch."""
    program = tl.program_id(0) // shape.NUM_DV_BLOCKS
    kv_head = program % shape.NUM_KV_HEADS
    work = program // shape.NUM_KV_HEADS
    seq, tile, first_split = _find_tile(work, seq_ids_ptr, query_start_loc_ptr, num_tokens, split_programs, shape)
    if seq > tl.load(seq_ids_ptr + num_tokens - 1):
        return
    query_start = tl.load(query_start_loc_ptr + seq)
    query_len = tl.load(query_start_loc_ptr + seq + 1) - query_start
    is_short = query_len <= short_query_len
    if (tile * shape.BLOCK_M >= query_len * shape.GROUP_SIZE) | ((first_split > 0) & (query_len > short_query_len)):
        return

    row = tile * shape.BLOCK_M + tl.arange(0, shape.BLOCK_M)
    token = row // shape.GROUP_SIZE  # within the sequence's query
    head = kv_head * shape.GROUP_SIZE + row % shape.GROUP_SIZE
    position = tl.load(positions_ptr + query_start + token, mask=token < query_len, other=-1)
    last_position = tl.max(position, 0)
    if first_split * SEGMENT_TOKENS > last_position:
        return

    offs_d = tl.arange(0, shape.BLOCK_D)[None, :]
    q_ptrs = queries.ptr + (query_start + token).to(tl.int64) * queries.stride + head * shape.HEAD_DIM
    q = load_as(q_ptrs[:, None] + offs_d, (token < query_len)[:, None] & (offs_d < shape.HEAD_DIM), shape.DTYPE)
    offs_dv = tl.program_id(0) % shape.NUM_DV_BLOCKS * shape.BLOCK_DV + tl.arange(0, shape.BLOCK_DV)[None, :]
    out_mask = (token < query_len)[:, None] & (offs_dv < shape.HEAD_DIM)  # [BLOCK_M, BLOCK_DV]
    pages_ptr = page_table_ptr + seq.to(tl.int64) * page_table_stride

    row_max, row_sum, acc = _empty_softmax(shape.BLOCK_M, shape.BLOCK_DV)
    num_splits = tl.minimum(last_position // SEGMENT_TOKENS + 1, NUM_KV_SPLITS)
    for split in range(first_split, num_splits, tl.where(is_short, split_programs, 1)):
        split_max, split_sum, split_acc = _attend_to_split(
            q, position, last_position, split, keys, values, pages_ptr, kv_head, offs_dv, scale, shape
        )
        if is_short:
            scratch_row = (seq * short_query_len + token) * shape.NUM_KV_HEADS * shape.GROUP_SIZE + head
            slot = (scratch_row * NUM_KV_SPLITS + split).to(tl.int64)
            tl.store(scratch.row_max + slot, split_max, mask=token < query_len)
            tl.store(scratch.row_sum + slot, split_sum, mask=token < query_len)
            tl.store(scratch.acc + slot[:, None] * shape.HEAD_DIM + offs_dv, split_acc, mask=out_mask)
        else:
            row_max, row_sum, acc = _merge_softmax(row_max, row_sum, acc, split_max, split_sum, split_acc)

    if query_len > short_query_len:
        out_row = (query_start + token).to(tl.int64) * shape.NUM_KV_HEADS * shape.GROUP_SIZE + head
        out_offsets = out_row * shape.HEAD_DIM
        store_rounded(out_ptr + out_offsets[:, None] + offs_dv, _normalize(acc, row_sum), out_mask)


@triton.jit
def _find_tile(
    work: tl.tensor,
    seq_ids_ptr: tl.tensor,
    query_start_loc_ptr: tl.tensor,
    num_tokens: tl.tensor,
    split_programs: tl.tensor,
    shape: _AttentionShape,
) -> tuple[tl.tensor, ...]:
    """Maps a program's index to a sequence, one of its query tiles, and the first KV split to compute.

    The grid is an upper bound, so the caller must check that they exist.

    Each sequence's first tile gets `split_programs` programs. Each later tile gets one, and follows a full tile. That
    full tile holds exactly one row whose index in the batch is a multiple of BLOCK_M, and is found through that row.
    Later tiles are scheduled from last to first, so that those with the longest context start first.
    """
    num_later_tiles = (num_tokens * shape.GROUP_SIZE + shape.BLOCK_M - 1) // shape.BLOCK_M
    if work < num_later_tiles:
        row = (num_later_tiles - 1 - work) * shape.BLOCK_M
        seq = tl.load(seq_ids_ptr + row // shape.GROUP_SIZE)
        tile = (row - tl.load(query_start_loc_ptr + seq) * shape.GROUP_SIZE) // shape.BLOCK_M + 1
        first_split = work * 0
    else:
        seq = (work - num_later_tiles) // split_programs
        tile = work * 0
        first_split = (work - num_later_tiles) % split_programs
    return seq, tile, first_split


@triton.jit
def _attend_to_split(
    q: tl.tensor,  # [BLOCK_M, BLOCK_D]
    position: tl.tensor,  # [BLOCK_M]
    last_position: tl.tensor,
    split: tl.tensor,
    keys: PagedCache,
    values: PagedCache,
    pages_ptr: tl.tensor,  # the sequence's row of the page table
    kv_head: tl.tensor,
    offs_dv: tl.tensor,  # [1, BLOCK_DV]
    scale: tl.tensor,
    shape: _AttentionShape,
) -> tuple[tl.tensor, ...]:
    """Runs the online softmax over the segments of one KV split, and returns `row_max`, `row_sum` and `acc`."""
    BLOCKS_PER_SEGMENT: tl.constexpr = SEGMENT_TOKENS // shape.BLOCK_N
    ROUND_TOKENS: tl.constexpr = NUM_KV_SPLITS * SEGMENT_TOKENS  # from one segment of a split to its next
    full_rounds = (last_position - split * SEGMENT_TOKENS) // ROUND_TOKENS
    remainder = (last_position - split * SEGMENT_TOKENS) % ROUND_TOKENS
    offs_d = tl.arange(0, shape.BLOCK_D)[None, :]

    row_max, row_sum, acc = _empty_softmax(shape.BLOCK_M, shape.BLOCK_DV)
    num_blocks = full_rounds * BLOCKS_PER_SEGMENT + tl.minimum(remainder // shape.BLOCK_N + 1, BLOCKS_PER_SEGMENT)
    for block in range(num_blocks):
        start = (split + block // BLOCKS_PER_SEGMENT * (NUM_KV_SPLITS - 1)) * SEGMENT_TOKENS + block * shape.BLOCK_N
        offs_n = start + tl.arange(0, shape.BLOCK_N)
        is_stored = offs_n <= last_position
        page = tl.load(pages_ptr + offs_n // shape.PAGE_TOKENS, mask=is_stored, other=0).to(tl.int64)[:, None]
        page_offset = (offs_n % shape.PAGE_TOKENS * shape.HEAD_DIM)[:, None]
        kv_mask = is_stored[:, None]

        k_ptrs = keys.ptr + kv_head * keys.head_stride + page * keys.page_stride + page_offset + offs_d
        k = load_as(k_ptrs, kv_mask & (offs_d < shape.HEAD_DIM), shape.DTYPE)  # [BLOCK_N, BLOCK_D]
        scores = dot(q, tl.trans(k), None, shape.DTYPE) * scale  # [BLOCK_M, BLOCK_N]
        scores = tl.where(offs_n[None, :] <= position[:, None], scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        probs = tl.exp2(scores - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)

        v_ptrs = values.ptr + kv_head * values.head_stride + page * values.page_stride + page_offset + offs_dv
        v = load_as(v_ptrs, kv_mask & (offs_dv < shape.HEAD_DIM), shape.DTYPE)  # [BLOCK_N, BLOCK_DV]
        acc = dot(probs, v, acc * rescale[:, None], shape.DTYPE)
        row_max = new_max
        row_sum = row_sum * rescale + tl.sum(probs, 1)
    return row_max, row_sum, acc


@triton.jit(do_not_specialize=["num_tokens", "short_query_len"])
def _merge_splits_kernel(
    scratch: _SplitScratch,
    out_ptr: tl.tensor,  # [num_tokens, NUM_HEADS * HEAD_DIM]
    positions_ptr: tl.tensor,
    seq_ids_ptr: tl.tensor,
    query_start_loc_ptr: tl.tensor,
    num_tokens: tl.tensor,
    short_query_len: tl.tensor,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Merges the KV splits of BLOCK_M rows of one short query, and writes their result."""
    seq = tl.program_id(0)
    first_row = tl.program_id(1) * BLOCK_M
    if seq > tl.load(seq_ids_ptr + num_tokens - 1):
        return
    query_start = tl.load(query_start_loc_ptr + seq)
    query_len = tl.load(query_start_loc_ptr + seq + 1) - query_start
    if (query_len > short_query_len) | (first_row >= query_len * NUM_HEADS):
        return

    row = first_row + tl.arange(0, BLOCK_M)
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    row_mask = row < query_len * NUM_HEADS
    mask = row_mask[:, None] & (offs_d < HEAD_DIM)
    last_position = tl.max(tl.load(positions_ptr + query_start + row // NUM_HEADS, mask=row_mask, other=0), 0)

    row_max, row_sum, acc = _empty_softmax(BLOCK_M, BLOCK_D)
    for split in tl.range(tl.minimum(last_position // SEGMENT_TOKENS + 1, NUM_KV_SPLITS), loop_unroll_factor=4):
        slot = (seq * short_query_len * NUM_HEADS + row).to(tl.int64) * NUM_KV_SPLITS + split
        split_max = tl.load(scratch.row_max + slot, mask=row_mask, other=0)
        split_sum = tl.load(scratch.row_sum + slot, mask=row_mask, other=1)
        split_acc = tl.load(scratch.acc + slot[:, None] * HEAD_DIM + offs_d, mask=mask, other=0)
        row_max, row_sum, acc = _merge_softmax(row_max, row_sum, acc, split_max, split_sum, split_acc)
    out_ptrs = out_ptr + (query_start.to(tl.int64) * NUM_HEADS + row[:, None]) * HEAD_DIM + offs_d
    store_rounded(out_ptrs, _normalize(acc, row_sum), mask)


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

    The merge is elementwise and has no fused operation, so both kernels get the same bits from it.
    """
    new_max = tl.maximum(row_max, split_max)
    rescale = tl.exp2(row_max - new_max)
    split_scale = tl.exp2(split_max - new_max)
    new_sum = row_sum * rescale + split_sum * split_scale
    return new_max, new_sum, acc * rescale[:, None] + split_acc * split_scale[:, None]


@triton.jit
def _normalize(acc: tl.tensor, row_sum: tl.tensor) -> tl.tensor:
    return acc * tl.div_rn(tl.full(row_sum.shape, 1, tl.float32), row_sum)[:, None]
