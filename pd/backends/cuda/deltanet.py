"""Gated DeltaNet's convolution and recurrence. Both go token by token, so a chunk's borders leave no trace.

They fuse a product with a sum only where they say so: a compiler could choose anew in each copy of an unrolled loop.
A sequence may read its state from the slot that it writes it to.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import triton
import triton.language as tl
from torch import Tensor

from pd.backends.base import L2_NORM_EPSILON, Batch

if TYPE_CHECKING:
    from pd.backends.cuda.backend import CudaBackend

_CHANNELS = 512
_COLUMNS = 16  # of a state, which one warp keeps in its registers


def causal_conv1d(ops: CudaBackend, source: Tensor, taps: Tensor, states: Tensor, batch: Batch) -> Tensor:
    rows, width = source.shape
    target = source.new_empty(rows, width)
    _convolve[rows, triton.cdiv(width, _CHANNELS)](
        *(source, source.stride(0), target, taps, states, states.stride(0)),
        *_sequences(batch),
        width=width,
        size=width // states.shape[1],
        window=len(taps),
        block=_CHANNELS,
        enable_fp_fusion=False,
    )
    return target


def _sequences(batch: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor, int]:
    """One compiled kernel serves batches with parents and without, so its sums have one order in both."""
    parents = (batch.query_start_loc, 0) if batch.parents is None else (batch.parents, 1)
    return batch.seq_ids, batch.query_start_loc, batch.state_slots, *parents


@triton.jit(do_not_specialize=["has_parents"])
def _convolve(
    source: tl.tensor,
    source_stride: tl.tensor,
    target: tl.tensor,
    taps: tl.tensor,
    states: tl.tensor,
    slot_stride: tl.tensor,
    owners: tl.tensor,
    starts: tl.tensor,
    slots: tl.tensor,
    parents: tl.tensor,
    has_parents: tl.tensor,
    width: tl.constexpr,
    size: tl.constexpr,
    window: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """The program of a trunk's first row takes all the rows that read its state, writes the new one, and goes on
    through its branches.
    """
    row = tl.program_id(0)
    owner = tl.load(owners + row)
    trunk_row = tl.load(starts + owner)
    if _is_branch(parents, has_parents, owner) or (row > trunk_row and row < trunk_row + window - 1):
        return

    channels = tl.program_id(1) * block + tl.arange(0, block)
    inside = channels < width
    cells = channels // size * (window - 1) * size + channels % size

    trunk = owner
    while (owner == trunk) | ((row == trunk_row) & _is_branch(parents, has_parents, owner)):
        first, end = tl.load(starts + owner), tl.minimum(tl.load(starts + owner + 1), tl.num_programs(0))
        old_slot, new_slot = tl.load(slots + 2 * owner).to(tl.int64), tl.load(slots + 2 * owner + 1).to(tl.int64)
        inputs = source + first.to(tl.int64) * source_stride + channels
        old_end = states + old_slot * slot_stride + cells + (window - 1) * size

        stop = tl.where(owner == trunk, tl.minimum(tl.maximum(row + 1, first + window - 1), end), end)
        for current in range(tl.maximum(row, first), stop):
            sums = tl.zeros([block], tl.float32)
            for tap in tl.static_range(window):
                index = current - first + 1 - window + tap
                values = _input(index, inputs, source_stride, old_end, size, old_slot, inside)
                sums = tl.fma(tl.load(taps + tap * width + channels, inside), values, sums)
            tl.store(target + tl.cast(current, tl.int64) * width + channels, sums * tl.sigmoid(sums), inside)

        if row == trunk_row:
            for tap in tl.static_range(window - 1):
                latest = _input(end - first + 1 - window + tap, inputs, source_stride, old_end, size, old_slot, inside)
                tl.debug_barrier()
                tl.store(states + new_slot * slot_stride + cells + tap * size, latest, inside)
            tl.debug_barrier()
        owner += 1


@triton.jit
def _is_branch(parents: tl.tensor, has_parents: tl.tensor, owner: tl.tensor) -> tl.tensor:
    return tl.load(parents + owner, has_parents != 0, other=-1) >= 0


@triton.jit
def _input(
    index: tl.tensor,
    inputs: tl.tensor,
    stride: tl.tensor,
    old_end: tl.tensor,
    size: tl.constexpr,
    old_slot: tl.tensor,
    inside: tl.tensor,
) -> tl.tensor:
    """A negative index counts back from the end of the old state."""
    index += tl.zeros(inside.shape, tl.int64)
    fresh = tl.load(inputs + index * stride, inside & (index >= 0), other=0.0)
    return tl.where(index >= 0, fresh, _old(old_end + index * size, old_slot, inside & (index < 0)))


@triton.jit
def _old(cells: tl.tensor, slot: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """A negative slot holds zeros. It is spread before it is compared, since the interpreter cannot spread a truth."""
    return tl.load(cells, wanted & (tl.broadcast_to(slot, wanted.shape) >= 0), other=0.0)


def gated_delta_rule(
    ops: CudaBackend, source: Tensor, controls: Tensor, decay: Tensor, states: Tensor, batch: Batch
) -> Tensor:
    rows, (_, heads, key_size, value_size) = len(source), states.shape
    target = source.new_empty(rows, heads * value_size)
    _recur[triton.cdiv(value_size, _COLUMNS), heads, min(rows, len(batch.query_start_loc) - 1)](
        *(source, source.stride(0), controls, controls.stride(0), decay, target, states, states.stride(0)),
        *(*_sequences(batch), rows),
        heads=heads,
        group=heads * 2 * key_size // (source.shape[1] - heads * value_size),
        key_size=key_size,
        value_size=value_size,
        key_block=triton.next_power_of_2(key_size),
        value_block=_COLUMNS,
        epsilon=L2_NORM_EPSILON,
        num_warps=1,
        enable_fp_fusion=False,
    )
    return target


@triton.jit(do_not_specialize=["has_parents", "rows"])
def _recur(
    source: tl.tensor,
    source_stride: tl.tensor,
    controls: tl.tensor,
    control_stride: tl.tensor,
    decay: tl.tensor,
    target: tl.tensor,
    states: tl.tensor,
    slot_stride: tl.tensor,
    owners: tl.tensor,
    starts: tl.tensor,
    slots: tl.tensor,
    parents: tl.tensor,
    has_parents: tl.tensor,
    rows: tl.tensor,
    heads: tl.constexpr,
    group: tl.constexpr,
    key_size: tl.constexpr,
    value_size: tl.constexpr,
    key_block: tl.constexpr,
    value_block: tl.constexpr,
    epsilon: tl.constexpr,
) -> None:
    """A program takes some columns of one head's state through all the rows of a trunk, and then of its branches."""
    head, trunk = tl.program_id(1), tl.program_id(2)
    if (trunk > tl.load(owners + rows - 1)) | _is_branch(parents, has_parents, trunk):
        return

    lines, columns = tl.arange(0, key_block), tl.program_id(0) * value_block + tl.arange(0, value_block)
    has_line, has_column = lines < key_size, columns < value_size
    cells = states + (head * key_size + lines[:, None]) * value_size + columns[None, :]
    inside = has_line[:, None] & has_column[None, :]
    source += head // group * (2 * key_size + group * value_size)
    rate, bias = tl.exp(tl.load(decay + head)), tl.load(decay + heads + head)

    owner = trunk
    while (owner == trunk) | _is_branch(parents, has_parents, owner):
        old_slot, new_slot = tl.load(slots + 2 * owner).to(tl.int64), tl.load(slots + 2 * owner + 1).to(tl.int64)
        state = _old(cells + old_slot * slot_stride, old_slot, inside)
        for index in tl.range(tl.load(starts + owner), tl.minimum(tl.load(starts + owner + 1), rows), num_stages=3):
            row = tl.cast(index, tl.int64)
            inputs, control = source + row * source_stride, controls + row * control_stride + head
            query = tl.load(inputs + lines, has_line, other=0.0)
            key = tl.load(inputs + key_size + lines, has_line, other=0.0)
            value = tl.load(inputs + 2 * key_size + head % group * value_size + columns, has_column, other=0.0)
            query_scale = tl.rsqrt((tl.sum(query * query) + epsilon) * key_size)
            key_scale = tl.rsqrt(tl.sum(key * key) + epsilon)

            state *= tl.exp(-rate * _softplus(tl.load(control) + bias))
            change = (value - tl.sum(key[:, None] * state, 0) * key_scale) * tl.sigmoid(tl.load(control + heads))
            state = tl.fma(key[:, None], (change * key_scale)[None, :], state)
            recalled = tl.sum(query[:, None] * state, 0) * query_scale
            tl.store(target + (row * heads + head) * value_size + columns, recalled, has_column)

        tl.store(cells + new_slot * slot_stride, state, inside)
        tl.debug_barrier()
        owner += 1


@triton.jit
def _softplus(value: tl.tensor) -> tl.tensor:
    """A slow decay rests on digits that adding one would round away, so a series stands in there."""
    small = tl.exp(-tl.abs(value))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return tl.maximum(value, 0.0) + tl.where(small < 1 / 32, series, tl.log(1 + small))
