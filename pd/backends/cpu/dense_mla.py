"""Multi-head latent attention over all positions, and its prefill formula, which expands the latents.

A task is one head and up to BLOCK_M rows. For each block of BLOCK_N latents, it computes that head's keys and values
into scratch memory, and all its rows attend to them. The expansion costs as much as some 400 rows do at DeepSeek's
sizes, and every chunk of a prompt repeats it, so long chunks are much faster than short ones.

A key and a value depend on their own latent alone, and blocks begin at absolute positions. Chunking therefore changes
no bit.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from pd.backends.base import Batch, MLAWeights, TensorPair
from pd.backends.cpu.formulas import DecodeRowLauncher, first_decode_row
from pd.backends.cpu.jit import Floats, Ints, Pointer, inline, retype
from pd.backends.cpu.kernel_graph import KernelCall
from pd.backends.cpu.launcher import CpuKernelLauncher, pointer, with_stride
from pd.backends.cpu.linear import batched_linear
from pd.backends.cpu.mla import copy_vectors, mla_attention, to_panels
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
from pd.backends.cpu.tiles import TILE_COLUMNS, TILE_PANELS, TILE_ROWS, TRANSPOSED_ROWS, Panels, tile_matmul
from pd.backends.cpu.vectors import LANES, from_integers, load, maximum, reduce_max, splat, store, store_int16

BLOCK_M = 2048
"""The most rows of a task. Each takes about 2 kB of a thread's scratch memory."""

_QUERIES_AT_ONCE = 8 * TILE_ROWS  # Their scores stay in cache from Q @ K.T to P @ V.
_MIN_SCALE = 1e-30


class ExpandedMLAArgs(NamedTuple):
    q_nope: Floats  # [tokens, heads * nope_size]
    q_nope_stride: int
    q_rope: Floats  # [tokens, heads * rotary_size]
    q_rope_stride: int
    out: Floats  # [tokens, heads * value_size]
    out_stride: int
    page_table: Ints
    page_table_stride: int
    positions: Ints
    seq_ids: Ints
    query_start_loc: Ints
    prefill_ends: Ints
    latents: Floats  # [pages, 1, page_tokens, latent_size]
    rope_keys: Floats  # [pages, 1, page_tokens, rotary_size]
    page_stride: int
    page_tokens: int
    w_k: Floats  # [heads, 4 panels, tiles, lines, line_size]
    w_v: Floats  # likewise
    lines: int
    line_size: int
    input_type: Floats  # a null pointer to the dtype that the weights are multiplied with
    is_int8: int
    int16_limit: float  # for a quantized latent, so that its product with int8 weights fits an int32
    k_scales: Floats  # [heads, tiles * 64]
    v_scales: Floats  # likewise
    latent_size: int
    rotary_size: int
    nope_size: int
    value_size: int
    stride: int  # the larger of a key's size and a value's, rounded up to whole tiles
    scale: float


def dense_mla_attention(
    ops: CpuKernelLauncher, queries: TensorPair, caches: TensorPair, weights: MLAWeights, batch: Batch, scale: float
) -> Tensor:
    """Launches both formulas. Each skips the other's rows."""
    q_nope, q_rope = queries
    decode_ops = DecodeRowLauncher(ops, batch)
    q_latent = batched_linear(decode_ops, q_nope, weights.w_uk)
    latents = mla_attention(ops, (q_latent, q_rope), caches, batch, scale, skip_prefill=True)
    out = batched_linear(decode_ops, latents, weights.w_uv)
    _attend_expanded(ops, queries, caches, weights, batch, scale, out)
    return out


def _attend_expanded(
    ops: CpuKernelLauncher,
    queries: TensorPair,
    caches: TensorPair,
    weights: MLAWeights,
    batch: Batch,
    scale: float,
    out: Tensor,
) -> None:
    """Fills the output's rows of the prefill formula."""
    latents, rope_keys = caches
    _, _, page_tokens, latent_size = latents.shape
    assert page_tokens % TRANSPOSED_ROWS == 0
    rotary_size = rope_keys.shape[3]
    w_k = weights.w_k
    w_v = weights.w_uv
    num_heads, _, _, lines, *_ = w_k.data.shape

    input_dtype = torch.float32
    if w_k.scales is not None:
        input_dtype = torch.int16
    elif ops.uses_bfloat16_dot and w_k.data.dtype is torch.bfloat16:
        input_dtype = torch.bfloat16

    args = ExpandedMLAArgs(
        *with_stride(queries[0]),
        *with_stride(queries[1]),
        *with_stride(out),
        *with_stride(batch.page_table),
        positions=pointer(batch.positions),
        seq_ids=pointer(batch.seq_ids),
        query_start_loc=pointer(batch.query_start_loc),
        prefill_ends=pointer(batch.prefill_ends),
        latents=pointer(latents),
        rope_keys=pointer(rope_keys),
        page_stride=latents.stride(0),
        page_tokens=page_tokens,
        w_k=pointer(w_k.data),
        w_v=pointer(w_v.data),
        lines=lines,
        line_size=w_k.data.stride(3),
        input_type=pointer(None, input_dtype),
        is_int8=int(input_dtype is torch.int16),
        int16_limit=float(min(2**15, 2**24 // latent_size) - 2),
        k_scales=pointer(w_k.scales),
        v_scales=pointer(w_v.scales),
        latent_size=latent_size,
        rotary_size=rotary_size,
        nope_size=w_k.out_features,
        value_size=w_v.out_features,
        stride=padded(max(w_k.out_features + rotary_size, w_v.out_features)),
        scale=scale,
    )
    scratch = state_floats(min(BLOCK_M, len(out)), args.stride) + BLOCK_N * (latent_size + LANES + 2 * args.stride)
    ops.launch(KernelCall(_expanded_mla, args, BLOCK_M, parts=num_heads, scratch_floats=scratch), len(out))


class _KVBlock(NamedTuple):
    """The layout of a task's KV buffer, which holds BLOCK_N positions."""

    latents: Floats  # [BLOCK_N, latent_size], in the weights' input dtype
    latent_scales: Floats  # [BLOCK_N, 16], for int8 weights; the same in every lane
    keys: Floats  # [4 panels, nope_size + rotary_size, 16]
    rows: Floats  # [BLOCK_N, stride]: the keys until they are transposed, and then the values


@inline
def _init_block(args: ExpandedMLAArgs, buffer: Floats) -> _KVBlock:
    latent_scales = buffer + BLOCK_N * args.latent_size
    keys = latent_scales + BLOCK_N * LANES
    return _KVBlock(retype(buffer, args.input_type), latent_scales, keys, keys + BLOCK_N * args.stride)


@inline
def _quantize_latent(args: ExpandedMLAArgs, latent: Floats, target: Floats, target_scale: Floats) -> None:
    abs_max = splat(0.0)
    for index in range(0, args.latent_size, LANES):
        abs_max = maximum(abs_max, maximum(load(latent + index), splat(0.0) - load(latent + index)))
    scale = splat(max(reduce_max(abs_max) / args.int16_limit, _MIN_SCALE))
    store(target_scale, scale)
    for index in range(0, args.latent_size, LANES):
        store_int16(target + index, load(latent + index) / scale)


@inline
def _project(
    args: ExpandedMLAArgs, block: _KVBlock, num_keys: int, weights: Floats, scales: Floats, head: int, size: int
) -> None:
    """Multiplies the block's latents by one head's matrix of `size` outputs, into the block's rows."""
    num_tiles = (size + TILE_COLUMNS - 1) // TILE_COLUMNS
    tile_size = args.lines * args.line_size
    for tile in range(num_tiles):
        data = weights + (head * TILE_PANELS * num_tiles + tile) * tile_size
        panels = Panels(data, args.lines, args.line_size, num_tiles * tile_size)
        target = block.rows + tile * TILE_COLUMNS
        for key in range(0, num_keys, TILE_ROWS):
            latents = block.latents + key * args.latent_size
            rows = min(TILE_ROWS, num_keys - key)
            tile_matmul(rows, latents, args.latent_size, panels, target + key * args.stride, args.stride, False)

    if args.is_int8:
        head_scales = scales + head * num_tiles * TILE_COLUMNS
        for key in range(num_keys):
            latent_scale = load(block.latent_scales + key * LANES)
            for column in range(0, num_tiles * TILE_COLUMNS, LANES):
                cell = block.rows + (key * args.stride + column)
                store(cell, from_integers(load(cell)) * latent_scale * load(head_scales + column))


@inline
def _expand_block(args: ExpandedMLAArgs, block: _KVBlock, pages: Ints, head: int, start: int, num_keys: int) -> None:
    """Computes one head's keys and values for the positions from `start` on."""
    for key in range(num_keys):
        page_index, within_page = divmod(start + key, args.page_tokens)
        latent = args.latents + (pages[page_index] * args.page_stride + within_page * args.latent_size)
        target = block.latents + key * args.latent_size
        if args.is_int8:
            _quantize_latent(args, latent, target, block.latent_scales + key * LANES)
        else:
            copy_vectors(latent, args.latent_size, target)

    _project(args, block, num_keys, args.w_k, args.k_scales, head, args.nope_size)
    for key in range(num_keys):
        page_index, within_page = divmod(start + key, args.page_tokens)
        rope_key = args.rope_keys + (pages[page_index] * args.page_stride + within_page * args.rotary_size)
        copy_vectors(rope_key, args.rotary_size, block.rows + (key * args.stride + args.nope_size))
    to_panels(block.rows, args.stride, num_keys, args.nope_size + args.rotary_size, block.keys)
    _project(args, block, num_keys, args.w_v, args.v_scales, head, args.value_size)


@inline
def _attend_block(
    args: ExpandedMLAArgs, state: SoftmaxState, block: _KVBlock, first: int, end: int, first_visible: int
) -> None:
    """Attends to the expanded block for some of the task's queries.

    `first_visible` is how many keys the task's first query sees, counted from the block's start.
    """
    stride = args.stride
    key_size = args.nope_size + args.rotary_size
    keys = Panels(block.keys, key_size, LANES, key_size * LANES)
    for query in range(first, end, TILE_ROWS):
        rows = min(TILE_ROWS, end - query)
        tile_matmul(rows, state.queries + query * stride, stride, keys, state.scores + query * BLOCK_N, BLOCK_N, False)
    for query in range(first, end):
        update_softmax(state, query, min(BLOCK_N, first_visible + query))

    for column in range(0, args.value_size, TILE_COLUMNS):
        for query in range(first, end, TILE_ROWS):
            rows = min(TILE_ROWS, end - query)
            values = Panels(block.rows + column, min(BLOCK_N, first_visible + query + rows - 1), stride, LANES)
            acc = state.acc + (query * stride + column)
            tile_matmul(rows, state.scores + query * BLOCK_N, BLOCK_N, values, acc, stride, True)


@inline
def _attend_rows(args: ExpandedMLAArgs, row: int, num_rows: int, head: int, scratch: Floats) -> None:
    """Attends for one head of consecutive tokens of a sequence."""
    state = init_state(scratch, num_rows, args.value_size, args.stride)
    block = _init_block(args, state.kv_buffer)
    for query in range(num_rows):
        q_nope = args.q_nope + ((row + query) * args.q_nope_stride + head * args.nope_size)
        q_rope = args.q_rope + ((row + query) * args.q_rope_stride + head * args.rotary_size)
        target = state.queries + query * args.stride
        copy_scaled(q_nope, args.nope_size, args.scale, target)
        copy_scaled(q_rope, args.rotary_size, args.scale, target + args.nope_size)

    pages = args.page_table + args.seq_ids[row] * args.page_table_stride
    position = args.positions[row]
    seq_len = position + num_rows
    for start in range(0, seq_len, BLOCK_N):
        _expand_block(args, block, pages, head, start, min(BLOCK_N, seq_len - start))
        for first in range(max(0, start - position), num_rows, _QUERIES_AT_ONCE):
            _attend_block(args, state, block, first, min(num_rows, first + _QUERIES_AT_ONCE), position + 1 - start)

    for query in range(num_rows):
        write_output(state, query, args.out + ((row + query) * args.out_stride + head * args.value_size))


def _expanded_mla(args_ptr: Pointer[ExpandedMLAArgs], row_start: int, row_end: int, head: int, scratch: Floats) -> None:
    """Attends for one head of those of the rows that take the prefill formula, a sequence at a time."""
    args = args_ptr[0]
    for seq in range(args.seq_ids[row_start], args.seq_ids[row_end - 1] + 1):
        first_row = max(row_start, args.query_start_loc[seq])
        num_rows = min(row_end, first_decode_row(args, seq)) - first_row
        if num_rows > 0:
            _attend_rows(args, first_row, num_rows, head, scratch)
