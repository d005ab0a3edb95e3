"""Linear layers.

A few rows must read the weights with the whole card, so a matrix with few outputs is cut along its inputs into parts.
The cuts follow from its shape alone, and a result is always ((residual + first part) + second part) and so on. The
count of rows only decides whether the parts run side by side, to be added afterwards, or one after the other.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from pd.backends.base import LinearWeight
from pd.backends.cuda.dtypes import DTYPES
from pd.backends.cuda.launcher import StridedRows, TritonLauncher, ceil_div, strided_rows
from pd.backends.cuda.rowwise import elementwise_tile, launch_elementwise
from pd.backends.cuda.tiles import TileConfig, WeightStack, matmul_tile, weight_stack

_BUSY_PROGRAMS = 128
"""About as many as a card has multiprocessors. It is not asked, since the cuts are part of the arithmetic."""

_LEAST_PART = 512
_FEW = TileConfig(16, 64, warps=4)


def linear(ops: TritonLauncher, source: Tensor, matrix: LinearWeight, residual: Tensor | None = None) -> Tensor:
    rows, parts = len(source), _parts(matrix)
    tile, width = _tile(rows, matrix), matrix.in_features // parts
    source = _rounded(source, matrix)
    if parts == 1:
        return _products(ops, source, matrix, residual=residual)

    members = matrix.data[0].view(matrix.out_features, parts, width).transpose(0, 1)
    if ceil_div(rows, tile.rows) * ceil_div(matrix.out_features, tile.outputs) < _BUSY_PROGRAMS:
        terms = _products(ops, source, LinearWeight(members, matrix.out_features, width))
        return launch_elementwise(
            ops, _add_parts, rows, matrix.out_features, terms, strided_rows(residual), parts=parts
        )

    for columns, member in zip(source.chunk(parts, dim=1), members.chunk(parts), strict=True):
        residual = _products(ops, columns, LinearWeight(member, matrix.out_features, width), residual=residual)
    assert residual is not None
    return residual


def swiglu_linear(ops: TritonLauncher, source: Tensor, gate: LinearWeight, up: LinearWeight) -> Tensor:
    return _products(ops, _rounded(source, gate), gate, up)


def batched_linear(ops: TritonLauncher, source: Tensor, stack: LinearWeight) -> Tensor:
    return _products(ops, _rounded(source, stack), stack)


def vendor_linear(source: Tensor, matrix: LinearWeight, residual: Tensor | None = None) -> Tensor:
    """The library picks its order of summation by the count of rows."""
    result = functional.linear(source.to(matrix.data.dtype), matrix.data[0])
    return result.float() if residual is None else residual + result


def vendor_swiglu_linear(source: Tensor, gate: LinearWeight, up: LinearWeight) -> Tensor:
    source = source.to(gate.data.dtype)
    return functional.silu(vendor_linear(source, gate)) * functional.linear(source, up.data[0])


def _parts(matrix: LinearWeight) -> int:
    parts, programs = 1, ceil_div(matrix.out_features, _FEW.outputs)
    while 2 * parts * programs <= _BUSY_PROGRAMS and matrix.in_features >= 2 * parts * _LEAST_PART:
        if matrix.in_features % (2 * parts * 64):
            break
        parts *= 2
    return parts


def _tile(rows: int, matrix: LinearWeight, *, gated: bool = False) -> TileConfig:
    if rows <= _FEW.rows:
        return _FEW
    if rows <= 128 or matrix.data.dtype is torch.float32:
        return TileConfig(64, 64, warps=4)
    return TileConfig(128 if rows <= 512 or gated else 256, 128, warps=8)


def _rounded(source: Tensor, matrix: LinearWeight) -> Tensor:
    """Many rows are rounded once, so that tiles are copied as they lie. Few are not worth a launch: the tile rounds."""
    return source.to(matrix.data.dtype) if len(source) > _FEW.rows else source


def _products(
    ops: TritonLauncher,
    source: Tensor,
    stack: LinearWeight,
    up: LinearWeight | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """Each member of the stack times its own columns of the source."""
    rows, members = len(source), len(stack.data)
    tile, target = _tile(rows, stack, gated=up is not None), ops.empty(rows, members * stack.out_features)
    grid = (
        ceil_div(rows, tile.rows),
        ceil_div(stack.out_features, tile.outputs),
        members,
    )  # Neighbours share their weights.
    tensors = strided_rows(source), weight_stack(stack), weight_stack(up), strided_rows(residual), strided_rows(target)
    options = tile.options(ops, source, *filter(None, (stack, up)))
    ops.launch(
        _linear, grid, *tensors, rows, stack.out_features, stack.in_features, DTYPES[stack.data.dtype], **options
    )
    return target


@triton.jit(do_not_specialize=["rows"])
def _linear(
    source: StridedRows,
    stack: WeightStack,
    up: WeightStack,
    residual: StridedRows,
    target: StridedRows,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    dtype: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(tl.int64) * tile_rows
    row = first + tl.arange(0, tile_rows)
    output = tl.program_id(1) * tile_outputs + tl.arange(0, tile_outputs)
    member = tl.program_id(2)
    starts = source.start + row * source.stride + member * inputs
    total = matmul_tile(starts, row < rows, stack, up, member, output, outputs, inputs, depth, dtype)

    # The largest tile and its residual would not fit in registers at once.
    half: tl.constexpr = tile_rows // 2
    halves = total.reshape(tile_outputs, 2, half).permute(0, 2, 1).split()
    for index in tl.static_range(2):
        own, sums = first + index * half + tl.arange(0, half)[None, :], halves[index]
        live = (output[:, None] < outputs) & (own < rows)
        if residual is not None:
            sums += tl.load(residual.start + own * residual.stride + output[:, None], mask=live)
        tl.store(target.start + own * target.stride + member * outputs + output[:, None], sums, mask=live)


@triton.jit(do_not_specialize=["rows"])
def _add_parts(
    terms: tl.tensor,
    residual: StridedRows,
    target: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    height: tl.constexpr,
    breadth: tl.constexpr,
    parts: tl.constexpr,
) -> None:
    row, column, live = elementwise_tile(rows, width, height, breadth)
    firsts = terms + row * parts * width + column
    total = tl.load(firsts, mask=live)
    if residual is not None:
        total += tl.load(residual.start + row * residual.stride + column, mask=live)
    for part in tl.static_range(1, parts):
        total += tl.load(firsts + part * width, mask=live)
    tl.store(target + row * width + column, total, mask=live)
