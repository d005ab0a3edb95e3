"""TODO."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from pd.backends.base import ExpertWeights, TopKConfig
from pd.checkpoint.slices import WeightSlice
from pd.models.layers.decoder import FeedForward
from pd.models.loader import WeightLoader, weight_slice

if TYPE_CHECKING:
    from torch import Tensor


class MoE:
    def __init__(
        self,
        loader: WeightLoader,
        name: str,
        hidden: int,
        inner: int,
        routing: TopKConfig,
        shared: FeedForward | None = None,
    ) -> None:
        self.ops, self.routing, self.shared = loader.ops, routing, shared
        self.router = loader.matrix(weight_slice(f"{name}.gate", routing.num_experts, hidden), keep_fp32=True)
        self.bias = None
        if routing.scoring_func == "sigmoid":
            self.bias = loader.vector(f"{name}.gate.e_score_correction_bias", routing.num_experts)

        own = loader.tp.shard_range(routing.num_experts, "experts")
        cut = _fused if loader.has(f"{name}.experts.gate_up_proj") else _separate
        stacks = []
        for cuts in cut(f"{name}.experts", routing.num_experts, hidden, inner):
            loader.check(*cuts)
            stacks.append(loader.experts(cuts[own.start : own.stop]))
        self.experts = ExpertWeights(own.start, *stacks)

    def __call__(self, source: Tensor, residual: Tensor | None) -> Tensor:
        choices = self.ops.moe_topk(self.ops.linear(source, self.router), self.routing, self.bias)
        return self.ops.fused_moe(
            source, choices, self.experts, self.shared(source, residual) if self.shared else residual
        )


def _separate(name: str, count: int, hidden: int, inner: int) -> Sequence[list[WeightSlice]]:
    shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    return [[weight_slice(f"{name}.{index}.{part}_proj", *shapes[part]) for index in range(count)] for part in shapes]


def _fused(name: str, count: int, hidden: int, inner: int) -> Sequence[list[WeightSlice]]:
    both, down = (f"{name}.gate_up_proj", (count, 2 * inner, hidden)), (f"{name}.down_proj", (count, hidden, inner))
    parts = ((*both, range(inner)), (*both, range(inner, 2 * inner)), (*down, range(hidden)))
    return [[WeightSlice(*part, stack_index=index) for index in range(count)] for part in parts]
