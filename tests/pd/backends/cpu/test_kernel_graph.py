"""How a kernel call is split into tasks."""

from typing import NamedTuple

import numpy as np
import pytest

from pd.backends.cpu.atomics import fetch_add
from pd.backends.cpu.jit import Ints, Pointer
from pd.backends.cpu.kernel_graph import GROUP_ROWS, KernelCall, KernelGraph
from pd.backends.cpu.thread_pool import KernelThreadPool
from pd.runtime.cpu_sharing import CoreAllocation

PARTS = 3


class CountArgs(NamedTuple):
    counts: Ints  # [rows, PARTS]


def count_visits(args_ptr, row_start, row_end, part, scratch):
    for row in range(row_start, row_end):
        fetch_add(args_ptr[0].counts + (row * PARTS + part), 1)


@pytest.mark.parametrize("task_rows", [1, 100, GROUP_ROWS + 1])
@pytest.mark.parametrize("is_masked", [False, True])
def test_each_part_of_each_unmasked_row_runs_once(cache, task_rows, is_masked):
    max_rows = 2 * GROUP_ROWS + 150
    counts = np.zeros((max_rows, PARTS), np.int64)
    mask = np.random.default_rng(0).integers(0, 2, max_rows) if is_masked else np.ones(max_rows, np.int64)
    args = CountArgs(Pointer(counts.ctypes.data, counts.dtype))
    call = KernelCall(count_visits, args, task_rows, PARTS, row_mask=mask.ctypes.data if is_masked else 0)
    graph = KernelGraph([call], cache)
    pool = KernelThreadPool(CoreAllocation(2), cache)

    for rows in (1, GROUP_ROWS, GROUP_ROWS + 1, max_rows):
        counts[:] = 0
        pool.run(graph, rows)
        assert (counts[:rows] == mask[:rows, None]).all()
        assert not counts[rows:].any()
