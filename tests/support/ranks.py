"""Ranks that are threads of one process."""

import threading

import torch

from pd.models.parallel import TPGroup

WAIT_S = 280  # The first pass may wait for another rank that compiles kernels.


class ThreadRanks(TPGroup):
    """One rank of a tensor-parallel group whose all-gather goes through a shared list and a barrier."""

    def __init__(self, rank, parts, barrier):
        super().__init__(rank, len(parts))
        self._parts = parts
        self._barrier = barrier

    @classmethod
    def make(cls, count):
        parts = [None] * count
        barrier = threading.Barrier(count, timeout=WAIT_S)
        return [cls(rank, parts, barrier) for rank in range(count)]

    def all_gather(self, part):
        self._parts[self.rank] = part
        self._barrier.wait()
        gathered = torch.stack(self._parts)
        self._barrier.wait()
        return gathered
