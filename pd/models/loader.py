"""Hands one rank's share of a checkpoint to a model, in the form that its back end wants. This needs no torch."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from pd.backends.base import BLOCK_WIDTH_UNIT, SOURCE_MARK
from pd.checkpoint.cuts import BlockScaling, Cut
from pd.models.ranks import Ranks

if TYPE_CHECKING:
    from torch import Tensor

    from pd.backends.base import Backend, Matrix
    from pd.checkpoint.hashing import WeightHasher
    from pd.checkpoint.weights import Weights


def weight(
    module: str, outputs: int, inputs: int, rows: Sequence[int] | None = None, columns: range | None = None
) -> Cut:
    return Cut(f"{module}.weight", (outputs, inputs), range(outputs) if rows is None else rows, columns)


def spread(heads: range, size: int, within: Sequence[int]) -> list[int]:
    """These rows of each of these heads."""
    return [row if row < 0 else head * size + row for head in heads for row in within]


def span(heads: range, size: int) -> range:
    return range(heads.start * size, heads.stop * size)


class Loader:
    def __init__(self, weights: Weights, ops: Backend, ranks: Ranks, hasher: WeightHasher | None = None) -> None:
        """With a hasher, every byte that is loaded is also hashed."""
        self.ops = ops
        self.ranks = ranks
        self.has = weights.has
        self.check = weights.check
        self._weights = weights
        self._hasher = hasher

    def matrix(self, *cuts: Cut, precise: bool = False) -> Matrix:
        """One matrix of these cuts, whose outputs stand side by side."""
        self._use(*cuts)
        shape = sum(len(cut.rows) for cut in cuts), _inputs(cuts[0])
        return self.ops.matrix(self._name(cuts), *shape, lambda: self._weights.read(*cuts), precise=precise)

    def stack(self, cuts: Sequence[Cut], *, transposed: bool = False) -> Matrix:
        """A matrix for each cut."""
        self._use(*cuts)
        outputs, inputs = len(cuts[0].rows), _inputs(cuts[0])
        name = self._name(cuts, transposed=transposed)
        if transposed:
            return self.ops.stack(name, len(cuts), inputs, outputs, lambda index: self._weights.read(cuts[index]).T)
        return self.ops.stack(name, len(cuts), outputs, inputs, lambda index: self._weights.read(cuts[index]))

    def experts(self, cuts: Sequence[Cut]) -> Matrix:
        """A stack that stays FP8, if the checkpoint has it so and the back end can keep it so."""
        self._use(*cuts)
        scaled = self.ops.scaled_stack(len(cuts), lambda index: self._weights.read_scaled(cuts[index]))
        return scaled or self.stack(cuts)

    def floats(self, *cuts: Cut, then: Callable[[Tensor], Tensor] = lambda values: values) -> Tensor:
        self._use(*cuts)
        return self.ops.floats(lambda: then(self._weights.read(*cuts).float()))

    def vector(self, name: str, size: int, rows: Sequence[int] | None = None) -> Tensor:
        return self.floats(Cut(name, (size,), range(size) if rows is None else rows))

    def differ(self, first: Cut, second: Cut) -> bool:
        self._use(first, second)
        return not self._weights.read(first).equal(self._weights.read(second))

    def constant(self, values: NDArray[np.float32]) -> Tensor:
        return self.ops.floats(lambda: values)

    def _use(self, *cuts: Cut) -> None:
        self.check(*cuts)
        if self._hasher is None:
            return
        if self.ops.caches_weights:  # It needs the hash before it can load them.
            self._hasher.digest(cuts)
        else:
            self._hasher.start(cuts)

    def _name(self, cuts: Sequence[Cut], *, transposed: bool = False) -> str:
        name = f"{cuts[0].name} {hashlib.sha256(repr((cuts, transposed)).encode()).hexdigest()[:12]}"
        if self._hasher is None or not self.ops.caches_weights:
            return name
        scaling = self._weights.scaling
        return f"{name}{SOURCE_MARK}{self._hasher.digest(cuts)} {scaling and scaling.weight_block_size}"


class Census:
    """Stands in for both a checkpoint and a back end, and counts what a model asks of them."""

    def __init__(self, ranks: Ranks) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.share = 0  # how many numbers this rank's matrices hold
        self._precise = 0  # how many of them are float32 whatever the dtype
        self._experts: list[tuple[int, int, int]] = []  # the members, outputs and inputs of each stack of experts
        self.loader = Loader(cast("Weights", self), cast("Backend", self), ranks)

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def weight_bytes(self, number_bytes: int, kept: BlockScaling | None = None) -> int:
        """Of this rank's matrices. `kept`: how the experts are stored, if the back end keeps them in 8 bits."""
        total = (self.share - self._precise) * number_bytes + 4 * self._precise
        if kept is not None and kept.weight_block_size[1] % BLOCK_WIDTH_UNIT == 0:
            height, width = kept.weight_block_size
            for members, outputs, inputs in self._experts:
                scales = math.ceil(outputs / height) * math.ceil(inputs / width)
                total += members * (4 * scales - outputs * inputs * (number_bytes - 1))
        return total

    def has(self, name: str) -> bool:
        return False

    def check(self, *cuts: Cut) -> None:
        self.shapes.update((cut.name, cut.shape) for cut in cuts)

    def matrix(self, name: str, outputs: int, inputs: int, read: Any, precise: bool) -> None:
        self.share += outputs * inputs
        self._precise += outputs * inputs * precise

    def stack(self, name: str, count: int, outputs: int, inputs: int, read: Any) -> None:
        self.share += count * outputs * inputs

    def scaled_stack(self, count: int, read: Callable[[int], Cut]) -> None:
        cut = read(0)
        self._experts.append((count, len(cut.rows), _inputs(cut)))

    def read_scaled(self, cut: Cut) -> Cut:
        return cut

    def floats(self, read: Any) -> None:
        """They are too few to count."""


def _inputs(cut: Cut) -> int:
    return cut.shape[-1] if cut.columns is None else len(cut.columns)
