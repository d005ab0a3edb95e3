"""The operations that treat each token by itself: the embedding, the norms and the gates.

A tile's shape follows from the tensor's width alone, so a norm sums in the same order in any batch.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pd.backends.base import LinearWeight
from pd.backends.cuda.dtypes import load_as, store_rounded
from pd.backends.cuda.launcher import StridedRows, TritonLauncher, ceil_div, next_power_of_2, strided_rows

_TILE_ELEMENTS = 2048


def embed(ops: TritonLauncher, tokens: Tensor, table: LinearWeight, first_token: int = 0) -> Tensor:
    arguments = tokens, table.data, first_token, table.out_features
    return launch_elementwise(ops, _embed_kernel, len(tokens), table.in_features, *arguments)


def rms_norm(ops: TritonLauncher, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return layer_norm(ops, x, weight, None, epsilon)


def add_rms_norm(ops: TritonLauncher, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    num_tokens, width = x.shape
    block_m = rows_per_tile(width)
    out = ops.empty(num_tokens, width, dtype=ops.activation_dtype)
    ops.launch(
        _add_rms_norm_kernel,
        (ceil_div(num_tokens, block_m),),
        *(strided_rows(x), strided_rows(residual), weight, epsilon, out, num_tokens),
        WIDTH=width,
        BLOCK_M=block_m,
        BLOCK_N=next_power_of_2(width),
        num_warps=8,
    )
    return out


def layer_norm(ops: TritonLauncher, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    """Normalizes each head. Without a bias the mean is not subtracted, which makes it an RMS norm."""
    head_dim = len(weight)
    num_heads = x.shape[1] // head_dim
    block_m = rows_per_tile(head_dim)
    out = ops.empty(*x.shape, dtype=ops.activation_dtype)
    ops.launch(
        _norm_kernel,
        (ceil_div(len(x) * num_heads, block_m),),
        *(strided_rows(x), weight, bias, epsilon, out, len(x)),
        NUM_HEADS=num_heads,
        HEAD_DIM=head_dim,
        BLOCK_M=block_m,
        BLOCK_D=next_power_of_2(head_dim),
        num_warps=8,
    )
    return out


def sigmoid_gate(ops: TritonLauncher, x: Tensor, gate: Tensor) -> Tensor:
    inputs = strided_rows(x), strided_rows(gate)
    gate_step = int(gate.shape[1] > 1)  # 0 broadcasts a gate of one column.
    return launch_elementwise(ops, _gate_kernel, *x.shape, *inputs, dtype=x.dtype, GATE_STEP=gate_step, SILU=False)


def silu_gate(ops: TritonLauncher, x: Tensor, gate: Tensor) -> Tensor:
    inputs = strided_rows(x), strided_rows(gate)
    return launch_elementwise(ops, _gate_kernel, *x.shape, *inputs, dtype=x.dtype, GATE_STEP=1, SILU=True)


def rows_per_tile(width: int) -> int:
    return max(1, _TILE_ELEMENTS // next_power_of_2(width))


def launch_elementwise(
    ops: TritonLauncher,
    kernel: Any,
    num_tokens: int,
    width: int,
    *arguments: object,
    dtype: torch.dtype = torch.float32,
    **named: object,
) -> Tensor:
    """Returns a new tensor of [num_tokens, width], which an elementwise kernel fills.

    The kernel takes `arguments`, and then `out_ptr, num_tokens, width, BLOCK_M, BLOCK_N`.
    """
    out = ops.empty(num_tokens, width, dtype=dtype)
    block_n = min(next_power_of_2(width), 512)
    block_m = rows_per_tile(block_n)
    grid = ceil_div(num_tokens, block_m), ceil_div(width, block_n)
    ops.launch(kernel, grid, *arguments, out, num_tokens, width, BLOCK_M=block_m, BLOCK_N=block_n, **named)
    return out


@triton.jit
def elementwise_tile(
    num_tokens: tl.tensor, width: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Returns this program's tokens, columns and mask, in a kernel that `launch_elementwise` launched."""
    token = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]  # [BLOCK_M, 1]
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]  # [1, BLOCK_N]
    return token, column, (token < num_tokens) & (column < width)


@triton.jit
def logistic(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@triton.jit
def inverse_rms(x: tl.tensor, HEAD_DIM: tl.constexpr, epsilon: tl.tensor) -> tl.tensor:
    """Returns the inverse root mean square of each row, as [rows, 1]. Columns from HEAD_DIM on must be zero."""
    return tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / HEAD_DIM + epsilon)


@triton.jit(do_not_specialize=["first_token", "table_rows", "num_tokens"])
def _embed_kernel(
    token_ids_ptr: tl.tensor,  # [num_tokens]
    table_ptr: tl.tensor,  # [table_rows, width]: this rank's shard, which starts at the id `first_token`
    first_token: tl.tensor,
    table_rows: tl.tensor,
    out_ptr: tl.tensor,  # [num_tokens, width]
    num_tokens: tl.tensor,
    width: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    token, column, mask = elementwise_tile(num_tokens, width, BLOCK_M, BLOCK_N)
    row = tl.load(token_ids_ptr + token, mask=token < num_tokens, other=0).to(tl.int64) - first_token
    values = tl.load(table_ptr + row * width + column, mask=mask & (row >= 0) & (row < table_rows), other=0)
    tl.store(out_ptr + token * width + column, values.to(tl.float32), mask=mask)


@triton.jit(do_not_specialize=["num_tokens"])
def _norm_kernel(
    source: StridedRows,  # [num_tokens, NUM_HEADS * HEAD_DIM]
    weight_ptr: tl.tensor,  # [HEAD_DIM]
    bias_ptr: tl.tensor,  # [HEAD_DIM], or None
    epsilon: tl.tensor,
    out_ptr: tl.tensor,  # [num_tokens, NUM_HEADS * HEAD_DIM]
    num_tokens: tl.tensor,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Normalizes BLOCK_M rows, each of which is one head of one token."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    dim = tl.arange(0, BLOCK_D)[None, :]
    mask = (row < num_tokens * NUM_HEADS) & (dim < HEAD_DIM)
    x_ptrs = source.ptr + row // NUM_HEADS * source.stride + row % NUM_HEADS * HEAD_DIM + dim
    x = load_as(x_ptrs, mask)  # [BLOCK_M, BLOCK_D]

    if bias_ptr is not None:
        x = tl.where(mask, x - tl.sum(x, 1, keep_dims=True) / HEAD_DIM, 0)
    x = x * inverse_rms(x, HEAD_DIM, epsilon) * tl.load(weight_ptr + dim, mask=dim < HEAD_DIM)
    if bias_ptr is not None:
        x += tl.load(bias_ptr + dim, mask=dim < HEAD_DIM)
    store_rounded(out_ptr + row * HEAD_DIM + dim, x, mask)


@triton.jit(do_not_specialize=["num_tokens"])
def _add_rms_norm_kernel(
    source: StridedRows,  # [num_tokens, WIDTH]
    residual: StridedRows,  # [num_tokens, WIDTH]
    weight_ptr: tl.tensor,  # [WIDTH]
    epsilon: tl.tensor,
    out_ptr: tl.tensor,  # [num_tokens, WIDTH]
    num_tokens: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    token, column, mask = elementwise_tile(num_tokens, WIDTH, BLOCK_M, BLOCK_N)
    residual_ptrs = residual.ptr + token * residual.stride + column
    x = load_as(residual_ptrs, mask) + load_as(source.ptr + token * source.stride + column, mask)
    tl.store(residual_ptrs, x, mask=mask)

    x = x * inverse_rms(x, WIDTH, epsilon) * tl.load(weight_ptr + column, mask=column < WIDTH)
    store_rounded(out_ptr + token * WIDTH + column, x, mask)


@triton.jit(do_not_specialize=["num_tokens"])
def _gate_kernel(
    source: StridedRows,  # [num_tokens, width]
    gate: StridedRows,  # [num_tokens, width], or [num_tokens, 1] if GATE_STEP is 0
    out_ptr: tl.tensor,  # [num_tokens, width]
    num_tokens: tl.tensor,
    width: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    GATE_STEP: tl.constexpr,
    SILU: tl.constexpr,
) -> None:
    token, column, mask = elementwise_tile(num_tokens, width, BLOCK_M, BLOCK_N)
    x = load_as(source.ptr + token * source.stride + column, mask)
    gates = load_as(gate.ptr + token * gate.stride + column * GATE_STEP, mask)
    factors = gates * logistic(gates) if SILU else logistic(gates)
    store_rounded(out_ptr + token * width + column, x * factors, mask)
