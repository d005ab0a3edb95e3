"""A list of kernel calls that a team of threads runs without returning to Python.

Threads claim each call's tasks from a counter, and go on to the next call when all of them are finished.
Which thread does a task has no bearing on its result, and a late thread holds nobody up.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from pd.backends.cpu.jit import Ints, Kernel, compile_function, compile_kernel, encode, primitive
from pd.backends.cpu.vectors import emit_call, lowered

_KERNEL, _ARGUMENTS, _TASK_ROWS, _PARTS, _CLAIMED, _FINISHED = range(6)
_ENTRY_WORDS = 8  # a cache line
_SPINS_BEFORE_YIELDING = 2000


@dataclass(frozen=True)
class Call:
    kernel: Kernel
    arguments: tuple[Any, ...]
    task_rows: int
    parts: int = 1
    scratch_floats: int = 0


@primitive
def _fetch_add(typing: Any, counter: Any) -> Any:
    def emit(builder: Any, address: Any) -> Any:
        return builder.atomic_rmw("add", address, ir.IntType(64)(1), "acq_rel")

    return lowered(types.int64(counter), emit)


@primitive
def _observe(typing: Any, counter: Any) -> Any:
    return lowered(types.int64(counter), lambda builder, address: builder.load_atomic(address, "acquire", 8))


@primitive
def _yield_core(typing: Any) -> Any:
    return lowered(types.void(), lambda builder: emit_call(builder, "sched_yield", ir.IntType(32)))


@primitive
def _invoke(typing: Any, kernel: Any, arguments: Any, first: Any, end: Any, part: Any, scratch: Any) -> Any:
    def emit(builder: Any, address: Any, *values: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(address, kind.as_pointer()), values)

    return lowered(types.void(*[types.int64] * 6), emit)


def _work(table: Ints, calls: int, rows: int, scratch: int) -> None:
    for index in range(calls):
        entry = table + index * _ENTRY_WORDS
        task_rows = entry[_TASK_ROWS]
        blocks = (rows + task_rows - 1) // task_rows
        tasks = blocks * entry[_PARTS]

        task = _fetch_add(entry + _CLAIMED)
        while task < tasks:
            part, block = divmod(task, blocks)
            first = block * task_rows
            _invoke(entry[_KERNEL], entry[_ARGUMENTS], first, min(rows, first + task_rows), part, scratch)
            _fetch_add(entry + _FINISHED)
            task = _fetch_add(entry + _CLAIMED)

        spins = 0
        while _observe(entry + _FINISHED) < tasks:
            spins += 1
            if spins > _SPINS_BEFORE_YIELDING:
                _yield_core()


class Team:
    """The threads that run programs: the caller's, and helpers that sleep between programs."""

    def __init__(self, threads: int, cache: Path) -> None:
        self.threads = threads
        self.cache = cache
        self._helpers = ThreadPoolExecutor(threads, thread_name_prefix="kernels")
        self._scratch = np.zeros((threads, 0), np.float32)
        self._runs = 0
        self._table = np.zeros((0, _ENTRY_WORDS), np.int64)
        signature = types.void(types.CPointer(types.int64), types.int64, types.int64, types.int64)
        self._work = compile_function(_work, signature, cache)

    def progress(self) -> tuple[int, int]:
        """How many programs have started, and how many tasks of the last one are finished."""
        return self._runs, int(self._table[:, _FINISHED].sum())

    def run(self, program: "Program", rows: int) -> None:
        if self._scratch.shape[1] < program.scratch_floats:
            self._scratch = aligned_zeros(self.threads, program.scratch_floats)
        program.table[:, _CLAIMED : _FINISHED + 1] = 0
        self._runs, self._table = self._runs + 1, program.table

        table = program.table.ctypes.data_as(self._work.ctypes.argtypes[0])
        own, *others = [(table, len(program.table), rows, scratch.ctypes.data) for scratch in self._scratch]
        helping = [self._helpers.submit(self._work.ctypes, *arguments) for arguments in others]
        self._work.ctypes(*own)  # ctypes releases the GIL.
        for helper in helping:
            if not helper.cancel():
                helper.result()


class Program:
    def __init__(self, calls: list[Call], cache: Path, keep: object = None) -> None:
        self._keep = keep  # whatever owns the memory that the calls point to
        self._arguments = [encode(call.arguments) for call in calls]
        self.scratch_floats = max(call.scratch_floats for call in calls)

        self.table = np.zeros((len(calls), _ENTRY_WORDS), np.int64)
        for entry, call, arguments in zip(self.table, calls, self._arguments, strict=True):
            entry[_KERNEL] = compile_kernel(call.kernel, call.arguments, cache).address
            entry[_ARGUMENTS] = arguments.ctypes.data
            entry[_TASK_ROWS] = call.task_rows
            entry[_PARTS] = call.parts


def aligned_zeros(rows: int, floats: int) -> np.ndarray[Any, np.dtype[np.float32]]:
    """Rows of at least this many floats, each starting a cache line."""
    width = -(-floats // 16) * 16
    memory = np.zeros(rows * width + 16, np.float32)
    skip = -memory.ctypes.data % 64 // 4
    return memory[skip : skip + rows * width].reshape(rows, width)
