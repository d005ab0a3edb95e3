"""Replays a forward pass as CUDA graphs, of which there is one for each of a few token counts.

A step is padded to the next of those counts. The kernels read the batch's shape from memory, so one graph serves any
mix of sequences with that many tokens. All graphs of a device keep their activations in one memory pool, since only one
runs at a time.
"""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from pd.backends.cuda.launcher import TritonLauncher
from pd.backends.device import Replay

_SIZES_PER_DOUBLING = 8

GRAPH_BATCH_SIZES = (
    *(1, 2, 4, 8),
    *range(16, 128, 16),
    *range(128, 256, 32),
    *(size for power in range(8, 15) for size in range(2**power, 2 ** (power + 1), 2**power // _SIZES_PER_DOUBLING)),
)
"""The token counts that have a graph, up to more than the settings allow in a step.

From 256 on, padding adds less than an eighth to a step. The count of graphs grows with the logarithm of the largest
batch, and one run of each is about as much work as a dozen of the largest.
"""

BYTES_PER_LAUNCH = 2**14
"""An estimate of the device memory that the driver keeps for each kernel in a graph. torch does not count it."""


class GraphPool:
    """The memory pool of one device's graphs, and running totals of what they take outside it."""

    def __init__(self) -> None:
        self.handle = torch.cuda.graph_pool_handle()
        self.num_graphs = 0  # that the functions so far will have, once all of their sizes have been used
        self.result_bytes = 0


class GraphedFunction:
    """Replays a function of up to `max_rows` rows. A count of rows for which `has_graph` is false runs eagerly."""

    def __init__(
        self, ops: TritonLauncher, function: Replay, max_rows: int, has_graph: Callable[[int], bool], pool: GraphPool
    ) -> None:
        self._ops = ops
        self._function = function
        self._max_rows = max_rows
        self._has_graph = has_graph
        self._pool = pool
        pool.num_graphs += 1 + sum(size < max_rows for size in GRAPH_BATCH_SIZES)
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        self._results: Tensor | None = None  # It serves all sizes, and lies outside the pool that graphs overwrite.

    def __call__(self, rows: int) -> Tensor:
        """Runs the function exactly once. A size's first call runs it eagerly, and then captures its graph.

        The eager run compiles the kernels, which must not happen during a capture.
        """
        if rows in self._graphs:
            assert self._results is not None
            self._graphs[rows].replay()
            self._ops.launches += 1
            return self._results[:rows]

        results = self._run(rows)
        if self._has_graph(rows):
            graph = torch.cuda.CUDAGraph()
            with capturing(graph, self._pool.handle):
                self._run(rows)
            self._graphs[rows] = graph
        return results

    def _run(self, rows: int) -> Tensor:
        result = self._function(rows)
        if self._results is None:
            self._results = result.new_empty(self._max_rows, result.shape[1])
            self._pool.result_bytes += self._results.nbytes
        return self._results[:rows].copy_(result)


@contextlib.contextmanager
def capturing(graph: torch.cuda.CUDAGraph, pool_handle: Any = None) -> Iterator[None]:
    """Records this thread's launches into the graph, and does not run them.

    The garbage collector is disabled. It could free a dead pool or graph meanwhile, which CUDA forbids.
    """
    gc.disable()
    try:
        with torch.cuda.graph(graph, pool_handle, capture_error_mode="thread_local"):
            yield
    finally:
        gc.enable()
