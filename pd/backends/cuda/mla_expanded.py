"""The prefill formula of dense MLA, which expands the latents into each head's keys and values.

A query and a key then cost less than a third of the absorbed form's arithmetic. But expanding a key costs as much as
hundreds of queries do, so all query tiles of a sequence must share one expansion, and it has to lie in memory.

That memory is bounded in two ways. The heads take turns in it, in rounds of just enough heads to fill the GPU. And it
holds only as many blocks of keys as fit, for the batch's sequences in order. A query tile expands the other blocks by
itself, with the same products, which is slower and gives the same bits.

A token's keys are one online softmax, in blocks at absolute positions. Keys that only the later rows of a tile may see
leave the sums of the earlier rows unchanged. So neither the batch nor the chunking of a prompt changes a bit.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pd.backends.base import Batch, MLAWeights, TensorPair
from pd.backends.cuda.dtypes import TRITON_DTYPES, dot, load_as, store_rounded
from pd.backends.cuda.formulas import BatchIndex, batch_index, count_sequences, max_sequences, sequence_rows
from pd.backends.cuda.launcher import StridedRows, TritonLauncher, ceil_div, next_power_of_2, strided_rows
from pd.backends.cuda.mla_tiles import (
    LatentCache,
    cache_rows,
    dot_block,
    empty_softmax,
    latent_cache,
    load_pages,
    load_rows,
    normalize_softmax,
    takes_hopper_tiles,
    update_softmax,
    wide_program_warps,
)

_SCRATCH_BYTES = 2**29
_ROUND_TILES = 256  # A round has at least this many query tiles if the batch is all prompts and there are the heads.
_MIN_ROUND_HEADS = 8
_EXPAND_PROGRAMS = 256
_PLAN_BLOCK = tl.constexpr(256)  # how many sequences, tiles or blocks the plan looks at in one go


class _ExpandedShape(NamedTuple):
    """The compile-time constants of the kernels."""

    NUM_HEADS: tl.constexpr
    LATENT_DIM: tl.constexpr
    ROPE_DIM: tl.constexpr
    NOPE_DIM: tl.constexpr
    VALUE_DIM: tl.constexpr
    PAGE_TOKENS: tl.constexpr
    BLOCK_M: tl.constexpr  # tokens of a query tile, which has one head
    BLOCK_N: tl.constexpr  # keys in each iteration of the softmax
    BLOCK_KEYS: tl.constexpr  # keys of a block of the scratch memory, a multiple of BLOCK_N
    BLOCK_K: tl.constexpr  # latent dimensions in each step of an expansion
    BLOCK_ROPE: tl.constexpr  # ROPE_DIM, padded
    BLOCK_NOPE: tl.constexpr  # NOPE_DIM, padded
    BLOCK_V: tl.constexpr  # VALUE_DIM, padded
    DTYPE: tl.constexpr


class _Plan(NamedTuple):
    """The work of one head."""

    counts: Tensor  # [2]: the query tiles, and the blocks in the scratch memory
    tiles: Tensor  # [query tiles]: each one's first token
    block_seqs: Tensor  # [blocks]: each one's sequence
    first_blocks: Tensor  # [sequences]: where each one's blocks begin, which may be beyond the scratch memory


class _Expansion(NamedTuple):
    """The matrices that expand a latent, and the scratch memory that holds their results for a round's heads."""

    key_weights: Tensor  # [NUM_HEADS, NOPE_DIM, LATENT_DIM]
    value_weights: Tensor  # [NUM_HEADS, VALUE_DIM, LATENT_DIM]
    latent_dim: int  # LATENT_DIM again. With a constant, the compiler unrolls the loop over it, and spills registers.
    nope_rows: Tensor  # [heads of a round, keys, BLOCK_NOPE]
    value_rows: Tensor  # [heads of a round, keys, BLOCK_V]
    rope_rows: Tensor  # [keys, BLOCK_ROPE]: a copy, which spares the attention all lookups in the page table


def expanded_attention(
    ops: TritonLauncher,
    queries: TensorPair,
    caches: TensorPair,
    weights: MLAWeights,
    batch: Batch,
    scale: float,
    out: Tensor,
) -> None:
    """Writes the rows of `out` whose tokens take the prefill formula."""
    num_tokens = len(out)
    num_seqs = max_sequences(batch)
    shape = _shape(ops, caches, weights)
    num_heads = shape.NUM_HEADS.value
    block_keys = shape.BLOCK_KEYS.value
    assert weights.w_k.data.is_contiguous()
    assert weights.w_uv.data.is_contiguous()
    full_tiles = ceil_div(num_tokens, shape.BLOCK_M.value)
    round_heads = min(num_heads, max(_MIN_ROUND_HEADS, next_power_of_2(ceil_div(_ROUND_TILES, full_tiles))))

    # The size does not fall as the batch grows, since the pool is sized by the memory that the largest batch takes.
    widths = shape.BLOCK_NOPE.value, shape.BLOCK_V.value
    most_blocks = num_heads * num_seqs * ceil_div(batch.page_table.shape[1] * shape.PAGE_TOKENS.value, block_keys)
    scratch_blocks = min(most_blocks, _SCRATCH_BYTES // (block_keys * sum(widths) * ops.dtype.itemsize))
    max_blocks = scratch_blocks // round_heads
    scratch = [ops.empty(scratch_blocks * block_keys, width, dtype=ops.dtype) for width in widths]
    scratch.append(ops.empty(max_blocks * block_keys, shape.BLOCK_ROPE.value, dtype=ops.dtype))
    expansion = _Expansion(weights.w_k.data, weights.w_uv.data, shape.LATENT_DIM.value, *scratch)
    sizes = 2, full_tiles + num_seqs, max(1, max_blocks), num_seqs
    plan = _Plan(*(ops.empty(size, dtype=torch.int32) for size in sizes))

    index = batch_index(batch)
    common = latent_cache(caches), batch.page_table, batch.page_table.stride(0), expansion, plan, index, num_tokens
    options = {"num_warps": wide_program_warps(ops), "num_stages": _num_stages(ops, shape)}
    ops.launch(_expanded_plan_kernel, (num_seqs,), plan, index, num_tokens, max_blocks, shape)
    for first_head in range(0, num_heads, round_heads):
        heads = min(round_heads, num_heads - first_head)
        grid = heads, max(1, min(max_blocks, _EXPAND_PROGRAMS // heads))
        ops.launch(_expand_kernel, grid, *common, first_head, shape, **options)
        ops.launch(
            _expanded_attention_kernel,
            (heads, full_tiles),
            *(*map(strided_rows, queries), out, scale * math.log2(math.e), *common, first_head, shape),
            **options,
        )


def _num_stages(ops: TritonLauncher, shape: _ExpandedShape) -> int:
    """Returns the depth of the pipelines. The query tile takes shared memory too, as much as a stage or more."""
    key_width = shape.BLOCK_NOPE.value + shape.BLOCK_ROPE.value
    elements = max(shape.BLOCK_M.value * key_width, shape.BLOCK_N.value * (key_width + shape.BLOCK_V.value))
    return 1 if ops.is_amd else min(3, ops.num_stages(elements * ops.dtype.itemsize, programs_per_sm=1))


def _shape(ops: TritonLauncher, caches: TensorPair, weights: MLAWeights) -> _ExpandedShape:
    """Chooses the tile. It decides where sums are cut, so it may not depend on the batch."""
    num_heads, nope_dim, latent_dim = weights.w_k.data.shape
    value_dim = weights.w_uv.out_features
    _, _, page_tokens, rope_dim = caches[1].shape
    if ops.dtype is torch.float32:
        block_m, block_n, block_k = 32, 32, 32
    elif max(nope_dim, value_dim) > 128:
        block_m, block_n, block_k = 64, 32, 32
    elif takes_hopper_tiles(ops):
        block_m, block_n, block_k = 128, 64, 64
    else:
        block_m, block_n, block_k = 128, 32, 32
    return _ExpandedShape(
        NUM_HEADS=tl.constexpr(num_heads),
        LATENT_DIM=tl.constexpr(latent_dim),
        ROPE_DIM=tl.constexpr(rope_dim),
        NOPE_DIM=tl.constexpr(nope_dim),
        VALUE_DIM=tl.constexpr(value_dim),
        PAGE_TOKENS=tl.constexpr(page_tokens),
        BLOCK_M=tl.constexpr(block_m),
        BLOCK_N=tl.constexpr(block_n),
        BLOCK_KEYS=tl.constexpr(block_m),
        BLOCK_K=tl.constexpr(block_k),
        BLOCK_ROPE=tl.constexpr(dot_block(rope_dim)),
        BLOCK_NOPE=tl.constexpr(dot_block(nope_dim)),
        BLOCK_V=tl.constexpr(dot_block(value_dim)),
        DTYPE=tl.constexpr(TRITON_DTYPES[ops.dtype]),
    )


@triton.jit(do_not_specialize=["num_tokens", "max_blocks"])
def _expanded_plan_kernel(
    plan: _Plan, batch: BatchIndex, num_tokens: tl.tensor, max_blocks: tl.tensor, shape: _ExpandedShape
) -> None:
    """Lists one sequence's query tiles and blocks, behind those of the sequences before it."""
    seq = tl.program_id(0)
    num_seqs = count_sequences(batch, num_tokens)
    if seq >= num_seqs:
        return

    first_tile = 0
    first_block = 0
    for first in range(0, seq, _PLAN_BLOCK):
        earlier = first + tl.arange(0, _PLAN_BLOCK)
        tile_counts, block_counts = _count_tiles_and_blocks(batch, tl.minimum(earlier, seq), num_tokens, shape)
        first_tile += tl.sum(tl.where(earlier < seq, tile_counts, 0), 0)
        first_block += tl.sum(tl.where(earlier < seq, block_counts, 0), 0)

    num_tiles, num_blocks = _count_tiles_and_blocks(batch, seq, num_tokens, shape)
    end_block = tl.minimum(first_block + num_blocks, max_blocks)
    start = tl.load(batch.query_start_loc + seq)
    tl.store(plan.first_blocks + seq, first_block)
    for first in range(0, num_tiles, _PLAN_BLOCK):
        tile = first + tl.arange(0, _PLAN_BLOCK)
        tl.store(plan.tiles + first_tile + tile, start + tile * shape.BLOCK_M, tile < num_tiles)
    for first in range(first_block, end_block, _PLAN_BLOCK):
        block = first + tl.arange(0, _PLAN_BLOCK)
        tl.store(plan.block_seqs + block, seq, block < end_block)
    if seq == num_seqs - 1:
        tl.store(plan.counts, first_tile + num_tiles)
        tl.store(plan.counts + 1, end_block)


@triton.jit
def _count_tiles_and_blocks(
    batch: BatchIndex, seq: tl.tensor, num_tokens: tl.tensor, shape: _ExpandedShape
) -> tuple[tl.tensor, ...]:
    start, stop, _ = sequence_rows(batch, seq, num_tokens)
    num_keys = tl.where(stop > start, tl.load(batch.positions + start) + stop - start, 0)
    return (stop - start + shape.BLOCK_M - 1) // shape.BLOCK_M, (num_keys + shape.BLOCK_KEYS - 1) // shape.BLOCK_KEYS


@triton.jit(do_not_specialize=["page_table_stride", "num_tokens", "first_head"])
def _expand_kernel(
    cache: LatentCache,
    page_table_ptr: tl.tensor,  # [sequences, pages]
    page_table_stride: tl.tensor,
    expansion: _Expansion,
    plan: _Plan,
    batch: BatchIndex,
    num_tokens: tl.tensor,
    first_head: tl.tensor,
    shape: _ExpandedShape,
) -> None:
    """Expands a share of the blocks for one head."""
    head = first_head + tl.program_id(0)
    num_blocks = tl.load(plan.counts + 1)
    for block in range(tl.program_id(1), num_blocks, tl.num_programs(1)):
        seq = tl.load(plan.block_seqs + block)
        start, stop, _ = sequence_rows(batch, seq, num_tokens)
        num_keys = tl.load(batch.positions + start) + stop - start
        index = tl.arange(0, shape.BLOCK_KEYS)
        position = (block - tl.load(plan.first_blocks + seq)) * shape.BLOCK_KEYS + index
        pages_ptr = page_table_ptr + seq.to(tl.int64) * page_table_stride
        keys, rope_keys, values = _expand(cache, pages_ptr, position, num_keys, expansion, head, shape)

        key = block * shape.BLOCK_KEYS + index
        ptrs = _scratch_ptrs(expansion, tl.program_id(0), num_blocks * shape.BLOCK_KEYS, key, shape)
        tl.store(ptrs[0], keys)
        tl.store(ptrs[2], values)
        if tl.program_id(0) == 0:
            tl.store(ptrs[1], rope_keys)


@triton.jit
def _scratch_ptrs(
    expansion: _Expansion, round_head: tl.tensor, scratch_keys: tl.tensor, key: tl.tensor, shape: _ExpandedShape
) -> tuple[tl.tensor, ...]:
    """Returns pointers to the NoPE parts, the RoPE parts and the values of some keys in the scratch memory."""
    row = (round_head * scratch_keys + key)[:, None]
    return (
        expansion.nope_rows + row * shape.BLOCK_NOPE + tl.arange(0, shape.BLOCK_NOPE)[None, :],
        expansion.rope_rows + key[:, None] * shape.BLOCK_ROPE + tl.arange(0, shape.BLOCK_ROPE)[None, :],
        expansion.value_rows + row * shape.BLOCK_V + tl.arange(0, shape.BLOCK_V)[None, :],
    )


@triton.jit
def _expand(
    cache: LatentCache,
    pages_ptr: tl.tensor,  # the sequence's row of the page table
    position: tl.tensor,
    num_keys: tl.tensor,
    expansion: _Expansion,
    head: tl.tensor,
    shape: _ExpandedShape,
) -> tuple[tl.tensor, ...]:
    """Returns one head's NoPE keys, RoPE keys and values, in the served dtype. They are zero from `num_keys` on."""
    mask = position < num_keys
    page = load_pages(pages_ptr, position, mask, shape.PAGE_TOKENS)
    latent_ptrs = cache_rows(cache.latents, page, position, shape.LATENT_DIM, shape.PAGE_TOKENS)[:, None]
    offs_nope = tl.arange(0, shape.BLOCK_NOPE)[:, None]
    offs_v = tl.arange(0, shape.BLOCK_V)[:, None]
    key_weight_ptrs = expansion.key_weights + (head * shape.NOPE_DIM + offs_nope) * shape.LATENT_DIM
    value_weight_ptrs = expansion.value_weights + (head * shape.VALUE_DIM + offs_v) * shape.LATENT_DIM

    keys = tl.full((shape.BLOCK_NOPE, position.shape[0]), 0, tl.float32)
    values = tl.full((shape.BLOCK_V, position.shape[0]), 0, tl.float32)
    for k in range(0, expansion.latent_dim, shape.BLOCK_K):
        offs_k = k + tl.arange(0, shape.BLOCK_K)[None, :]
        k_mask = offs_k < shape.LATENT_DIM
        latents = tl.trans(load_as(latent_ptrs + offs_k, mask[:, None] & k_mask, shape.DTYPE))  # [BLOCK_K, keys]
        key_weights = load_as(key_weight_ptrs + offs_k, (offs_nope < shape.NOPE_DIM) & k_mask, shape.DTYPE)
        value_weights = load_as(value_weight_ptrs + offs_k, (offs_v < shape.VALUE_DIM) & k_mask, shape.DTYPE)
        keys = dot(key_weights, latents, keys, shape.DTYPE)
        values = dot(value_weights, latents, values, shape.DTYPE)

    rope_ptrs = cache_rows(cache.rope_keys, page, position, shape.ROPE_DIM, shape.PAGE_TOKENS)
    rope_keys = load_rows(rope_ptrs, mask, shape.ROPE_DIM, shape.BLOCK_ROPE, shape.DTYPE)
    return tl.trans(keys.to(shape.DTYPE)), rope_keys, tl.trans(values.to(shape.DTYPE))


@triton.jit(do_not_specialize=["page_table_stride", "num_tokens", "first_head"])
def _expanded_attention_kernel(
    q_nope: StridedRows,  # [num_tokens, NUM_HEADS * NOPE_DIM]
    q_rope: StridedRows,  # [num_tokens, NUM_HEADS * ROPE_DIM]
    out_ptr: tl.tensor,  # [num_tokens, NUM_HEADS * VALUE_DIM]
    scale: tl.tensor,
    cache: LatentCache,
    page_table_ptr: tl.tensor,
    page_table_stride: tl.tensor,
    expansion: _Expansion,
    plan: _Plan,
    batch: BatchIndex,
    num_tokens: tl.tensor,
    first_head: tl.tensor,
    shape: _ExpandedShape,
) -> None:
    """Computes a share of the query tiles for one head: from last to first, so that the longest start first."""
    head = first_head + tl.program_id(0)
    num_tiles = tl.load(plan.counts)
    for work in tl.range(tl.program_id(1), num_tiles, tl.num_programs(1), disable_licm=True):
        first_token = tl.load(plan.tiles + num_tiles - 1 - work)
        seq = tl.load(batch.seq_ids + first_token)
        _, stop, _ = sequence_rows(batch, seq, num_tokens)
        first_position = tl.load(batch.positions + first_token)
        num_keys = first_position + tl.minimum(stop - first_token, shape.BLOCK_M)
        pages_ptr = page_table_ptr + seq.to(tl.int64) * page_table_stride

        token = first_token.to(tl.int64) + tl.arange(0, shape.BLOCK_M)
        nope_ptrs = q_nope.ptr + token * q_nope.stride + head * shape.NOPE_DIM
        rope_ptrs = q_rope.ptr + token * q_rope.stride + head * shape.ROPE_DIM
        nope_tile = load_rows(nope_ptrs, token < stop, shape.NOPE_DIM, shape.BLOCK_NOPE, shape.DTYPE)
        rope_tile = load_rows(rope_ptrs, token < stop, shape.ROPE_DIM, shape.BLOCK_ROPE, shape.DTYPE)

        # The keys in the scratch memory come first. Of those, the ones before the diagonal need no mask.
        scratch_keys = tl.load(plan.counts + 1) * shape.BLOCK_KEYS
        first_key = tl.load(plan.first_blocks + seq) * shape.BLOCK_KEYS
        num_stored = tl.minimum(tl.maximum(scratch_keys - first_key, 0), num_keys)
        num_unmasked = tl.minimum((first_position + 1) // shape.BLOCK_N * shape.BLOCK_N, num_stored)
        borders = 0, num_unmasked, num_stored, num_keys

        row_max, row_sum, acc = empty_softmax(shape.BLOCK_M, shape.BLOCK_V)
        for part in tl.static_range(3):
            for start in tl.range(borders[part], borders[part + 1], shape.BLOCK_N, disable_licm=part == 2):
                position = start + tl.arange(0, shape.BLOCK_N)
                if part == 2:
                    keys, rope_keys, values = _expand(cache, pages_ptr, position, num_keys, expansion, head, shape)
                else:
                    ptrs = _scratch_ptrs(expansion, tl.program_id(0), scratch_keys, first_key + position, shape)
                    keys = tl.load(ptrs[0])
                    rope_keys = tl.load(ptrs[1])
                    values = tl.load(ptrs[2])
                products = dot(rope_tile, tl.trans(rope_keys), None, shape.DTYPE)  # [BLOCK_M, BLOCK_N]
                products = dot(nope_tile, tl.trans(keys), products, shape.DTYPE)
                if part > 0:
                    lead = tl.arange(0, shape.BLOCK_N)[None, :] - tl.arange(0, shape.BLOCK_M)[:, None]
                    products = tl.where(lead <= first_position - start, products, float("-inf"))
                row_max, row_sum, acc = update_softmax(
                    row_max, row_sum, acc, products, values, scale, shape.DTYPE, FIXED_ORDER=True
                )

        row = tl.arange(0, shape.BLOCK_M)[:, None]
        offs_v = tl.arange(0, shape.BLOCK_V)[None, :]
        tile_ptr = out_ptr + (first_token.to(tl.int64) * shape.NUM_HEADS + head) * shape.VALUE_DIM
        out_mask = (row < num_keys - first_position) & (offs_v < shape.VALUE_DIM)
        out_ptrs = tile_ptr + row * shape.NUM_HEADS * shape.VALUE_DIM + offs_v
        store_rounded(out_ptrs, normalize_softmax(acc, row_sum), out_mask)
