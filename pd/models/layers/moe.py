"""The mixture-of-experts layer. Each rank holds some whole experts, and sees every token."""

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
    """One rank's routed experts, a replica of the gate that selects them, and its shard of any shared experts."""

    def __init__(
        self,
        loader: WeightLoader,
        prefix: str,
        hidden_size: int,
        intermediate_size: int,
        topk_config: TopKConfig,
        shared_experts: FeedForward | None = None,
    ) -> None:
        num_experts = topk_config.num_experts
        self.ops = loader.ops
        self.topk_config = topk_config
        self.shared_experts = shared_experts
        self.gate = loader.matrix(weight_slice(f"{prefix}.gate", num_experts, hidden_size), keep_fp32=True)
        self.correction_bias = None
        if topk_config.scoring_func == "sigmoid":
            self.correction_bias = loader.vector(f"{prefix}.gate.e_score_correction_bias", num_experts)

        local_experts = loader.tp.shard_range(num_experts, "experts")
        expert_slices = _fused_slices if loader.has(f"{prefix}.experts.gate_up_proj") else _separate_slices
        stacks = []
        for slices in expert_slices(f"{prefix}.experts", num_experts, hidden_size, intermediate_size):
            loader.check(*slices)  # The other ranks' experts would otherwise count as unused tensors.
            stacks.append(loader.experts(slices[local_experts.start : local_experts.stop]))
        self.experts = ExpertWeights(local_experts.start, *stacks)

    def __call__(self, hidden_states: Tensor) -> Tensor:
        topk = self.ops.moe_topk(self.ops.linear(hidden_states, self.gate), self.topk_config, self.correction_bias)
        shared_output = self.shared_experts(hidden_states) if self.shared_experts else None
        return self.ops.fused_moe(hidden_states, topk, self.experts, shared_output)


def _separate_slices(prefix: str, num_experts: int, hidden: int, intermediate: int) -> Sequence[list[WeightSlice]]:
    """Returns all experts' gate, up and down projections, for a checkpoint that has a tensor for each of them."""
    shapes = {"gate": (intermediate, hidden), "up": (intermediate, hidden), "down": (hidden, intermediate)}
    return [
        [weight_slice(f"{prefix}.{expert}.{part}_proj", *shape) for expert in range(num_experts)]
        for part, shape in shapes.items()
    ]


def _fused_slices(prefix: str, num_experts: int, hidden: int, intermediate: int) -> Sequence[list[WeightSlice]]:
    """Returns all experts' gate, up and down projections, for a checkpoint that stacks them in two tensors."""
    gate_up = f"{prefix}.gate_up_proj", (num_experts, 2 * intermediate, hidden)
    down = f"{prefix}.down_proj", (num_experts, hidden, intermediate)
    parts = (*gate_up, range(intermediate)), (*gate_up, range(intermediate, 2 * intermediate)), (*down, range(hidden))
    return [[WeightSlice(*part, stack_index=expert) for expert in range(num_experts)] for part in parts]
