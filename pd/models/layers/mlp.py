"""Feed-forward layers: a gated one, split over ranks by columns, and a mixture, whose experts are dealt out whole."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pd.models.loader import WeightLoader, weight_slice

if TYPE_CHECKING:
    from torch import Tensor


class MLP:
    def __init__(
        self, loader: WeightLoader, name: str, hidden: int, inner: int, output_gate: str | None = None
    ) -> None:
        """`volume` names a module whose one output, through a sigmoid, scales the result."""
        own = loader.tp.shard_columns(inner)
        self.ops = loader.ops
        self.gate = loader.matrix(weight_slice(f"{name}.gate_proj", inner, hidden, own))
        self.up = loader.matrix(weight_slice(f"{name}.up_proj", inner, hidden, own))
        self.down = loader.matrix(weight_slice(f"{name}.down_proj", hidden, inner, columns=own))
        self.volume = loader.matrix(weight_slice(output_gate, 1, hidden), keep_fp32=True) if output_gate else None

    def __call__(self, source: Tensor, residual: Tensor | None) -> Tensor:
        inner = self.ops.swiglu_linear(source, self.gate, self.up)
        if self.volume is not None:
            inner = self.ops.sigmoid_gate(inner, self.ops.linear(source, self.volume))
        return self.ops.linear(inner, self.down, residual)
