"""Inputs for the back ends' operations."""

import itertools
import math

import torch

from pd.backends.base import Batch

PAGE = 16


def activations(rows, width):
    """Numbers that bfloat16 holds exactly, so that every instruction set multiplies the same ones."""
    return torch.randn(rows, width).bfloat16().float()


def ragged(*spans):
    """A batch of sequences, each given as its first and its last position plus one, on shuffled pages.

    Sequence n reads its state from slot 2n, if it has begun, and writes it to the next.
    """
    lengths = [end - start for start, end in spans]
    pages = math.ceil(max(end for _, end in spans) / PAGE)
    columns = (
        [0] * sum(lengths),
        [position for span in spans for position in range(*span)],
        [owner for owner, length in enumerate(lengths) for _ in range(length)],
        [0, *itertools.accumulate(lengths)],
        torch.randperm(len(spans) * pages).view(len(spans), pages).tolist(),
        [(2 * owner if start else -1, 2 * owner + 1) for owner, (start, _) in enumerate(spans)],
    )
    return Batch(*(torch.tensor(column, dtype=torch.int32) for column in (*columns, columns[1])))


def caches(batch, heads, head_size, dtype, other_size=None):
    """Two planes, side by side as in a pool, with NaN wherever no token has been stored."""
    sizes = [heads * PAGE * size for size in (head_size, other_size or head_size)]
    pool = torch.full((batch.page_table.numel(), sum(sizes)), math.nan).to(dtype)
    planes = tuple(plane.unflatten(1, (heads, PAGE, -1)) for plane in pool.split(sizes, dim=1))
    for owner, table in enumerate(batch.page_table):
        positions = torch.arange(int(batch.positions[batch.seq_ids == owner].max()) + 1)
        for plane in planes:
            values = torch.randn(len(positions), heads, plane.shape[3])
            plane[table[positions // PAGE], :, positions % PAGE] = values.to(dtype)
    return planes
