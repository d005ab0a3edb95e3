"""The operations that treat each row by itself: norms, gates, RoPE and rounding."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pd.backends.cpu.jit import Floats, Ints, Kernel, Pointer, inline
from pd.backends.cpu.kernel_graph import KernelCall
from pd.backends.cpu.launcher import CpuKernelLauncher, pointer, require_whole_vectors, with_stride
from pd.backends.cpu.scalars import cos_and_sin
from pd.backends.cpu.vectors import (
    LANES,
    fma,
    load,
    maximum,
    reduce_max,
    reduce_sum,
    sigmoid,
    silu,
    splat,
    store,
    store_int16,
)

TASK_ROWS = 16

_LARGEST_WHOLE = 32_766
_LARGEST_SUM = 2**24  # of a row's sizes: times 127, it fits an int32
_FINEST_STEP = 1e-30


class RowwiseArgs(NamedTuple):
    """The arguments of a kernel that maps one or two rows to a row of the same width."""

    source: Floats
    source_stride: int
    other: Floats
    other_stride: int
    target: Floats
    target_stride: int
    width: int
    size: int  # of a head, or of a gate
    epsilon: float
    bias: Floats


def _map_rows(
    ops: CpuKernelLauncher,
    kernel: Kernel,
    source: Tensor,
    other: Tensor | None,
    dtype: torch.dtype = torch.float32,
    size: int = 0,
    epsilon: float = 0.0,
    bias: Tensor | None = None,
) -> Tensor:
    rows, width = source.shape
    require_whole_vectors("a layer", width)
    target = ops.empty(rows, width, dtype)
    operands = *with_stride(source), *with_stride(other), *with_stride(target)
    ops.launch(KernelCall(kernel, RowwiseArgs(*operands, width, size, epsilon, pointer(bias)), TASK_ROWS), rows)
    return target


def to_bfloat16(ops: CpuKernelLauncher, source: Tensor) -> Tensor:
    return _map_rows(ops, _convert, source, None, torch.bfloat16)


def _convert(arguments: Pointer[RowwiseArgs], first: int, end: int, part: int, scratch: Floats) -> None:
    call = arguments[0]
    for row in range(first, end):
        for index in range(0, call.width, LANES):
            value = load(call.source + (row * call.source_stride + index))
            store(call.target + (row * call.target_stride + index), value)


def quantize_rows(ops: CpuKernelLauncher, source: Tensor) -> tuple[Tensor, Tensor]:
    """To int16, and each row's step. The steps are as fine as lets no sum with int8 weights overflow."""
    steps = ops.empty(len(source), LANES)
    return _map_rows(ops, _round, source, steps, torch.int16), steps


def _round(arguments: Pointer[RowwiseArgs], first: int, end: int, part: int, scratch: Floats) -> None:
    call = arguments[0]
    for row in range(first, end):
        source = call.source + row * call.source_stride
        peaks = sums = splat(0.0)
        for index in range(0, call.width, LANES):
            sizes = maximum(load(source + index), splat(0.0) - load(source + index))
            peaks, sums = maximum(peaks, sizes), sums + sizes

        step = splat(reduce_sum(sums) / (_LARGEST_SUM - call.width))
        step = maximum(splat(max(reduce_max(peaks) / _LARGEST_WHOLE, _FINEST_STEP)), step)  # It stays NaN if it is.
        store(call.other + row * call.other_stride, step)
        per_step = splat(1.0) / step
        for index in range(0, call.width, LANES):
            store_int16(call.target + (row * call.target_stride + index), load(source + index) * per_step)


@inline
def sum_of_squares(source: Floats, size: int) -> float:
    squares = splat(0.0)
    for index in range(0, size, LANES):
        value = load(source + index)
        squares = fma(value, value, squares)
    return float(reduce_sum(squares))


def rms_norm(ops: CpuKernelLauncher, source: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    require_whole_vectors("a norm", len(gain))
    return _map_rows(ops, _rms_norm, source, gain, size=len(gain), epsilon=epsilon)


def _rms_norm(arguments: Pointer[RowwiseArgs], first: int, end: int, part: int, scratch: Floats) -> None:
    call = arguments[0]
    for row in range(first, end):
        for head in range(0, call.width, call.size):
            source = call.source + (row * call.source_stride + head)
            target = call.target + (row * call.target_stride + head)
            scale = splat(1 / math.sqrt(sum_of_squares(source, call.size) / call.size + call.epsilon))
            for index in range(0, call.size, LANES):
                store(target + index, load(source + index) * scale * load(call.other + index))


def layer_norm(ops: CpuKernelLauncher, source: Tensor, gain: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    return _map_rows(ops, _layer_norm, source, gain, epsilon=epsilon, bias=bias)


def _layer_norm(arguments: Pointer[RowwiseArgs], first: int, end: int, part: int, scratch: Floats) -> None:
    call = arguments[0]
    for row in range(first, end):
        source, target = call.source + row * call.source_stride, call.target + row * call.target_stride
        sums = splat(0.0)
        for index in range(0, call.width, LANES):
            sums = sums + load(source + index)
        mean = splat(reduce_sum(sums) / call.width)
        for index in range(0, call.width, LANES):
            store(target + index, load(source + index) - mean)

        scale = splat(1 / math.sqrt(sum_of_squares(target, call.width) / call.width + call.epsilon))
        for index in range(0, call.width, LANES):
            store(target + index, fma(load(target + index) * scale, load(call.other + index), load(call.bias + index)))


def sigmoid_gate(ops: CpuKernelLauncher, source: Tensor, gate: Tensor) -> Tensor:
    return _map_rows(ops, _sigmoid_gate, source, gate, size=gate.shape[1])


def _sigmoid_gate(arguments: Pointer[RowwiseArgs], first: int, end: int, part: int, scratch: Floats) -> None:
    call = arguments[0]
    for row in range(first, end):
        gates = call.other + row * call.other_stride
        for index in range(0, call.width, LANES):
            gate = splat(gates[0]) if call.size == 1 else load(gates + index)
            value = load(call.source + (row * call.source_stride + index))
            store(call.target + (row * call.target_stride + index), value * sigmoid(gate))


def silu_gate(ops: CpuKernelLauncher, source: Tensor, gate: Tensor) -> Tensor:
    return _map_rows(ops, _silu_gate, source, gate)


def _silu_gate(arguments: Pointer[RowwiseArgs], first: int, end: int, part: int, scratch: Floats) -> None:
    call = arguments[0]
    for row in range(first, end):
        for index in range(0, call.width, LANES):
            gate = load(call.other + (row * call.other_stride + index))
            value = load(call.source + (row * call.source_stride + index))
            store(call.target + (row * call.target_stride + index), value * silu(gate))


def apply_rope(ops: CpuKernelLauncher, heads: Tensor, rotation: Tensor, head_size: int) -> Tensor:
    assert rotation.stride(0) == rotation.shape[1] <= head_size
    return _map_rows(ops, _rotate, heads, rotation, size=head_size)


def _rotate(arguments: Pointer[RowwiseArgs], first: int, end: int, part: int, scratch: Floats) -> None:
    call = arguments[0]
    half = call.other_stride // 2
    for row in range(first, end):
        rotation = call.other + row * call.other_stride
        for head in range(0, call.width, call.size):
            source = call.source + (row * call.source_stride + head)
            target = call.target + (row * call.target_stride + head)
            for index in range(half):
                cosine, sine = rotation[index], rotation[half + index]
                low, high = source[index], source[half + index]
                target[index] = low * cosine - high * sine
                target[half + index] = high * cosine + low * sine
            for index in range(2 * half, call.size):
                target[index] = source[index]


class RopeCosSinArgs(NamedTuple):
    positions: Ints
    frequencies: Floats
    half: int
    amplitude: float
    target: Floats


def rope_cos_sin(ops: CpuKernelLauncher, positions: Tensor, frequencies: Tensor, amplitude: float = 1.0) -> Tensor:
    target = ops.empty(len(positions), 2 * len(frequencies))
    arguments = RopeCosSinArgs(pointer(positions), pointer(frequencies), len(frequencies), amplitude, pointer(target))
    ops.launch(KernelCall(_rotation, arguments, TASK_ROWS), len(positions))
    return target


def _rotation(arguments: Pointer[RopeCosSinArgs], first: int, end: int, part: int, scratch: Floats) -> None:
    call = arguments[0]
    for row in range(first, end):
        target = call.target + row * 2 * call.half
        for index in range(call.half):
            # Models are trained with the angle rounded to float32.
            angle = np.float64(np.float32(call.positions[row]) * call.frequencies[index])
            cos, sin = cos_and_sin(angle)
            target[index] = call.amplitude * cos
            target[call.half + index] = call.amplitude * sin
