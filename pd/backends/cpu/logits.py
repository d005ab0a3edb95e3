"""The kernels that change logits before sampling: penalties and grammar bitmasks."""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from pd.backends.base import GENERATED_COUNT
from pd.backends.cpu.jit import Floats, Ints, Pointer
from pd.backends.cpu.kernel_graph import KernelCall
from pd.backends.cpu.launcher import CpuKernelLauncher, pointer, with_stride

_ROW, _SLOT, _REPETITION, _FREQUENCY, _PRESENCE = range(5)


class PenaltyArgs(NamedTuple):
    logits: Floats  # [rows of logits, vocab_size]
    logit_stride: int
    counts: Ints  # [slots, vocab_size]
    count_stride: int
    penalties: Floats  # [rows, 5], in float64
    penalty_stride: int
    vocab_size: int


class BitmaskArgs(NamedTuple):
    logits: Floats  # [rows of logits, vocab_size]
    logit_stride: int
    bitmasks: Ints  # [rows, vocab_size / 8], in bytes
    bitmask_stride: int
    rows: Ints
    vocab_size: int


def apply_penalties(ops: CpuKernelLauncher, logits: Tensor, counts: Tensor, penalties: Tensor) -> None:
    args = PenaltyArgs(*with_stride(logits), *with_stride(counts), *with_stride(penalties), logits.shape[1])
    ops.launch(KernelCall(_penalize, args, task_rows=1), len(penalties))


def apply_token_bitmask(ops: CpuKernelLauncher, logits: Tensor, rows: Tensor, bitmasks: Tensor) -> None:
    args = BitmaskArgs(*with_stride(logits), *with_stride(bitmasks), pointer(rows), logits.shape[1])
    ops.launch(KernelCall(_mask, args, task_rows=1), len(rows))


def _penalize(args_ptr: Pointer[PenaltyArgs], row: int, row_end: int, part: int, scratch: Floats) -> None:
    args = args_ptr[0]
    penalties = args.penalties + row * args.penalty_stride
    logits = args.logits + int(penalties[_ROW]) * args.logit_stride
    counts = args.counts + int(penalties[_SLOT]) * args.count_stride
    repetition = np.float32(penalties[_REPETITION])
    frequency = penalties[_FREQUENCY]
    presence = penalties[_PRESENCE]
    for token in range(args.vocab_size):
        if counts[token] > 0:
            value = np.float32(logits[token])
            value = value / repetition if value > 0 else value * repetition
            generated = counts[token] // GENERATED_COUNT
            if generated > 0:
                value -= np.float32(generated * frequency + presence)
            logits[token] = float(value)


def _mask(args_ptr: Pointer[BitmaskArgs], row: int, row_end: int, part: int, scratch: Floats) -> None:
    args = args_ptr[0]
    logits = args.logits + args.rows[row] * args.logit_stride
    bitmask = args.bitmasks + row * args.bitmask_stride
    for token in range(args.vocab_size):
        if not (bitmask[token >> 3] >> (token & 7)) & 1:
            logits[token] = -math.inf
