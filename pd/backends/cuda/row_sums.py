"""Sums a softmax's probabilities in an order that no kernel's layout can change."""

import triton
import triton.language as tl


@triton.jit
def sum_rows(x: tl.tensor) -> tl.tensor:
    """Sums each row in a fixed order, whereas that of `tl.sum` follows from how the compiler lays the tile out.

    Each sum here has two terms. Their order suits NVIDIA's tensor cores, where a thread holds two adjacent columns of
    every eight, so that only the last two sums cross threads.
    """
    for _ in tl.static_range(3):
        if x.shape[1] > 8:
            x = tl.sum(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), 1)
    for _ in tl.static_range(3):
        x = tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)), 2)
    return tl.reshape(x, (x.shape[0],))
