"""One rank's share of a model, and how the ranks' results come together."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from pd.errors import StartupError

if TYPE_CHECKING:
    from torch import Tensor

    from pd.backends.base import Backend

_WIDTH_UNIT = 16


@dataclass
class TPGroup:
    rank: int = 0
    size: int = 1

    def all_gather(self, part: Tensor) -> Tensor:
        """[ranks, rows, width]: each rank's part. Ranks that run a model override this."""
        raise NotImplementedError

    def shard_heads(self, heads: int, what: str, *, may_repeat: bool = False) -> range:
        """With `may_repeat` and fewer heads than ranks, neighbours take the same one, as in a Plane."""
        if heads % self.size and not (may_repeat and self.size % heads == 0):
            raise StartupError(f"a tensor-parallel size of {self.size} does not divide the model's {heads} {what}")
        first = self.rank * heads // self.size
        return range(first, first + max(1, heads // self.size))

    def shard_range(self, items: int, what: str, unit: int = 1) -> range:
        """A share that need not equal the others."""
        units = -(-items // unit)
        if units < self.size:
            raise StartupError(f"the model's {items} {what} are too few for a tensor-parallel size of {self.size}")
        return range(self.rank * units // self.size * unit, min(items, (self.rank + 1) * units // self.size * unit))

    def shard_columns(self, width: int) -> range:
        return self.shard_range(width, "feed-forward columns", _WIDTH_UNIT)

    def on_rank0(self, term: Tensor) -> Tensor | None:
        """For a term that every rank has, and that must enter their sum once."""
        return term if self.rank == 0 else None

    def all_reduce(self, ops: Backend, part: Tensor) -> Tensor:
        """In rank order, so each rank gets the same bits in any batch."""
        return part if self.size == 1 else ops.host_callback(self._add, part, part.shape[1])

    def all_gather_cat(self, ops: Backend, part: Tensor) -> Tensor:
        """Side by side."""
        return part if self.size == 1 else ops.host_callback(self._join, part, self.size * part.shape[1])

    def _add(self, part: Tensor, total: Tensor) -> None:
        first, *others = self.all_gather(part)
        total.copy_(first)
        for other in others:
            total += other

    def _join(self, part: Tensor, whole: Tensor) -> None:
        whole.view(len(whole), self.size, -1).copy_(self.all_gather(part).transpose(0, 1))
