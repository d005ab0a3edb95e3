"""A list of kernel calls that any number of threads can work through, without returning to Python.

Threads claim each call's tasks from a counter, and go on to the next call when all of them are finished.
Which thread does a task has no bearing on its result, so a thread may join late or leave early.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pd.backends.cpu.atomics import atomic_load, fetch_add, invoke
from pd.backends.cpu.jit import Ints, Kernel, compile_kernel, encode, inline

_KERNEL, _ARGUMENTS, _TASK_ROWS, _PARTS, _FANOUT, _CLAIMED, _DONE = range(7)
_ENTRY_WORDS = 8  # a cache line

WORKED, WAITING, FINISHED = range(3)


@dataclass(frozen=True)
class KernelCall:
    kernel: Kernel
    arguments: tuple[Any, ...]
    task_rows: int
    parts: int = 1
    scratch_floats: int = 0
    fanout: int = 1  # its rows for each of the batch


class KernelGraph:
    def __init__(self, calls: list[KernelCall], cache: Path, keep: object = None) -> None:
        self._keep = keep  # whatever owns the memory that the calls point to
        self._arguments = [encode(call.arguments) for call in calls]
        self.scratch_floats = max(call.scratch_floats for call in calls)

        self.table = aligned_zeros(len(calls), 2 * _ENTRY_WORDS).view(np.int64)
        self.address, self.calls = self.table.ctypes.data, len(calls)
        for entry, call, arguments in zip(self.table, calls, self._arguments, strict=True):
            entry[_KERNEL] = compile_kernel(call.kernel, call.arguments, cache).address
            entry[_ARGUMENTS] = arguments.ctypes.data
            entry[_TASK_ROWS] = call.task_rows
            entry[_PARTS] = call.parts
            entry[_FANOUT] = call.fanout

    def progress(self) -> int:
        return int(self.table[:, _CLAIMED].sum())


@inline
def reset_counters(table: Ints, calls: int) -> None:
    for index in range(calls):
        table[index * _ENTRY_WORDS + _CLAIMED] = table[index * _ENTRY_WORDS + _DONE] = 0


@inline
def run_tasks(table: Ints, index: int, rows: int, threads: int, scratch: int) -> int:
    """Does a run of one call's tasks, if any are left.

    Runs are long at first, so that a thread streams through neighbouring weights, and short at the end.
    """
    entry = table + index * _ENTRY_WORDS
    rows, task_rows = rows * entry[_FANOUT], entry[_TASK_ROWS]
    blocks = (rows + task_rows - 1) // task_rows
    tasks = blocks * entry[_PARTS]

    unclaimed = tasks - atomic_load(entry + _CLAIMED)
    if unclaimed <= 0:
        return FINISHED if atomic_load(entry + _DONE) >= tasks else WAITING

    count = max(1, unclaimed // (threads + 1))
    begin = min(tasks, fetch_add(entry + _CLAIMED, count))
    end = min(tasks, begin + count)
    for task in range(begin, end):
        part, block = divmod(task, blocks)
        first = block * task_rows
        invoke(entry[_KERNEL], entry[_ARGUMENTS], first, min(rows, first + task_rows), part, scratch)
    fetch_add(entry + _DONE, end - begin)
    return WORKED


def aligned_zeros(rows: int, floats: int) -> np.ndarray[Any, np.dtype[np.float32]]:
    """Rows of at least this many floats, each starting a cache line."""
    width = -(-floats // 16) * 16
    memory = np.zeros(rows * width + 16, np.float32)
    skip = -memory.ctypes.data % 64 // 4
    return memory[skip : skip + rows * width].reshape(rows, width)
