"""Multi-head latent attention, and the indexer that selects its keys.

An attention task is some heads of one token. It gathers that token's keys in blocks of BLOCK_N, whose boundaries follow
from the keys' order alone, so prefill and decode compute the same bits.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from pd.backends.base import Batch, TensorPair
from pd.backends.cpu.jit import Floats, Ints, Pointer, inline, retype
from pd.backends.cpu.kernel_graph import KernelCall
from pd.backends.cpu.launcher import CpuKernelLauncher, pointer, with_stride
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
from pd.backends.cpu.tiles import TILE_COLUMNS, TILE_ROWS, TRANSPOSED_ROWS, Panels, tile_matmul, transpose
from pd.backends.cpu.vectors import LANES, fma, load, maximum, splat, store

BLOCK_M = 8 * TILE_ROWS  # the heads of a task


class MLAArgs(NamedTuple):
    q_latent: Floats  # [tokens, num_heads * latent_size]
    q_latent_stride: int
    q_rope: Floats  # [tokens, num_heads * rotary_size]
    q_rope_stride: int
    out: Floats  # [tokens, num_heads * latent_size]
    out_stride: int
    topk_indices: Ints  # [tokens, top_k]
    top_k: int  # 0 means that a token attends to every position up to its own
    page_table: Ints
    page_table_stride: int
    positions: Ints
    seq_ids: Ints
    latents: Floats  # [pages, 1, page_tokens, latent_size]
    rope_keys: Floats  # [pages, 1, page_tokens, rotary_size]
    page_stride: int
    page_tokens: int
    latent_size: int
    rotary_size: int
    padded_size: int  # latent_size + rotary_size, rounded up to whole tiles
    num_heads: int
    scale: float


def mla_attention(
    ops: CpuKernelLauncher,
    queries: TensorPair,
    caches: TensorPair,
    batch: Batch,
    scale: float,
    topk_indices: Tensor | None = None,
) -> Tensor:
    q_latent, q_rope = queries
    latents, rope_keys = caches
    _, _, page_tokens, latent_size = latents.shape
    assert latents.stride(0) == rope_keys.stride(0) and (topk_indices is None or topk_indices.is_contiguous())
    num_heads = q_latent.shape[1] // latent_size
    padded_size = padded(latent_size + rope_keys.shape[3])
    out = ops.empty(*q_latent.shape)
    args = MLAArgs(
        *with_stride(q_latent),
        *with_stride(q_rope),
        *with_stride(out),
        *with_stride(topk_indices, torch.int32),
        *with_stride(batch.page_table),
        positions=pointer(batch.positions),
        seq_ids=pointer(batch.seq_ids),
        latents=pointer(latents),
        rope_keys=pointer(rope_keys),
        page_stride=latents.stride(0),
        page_tokens=page_tokens,
        latent_size=latent_size,
        rotary_size=rope_keys.shape[3],
        padded_size=padded_size,
        num_heads=num_heads,
        scale=scale,
    )
    # The KV buffer holds a block twice: as rows of [BLOCK_N, padded size], which are the values, and as panels of keys.
    scratch = state_floats(BLOCK_M, padded_size) + 2 * BLOCK_N * padded_size
    head_blocks = -(-num_heads // BLOCK_M)
    ops.launch(KernelCall(_mla_attention, args, task_rows=1, parts=head_blocks, scratch_floats=scratch), len(out))
    return out


@inline
def _to_float32(source: Floats, size: int, target: Floats) -> None:
    for index in range(0, size, LANES):
        store(target + index, load(source + index))


@inline
def _to_panels(rows: Floats, stride: int, num_rows: int, size: int, panels: Floats) -> None:
    """Transposes rows into panels. It rounds `num_rows` up to a multiple of eight, and so may read extra rows."""
    for key in range(0, num_rows, TRANSPOSED_ROWS):
        panel, column = divmod(key, LANES)
        for index in range(0, size, LANES):
            transpose(rows + (key * stride + index), stride, panels + ((panel * size + index) * LANES + column))


@inline
def _gather_keys(args: MLAArgs, row: int, start: int, num_keys: int, keys: Floats) -> None:
    """Copies one block of a token's keys to float32 rows, each with its latent and then its RoPE key."""
    pages = args.page_table + args.seq_ids[row] * args.page_table_stride
    for key in range(num_keys):
        position = args.topk_indices[row * args.top_k + start + key] if args.top_k else start + key
        page_index, within_page = divmod(position, args.page_tokens)
        page = pages[page_index] * args.page_stride
        target = keys + key * args.padded_size
        _to_float32(args.latents + (page + within_page * args.latent_size), args.latent_size, target)
        rope_key = args.rope_keys + (page + within_page * args.rotary_size)
        _to_float32(rope_key, args.rotary_size, target + args.latent_size)


@inline
def _attend_block(args: MLAArgs, state: SoftmaxState, num_heads: int, visible: int) -> None:
    """Scores the gathered block, updates the softmax, and accumulates the block's latents as values."""
    key_size = args.latent_size + args.rotary_size
    stride = state.stride
    keys = Panels(state.kv_buffer + BLOCK_N * stride, key_size, LANES, key_size * LANES)
    _to_panels(state.kv_buffer, stride, visible, key_size, keys.data)

    for head in range(0, num_heads, TILE_ROWS):
        rows = min(TILE_ROWS, num_heads - head)
        tile_matmul(rows, state.queries + head * stride, stride, keys, state.scores + head * BLOCK_N, BLOCK_N, False)
    for head in range(num_heads):
        update_softmax(state, head, visible)

    for column in range(0, args.latent_size, TILE_COLUMNS):
        values = Panels(state.kv_buffer + column, visible, stride, LANES)
        for head in range(0, num_heads, TILE_ROWS):
            probs = state.scores + head * BLOCK_N
            acc = state.acc + (head * stride + column)
            tile_matmul(min(TILE_ROWS, num_heads - head), probs, BLOCK_N, values, acc, stride, True)


def _mla_attention(args_ptr: Pointer[MLAArgs], row: int, row_end: int, head_block: int, scratch: Floats) -> None:
    """Attends for one token and up to BLOCK_M of its heads."""
    args = args_ptr[0]
    first_head = head_block * BLOCK_M
    num_heads = min(BLOCK_M, args.num_heads - first_head)
    state = init_state(scratch, num_heads, args.latent_size, args.padded_size)
    for head in range(num_heads):
        query = state.queries + head * state.stride
        q_latent = args.q_latent + (row * args.q_latent_stride + (first_head + head) * args.latent_size)
        q_rope = args.q_rope + (row * args.q_rope_stride + (first_head + head) * args.rotary_size)
        copy_scaled(q_latent, args.latent_size, args.scale, query)
        copy_scaled(q_rope, args.rotary_size, args.scale, query + args.latent_size)

    seq_len = args.positions[row] + 1
    num_keys = min(seq_len, args.top_k) if args.top_k else seq_len
    for start in range(0, num_keys, BLOCK_N):
        visible = min(BLOCK_N, num_keys - start)
        _gather_keys(args, row, start, visible, state.kv_buffer)
        _attend_block(args, state, num_heads, visible)

    for head in range(num_heads):
        write_output(state, head, args.out + (row * args.out_stride + (first_head + head) * args.latent_size))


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
    page_tokens: int
    head_size: int
    num_heads: int


def indexer_topk(
    ops: CpuKernelLauncher, queries: Tensor, weights: Tensor, keys: Tensor, batch: Batch, top_k: int
) -> Tensor:
    _, _, page_tokens, head_size = keys.shape
    assert page_tokens % TRANSPOSED_ROWS == 0
    topk_indices = ops.empty(len(queries), top_k, torch.int32)
    args = IndexerArgs(
        *with_stride(queries),
        *with_stride(weights),
        *with_stride(keys),
        *with_stride(topk_indices),
        *with_stride(batch.page_table),
        positions=pointer(batch.positions),
        seq_ids=pointer(batch.seq_ids),
        page_tokens=page_tokens,
        head_size=head_size,
        num_heads=weights.shape[1],
    )
    # Scratch memory holds a block's keys as panels, one tile of their products, and then a score for each position.
    scratch = (head_size + TILE_ROWS) * BLOCK_N + padded(batch.page_table.shape[1] * page_tokens)
    ops.launch(KernelCall(_indexer_topk, args, task_rows=1, scratch_floats=scratch), len(queries))
    return topk_indices


@inline
def _score_block(args: IndexerArgs, row: int, start: int, num_keys: int, scratch: Floats, scores: Floats) -> None:
    """Writes `weights @ relu(queries @ key)` for each key of one block."""
    pages = args.page_table + args.seq_ids[row] * args.page_table_stride
    head_size = args.head_size
    for key in range(0, num_keys, TRANSPOSED_ROWS):
        page_index, within_page = divmod(start + key, args.page_tokens)
        rows = args.keys + (pages[page_index] * args.page_stride + within_page * head_size)
        panel, column = divmod(key, LANES)
        _to_panels(rows, head_size, TRANSPOSED_ROWS, head_size, scratch + (panel * head_size * LANES + column))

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
    """Selects one token's positions. A token that sees no more than `top_k` keeps them all."""
    args = args_ptr[0]
    seq_len = args.positions[row] + 1
    topk_indices = args.topk_indices + row * args.top_k
    if seq_len <= args.top_k:
        for position in range(seq_len):
            topk_indices[position] = position
        return

    scores = scratch + (args.head_size + TILE_ROWS) * BLOCK_N
    for start in range(0, seq_len, BLOCK_N):
        _score_block(args, row, start, min(BLOCK_N, seq_len - start), scratch, scores + start)
    _select_topk(retype(scores, topk_indices), seq_len, topk_indices, args.top_k)
