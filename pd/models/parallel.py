"""Tensor parallelism: which shard of a layer belongs to a rank, and the collectives that combine the ranks' results."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from pd.errors import StartupError
from wire.fault_points import fault_point

if TYPE_CHECKING:
    from torch import Tensor

    from pd.backends.base import Backend

_COLUMN_UNIT = 16  # Kernels take whole vectors of this many elements.


@dataclass
class TPGroup:
    """One rank's view of its tensor-parallel group. The default is a group of one, which needs no communication."""

    rank: int = 0
    size: int = 1

    def all_gather(self, part: Tensor) -> Tensor:
        """Returns every rank's part, stacked as [ranks, tokens, width].

        A group of several ranks that runs a model overrides this. The other collectives are built on it.
        """
        raise NotImplementedError

    def shard_heads(self, num_heads: int, what: str, *, may_repeat: bool = False) -> range:
        """Returns this rank's heads. `what` names them in the error that is raised if they do not divide evenly.

        With `may_repeat` and fewer heads than ranks, neighbouring ranks replicate one head, as a Plane expects.
        """
        if num_heads % self.size and not (may_repeat and self.size % num_heads == 0):
            raise StartupError(f"a tensor-parallel size of {self.size} does not divide the model's {num_heads} {what}")
        first = self.rank * num_heads // self.size
        return range(first, first + max(1, num_heads // self.size))

    def shard_range(self, items: int, what: str, unit: int = 1) -> range:
        """Returns this rank's items. Shards start at multiples of `unit`, and need not be of equal size."""
        units = -(-items // unit)
        if units < self.size:
            raise StartupError(f"the model's {items} {what} are too few for a tensor-parallel size of {self.size}")
        start = self.rank * units // self.size * unit
        stop = (self.rank + 1) * units // self.size * unit
        return range(start, min(items, stop))

    def shard_columns(self, intermediate_size: int) -> range:
        """Returns this rank's part of an MLP's intermediate dimension."""
        return self.shard_range(intermediate_size, "feed-forward columns", _COLUMN_UNIT)

    def all_reduce(self, ops: Backend, part: Tensor) -> Tensor:
        """Sums the ranks' parts in float32 and in rank order, so that every rank gets the same bits in any batch."""
        return part if self.size == 1 else ops.host_callback(self._sum_into, part, part.shape[1])

    def all_gather_cat(self, ops: Backend, part: Tensor) -> Tensor:
        """Concatenates the ranks' parts into [tokens, ranks * width]."""
        return part if self.size == 1 else ops.host_callback(self._cat_into, part, self.size * part.shape[1])

    def _sum_into(self, part: Tensor, out: Tensor) -> None:
        fault_point("rank.all_reduce", self.rank)
        first, *others = self.all_gather(part)
        out.copy_(first)
        for other in others:
            out += other

    def _cat_into(self, part: Tensor, out: Tensor) -> None:
        out.view(len(out), self.size, -1).copy_(self.all_gather(part).transpose(0, 1))
