"""Runs the sampling kernel.

The call is prepared ahead and reused while the logits stay in one buffer and the batch fits, since Python runs slowly
on the cold caches that a step leaves.
"""

from typing import Any

import numpy as np

from pd.backends.cpu import sampling
from pd.backends.cpu.jit import Floats, Pointer
from pd.backends.cpu.kernel_graph import KernelCall, KernelGraph
from pd.backends.cpu.thread_pool import KernelThreadPool
from pd.core.sampling import NO_TOKEN, RowSampling, read_tokens
from wire.messages import Token


class CpuSampler:
    """Samples up to `rows` tokens from raw and processed logits that stay in place. Each is given with its stride."""

    def __init__(
        self,
        thread_pool: KernelThreadPool,
        rows: int,
        vocab_size: int,
        logits: tuple[Floats, int],
        processed_logits: tuple[Floats, int],
    ) -> None:
        self.rows = rows
        self._thread_pool = thread_pool
        self._vocab_size = vocab_size
        self._params = np.empty((rows, sampling.PARAM_FIELDS), np.float64)
        self._tokens = np.empty((rows, sampling.RESULTS), np.int32)
        self._logprobs = np.empty((rows, sampling.RESULTS), np.float32)

        arrays = [
            Pointer[Any](array.ctypes.data, array.dtype) for array in (self._params, self._tokens, self._logprobs)
        ]
        args = sampling.SampleArgs(*logits, *processed_logits, int(processed_logits != logits), vocab_size, *arrays)
        call = KernelCall(sampling.sample, args, task_rows=1, scratch_floats=sampling.scratch_floats(vocab_size))
        self._graph = KernelGraph([call], thread_pool.cache)

    def __call__(self, params: list[RowSampling]) -> list[Token | None]:
        rows = len(params)
        temperatures, top_ks, top_ps, uniforms, top_logprobs, min_ps, targets = zip(*params, strict=True)
        top_counts = [count and min(count, self._vocab_size) for count in top_logprobs]
        top_limits = [top_k and min(top_k, self._vocab_size) for top_k in top_ks]
        target_ids = [NO_TOKEN if target is None else target for target in targets]
        self._params[:rows].T[:] = temperatures, top_limits, top_ps, uniforms, min_ps, top_counts, target_ids
        self._thread_pool.run(self._graph, rows)
        return read_tokens(self._tokens[:rows], self._logprobs[:rows], top_counts)
