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
from pd.core.sampling import RowSampling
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
        top_counts = [min(row.top_logprobs, self._vocab_size) for row in params]
        self._params[:rows] = [
            (
                row.temperature,
                min(row.top_k, self._vocab_size),
                row.top_p,
                row.uniform,
                row.min_p,
                num_top,
                sampling.NO_TOKEN if row.target_token is None else row.target_token,
            )
            for row, num_top in zip(params, top_counts, strict=True)
        ]
        self._thread_pool.run(self._graph, rows)

        results: list[Token | None] = []
        outputs = zip(self._tokens[:rows].tolist(), self._logprobs[:rows].tolist(), top_counts, strict=True)
        for ids, logprobs, num_top in outputs:
            top = tuple(zip(ids[1 : 1 + num_top], logprobs[1:], strict=False))
            results.append(None if ids[0] == sampling.NO_TOKEN else Token(id=ids[0], logprob=logprobs[0], top=top))
        return results
