"""A list of kernel calls that any number of threads can work through without returning to Python.

It is the CPU's counterpart of a CUDA graph. Threads claim each call's tasks from a counter, and go on to the next call
when all of those tasks are finished. Which thread runs a task has no bearing on its result, so a thread may join late
or leave early.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pd.backends.cpu.atomics import atomic_load, fetch_add, invoke, words_at
from pd.backends.cpu.jit import Ints, Kernel, compile_kernel, encode, inline

# The words of a call's entry in the table. The last two count tasks, and have a cache line to themselves.
_KERNEL, _ARGUMENTS, _TASK_ROWS, _PARTS, _FANOUT, _ROW_MASK, _GROUP_BLOCKS = range(7)
_CLAIMED, _DONE = 8, 9
_ENTRY_WORDS = 16

GROUP_ROWS = 264
"""Tasks are numbered by groups of about this many rows, and by part within a group.

Each part of a matmul reads all its rows' inputs, and a group's inputs stay in cache from one part to the next.
"""

# What `run_tasks` returns: it ran some tasks, other threads are still running the last ones, or the call is complete.
WORKED, WAITING, FINISHED = range(3)


@dataclass(frozen=True)
class KernelCall:
    """One launch of a kernel, which is split into `parts` tasks for every `task_rows` rows."""

    kernel: Kernel
    arguments: tuple[Any, ...]
    task_rows: int
    parts: int = 1
    scratch_floats: int = 0  # the scratch memory that each thread needs
    fanout: int = 1  # the call's rows for each token of the batch, such as an MoE's top-k
    row_mask: int = 0  # the address of an int64 for each row, which is 0 if the row is skipped; or 0 to skip none


class KernelGraph:
    """Compiles the calls' kernels, and lays the calls out as a table that compiled code can walk."""

    def __init__(self, calls: list[KernelCall], cache: Path, keep_alive: object = None) -> None:
        self._keep_alive = keep_alive  # whatever owns the memory that the calls point to
        self._arguments = [encode(call.arguments) for call in calls]
        self.scratch_floats = max(call.scratch_floats for call in calls)

        self.table = aligned_zeros(len(calls), 2 * _ENTRY_WORDS).view(np.int64)
        self.address = self.table.ctypes.data
        self.num_calls = len(calls)
        for entry, call, arguments in zip(self.table, calls, self._arguments, strict=True):
            entry[_KERNEL] = compile_kernel(call.kernel, call.arguments, cache).address
            entry[_ARGUMENTS] = arguments.ctypes.data
            entry[_TASK_ROWS] = call.task_rows
            entry[_PARTS] = call.parts
            entry[_FANOUT] = call.fanout
            entry[_ROW_MASK] = call.row_mask
            entry[_GROUP_BLOCKS] = max(1, GROUP_ROWS // call.task_rows)

    def progress(self) -> int:
        """Returns how many tasks have been claimed in the latest run."""
        return int(self.table[:, _CLAIMED].sum())


@inline
def reset_counters(table: Ints, num_calls: int) -> None:
    for index in range(num_calls):
        table[index * _ENTRY_WORDS + _CLAIMED] = 0
        table[index * _ENTRY_WORDS + _DONE] = 0


@inline
def _run_task(entry: Ints, row_start: int, row_end: int, part: int, scratch: int) -> None:
    """Calls the kernel for these rows, or for each run of them that the call's mask leaves."""
    if entry[_ROW_MASK] == 0:
        invoke(entry[_KERNEL], entry[_ARGUMENTS], row_start, row_end, part, scratch)
        return

    mask = words_at(entry[_ROW_MASK])
    run_start = row_start
    for row in range(row_start, row_end + 1):
        if row == row_end or mask[row] == 0:
            if run_start < row:
                invoke(entry[_KERNEL], entry[_ARGUMENTS], run_start, row, part, scratch)
            run_start = row + 1


@inline
def run_tasks(table: Ints, call_index: int, batch_rows: int, num_threads: int, scratch: int) -> int:
    """Claims and runs a range of one call's tasks, if any are left. Returns WORKED, WAITING or FINISHED.

    The ranges are long at first, so that a thread streams through neighbouring weights, and short at the end.
    """
    entry = table + call_index * _ENTRY_WORDS
    rows = batch_rows * entry[_FANOUT]
    task_rows = entry[_TASK_ROWS]
    row_blocks = (rows + task_rows - 1) // task_rows
    num_tasks = row_blocks * entry[_PARTS]

    unclaimed = num_tasks - atomic_load(entry + _CLAIMED)
    if unclaimed <= 0:
        return FINISHED if atomic_load(entry + _DONE) >= num_tasks else WAITING

    count = max(1, unclaimed // (num_threads + 1))
    begin = min(num_tasks, fetch_add(entry + _CLAIMED, count))
    end = min(num_tasks, begin + count)
    group_blocks = entry[_GROUP_BLOCKS]
    for task in range(begin, end):
        group, within_group = divmod(task, group_blocks * entry[_PARTS])
        first_block = group * group_blocks
        part, row_block = divmod(within_group, min(group_blocks, row_blocks - first_block))
        row_start = (first_block + row_block) * task_rows
        _run_task(entry, row_start, min(rows, row_start + task_rows), part, scratch)
    fetch_add(entry + _DONE, end - begin)
    return WORKED


def aligned_zeros(rows: int, floats: int) -> np.ndarray[Any, np.dtype[np.float32]]:
    """Returns rows of at least this many floats, each of which starts a cache line."""
    width = -(-floats // 16) * 16
    memory = np.zeros(rows * width + 16, np.float32)
    skip = -memory.ctypes.data % 64 // 4
    return memory[skip : skip + rows * width].reshape(rows, width)
