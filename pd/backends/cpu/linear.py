"""Linear layers. A task is 64 output columns of some rows, so its weights stay in cache."""

from typing import NamedTuple

from pd.backends.cpu.jit import Floats, Pointer, inline
from pd.backends.cpu.tiles import TILE_COLUMNS, TILE_ROWS, Panels, multiply
from pd.backends.cpu.vectors import LANES, exp, from_integers, load, splat, store

TASK_ROWS = 22 * TILE_ROWS
SCRATCH_FLOATS = TILE_ROWS * TILE_COLUMNS


class Linear(NamedTuple):
    """With int8 weights, a product is a whole number of its row's steps times its column's scale."""

    source: Floats
    source_stride: int
    weights: Floats  # [4 panels, parts, lines, line size]
    panel_stride: int
    lines: int
    line_size: int
    up_weights: Floats  # read by gated_linear alone, whose `weights` are the gate's
    target: Floats
    target_stride: int
    residual: Floats
    residual_stride: int
    residual_width: int  # 0: there is none
    is_int8: int
    steps: Floats  # [rows, 16]
    scales: Floats
    up_scales: Floats


@inline
def _tile(
    call: Linear, weights: Floats, scales: Floats, row: int, count: int, part: int, target: Floats, stride: int
) -> None:
    panels = Panels(weights + part * call.lines * call.line_size, call.lines, call.line_size, call.panel_stride)
    multiply(count, call.source + row * call.source_stride, call.source_stride, panels, target, stride, False)

    for index in range(count if call.is_int8 else 0):
        step = load(call.steps + (row + index) * LANES)
        for column in range(0, TILE_COLUMNS, LANES):
            cell = target + (index * stride + column)
            store(cell, from_integers(load(cell)) * step * load(scales + (part * TILE_COLUMNS + column)))


def linear(arguments: Pointer[Linear], first: int, end: int, part: int, scratch: Floats) -> None:
    call = arguments[0]
    for row in range(first, end, TILE_ROWS):
        count = min(TILE_ROWS, end - row)
        target = call.target + (row * call.target_stride + part * TILE_COLUMNS)
        _tile(call, call.weights, call.scales, row, count, part, target, call.target_stride)

        for index in range(count):
            residual = call.residual + ((row + index) * call.residual_stride + part * TILE_COLUMNS)
            for column in range(0, min(TILE_COLUMNS, call.residual_width - part * TILE_COLUMNS), LANES):
                cell = target + (index * call.target_stride + column)
                store(cell, load(cell) + load(residual + column))


def gated_linear(arguments: Pointer[Linear], first: int, end: int, part: int, scratch: Floats) -> None:
    call = arguments[0]
    for row in range(first, end, TILE_ROWS):
        count = min(TILE_ROWS, end - row)
        target = call.target + (row * call.target_stride + part * TILE_COLUMNS)
        _tile(call, call.weights, call.scales, row, count, part, scratch, TILE_COLUMNS)
        _tile(call, call.up_weights, call.up_scales, row, count, part, target, call.target_stride)

        for index in range(count):
            for column in range(0, TILE_COLUMNS, LANES):
                gate = load(scratch + (index * TILE_COLUMNS + column))
                cell = target + (index * call.target_stride + column)
                store(cell, gate / (splat(1.0) + exp(splat(0.0) - gate)) * load(cell))
