"""Gives the tuner, for one shape of matmul, the candidates to try and random inputs to try them on.

The inputs must expose another order of summation. Their magnitudes vary, so that nearly every addition rounds, and
there are enough of them that a difference also shows in results which were rounded to the served dtype.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from pd.backends.base import ExpertWeights, LinearWeight, TopKOutput
from pd.backends.cuda import linear, moe
from pd.backends.cuda.choices import VENDOR, Candidate, MatmulShape, TileConfig, WeightShape
from pd.backends.cuda.launcher import TritonLauncher, ceil_div, next_power_of_2

Trial = Callable[[Candidate | None], Tensor]
"""Runs a candidate on one set of random inputs. None runs the canonical kernel."""

TILES = (
    TileConfig(block_m=16, block_n=64, num_warps=4),
    TileConfig(block_m=16, block_n=64, num_warps=4, max_stages=4),
    TileConfig(block_m=16, block_n=128, num_warps=4),
    TileConfig(block_m=32, block_n=64, num_warps=4),
    TileConfig(block_m=64, block_n=64, num_warps=4),
    TileConfig(block_m=64, block_n=128, num_warps=8),
    TileConfig(block_m=128, block_n=64, num_warps=4),
    TileConfig(block_m=128, block_n=128, num_warps=8, max_stages=3),
    TileConfig(block_m=128, block_n=256, num_warps=8),
    TileConfig(block_m=256, block_n=128, num_warps=8),
    TileConfig(block_m=128, block_n=128, num_warps=8, max_stages=4, tma=True),
    TileConfig(block_m=128, block_n=256, num_warps=8, tma=True),
    TileConfig(block_m=256, block_n=128, num_warps=8, tma=True),
)
"""Each costs a compilation for each kind of matmul, so they are few."""

_MIN_RESULTS = 1024
"""The fewest results that are compared for one candidate at one token count."""

_MIN_FLIPS = 16
"""How many rounded results are expected to differ, if every sum before the rounding is off in its last bit."""

_MAX_TRIALS = 1024
_MAX_ACCUMULATOR_REGISTERS = 128
_THREADS_PER_WARP = 32


class Workload(ABC):
    """One shape's random weights. `num_ranks` is how many ranks share a layer's experts."""

    def __init__(self, ops: TritonLauncher, shape: MatmulShape, num_ranks: int) -> None:
        self._ops = ops
        self._shape = shape
        self._num_ranks = num_ranks
        self._generator = torch.Generator(ops.device).manual_seed(0)
        self._weights = [self._random_weight(weight) for weight in shape.weights]

    @abstractmethod
    def candidates(self, num_tokens: int) -> list[Candidate]:
        """Returns the candidates that are worth trying at this token count."""

    def trials(self, num_tokens: int) -> list[Trial]:
        """Returns enough trials to tell two orders of summation apart, or none if that would take too many.

        There are at least two, so that a kernel which skips a store cannot pass on what an earlier run left in memory.
        """
        count = max(2, self._trials_needed(num_tokens))
        return [self._trial(num_tokens) for _ in range(count)] if count <= _MAX_TRIALS else []

    @abstractmethod
    def _trials_needed(self, num_tokens: int) -> int: ...

    @abstractmethod
    def _trial(self, num_tokens: int) -> Trial: ...

    def _random_rows(self, num_tokens: int, width: int) -> Tensor:
        exponents = self._ops.empty(num_tokens, width).uniform_(-6, 1, generator=self._generator)
        return self._ops.empty(num_tokens, width).normal_(generator=self._generator).mul_(exponents.exp2_())

    def _random_weight(self, shape: WeightShape) -> LinearWeight:
        ops = self._ops
        _, out_features, in_features = shape.size
        std = in_features**-0.5
        data = ops.empty(*shape.size, dtype=shape.dtype)
        if shape.scales_size is None:
            data.normal_(std=std, generator=self._generator)
            return LinearWeight(data, out_features, in_features, fp32_output=shape.fp32_output)

        for matrix in data:  # torch has no random numbers in FP8.
            matrix.copy_(ops.empty(out_features, in_features).normal_(generator=self._generator))
        scales = ops.empty(*shape.scales_size).uniform_(std / 2, 2 * std, generator=self._generator)
        return LinearWeight(data, out_features, in_features, scales, shape.block_size)


class _DenseWorkload(Workload):
    """The workload of `linear`, `swiglu_linear` and `batched_linear`."""

    def candidates(self, num_tokens: int) -> list[Candidate]:
        weight = self._weights[0]
        is_linear = self._shape.operation == "linear"
        candidates = [VENDOR] if is_linear and weight.data.dtype is not torch.float32 else []
        for tile in _suitable_tiles(num_tokens, self._weights):
            parallel_splits = is_linear and linear.runs_splits_in_parallel(num_tokens, weight, tile)
            is_one_matrix = len(weight.data) == 1 and not parallel_splits
            if not tile.tma or (self._ops.has_tma and is_one_matrix):
                candidates.append(Candidate(tile, parallel_splits))
        return candidates

    def _trials_needed(self, num_tokens: int) -> int:
        weight = self._weights[0]
        needed = _results_needed(linear.result_dtype(self._shape.x_dtype, weight))
        return ceil_div(needed, num_tokens * len(weight.data) * weight.out_features)

    def _trial(self, num_tokens: int) -> Trial:
        weight = self._weights[0]
        x = self._random_rows(num_tokens, len(weight.data) * weight.in_features).to(self._shape.x_dtype)
        if self._shape.operation != "linear":
            return functools.partial(linear.unsplit_linear_with, self._ops, x, self._weights)
        residual = None
        if self._shape.residual_dtype is not None:
            residual = self._random_rows(num_tokens, weight.out_features).to(self._shape.residual_dtype)
        return functools.partial(linear.linear_with, self._ops, x, weight, residual)


class _ExpertWorkload(Workload):
    """The workload of `fused_moe`, whose tokens choose evenly among the experts of all ranks."""

    @property
    def _num_experts(self) -> int:
        return max(self._shape.top_k, len(self._weights[0].data) * self._num_ranks)

    def candidates(self, num_tokens: int) -> list[Candidate]:
        busy_expert_tokens = ceil_div(2 * num_tokens * self._shape.top_k, self._num_experts)  # twice the mean
        return [Candidate(tile) for tile in _suitable_tiles(busy_expert_tokens, self._weights[:2]) if not tile.tma]

    def _trials_needed(self, num_tokens: int) -> int:
        """Both matmuls round their results to the served dtype, whatever the input's is."""
        gate = self._weights[0]
        needed_pairs = ceil_div(_results_needed(self._ops.dtype), min(gate.data.shape[1:]))
        return ceil_div(needed_pairs * self._num_experts, num_tokens * self._shape.top_k * len(gate.data))

    def _trial(self, num_tokens: int) -> Trial:
        experts = ExpertWeights(0, *self._weights)
        x = self._random_rows(num_tokens, experts.gate.in_features).to(self._shape.x_dtype)
        scores = self._ops.empty(num_tokens, self._num_experts).uniform_(generator=self._generator)
        scores[0, 0] += 1  # This rank must have some work to time, whatever the other tokens select.
        weights, expert_ids = scores.topk(self._shape.top_k)
        return functools.partial(moe.fused_moe_with, self._ops, x, TopKOutput(expert_ids.int(), weights), experts, None)


def make_workload(ops: TritonLauncher, shape: MatmulShape, num_ranks: int) -> Workload:
    kind = _ExpertWorkload if shape.operation == "fused_moe" else _DenseWorkload
    return kind(ops, shape, num_ranks)


def _results_needed(dtype: torch.dtype) -> int:
    """Returns how many results must be compared. Rounding them to 16 bits hides all but a few differences."""
    values_per_rounded = int(torch.finfo(dtype).eps / torch.finfo(torch.float32).eps)
    return max(_MIN_RESULTS, _MIN_FLIPS * values_per_rounded)


def _suitable_tiles(num_tokens: int, weights: list[LinearWeight]) -> list[TileConfig]:
    """Returns the tiles that are near this many tokens, and whose products with all these weights fit in registers."""
    accumulators = sum(2 if weight.block_size else 1 for weight in weights)  # An FP8 product is scaled in a second one.
    if weights[0].data.dtype is torch.float32:
        accumulators *= 4  # Without matrix instructions, the operands lie in registers too.

    max_block_m = max(16, next_power_of_2(num_tokens))
    min_block_m = min(64, max_block_m // 4)
    return [
        tile
        for tile in TILES
        if min_block_m <= tile.block_m <= max_block_m
        and accumulators * tile.block_m * tile.block_n
        <= _MAX_ACCUMULATOR_REGISTERS * _THREADS_PER_WARP * tile.num_warps
    ]
