"""Runs the sampling kernel. Its program is made once, since Python is slow after a step has swept the caches."""

from typing import Any

import numpy as np

from pd.backends.cpu import sampling
from pd.backends.cpu.jit import Floats, Pointer
from pd.backends.cpu.kernel_graph import KernelCall, KernelGraph
from pd.backends.cpu.thread_pool import KernelThreadPool
from pd.core.sampling import RowSampling
from wire.messages import Token


class CpuSampler:
    """For logits and scores that stay in place, each given with its stride."""

    def __init__(
        self, team: KernelThreadPool, rows: int, vocabulary: int, logits: tuple[Floats, int], scores: tuple[Floats, int]
    ) -> None:
        self.rows = rows
        self._team = team
        self._vocabulary = vocabulary
        self._draws = np.empty((rows, sampling.PARAM_FIELDS), np.float64)
        self._tokens = np.empty((rows, sampling.RESULTS), np.int32)
        self._logprobs = np.empty((rows, sampling.RESULTS), np.float32)

        arrays = [Pointer[Any](array.ctypes.data, array.dtype) for array in (self._draws, self._tokens, self._logprobs)]
        arguments = sampling.SampleArgs(*logits, *scores, int(scores != logits), vocabulary, *arrays)
        call = KernelCall(sampling.sample, arguments, 1, 1, sampling.scratch_floats(vocabulary))
        self._program = KernelGraph([call], team.cache)

    def __call__(self, draws: list[RowSampling]) -> list[Token | None]:
        rows, counts = len(draws), [min(draw.top_logprobs, self._vocabulary) for draw in draws]
        self._draws[:rows] = [
            (
                *(draw.temperature, min(draw.top_k, self._vocabulary), draw.top_p, draw.uniform, draw.min_p),
                *(count, sampling.NO_TOKEN if draw.target_token is None else draw.target_token),
            )
            for draw, count in zip(draws, counts, strict=True)
        ]
        self._team.run(self._program, rows)

        results: list[Token | None] = []
        for ids, values, count in zip(
            self._tokens[:rows].tolist(), self._logprobs[:rows].tolist(), counts, strict=True
        ):
            top = tuple(zip(ids[1 : 1 + count], values[1:], strict=False))
            results.append(None if ids[0] == sampling.NO_TOKEN else Token(id=ids[0], logprob=values[0], top=top))
        return results
