"""Attention over latents, and the indexer that picks its keys.

A program takes one row, so prefill and decode are one computation. The row's keys are cut into spans, whose borders
follow from their order alone, and dealt out in turn to a fixed number of parts, which are merged in order.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import is_hip

from pd.backends.base import Batch, TensorPair
from pd.backends.cuda.dtypes import DTYPES, dot, fp8_as_bytes, load_as
from pd.backends.cuda.sampling import LIST_BLOCK, LIST_WARPS, keep_highest

if TYPE_CHECKING:
    from pd.backends.cuda.backend import CudaBackend

_SCRATCH_FLOATS = 2**26
"""Rows take turns at a scratch of this size, or of one row's need if that is more."""

_SPAN = tl.constexpr(512)
_PARTS = tl.constexpr(32)
_SCORING_PARTS = tl.constexpr(64)
_INFINITY = tl.constexpr(math.inf)


def mla_attention(
    ops: CudaBackend, queries: TensorPair, caches: TensorPair, batch: Batch, scale: float, chosen: Tensor | None = None
) -> Tensor:
    (plain, rotary), (latents, rotary_keys) = queries, caches
    _, _, page_tokens, size = latents.shape
    heads, rotary_size = plain.shape[1] // size, rotary_keys.shape[3]
    most_keys = batch.page_table.shape[1] * page_tokens if chosen is None else chosen.shape[1]
    parts = min(triton.cdiv(most_keys, _SPAN.value), _PARTS.value)
    cramped = ops.dtype is torch.float32 or (_on_amd(ops) and latents.dtype is torch.float8_e4m3fn)
    block = 16 if cramped else 32  # what the registers hold
    head_block = min(block, _padded(heads))

    target = plain.new_empty(plain.shape)
    at_once = _rows_at_once(len(plain), heads * parts * (size + 2))
    sums, measures = (plain.new_empty(at_once, heads, parts, width) for width in (size, 2))
    for first, rows in _turns(len(plain), at_once):
        _attend[rows * triton.cdiv(heads, head_block), parts](
            *(plain, plain.stride(0), rotary, rotary.stride(0), scale),
            *(fp8_as_bytes(latents), latents.stride(0), fp8_as_bytes(rotary_keys), rotary_keys.stride(0)),
            *(batch.page_table, batch.page_table.stride(0), batch.positions, batch.seq_ids),
            *(chosen, 0 if chosen is None else chosen.stride(0), most_keys, sums, measures, first),
            heads=heads,
            size=size,
            rotary_size=rotary_size,
            page_tokens=page_tokens,
            head_block=head_block,
            key_block=block,
            size_block=_padded(size),
            rotary_block=_padded(rotary_size),
            dtype=DTYPES[ops.dtype],
            num_warps=_warps(ops),
            num_stages=2,
            enable_fp_fusion=False,
        )
        _merge[rows, heads](
            *(sums, measures, parts, batch.positions, most_keys, target, first),
            size=size,
            size_block=_padded(size),
            enable_fp_fusion=False,
        )
    return target


def _padded(size: int) -> int:
    """The least side of a product's tile that holds this many."""
    return max(16, int(triton.next_power_of_2(size)))


def _on_amd(ops: CudaBackend) -> bool:
    return ops.device.type != "cpu" and bool(is_hip())


def _warps(ops: CudaBackend) -> int:
    """256 threads, since more would each get too few registers."""
    return 4 if _on_amd(ops) else 8


def _rows_at_once(rows: int, row_floats: int) -> int:
    return max(1, min(rows, _SCRATCH_FLOATS // row_floats))


def _turns(rows: int, at_once: int) -> Iterator[tuple[int, int]]:
    return ((first, min(at_once, rows - first)) for first in range(0, rows, at_once))


@triton.jit(do_not_specialize=["table_stride", "most_keys", "first_row"])
def _attend(
    plain_queries: tl.tensor,
    plain_stride: tl.tensor,
    rotary_queries: tl.tensor,
    rotary_stride: tl.tensor,
    scale: tl.tensor,
    latents: tl.tensor,
    latent_page_stride: tl.tensor,
    rotary_keys: tl.tensor,
    rotary_page_stride: tl.tensor,
    tables: tl.tensor,
    table_stride: tl.tensor,
    positions: tl.tensor,
    owners: tl.tensor,
    chosen: tl.tensor,
    chosen_stride: tl.tensor,
    most_keys: tl.tensor,
    part_sums: tl.tensor,
    part_measures: tl.tensor,
    first_row: tl.tensor,
    heads: tl.constexpr,
    size: tl.constexpr,
    rotary_size: tl.constexpr,
    page_tokens: tl.constexpr,
    head_block: tl.constexpr,
    key_block: tl.constexpr,
    size_block: tl.constexpr,
    rotary_block: tl.constexpr,
    dtype: tl.constexpr,
) -> None:
    """Leaves, for some heads and one part, the weighted sums and their measures: peak score and total weight."""
    head_blocks: tl.constexpr = (heads + head_block - 1) // head_block
    turn_row, part = tl.program_id(0) // head_blocks, tl.program_id(1)
    row = (first_row + turn_row).to(tl.int64)
    length = tl.minimum(tl.load(positions + row) + 1, most_keys)
    if part * _SPAN >= length:
        return

    head = tl.program_id(0) % head_blocks * head_block + tl.arange(0, head_block)
    has_head = head < heads
    plain = _vectors(plain_queries + row * plain_stride + head * size, has_head, size, size_block, dtype)
    rotary_starts = rotary_queries + row * rotary_stride + head * rotary_size
    rotary = _vectors(rotary_starts, has_head, rotary_size, rotary_block, dtype)
    table = tables + tl.load(owners + row).to(tl.int64) * table_stride

    peak, total = tl.full([head_block], -_INFINITY, tl.float32), tl.zeros([head_block], tl.float32)
    sums = tl.zeros([head_block, size_block], tl.float32)
    for span in range(part * _SPAN, length, _PARTS * _SPAN):
        for start in range(span, tl.minimum(span + _SPAN, length), key_block):
            index = start + tl.arange(0, key_block)
            seen = index < length
            position = index if chosen is None else tl.load(chosen + row * chosen_stride + index, seen, other=0)
            page, within = tl.load(table + position // page_tokens, seen, other=0).to(tl.int64), position % page_tokens
            values = _vectors(latents + page * latent_page_stride + within * size, seen, size, size_block, dtype)
            key_starts = rotary_keys + page * rotary_page_stride + within * rotary_size
            keys = _vectors(key_starts, seen, rotary_size, rotary_block, dtype)

            scores = dot(plain, tl.trans(values), dot(rotary, tl.trans(keys), None, dtype), dtype)
            scores = tl.where(seen[None, :], scores * scale, -_INFINITY)
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, fading = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
            sums = dot(weights, values, sums * fading[:, None], dtype)
            peak, total = new_peak, total * fading + tl.sum(weights, 1)

    place, column = (turn_row * heads + head) * tl.num_programs(1) + part, tl.arange(0, size_block)[None, :]
    tl.store(part_sums + place[:, None] * size + column, sums, has_head[:, None] & (column < size))
    tl.store(part_measures + 2 * place, peak, has_head)
    tl.store(part_measures + 2 * place + 1, total, has_head)


@triton.jit
def _vectors(
    starts: tl.tensor, wanted: tl.tensor, size: tl.constexpr, block: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """[starts, block], filled up with zeros."""
    column = tl.arange(0, block)[None, :]
    return load_as(starts[:, None] + column, wanted[:, None] & (column < size), dtype)


@triton.jit(do_not_specialize=["parts", "most_keys", "first_row"])
def _merge(
    part_sums: tl.tensor,
    part_measures: tl.tensor,
    parts: tl.tensor,
    positions: tl.tensor,
    most_keys: tl.tensor,
    target: tl.tensor,
    first_row: tl.tensor,
    size: tl.constexpr,
    size_block: tl.constexpr,
) -> None:
    turn_row, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    row, first = (first_row + turn_row).to(tl.int64), (turn_row * heads + head) * parts
    length = tl.minimum(tl.load(positions + row) + 1, most_keys)
    column = tl.arange(0, size_block)

    peak, total = tl.cast(-_INFINITY, tl.float32), tl.cast(0, tl.float32)
    sums = tl.zeros([size_block], tl.float32)
    for part in range(tl.minimum(tl.cdiv(length, _SPAN), parts)):
        part_peak = tl.load(part_measures + 2 * (first + part))
        new_peak = tl.maximum(peak, part_peak)
        weight, fading = tl.exp(part_peak - new_peak), tl.exp(peak - new_peak)
        sums = sums * fading + weight * tl.load(part_sums + (first + part) * size + column, column < size)
        peak, total = new_peak, total * fading + weight * tl.load(part_measures + 2 * (first + part) + 1)
    tl.store(target + (row * heads + head) * size + column, sums / total, column < size)


def indexer_topk(ops: CudaBackend, queries: Tensor, weights: Tensor, keys: Tensor, batch: Batch, count: int) -> Tensor:
    (_, _, page_tokens, size), heads = keys.shape, weights.shape[1]
    spans = triton.cdiv(batch.page_table.shape[1] * page_tokens, _SPAN.value)
    row_floats = 2 * spans * _SPAN.value + LIST_BLOCK

    chosen = batch.positions.new_empty(len(queries), count)
    scratch = queries.new_empty(_rows_at_once(len(queries), row_floats), row_floats)
    for first, rows in _turns(len(queries), len(scratch)):
        _score[rows, min(spans, _SCORING_PARTS.value)](
            *(queries, queries.stride(0), weights, weights.stride(0), fp8_as_bytes(keys), keys.stride(0)),
            *(batch.page_table, batch.page_table.stride(0), batch.positions, batch.seq_ids, scratch, row_floats, first),
            count=count,
            heads=heads,
            size=size,
            page_tokens=page_tokens,
            head_block=_padded(heads),
            key_block=32 if ops.dtype is torch.float32 else 128,
            size_block=_padded(size),
            dtype=DTYPES[ops.dtype],
            num_warps=_warps(ops),
            num_stages=2,
            enable_fp_fusion=False,
        )
        _select[(rows,)](
            *(scratch, row_floats, batch.positions, chosen, first),
            count=count,
            block=LIST_BLOCK,
            num_warps=LIST_WARPS,
            enable_fp_fusion=False,
        )
    return chosen


@triton.jit(do_not_specialize=["table_stride", "first_row"])
def _score(
    queries: tl.tensor,
    query_stride: tl.tensor,
    weights: tl.tensor,
    weight_stride: tl.tensor,
    keys: tl.tensor,
    page_stride: tl.tensor,
    tables: tl.tensor,
    table_stride: tl.tensor,
    positions: tl.tensor,
    owners: tl.tensor,
    scratch: tl.tensor,
    scratch_stride: tl.tensor,
    first_row: tl.tensor,
    count: tl.constexpr,
    heads: tl.constexpr,
    size: tl.constexpr,
    page_tokens: tl.constexpr,
    head_block: tl.constexpr,
    key_block: tl.constexpr,
    size_block: tl.constexpr,
    dtype: tl.constexpr,
) -> None:
    """A score that is not a number becomes the lowest."""
    row, part = (first_row + tl.program_id(0)).to(tl.int64), tl.program_id(1)
    length = tl.load(positions + row) + 1
    if length <= count or part * _SPAN >= length:
        return

    head = tl.arange(0, head_block)
    query = tl.trans(_vectors(queries + row * query_stride + head * size, head < heads, size, size_block, dtype))
    weight = tl.load(weights + row * weight_stride + head, head < heads, other=0.0)
    table = tables + tl.load(owners + row).to(tl.int64) * table_stride
    target = scratch + tl.program_id(0) * scratch_stride

    for span in range(part * _SPAN, length, _SCORING_PARTS * _SPAN):
        for start in range(span, tl.minimum(span + _SPAN, length), key_block):
            position = start + tl.arange(0, key_block)
            seen = position < length
            page = tl.load(table + position // page_tokens, seen, other=0).to(tl.int64)
            some = _vectors(keys + page * page_stride + position % page_tokens * size, seen, size, size_block, dtype)
            scores = tl.sum(tl.maximum(dot(some, query, None, dtype), 0.0) * weight[None, :], 1)
            tl.store(target + position, tl.where(scores == scores, scores, -_INFINITY), seen)


@triton.jit(do_not_specialize=["first_row"])
def _select(
    scratch: tl.tensor,
    scratch_stride: tl.tensor,
    positions: tl.tensor,
    chosen: tl.tensor,
    first_row: tl.tensor,
    count: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row = (first_row + tl.program_id(0)).to(tl.int64)
    length, target = tl.load(positions + row) + 1, chosen + row * count
    if length <= count:
        for start in range(0, count, block):
            position = start + tl.arange(0, block)
            tl.store(target + position, position, position < count)
    else:
        scores = scratch + tl.program_id(0) * scratch_stride
        ids = (scores + length).to(tl.pointer_type(tl.int32))
        keep_highest(scores, length, count, scores, ids, target, scores + 2 * length, block)
