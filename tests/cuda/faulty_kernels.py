"""Faults to plant in the cuda backend, for the self-test to find. Each function takes `setattr`, or monkeypatch's."""

import triton
import triton.language as tl

from pd.backends.cuda import linear, rowwise, sampling, tiles
from pd.backends.cuda.rowwise import elementwise_tile


@triton.jit
def _logistic_of_half(x):
    return 1 / (1 + tl.exp(-x / 2))


@triton.jit
def _inverse_rms_without_last(x, HEAD_DIM: tl.constexpr, epsilon):
    kept = tl.where(tl.arange(0, x.shape[1])[None, :] < HEAD_DIM - 1, x, 0)
    return tl.rsqrt(tl.sum(kept * kept, 1, keep_dims=True) / HEAD_DIM + epsilon)


@triton.jit
def _load_doubling_16_bits(ptrs, mask):
    values = tl.load(ptrs, mask=mask, other=0)
    return values if values.dtype == tl.float32 else 2 * values.to(tl.float32)


@triton.jit
def _reduce_splits_backwards(
    partials,
    split_stride,
    residual,
    out_ptr,
    num_tokens,
    width,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SPLIT_K: tl.constexpr,
):
    token, column, mask = elementwise_tile(num_tokens, width, BLOCK_M, BLOCK_N)
    acc = tl.full((BLOCK_M, BLOCK_N), 0, tl.float32)
    for split in tl.static_range(SPLIT_K):
        acc += tl.load(
            partials.ptr + token * partials.stride + (SPLIT_K - 1 - split) * split_stride + column, mask=mask
        )
    if residual is not None:
        acc += tl.load(residual.ptr + token * residual.stride + column, mask=mask)
    tl.store(out_ptr + token * width + column, acc, mask=mask)


def wrong_norm(patch):
    patch(rowwise, "inverse_rms", _inverse_rms_without_last)


def wrong_activation(patch):
    patch(tiles, "logistic", _logistic_of_half)


def other_order_for_small_batches(patch):
    """Makes a matmul of up to 16 tokens add its three K splits in the opposite order from that of a larger batch."""
    original = linear.launch_elementwise

    def launch_elementwise(ops, kernel, num_tokens, *arguments, **named):
        kernel = _reduce_splits_backwards if num_tokens <= 16 else kernel
        return original(ops, kernel, num_tokens, *arguments, **named)

    patch(linear, "_split_k", lambda weight: 3 if weight.in_features == 96 else 1)
    patch(linear, "launch_elementwise", launch_elementwise)


def other_logits_for_batched_sampling(patch):
    """Makes the sampler read the logits of several rows a little larger than a single row's."""
    original = sampling.sample_async

    def sample_async(ops, logits, *arguments):
        return original(ops, logits if len(logits) == 1 else logits * (1 + 2**-18), *arguments)

    patch(sampling, "sample_async", sample_async)


def wrong_load_of_16_bits(patch):
    """Leaves the row-wise kernels right for float32 inputs, and makes them wrong for narrower ones."""
    patch(rowwise, "load_as", _load_doubling_16_bits)
