"""Runs each pass of the model on all ranks at once.

On rank 0, the ModelRunner calls a DistributedExecutor, which broadcasts the call as a command. Every rank, rank 0
included, runs it through its RankExecutor, and so through its LocalExecutor.
"""

import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

from torch import Tensor

from pd.core.batch import ScheduledSequence
from pd.distributed.batches import BatchPacker, BatchUnpacker
from pd.distributed.collectives import TorchTPGroup
from pd.distributed.leader import LeaderRank
from pd.distributed.messages import ComputeLogits, Finished, Forward, ForwardMTP, ModelCommand, WaitForPass
from pd.worker.executor import Executor

Result = TypeVar("Result")

log = logging.getLogger(__name__)


class RankError(Exception):
    """A pass raised on another rank. The ranks are still in step."""


class RankExecutor:
    """Runs one rank's part of each pass, and keeps the ranks' collectives in step if that part raises."""

    def __init__(self, local: Executor, tp: TorchTPGroup) -> None:
        self._local = local
        self._tp = tp
        self._unpacker = BatchUnpacker()

    def forward(self, batch: Sequence[ScheduledSequence], *, kv_only: bool) -> None:
        with self._tp.in_step(("forward", kv_only), sum(len(sequence.tokens) for sequence in batch)):
            self._local.forward(batch, kv_only=kv_only)

    def forward_mtp(self, batch: Sequence[ScheduledSequence], sources: list[int] | None, *, kv_only: bool) -> None:
        with self._tp.in_step(("forward_mtp", kv_only), sum(len(sequence.tokens) for sequence in batch)):
            self._local.forward_mtp(batch, sources, kv_only=kv_only)

    def wait(self, *, skip_latest: bool = False) -> None:
        with self._tp.in_step("wait", 0):
            self._local.wait(skip_latest=skip_latest)

    def logits(self, rows: list[int]) -> Tensor:
        with self._tp.in_step("logits", len(rows)):
            return self._local.logits(rows)

    def execute(self, command: ModelCommand) -> Finished:
        """Runs a command of rank 0's on another rank, and returns the reply, which carries any error."""
        try:
            if isinstance(command, Forward):
                self.forward(self._unpacker.unpack(command.batch), kv_only=command.kv_only)
            elif isinstance(command, ForwardMTP):
                self.forward_mtp(self._unpacker.unpack(command.batch), command.sources, kv_only=command.kv_only)
            elif isinstance(command, WaitForPass):
                self.wait(skip_latest=command.skip_latest)
            else:
                self.logits(command.rows)
        except Exception as error:
            log.exception("a step failed on rank %d", self._tp.rank)
            return Finished(error=repr(error))
        return Finished()


class DistributedExecutor:
    """Rank 0's Executor for the whole node.

    A call returns or raises only once every rank has finished, so that no rank still touches the pages. On a GPU a rank
    replies as soon as it has launched its kernels. They have ended by the time that rank 0 has the gathered logits, or
    that `wait` has returned.
    """

    def __init__(self, own: RankExecutor, leader: LeaderRank, max_sequences: int) -> None:
        self._own = own
        self._leader = leader
        self._packer = BatchPacker(max_sequences)

    def forward(self, batch: Sequence[ScheduledSequence], *, kv_only: bool) -> None:
        command = Forward(batch=self._packer.pack(batch), kv_only=kv_only)
        self._on_all_ranks(command, lambda: self._own.forward(batch, kv_only=kv_only))

    def forward_mtp(self, batch: Sequence[ScheduledSequence], sources: list[int] | None, *, kv_only: bool) -> None:
        command = ForwardMTP(batch=self._packer.pack(batch), sources=sources, kv_only=kv_only)
        self._on_all_ranks(command, lambda: self._own.forward_mtp(batch, sources, kv_only=kv_only))

    def wait(self, *, skip_latest: bool = False) -> None:
        self._on_all_ranks(WaitForPass(skip_latest=skip_latest), lambda: self._own.wait(skip_latest=skip_latest))

    def logits(self, rows: list[int]) -> Tensor:
        return self._on_all_ranks(ComputeLogits(rows=rows), lambda: self._own.logits(rows))

    def _on_all_ranks(self, command: ModelCommand, own_part: Callable[[], Result]) -> Result:
        replies = self._leader.broadcast(command)
        try:
            result = own_part()
        finally:
            errors = [reply.result().error for reply in replies]
        for rank, error in enumerate(errors, 1):
            if error is not None:
                raise RankError(f"rank {rank} raised {error}")
        return result
