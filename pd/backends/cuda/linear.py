"""Linear layers, as batch-invariant matmuls with split-K.

A small batch needs the whole GPU to read the weights, so a matrix with few output features is split along K. The
splits follow from the matrix's shape alone, and a result is always ((residual + split 0) + split 1) and so on. The
batch size decides only whether the splits run in parallel and are added afterwards, or run one after the other.
Either way the sum stays in float32, and is rounded once, when the last kernel stores it.

Each operation runs the candidate that the tuner chose for its shape and batch size, or else the canonical one.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional
from triton.tools.tensor_descriptor import TensorDescriptor

from pd.backends.base import LinearWeight
from pd.backends.cuda.choices import Candidate, TileConfig
from pd.backends.cuda.dtypes import TRITON_DTYPES, load_as, store_rounded
from pd.backends.cuda.launcher import StridedRows, TritonLauncher, ceil_div, strided_rows
from pd.backends.cuda.rowwise import elementwise_tile, launch_elementwise
from pd.backends.cuda.tiles import WeightStack, launch_options, matmul_tile, tma_matmul_tile, weight_stack

_PROGRAMS_TO_FILL_GPU = 128
"""About the number of SMs in a GPU. The real number is not used, since the splits are part of the numerics."""

_MIN_SPLIT_FEATURES = 512
_SMALL_BATCH_TILE = TileConfig(block_m=16, block_n=64, num_warps=4)


def linear(ops: TritonLauncher, x: Tensor, weight: LinearWeight, residual: Tensor | None = None) -> Tensor:
    return linear_with(ops, x, weight, residual, ops.choices.lookup("linear", x, weight, residual=residual))


def swiglu_linear(ops: TritonLauncher, x: Tensor, gate: LinearWeight, up: LinearWeight) -> Tensor:
    return unsplit_linear_with(ops, x, [gate, up], ops.choices.lookup("swiglu_linear", x, gate, up))


def batched_linear(ops: TritonLauncher, x: Tensor, weight: LinearWeight) -> Tensor:
    return unsplit_linear_with(ops, x, [weight], ops.choices.lookup("batched_linear", x, weight))


def linear_with(
    ops: TritonLauncher, x: Tensor, weight: LinearWeight, residual: Tensor | None, candidate: Candidate | None
) -> Tensor:
    """Computes `linear` with a candidate, or with the canonical kernel."""
    tile, parallel_splits = candidate or _canonical_candidate(len(x), weight)
    dtype = result_dtype(x.dtype, weight)
    x = _as_operand(x, weight)
    split_k = _split_k(weight)
    out_features = weight.out_features
    split_features = weight.in_features // split_k
    splits = weight.data[0].view(out_features, split_k, split_features).transpose(0, 1)  # [split_k, N, K / split_k]
    if tile is None:
        return _vendor_splits(ops, dtype, x, splits, residual)
    if split_k == 1:
        return _matmul(ops, tile, dtype, x, weight, residual=residual)

    if parallel_splits:
        partials = _matmul(ops, tile, torch.float32, x, LinearWeight(splits, out_features, split_features))
        return _reduce_splits(ops, dtype, partials.view(len(x), split_k, out_features).transpose(0, 1), residual)

    for index, columns in enumerate(x.chunk(split_k, dim=1)):
        split = LinearWeight(splits[index : index + 1], out_features, split_features)
        sum_dtype = dtype if index == split_k - 1 else torch.float32
        residual = _matmul(ops, tile, sum_dtype, columns, split, residual=residual)
    assert residual is not None
    return residual


def unsplit_linear_with(
    ops: TritonLauncher, x: Tensor, weights: list[LinearWeight], candidate: Candidate | None
) -> Tensor:
    """Computes `batched_linear` for one weight, and `swiglu_linear` for two, with a candidate's tile if it is given."""
    stack = weights[0]
    up = weights[1] if len(weights) > 1 else None
    tile = candidate.tile if candidate and candidate.tile else _canonical_tile(len(x), stack, swiglu=up is not None)
    return _matmul(ops, tile, result_dtype(x.dtype, stack), _as_operand(x, stack), stack, up)


def result_dtype(x_dtype: torch.dtype, weight: LinearWeight) -> torch.dtype:
    return torch.float32 if weight.fp32_output or weight.data.dtype is torch.float32 else x_dtype


def runs_splits_in_parallel(num_tokens: int, weight: LinearWeight, tile: TileConfig) -> bool:
    """Returns whether the matrix is split along K, and one split has too few of these tiles to fill the GPU."""
    programs = ceil_div(num_tokens, tile.block_m) * ceil_div(weight.out_features, tile.block_n)
    return programs < _PROGRAMS_TO_FILL_GPU and _split_k(weight) > 1


def vendor_linear(x: Tensor, weight: LinearWeight, residual: Tensor | None = None) -> Tensor:
    """Multiplies with the vendor's BLAS. It is not batch-invariant: its order of summation depends on the batch."""
    result = functional.linear(x.to(weight.data.dtype), weight.data[0]).to(result_dtype(x.dtype, weight))
    return result if residual is None else result.add_(residual)


def vendor_swiglu_linear(x: Tensor, gate: LinearWeight, up: LinearWeight) -> Tensor:
    return functional.silu(vendor_linear(x, gate)) * vendor_linear(x, up)


def _vendor_splits(
    ops: TritonLauncher, dtype: torch.dtype, x: Tensor, splits: Tensor, residual: Tensor | None
) -> Tensor:
    """Multiplies each split with the vendor's BLAS, and adds the splits in float32, in the canonical order."""
    if len(splits) == 1 and residual is None:
        return torch.mm(x, splits[0].T) if dtype is x.dtype else torch.mm(x, splits[0].T, out_dtype=dtype)
    columns = x.view(len(x), len(splits), -1).transpose(0, 1)
    return _reduce_splits(ops, dtype, torch.bmm(columns, splits.mT, out_dtype=torch.float32), residual)


def _reduce_splits(ops: TritonLauncher, dtype: torch.dtype, partials: Tensor, residual: Tensor | None) -> Tensor:
    """Returns the sum of the residual and of partial results, which are [split_k, tokens, out_features]."""
    split_k, num_tokens, width = partials.shape
    inputs = strided_rows(partials[0]), partials.stride(0), strided_rows(residual)
    return launch_elementwise(ops, _reduce_splits_kernel, num_tokens, width, *inputs, dtype=dtype, SPLIT_K=split_k)


def _split_k(weight: LinearWeight) -> int:
    """Returns the number of splits along K, which is a power of two.

    It is the largest that gives a small batch at most _PROGRAMS_TO_FILL_GPU programs, and each split a multiple of 64
    features and at least _MIN_SPLIT_FEATURES. It is 1 if no split meets those limits.
    """
    programs = ceil_div(weight.out_features, _SMALL_BATCH_TILE.block_n)
    split_k = 1
    while (
        2 * split_k * programs <= _PROGRAMS_TO_FILL_GPU
        and weight.in_features >= 2 * split_k * _MIN_SPLIT_FEATURES
        and weight.in_features % (2 * split_k * 64) == 0
    ):
        split_k *= 2
    return split_k


def _canonical_candidate(num_tokens: int, weight: LinearWeight) -> Candidate:
    tile = _canonical_tile(num_tokens, weight)
    return Candidate(tile, runs_splits_in_parallel(num_tokens, weight, tile))


def _canonical_tile(num_tokens: int, weight: LinearWeight, *, swiglu: bool = False) -> TileConfig:
    if num_tokens <= _SMALL_BATCH_TILE.block_m:
        return _SMALL_BATCH_TILE
    if weight.data.dtype is torch.float32:  # Both operands lie in registers, and four warps have too few of them.
        return TileConfig(block_m=64, block_n=64, num_warps=8)
    if num_tokens <= 128:
        return TileConfig(block_m=64, block_n=64, num_warps=4)
    return TileConfig(block_m=128 if num_tokens <= 512 or swiglu else 256, block_n=128, num_warps=8)


def _as_operand(x: Tensor, weight: LinearWeight) -> Tensor:
    """Rounds an input that is wider than the weights, since its tiles would not fit. A model passes no such input."""
    return x.to(weight.data.dtype) if x.itemsize > weight.data.itemsize else x


def _matmul(
    ops: TritonLauncher,
    tile: TileConfig,
    dtype: torch.dtype,
    x: Tensor,
    stack: LinearWeight,
    up: LinearWeight | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """Multiplies each matrix of the stack with its own columns of `x`, and returns the results side by side."""
    num_tokens = len(x)
    num_matrices = len(stack.data)
    out = ops.empty(num_tokens, num_matrices * stack.out_features, dtype=dtype)
    options = launch_options(ops, tile, x, *filter(None, (stack, up)))
    operands: tuple[object, ...] = strided_rows(x), weight_stack(stack), weight_stack(up)
    if tile.tma:
        assert num_matrices == 1
        weight_block = [tile.block_n, options["BLOCK_K"]]
        operands = (
            TensorDescriptor.from_tensor(x, [tile.block_m, options["BLOCK_K"]]),
            TensorDescriptor.from_tensor(stack.data[0], weight_block),
            None if up is None else TensorDescriptor.from_tensor(up.data[0], weight_block),
        )
    ops.launch(
        _tma_linear_kernel if tile.tma else _linear_kernel,
        # The tokens vary fastest, so that neighbouring programs read the same weights.
        (ceil_div(num_tokens, tile.block_m), ceil_div(stack.out_features, tile.block_n), num_matrices),
        *(*operands, strided_rows(residual), strided_rows(out)),
        *(num_tokens, stack.out_features, stack.in_features),
        DTYPE=TRITON_DTYPES[stack.data.dtype],
        **options,
    )
    return out


@triton.jit(do_not_specialize=["num_tokens"])
def _linear_kernel(
    source: StridedRows,  # [num_tokens, matrices * in_features]
    weights: WeightStack,  # [matrices, out_features, in_features]
    up: WeightStack,  # like `weights`, or None
    residual: StridedRows,  # [num_tokens, out_features], or None
    out: StridedRows,  # [num_tokens, matrices * out_features]
    num_tokens: tl.tensor,
    out_features: tl.tensor,
    in_features: tl.tensor,
    DTYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    first_token = tl.program_id(0).to(tl.int64) * BLOCK_M
    offs_m = first_token + tl.arange(0, BLOCK_M)
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    matrix = tl.program_id(2)
    x_ptrs = source.ptr + offs_m * source.stride + matrix * in_features
    token_mask = offs_m < num_tokens
    acc = matmul_tile(x_ptrs, token_mask, weights, up, matrix, offs_n, out_features, in_features, BLOCK_K, DTYPE)
    _store_tile(acc, residual, out, first_token, matrix, offs_n, num_tokens, out_features)


@triton.jit(do_not_specialize=["num_tokens"])
def _tma_linear_kernel(
    source: tl.tensor_descriptor,  # [num_tokens, in_features]
    weights: tl.tensor_descriptor,  # [out_features, in_features]
    up: tl.tensor_descriptor,  # like `weights`, or None
    residual: StridedRows,  # [num_tokens, out_features], or None
    out: StridedRows,  # [num_tokens, out_features]
    num_tokens: tl.tensor,
    out_features: tl.tensor,
    in_features: tl.tensor,
    DTYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    first_token = tl.program_id(0) * BLOCK_M
    first_output = tl.program_id(1) * BLOCK_N
    acc = tma_matmul_tile(source, weights, up, first_token, first_output, in_features, BLOCK_M, BLOCK_N, BLOCK_K, DTYPE)
    offs_n = first_output + tl.arange(0, BLOCK_N)
    _store_tile(acc, residual, out, first_token.to(tl.int64), 0, offs_n, num_tokens, out_features)


@triton.jit
def _store_tile(
    acc: tl.tensor,  # [BLOCK_N, BLOCK_M]
    residual: StridedRows,  # or None
    out: StridedRows,
    first_token: tl.tensor,
    matrix: tl.tensor,
    offs_n: tl.tensor,  # [BLOCK_N]
    num_tokens: tl.tensor,
    out_features: tl.tensor,
) -> None:
    """Stores a tile plus its residual. It takes two halves, since the largest would not fit in registers with that."""
    BLOCK_N: tl.constexpr = acc.shape[0]
    HALF_M: tl.constexpr = acc.shape[1] // 2
    halves = acc.reshape(BLOCK_N, 2, HALF_M).permute(0, 2, 1).split()
    for half in tl.static_range(2):
        token = first_token + half * HALF_M + tl.arange(0, HALF_M)[None, :]
        result = halves[half]  # [BLOCK_N, HALF_M]
        mask = (offs_n[:, None] < out_features) & (token < num_tokens)
        if residual is not None:
            result += load_as(residual.ptr + token * residual.stride + offs_n[:, None], mask)
        store_rounded(out.ptr + token * out.stride + matrix * out_features + offs_n[:, None], result, mask)


@triton.jit(do_not_specialize=["num_tokens"])
def _reduce_splits_kernel(
    partials: StridedRows,  # [num_tokens, width]: the first split's
    split_stride: tl.tensor,
    residual: StridedRows,  # [num_tokens, width], or None
    out_ptr: tl.tensor,  # [num_tokens, width]
    num_tokens: tl.tensor,
    width: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SPLIT_K: tl.constexpr,
) -> None:
    """Adds the residual and the splits' partial results, in the order in which sequential splits would."""
    token, column, mask = elementwise_tile(num_tokens, width, BLOCK_M, BLOCK_N)
    partial_ptrs = partials.ptr + token * partials.stride + column
    acc = tl.load(partial_ptrs, mask=mask)
    if residual is not None:
        acc += load_as(residual.ptr + token * residual.stride + column, mask)
    for split in tl.static_range(1, SPLIT_K):
        acc += tl.load(partial_ptrs + split * split_stride, mask=mask)
    store_rounded(out_ptr + token * width + column, acc, mask)
