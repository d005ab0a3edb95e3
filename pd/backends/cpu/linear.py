"""Linear layers. A task is 64 output columns of some rows, so its weights stay in cache."""

from typing import NamedTuple

from pd.backends.cpu.jit import Floats, Pointer, inline
from pd.backends.cpu.tiles import TILE_COLUMNS, TILE_ROWS, Panels, multiply
from pd.backends.cpu.vectors import LANES, exp, load, splat, store

TASK_ROWS = 22 * TILE_ROWS
SCRATCH_FLOATS = TILE_ROWS * TILE_COLUMNS


class Linear(NamedTuple):
    source: Floats
    source_stride: int
    weights: Floats  # [4 panels, parts, lines, line size]
    panel_stride: int
    lines: int
    line_size: int
    up_weights: Floats  # read by gated_linear alone, whose `weights` are the gate's
    target: Floats
    target_stride: int


@inline
def _panels(call: Linear, weights: Floats, part: int) -> Panels:
    return Panels(weights + part * call.lines * call.line_size, call.lines, call.line_size, call.panel_stride)


def linear(arguments: Pointer[Linear], first: int, end: int, part: int, scratch: Floats) -> None:
    call = arguments[0]
    panels = _panels(call, call.weights, part)

    for row in range(first, end, TILE_ROWS):
        count = min(TILE_ROWS, end - row)
        source = call.source + row * call.source_stride
        target = call.target + (row * call.target_stride + part * TILE_COLUMNS)
        multiply(count, source, call.source_stride, panels, target, call.target_stride, False)


def gated_linear(arguments: Pointer[Linear], first: int, end: int, part: int, scratch: Floats) -> None:
    call = arguments[0]
    gate_panels = _panels(call, call.weights, part)
    up_panels = _panels(call, call.up_weights, part)

    for row in range(first, end, TILE_ROWS):
        count = min(TILE_ROWS, end - row)
        source = call.source + row * call.source_stride
        target = call.target + (row * call.target_stride + part * TILE_COLUMNS)
        multiply(count, source, call.source_stride, gate_panels, scratch, TILE_COLUMNS, False)
        multiply(count, source, call.source_stride, up_panels, target, call.target_stride, False)

        for index in range(count):
            for column in range(0, TILE_COLUMNS, LANES):
                gate = load(scratch + (index * TILE_COLUMNS + column))
                cell = target + (index * call.target_stride + column)
                store(cell, gate / (splat(1.0) + exp(splat(0.0) - gate)) * load(cell))
