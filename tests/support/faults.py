"""Faults to plant in the cuda back end. Each function takes `setattr`, or monkeypatch's."""

import triton
import triton.language as tl

from pd.backends.cuda import linear, rowwise, sampling, tiles
from pd.backends.cuda.rowwise import elementwise_tile


@triton.jit
def _logistic_of_half(values):
    return 1 / (1 + tl.exp(-values / 2))


@triton.jit
def _inverse_rms_without_last(lines, size: tl.constexpr, epsilon):
    kept = tl.where(tl.arange(0, lines.shape[1])[None, :] < size - 1, lines, 0)
    return tl.rsqrt(tl.sum(kept * kept, 1, keep_dims=True) / size + epsilon)


@triton.jit
def _add_parts_backwards(
    terms, residual, target, rows, width, height: tl.constexpr, breadth: tl.constexpr, parts: tl.constexpr
):
    row, column, live = elementwise_tile(rows, width, height, breadth)
    total = tl.full((height, breadth), 0, tl.float32)
    for part in tl.static_range(parts):
        total += tl.load(terms + (row * parts + parts - 1 - part) * width + column, mask=live)
    if residual is not None:
        total += tl.load(residual.start + row * residual.stride + column, mask=live)
    tl.store(target + row * width + column, total, mask=live)


def wrong_norm(patch):
    patch(rowwise, "inverse_rms", _inverse_rms_without_last)


def wrong_activation(patch):
    patch(tiles, "logistic", _logistic_of_half)


def other_order_for_few_rows(patch):
    """A matmul of up to 16 rows adds its three parts in the opposite order from one of more rows."""
    launch_parts = linear.launch_elementwise

    def over_rows(ops, kernel, rows, *arguments, **named):
        return launch_parts(ops, _add_parts_backwards if rows <= 16 else kernel, rows, *arguments, **named)

    patch(linear, "_parts", lambda matrix: 3 if matrix.in_features == 96 else 1)
    patch(linear, "over_rows", over_rows)


def other_block_for_a_batch_of_draws(patch):
    """The sampler sums the probabilities of several rows in narrower blocks than those of one row."""
    draw = sampling.sample_async

    def narrower(ops, logits, *arguments):
        patch(sampling, "LIST_BLOCK", 4096 if len(logits) == 1 else 32)
        return draw(ops, logits, *arguments)

    patch(sampling, "draw", narrower)
