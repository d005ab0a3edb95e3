"""Tells the rows of the prefill formula from those of the decode formula. A sequence's prefill rows come first."""

from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from pd.backends.base import Batch
from pd.backends.cpu.jit import Floats, Ints, Pointer, inline
from pd.backends.cpu.kernel_graph import KernelCall
from pd.backends.cpu.launcher import CpuKernelLauncher, pointer

_TASK_ROWS = 1024


class _BatchArgs(Protocol):
    """The part of a kernel's arguments that decides a row's formula."""

    @property
    def positions(self) -> Ints: ...
    @property
    def query_start_loc(self) -> Ints: ...
    @property
    def prefill_ends(self) -> Ints: ...


@inline
def first_decode_row(args: _BatchArgs, seq: int) -> int:
    """Returns the row after a sequence's prefill rows."""
    first_row = args.query_start_loc[seq]
    num_rows = args.query_start_loc[seq + 1] - first_row
    return first_row + max(0, min(num_rows, args.prefill_ends[seq] - args.positions[first_row]))


class DecodeMaskArgs(NamedTuple):
    mask: Ints  # [tokens], the output
    positions: Ints
    seq_ids: Ints
    prefill_ends: Ints


class DecodeRowLauncher(CpuKernelLauncher):
    """Launches row-wise operations on the rows of the decode formula alone. The others' results are undefined."""

    def __init__(self, ops: CpuKernelLauncher, batch: Batch) -> None:
        super().__init__(ops.thread_pool, uses_bfloat16_dot=ops.uses_bfloat16_dot)
        self._ops = ops
        self._mask = ops.empty(len(batch.positions), 1, torch.int64)
        mask: Ints = Pointer(self._mask.data_ptr(), np.dtype(np.int64))
        args = DecodeMaskArgs(mask, pointer(batch.positions), pointer(batch.seq_ids), pointer(batch.prefill_ends))
        ops.launch(KernelCall(_decode_mask, args, _TASK_ROWS), len(self._mask))

    def empty(self, rows: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self._ops.empty(rows, width, dtype)

    def launch(self, call: KernelCall, rows: int) -> None:
        assert rows == len(self._mask)
        self._ops.launch(replace(call, row_mask=self._mask.data_ptr()), rows)


def _decode_mask(args_ptr: Pointer[DecodeMaskArgs], row_start: int, row_end: int, part: int, scratch: Floats) -> None:
    args = args_ptr[0]
    for row in range(row_start, row_end):
        args.mask[row] = args.positions[row] >= args.prefill_ends[args.seq_ids[row]]
