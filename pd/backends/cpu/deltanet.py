"""Gated DeltaNet's convolution and recurrence. Both go token by token, so a chunk's borders leave no trace."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pd.backends.base import L2_NORM_EPSILON, Batch
from pd.backends.cpu.jit import Floats, Ints, Pointer, inline
from pd.backends.cpu.kernel_graph import KernelCall
from pd.backends.cpu.launcher import CpuKernelLauncher, pointer, require_whole_vectors, with_stride
from pd.backends.cpu.rowwise import TASK_ROWS, sum_of_squares
from pd.backends.cpu.scalars import exp, log1p
from pd.backends.cpu.softmax import copy_scaled
from pd.backends.cpu.vectors import LANES, Vector, fma, load, silu, splat, store


class CausalConvArgs(NamedTuple):
    source: Floats
    source_stride: int
    target: Floats
    width: int
    states: Floats
    slot_stride: int
    owners: Ints
    starts: Ints
    slots: Ints
    parents: Ints
    has_parents: int
    taps: Floats
    window: int
    size: int  # a head's channels


def causal_conv1d(ops: CpuKernelLauncher, source: Tensor, taps: Tensor, states: Tensor, batch: Batch) -> Tensor:
    target, heads = ops.empty(*source.shape), states.shape[1]
    size = source.shape[1] // heads
    require_whole_vectors("a linear-attention head", size)
    operands = *with_stride(source), *with_stride(target), *with_stride(states)
    arguments = CausalConvArgs(*operands, *_sequences(batch), pointer(taps), len(taps), size)
    ops.launch(KernelCall(_convolve, arguments, TASK_ROWS, heads), len(source))
    return target


def _sequences(batch: Batch) -> tuple[Ints, Ints, Ints, Ints, int]:
    parents = pointer(batch.parents, torch.int32), int(batch.parents is not None)
    return pointer(batch.seq_ids), pointer(batch.query_start_loc), pointer(batch.state_slots), *parents


@inline
def _is_branch(call: "CausalConvArgs | DeltaRuleArgs", owner: int) -> bool:
    return call.has_parents != 0 and call.parents[owner] >= 0


@inline
def _tree_end(call: "CausalConvArgs | DeltaRuleArgs", trunk: int) -> int:
    """The row after those of a sequence and its branches."""
    owner = trunk + 1
    while _is_branch(call, owner):
        owner += 1
    return call.starts[owner]


@inline
def _window(call: CausalConvArgs, slot: int, head: int) -> Floats:
    return call.states + (slot * call.slot_stride + head * (call.window - 1) * call.size)


@inline
def _input(call: CausalConvArgs, owner: int, row: int, head: int, index: int) -> Vector:
    """A row before the sequence's first comes from its state."""
    before, slot = call.starts[owner] - row, call.slots[2 * owner]
    if before <= 0:
        return load(call.source + (row * call.source_stride + head * call.size + index))
    if slot < 0:
        return splat(0.0)
    return load(_window(call, slot, head) + ((call.window - 1 - before) * call.size + index))


@inline
def _convolve_row(call: CausalConvArgs, row: int, head: int) -> None:
    owner, oldest = call.owners[row], row + 1 - call.window
    for index in range(0, call.size, LANES):
        channel, sums = head * call.size + index, splat(0.0)
        for tap in range(call.window):
            value = _input(call, owner, oldest + tap, head, index)
            sums = fma(load(call.taps + (tap * call.width + channel)), value, sums)
            if tap > 0 and row + 1 == call.starts[owner + 1]:
                store(_window(call, call.slots[2 * owner + 1], head) + ((tap - 1) * call.size + index), value)
        store(call.target + (row * call.width + channel), silu(sums))


def _convolve(arguments: Pointer[CausalConvArgs], first: int, end: int, head: int, scratch: Floats) -> None:
    """A trunk's last row, which writes its state, goes on through its branches."""
    call = arguments[0]
    for row in range(first, end):
        owner = call.owners[row]
        if not _is_branch(call, owner):
            for current in range(row, _tree_end(call, owner) if row + 1 == call.starts[owner + 1] else row + 1):
                _convolve_row(call, current, head)


class DeltaRuleArgs(NamedTuple):
    source: Floats
    source_stride: int
    controls: Floats
    control_stride: int
    target: Floats
    target_stride: int
    states: Floats
    slot_stride: int
    owners: Ints
    starts: Ints
    slots: Ints
    parents: Ints
    has_parents: int
    decay: Floats
    heads: int
    key_size: int
    value_size: int
    group: int  # heads for each key head


def gated_delta_rule(
    ops: CpuKernelLauncher, source: Tensor, controls: Tensor, decay: Tensor, states: Tensor, batch: Batch
) -> Tensor:
    _, heads, key_size, value_size = states.shape
    require_whole_vectors("a linear-attention head", key_size, value_size)
    group = heads * 2 * key_size // (source.shape[1] - heads * value_size)
    target = ops.empty(len(source), heads * value_size)
    operands = *with_stride(source), *with_stride(controls), *with_stride(target), *with_stride(states)
    arguments = DeltaRuleArgs(*operands, *_sequences(batch), pointer(decay), heads, key_size, value_size, group)
    ops.launch(KernelCall(_recur, arguments, 1, heads, 2 * key_size + value_size), len(source))
    return target


@inline
def _clear(target: Floats, size: int) -> None:
    for index in range(0, size, LANES):
        store(target + index, splat(0.0))


@inline
def _kept_and_moved(call: DeltaRuleArgs, row: int, head: int) -> tuple[Vector, Vector]:
    controls = call.controls + row * call.control_stride
    pace = np.float64(controls[head]) + call.decay[call.heads + head]
    softplus = max(pace, 0.0) + log1p(exp(-abs(pace)))
    kept = exp(-exp(np.float64(call.decay[head])) * softplus)
    return splat(kept), splat(1 / (1 + exp(-np.float64(controls[call.heads + head]))))


@inline
def _take_token(call: DeltaRuleArgs, row: int, head: int, old: Floats, new: Floats, scratch: Floats) -> None:
    key_head, member = divmod(head, call.group)
    keys, size = call.key_size, call.value_size
    source = call.source + (row * call.source_stride + key_head * (2 * keys + call.group * size))
    query, key, change = scratch, scratch + keys, scratch + 2 * keys
    copy_scaled(source, keys, 1 / math.sqrt((sum_of_squares(source, keys) + L2_NORM_EPSILON) * keys), query)
    copy_scaled(source + keys, keys, 1 / math.sqrt(sum_of_squares(source + keys, keys) + L2_NORM_EPSILON), key)
    kept, moved = _kept_and_moved(call, row, head)

    _clear(change, size)
    for line in range(keys):
        weight = splat(key[line])
        for index in range(0, size, LANES):
            store(change + index, fma(weight, load(old + (line * size + index)), load(change + index)))
    for index in range(0, size, LANES):
        value = load(source + (2 * keys + member * size + index))
        store(change + index, (value - kept * load(change + index)) * moved)

    target = call.target + (row * call.target_stride + head * size)
    _clear(target, size)
    for line in range(keys):
        weight, asked = splat(key[line]), splat(query[line])
        for index in range(0, size, LANES):
            cell = fma(weight, load(change + index), kept * load(old + (line * size + index)))
            store(new + (line * size + index), cell)
            store(target + index, fma(asked, cell, load(target + index)))


def _recur(arguments: Pointer[DeltaRuleArgs], first: int, end: int, head: int, scratch: Floats) -> None:
    """Called for each row. A trunk's first row does them all, and its branches'."""
    call = arguments[0]
    trunk = call.owners[first]
    if first != call.starts[trunk] or _is_branch(call, trunk):
        return

    floats = call.key_size * call.value_size
    for row in range(first, _tree_end(call, trunk)):
        owner = call.owners[row]
        old = new = call.states + (call.slots[2 * owner + 1] * call.slot_stride + head * floats)
        if row == call.starts[owner]:
            if call.slots[2 * owner] < 0:
                _clear(new, floats)
            else:
                old = call.states + (call.slots[2 * owner] * call.slot_stride + head * floats)
        _take_token(call, row, head, old, new, scratch)
