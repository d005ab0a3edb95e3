"""Linear layers. A task is one tile of 64 output columns for up to BLOCK_M rows, so its weights stay in cache."""

from typing import NamedTuple

import torch
from torch import Tensor

from pd.backends.base import LinearWeight
from pd.backends.cpu.isa import widening_delays_multiplies
from pd.backends.cpu.jit import Floats, Ints, Kernel, Pointer, inline, retype
from pd.backends.cpu.kernel_graph import KernelCall
from pd.backends.cpu.launcher import CpuKernelLauncher, pointer, require_whole_vectors, with_stride
from pd.backends.cpu.packed_tiles import Rows, packed_matmul, widen_line
from pd.backends.cpu.packing import padded
from pd.backends.cpu.rowwise import quantize_rows, to_bfloat16
from pd.backends.cpu.tiles import TILE_COLUMNS, TILE_PANELS, TILE_ROWS, Panels, tile_matmul
from pd.backends.cpu.vectors import LANES, from_integers, load, silu, store

BLOCK_M = 22 * TILE_ROWS
BLOCK_K = 768  # the inputs whose weights are widened at once, which stay in the L2 cache
MIN_WIDENED_ROWS = 6 * TILE_ROWS  # Fewer rows do not repay a float32 copy of the weights.

# Scratch memory holds a tile of the output, and then the widened weights.
_WIDENED_OFFSET = BLOCK_M * TILE_COLUMNS
_SCRATCH_FLOATS = _WIDENED_OFFSET + BLOCK_K * TILE_COLUMNS


class LinearArgs(NamedTuple):
    """The arguments of all three kernels.

    With int8 weights the input is int16, and an output is their integer product times its row's and column's scales.
    """

    x: Floats  # [rows, in_features], or [rows, heads * in_features] for batched_linear
    x_stride: int
    out: Floats  # [rows, out_features padded to whole tiles], or [rows, heads * out_features] for batched_linear
    out_stride: int
    residual: Floats  # [rows, residual_width]
    residual_stride: int
    residual_width: int  # 0 means that there is no residual
    weights: Floats  # [stack, 4 panels, num_tiles, lines, line_size]
    up_weights: Floats  # read by swiglu_linear alone, whose `weights` are the gate's
    panel_stride: int
    num_tiles: int
    lines: int
    line_size: int
    out_features: int
    in_features: int
    may_widen: int  # whether a task with many rows converts its bfloat16 weights to float32 once for all of them
    is_int8: int
    x_scales: Floats  # [rows, 16], each row's scale in every lane
    scales: Floats  # [stack, num_tiles * 64]
    up_scales: Floats  # likewise
    has_runs: int
    runs: Ints  # [rows, 2]: the length of the run that starts at this row, or 0, and its matrix's index in the stack


def linear(
    ops: CpuKernelLauncher, x: Tensor, weight: LinearWeight, residual: Tensor | None = None, runs: Tensor | None = None
) -> Tensor:
    """Launches `residual + x @ weight.T`.

    With `runs` this is a grouped matmul: each run of rows is multiplied by its own matrix of the stack.
    """
    if residual is not None:
        require_whole_vectors("a layer", weight.out_features)
    out = ops.empty(len(x), padded(weight.out_features))
    _launch(ops, _linear, x, weight, out, residual=residual, runs=runs)
    return out[:, : weight.out_features]


def swiglu_linear(
    ops: CpuKernelLauncher, x: Tensor, gate: LinearWeight, up: LinearWeight, runs: Tensor | None = None
) -> Tensor:
    out = ops.empty(len(x), padded(gate.out_features))
    _launch(ops, _swiglu_linear, x, gate, out, up=up, runs=runs)
    return out[:, : gate.out_features]


def batched_linear(ops: CpuKernelLauncher, x: Tensor, weight: LinearWeight) -> Tensor:
    require_whole_vectors("a head", weight.out_features)
    num_heads = len(weight.data)
    out = ops.empty(len(x), num_heads * weight.out_features)
    _launch(ops, _batched_linear, x, weight, out, num_heads=num_heads)
    return out


def _launch(
    ops: CpuKernelLauncher,
    kernel: Kernel,
    x: Tensor,
    weight: LinearWeight,
    out: Tensor,
    *,
    up: LinearWeight | None = None,
    residual: Tensor | None = None,
    runs: Tensor | None = None,
    num_heads: int = 1,
) -> None:
    """Converts the input to the dtype that the weights are multiplied with, and launches the kernel."""
    up = up or weight  # An unused pointer still needs the right type.
    x_scales = None
    if weight.scales is not None:
        x, x_scales = quantize_rows(ops, x)
    elif ops.uses_bfloat16_dot and weight.data.dtype is torch.bfloat16:
        x = to_bfloat16(ops, x)

    needs_widening = weight.data.dtype is torch.bfloat16 and x.dtype is torch.float32
    _, _, num_tiles, lines, *_ = weight.data.shape
    args = LinearArgs(
        *with_stride(x),
        *with_stride(out),
        *with_stride(residual),
        residual_width=0 if residual is None else weight.out_features,
        weights=pointer(weight.data),
        up_weights=pointer(up.data),
        panel_stride=weight.data.stride(1),
        num_tiles=num_tiles,
        lines=lines,
        line_size=weight.data.stride(3),
        out_features=weight.out_features,
        in_features=weight.in_features,
        may_widen=int(needs_widening and widening_delays_multiplies()),
        is_int8=int(x_scales is not None),
        x_scales=pointer(x_scales),
        scales=pointer(weight.scales),
        up_scales=pointer(up.scales),
        has_runs=int(runs is not None),
        runs=pointer(runs, torch.int32),
    )
    task_rows = BLOCK_M if runs is None else 1  # A run may start at any row.
    ops.launch(KernelCall(kernel, args, task_rows, parts=num_heads * num_tiles, scratch_floats=_SCRATCH_FLOATS), len(x))


class _OutputTile(NamedTuple):
    """Some rows and 64 columns of the product with one matrix of the stack."""

    first_row: int
    rows: int
    stack_index: int
    column_tile: int  # which 64 of that matrix's outputs
    first_input: int  # the column of `x` at which that matrix's inputs start


@inline
def _tile_rows(args: LinearArgs, task_rows: int) -> int:
    """Returns how many of a task's rows make one _OutputTile. More than TILE_ROWS share widened weights."""
    return task_rows if args.may_widen and task_rows >= MIN_WIDENED_ROWS else TILE_ROWS


@inline
def _multiply_widened(args: LinearArgs, x: Floats, rows: int, weights: Floats, out: Rows, widened: Floats) -> None:
    """Multiplies by a float32 copy of BLOCK_K inputs' weights at a time, and prefetches the weights after those."""
    for start in range(0, args.in_features, BLOCK_K):
        count = min(BLOCK_K, args.in_features - start)
        for index in range(0, count, 2):
            for panel in range(TILE_PANELS):
                line = weights + (panel * args.panel_stride + (start + index) * LANES)
                widen_line(line, widened + (index * TILE_COLUMNS + panel * LANES))

        for row in range(0, rows, TILE_ROWS):
            source = Rows(x + (row * args.x_stride + start), args.x_stride)
            target = Rows(out.data + row * out.stride, out.stride)
            panel = min(row // TILE_ROWS, TILE_PANELS - 1)
            upcoming = weights + (panel * args.panel_stride + (start + count) * LANES)
            packed_matmul(min(TILE_ROWS, rows - row), source, widened, count, target, start > 0, upcoming)


@inline
def _compute_tile(
    args: LinearArgs, weights: Floats, scales: Floats, tile: _OutputTile, out: Floats, stride: int, scratch: Floats
) -> None:
    """Writes one tile of `x @ weights.T` to `out`, and dequantizes it if the weights are int8."""
    start = tile.stack_index * TILE_PANELS * args.panel_stride + tile.column_tile * args.lines * args.line_size
    x = args.x + (tile.first_row * args.x_stride + tile.first_input)
    if tile.rows > TILE_ROWS:  # Then `x` is float32, but this branch is compiled for every dtype.
        widened = scratch + _WIDENED_OFFSET
        _multiply_widened(args, retype(x, scratch), tile.rows, weights + start, Rows(out, stride), widened)
        return

    panels = Panels(weights + start, args.lines, args.line_size, args.panel_stride)
    tile_matmul(tile.rows, x, args.x_stride, panels, out, stride, False)
    if args.is_int8:
        tile_scales = scales + (tile.stack_index * args.num_tiles + tile.column_tile) * TILE_COLUMNS
        for index in range(tile.rows):
            x_scale = load(args.x_scales + (tile.first_row + index) * LANES)
            for column in range(0, TILE_COLUMNS, LANES):
                cell = out + (index * stride + column)
                store(cell, from_integers(load(cell)) * x_scale * load(tile_scales + column))


@inline
def _task_extent(args: LinearArgs, row_start: int, row_end: int) -> tuple[int, int]:
    """Returns the row at which a task ends, and the index of its matrix in the stack."""
    if args.has_runs:
        # Adding 0 widens the int32, since numba needs both returns to have one type.
        return row_start + args.runs[2 * row_start], 0 + args.runs[2 * row_start + 1]
    return row_end, 0


def _linear(args_ptr: Pointer[LinearArgs], row_start: int, row_end: int, column_tile: int, scratch: Floats) -> None:
    args = args_ptr[0]
    row_end, stack_index = _task_extent(args, row_start, row_end)
    first_column = column_tile * TILE_COLUMNS
    tile_rows = _tile_rows(args, row_end - row_start)
    for row in range(row_start, row_end, tile_rows):
        tile = _OutputTile(row, min(tile_rows, row_end - row), stack_index, column_tile, 0)
        out = args.out + (row * args.out_stride + first_column)
        _compute_tile(args, args.weights, args.scales, tile, out, args.out_stride, scratch)

        for index in range(tile.rows):
            residual = args.residual + ((row + index) * args.residual_stride + first_column)
            for column in range(0, min(TILE_COLUMNS, args.residual_width - first_column), LANES):
                cell = out + (index * args.out_stride + column)
                store(cell, load(cell) + load(residual + column))


def _swiglu_linear(
    args_ptr: Pointer[LinearArgs], row_start: int, row_end: int, column_tile: int, scratch: Floats
) -> None:
    """Computes the gate's tile into scratch memory and the tile of `up` into the output, and then combines them."""
    args = args_ptr[0]
    row_end, stack_index = _task_extent(args, row_start, row_end)
    tile_rows = _tile_rows(args, row_end - row_start)
    for row in range(row_start, row_end, tile_rows):
        tile = _OutputTile(row, min(tile_rows, row_end - row), stack_index, column_tile, 0)
        out = args.out + (row * args.out_stride + column_tile * TILE_COLUMNS)
        _compute_tile(args, args.weights, args.scales, tile, scratch, TILE_COLUMNS, scratch)
        _compute_tile(args, args.up_weights, args.up_scales, tile, out, args.out_stride, scratch)

        for index in range(tile.rows):
            for column in range(0, TILE_COLUMNS, LANES):
                cell = out + (index * args.out_stride + column)
                store(cell, silu(load(scratch + (index * TILE_COLUMNS + column))) * load(cell))


def _batched_linear(args_ptr: Pointer[LinearArgs], row_start: int, row_end: int, part: int, scratch: Floats) -> None:
    """Computes one tile of one head. It goes through scratch memory, since a last tile may reach into the next head."""
    args = args_ptr[0]
    head, column_tile = divmod(part, args.num_tiles)
    first_column = column_tile * TILE_COLUMNS
    tile_rows = _tile_rows(args, row_end - row_start)
    for row in range(row_start, row_end, tile_rows):
        tile = _OutputTile(row, min(tile_rows, row_end - row), head, column_tile, head * args.in_features)
        _compute_tile(args, args.weights, args.scales, tile, scratch, TILE_COLUMNS, scratch)

        for index in range(tile.rows):
            out = args.out + ((row + index) * args.out_stride + head * args.out_features + first_column)
            for column in range(0, min(TILE_COLUMNS, args.out_features - first_column), LANES):
                store(out + column, load(scratch + (index * TILE_COLUMNS + column)))
