"""A pass of the model on all ranks at once."""

import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

from torch import Tensor

from pd.backends.device import Device
from pd.engine import Work
from pd.passes import Passes
from pd.ranks.leader import Leader
from pd.ranks.line import RankLost
from pd.ranks.lockstep import Lockstep
from pd.ranks.messages import AnyPass, Finished, Forward, Logits, Meet, Piece, Predict
from pd.ranks.place import difference

Result = TypeVar("Result")

log = logging.getLogger(__name__)


class RankError(Exception):
    """A pass raised on another rank. The ranks are still in step."""


class PassesInStep:
    """One rank's part."""

    def __init__(self, own: Passes, lockstep: Lockstep) -> None:
        self._own = own
        self._lockstep = lockstep

    def forward(self, work: Sequence[Work | Piece], *, only_cache: bool) -> None:
        with self._lockstep.in_step(("forward", only_cache), sum(len(piece.tokens) for piece in work)):
            self._own.forward(work, only_cache=only_cache)

    def predict(self, work: Sequence[Work | Piece], sources: list[int] | None, *, only_cache: bool) -> None:
        with self._lockstep.in_step(("predict", only_cache), sum(len(piece.tokens) for piece in work)):
            self._own.predict(work, sources, only_cache=only_cache)

    def logits(self, rows: list[int]) -> Tensor:
        with self._lockstep.in_step("logits", len(rows)):
            return self._own.logits(rows)

    def obey(self, order: AnyPass) -> Finished:
        try:
            if isinstance(order, Forward):
                self.forward(order.pieces, only_cache=order.only_cache)
            elif isinstance(order, Predict):
                self.predict(order.pieces, order.sources, only_cache=order.only_cache)
            else:
                self.logits(order.rows)
        except Exception as error:
            log.exception("a step failed on rank %d", self._lockstep.rank)
            return Finished(error=repr(error))
        return Finished()


class AllPasses:
    """Rank 0's. It returns or raises only once every rank has finished, so no rank still touches the pages.

    On a GPU a rank answers once it has launched its kernels. They have ended when rank 0 has the joined logits, and a
    pass without logits waits for them itself.
    """

    def __init__(self, own: Passes, leader: Leader) -> None:
        self._own = own
        self._leader = leader

    def forward(self, work: Sequence[Work | Piece], *, only_cache: bool) -> None:
        order = Forward(pieces=_pieces(work), only_cache=only_cache)
        self._everywhere(order, lambda: self._own.forward(work, only_cache=only_cache))

    def predict(self, work: Sequence[Work | Piece], sources: list[int] | None, *, only_cache: bool) -> None:
        order = Predict(pieces=_pieces(work), sources=sources, only_cache=only_cache)
        self._everywhere(order, lambda: self._own.predict(work, sources, only_cache=only_cache))

    def logits(self, rows: list[int]) -> Tensor:
        return self._everywhere(Logits(rows=rows), lambda: self._own.logits(rows))

    def _everywhere(self, order: AnyPass, own_part: Callable[[], Result]) -> Result:
        answers = self._leader.ask_all(order)
        try:
            result = own_part()
        finally:
            errors = [answer.result().error for answer in answers]
        for rank, error in enumerate(errors, 1):
            if error is not None:
                raise RankError(f"rank {rank} raised {error}")
        return result


def _pieces(work: Sequence[Work | Piece]) -> list[Piece]:
    return [Piece._make(getattr(piece, name) for name in Piece._fields) for piece in work]


def convene(leader: Leader, lockstep: Lockstep, terms: dict[str, str], device: Device) -> None:
    """Waits until the other ranks have loaded, and forms the process group with them if they agree."""
    for rank, prepared in enumerate(leader.prepared, 1):
        if cause := difference(terms, rank, prepared.result().terms):
            raise RankLost(cause)
    leader.ask_all(Meet())
    lockstep.meet(device)
