"""Runs a real decode node on a simulated GPU, which computes nothing and takes an H100's time to do it.

The node's settings come from its environment. Its arguments are a speed factor, by which all step times are multiplied,
and a file in which it keeps the seconds that the device has been busy. What a launch costs the host is not simulated.
"""

import runpy
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from benchmarks.host_rig import VOCAB_SIZE
from pd.backends.base import Backend
from pd.backends.cuda.graphs import GRAPH_BATCH_SIZES
from pd.backends.device import Device, Replay, SamplerOutput
from pd.core.sampling import RowSampling
from wire.messages import Token

# For an 8B model, these give 170 tokens a second alone, 21,000 at 256 sequences, and 36,000 prompt tokens a second.
WEIGHTS_S = 0.00586
TOKEN_S = 25e-6


def _sleep_until(moment: float) -> None:
    time.sleep(max(0.0, moment - time.monotonic()))


@dataclass(frozen=True)
class _PendingTokens:
    """Tokens that the host cannot read before the device has reached them."""

    ids: Tensor
    ready_at: float

    def read(self) -> list[Token | None]:
        _sleep_until(self.ready_at)
        return [Token(token, 0.0) for token in self.ids.tolist()]


class SimulatedGpu(Device):
    """A device with a queue of forward passes. It samples the likeliest allowed token of fixed logits."""

    is_asynchronous = True
    graph_batch_sizes = GRAPH_BATCH_SIZES

    def __init__(self, ops: Backend, vocab_size: int, time_factor: float, busy_s: NDArray[np.float64]) -> None:
        super().__init__(ops)
        self._vocab_size = vocab_size
        self._time_factor = time_factor
        self._busy_s = busy_s
        self._idle_at = 0.0

    def upload(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array.copy())

    def capture(self, function: Replay, max_rows: int) -> Replay:
        """Returns a function that only queues the pass's time. The LM head's time is counted in the model's."""
        result = torch.rand(max_rows, function(1).shape[1])
        is_lm_head = result.shape[1] == self._vocab_size

        def replay(rows: int) -> Tensor:
            if not is_lm_head:
                seconds = self._time_factor * (WEIGHTS_S + rows * TOKEN_S)
                self._idle_at = max(self._idle_at, time.monotonic()) + seconds
                self._busy_s += seconds
            return result[:rows]

        return replay

    def synchronize(self) -> None:
        _sleep_until(self._idle_at)

    def record_event(self) -> Callable[[], None]:
        return partial(_sleep_until, self._idle_at)

    def sample(self, logits: Tensor, params: list[RowSampling], processed_logits: Tensor) -> SamplerOutput:
        return _PendingTokens(torch.from_numpy(processed_logits.numpy().argmax(1)), self._idle_at)


def main() -> None:
    time_factor, path = sys.argv[1:]
    busy_s = np.memmap(path, np.float64, "w+", shape=1)
    device = partial(SimulatedGpu, vocab_size=VOCAB_SIZE, time_factor=float(time_factor), busy_s=busy_s)
    with mock.patch("pd.worker.worker.Device", device):
        runpy.run_module("decode_node", run_name="__main__")


if __name__ == "__main__":
    main()
