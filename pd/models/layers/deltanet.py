"""Gated DeltaNet: a short convolution and a recurrence, whose states do not grow with the sequence.

Channels are ordered by key head, each with its query, its key and its values, so that both states split over ranks.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from pd.checkpoint.slices import WeightSlice
from pd.models.base import plane_of
from pd.models.layers.decoder import DecoderConfig, ForwardContext, RMSNorm
from pd.models.loader import WeightLoader, head_range, weight_slice
from wire.kv.layout import Plane

if TYPE_CHECKING:
    from torch import Tensor


class DeltaNetConfig(DecoderConfig):
    linear_conv_kernel_dim: Annotated[int, Field(ge=2)] = 4
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    mamba_ssm_dtype: Literal["float32"] = "float32"
    output_gate_type: Literal["silu", "swish"] = "silu"

    @model_validator(mode="after")
    def _value_heads_group(self) -> Self:
        if self.linear_num_value_heads % self.linear_num_key_heads != 0:
            raise ValueError("linear_num_value_heads is not a multiple of linear_num_key_heads")
        return self

    def channels(self, head: int) -> list[int]:
        """Where a key head's channels lie in the checkpoint, which has all queries, then keys, then values."""
        heads, key = self.linear_num_key_heads, self.linear_key_head_dim
        values = self.linear_num_value_heads // heads * self.linear_value_head_dim
        parts = (head * key, key), ((heads + head) * key, key), (2 * heads * key + head * values, values)
        return [channel for first, size in parts for channel in range(first, first + size)]

    def state_planes(self, layers: Sequence[int]) -> tuple[Plane, ...]:
        window = (self.linear_conv_kernel_dim - 1) * len(self.channels(0))
        memory = self.linear_key_head_dim * self.linear_value_head_dim
        return (
            plane_of("convolution", layers, "float32", self.linear_num_key_heads, window, per="sequence"),
            plane_of("recurrence", layers, "float32", self.linear_num_value_heads, memory, per="sequence"),
        )


class GatedDeltaNet:
    def __init__(self, config: DeltaNetConfig, loader: WeightLoader, block: str, index: int) -> None:
        name, hidden = f"{block}.linear_attn", config.hidden_size
        count, size = config.linear_num_value_heads, config.linear_value_head_dim
        key_heads = loader.tp.shard_heads(config.linear_num_key_heads, "linear-attention key heads")
        heads = loader.tp.shard_heads(count, "linear-attention value heads")
        channels = [channel for head in key_heads for channel in config.channels(head)]
        all_channels = config.linear_num_key_heads * len(config.channels(0))
        self.ops, self.index, self.size = loader.ops, index, size

        cuts = (
            weight_slice(f"{name}.in_proj_qkv", all_channels, hidden, channels),
            weight_slice(f"{name}.in_proj_z", count * size, hidden, head_range(heads, size)),
        )
        self.widths = [len(cut.rows) for cut in cuts]
        self.projections = loader.matrix(*cuts)
        controls = (weight_slice(f"{name}.in_proj_{part}", count, hidden, heads) for part in "ab")
        self.controls = loader.matrix(*controls, keep_fp32=True)

        taps = WeightSlice(f"{name}.conv1d.weight", (all_channels, 1, config.linear_conv_kernel_dim), channels)
        self.taps = loader.floats(taps, then=lambda values: values[:, 0].T)
        self.decay = loader.floats(*(WeightSlice(f"{name}.{part}", (count,), heads) for part in ("A_log", "dt_bias")))
        self.norm = RMSNorm(loader, f"{name}.norm", size, config.rms_norm_eps)
        self.output = loader.matrix(
            weight_slice(f"{name}.out_proj", hidden, count * size, columns=head_range(heads, size))
        )

    def write_kv(self, source: Tensor, shared: ForwardContext) -> tuple[Tensor, Tensor]:
        """Returns what each head recalls, and its gate."""
        ops, batch = self.ops, shared.batch
        channels, gates = ops.linear(source, self.projections).split_with_sizes(self.widths, dim=1)
        channels = ops.causal_conv1d(channels, self.taps, shared.cache("convolution", self.index), batch)
        states = shared.cache("recurrence", self.index)
        states = states.view(*states.shape[:2], -1, self.size)
        return ops.gated_delta_rule(channels, ops.linear(source, self.controls), self.decay, states, batch), gates

    def __call__(self, source: Tensor, shared: ForwardContext, residual: Tensor | None) -> Tensor:
        recalled, gates = self.write_kv(source, shared)
        return self.ops.linear(self.ops.silu_gate(self.norm(recalled), gates), self.output, residual)
