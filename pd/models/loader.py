"""Hands one rank's share of a checkpoint to a model, in the form that its back end wants. This needs no torch."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from pd.backends.base import CONTENT_HASH_SEPARATOR, FP8_BLOCK_WIDTH_UNIT
from pd.checkpoint.slices import Fp8BlockConfig, WeightSlice
from pd.models.parallel import TPGroup

if TYPE_CHECKING:
    from torch import Tensor

    from pd.backends.base import Backend, LinearWeight
    from pd.checkpoint.hashing import WeightHasher
    from pd.checkpoint.weights import CheckpointReader


def weight_slice(
    module: str, outputs: int, inputs: int, rows: Sequence[int] | None = None, columns: range | None = None
) -> WeightSlice:
    return WeightSlice(f"{module}.weight", (outputs, inputs), range(outputs) if rows is None else rows, columns)


def head_rows(heads: range, size: int, within: Sequence[int]) -> list[int]:
    """These rows of each of these heads."""
    return [row if row < 0 else head * size + row for head in heads for row in within]


def head_range(heads: range, size: int) -> range:
    return range(heads.start * size, heads.stop * size)


class WeightLoader:
    def __init__(
        self, weights: CheckpointReader, ops: Backend, tp: TPGroup, hasher: WeightHasher | None = None
    ) -> None:
        """With a hasher, every byte that is loaded is also hashed."""
        self.ops = ops
        self.tp = tp
        self.has = weights.has
        self.check = weights.check
        self._weights = weights
        self._hasher = hasher

    def matrix(self, *cuts: WeightSlice, keep_fp32: bool = False) -> LinearWeight:
        """One matrix of these cuts, whose outputs stand side by side."""
        self._use(*cuts)
        shape = sum(len(cut.rows) for cut in cuts), _inputs(cuts[0])
        return self.ops.load_matrix(self._name(cuts), *shape, lambda: self._weights.read(*cuts), keep_fp32=keep_fp32)

    def stack(self, cuts: Sequence[WeightSlice], *, transposed: bool = False) -> LinearWeight:
        """A matrix for each cut."""
        self._use(*cuts)
        outputs, inputs = len(cuts[0].rows), _inputs(cuts[0])
        name = self._name(cuts, transposed=transposed)
        if transposed:
            return self.ops.load_stack(
                name, len(cuts), inputs, outputs, lambda index: self._weights.read(cuts[index]).T
            )
        return self.ops.load_stack(name, len(cuts), outputs, inputs, lambda index: self._weights.read(cuts[index]))

    def experts(self, cuts: Sequence[WeightSlice]) -> LinearWeight:
        """A stack that stays FP8, if the checkpoint has it so and the back end can keep it so."""
        self._use(*cuts)
        scaled = self.ops.load_fp8_stack(len(cuts), lambda index: self._weights.read_fp8(cuts[index]))
        return scaled or self.stack(cuts)

    def floats(self, *cuts: WeightSlice, then: Callable[[Tensor], Tensor] = lambda values: values) -> Tensor:
        self._use(*cuts)
        return self.ops.load_floats(lambda: then(self._weights.read(*cuts).float()))

    def vector(self, name: str, size: int, rows: Sequence[int] | None = None) -> Tensor:
        return self.floats(WeightSlice(name, (size,), range(size) if rows is None else rows))

    def differ(self, first: WeightSlice, second: WeightSlice) -> bool:
        self._use(first, second)
        return not self._weights.read(first).equal(self._weights.read(second))

    def constant(self, values: NDArray[np.float32]) -> Tensor:
        return self.ops.load_floats(lambda: values)

    def _use(self, *cuts: WeightSlice) -> None:
        self.check(*cuts)
        if self._hasher is None:
            return
        if self.ops.caches_weights:  # It needs the hash before it can load them.
            self._hasher.digest(cuts)
        else:
            self._hasher.start(cuts)

    def _name(self, cuts: Sequence[WeightSlice], *, transposed: bool = False) -> str:
        name = f"{cuts[0].name} {hashlib.sha256(repr((cuts, transposed)).encode()).hexdigest()[:12]}"
        if self._hasher is None or not self.ops.caches_weights:
            return name
        scaling = self._weights.fp8_config
        return f"{name}{CONTENT_HASH_SEPARATOR}{self._hasher.digest(cuts)} {scaling and scaling.weight_block_size}"


class WeightCounter:
    """Stands in for both a checkpoint and a back end, and counts what a model asks of them."""

    def __init__(self, ranks: TPGroup) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.shard_parameters = 0  # how many numbers this rank's matrices hold
        self._precise = 0  # how many of them are float32 whatever the dtype
        self._experts: list[tuple[int, int, int]] = []  # the members, outputs and inputs of each stack of experts
        self.loader = WeightLoader(cast("CheckpointReader", self), cast("Backend", self), ranks)

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def weight_bytes(self, number_bytes: int, kept: Fp8BlockConfig | None = None) -> int:
        """Of this rank's matrices. `kept`: how the experts are stored, if the back end keeps them in 8 bits."""
        total = (self.shard_parameters - self._precise) * number_bytes + 4 * self._precise
        if kept is not None and kept.weight_block_size[1] % FP8_BLOCK_WIDTH_UNIT == 0:
            height, width = kept.weight_block_size
            for members, outputs, inputs in self._experts:
                scales = math.ceil(outputs / height) * math.ceil(inputs / width)
                total += members * (4 * scales - outputs * inputs * (number_bytes - 1))
        return total

    def has(self, name: str) -> bool:
        return False

    def check(self, *cuts: WeightSlice) -> None:
        self.shapes.update((cut.name, cut.shape) for cut in cuts)

    def load_matrix(self, name: str, outputs: int, inputs: int, read: Any, keep_fp32: bool) -> None:
        self.shard_parameters += outputs * inputs
        self._precise += outputs * inputs * keep_fp32

    def load_stack(self, name: str, count: int, outputs: int, inputs: int, read: Any) -> None:
        self.shard_parameters += count * outputs * inputs

    def load_fp8_stack(self, count: int, read: Callable[[int], WeightSlice]) -> None:
        cut = read(0)
        self._experts.append((count, len(cut.rows), _inputs(cut)))

    def read_fp8(self, cut: WeightSlice) -> WeightSlice:
        return cut

    def load_floats(self, read: Any) -> None:
        """They are too few to count."""


def _inputs(cut: WeightSlice) -> int:
    return cut.shape[-1] if cut.columns is None else len(cut.columns)
