"""Multi-head latent attention (MLA) in its absorbed form: the decode formula, and the only one of sparse models.

A token's keys are cut into segments of _SEGMENT_KEYS, which are assigned round-robin to _NUM_KV_SPLITS KV splits. Each
split has its own online softmax, and the splits are merged in ascending order. All this follows from the order of the
keys alone, so the result is batch-invariant.

A row of a query tile is one head of one token. All heads share the keys, and so do the tokens of a sequence unless each
has selected its own. A tile therefore takes several tokens if their heads do not fill it.

A first kernel lists the work, and the programs of a second one take items from that list until none is left. A tile
with a large share of the batch's keys is one item for each split, and a third kernel merges those. Any other tile is a
single item, whose program merges the splits as it goes. So the scratch memory grows neither with the context nor with
the batch.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pd.backends.base import Batch, TensorPair
from pd.backends.cuda.dtypes import TRITON_DTYPES, dot, store_rounded
from pd.backends.cuda.formulas import BatchIndex, batch_index, sequence_rows
from pd.backends.cuda.launcher import StridedRows, TritonLauncher, ceil_div, strided_rows
from pd.backends.cuda.mla_tiles import (
    LatentCache,
    cache_rows,
    dot_block,
    empty_softmax,
    latent_cache,
    load_block_pages,
    load_pages,
    load_rows,
    normalize_softmax,
    takes_hopper_tiles,
    update_softmax,
    wide_program_warps,
)

_SEGMENT_KEYS = tl.constexpr(512)
_NUM_KV_SPLITS = tl.constexpr(32)
_PLAN_TOKENS = tl.constexpr(256)  # how many tokens the plan looks at in one go
_MERGE_ROWS = tl.constexpr(4)
_FOLD_ROWS = tl.constexpr(16)

_MAX_PROGRAMS = 256
_MAX_PARALLEL_TILES = 128
"""A tile's splits run in parallel if it has more than one part in this many of the batch's work."""


class _AbsorbedShape(NamedTuple):
    """The compile-time constants of the kernels."""

    NUM_HEADS: tl.constexpr
    LATENT_DIM: tl.constexpr
    ROPE_DIM: tl.constexpr
    PAGE_TOKENS: tl.constexpr
    BLOCK_M: tl.constexpr  # rows of a query tile
    BLOCK_H: tl.constexpr  # heads of a query tile
    TILE_TOKENS: tl.constexpr  # tokens of a query tile
    HEAD_BLOCKS: tl.constexpr  # tiles that share the heads of the same tokens
    BLOCK_N: tl.constexpr  # keys in each iteration
    BLOCK_LATENT: tl.constexpr  # LATENT_DIM, padded
    BLOCK_ROPE: tl.constexpr  # ROPE_DIM, padded
    DTYPE: tl.constexpr


class _Plan(NamedTuple):
    """The work of one call. A group is the HEAD_BLOCKS tiles of the same tokens, and is named by the first of them."""

    counts: Tensor  # [3]: the items, the parallel groups, and the tiles of items that programs have taken
    items: Tensor  # [items, 3]: a group, its index among the parallel ones or else -1, and the first split to compute
    parallel_groups: Tensor  # [parallel groups]


class _SplitScratch(NamedTuple):
    """Softmax states of tiles: first two slots for each program, and then one for each split of each parallel tile."""

    row_max: Tensor  # [slots, BLOCK_M]
    row_sum: Tensor  # the same
    acc: Tensor  # [slots, BLOCK_M, BLOCK_LATENT]


def mla_attention(
    ops: TritonLauncher,
    queries: TensorPair,
    caches: TensorPair,
    batch: Batch,
    scale: float,
    topk_indices: Tensor | None = None,
    *,
    skip_prefill: bool = False,
) -> Tensor:
    """With `skip_prefill`, the rows of tokens that take the prefill formula are neither read nor written."""
    q_nope, q_rope = queries
    num_tokens = len(q_nope)
    shape = _shape(ops, q_nope, caches, is_sparse=topk_indices is not None)
    head_blocks = shape.HEAD_BLOCKS.value
    max_keys = batch.page_table.shape[1] * shape.PAGE_TOKENS.value if topk_indices is None else topk_indices.shape[1]
    max_splits = min(ceil_div(max_keys, _SEGMENT_KEYS.value), _NUM_KV_SPLITS.value)
    max_parallel = min(num_tokens, ceil_div(_MAX_PARALLEL_TILES, head_blocks))
    max_items = num_tokens + max_parallel * (max_splits - 1)
    num_programs = min(max_items * head_blocks, _MAX_PROGRAMS)

    plan = _Plan(*(ops.empty(size, dtype=torch.int32) for size in (3, 3 * max_items, max_parallel)))
    rows = (2 * num_programs + max_parallel * head_blocks * max_splits) * shape.BLOCK_M.value
    sizes = rows, rows, rows * shape.BLOCK_LATENT.value
    scratch = _SplitScratch(*(ops.empty(size, dtype=torch.float32) for size in sizes))
    out = q_nope.new_empty(q_nope.shape)
    index = batch_index(batch)

    ops.launch(
        _absorbed_plan_kernel,
        (1,),
        *(plan, index, num_tokens, max_keys, ceil_div(_MAX_PARALLEL_TILES, head_blocks)),
        TILE_TOKENS=shape.TILE_TOKENS,
        SKIP_PREFILL=skip_prefill,
    )
    ops.launch(
        _mla_kernel,
        (num_programs,),
        *(strided_rows(q_nope), strided_rows(q_rope), latent_cache(caches), scale * math.log2(math.e)),
        *(batch.page_table, batch.page_table.stride(0), strided_rows(topk_indices), plan, scratch, out),
        *(index, num_tokens, max_keys, max_splits, shape),
        num_warps=wide_program_warps(ops),
        num_stages=2,
    )
    ops.launch(
        _merge_splits_kernel,
        (max_parallel * head_blocks, shape.BLOCK_M.value // _MERGE_ROWS.value),
        *(plan, scratch, 2 * num_programs, out, index, num_tokens, max_keys, max_splits, shape),
    )
    return out


def _shape(ops: TritonLauncher, q_nope: Tensor, caches: TensorPair, *, is_sparse: bool) -> _AbsorbedShape:
    """Chooses the tile. It decides where sums are cut, so it may not depend on the batch."""
    latents, rope_keys = caches
    _, _, page_tokens, latent_dim = latents.shape
    num_heads = q_nope.shape[1] // latent_dim
    is_fp8 = latents.dtype is torch.float8_e4m3fn
    if ops.dtype is not torch.float32 and takes_hopper_tiles(ops):
        block_m, block_n = 64, 32 if is_fp8 else 64
    elif ops.dtype is torch.float32 or is_fp8:
        block_m, block_n = 16, 16
    else:
        block_m, block_n = 32, 32
    block_h = min(block_m, dot_block(num_heads))
    if is_sparse:
        block_m = block_h
    return _AbsorbedShape(
        NUM_HEADS=tl.constexpr(num_heads),
        LATENT_DIM=tl.constexpr(latent_dim),
        ROPE_DIM=tl.constexpr(rope_keys.shape[3]),
        PAGE_TOKENS=tl.constexpr(page_tokens),
        BLOCK_M=tl.constexpr(block_m),
        BLOCK_H=tl.constexpr(block_h),
        TILE_TOKENS=tl.constexpr(block_m // block_h),
        HEAD_BLOCKS=tl.constexpr(ceil_div(num_heads, block_h)),
        BLOCK_N=tl.constexpr(block_n),
        BLOCK_LATENT=tl.constexpr(dot_block(latent_dim)),
        BLOCK_ROPE=tl.constexpr(dot_block(rope_keys.shape[3])),
        DTYPE=tl.constexpr(TRITON_DTYPES[ops.dtype]),
    )


@triton.jit(do_not_specialize=["num_tokens", "max_keys", "max_parallel"])
def _absorbed_plan_kernel(
    plan: _Plan,
    batch: BatchIndex,
    num_tokens: tl.tensor,
    max_keys: tl.tensor,
    max_parallel: tl.tensor,
    TILE_TOKENS: tl.constexpr,
    SKIP_PREFILL: tl.constexpr,
) -> None:
    """Lists the items. Fewer than `max_parallel` groups can each have more than that share of all keys."""
    total_keys = tl.cast(0, tl.int64)
    for first in range(0, num_tokens, _PLAN_TOKENS):
        token = first + tl.arange(0, _PLAN_TOKENS)
        total_keys += tl.sum(_keys_of_groups(batch, token, num_tokens, max_keys, TILE_TOKENS, SKIP_PREFILL), 0)

    num_items = 0
    num_parallel = 0
    for first in range(0, num_tokens, _PLAN_TOKENS):
        token = first + tl.arange(0, _PLAN_TOKENS)
        num_keys = _keys_of_groups(batch, token, num_tokens, max_keys, TILE_TOKENS, SKIP_PREFILL)
        is_parallel = (num_keys > _SEGMENT_KEYS) & (num_keys.to(tl.int64) * max_parallel > total_keys)
        parallel_index = tl.where(is_parallel, num_parallel + tl.cumsum(is_parallel.to(tl.int32), 0) - 1, -1)
        tl.store(plan.parallel_groups + parallel_index, token, is_parallel)

        counts = tl.where(is_parallel, _count_splits(num_keys), tl.minimum(num_keys, 1))
        item_ptrs = plan.items + 3 * (num_items + tl.cumsum(counts, 0) - counts)
        for split in range(tl.max(counts, 0)):
            tl.store(item_ptrs + 3 * split, token, split < counts)
            tl.store(item_ptrs + 3 * split + 1, parallel_index, split < counts)
            tl.store(item_ptrs + 3 * split + 2, split, split < counts)
        num_items += tl.sum(counts, 0)
        num_parallel += tl.sum(is_parallel.to(tl.int32), 0)

    tl.store(plan.counts, num_items)
    tl.store(plan.counts + 1, num_parallel)
    tl.store(plan.counts + 2, 0)


@triton.jit
def _keys_of_groups(
    batch: BatchIndex,
    token: tl.tensor,
    num_tokens: tl.tensor,
    max_keys: tl.tensor,
    TILE_TOKENS: tl.constexpr,
    SKIP_PREFILL: tl.constexpr,
) -> tl.tensor:
    """Returns the number of keys of the group that begins at each token, or zero if none begins there."""
    existing = tl.minimum(token, num_tokens - 1)
    start, decode_start, _ = sequence_rows(batch, tl.load(batch.seq_ids + existing), num_tokens)
    if SKIP_PREFILL:
        start = decode_start
    _, num_keys = _group_size(batch, existing, num_tokens, max_keys, TILE_TOKENS)
    return tl.where((token < num_tokens) & (token >= start) & ((token - start) % TILE_TOKENS == 0), num_keys, 0)


@triton.jit
def _group_size(
    batch: BatchIndex, group: tl.tensor, num_tokens: tl.tensor, max_keys: tl.tensor, TILE_TOKENS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Returns how many tokens a group has, and how many keys the last of them sees."""
    end = tl.minimum(tl.load(batch.query_start_loc + tl.load(batch.seq_ids + group) + 1), num_tokens)
    group_tokens = tl.minimum(end - group, TILE_TOKENS)
    return group_tokens, tl.minimum(tl.load(batch.positions + group) + group_tokens, max_keys)


@triton.jit
def _count_splits(num_keys: tl.tensor) -> tl.tensor:
    return tl.minimum((num_keys + _SEGMENT_KEYS - 1) // _SEGMENT_KEYS, _NUM_KV_SPLITS)


@triton.jit
def _tile_rows(
    row: tl.tensor, group: tl.tensor, group_tokens: tl.tensor, head_block: tl.tensor, shape: _AbsorbedShape
) -> tuple[tl.tensor, ...]:
    """Returns the token and the head of some rows of a tile, and whether they exist."""
    head = head_block * shape.BLOCK_H + row % shape.BLOCK_H
    mask = (row // shape.BLOCK_H < group_tokens) & (head < shape.NUM_HEADS)
    return group.to(tl.int64) + row // shape.BLOCK_H, head, mask


@triton.jit(do_not_specialize=["page_table_stride", "num_tokens", "max_keys", "max_splits"])
def _mla_kernel(
    q_nope: StridedRows,  # [num_tokens, NUM_HEADS * LATENT_DIM]
    q_rope: StridedRows,  # [num_tokens, NUM_HEADS * ROPE_DIM]
    cache: LatentCache,
    scale: tl.tensor,
    page_table_ptr: tl.tensor,  # [sequences, pages]
    page_table_stride: tl.tensor,
    topk: StridedRows,  # [num_tokens, max_keys]: the positions that each token sees, or None for all
    plan: _Plan,
    scratch: _SplitScratch,
    out_ptr: tl.tensor,  # [num_tokens, NUM_HEADS * LATENT_DIM]
    batch: BatchIndex,
    num_tokens: tl.tensor,
    max_keys: tl.tensor,
    max_splits: tl.tensor,
    shape: _AbsorbedShape,
) -> None:
    """Computes tiles of items. A single item's result goes to `out_ptr`, and a parallel one's split to the scratch."""
    row = tl.arange(0, shape.BLOCK_M)
    num_works = tl.load(plan.counts) * shape.HEAD_BLOCKS
    work = tl.atomic_add(plan.counts + 2, 1, sem="relaxed")
    while work < num_works:
        head_block = work % shape.HEAD_BLOCKS
        item_ptr = plan.items + 3 * (work // shape.HEAD_BLOCKS)
        group = tl.load(item_ptr)
        parallel_index = tl.load(item_ptr + 1)
        first_split = tl.load(item_ptr + 2)
        group_tokens, num_keys = _group_size(batch, group, num_tokens, max_keys, shape.TILE_TOKENS)
        last_split = tl.where(parallel_index < 0, _count_splits(num_keys) - 1, first_split)
        parallel_slot = 2 * tl.num_programs(0) + (parallel_index * shape.HEAD_BLOCKS + head_block) * max_splits
        slot = tl.where(parallel_index < 0, 2 * tl.program_id(0), parallel_slot + first_split)

        token, head, mask = _tile_rows(row, group, group_tokens, head_block, shape)
        nope_ptrs = q_nope.ptr + token * q_nope.stride + head * shape.LATENT_DIM
        rope_ptrs = q_rope.ptr + token * q_rope.stride + head * shape.ROPE_DIM
        nope_tile = load_rows(nope_ptrs, mask, shape.LATENT_DIM, shape.BLOCK_LATENT, shape.DTYPE)
        rope_tile = load_rows(rope_ptrs, mask, shape.ROPE_DIM, shape.BLOCK_ROPE, shape.DTYPE)
        row_keys = num_keys - tl.maximum(group_tokens - 1 - row // shape.BLOCK_H, 0)
        pages_ptr = page_table_ptr + tl.load(batch.seq_ids + group).to(tl.int64) * page_table_stride
        topk_ptr = None if topk is None else topk.ptr + group.to(tl.int64) * topk.stride

        for split in tl.range(first_split, last_split + 1, disable_licm=True):
            row_max, row_sum, acc = _attend_to_split(
                nope_tile, rope_tile, row_keys, num_keys, split, cache, pages_ptr, topk_ptr, scale, shape
            )
            is_stored = row < group_tokens * shape.BLOCK_H
            _store_softmax(
                scratch, slot + tl.where(split > first_split, 1, 0), row, is_stored, row_max, row_sum, acc, shape
            )
            if parallel_index < 0:
                tl.debug_barrier()
                _fold_split(scratch, slot, split, last_split, out_ptr, group, group_tokens, head_block, shape)
                tl.debug_barrier()
        work = tl.atomic_add(plan.counts + 2, 1, sem="relaxed")


@triton.jit
def _fold_split(
    scratch: _SplitScratch,
    slot: tl.tensor,
    split: tl.tensor,
    last_split: tl.tensor,
    out_ptr: tl.tensor,
    group: tl.tensor,
    group_tokens: tl.tensor,
    head_block: tl.tensor,
    shape: _AbsorbedShape,
) -> None:
    """Merges a single item's latest split, in `slot + 1`, into the earlier ones, and writes the result after the last.

    It takes a few rows at a time, since two whole states would not fit in registers.
    """
    if (split > 0) | (split == last_split):
        for first_row in range(0, group_tokens * shape.BLOCK_H, _FOLD_ROWS):
            row = first_row + tl.arange(0, _FOLD_ROWS)
            token, head, mask = _tile_rows(row, group, group_tokens, head_block, shape)
            row_max, row_sum, acc = _load_softmax(scratch, slot, row, mask, shape)
            if split > 0:
                split_max, split_sum, split_acc = _load_softmax(scratch, slot + 1, row, mask, shape)
                row_max, row_sum, acc = _merge_softmax(row_max, row_sum, acc, split_max, split_sum, split_acc)
            if split == last_split:
                _store_result(out_ptr, token, head, mask, row_sum, acc, shape)
            else:
                tl.debug_barrier()  # Several threads read a row's maximum and sum, and one of them writes it.
                _store_softmax(scratch, slot, row, mask, row_max, row_sum, acc, shape)


@triton.jit
def _attend_to_split(
    nope_tile: tl.tensor,  # [BLOCK_M, BLOCK_LATENT]
    rope_tile: tl.tensor,  # [BLOCK_M, BLOCK_ROPE]
    row_keys: tl.tensor,  # [BLOCK_M]: how many keys each row sees
    num_keys: tl.tensor,
    split: tl.tensor,
    cache: LatentCache,
    pages_ptr: tl.tensor,  # the sequence's row of the page table
    topk_ptr: tl.tensor,  # the token's positions, or None
    scale: tl.tensor,
    shape: _AbsorbedShape,
) -> tuple[tl.tensor, ...]:
    """Runs the online softmax over the segments of one KV split, and returns `row_max`, `row_sum` and `acc`."""
    SEGMENT_BLOCKS: tl.constexpr = _SEGMENT_KEYS // shape.BLOCK_N
    ROUND_KEYS: tl.constexpr = _NUM_KV_SPLITS * _SEGMENT_KEYS  # from one segment of a split to its next
    last_key = num_keys - 1 - split * _SEGMENT_KEYS
    last_blocks = tl.minimum(last_key % ROUND_KEYS // shape.BLOCK_N + 1, SEGMENT_BLOCKS)
    num_blocks = last_key // ROUND_KEYS * SEGMENT_BLOCKS + last_blocks
    tl.assume(num_blocks > 0)  # A path around the loop would make ptxas wait for each wgmma before it starts the next.

    row_max, row_sum, acc = empty_softmax(shape.BLOCK_M, shape.BLOCK_LATENT)
    for block in tl.range(num_blocks, disable_licm=True):
        start = (split + block // SEGMENT_BLOCKS * (_NUM_KV_SPLITS - 1)) * _SEGMENT_KEYS + block * shape.BLOCK_N
        key = start + tl.arange(0, shape.BLOCK_N)
        mask = key < num_keys
        if topk_ptr is None:
            position = tl.arange(0, shape.BLOCK_N)  # Only the place within a page matters from here on.
            page = load_block_pages(pages_ptr, start, num_keys, shape.BLOCK_N, shape.PAGE_TOKENS)
        else:
            position = tl.load(topk_ptr + key, mask, other=0)
            page = load_pages(pages_ptr, position, mask, shape.PAGE_TOKENS)
        latent_ptrs = cache_rows(cache.latents, page, position, shape.LATENT_DIM, shape.PAGE_TOKENS)
        latents = load_rows(latent_ptrs, mask, shape.LATENT_DIM, shape.BLOCK_LATENT, shape.DTYPE)  # also the values
        rope_ptrs = cache_rows(cache.rope_keys, page, position, shape.ROPE_DIM, shape.PAGE_TOKENS)
        rope_keys = load_rows(rope_ptrs, mask, shape.ROPE_DIM, shape.BLOCK_ROPE, shape.DTYPE)

        # If Triton sees that a dot feeds another, both of Hopper's warp groups compute all of it. The `fma` keeps these
        # two apart, where a sum would not, and the branch keeps them from the product with the values.
        rope_products = dot(rope_tile, tl.trans(rope_keys), None, shape.DTYPE)  # [BLOCK_M, BLOCK_N]
        products = tl.fma(dot(nope_tile, tl.trans(latents), None, shape.DTYPE), 1.0, rope_products)
        if start + shape.BLOCK_N > num_keys - shape.TILE_TOKENS + 1:
            products = tl.where(key[None, :] < row_keys[:, None], products, float("-inf"))
        row_max, row_sum, acc = update_softmax(
            row_max, row_sum, acc, products, latents, scale, shape.DTYPE, FIXED_ORDER=False
        )
    return row_max, row_sum, acc


@triton.jit(do_not_specialize=["first_slot", "num_tokens", "max_keys", "max_splits"])
def _merge_splits_kernel(
    plan: _Plan,
    scratch: _SplitScratch,
    first_slot: tl.tensor,  # of the parallel tiles
    out_ptr: tl.tensor,
    batch: BatchIndex,
    num_tokens: tl.tensor,
    max_keys: tl.tensor,
    max_splits: tl.tensor,
    shape: _AbsorbedShape,
) -> None:
    """Merges the KV splits of _MERGE_ROWS rows of one parallel tile, and writes their result."""
    tile = tl.program_id(0)
    if tile >= tl.load(plan.counts + 1) * shape.HEAD_BLOCKS:
        return
    group = tl.load(plan.parallel_groups + tile // shape.HEAD_BLOCKS)
    group_tokens, num_keys = _group_size(batch, group, num_tokens, max_keys, shape.TILE_TOKENS)
    first_row = tl.program_id(1) * _MERGE_ROWS
    if first_row >= group_tokens * shape.BLOCK_H:
        return

    row = first_row + tl.arange(0, _MERGE_ROWS)
    token, head, mask = _tile_rows(row, group, group_tokens, tile % shape.HEAD_BLOCKS, shape)
    slot = first_slot + tile * max_splits
    row_max, row_sum, acc = _load_softmax(scratch, slot, row, mask, shape)
    for split in tl.range(1, _count_splits(num_keys), num_stages=4):
        split_max, split_sum, split_acc = _load_softmax(scratch, slot + split, row, mask, shape)
        row_max, row_sum, acc = _merge_softmax(row_max, row_sum, acc, split_max, split_sum, split_acc)
    _store_result(out_ptr, token, head, mask, row_sum, acc, shape)


@triton.jit
def _merge_softmax(
    row_max: tl.tensor,
    row_sum: tl.tensor,
    acc: tl.tensor,
    split_max: tl.tensor,
    split_sum: tl.tensor,
    split_acc: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """Merges one split into the running softmax state. It is elementwise, so both kernels get the same bits from it."""
    new_max = tl.maximum(row_max, split_max)
    rescale = tl.exp2(row_max - new_max)
    split_scale = tl.exp2(split_max - new_max)
    new_sum = row_sum * rescale + split_sum * split_scale
    return new_max, new_sum, acc * rescale[:, None] + split_acc * split_scale[:, None]


@triton.jit
def _load_softmax(
    scratch: _SplitScratch, slot: tl.tensor, row: tl.tensor, mask: tl.tensor, shape: _AbsorbedShape
) -> tuple[tl.tensor, ...]:
    entry = slot * shape.BLOCK_M + row
    acc_ptrs = scratch.acc + entry[:, None] * shape.BLOCK_LATENT + tl.arange(0, shape.BLOCK_LATENT)[None, :]
    row_max = tl.load(scratch.row_max + entry, mask, other=0.0)
    row_sum = tl.load(scratch.row_sum + entry, mask, other=1.0)
    return row_max, row_sum, tl.load(acc_ptrs, mask[:, None], other=0.0)


@triton.jit
def _store_softmax(
    scratch: _SplitScratch,
    slot: tl.tensor,
    row: tl.tensor,
    mask: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    acc: tl.tensor,
    shape: _AbsorbedShape,
) -> None:
    entry = slot * shape.BLOCK_M + row
    acc_ptrs = scratch.acc + entry[:, None] * shape.BLOCK_LATENT + tl.arange(0, shape.BLOCK_LATENT)[None, :]
    tl.store(scratch.row_max + entry, row_max, mask)
    tl.store(scratch.row_sum + entry, row_sum, mask)
    tl.store(acc_ptrs, acc, mask[:, None])


@triton.jit
def _store_result(
    out_ptr: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    mask: tl.tensor,
    row_sum: tl.tensor,
    acc: tl.tensor,
    shape: _AbsorbedShape,
) -> None:
    column = tl.arange(0, shape.BLOCK_LATENT)[None, :]
    out_ptrs = out_ptr + (token * shape.NUM_HEADS + head)[:, None] * shape.LATENT_DIM + column
    store_rounded(out_ptrs, normalize_softmax(acc, row_sum), mask[:, None] & (column < shape.LATENT_DIM))
