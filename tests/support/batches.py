"""Inputs for the backends' operations."""

import itertools
import math

import torch

from pd.backends.base import Batch

PAGE = 16


def activations(rows, width):
    """Returns random values that bfloat16 holds exactly, so that every instruction set multiplies the same ones."""
    return torch.randn(rows, width).bfloat16().float()


def ragged(*spans, prefill_ends=None):
    """Returns a batch of sequences, each given as its first and its last position plus one, on shuffled pages.

    Sequence n reads its state from slot 2n, if it has begun, and writes it to the next. By default, all tokens take the
    decode formula.
    """
    lengths = [end - start for start, end in spans]
    pages = math.ceil(max(end for _, end in spans) / PAGE)
    positions = [position for span in spans for position in range(*span)]
    fields = {
        "tokens": [0] * sum(lengths),
        "positions": positions,
        "seq_ids": [seq for seq, length in enumerate(lengths) for _ in range(length)],
        "query_start_loc": [0, *itertools.accumulate(lengths)],
        "page_table": torch.randperm(len(spans) * pages).view(len(spans), pages).tolist(),
        "state_slots": [(2 * seq if start else -1, 2 * seq + 1) for seq, (start, _) in enumerate(spans)],
        "rope_positions": positions,
        "prefill_ends": prefill_ends or [0] * len(spans),
    }
    return Batch(**{name: torch.tensor(values, dtype=torch.int32) for name, values in fields.items()})


def caches(batch, heads, head_size, dtype, other_size=None):
    """Returns two planes, side by side as in a pool, with NaN wherever no token has been stored."""
    sizes = [heads * PAGE * size for size in (head_size, other_size or head_size)]
    pool = torch.full((batch.page_table.numel(), sum(sizes)), math.nan).to(dtype)
    planes = tuple(plane.unflatten(1, (heads, PAGE, -1)) for plane in pool.split(sizes, dim=1))
    for seq, table in enumerate(batch.page_table):
        positions = torch.arange(int(batch.positions[batch.seq_ids == seq].max()) + 1)
        for plane in planes:
            values = torch.randn(len(positions), heads, plane.shape[3])
            plane[table[positions // PAGE], :, positions % PAGE] = values.to(dtype)
    return planes
