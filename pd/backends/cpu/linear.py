"""Linear layers. A task is 64 output columns of some rows, so its weights stay in cache."""

from typing import NamedTuple

import torch
from torch import Tensor

from pd.backends.base import LinearWeight
from pd.backends.cpu.jit import Floats, Ints, Kernel, Pointer, inline
from pd.backends.cpu.kernel_graph import KernelCall
from pd.backends.cpu.launcher import CpuKernelLauncher, pointer, require_whole_vectors, with_stride
from pd.backends.cpu.packing import padded
from pd.backends.cpu.rowwise import quantize_rows, to_bfloat16
from pd.backends.cpu.tiles import TILE_COLUMNS, TILE_PANELS, TILE_ROWS, Panels, tile_matmul
from pd.backends.cpu.vectors import LANES, from_integers, load, silu, store

TASK_ROWS = 22 * TILE_ROWS
_SCRATCH_FLOATS = TILE_ROWS * TILE_COLUMNS


class LinearArgs(NamedTuple):
    """With int8 weights, a product is a whole number of its row's steps times its column's scale."""

    source: Floats
    source_stride: int
    target: Floats
    target_stride: int
    residual: Floats
    residual_stride: int
    residual_width: int  # 0: there is none
    weights: Floats  # [members, 4 panels, tiles, lines, line size]
    up_weights: Floats  # read by gated_linear alone, whose `weights` are the gate's
    panel_stride: int
    tiles: int
    lines: int
    line_size: int
    outputs: int
    inputs: int
    is_int8: int
    steps: Floats  # [rows, 16]
    scales: Floats
    up_scales: Floats
    has_runs: int
    runs: Ints  # [rows, 2]: how many rows from this one on are its task, and their member of the stack


def linear(
    ops: CpuKernelLauncher,
    source: Tensor,
    matrix: LinearWeight,
    residual: Tensor | None = None,
    runs: Tensor | None = None,
) -> Tensor:
    if residual is not None:
        require_whole_vectors("a layer", matrix.out_features)
    target = ops.empty(len(source), padded(matrix.out_features))
    _launch(ops, _linear, source, (matrix, matrix), target, residual, runs)
    return target[:, : matrix.out_features]


def swiglu_linear(
    ops: CpuKernelLauncher, source: Tensor, gate: LinearWeight, up: LinearWeight, runs: Tensor | None = None
) -> Tensor:
    target = ops.empty(len(source), padded(gate.out_features))
    _launch(ops, _gated_linear, source, (gate, up), target, None, runs)
    return target[:, : gate.out_features]


def batched_linear(ops: CpuKernelLauncher, source: Tensor, stack: LinearWeight) -> Tensor:
    require_whole_vectors("a head", stack.out_features)
    target = ops.empty(len(source), len(stack.data) * stack.out_features)
    _launch(ops, _head_linear, source, (stack, stack), target, None, None, heads=len(stack.data))
    return target


def _launch(
    ops: CpuKernelLauncher,
    kernel: Kernel,
    source: Tensor,
    matrices: tuple[LinearWeight, LinearWeight],
    target: Tensor,
    residual: Tensor | None,
    runs: Tensor | None,
    heads: int = 1,
) -> None:
    (matrix, up), steps = matrices, None
    if matrix.scales is not None:
        source, steps = quantize_rows(ops, source)
    elif ops.uses_bfloat16_dot and matrix.data.dtype is torch.bfloat16:
        source = to_bfloat16(ops, source)

    _, _, tiles, lines, *_ = matrix.data.shape
    arguments = LinearArgs(
        *with_stride(source),
        *with_stride(target),
        *with_stride(residual),
        residual_width=0 if residual is None else matrix.out_features,
        weights=pointer(matrix.data),
        up_weights=pointer(up.data),
        panel_stride=matrix.data.stride(1),
        tiles=tiles,
        lines=lines,
        line_size=matrix.data.stride(3),
        outputs=matrix.out_features,
        inputs=matrix.in_features,
        is_int8=int(steps is not None),
        steps=pointer(steps),
        scales=pointer(matrix.scales),
        up_scales=pointer(up.scales),
        has_runs=int(runs is not None),
        runs=pointer(runs, torch.int32),
    )
    ops.launch(
        KernelCall(kernel, arguments, TASK_ROWS if runs is None else 1, heads * tiles, _SCRATCH_FLOATS), len(source)
    )


class _OutputTile(NamedTuple):
    row: int
    rows: int
    member: int
    number: int  # which 64 of the member's outputs
    first_input: int


@inline
def _multiply(
    call: LinearArgs, weights: Floats, scales: Floats, tile: _OutputTile, target: Floats, stride: int
) -> None:
    start = tile.member * TILE_PANELS * call.panel_stride + tile.number * call.lines * call.line_size
    panels = Panels(weights + start, call.lines, call.line_size, call.panel_stride)
    source = call.source + (tile.row * call.source_stride + tile.first_input)
    tile_matmul(tile.rows, source, call.source_stride, panels, target, stride, False)

    scales = scales + (tile.member * call.tiles + tile.number) * TILE_COLUMNS
    for index in range(tile.rows if call.is_int8 else 0):
        step = load(call.steps + (tile.row + index) * LANES)
        for column in range(0, TILE_COLUMNS, LANES):
            cell = target + (index * stride + column)
            store(cell, from_integers(load(cell)) * step * load(scales + column))


@inline
def _end_and_member(call: LinearArgs, first: int, end: int) -> tuple[int, int]:
    if call.has_runs:
        return first + call.runs[2 * first], 0 + call.runs[2 * first + 1]
    return end, 0


def _linear(arguments: Pointer[LinearArgs], first: int, end: int, part: int, scratch: Floats) -> None:
    call = arguments[0]
    end, member = _end_and_member(call, first, end)
    for row in range(first, end, TILE_ROWS):
        tile = _OutputTile(row, min(TILE_ROWS, end - row), member, part, 0)
        target = call.target + (row * call.target_stride + part * TILE_COLUMNS)
        _multiply(call, call.weights, call.scales, tile, target, call.target_stride)

        for index in range(tile.rows):
            residual = call.residual + ((row + index) * call.residual_stride + part * TILE_COLUMNS)
            for column in range(0, min(TILE_COLUMNS, call.residual_width - part * TILE_COLUMNS), LANES):
                cell = target + (index * call.target_stride + column)
                store(cell, load(cell) + load(residual + column))


def _gated_linear(arguments: Pointer[LinearArgs], first: int, end: int, part: int, scratch: Floats) -> None:
    call = arguments[0]
    end, member = _end_and_member(call, first, end)
    for row in range(first, end, TILE_ROWS):
        tile = _OutputTile(row, min(TILE_ROWS, end - row), member, part, 0)
        target = call.target + (row * call.target_stride + part * TILE_COLUMNS)
        _multiply(call, call.weights, call.scales, tile, scratch, TILE_COLUMNS)
        _multiply(call, call.up_weights, call.up_scales, tile, target, call.target_stride)

        for index in range(tile.rows):
            for column in range(0, TILE_COLUMNS, LANES):
                cell = target + (index * call.target_stride + column)
                store(cell, silu(load(scratch + (index * TILE_COLUMNS + column))) * load(cell))


def _head_linear(arguments: Pointer[LinearArgs], first: int, end: int, part: int, scratch: Floats) -> None:
    """Through scratch, since a head's last tile may reach into the next head."""
    call = arguments[0]
    head, within = divmod(part, call.tiles)
    for row in range(first, end, TILE_ROWS):
        tile = _OutputTile(row, min(TILE_ROWS, end - row), head, within, head * call.inputs)
        _multiply(call, call.weights, call.scales, tile, scratch, TILE_COLUMNS)

        for index in range(tile.rows):
            target = call.target + ((row + index) * call.target_stride + head * call.outputs + within * TILE_COLUMNS)
            for column in range(0, min(TILE_COLUMNS, call.outputs - within * TILE_COLUMNS), LANES):
                store(target + column, load(scratch + (index * TILE_COLUMNS + column)))
