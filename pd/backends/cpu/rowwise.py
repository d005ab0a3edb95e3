"""The operations that treat each token's row by itself: norms, gates, RoPE, and the conversion of matmul inputs."""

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

_MAX_INT16 = 32_766
_MAX_ABS_SUM = 2**24  # the limit on a quantized row's sum of magnitudes; times 127, it still fits an int32
_MIN_SCALE = 1e-30


class RowwiseArgs(NamedTuple):
    """The arguments of a kernel that maps each row of `x` to a row of the same width."""

    x: Floats  # [tokens, width]
    x_stride: int
    other: Floats  # the kernel's second operand: a norm's weight, a gate, RoPE's cos_sin, or the scales to write
    other_stride: int
    out: Floats  # [tokens, width]
    out_stride: int
    width: int
    size: int  # of a head, or of a gate
    epsilon: float
    bias: Floats


def _map_rows(
    ops: CpuKernelLauncher,
    kernel: Kernel,
    x: Tensor,
    other: Tensor | None,
    dtype: torch.dtype = torch.float32,
    size: int = 0,
    epsilon: float = 0.0,
    bias: Tensor | None = None,
) -> Tensor:
    """Launches a kernel that takes RowwiseArgs, and returns its output, which has this dtype."""
    rows, width = x.shape
    require_whole_vectors("a layer", width)
    out = ops.empty(rows, width, dtype)
    args = RowwiseArgs(*with_stride(x), *with_stride(other), *with_stride(out), width, size, epsilon, pointer(bias))
    ops.launch(KernelCall(kernel, args, TASK_ROWS), rows)
    return out


def to_bfloat16(ops: CpuKernelLauncher, x: Tensor) -> Tensor:
    return _map_rows(ops, _convert, x, None, torch.bfloat16)


def _convert(args_ptr: Pointer[RowwiseArgs], row_start: int, row_end: int, part: int, scratch: Floats) -> None:
    args = args_ptr[0]
    for row in range(row_start, row_end):
        for index in range(0, args.width, LANES):
            value = load(args.x + (row * args.x_stride + index))
            store(args.out + (row * args.out_stride + index), value)


def quantize_rows(ops: CpuKernelLauncher, x: Tensor) -> tuple[Tensor, Tensor]:
    """Quantizes each row to int16. Returns the rows, and [tokens, 16] with each row's scale in every lane.

    A scale is large enough that the row fits in int16, and that its dot product with int8 weights fits in int32.
    """
    scales = ops.empty(len(x), LANES)
    return _map_rows(ops, _quantize_rows, x, scales, torch.int16), scales


def _quantize_rows(args_ptr: Pointer[RowwiseArgs], row_start: int, row_end: int, part: int, scratch: Floats) -> None:
    args = args_ptr[0]
    for row in range(row_start, row_end):
        x = args.x + row * args.x_stride
        abs_max = splat(0.0)
        abs_sum = splat(0.0)
        for index in range(0, args.width, LANES):
            magnitudes = maximum(load(x + index), splat(0.0) - load(x + index))
            abs_max = maximum(abs_max, magnitudes)
            abs_sum = abs_sum + magnitudes

        scale = splat(reduce_sum(abs_sum) / (_MAX_ABS_SUM - args.width))
        scale = maximum(splat(max(reduce_max(abs_max) / _MAX_INT16, _MIN_SCALE)), scale)  # A NaN stays NaN.
        store(args.other + row * args.other_stride, scale)
        inv_scale = splat(1.0) / scale
        for index in range(0, args.width, LANES):
            store_int16(args.out + (row * args.out_stride + index), load(x + index) * inv_scale)


@inline
def sum_of_squares(x: Floats, size: int) -> float:
    acc = splat(0.0)
    for index in range(0, size, LANES):
        value = load(x + index)
        acc = fma(value, value, acc)
    return float(reduce_sum(acc))


def rms_norm(ops: CpuKernelLauncher, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    require_whole_vectors("a norm", len(weight))
    return _map_rows(ops, _rms_norm, x, weight, size=len(weight), epsilon=epsilon)


def _rms_norm(args_ptr: Pointer[RowwiseArgs], row_start: int, row_end: int, part: int, scratch: Floats) -> None:
    args = args_ptr[0]
    weight = args.other
    for row in range(row_start, row_end):
        for head_start in range(0, args.width, args.size):
            x = args.x + (row * args.x_stride + head_start)
            out = args.out + (row * args.out_stride + head_start)
            inv_rms = splat(1 / math.sqrt(sum_of_squares(x, args.size) / args.size + args.epsilon))
            for index in range(0, args.size, LANES):
                store(out + index, load(x + index) * inv_rms * load(weight + index))


class AddRMSNormArgs(NamedTuple):
    x: Floats  # [tokens, width]
    x_stride: int
    residual: Floats  # [tokens, width]
    residual_stride: int
    weight: Floats  # [width]
    out: Floats  # [tokens, width]
    width: int
    epsilon: float


def add_rms_norm(ops: CpuKernelLauncher, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    rows, width = x.shape
    require_whole_vectors("a norm", width)
    out = ops.empty(rows, width)
    args = AddRMSNormArgs(*with_stride(x), *with_stride(residual), pointer(weight), pointer(out), width, epsilon)
    ops.launch(KernelCall(_add_rms_norm, args, TASK_ROWS), rows)
    return out


def _add_rms_norm(args_ptr: Pointer[AddRMSNormArgs], row_start: int, row_end: int, part: int, scratch: Floats) -> None:
    args = args_ptr[0]
    for row in range(row_start, row_end):
        x = args.x + row * args.x_stride
        residual = args.residual + row * args.residual_stride
        squares = splat(0.0)
        for index in range(0, args.width, LANES):
            value = load(residual + index) + load(x + index)
            store(residual + index, value)
            squares = fma(value, value, squares)

        out = args.out + row * args.width
        inv_rms = splat(1 / math.sqrt(float(reduce_sum(squares)) / args.width + args.epsilon))
        for index in range(0, args.width, LANES):
            store(out + index, load(residual + index) * inv_rms * load(args.weight + index))


def layer_norm(ops: CpuKernelLauncher, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    return _map_rows(ops, _layer_norm, x, weight, epsilon=epsilon, bias=bias)


def _layer_norm(args_ptr: Pointer[RowwiseArgs], row_start: int, row_end: int, part: int, scratch: Floats) -> None:
    args = args_ptr[0]
    weight = args.other
    for row in range(row_start, row_end):
        x = args.x + row * args.x_stride
        out = args.out + row * args.out_stride
        acc = splat(0.0)
        for index in range(0, args.width, LANES):
            acc = acc + load(x + index)
        mean = splat(reduce_sum(acc) / args.width)
        for index in range(0, args.width, LANES):
            store(out + index, load(x + index) - mean)

        inv_std = splat(1 / math.sqrt(sum_of_squares(out, args.width) / args.width + args.epsilon))
        for index in range(0, args.width, LANES):
            store(out + index, fma(load(out + index) * inv_std, load(weight + index), load(args.bias + index)))


def sigmoid_gate(ops: CpuKernelLauncher, x: Tensor, gate: Tensor) -> Tensor:
    return _map_rows(ops, _sigmoid_gate, x, gate, size=gate.shape[1])


def _sigmoid_gate(args_ptr: Pointer[RowwiseArgs], row_start: int, row_end: int, part: int, scratch: Floats) -> None:
    args = args_ptr[0]
    for row in range(row_start, row_end):
        gates = args.other + row * args.other_stride
        for index in range(0, args.width, LANES):
            gate = splat(gates[0]) if args.size == 1 else load(gates + index)
            value = load(args.x + (row * args.x_stride + index))
            store(args.out + (row * args.out_stride + index), value * sigmoid(gate))


def silu_gate(ops: CpuKernelLauncher, x: Tensor, gate: Tensor) -> Tensor:
    return _map_rows(ops, _silu_gate, x, gate)


def _silu_gate(args_ptr: Pointer[RowwiseArgs], row_start: int, row_end: int, part: int, scratch: Floats) -> None:
    args = args_ptr[0]
    for row in range(row_start, row_end):
        for index in range(0, args.width, LANES):
            gate = load(args.other + (row * args.other_stride + index))
            value = load(args.x + (row * args.x_stride + index))
            store(args.out + (row * args.out_stride + index), value * silu(gate))


def apply_rope(ops: CpuKernelLauncher, x: Tensor, cos_sin: Tensor, head_size: int) -> Tensor:
    assert cos_sin.stride(0) == cos_sin.shape[1] <= head_size  # The kernel uses the stride as the rotary size.
    return _map_rows(ops, _apply_rope, x, cos_sin, size=head_size)


def _apply_rope(args_ptr: Pointer[RowwiseArgs], row_start: int, row_end: int, part: int, scratch: Floats) -> None:
    args = args_ptr[0]
    half = args.other_stride // 2
    for row in range(row_start, row_end):
        cos_sin = args.other + row * args.other_stride
        for head_start in range(0, args.width, args.size):
            x = args.x + (row * args.x_stride + head_start)
            out = args.out + (row * args.out_stride + head_start)
            for index in range(half):
                cos = cos_sin[index]
                sin = cos_sin[half + index]
                x1 = x[index]
                x2 = x[half + index]
                out[index] = x1 * cos - x2 * sin
                out[half + index] = x2 * cos + x1 * sin
            for index in range(2 * half, args.size):
                out[index] = x[index]


class RopeCosSinArgs(NamedTuple):
    positions: Ints  # [tokens]
    frequencies: Floats  # [half]
    half: int  # of the rotary size
    scale: float
    out: Floats  # [tokens, 2 * half]


def rope_cos_sin(ops: CpuKernelLauncher, positions: Tensor, frequencies: Tensor, scale: float = 1.0) -> Tensor:
    out = ops.empty(len(positions), 2 * len(frequencies))
    args = RopeCosSinArgs(pointer(positions), pointer(frequencies), len(frequencies), scale, pointer(out))
    ops.launch(KernelCall(_rope_cos_sin, args, TASK_ROWS), len(positions))
    return out


def _rope_cos_sin(args_ptr: Pointer[RopeCosSinArgs], row_start: int, row_end: int, part: int, scratch: Floats) -> None:
    args = args_ptr[0]
    for row in range(row_start, row_end):
        out = args.out + row * 2 * args.half
        for index in range(args.half):
            # Models are trained with the angle rounded to float32.
            angle = np.float64(np.float32(args.positions[row]) * args.frequencies[index])
            cos, sin = cos_and_sin(angle)
            out[index] = args.scale * cos
            out[args.half + index] = args.scale * sin
