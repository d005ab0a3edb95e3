"""The kernels that change logits before sampling: penalties and grammar bitmasks.

One program takes one block of one row, so even a single row spreads over the card.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from pd.backends.base import GENERATED_COUNT
from pd.backends.cuda.launcher import TritonLauncher, ceil_div, next_power_of_2

MAX_BLOCK = 2048

_GENERATED_COUNT = tl.constexpr(GENERATED_COUNT)
_INFINITY = tl.constexpr(math.inf)
_ROW, _SLOT, _REPETITION, _FREQUENCY, _PRESENCE = map(tl.constexpr, range(5))


def apply_penalties(ops: TritonLauncher, logits: Tensor, counts: Tensor, penalties: Tensor) -> None:
    vocab_size = logits.shape[1]
    block = min(MAX_BLOCK, next_power_of_2(vocab_size))
    ops.launch(
        _penalty_kernel,
        (len(penalties), ceil_div(vocab_size, block)),
        *(logits, logits.stride(0), counts, counts.stride(0), penalties, penalties.stride(0), vocab_size),
        BLOCK=block,
    )


def apply_token_bitmask(ops: TritonLauncher, logits: Tensor, rows: Tensor, bitmasks: Tensor) -> None:
    vocab_size = logits.shape[1]
    block = min(MAX_BLOCK, next_power_of_2(vocab_size))
    ops.launch(
        _bitmask_kernel,
        (len(rows), ceil_div(vocab_size, block)),
        *(logits, logits.stride(0), rows, bitmasks, bitmasks.stride(0), vocab_size),
        BLOCK=block,
    )


@triton.jit
def _penalty_kernel(
    logits_ptr: tl.tensor,  # [rows of logits, vocab_size]
    logits_stride: tl.tensor,
    counts_ptr: tl.tensor,  # [slots, vocab_size]
    counts_stride: tl.tensor,
    penalties_ptr: tl.tensor,  # [rows, 5], float64
    penalties_stride: tl.tensor,
    vocab_size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    penalties_ptr += tl.program_id(0) * penalties_stride
    logits_ptr += tl.load(penalties_ptr + _ROW).to(tl.int64) * logits_stride
    counts_ptr += tl.load(penalties_ptr + _SLOT).to(tl.int64) * counts_stride
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    counts = tl.load(counts_ptr + ids, ids < vocab_size, other=0)
    is_seen = counts > 0

    values = tl.load(logits_ptr + ids, is_seen, other=0.0)
    repetition = tl.zeros([BLOCK], tl.float32) + tl.load(penalties_ptr + _REPETITION).to(tl.float32)
    values = tl.where(values > 0, tl.div_rn(values, repetition), values * repetition)
    generated = counts // _GENERATED_COUNT
    costs = generated.to(tl.float64) * tl.load(penalties_ptr + _FREQUENCY) + tl.load(penalties_ptr + _PRESENCE)
    tl.store(logits_ptr + ids, tl.where(generated > 0, values - costs.to(tl.float32), values), is_seen)


@triton.jit
def _bitmask_kernel(
    logits_ptr: tl.tensor,  # [rows of logits, vocab_size]
    logits_stride: tl.tensor,
    rows_ptr: tl.tensor,  # [rows]
    bitmasks_ptr: tl.tensor,  # [rows, vocab_size / 8], uint8
    bitmasks_stride: tl.tensor,
    vocab_size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    logits_ptr += tl.load(rows_ptr + tl.program_id(0)).to(tl.int64) * logits_stride
    bitmasks_ptr += tl.program_id(0).to(tl.int64) * bitmasks_stride
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    bits = tl.load(bitmasks_ptr + (ids >> 3), ids < vocab_size, other=0).to(tl.int32)
    is_banned = ((bits >> (ids & 7)) & 1) == 0
    tl.store(logits_ptr + ids, tl.full([BLOCK], -_INFINITY, tl.float32), is_banned & (ids < vocab_size))
