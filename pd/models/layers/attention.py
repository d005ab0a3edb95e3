"""Grouped-query attention, sharded over ranks by heads."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import PositiveInt, TypeAdapter, ValidationError, model_validator

from pd.backends.base import QKNorm, TensorPair
from pd.checkpoint.slices import WeightSlice
from pd.models.base import CacheDtype, plane_of
from pd.models.layers.decoder import DecoderConfig, ForwardContext
from pd.models.loader import WeightLoader, head_range, head_rows, weight_slice
from wire.kv.layout import Plane

if TYPE_CHECKING:
    from torch import Tensor

_POSITIVE_INT = TypeAdapter(PositiveInt)


class AttentionConfig(DecoderConfig):
    """The config fields and cache planes of a model with grouped-query attention."""

    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt
    use_sliding_window: Literal[False] = False
    dual_chunk_attention_config: None = None
    rope_interleaved: Literal[False] = False

    @model_validator(mode="before")
    @classmethod
    def _fill_in_head_defaults(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Derives num_key_value_heads and head_dim from the other fields, where the config leaves them out."""
        num_heads = fields.get("num_attention_heads")
        defaults = {"num_key_value_heads": num_heads}
        if cls.model_fields["head_dim"].is_required():
            with contextlib.suppress(ValidationError):  # The bad field's own check reports it by name.
                hidden_size = _POSITIVE_INT.validate_python(fields.get("hidden_size"))
                defaults["head_dim"] = hidden_size // _POSITIVE_INT.validate_python(num_heads)
        return defaults | {name: value for name, value in fields.items() if value is not None}

    @model_validator(mode="after")
    def _check_head_groups(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads != 0:
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
        return self

    @property
    def rotary_size(self) -> int:
        return int(self.head_dim * self.rope.partial_rotary_factor)

    @property
    def attention_layers(self) -> Sequence[int]:
        """The indices of the layers that have attention, and so a KV cache."""
        return self.layers

    def planes(self, dtype: CacheDtype) -> tuple[Plane, ...]:
        shape = self.attention_layers, dtype, self.num_key_value_heads, self.head_dim
        return plane_of("keys", *shape), plane_of("values", *shape)


class Attention:
    """One rank's heads of a grouped-query attention layer.

    `qkv_bias` adds biases to the query, key and value projections. `qk_norm` applies RMSNorm to each query and key
    head. `output_gate` multiplies each head's output by a sigmoid gate that q_proj computes.
    """

    def __init__(
        self,
        config: AttentionConfig,
        loader: WeightLoader,
        prefix: str,
        index: int,
        *,
        qkv_bias: bool = False,
        qk_norm: bool = False,
        output_gate: bool = False,
    ) -> None:
        self.ops = loader.ops
        self.index = index
        prefix = f"{prefix}.self_attn"
        hidden_size = config.hidden_size
        head_dim = config.head_dim
        q_size = config.num_attention_heads * head_dim
        kv_size = config.num_key_value_heads * head_dim
        heads = loader.tp.shard_heads(config.num_attention_heads, "attention heads")
        kv_heads = loader.tp.shard_heads(config.num_key_value_heads, "KV heads", may_repeat=True)
        q_rows = head_range(heads, head_dim)
        kv_rows = head_range(kv_heads, head_dim)

        # The fused projection's outputs are the keys, the values, the queries and, if there are any, the gates.
        slices = [weight_slice(f"{prefix}.{part}_proj", kv_size, hidden_size, kv_rows) for part in "kv"]
        if output_gate:  # In the checkpoint, each head's query is followed by its gate.
            for start in (0, head_dim):
                rows = head_rows(heads, 2 * head_dim, range(start, start + head_dim))
                slices.append(weight_slice(f"{prefix}.q_proj", 2 * q_size, hidden_size, rows))
        else:
            slices.append(weight_slice(f"{prefix}.q_proj", q_size, hidden_size, q_rows))
        self.split_sizes = [len(part.rows) for part in slices]
        self.qkv_proj = loader.matrix(*slices)
        self.o_proj = loader.matrix(weight_slice(f"{prefix}.o_proj", hidden_size, q_size, columns=q_rows))
        self.qkv_bias = loader.floats(*map(_bias_of, slices)) if qkv_bias else None

        self.qk_norm = None
        if qk_norm:
            q_norm = config.norm(loader, f"{prefix}.q_norm", head_dim)
            k_norm = config.norm(loader, f"{prefix}.k_norm", head_dim)
            self.qk_norm = QKNorm(q_norm.weight, k_norm.weight, k_norm.epsilon)

    def write_kv(self, hidden_states: Tensor, context: ForwardContext) -> list[Tensor]:
        """Writes the keys and values. Returns the queries after RoPE, followed by the output gate if there is one."""
        ops = self.ops
        caches = self._caches(context)
        bias = None if self.qkv_bias is None else self.qkv_bias.expand(len(hidden_states), -1)
        qkv = ops.linear(hidden_states, self.qkv_proj, bias)
        keys, values, queries, *gate = qkv.split_with_sizes(self.split_sizes, dim=1)
        queries = ops.rope_and_store_kv(queries, (keys, values), caches, self.qk_norm, context.cos_sin, context.batch)
        for cache in caches:
            ops.copy_branch_kv(cache, context.batch)
        if context.query_hook:
            context.query_hook(self.index, queries)
        return [queries, *gate]

    def __call__(self, hidden_states: Tensor, context: ForwardContext) -> Tensor:
        queries, *gate = self.write_kv(hidden_states, context)
        output = self.ops.paged_attention(queries, *self._caches(context), context.batch)
        if gate:
            output = self.ops.sigmoid_gate(output, *gate)
        return self.ops.linear(output, self.o_proj)

    def _caches(self, context: ForwardContext) -> TensorPair:
        return context.cache("keys", self.index), context.cache("values", self.index)


def _bias_of(weight: WeightSlice) -> WeightSlice:
    return WeightSlice(f"{weight.name.removesuffix('weight')}bias", weight.shape[:1], weight.rows)
