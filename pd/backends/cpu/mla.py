"""Attention over latents, and the indexer that picks its keys.

A task is some heads of one token. It gathers that token's keys in blocks of 64, whose borders follow from their order
alone, so prefill and decode agree.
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

_TASK_HEADS = 8 * TILE_ROWS


class MLAArgs(NamedTuple):
    plain_queries: Floats
    plain_stride: int
    rotary_queries: Floats
    rotary_stride: int
    target: Floats
    target_stride: int
    chosen: Ints
    chosen_count: int  # 0: a row sees every position up to its own
    tables: Ints
    table_stride: int
    positions: Ints
    owners: Ints
    latents: Floats
    rotary_keys: Floats
    page_stride: int
    page_tokens: int
    latent_size: int
    rotary_size: int
    padded_size: int  # of both together
    heads: int
    scale: float


def mla_attention(
    ops: CpuKernelLauncher,
    queries: TensorPair,
    caches: TensorPair,
    batch: Batch,
    scale: float,
    chosen: Tensor | None = None,
) -> Tensor:
    latents, rotary_keys = caches
    _, _, page_tokens, latent_size = latents.shape
    assert latents.stride(0) == rotary_keys.stride(0) and (chosen is None or chosen.is_contiguous())
    heads, size = queries[0].shape[1] // latent_size, padded(latent_size + rotary_keys.shape[3])
    target = ops.empty(*queries[0].shape)
    arguments = MLAArgs(
        *with_stride(queries[0]),
        *with_stride(queries[1]),
        *with_stride(target),
        *with_stride(chosen, torch.int32),
        *with_stride(batch.page_table),
        positions=pointer(batch.positions),
        owners=pointer(batch.seq_ids),
        latents=pointer(latents),
        rotary_keys=pointer(rotary_keys),
        page_stride=latents.stride(0),
        page_tokens=page_tokens,
        latent_size=latent_size,
        rotary_size=rotary_keys.shape[3],
        padded_size=size,
        heads=heads,
        scale=scale,
    )
    scratch = state_floats(_TASK_HEADS, size) + 2 * BLOCK_N * size
    ops.launch(KernelCall(_attend, arguments, 1, -(-heads // _TASK_HEADS), scratch), len(target))
    return target


@inline
def _widen(source: Floats, size: int, target: Floats) -> None:
    for index in range(0, size, LANES):
        store(target + index, load(source + index))


@inline
def _to_panels(rows: Floats, stride: int, count: int, size: int, panels: Floats) -> None:
    """Rows past the count come along, up to a whole eight."""
    for key in range(0, count, TRANSPOSED_ROWS):
        panel, column = divmod(key, LANES)
        for index in range(0, size, LANES):
            transpose(rows + (key * stride + index), stride, panels + ((panel * size + index) * LANES + column))


@inline
def _gather(call: MLAArgs, row: int, start: int, count: int, rows: Floats) -> None:
    table = call.tables + call.owners[row] * call.table_stride
    for key in range(count):
        position = call.chosen[row * call.chosen_count + start + key] if call.chosen_count else start + key
        page_index, within = divmod(position, call.page_tokens)
        page, target = table[page_index] * call.page_stride, rows + key * call.padded_size
        _widen(call.latents + (page + within * call.latent_size), call.latent_size, target)
        _widen(call.rotary_keys + (page + within * call.rotary_size), call.rotary_size, target + call.latent_size)


@inline
def _take_block(call: MLAArgs, work: SoftmaxState, heads: int, visible: int) -> None:
    size, stride = call.latent_size + call.rotary_size, work.stride
    keys = Panels(work.block + BLOCK_N * stride, size, LANES, size * LANES)
    _to_panels(work.block, stride, visible, size, keys.data)

    for head in range(0, heads, TILE_ROWS):
        count = min(TILE_ROWS, heads - head)
        tile_matmul(count, work.queries + head * stride, stride, keys, work.scores + head * BLOCK_N, BLOCK_N, False)
    for head in range(heads):
        update_softmax(work, head, visible)

    for column in range(0, call.latent_size, TILE_COLUMNS):
        values = Panels(work.block + column, visible, stride, LANES)
        for head in range(0, heads, TILE_ROWS):
            weights, sums = work.scores + head * BLOCK_N, work.acc + (head * stride + column)
            tile_matmul(min(TILE_ROWS, heads - head), weights, BLOCK_N, values, sums, stride, True)


def _attend(arguments: Pointer[MLAArgs], row: int, end: int, part: int, scratch: Floats) -> None:
    call = arguments[0]
    first = part * _TASK_HEADS
    heads = min(_TASK_HEADS, call.heads - first)
    work = init_state(scratch, heads, call.latent_size, call.padded_size)
    for head in range(heads):
        query = work.queries + head * work.stride
        plain = call.plain_queries + (row * call.plain_stride + (first + head) * call.latent_size)
        rotary = call.rotary_queries + (row * call.rotary_stride + (first + head) * call.rotary_size)
        copy_scaled(plain, call.latent_size, call.scale, query)
        copy_scaled(rotary, call.rotary_size, call.scale, query + call.latent_size)

    length = call.positions[row] + 1
    length = min(length, call.chosen_count) if call.chosen_count else length
    for start in range(0, length, BLOCK_N):
        visible = min(BLOCK_N, length - start)
        _gather(call, row, start, visible, work.block)
        _take_block(call, work, heads, visible)

    for head in range(heads):
        write_output(work, head, call.target + (row * call.target_stride + (first + head) * call.latent_size))


class IndexerArgs(NamedTuple):
    queries: Floats
    query_stride: int
    weights: Floats
    weight_stride: int
    keys: Floats
    page_stride: int
    chosen: Ints
    chosen_count: int
    tables: Ints
    table_stride: int
    positions: Ints
    owners: Ints
    page_tokens: int
    size: int
    heads: int


def indexer_topk(
    ops: CpuKernelLauncher, queries: Tensor, weights: Tensor, keys: Tensor, batch: Batch, count: int
) -> Tensor:
    _, _, page_tokens, size = keys.shape
    assert page_tokens % TRANSPOSED_ROWS == 0
    chosen = ops.empty(len(queries), count, torch.int32)
    operands = [value for tensor in (queries, weights, keys, chosen, batch.page_table) for value in with_stride(tensor)]
    rest = pointer(batch.positions), pointer(batch.seq_ids), page_tokens, size, weights.shape[1]
    scratch = (size + TILE_ROWS) * BLOCK_N + padded(batch.page_table.shape[1] * page_tokens)
    ops.launch(KernelCall(_choose, IndexerArgs._make([*operands, *rest]), 1, 1, scratch), len(queries))
    return chosen


@inline
def _score_block(call: IndexerArgs, row: int, start: int, count: int, scratch: Floats, scores: Floats) -> None:
    table, size = call.tables + call.owners[row] * call.table_stride, call.size
    for key in range(0, count, TRANSPOSED_ROWS):
        page_index, within = divmod(start + key, call.page_tokens)
        rows, (panel, column) = call.keys + (table[page_index] * call.page_stride + within * size), divmod(key, LANES)
        _to_panels(rows, size, TRANSPOSED_ROWS, size, scratch + (panel * size * LANES + column))

    keys, products = Panels(scratch, size, LANES, size * LANES), scratch + size * BLOCK_N
    for key in range(0, BLOCK_N, LANES):
        store(scores + key, splat(0.0))
    for first in range(0, call.heads, TILE_ROWS):
        heads, queries = min(TILE_ROWS, call.heads - first), call.queries + (row * call.query_stride + first * size)
        tile_matmul(heads, queries, size, keys, products, BLOCK_N, False)
        for head in range(heads):
            weight = splat(call.weights[row * call.weight_stride + first + head])
            for key in range(0, BLOCK_N, LANES):
                product = maximum(load(products + (head * BLOCK_N + key)), splat(0.0))
                store(scores + key, fma(weight, product, load(scores + key)))


@inline
def _count_from(ranks: Ints, length: int, lowest: int) -> int:
    count = 0
    for index in range(length):
        count += ranks[index] >= lowest
    return count


@inline
def _keep_best(ranks: Ints, length: int, chosen: Ints, count: int) -> None:
    """The scores' bits are turned into integers of the same order. Halving then finds the lowest that is kept."""
    for index in range(length):
        ranks[index] ^= (ranks[index] >> 31) & 0x7FFFFFFF
    lowest = -(2**31)
    for bit in range(31, -1, -1):
        if _count_from(ranks, length, lowest + (1 << bit)) >= count:
            lowest += 1 << bit

    ties, kept = count - _count_from(ranks, length, lowest + 1), 0
    for position in range(length):
        ties -= ranks[position] == lowest
        if ranks[position] > lowest or (ranks[position] == lowest and ties >= 0):
            chosen[kept] = position
            kept += 1


def _choose(arguments: Pointer[IndexerArgs], row: int, end: int, part: int, scratch: Floats) -> None:
    call = arguments[0]
    length, chosen = call.positions[row] + 1, call.chosen + row * call.chosen_count
    if length <= call.chosen_count:
        for position in range(length):
            chosen[position] = position
        return

    scores = scratch + (call.size + TILE_ROWS) * BLOCK_N
    for start in range(0, length, BLOCK_N):
        _score_block(call, row, start, min(BLOCK_N, length - start), scratch, scores + start)
    _keep_best(retype(scores, chosen), length, chosen, call.chosen_count)
