"""Gated DeltaNet: a short convolution and a recurrence, whose states do not grow with the sequence.

Channels are reordered at load by key head, each with its query, its key and its values, so that both states can be
sharded over ranks by heads.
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
    """The config fields and state planes of a model with Gated DeltaNet layers."""

    linear_conv_kernel_dim: Annotated[int, Field(ge=2)] = 4
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    mamba_ssm_dtype: Literal["float32"] = "float32"
    output_gate_type: Literal["silu", "swish"] = "silu"

    @model_validator(mode="after")
    def _check_value_head_groups(self) -> Self:
        if self.linear_num_value_heads % self.linear_num_key_heads != 0:
            raise ValueError("linear_num_value_heads is not a multiple of linear_num_key_heads")
        return self

    @property
    def has_two_formulas(self) -> bool:
        return True

    def channels(self, key_head: int) -> list[int]:
        """Returns where a key head's channels lie in the checkpoint, which has all queries, then keys, then values."""
        num_key_heads = self.linear_num_key_heads
        key_size = self.linear_key_head_dim
        values_size = self.linear_num_value_heads // num_key_heads * self.linear_value_head_dim
        query_start = key_head * key_size
        key_start = (num_key_heads + key_head) * key_size
        values_start = 2 * num_key_heads * key_size + key_head * values_size
        return [
            *range(query_start, query_start + key_size),
            *range(key_start, key_start + key_size),
            *range(values_start, values_start + values_size),
        ]

    def state_planes(self, layers: Sequence[int]) -> tuple[Plane, ...]:
        """Describes the convolution state and the recurrent state that each sequence keeps for these layers."""
        conv_size = (self.linear_conv_kernel_dim - 1) * len(self.channels(0))
        recurrent_size = self.linear_key_head_dim * self.linear_value_head_dim
        return (
            plane_of("convolution", layers, "float32", self.linear_num_key_heads, conv_size, per="sequence"),
            plane_of("recurrence", layers, "float32", self.linear_num_value_heads, recurrent_size, per="sequence"),
        )


class GatedDeltaNet:
    """One rank's heads of a Gated DeltaNet layer."""

    def __init__(self, config: DeltaNetConfig, loader: WeightLoader, prefix: str, index: int) -> None:
        self.ops = loader.ops
        self.index = index
        self.value_size = config.linear_value_head_dim
        prefix = f"{prefix}.linear_attn"
        hidden_size = config.hidden_size
        num_heads = config.linear_num_value_heads
        z_size = num_heads * self.value_size
        key_heads = loader.tp.shard_heads(config.linear_num_key_heads, "linear-attention key heads")
        heads = loader.tp.shard_heads(num_heads, "linear-attention value heads")
        value_rows = head_range(heads, self.value_size)
        channels = [channel for head in key_heads for channel in config.channels(head)]
        num_channels = config.linear_num_key_heads * len(config.channels(0))

        qkv = weight_slice(f"{prefix}.in_proj_qkv", num_channels, hidden_size, channels)
        z = weight_slice(f"{prefix}.in_proj_z", z_size, hidden_size, value_rows)
        self.split_sizes = [len(qkv.rows), len(z.rows)]
        self.in_proj_qkvz = loader.matrix(qkv, z)
        ab = [weight_slice(f"{prefix}.in_proj_{part}", num_heads, hidden_size, heads) for part in "ab"]
        self.in_proj_ab = loader.matrix(*ab, keep_fp32=True)

        conv = WeightSlice(f"{prefix}.conv1d.weight", (num_channels, 1, config.linear_conv_kernel_dim), channels)
        self.conv_weight = loader.floats(conv, transform=lambda weight: weight[:, 0].T)  # [window, channels]
        decay = [WeightSlice(f"{prefix}.{part}", (num_heads,), heads) for part in ("A_log", "dt_bias")]
        self.decay = loader.floats(*decay)
        self.norm = RMSNorm(loader, f"{prefix}.norm", self.value_size, config.rms_norm_eps)
        self.out_proj = loader.matrix(weight_slice(f"{prefix}.out_proj", hidden_size, z_size, columns=value_rows))

    def write_kv(self, hidden_states: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        """Advances both states. Returns the recurrence's output, and the gate `z`."""
        ops = self.ops
        qkv, z = ops.linear(hidden_states, self.in_proj_qkvz).split_with_sizes(self.split_sizes, dim=1)
        qkv = ops.causal_conv1d(qkv, self.conv_weight, context.cache("convolution", self.index), context.batch)
        states = context.cache("recurrence", self.index)
        states = states.view(*states.shape[:2], -1, self.value_size)  # [slots, heads, key size, value size]
        ab = ops.linear(hidden_states, self.in_proj_ab)
        return ops.gated_delta_rule(qkv, ab, self.decay, states, context.batch), z

    def __call__(self, hidden_states: Tensor, context: ForwardContext) -> Tensor:
        output, z = self.write_kv(hidden_states, context)
        return self.ops.linear(self.ops.silu_gate(self.norm(output), z), self.out_proj)
