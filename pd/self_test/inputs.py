"""Seeded random inputs for the self-test's cases, and the batches that they run in."""

import itertools
import uuid
from dataclasses import dataclass
from functools import cached_property
from typing import overload

import torch
from torch import Tensor

from pd.backends.base import Backend, Batch, Fp8Weight, LinearWeight, TensorPair
from pd.core.page_pool import pages_for

SEQUENCE_ROWS = 17
"""The rows of a case's sequence. They cross a page border, and are one more than the smallest matmul tile has."""

MAX_MATRIX_NUMBERS = 2**25
"""A larger matrix loses outputs, and a larger stack of experts loses members."""

_OUTPUT_TILE = 64


@dataclass(frozen=True)
class SyntheticBatch:
    """A batch of copies of one sequence. Each copy has the sequence's first rows, so one reference serves them all."""

    lengths: tuple[int, ...]

    @cached_property
    def rows(self) -> Tensor:
        """For each row of the batch, the row of the sequence that it repeats."""
        return torch.cat([torch.arange(length) for length in self.lengths])

    @cached_property
    def owners(self) -> Tensor:
        return torch.repeat_interleave(torch.tensor(self.lengths))

    @overload
    def take(self, values: Tensor) -> Tensor: ...
    @overload
    def take(self, values: None) -> None: ...
    def take(self, values: Tensor | None) -> Tensor | None:
        """Returns the batch's rows, given the sequence's."""
        return None if values is None else values[self.rows.to(values.device)]


class InputFactory:
    """Makes tensors for one back end. Two instances that are asked for the same things give the same numbers.

    Activations and weights are numbers that the served dtype holds exactly. A back end that rounds its inputs to that
    dtype then multiplies the same numbers as the reference.
    """

    def __init__(self, ops: Backend, place: torch.device, dtype: torch.dtype, context: int) -> None:
        self.ops = ops
        self.context = max(context, SEQUENCE_ROWS)
        self._place = place
        self._dtype = dtype
        self._generator = torch.Generator().manual_seed(0)

    def upload(self, values: Tensor) -> Tensor:
        return values.to(self._place, memory_format=torch.contiguous_format, copy=True)

    def normal(self, *shape: int, std: float = 1.0) -> Tensor:
        """On the host, like `uniform`, `integers` and `permutation`. The other methods make tensors on the device."""
        return torch.randn(shape, generator=self._generator).mul_(std)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        """From `low` to `high`, both included."""
        return torch.randint(low, high + 1, shape, generator=self._generator, dtype=torch.int32)

    def permutation(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self._generator, dtype=torch.int32)

    def activations(self, width: int, std: float = 1.0) -> Tensor:
        return self.upload(self.normal(SEQUENCE_ROWS, width, std=std).to(self._dtype).float())

    def gain(self, like: Tensor) -> Tensor:
        return self.upload(1 + self.normal(*like.shape, std=0.25))

    def matrix(self, like: LinearWeight) -> LinearWeight:
        """A stack with the same members, inputs and dtype. It keeps its partial last tile if it loses outputs."""
        members = len(like.data)
        excess = max(0, like.out_features - max(_OUTPUT_TILE, MAX_MATRIX_NUMBERS // (members * like.in_features)))
        outputs = like.out_features - excess // _OUTPUT_TILE * _OUTPUT_TILE
        return self._stack(like, members, outputs)

    def experts(self, like: LinearWeight) -> LinearWeight:
        """A stack with the same shape and format, and fewer members."""
        members = min(len(like.data), max(2, MAX_MATRIX_NUMBERS // (like.out_features * like.in_features)), 4)
        return self._stack(like, members, like.out_features)

    def cache_pair(self, like: TensorPair, pages: int) -> TensorPair:
        """Two caches that lie side by side in each page, as they do in a pool."""
        sizes = [cache[0].numel() for cache in like]
        first, second = self.upload(self.normal(pages, sum(sizes)).to(like[0].dtype)).split_with_sizes(sizes, dim=1)
        return first.view(pages, *like[0].shape[1:]), second.view(pages, *like[1].shape[1:])

    def shared_table(self, cache: Tensor, end: int) -> Tensor:
        """[1, pages], on the host: shuffled pages for the positions before `end`."""
        return self.permutation(pages_for(end, cache.shape[2]))[None]

    def batch(self, step: SyntheticBatch, start: int, tables: Tensor | None = None, old_slot: int = -1) -> Batch:
        """Every sequence begins at position `start`. Sequence n writes its state to the slot old_slot + 1 + n."""
        sequences = len(step.lengths)
        tables = torch.zeros(1, 1) if tables is None else tables
        columns = {
            "tokens": torch.zeros_like(step.rows),
            "positions": start + step.rows,
            "angles": start + step.rows,
            "owners": step.owners,
            "starts": torch.tensor([0, *itertools.accumulate(step.lengths)]),
            "tables": tables.expand(sequences, -1),
            "states": torch.tensor([(old_slot, old_slot + 1 + owner) for owner in range(sequences)]),
        }
        return Batch(**{name: self.upload(column.int()) for name, column in columns.items()})

    def _stack(self, like: LinearWeight, members: int, outputs: int) -> LinearWeight:
        std = like.in_features**-0.5
        if like.block_size is None:
            weights = [self.normal(outputs, like.in_features, std=std).to(self._dtype) for _ in range(members)]
        else:
            scaled = [self._scaled(outputs, like.in_features, like.block_size, std) for _ in range(members)]
            if kept := self.ops.load_fp8_stack(members, scaled.__getitem__):
                return kept
            weights = [_widen(member).to(self._dtype) for member in scaled]

        name = f"self-test {uuid.uuid4().hex}"  # A back end may keep prepared weights under their name.
        precise = like.data.dtype is torch.float32
        return self.ops.load_stack(name, members, outputs, like.in_features, weights.__getitem__, keep_fp32=precise)

    def _scaled(self, outputs: int, inputs: int, block: tuple[int, int], std: float) -> Fp8Weight:
        """The scales are powers of two, so that the widened weights are exact in the served dtype."""
        exponents = self.integers(-1, 1, -(-outputs // block[0]), -(-inputs // block[1]))
        scales = torch.exp2(exponents + torch.tensor(std).log2().round())
        return Fp8Weight(self.normal(outputs, inputs).to(torch.float8_e4m3fn), scales, block)


def _widen(weights: Fp8Weight) -> Tensor:
    outputs, inputs = weights.data.shape
    scales = weights.scales.repeat_interleave(weights.block_size[0], 0).repeat_interleave(weights.block_size[1], 1)
    return weights.data.float().mul_(scales[:outputs, :inputs])
