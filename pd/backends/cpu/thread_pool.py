"""The threads that run kernel graphs: the caller's thread, and the pool's own.

A pool thread stays in compiled code from one step to the next, and sleeps when no step comes. Nodes on one host lend
each other their idle cores (see `pd.runtime.cpu_sharing`). A thread on a borrowed core reads the nodes' busy flags
before each range of tasks, and leaves the run once this node's share of the cores no longer includes it.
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

# The words of the state that the threads share. The two counters have a cache line each.
_TABLE, _NUM_CALLS, _ROWS, _SCRATCH, _SCRATCH_BYTES, _BUSY_FLAGS, _NUM_NODES, _OWN_CORES, _MAX_CORES = range(9)
_EPOCH = 16  # rises at the start and at the end of a run, so it is odd while pool threads may join
_JOINED = 24  # how many pool threads are inside the run
_STATE_WORDS = 32

_SPINS_BEFORE_YIELDING = 2000
_YIELDS_BEFORE_SLEEPING = 2000  # about a millisecond
_NO_CORE_SLEEP_US = 4000


@inline
def _usable_threads(state: Ints) -> int:
    """Returns this node's own cores, or an equal share of all the cores among the busy nodes if that is more."""
    busy_flags = words_at(state[_BUSY_FLAGS])
    num_busy = 0
    for node in range(state[_NUM_NODES]):
        num_busy += atomic_load(busy_flags + node)
    return max(state[_OWN_CORES], state[_MAX_CORES] // max(1, num_busy))


@inline
def _work_through_graph(state: Ints, thread: int) -> bool:
    """Runs tasks until the graph is finished. Returns False if the thread had to give its core back first."""
    table = words_at(state[_TABLE])
    scratch = state[_SCRATCH] + thread * state[_SCRATCH_BYTES]
    call_index = 0
    spins = 0
    while call_index < state[_NUM_CALLS]:
        num_threads = _usable_threads(state)
        if thread >= num_threads:
            return False
        outcome = run_tasks(table, call_index, state[_ROWS], num_threads, scratch)
        call_index += outcome == FINISHED
        spins = spins + 1 if outcome == WAITING else 0
        if spins > _SPINS_BEFORE_YIELDING:
            yield_core()
    return True


def _run_graph(state_address: int, table: int, num_calls: int, rows: int) -> None:
    """Runs a graph on the caller's thread, lets pool threads join, and returns once all of them have left."""
    state = words_at(state_address)
    state[_TABLE] = table
    state[_NUM_CALLS] = num_calls
    state[_ROWS] = rows
    reset_counters(words_at(table), num_calls)
    fetch_add(state + _EPOCH, 1)
    _work_through_graph(state, 0)
    fetch_add(state + _EPOCH, 1)
    while atomic_load(state + _JOINED):
        yield_core()


def _join_runs(state_address: int, thread: int) -> None:
    """Joins each run as it starts, on a pool thread. Returns when no run has come for a while."""
    state = words_at(state_address)
    finished_epoch = 0
    yields = 0
    while yields < _YIELDS_BEFORE_SLEEPING:
        epoch = atomic_load(state + _EPOCH)
        if thread >= _usable_threads(state):
            sleep_us(_NO_CORE_SLEEP_US)
            yields = 0 if atomic_load(state + _EPOCH) % 2 else _YIELDS_BEFORE_SLEEPING
        elif epoch % 2 == 0 or epoch == finished_epoch:
            yield_core()
            yields += 1
        else:
            fetch_add(state + _JOINED, 1)
            # The run may have ended before this thread was counted, so the epoch is read again.
            if atomic_load(state + _EPOCH) == epoch and _work_through_graph(state, thread):
                finished_epoch = epoch
            fetch_add(state + _JOINED, -1)
            yields = 0


class _KernelThread(threading.Thread):
    """A pool thread, which calls `work` each time that it is woken."""

    def __init__(self, work: Callable[[], None], keep_alive: object) -> None:
        super().__init__(name="kernels", daemon=True)
        self.wake = threading.Event()
        self._should_exit = False
        self._work = work
        self._keep_alive = keep_alive  # whatever owns the memory that `work` reads

    def run(self) -> None:
        while self.wake.wait():
            self.wake.clear()
            if self._should_exit:
                return
            self._work()

    def request_exit(self) -> None:
        self._should_exit = True
        self.wake.set()


class KernelThreadPool:
    """Runs one kernel graph at a time on all usable cores. Its threads exit when the pool is garbage-collected."""

    def __init__(self, cores: CoreAllocation, cache: Path) -> None:
        self.cache = cache  # the directory in which compiled code is kept
        self._num_threads = max(cores.own, cores.limit)
        self._scratch = aligned_zeros(self._num_threads, 0)
        self._graph: KernelGraph | None = None
        self._cores = cores
        self._state = aligned_zeros(1, 2 * _STATE_WORDS).view(np.int64)[0]
        self._state[_BUSY_FLAGS] = cores.busy_flags.ctypes.data
        self._state[_NUM_NODES] = len(cores.busy_flags)
        self._state[_OWN_CORES] = cores.own
        self._state[_MAX_CORES] = cores.limit

        self._run_graph = self._bind(_run_graph, 3)
        join_runs = self._bind(_join_runs, 1)
        self._threads = [
            _KernelThread(functools.partial(join_runs, index), keep_alive=(self._state, cores))
            for index in range(1, self._num_threads)
        ]
        for thread in self._threads:
            thread.start()
            weakref.finalize(self, thread.request_exit)

    def progress(self) -> tuple[int, int]:
        """Returns a value that changes with every run and with every claimed task."""
        return int(self._state[_EPOCH]), self._graph.progress() if self._graph else 0

    def run(self, graph: KernelGraph, rows: int) -> None:
        """Runs the graph for a batch of this many rows, and returns when it has finished."""
        if self._scratch.shape[1] < graph.scratch_floats:
            self._scratch = aligned_zeros(self._num_threads, graph.scratch_floats)
            self._state[_SCRATCH] = self._scratch.ctypes.data
            self._state[_SCRATCH_BYTES] = self._scratch.strides[0]
        self._graph = graph
        for thread in self._threads:
            if not thread.wake.is_set():
                thread.wake.set()
        self._run_graph(graph.address, graph.num_calls, rows)

    def _bind(self, function: Callable[..., None], more_arguments: int) -> Callable[..., None]:
        """Compiles a function whose first argument is the state's address. Calling it by ctypes releases the GIL."""
        compiled = compile_function(function, types.void(*[types.int64] * (1 + more_arguments)), self.cache)
        return functools.partial(compiled.ctypes, self._state.ctypes.data)
