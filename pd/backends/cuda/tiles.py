"""One tile of a matmul, for linear layers and experts alike.

A result is a chain of matrix instructions along the inputs, each of which adds a few products to the sum so far.
Other rows and other outputs never enter that chain. So the count of rows may choose how many rows and outputs a tile
has, its warps, and how far its loads run ahead. It may not choose the chain: the instruction, the `depth` of a step
(after which FP8 weights are scaled), or where the inputs are cut into parts. Those follow from the weights alone.

The weights are the left factor, and a tile has at least 64 outputs. That way one row takes the same instruction as a
thousand: Hopper's needs a left factor of 64 lines, and would otherwise give way to an older one when rows are few.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pd.backends.base import LinearWeight
from pd.backends.cuda.dtypes import dot, fp8_as_bytes, load_as
from pd.backends.cuda.launcher import TritonLauncher
from pd.backends.cuda.rowwise import logistic

_STEP_BYTES = 128


class WeightStack(NamedTuple):
    """A stack of matrices. FP8 weights have a scale for each block; for other weights the block's sides are zero."""

    start: Tensor
    member_stride: int
    stride: int
    scales: Tensor
    scale_member_stride: int
    scale_stride: int
    block_height: tl.constexpr
    block_width: tl.constexpr


class TileConfig(NamedTuple):
    rows: int
    outputs: int
    warps: int

    def options(self, ops: TritonLauncher, source: Tensor, *matrices: LinearWeight) -> dict[str, int]:
        depth = min(_depth(matrix, ops.dtype) for matrix in matrices)
        weight_bytes = sum(matrix.data.itemsize for matrix in matrices)
        stage_bytes = depth * (self.rows * source.itemsize + self.outputs * weight_bytes)
        widens = any(matrix.block_size for matrix in matrices)  # which takes shared memory too
        stages = ops.stages(stage_bytes, programs=2 if self.warps < 8 or widens else 1)
        sides = {"tile_rows": self.rows, "tile_outputs": self.outputs, "depth": depth}
        return sides | {"num_warps": self.warps, "num_stages": stages}


def weight_stack(matrix: LinearWeight | None) -> WeightStack | None:
    if matrix is None:
        return None
    weights = fp8_as_bytes(matrix.data), matrix.data.stride(0), matrix.data.stride(1)
    if matrix.scales is None or matrix.block_size is None:
        return WeightStack(*weights, fp8_as_bytes(matrix.data), 0, 0, tl.constexpr(0), tl.constexpr(0))
    scales = matrix.scales, matrix.scales.stride(0), matrix.scales.stride(1)
    return WeightStack(*weights, *scales, *map(tl.constexpr, matrix.block_size))


def _depth(matrix: LinearWeight, widened: torch.dtype) -> int:
    if matrix.block_size:
        return math.gcd(_STEP_BYTES // widened.itemsize, matrix.block_size[1])
    return _STEP_BYTES // matrix.data.itemsize


@triton.jit
def matmul_tile(
    starts: tl.tensor,
    live: tl.tensor,
    stack: WeightStack,
    up: WeightStack,
    member: tl.tensor,
    output: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    depth: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """[outputs, rows]: a member's products with the rows at these starts. Unless `up` is None, they gate its."""
    total = tl.full((output.shape[0], starts.shape[0]), 0, tl.float32)
    other = total
    for first in range(0, inputs, depth):
        column = first + tl.arange(0, depth)
        rows = tl.load(starts[None, :] + column[:, None], mask=live[None, :] & (column[:, None] < inputs), other=0)
        total = _step(total, rows, stack, member, output, outputs, first, inputs, dtype)
        if up is not None:
            other = _step(other, rows, up, member, output, outputs, first, inputs, dtype)

    if up is not None:
        total = total * logistic(total) * other
    return total


@triton.jit
def _step(
    total: tl.tensor,
    rows: tl.tensor,
    stack: WeightStack,
    member: tl.tensor,
    output: tl.tensor,
    outputs: tl.tensor,
    first: tl.tensor,
    inputs: tl.tensor,
    dtype: tl.constexpr,
) -> tl.tensor:
    column = first + tl.arange(0, rows.shape[0])[None, :]
    starts = stack.start + member.to(tl.int64) * stack.member_stride + output[:, None].to(tl.int64) * stack.stride
    weights = load_as(starts + column, (output[:, None] < outputs) & (column < inputs), dtype)
    if stack.block_width == 0:
        total = dot(weights, rows, total, dtype)
    else:
        block = output // stack.block_height * stack.scale_stride + first // stack.block_width
        scales = tl.load(stack.scales + member * stack.scale_member_stride + block, mask=output < outputs)
        total = tl.fma(dot(weights, rows, None, dtype), scales[:, None], total)
    return total
