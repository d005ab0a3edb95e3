"""Tells a kernel which rows of a batch take the prefill formula, and which the decode formula.

Only the device knows that, so every step launches the kernels of both. Their grids are small, and their programs
search for work and exit if there is none, so that a step pays little for a formula that it does not use.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pd.backends.base import Batch


class BatchIndex(NamedTuple):
    """A kernel argument with the tensors of a `Batch` that say where each token belongs."""

    positions: Tensor  # [tokens]
    seq_ids: Tensor  # [tokens]
    query_start_loc: Tensor  # [sequences + 1]
    prefill_ends: Tensor  # [sequences]


def batch_index(batch: Batch) -> BatchIndex:
    return BatchIndex(batch.positions, batch.seq_ids, batch.query_start_loc, batch.prefill_ends)


def max_sequences(batch: Batch) -> int:
    """Returns the most sequences that a batch of these shapes can have."""
    return min(len(batch.positions), len(batch.query_start_loc) - 1)


@triton.jit
def count_sequences(batch: BatchIndex, num_tokens: tl.tensor) -> tl.tensor:
    return tl.load(batch.seq_ids + num_tokens - 1) + 1


@triton.jit
def sequence_rows(batch: BatchIndex, seq: tl.tensor, num_tokens: tl.tensor) -> tuple[tl.tensor, ...]:
    """Returns a sequence's first row, the first of its rows that takes the decode formula, and the end of its rows.

    `seq` is a scalar or a vector, of sequences that exist.
    """
    start = tl.load(batch.query_start_loc + seq)
    end = tl.minimum(tl.load(batch.query_start_loc + seq + 1), num_tokens)
    prefill_tokens = tl.maximum(tl.load(batch.prefill_ends + seq) - tl.load(batch.positions + start), 0)
    return start, start + tl.minimum(prefill_tokens, end - start), end


@triton.jit
def takes_prefill_formula(batch: BatchIndex, token: tl.tensor, num_tokens: tl.tensor) -> tl.tensor:
    """Returns whether each row of a vector exists and takes the prefill formula."""
    mask = token < num_tokens
    prefill_end = tl.load(batch.prefill_ends + tl.load(batch.seq_ids + token, mask, other=0), mask, other=0)
    return tl.load(batch.positions + token, mask, other=0) < prefill_end
