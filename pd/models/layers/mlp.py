"""The SwiGLU feed-forward layer, sharded over ranks along its intermediate dimension."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pd.models.loader import WeightLoader, weight_slice

if TYPE_CHECKING:
    from torch import Tensor


class MLP:
    """One rank's columns of a SwiGLU MLP.

    `output_gate` names a module with one output, whose sigmoid scales the result. Qwen's shared expert has one.
    """

    def __init__(
        self,
        loader: WeightLoader,
        prefix: str,
        hidden_size: int,
        intermediate_size: int,
        output_gate: str | None = None,
    ) -> None:
        shard = loader.tp.shard_columns(intermediate_size)
        self.ops = loader.ops
        self.gate_proj = loader.matrix(weight_slice(f"{prefix}.gate_proj", intermediate_size, hidden_size, shard))
        self.up_proj = loader.matrix(weight_slice(f"{prefix}.up_proj", intermediate_size, hidden_size, shard))
        self.down_proj = loader.matrix(
            weight_slice(f"{prefix}.down_proj", hidden_size, intermediate_size, columns=shard)
        )
        self.output_gate = None
        if output_gate:
            self.output_gate = loader.matrix(weight_slice(output_gate, 1, hidden_size), keep_fp32=True)

    def __call__(self, hidden_states: Tensor) -> Tensor:
        x = self.ops.swiglu_linear(hidden_states, self.gate_proj, self.up_proj)
        if self.output_gate is not None:
            x = self.ops.sigmoid_gate(x, self.ops.linear(hidden_states, self.output_gate))
        return self.ops.linear(x, self.down_proj)
