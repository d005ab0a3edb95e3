"""Ragged paged attention, in one kernel for prefill and decode.

The context is cut at every multiple of STRIPE, and the stripes are dealt round to SPLITS splits. Each split has a
softmax of its own, and a row's splits are merged in rising order. All this follows from absolute positions alone.
A sequence with few rows has its splits computed side by side, and a second kernel merges them; for one with many, each
program computes and merges them in turn. So the scratch memory does not grow with the context or the chunk.

A line is one query head of one row, and a tile holds lines of one sequence that share a KV head. Keys that only a
tile's later lines may see have weight zero for the earlier, and leave their sums as they were.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pd.backends.base import Batch
from pd.backends.cuda.dtypes import DTYPES, dot, load_as
from pd.backends.cuda.launcher import (
    PagedCache,
    StridedRows,
    TritonLauncher,
    ceil_div,
    next_power_of_2,
    paged_cache,
    strided_rows,
)

STRIPE = tl.constexpr(256)
SPLITS = tl.constexpr(32)

_NO_PEAK = tl.constexpr(-1e30)  # Finite, so that a split in which a line sees nothing has weight zero and not NaN.
_SPREAD_ROWS = 256  # The scratch memory has room for so many rows, or for one of each sequence.
_SPREAD_PROGRAMS = 2048
_WIDEST_VALUES = 128  # Two tiles of sums must fit in registers, so wider heads are shared among programs.


class _AttentionShape(NamedTuple):
    """All are constants of the kernel."""

    kv_heads: tl.constexpr
    group: tl.constexpr
    size: tl.constexpr
    page_tokens: tl.constexpr
    lines: tl.constexpr
    keys: tl.constexpr
    key_breadth: tl.constexpr
    value_breadth: tl.constexpr
    slices: tl.constexpr
    dtype: tl.constexpr


class _SplitScratch(NamedTuple):
    """Each begins [sequences, their few rows, heads, splits]."""

    peaks: Tensor
    masses: Tensor
    sums: Tensor


def paged_attention(ops: TritonLauncher, queries: Tensor, keys: Tensor, values: Tensor, batch: Batch) -> Tensor:
    _, kv_heads, page_tokens, size = keys.shape
    rows, heads = len(queries), queries.shape[1] // size
    group, breadth = heads // kv_heads, max(16, next_power_of_2(size))
    lines = 32 if ops.dtype is torch.float32 else 64
    step, value_breadth = (lines if breadth <= 128 else lines // 2), min(breadth, _WIDEST_VALUES)
    slices = ceil_div(size, value_breadth)
    sides = kv_heads, group, size, page_tokens, lines, step, breadth, value_breadth, slices, DTYPES[ops.dtype]

    sequences = min(rows, len(batch.query_start_loc) - 1)
    few = min(rows, lines // group, max(1, _SPREAD_ROWS // sequences))
    lanes = min(SPLITS.value, max(4, _SPREAD_PROGRAMS // (sequences * kv_heads)))
    lanes = min(lanes, ceil_div(batch.page_table.shape[1] * page_tokens, STRIPE.value))
    slots = sequences * few * heads * SPLITS.value
    scratch = _SplitScratch(ops.empty(slots), ops.empty(slots), ops.empty(slots, size))

    target, later_tiles = ops.empty(rows, heads * size), ceil_div(rows * group, lines)
    sequence_rows = batch.positions, batch.seq_ids, batch.query_start_loc
    ops.launch(
        _attend,
        ((later_tiles + sequences * lanes) * kv_heads * slices,),
        *(
            strided_rows(queries),
            paged_cache(keys),
            paged_cache(values),
            scratch,
            target,
            math.log2(math.e) / math.sqrt(size),
        ),
        *(
            *sequence_rows,
            batch.page_table,
            batch.page_table.stride(0),
            rows,
            few,
            lanes,
            _AttentionShape(*map(tl.constexpr, sides)),
        ),
        num_stages=min(3, ops.stages(step * (breadth + value_breadth) * ops.dtype.itemsize, programs=2)),
    )
    height = 8
    grid = sequences, ceil_div(few * heads, height)
    ops.launch(_merge_spread, grid, scratch, target, *sequence_rows, rows, few, heads, size, height, breadth)
    return target


@triton.jit(do_not_specialize=["table_stride", "rows", "few", "lanes"])
def _attend(
    queries: StridedRows,
    keys: PagedCache,
    values: PagedCache,
    scratch: _SplitScratch,
    target: tl.tensor,
    scale: tl.tensor,
    positions: tl.tensor,
    owners: tl.tensor,
    starts: tl.tensor,
    tables: tl.tensor,
    table_stride: tl.tensor,
    rows: tl.tensor,
    few: tl.tensor,
    lanes: tl.tensor,
    shape: _AttentionShape,
) -> None:
    program = tl.program_id(0) // shape.slices
    kv_head = program % shape.kv_heads
    owner, tile, lane = _find_tile(program // shape.kv_heads, owners, starts, rows, lanes, shape)
    if owner > tl.load(owners + rows - 1):
        return
    start = tl.load(starts + owner)
    length = tl.load(starts + owner + 1) - start
    spread = length <= few
    if (tile * shape.lines >= length * shape.group) | ((lane > 0) & (length > few)):
        return

    line = tile * shape.lines + tl.arange(0, shape.lines)
    row, head = line // shape.group, kv_head * shape.group + line % shape.group
    position = tl.load(positions + start + row, mask=row < length, other=-1)
    last = tl.max(position, 0)
    if lane * STRIPE > last:
        return

    column = tl.arange(0, shape.key_breadth)[None, :]
    firsts = queries.start + (start + row).to(tl.int64) * queries.stride + head * shape.size
    query = load_as(firsts[:, None] + column, (row < length)[:, None] & (column < shape.size), shape.dtype)
    own = tl.program_id(0) % shape.slices * shape.value_breadth + tl.arange(0, shape.value_breadth)[None, :]
    live = (row < length)[:, None] & (own < shape.size)
    table = tables + owner.to(tl.int64) * table_stride

    peak, mass, total = _nothing(shape.lines, shape.value_breadth)
    for split in range(lane, tl.minimum(last // STRIPE + 1, SPLITS), tl.where(spread, lanes, 1)):
        its_peak, its_mass, its_total = _split(
            query, position, last, split, keys, values, table, kv_head, own, scale, shape
        )
        if spread:
            slot = (((owner * few + row) * shape.kv_heads * shape.group + head) * SPLITS + split).to(tl.int64)
            tl.store(scratch.peaks + slot, its_peak, mask=row < length)
            tl.store(scratch.masses + slot, its_mass, mask=row < length)
            tl.store(scratch.sums + slot[:, None] * shape.size + own, its_total, mask=live)
        else:
            peak, mass, total = _merge(peak, mass, total, its_peak, its_mass, its_total)

    if length > few:
        cells = ((start + row).to(tl.int64) * shape.kv_heads * shape.group + head) * shape.size
        tl.store(target + cells[:, None] + own, _mean(total, mass), mask=live)


@triton.jit
def _find_tile(
    work: tl.tensor, owners: tl.tensor, starts: tl.tensor, rows: tl.tensor, lanes: tl.tensor, shape: _AttentionShape
) -> tuple[tl.tensor, ...]:
    """A sequence, one of its tiles, and the first split to compute. Neither of the two need exist.

    Each sequence's first tile has several lanes. Each later tile follows a full one, which holds exactly one of the
    batch's lines whose index is a multiple of a tile's, and is found through that. The latest, and longest, go first.
    """
    later_tiles = (rows * shape.group + shape.lines - 1) // shape.lines
    if work < later_tiles:
        line = (later_tiles - 1 - work) * shape.lines
        owner = tl.load(owners + line // shape.group)
        tile, lane = (line - tl.load(starts + owner) * shape.group) // shape.lines + 1, work * 0
    else:
        owner, tile, lane = (work - later_tiles) // lanes, work * 0, (work - later_tiles) % lanes
    return owner, tile, lane


@triton.jit
def _split(
    query: tl.tensor,
    position: tl.tensor,
    last: tl.tensor,
    split: tl.tensor,
    keys: PagedCache,
    values: PagedCache,
    table: tl.tensor,
    kv_head: tl.tensor,
    own: tl.tensor,
    scale: tl.tensor,
    shape: _AttentionShape,
) -> tuple[tl.tensor, ...]:
    """Each line's highest score, and relative to that, the sum of its weights and that of its weighted values."""
    stripe_steps: tl.constexpr = STRIPE // shape.keys
    rounds, rest = (last - split * STRIPE) // (SPLITS * STRIPE), (last - split * STRIPE) % (SPLITS * STRIPE)
    column = tl.arange(0, shape.key_breadth)[None, :]

    peak, mass, total = _nothing(shape.lines, shape.value_breadth)
    for step in range(rounds * stripe_steps + tl.minimum(rest // shape.keys + 1, stripe_steps)):
        first = (split + step // stripe_steps * (SPLITS - 1)) * STRIPE + step * shape.keys
        token = first + tl.arange(0, shape.keys)
        page = tl.load(table + token // shape.page_tokens, mask=token <= last, other=0).to(tl.int64)[:, None]
        within, stored = (token % shape.page_tokens * shape.size)[:, None], (token <= last)[:, None]

        cells = keys.start + kv_head * keys.head_stride + page * keys.stride + within + column
        key = load_as(cells, stored & (column < shape.size), shape.dtype)
        scores = dot(query, tl.trans(key), None, shape.dtype) * scale
        scores = tl.where(token[None, :] <= position[:, None], scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, kept = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)

        cells = values.start + kv_head * values.head_stride + page * values.stride + within + own
        value = load_as(cells, stored & (own < shape.size), shape.dtype)
        total = dot(weights, value, total * kept[:, None], shape.dtype)
        peak, mass = higher, mass * kept + tl.sum(weights, 1)
    return peak, mass, total


@triton.jit(do_not_specialize=["rows", "few"])
def _merge_spread(
    scratch: _SplitScratch,
    target: tl.tensor,
    positions: tl.tensor,
    owners: tl.tensor,
    starts: tl.tensor,
    rows: tl.tensor,
    few: tl.tensor,
    heads: tl.constexpr,
    size: tl.constexpr,
    height: tl.constexpr,
    breadth: tl.constexpr,
) -> None:
    owner, first = tl.program_id(0), tl.program_id(1) * height
    if owner > tl.load(owners + rows - 1):
        return
    start = tl.load(starts + owner)
    length = tl.load(starts + owner + 1) - start
    if (length > few) | (first >= length * heads):
        return

    line, column = first + tl.arange(0, height), tl.arange(0, breadth)[None, :]
    exists = line < length * heads
    live = exists[:, None] & (column < size)
    last = tl.max(tl.load(positions + start + line // heads, mask=exists, other=0), 0)

    peak, mass, total = _nothing(height, breadth)
    for split in tl.range(tl.minimum(last // STRIPE + 1, SPLITS), loop_unroll_factor=4):
        slot = (owner * few * heads + line).to(tl.int64) * SPLITS + split
        its_peak = tl.load(scratch.peaks + slot, mask=exists, other=0)
        its_mass = tl.load(scratch.masses + slot, mask=exists, other=1)
        its_total = tl.load(scratch.sums + slot[:, None] * size + column, mask=live, other=0)
        peak, mass, total = _merge(peak, mass, total, its_peak, its_mass, its_total)
    tl.store(target + (start.to(tl.int64) * heads + line[:, None]) * size + column, _mean(total, mass), mask=live)


@triton.jit
def _nothing(lines: tl.constexpr, breadth: tl.constexpr) -> tuple[tl.tensor, ...]:
    zeros = tl.full((lines,), 0, tl.float32)
    return zeros + _NO_PEAK, zeros, tl.full((lines, breadth), 0, tl.float32)


@triton.jit
def _merge(
    peak: tl.tensor, mass: tl.tensor, total: tl.tensor, its_peak: tl.tensor, its_mass: tl.tensor, its_total: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Number by number and with every rounding spelled out, so that both kernels get the same bits."""
    higher = tl.maximum(peak, its_peak)
    kept, added = tl.exp2(peak - higher), tl.exp2(its_peak - higher)
    return higher, mass * kept + its_mass * added, total * kept[:, None] + its_total * added[:, None]


@triton.jit
def _mean(total: tl.tensor, mass: tl.tensor) -> tl.tensor:
    return total * tl.div_rn(tl.full(mass.shape, 1, tl.float32), mass)[:, None]
