"""The threads that run programs: the caller's, and helpers.

A helper stays in compiled code from one step to the next, and sleeps when no step comes. One on a borrowed core looks
at the board before each run of tasks, and leaves as soon as the lender has work.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numba import types

from pd.backends.cpu.atomics import atomic_load, fetch_add, sleep_us, words_at, yield_core
from pd.backends.cpu.jit import Ints, compile_function, inline
from pd.backends.cpu.kernel_graph import FINISHED, WAITING, KernelGraph, aligned_zeros, reset_counters, run_tasks
from pd.runtime.cpu_sharing import CoreAllocation

_TABLE, _CALLS, _ROWS, _SCRATCH, _SCRATCH_BYTES, _BOARD, _NODES, _OWN, _MOST = range(9)
_RUN = 16  # counts up, and is odd while helpers may enter
_INSIDE = 24  # how many have
_STATE_WORDS = 32

_SPINS_BEFORE_YIELDING = 2000
_YIELDS_BEFORE_SLEEPING = 2000  # about a millisecond
_NAP_MICROSECONDS = 4000


@inline
def _usable_threads(state: Ints) -> int:
    board, busy = words_at(state[_BOARD]), 0
    for node in range(state[_NODES]):
        busy += atomic_load(board + node)
    return max(state[_OWN], state[_MOST] // max(1, busy))


@inline
def _work(state: Ints, thread: int) -> bool:
    """False if the thread had to give its core back."""
    table, scratch = words_at(state[_TABLE]), state[_SCRATCH] + thread * state[_SCRATCH_BYTES]
    index = spins = 0
    while index < state[_CALLS]:
        threads = _usable_threads(state)
        if thread >= threads:
            return False
        outcome = run_tasks(table, index, state[_ROWS], threads, scratch)
        index += outcome == FINISHED
        spins = spins + 1 if outcome == WAITING else 0
        if spins > _SPINS_BEFORE_YIELDING:
            yield_core()
    return True


def _lead(address: int, table: int, calls: int, rows: int) -> None:
    state = words_at(address)
    state[_TABLE], state[_CALLS], state[_ROWS] = table, calls, rows
    reset_counters(words_at(table), calls)
    fetch_add(state + _RUN, 1)
    _work(state, 0)
    fetch_add(state + _RUN, 1)
    while atomic_load(state + _INSIDE):
        yield_core()


def _help(address: int, thread: int) -> None:
    state, finished, yields = words_at(address), 0, 0
    while yields < _YIELDS_BEFORE_SLEEPING:
        run = atomic_load(state + _RUN)
        if thread >= _usable_threads(state):
            sleep_us(_NAP_MICROSECONDS)
            yields = 0 if atomic_load(state + _RUN) % 2 else _YIELDS_BEFORE_SLEEPING
        elif run % 2 == 0 or run == finished:
            yield_core()
            yields += 1
        else:
            fetch_add(state + _INSIDE, 1)
            if atomic_load(state + _RUN) == run and _work(state, thread):
                finished = run
            fetch_add(state + _INSIDE, -1)
            yields = 0


class _KernelThread(threading.Thread):
    def __init__(self, work: Callable[[], None], keep: object) -> None:
        super().__init__(name="kernels", daemon=True)
        self.wake = threading.Event()
        self._is_dismissed = False
        self._work = work
        self._keep = keep

    def run(self) -> None:
        while self.wake.wait():
            self.wake.clear()
            if self._is_dismissed:
                return
            self._work()

    def dismiss(self) -> None:
        self._is_dismissed = True
        self.wake.set()


class KernelThreadPool:
    def __init__(self, cores: CoreAllocation, cache: Path) -> None:
        self.cache = cache
        self._threads = max(cores.own, cores.limit)
        self._scratch = aligned_zeros(self._threads, 0)
        self._program: KernelGraph | None = None
        self._state = aligned_zeros(1, 2 * _STATE_WORDS).view(np.int64)[0]
        self._state[_BOARD : _MOST + 1] = cores.busy_flags.ctypes.data, len(cores.busy_flags), cores.own, cores.limit
        self._cores = cores

        self._lead = self._bind(_lead, 3)
        work, keep = self._bind(_help, 1), (self._state, cores)
        self._helpers = [_KernelThread(functools.partial(work, thread), keep) for thread in range(1, self._threads)]
        for helper in self._helpers:
            helper.start()
            weakref.finalize(self, helper.dismiss)

    def progress(self) -> tuple[int, int]:
        return int(self._state[_RUN]), self._program.progress() if self._program else 0

    def run(self, program: KernelGraph, rows: int) -> None:
        if self._scratch.shape[1] < program.scratch_floats:
            self._scratch = aligned_zeros(self._threads, program.scratch_floats)
            self._state[_SCRATCH : _SCRATCH_BYTES + 1] = self._scratch.ctypes.data, self._scratch.strides[0]
        self._program = program
        for helper in self._helpers:
            if not helper.wake.is_set():
                helper.wake.set()
        self._lead(program.address, program.calls, rows)

    def _bind(self, function: Callable[..., None], more_arguments: int) -> Callable[..., None]:
        """ctypes releases the GIL."""
        compiled = compile_function(function, types.void(*[types.int64] * (1 + more_arguments)), self.cache)
        return functools.partial(compiled.ctypes, self._state.ctypes.data)
