"""Multi-head latent attention in its absorbed form.

A query is one head of one token. A task gathers keys in blocks of BLOCK_N, whose boundaries follow from the keys' order
alone, so a query's bits do not depend on which others share its task. A sequence of few rows is split into small tasks,
so that many threads can work on it. In a longer one, a task takes all heads of several tokens, and those tokens share
each gathered block if they attend to all positions.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from pd.backends.base import Batch, TensorPair
from pd.backends.cpu.formulas import first_decode_row
from pd.backends.cpu.jit import Floats, Ints, Pointer, inline, routine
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
from pd.backends.cpu.vectors import LANES, load, store

MIN_LONG_ROWS = 32
"""A sequence with this many rows in the batch is long, and its rows share the keys that a task loads."""

_SHORT_BLOCK_M = 8 * TILE_ROWS  # the heads of a short sequence's task
_LONG_BLOCK_M = 16 * TILE_ROWS  # the queries of a long sequence's task, rounded down to whole tokens, but at least one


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
    query_start_loc: Ints
    prefill_ends: Ints
    skip_prefill: int
    latents: Floats  # [pages, 1, page_tokens, latent_size]
    rope_keys: Floats  # [pages, 1, page_tokens, rotary_size]
    page_stride: int
    page_tokens: int
    latent_size: int
    rotary_size: int
    padded_size: int  # latent_size + rotary_size, rounded up to whole tiles
    num_heads: int
    head_blocks: int  # the tasks of a short sequence's token
    task_tokens: int  # the tokens of a long sequence's task
    scale: float


def mla_attention(
    ops: CpuKernelLauncher,
    queries: TensorPair,
    caches: TensorPair,
    batch: Batch,
    scale: float,
    topk_indices: Tensor | None = None,
    *,
    skip_prefill: bool = False,
) -> Tensor:
    """Launches the attention. With `skip_prefill`, the rows of the prefill formula are neither read nor written."""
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
        query_start_loc=pointer(batch.query_start_loc),
        prefill_ends=pointer(batch.prefill_ends),
        skip_prefill=int(skip_prefill),
        latents=pointer(latents),
        rope_keys=pointer(rope_keys),
        page_stride=latents.stride(0),
        page_tokens=page_tokens,
        latent_size=latent_size,
        rotary_size=rope_keys.shape[3],
        padded_size=padded_size,
        num_heads=num_heads,
        head_blocks=-(-num_heads // _SHORT_BLOCK_M),
        task_tokens=max(1, _LONG_BLOCK_M // num_heads),
        scale=scale,
    )
    # The KV buffer holds a block twice: as rows of [BLOCK_N, padded size], which are the values, and as panels of keys.
    scratch = state_floats(args.task_tokens * num_heads, padded_size) + 2 * BLOCK_N * padded_size
    ops.launch(KernelCall(_mla_attention, args, task_rows=1, parts=args.head_blocks, scratch_floats=scratch), len(out))
    return out


@inline
def copy_vectors(source: Floats, size: int, target: Floats) -> None:
    """Copies numbers, and converts them to the target's dtype."""
    for index in range(0, size, LANES):
        store(target + index, load(source + index))


@inline
def to_panels(rows: Floats, stride: int, num_rows: int, size: int, panels: Floats) -> None:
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
        copy_vectors(args.latents + (page + within_page * args.latent_size), args.latent_size, target)
        rope_key = args.rope_keys + (page + within_page * args.rotary_size)
        copy_vectors(rope_key, args.rotary_size, target + args.latent_size)


@inline
def _attend_block(args: MLAArgs, state: SoftmaxState, num_tokens: int, num_heads: int, first_visible: int) -> None:
    """Scores the gathered block, updates the softmax, and accumulates the block's latents as values.

    `first_visible` is how many keys the task's first token sees, counted from the block's start.
    """
    num_queries = num_tokens * num_heads
    num_masked = max(0, 1 - first_visible) * num_heads  # queries that see nothing of this block
    num_keys = min(BLOCK_N, first_visible + num_tokens - 1)
    key_size = args.latent_size + args.rotary_size
    stride = state.stride
    keys = Panels(state.kv_buffer + BLOCK_N * stride, key_size, LANES, key_size * LANES)
    to_panels(state.kv_buffer, stride, num_keys, key_size, keys.data)

    for query in range(num_masked, num_queries, TILE_ROWS):
        rows = min(TILE_ROWS, num_queries - query)
        tile_matmul(rows, state.queries + query * stride, stride, keys, state.scores + query * BLOCK_N, BLOCK_N, False)
    for token in range(max(0, 1 - first_visible), num_tokens):
        for head in range(num_heads):
            update_softmax(state, token * num_heads + head, min(BLOCK_N, first_visible + token))

    for column in range(0, args.latent_size, TILE_COLUMNS):
        values = Panels(state.kv_buffer + column, num_keys, stride, LANES)
        for query in range(num_masked, num_queries, TILE_ROWS):
            probs = state.scores + query * BLOCK_N
            acc = state.acc + (query * stride + column)
            tile_matmul(min(TILE_ROWS, num_queries - query), probs, BLOCK_N, values, acc, stride, True)


@routine
def _attend(args: MLAArgs, row: int, num_tokens: int, first_head: int, num_heads: int, scratch: Floats) -> None:
    """Attends for some heads of one token, or of consecutive tokens that each attend to all positions."""
    state = init_state(scratch, num_tokens * num_heads, args.latent_size, args.padded_size)
    for query in range(num_tokens * num_heads):
        token, head = divmod(query, num_heads)
        q_latent = args.q_latent + ((row + token) * args.q_latent_stride + (first_head + head) * args.latent_size)
        q_rope = args.q_rope + ((row + token) * args.q_rope_stride + (first_head + head) * args.rotary_size)
        target = state.queries + query * state.stride
        copy_scaled(q_latent, args.latent_size, args.scale, target)
        copy_scaled(q_rope, args.rotary_size, args.scale, target + args.latent_size)

    last_row = row + num_tokens - 1
    seq_len = args.positions[last_row] + 1
    num_keys = min(seq_len, args.top_k) if args.top_k else seq_len
    for start in range(0, num_keys, BLOCK_N):
        _gather_keys(args, last_row, start, min(BLOCK_N, num_keys - start), state.kv_buffer)
        _attend_block(args, state, num_tokens, num_heads, num_keys - (num_tokens - 1) - start)

    for query in range(num_tokens * num_heads):
        token, head = divmod(query, num_heads)
        out = args.out + ((row + token) * args.out_stride + (first_head + head) * args.latent_size)
        write_output(state, query, out)


def _mla_attention(args_ptr: Pointer[MLAArgs], row: int, row_end: int, head_block: int, scratch: Floats) -> None:
    """Attends for one block of a short sequence's heads, or for a run of a long sequence's tokens.

    It is called for each row and block of heads. A long sequence's runs are dealt out among the blocks in turn, and the
    call returns at once unless its row starts such a run.
    """
    args = args_ptr[0]
    seq = args.seq_ids[row]
    first_row = first_decode_row(args, seq) if args.skip_prefill else args.query_start_loc[seq]
    end_row = args.query_start_loc[seq + 1]
    if row < first_row:
        return
    if end_row - first_row < MIN_LONG_ROWS:
        first_head = head_block * _SHORT_BLOCK_M
        _attend(args, row, 1, first_head, min(_SHORT_BLOCK_M, args.num_heads - first_head), scratch)
        return

    run, within_run = divmod(row - first_row, args.task_tokens)
    if within_run != 0 or run % args.head_blocks != head_block:
        return
    num_tokens = min(args.task_tokens, end_row - row)
    # A token that sees no more than `top_k` positions attends to them all.
    num_sharing = max(1, min(num_tokens, args.top_k - args.positions[row])) if args.top_k else num_tokens
    _attend(args, row, num_sharing, 0, args.num_heads, scratch)
    for token in range(num_sharing, num_tokens):
        _attend(args, row + token, 1, 0, args.num_heads, scratch)
