"""Computes one output tile of a matmul, for linear layers and MoE experts alike.

M counts tokens, N output features and K input features. Each result is a chain of matrix instructions along K, and no
other token or output enters that chain. So the batch size may choose BLOCK_M, BLOCK_N, the warps and the pipeline's
stages. It may not choose the chain: the instruction, BLOCK_K (after which FP8 weights are scaled), or the split-K
boundaries. Those follow from the weights alone.

The weights are the left operand, so a tile is [BLOCK_N, BLOCK_M], and BLOCK_N is at least 64. That way one token uses
the same instruction as a thousand: Hopper's needs a left operand of 64 rows, and with the tokens on the left a small
batch would fall back to an older one.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pd.backends.base import LinearWeight
from pd.backends.cuda.choices import TileConfig
from pd.backends.cuda.dtypes import dot, fp8_as_bytes, load_as
from pd.backends.cuda.launcher import TritonLauncher
from pd.backends.cuda.rowwise import logistic

_BLOCK_K_BYTES = 128


class WeightStack(NamedTuple):
    """A kernel argument for weights shaped [matrices, N, K].

    FP8 weights have one scale for each block of [scale_block_n, scale_block_k]. For other weights both fields are 0.
    """

    ptr: Tensor
    matrix_stride: int
    row_stride: int
    scales_ptr: Tensor
    scale_matrix_stride: int
    scale_row_stride: int
    scale_block_n: tl.constexpr
    scale_block_k: tl.constexpr


def launch_options(ops: TritonLauncher, tile: TileConfig, x: Tensor, *weights: LinearWeight) -> dict[str, int]:
    """Returns the block sizes, warps and stages of a kernel that multiplies `x` with all these weights."""
    block_k = min(_block_k(weight, ops.dtype) for weight in weights)
    weight_bytes = sum(weight.data.itemsize for weight in weights)
    stage_bytes = block_k * (tile.block_m * x.itemsize + tile.block_n * weight_bytes)
    has_fp8 = any(weight.block_size for weight in weights)  # Upcasting them takes shared memory too.
    programs_per_sm = 2 if tile.num_warps < 8 or has_fp8 else 1
    num_stages = ops.num_stages(stage_bytes, programs_per_sm)
    return {
        "BLOCK_M": tile.block_m,
        "BLOCK_N": tile.block_n,
        "BLOCK_K": block_k,
        "num_warps": tile.num_warps,
        "num_stages": min(num_stages, tile.max_stages or num_stages),
    }


def weight_stack(weight: LinearWeight | None) -> WeightStack | None:
    if weight is None:
        return None
    data = fp8_as_bytes(weight.data), weight.data.stride(0), weight.data.stride(1)
    if weight.scales is None or weight.block_size is None:
        # A tuple's field may not be None, so the unused scales point at the weights.
        return WeightStack(*data, fp8_as_bytes(weight.data), 0, 0, tl.constexpr(0), tl.constexpr(0))
    scales = weight.scales, weight.scales.stride(0), weight.scales.stride(1)
    return WeightStack(*data, *scales, *map(tl.constexpr, weight.block_size))


def _block_k(weight: LinearWeight, compute_dtype: torch.dtype) -> int:
    """Returns the step along K. For FP8 weights it never crosses a boundary between two scales."""
    if weight.block_size:
        return math.gcd(_BLOCK_K_BYTES // compute_dtype.itemsize, weight.block_size[1])
    return _BLOCK_K_BYTES // weight.data.itemsize


@triton.jit
def matmul_tile(
    x_ptrs: tl.tensor,  # [BLOCK_M]: the start of each token's input
    token_mask: tl.tensor,  # [BLOCK_M]
    weights: WeightStack,
    up: WeightStack,  # or None
    matrix: tl.tensor,
    offs_n: tl.tensor,  # [BLOCK_N]
    out_features: tl.tensor,
    in_features: tl.tensor,
    BLOCK_K: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Returns one tile, [BLOCK_N, BLOCK_M], of `weights[matrix] @ x.T`.

    If `up` is given, the tile is that of `silu(weights[matrix] @ x.T) * (up[matrix] @ x.T)`.
    """
    acc = tl.full((offs_n.shape[0], x_ptrs.shape[0]), 0, tl.float32)
    up_acc = acc
    for k in range(0, in_features, BLOCK_K):
        offs_k = k + tl.arange(0, BLOCK_K)
        mask = token_mask[None, :] & (offs_k[:, None] < in_features)
        x = tl.load(x_ptrs[None, :] + offs_k[:, None], mask=mask, other=0)  # [BLOCK_K, BLOCK_M]
        acc = _accumulate(acc, x, weights, matrix, offs_n, out_features, k, in_features, DTYPE)
        if up is not None:
            up_acc = _accumulate(up_acc, x, up, matrix, offs_n, out_features, k, in_features, DTYPE)

    if up is not None:
        acc = acc * logistic(acc) * up_acc
    return acc


@triton.jit
def tma_matmul_tile(
    source: tl.tensor_descriptor,  # [num_tokens, in_features], in blocks of [BLOCK_M, BLOCK_K]
    weights: tl.tensor_descriptor,  # [out_features, in_features], in blocks of [BLOCK_N, BLOCK_K]
    up: tl.tensor_descriptor,  # like `weights`, or None
    first_token: tl.tensor,
    first_output: tl.tensor,
    in_features: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Returns the same tile as `matmul_tile`, from TMA loads. They read zeros beyond a matrix, as its masks do."""
    acc = tl.full((BLOCK_N, BLOCK_M), 0, tl.float32)
    up_acc = acc
    for k in range(0, in_features, BLOCK_K):
        x = source.load([first_token, k]).T  # [BLOCK_K, BLOCK_M]
        acc = dot(weights.load([first_output, k]), x, acc, DTYPE)
        if up is not None:
            up_acc = dot(up.load([first_output, k]), x, up_acc, DTYPE)

    if up is not None:
        acc = acc * logistic(acc) * up_acc
    return acc


@triton.jit
def _accumulate(
    acc: tl.tensor,  # [BLOCK_N, BLOCK_M]
    x: tl.tensor,  # [BLOCK_K, BLOCK_M]
    weights: WeightStack,
    matrix: tl.tensor,
    offs_n: tl.tensor,
    out_features: tl.tensor,
    k: tl.tensor,
    in_features: tl.tensor,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Returns `acc` plus the product of `x` and the weights' BLOCK_K columns from `k` on."""
    offs_k = k + tl.arange(0, x.shape[0])[None, :]
    matrix_ptr = weights.ptr + matrix.to(tl.int64) * weights.matrix_stride
    row_ptrs = matrix_ptr + offs_n[:, None].to(tl.int64) * weights.row_stride
    w = load_as(row_ptrs + offs_k, (offs_n[:, None] < out_features) & (offs_k < in_features), DTYPE)
    if weights.scale_block_k == 0:
        acc = dot(w, x, acc, DTYPE)
    else:
        block = offs_n // weights.scale_block_n * weights.scale_row_stride + k // weights.scale_block_k
        scales = tl.load(weights.scales_ptr + matrix * weights.scale_matrix_stride + block, mask=offs_n < out_features)
        acc = tl.fma(dot(w, x, None, DTYPE), scales[:, None], acc)
    return acc
