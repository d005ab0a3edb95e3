"""Operations on each row by itself: the embedding, norms and gates.

A line is one head of one row. A tile's shape follows from the width alone, so every line is summed in one order.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from pd.backends.base import LinearWeight
from pd.backends.cuda.launcher import StridedRows, TritonLauncher, ceil_div, next_power_of_2, strided_rows

_TILE_NUMBERS = 2048


def rows_per_tile(size: int) -> int:
    return max(1, _TILE_NUMBERS // next_power_of_2(size))


def launch_elementwise(
    ops: TritonLauncher, kernel: Any, rows: int, width: int, *arguments: object, **named: object
) -> Tensor:
    """Has an elementwise kernel, which takes these arguments and then `target, rows, width`, fill a new tensor."""
    target, breadth = ops.empty(rows, width), min(next_power_of_2(width), 512)
    height = rows_per_tile(breadth)
    grid = ceil_div(rows, height), ceil_div(width, breadth)
    ops.launch(kernel, grid, *arguments, target, rows, width, height=height, breadth=breadth, **named)
    return target


@triton.jit
def elementwise_tile(
    rows: tl.tensor, width: tl.tensor, height: tl.constexpr, breadth: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Of a kernel that `launch_elementwise` launched: its rows, its columns, and where both exist."""
    row = tl.program_id(0).to(tl.int64) * height + tl.arange(0, height)[:, None]
    column = tl.program_id(1) * breadth + tl.arange(0, breadth)[None, :]
    return row, column, (row < rows) & (column < width)


@triton.jit
def logistic(values: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-values))


@triton.jit
def inverse_rms(lines: tl.tensor, size: tl.constexpr, epsilon: tl.tensor) -> tl.tensor:
    return tl.rsqrt(tl.sum(lines * lines, 1, keep_dims=True) / size + epsilon)


def embed(ops: TritonLauncher, tokens: Tensor, table: LinearWeight, first_token: int = 0) -> Tensor:
    return launch_elementwise(
        ops, _embed, len(tokens), table.in_features, tokens, table.data, first_token, table.out_features
    )


def rms_norm(ops: TritonLauncher, source: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    return layer_norm(ops, source, gain, None, epsilon)


def layer_norm(ops: TritonLauncher, source: Tensor, gain: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    """Without a bias, the mean stays in."""
    target, size = ops.empty(*source.shape), len(gain)
    heads, height = source.shape[1] // size, rows_per_tile(size)
    grid = (ceil_div(len(source) * heads, height),)
    arguments = strided_rows(source), gain, bias, epsilon, target, len(source)
    ops.launch(_norm, grid, *arguments, heads, size, height, next_power_of_2(size), num_warps=8)
    return target


def sigmoid_gate(ops: TritonLauncher, source: Tensor, gate: Tensor) -> Tensor:
    step = int(gate.shape[1] > 1)
    return launch_elementwise(
        ops, _gate, len(source), source.shape[1], strided_rows(source), strided_rows(gate), step=step, silu=False
    )


def silu_gate(ops: TritonLauncher, source: Tensor, gate: Tensor) -> Tensor:
    return launch_elementwise(
        ops, _gate, len(source), source.shape[1], strided_rows(source), strided_rows(gate), step=1, silu=True
    )


@triton.jit(do_not_specialize=["first", "count", "rows"])
def _embed(
    tokens: tl.tensor,
    table: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    target: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    height: tl.constexpr,
    breadth: tl.constexpr,
) -> None:
    row, column, live = elementwise_tile(rows, width, height, breadth)
    entry = tl.load(tokens + row, mask=row < rows, other=0).to(tl.int64) - first
    values = tl.load(table + entry * width + column, mask=live & (entry >= 0) & (entry < count), other=0)
    tl.store(target + row * width + column, values.to(tl.float32), mask=live)


@triton.jit(do_not_specialize=["rows"])
def _norm(
    source: StridedRows,
    gain: tl.tensor,
    bias: tl.tensor,
    epsilon: tl.tensor,
    target: tl.tensor,
    rows: tl.tensor,
    heads: tl.constexpr,
    size: tl.constexpr,
    height: tl.constexpr,
    breadth: tl.constexpr,
) -> None:
    line = tl.program_id(0).to(tl.int64) * height + tl.arange(0, height)[:, None]
    column = tl.arange(0, breadth)[None, :]
    live = (line < rows * heads) & (column < size)
    values = tl.load(source.start + line // heads * source.stride + line % heads * size + column, mask=live, other=0)

    if bias is not None:
        values = tl.where(live, values - tl.sum(values, 1, keep_dims=True) / size, 0)
    values = values * inverse_rms(values, size, epsilon) * tl.load(gain + column, mask=column < size)
    if bias is not None:
        values += tl.load(bias + column, mask=column < size)
    tl.store(target + line * size + column, values, mask=live)


@triton.jit(do_not_specialize=["rows"])
def _gate(
    source: StridedRows,
    gate: StridedRows,
    target: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    height: tl.constexpr,
    breadth: tl.constexpr,
    step: tl.constexpr,
    silu: tl.constexpr,
) -> None:
    row, column, live = elementwise_tile(rows, width, height, breadth)
    values = tl.load(source.start + row * source.stride + column, mask=live)
    gates = tl.load(gate.start + row * gate.stride + column * step, mask=live)
    factors = gates * logistic(gates) if silu else logistic(gates)
    tl.store(target + row * width + column, values * factors, mask=live)
