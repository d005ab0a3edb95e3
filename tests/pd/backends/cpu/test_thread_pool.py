"""Threads on borrowed cores. A kernel records which thread's scratch memory ran each of its tasks."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest

from pd.backends.cpu.atomics import atomic_load, sleep_us, words_at
from pd.backends.cpu.jit import Ints, Pointer
from pd.backends.cpu.kernel_graph import KernelCall, KernelGraph
from pd.backends.cpu.thread_pool import KernelThreadPool
from pd.runtime.cpu_sharing import BUSY_FLAGS_VARIABLE, BusyFlags, CoreAllocation, allocate_cores
from tests.support.processes import wait_until

TASKS = 16


class CountArgs(NamedTuple):
    gate: int
    counts: Ints


def count_tasks(arguments, first, end, part, scratch):
    """Each thread numbers its own tasks, and waits at the gate."""
    scratch[0] += 1
    arguments[0].counts[first] = int(scratch[0])
    while not atomic_load(words_at(arguments[0].gate)):
        sleep_us(100)


class Run:
    """Two calls in a row, each with a gate of its own."""

    def __init__(self, cache, busy_flags):
        self.gates = np.zeros(2, np.int64)
        self.counts = np.zeros((2, TASKS), np.int64)
        all_args = [
            CountArgs(self.gates[call:].ctypes.data, Pointer(counts.ctypes.data, counts.dtype))
            for call, counts in enumerate(self.counts)
        ]
        graph = KernelGraph([KernelCall(count_tasks, args, 1, scratch_floats=1) for args in all_args], cache)
        thread_pool = KernelThreadPool(CoreAllocation(1, 2, busy_flags), cache)
        self.done = ThreadPoolExecutor(1).submit(thread_pool.run, graph, TASKS)

    def wait_for_threads(self, call, count):
        wait_until(lambda: np.count_nonzero(self.counts[call]) == count)


@pytest.fixture
def start(cache):
    runs = []
    yield lambda busy_flags: runs.append(Run(cache, busy_flags)) or runs[-1]
    for run in runs:
        run.gates[:] = 1
        run.done.result(30)


def test_a_core_is_borrowed_in_mid_graph_and_handed_back_before_the_next_call(start):
    busy_flags = np.array([1, 1])
    run = start(busy_flags)
    run.wait_for_threads(0, 1)

    busy_flags[1] = 0
    run.wait_for_threads(0, 2)

    busy_flags[1] = 1
    run.gates[:] = 1
    run.done.result(30)
    assert run.counts.all()
    assert np.diff(run.counts[1]).tolist() == [1] * (TASKS - 1)


def test_siblings_see_each_others_work_and_a_dead_one_has_none(monkeypatch, tmp_path):
    parents = [BusyFlags(tmp_path / "cores") for _ in range(2)]
    nodes = []
    for slot, busy_flags in enumerate(parents):
        monkeypatch.setenv(BUSY_FLAGS_VARIABLE, busy_flags.variables(slot)[BUSY_FLAGS_VARIABLE])
        nodes.append(allocate_cores(1, 2, nodes=2))

    nodes[1].set_busy(True)
    assert nodes[0].busy_flags.tolist() == [0, 1]
    busy_flags.clear(1)
    assert nodes[0].busy_flags.tolist() == [0, 0]
    for busy_flags in parents:
        busy_flags.close()


def test_a_node_without_siblings_keeps_to_its_own_cores():
    cores = allocate_cores(1, 8, nodes=8)
    assert max(cores.own, cores.limit) == 1
