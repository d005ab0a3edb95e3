"""Loads one rank's slices of a checkpoint into the form that its backend wants. This module needs no torch."""

from __future__ import annotations

import functools
import hashlib
import inspect
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from pd.backends.base import CONTENT_HASH_SEPARATOR, FP8_BLOCK_WIDTH_UNIT, LinearWeight
from pd.checkpoint.slices import Fp8BlockConfig, WeightSlice
from pd.models.parallel import TPGroup

if TYPE_CHECKING:
    from torch import Tensor

    from pd.backends.base import Backend
    from pd.checkpoint.hashing import WeightHasher
    from pd.checkpoint.weights import CheckpointReader


def weight_slice(
    module: str, out_features: int, in_features: int, rows: Sequence[int] | None = None, columns: range | None = None
) -> WeightSlice:
    """Names some rows and columns of a linear module's weight. The default is all of them."""
    shape = out_features, in_features
    return WeightSlice(f"{module}.weight", shape, range(out_features) if rows is None else rows, columns)


def head_rows(heads: range, head_size: int, rows_of_head: Sequence[int]) -> list[int]:
    """Returns the weight's row indices for `rows_of_head` within each of these heads. ZERO_ROW passes through."""
    return [row if row < 0 else head * head_size + row for head in heads for row in rows_of_head]


def head_range(heads: range, head_size: int) -> range:
    """Returns the rows or columns of a weight that these heads take up."""
    return range(heads.start * head_size, heads.stop * head_size)


class WeightLoader:
    """Reads the slices that layers ask for, checks their shapes, and hands them to the backend.

    If it has a hasher, every byte that is loaded is also hashed.
    """

    def __init__(
        self, checkpoint: CheckpointReader, ops: Backend, tp: TPGroup, hasher: WeightHasher | None = None
    ) -> None:
        self.ops = ops
        self.tp = tp
        self.has = checkpoint.has
        self.check = checkpoint.check
        self._checkpoint = checkpoint
        self._hasher = hasher

    def matrix(self, *slices: WeightSlice, keep_fp32: bool = False) -> LinearWeight:
        """Loads the slices as one fused matrix, concatenated along the outputs."""
        self._check_and_hash(*slices)
        shape = sum(len(part.rows) for part in slices), _in_features(slices[0])
        name = self._cache_name(slices)
        return self.ops.load_matrix(name, *shape, lambda: self._checkpoint.read(*slices), keep_fp32=keep_fp32)

    def stack(self, slices: Sequence[WeightSlice], *, transposed: bool = False) -> LinearWeight:
        """Loads a stack that has one matrix for each slice."""
        self._check_and_hash(*slices)
        rows = len(slices[0].rows)
        columns = _in_features(slices[0])
        name = self._cache_name(slices, transposed=transposed)

        def read(index: int) -> Tensor:
            return self._checkpoint.read(slices[index])

        if transposed:
            return self.ops.load_stack(name, len(slices), columns, rows, lambda index: read(index).T)
        return self.ops.load_stack(name, len(slices), rows, columns, read)

    def experts(self, slices: Sequence[WeightSlice]) -> LinearWeight:
        """Loads a stack of experts, which stays in FP8 if the checkpoint has it so and the backend can keep it so."""
        self._check_and_hash(*slices)
        fp8_stack = self.ops.load_fp8_stack(len(slices), lambda index: self._checkpoint.read_fp8(slices[index]))
        return fp8_stack or self.stack(slices)

    def floats(self, *slices: WeightSlice, transform: Callable[[Tensor], Tensor] = lambda values: values) -> Tensor:
        """Loads the slices as one float32 tensor, after passing it through `transform`."""
        self._check_and_hash(*slices)
        return self.ops.load_floats(lambda: transform(self._checkpoint.read(*slices).float()))

    def vector(self, name: str, size: int, rows: Sequence[int] | None = None) -> Tensor:
        """Loads some elements of a one-dimensional tensor as float32. The default is all of them."""
        return self.floats(WeightSlice(name, (size,), range(size) if rows is None else rows))

    def differ(self, first: WeightSlice, second: WeightSlice) -> bool:
        """Returns whether two slices hold different values."""
        self._check_and_hash(first, second)
        return not self._checkpoint.read(first).equal(self._checkpoint.read(second))

    def constant(self, values: NDArray[np.float32]) -> Tensor:
        """Loads values that are computed from the config, and are not in the checkpoint."""
        return self.ops.load_floats(lambda: values)

    def _check_and_hash(self, *slices: WeightSlice) -> None:
        self.check(*slices)
        if self._hasher is None:
            return
        if self.ops.caches_weights:  # Such a backend needs the hash before it can load the slices.
            self._hasher.digest(slices)
        else:
            self._hasher.start(slices)

    def _cache_name(self, slices: Sequence[WeightSlice], *, transposed: bool = False) -> str:
        """Returns a name that says which weight this is and, if the backend caches it, what bytes it is made from."""
        name = f"{slices[0].name} {hashlib.sha256(repr((slices, transposed)).encode()).hexdigest()[:12]}"
        if self._hasher is None or not self.ops.caches_weights:
            return name
        fp8_config = self._checkpoint.fp8_config
        block_size = fp8_config.weight_block_size if fp8_config else None
        code = _code_digest(inspect.getfile(type(self._checkpoint)))
        return f"{name}{CONTENT_HASH_SEPARATOR}{self._hasher.digest(slices)} {block_size} {code}"


class WeightCounter:
    """Counts the weights that a model loads, by standing in for both the checkpoint and the backend of a loader."""

    def __init__(self, tp: TPGroup) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}  # of each tensor that the model asked for, before sharding
        self.shard_parameters = 0  # in this rank's matrices
        self._fp32_parameters = 0  # those of them that stay float32 whatever the dtype
        self._expert_stacks: list[tuple[int, int, int]] = []  # the experts, outputs and inputs of each
        self.loader = WeightLoader(cast("CheckpointReader", self), cast("Backend", self), tp)

    @property
    def parameters(self) -> int:
        """The number of parameters in the whole model."""
        return sum(map(math.prod, self.shapes.values()))

    def weight_bytes(self, element_bytes: int, fp8_experts: Fp8BlockConfig | None = None) -> int:
        """Returns the size of this rank's matrices. Pass `fp8_experts` if the backend keeps experts in FP8."""
        total = (self.shard_parameters - self._fp32_parameters) * element_bytes + 4 * self._fp32_parameters
        if fp8_experts is not None and fp8_experts.weight_block_size[1] % FP8_BLOCK_WIDTH_UNIT == 0:
            block_rows, block_columns = fp8_experts.weight_block_size
            for num_experts, out_features, in_features in self._expert_stacks:
                num_scales = math.ceil(out_features / block_rows) * math.ceil(in_features / block_columns)
                total += num_experts * (4 * num_scales - out_features * in_features * (element_bytes - 1))
        return total

    # In place of a CheckpointReader

    def has(self, name: str) -> bool:
        return False

    def check(self, *slices: WeightSlice) -> None:
        self.shapes.update((part.name, part.shape) for part in slices)

    def read_fp8(self, part: WeightSlice) -> WeightSlice:
        return part

    # In place of a Backend

    def load_matrix(self, name: str, out_features: int, in_features: int, read: Any, keep_fp32: bool) -> LinearWeight:
        self.shard_parameters += out_features * in_features
        if keep_fp32:
            self._fp32_parameters += out_features * in_features
        return LinearWeight(cast("Tensor", None), out_features, in_features)

    def load_stack(self, name: str, count: int, out_features: int, in_features: int, read: Any) -> None:
        self.shard_parameters += count * out_features * in_features

    def load_fp8_stack(self, count: int, read: Callable[[int], WeightSlice]) -> None:
        """Notes the stack's shape. It returns None, so the loader goes on to `load_stack`, which counts the stack."""
        first = read(0)
        self._expert_stacks.append((count, len(first.rows), _in_features(first)))

    def load_floats(self, read: Any) -> None:
        """Counts nothing, since norms and biases are too small to matter."""


def _in_features(part: WeightSlice) -> int:
    return part.shape[-1] if part.columns is None else len(part.columns)


@functools.cache
def _code_digest(reader_file: str) -> str:
    """Hashes the code that turns a checkpoint's bytes into what the backend is given: the reader's and this file."""
    sources = [Path(file).read_bytes() for file in (reader_file, __file__)]
    return hashlib.sha256(b"".join(sources)).hexdigest()[:16]
