"""Seeded random inputs for the self-test's cases, and the batches that they run in."""

import itertools
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import overload

import torch
from torch import Tensor

from pd.backends.base import Backend, Batch, Fp8Weight, LinearWeight, TensorPair
from pd.core.page_pool import pages_for

SEQUENCE_TOKENS = 17
"""The length of a case's sequence. It crosses a page boundary, and is one more than the smallest matmul tile holds."""

MAX_WEIGHT_ELEMENTS = 2**25
"""A larger matrix is tested with fewer output features, and a larger stack of experts with fewer experts."""

_OUTPUT_TILE = 64


@dataclass(frozen=True)
class SyntheticBatch:
    """A batch whose sequences are all prefixes of one sequence, so that one reference result serves them all."""

    lengths: tuple[int, ...]

    @cached_property
    def rows(self) -> Tensor:
        """For each token of the batch, the index of the token in the one sequence that it repeats."""
        return torch.cat([torch.arange(length) for length in self.lengths])

    @cached_property
    def seq_ids(self) -> Tensor:
        return torch.repeat_interleave(torch.tensor(self.lengths))

    @overload
    def take(self, values: Tensor) -> Tensor: ...
    @overload
    def take(self, values: None) -> None: ...
    def take(self, values: Tensor | None) -> Tensor | None:
        """Expands a tensor with a row for each token of the one sequence to a row for each token of the batch."""
        return None if values is None else values[self.rows.to(values.device)]


Run = Callable[[SyntheticBatch], Sequence[Tensor]]
"""Runs an operation on a synthetic batch, and returns tensors that have a row for each token of that batch."""


class InputFactory:
    """Makes random tensors for one backend. Two instances that get the same calls return the same numbers.

    Activations and weight matrices are numbers that the served dtype holds exactly. A backend that rounds its inputs to
    that dtype then multiplies the same numbers as the reference.

    `normal`, `uniform`, `integers`, `permutation` and `shared_table` return tensors on the host. The other methods
    return them on the device.
    """

    def __init__(self, ops: Backend, device: torch.device, dtype: torch.dtype, context: int) -> None:
        self.ops = ops
        self.context = max(context, SEQUENCE_TOKENS)
        self._device = device
        self._dtype = dtype
        self._generator = torch.Generator().manual_seed(0)

    def upload(self, values: Tensor) -> Tensor:
        return values.to(self._device, memory_format=torch.contiguous_format, copy=True)

    def normal(self, *shape: int, std: float = 1.0) -> Tensor:
        return torch.randn(shape, generator=self._generator).mul_(std)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        """Returns integers from `low` to `high`, both included."""
        return torch.randint(low, high + 1, shape, generator=self._generator, dtype=torch.int32)

    def permutation(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self._generator, dtype=torch.int32)

    def activations(self, width: int, std: float = 1.0, mean: float = 0.0) -> Tensor:
        return self.upload(self.normal(SEQUENCE_TOKENS, width, std=std).add_(mean).to(self._dtype).float())

    def norm_weight(self, like: Tensor) -> Tensor:
        return self.upload(1 + self.normal(*like.shape, std=0.25))

    def matrix(self, like: LinearWeight) -> LinearWeight:
        """Returns weights with the same number of matrices, input features and dtypes.

        Large weights get fewer output features. Only whole tiles are removed, so a partial last tile is still tested.
        """
        count = len(like.data)
        excess = max(0, like.out_features - max(_OUTPUT_TILE, MAX_WEIGHT_ELEMENTS // (count * like.in_features)))
        out_features = like.out_features - excess // _OUTPUT_TILE * _OUTPUT_TILE
        return replace(self._stack(like, count, out_features), fp32_output=like.fp32_output)

    def stack_and_transpose(self, like: LinearWeight) -> tuple[LinearWeight, LinearWeight]:
        """Returns a stack of the same shape, and the stack of its matrices' transposes."""
        std = like.in_features**-0.5
        matrices = self.normal(len(like.data), like.out_features, like.in_features, std=std).to(self._dtype)
        return self._load(list(matrices)), self._load(list(matrices.mT))

    def experts(self, like: LinearWeight) -> LinearWeight:
        """Returns expert weights with the same shape and format, for at most four experts."""
        count = min(len(like.data), max(2, MAX_WEIGHT_ELEMENTS // (like.out_features * like.in_features)), 4)
        return self._stack(like, count, like.out_features)

    def cache_pair(self, like: TensorPair, pages: int) -> TensorPair:
        """Returns two random KV caches that lie side by side in each page, as they do in the pool."""
        sizes = [cache[0].numel() for cache in like]
        first, second = self.upload(self.normal(pages, sum(sizes)).to(like[0].dtype)).split_with_sizes(sizes, dim=1)
        return first.view(pages, *like[0].shape[1:]), second.view(pages, *like[1].shape[1:])

    def shared_table(self, cache: Tensor, end: int) -> Tensor:
        """Returns a page table of [1, pages], with shuffled pages for the positions before `end`."""
        return self.permutation(pages_for(end, cache.shape[2]))[None]

    def batch(
        self,
        step: SyntheticBatch,
        start: int,
        page_table: Tensor | None = None,
        old_slot: int = -1,
        prefill_end: int = 0,
    ) -> Batch:
        """Returns a `Batch` whose sequences all start at the position `start`.

        Every sequence reads its recurrent state from `old_slot`, and sequence n writes it to `old_slot + 1 + n`.
        """
        sequences = len(step.lengths)
        page_table = torch.zeros(1, 1) if page_table is None else page_table

        def upload(values: Tensor) -> Tensor:
            return self.upload(values.int())

        return Batch(
            tokens=upload(torch.zeros_like(step.rows)),
            positions=upload(start + step.rows),
            seq_ids=upload(step.seq_ids),
            query_start_loc=upload(torch.tensor([0, *itertools.accumulate(step.lengths)])),
            page_table=upload(page_table.expand(sequences, -1)),
            state_slots=upload(torch.tensor([(old_slot, old_slot + 1 + seq) for seq in range(sequences)])),
            rope_positions=upload(start + step.rows),
            prefill_ends=upload(torch.full((sequences,), prefill_end)),
        )

    def _stack(self, like: LinearWeight, count: int, out_features: int) -> LinearWeight:
        std = like.in_features**-0.5
        if like.block_size is None:
            weights = [self.normal(out_features, like.in_features, std=std).to(self._dtype) for _ in range(count)]
        else:
            fp8 = [self._fp8_matrix(out_features, like.in_features, like.block_size, std) for _ in range(count)]
            stack = self.ops.load_fp8_stack(count, fp8.__getitem__)
            if stack is not None:
                return stack
            weights = [_dequantize(matrix).to(self._dtype) for matrix in fp8]

        return self._load(weights, keep_fp32=like.data.dtype is torch.float32)

    def _load(self, matrices: list[Tensor], *, keep_fp32: bool = False) -> LinearWeight:
        name = f"self-test {uuid.uuid4().hex}"  # A backend may cache prepared weights under their name.
        out_features, in_features = matrices[0].shape
        return self.ops.load_stack(
            name, len(matrices), out_features, in_features, matrices.__getitem__, keep_fp32=keep_fp32
        )

    def _fp8_matrix(self, out_features: int, in_features: int, block: tuple[int, int], std: float) -> Fp8Weight:
        """Returns a random FP8 matrix. Its scales are powers of two, so it dequantizes exactly to the served dtype."""
        exponents = self.integers(-1, 1, -(-out_features // block[0]), -(-in_features // block[1]))
        scales = torch.exp2(exponents + torch.tensor(std).log2().round())
        return Fp8Weight(self.normal(out_features, in_features).to(torch.float8_e4m3fn), scales, block)


def _dequantize(weights: Fp8Weight) -> Tensor:
    out_features, in_features = weights.data.shape
    scales = weights.scales.repeat_interleave(weights.block_size[0], 0).repeat_interleave(weights.block_size[1], 1)
    return weights.data.float().mul_(scales[:out_features, :in_features])
