"""A pass of the model on all ranks at once."""

import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

from torch import Tensor

from pd.backends.device import Device
from pd.core.batch import ScheduledSequence
from pd.core.engine import Work
from pd.distributed.channel import RankLost
from pd.distributed.collectives import TorchTPGroup
from pd.distributed.leader import LeaderRank
from pd.distributed.messages import Finished, Forward, InitProcessGroup, Logits, ModelCommand, Predict
from pd.distributed.rank_info import describe_mismatch
from pd.worker.executor import Executor

Result = TypeVar("Result")

log = logging.getLogger(__name__)


class RankError(Exception):
    """A pass raised on another rank. The ranks are still in step."""


class RankExecutor:
    """One rank's part."""

    def __init__(self, own: Executor, lockstep: TorchTPGroup) -> None:
        self._own = own
        self._lockstep = lockstep

    def forward(self, work: Sequence[Work | ScheduledSequence], *, kv_only: bool) -> None:
        with self._lockstep.in_step(("forward", kv_only), sum(len(piece.tokens) for piece in work)):
            self._own.forward(work, kv_only=kv_only)

    def predict(self, work: Sequence[Work | ScheduledSequence], sources: list[int] | None, *, kv_only: bool) -> None:
        with self._lockstep.in_step(("predict", kv_only), sum(len(piece.tokens) for piece in work)):
            self._own.predict(work, sources, kv_only=kv_only)

    def logits(self, rows: list[int]) -> Tensor:
        with self._lockstep.in_step("logits", len(rows)):
            return self._own.logits(rows)

    def obey(self, order: ModelCommand) -> Finished:
        try:
            if isinstance(order, Forward):
                self.forward(order.pieces, kv_only=order.kv_only)
            elif isinstance(order, Predict):
                self.predict(order.pieces, order.sources, kv_only=order.kv_only)
            else:
                self.logits(order.rows)
        except Exception as error:
            log.exception("a step failed on rank %d", self._lockstep.rank)
            return Finished(error=repr(error))
        return Finished()


class DistributedExecutor:
    """Rank 0's. It returns or raises only once every rank has finished, so no rank still touches the pages.

    On a GPU a rank answers once it has launched its kernels. They have ended when rank 0 has the joined logits, and a
    pass without logits waits for them itself.
    """

    def __init__(self, own: Executor, leader: LeaderRank) -> None:
        self._own = own
        self._leader = leader

    def forward(self, work: Sequence[Work | ScheduledSequence], *, kv_only: bool) -> None:
        order = Forward(pieces=_pieces(work), kv_only=kv_only)
        self._everywhere(order, lambda: self._own.forward(work, kv_only=kv_only))

    def predict(self, work: Sequence[Work | ScheduledSequence], sources: list[int] | None, *, kv_only: bool) -> None:
        order = Predict(pieces=_pieces(work), sources=sources, kv_only=kv_only)
        self._everywhere(order, lambda: self._own.predict(work, sources, kv_only=kv_only))

    def logits(self, rows: list[int]) -> Tensor:
        return self._everywhere(Logits(rows=rows), lambda: self._own.logits(rows))

    def _everywhere(self, order: ModelCommand, own_part: Callable[[], Result]) -> Result:
        answers = self._leader.broadcast(order)
        try:
            result = own_part()
        finally:
            errors = [answer.result().error for answer in answers]
        for rank, error in enumerate(errors, 1):
            if error is not None:
                raise RankError(f"rank {rank} raised {error}")
        return result


def _pieces(work: Sequence[Work | ScheduledSequence]) -> list[ScheduledSequence]:
    return [ScheduledSequence._make(getattr(piece, name) for name in ScheduledSequence._fields) for piece in work]


def convene(leader: LeaderRank, lockstep: TorchTPGroup, terms: dict[str, str], device: Device) -> None:
    """Waits until the other ranks have loaded, and forms the process group with them if they agree."""
    for rank, prepared in enumerate(leader.prepared, 1):
        if cause := describe_mismatch(terms, rank, prepared.result().shared_config):
            raise RankLost(cause)
    leader.broadcast(InitProcessGroup())
    lockstep.meet(device)
