"""Grouped-query attention over plain keys and values."""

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

_COUNT = TypeAdapter(PositiveInt)


class AttentionConfig(DecoderConfig):
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt
    use_sliding_window: Literal[False] = False
    dual_chunk_attention_config: None = None
    rope_interleaved: Literal[False] = False

    @model_validator(mode="before")
    @classmethod
    def _imply_heads(cls, fields: dict[str, Any]) -> dict[str, Any]:
        hidden, heads = fields.get("hidden_size"), fields.get("num_attention_heads")
        implied = {"num_key_value_heads": heads}
        if cls.model_fields["head_dim"].is_required():
            with contextlib.suppress(ValidationError):  # The field's own check names it.
                implied["head_dim"] = _COUNT.validate_python(hidden) // _COUNT.validate_python(heads)
        return implied | {name: value for name, value in fields.items() if value is not None}

    @model_validator(mode="after")
    def _heads_group(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads != 0:
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
        return self

    @property
    def rotary_size(self) -> int:
        return int(self.head_dim * self.rope.partial_rotary_factor)

    @property
    def attention_layers(self) -> Sequence[int]:
        return self.layers

    def planes(self, dtype: CacheDtype) -> tuple[Plane, ...]:
        shape = self.attention_layers, dtype, self.num_key_value_heads, self.head_dim
        return plane_of("keys", *shape), plane_of("values", *shape)


class Attention:
    def __init__(
        self,
        config: AttentionConfig,
        loader: WeightLoader,
        block: str,
        index: int,
        *,
        qkv_bias: bool = False,
        qk_norm: bool = False,
        output_gate: bool = False,
    ) -> None:
        name, hidden, size = f"{block}.self_attn", config.hidden_size, config.head_dim
        query_width, kv_width = config.num_attention_heads * size, config.num_key_value_heads * size
        heads = loader.tp.shard_heads(config.num_attention_heads, "attention heads")
        kv_heads = loader.tp.shard_heads(config.num_key_value_heads, "KV heads", may_repeat=True)
        self.ops, self.index = loader.ops, index

        cuts = [weight_slice(f"{name}.{part}_proj", kv_width, hidden, head_range(kv_heads, size)) for part in "kv"]
        if output_gate:  # Each head's query is followed by its gate.
            halves = (head_rows(heads, 2 * size, range(start, start + size)) for start in (0, size))
            cuts += [weight_slice(f"{name}.q_proj", 2 * query_width, hidden, rows) for rows in halves]
        else:
            cuts.append(weight_slice(f"{name}.q_proj", query_width, hidden, head_range(heads, size)))
        self.widths = [len(cut.rows) for cut in cuts]
        self.qkv_proj = loader.matrix(*cuts)
        self.o_proj = loader.matrix(
            weight_slice(f"{name}.o_proj", hidden, query_width, columns=head_range(heads, size))
        )

        biases = (WeightSlice(f"{cut.name.removesuffix('weight')}bias", cut.shape[:1], cut.rows) for cut in cuts)
        self.bias = loader.floats(*biases) if qkv_bias else None
        self.norms = None
        if qk_norm:
            query_norm, key_norm = (config.norm(loader, f"{name}.{part}_norm", size) for part in "qk")
            self.norms = QKNorm(query_norm.weight, key_norm.weight, key_norm.epsilon)

    def write_kv(self, source: Tensor, shared: ForwardContext) -> list[Tensor]:
        """Returns the queries, ready for attention, and their gates if they have any."""
        ops, caches = self.ops, self._caches(shared)
        bias = None if self.bias is None else self.bias.expand(len(source), -1)
        keys, values, queries, *gates = ops.linear(source, self.qkv_proj, bias).split_with_sizes(self.widths, dim=1)
        queries = ops.rope_and_store_kv(queries, (keys, values), caches, self.norms, shared.cos_sin, shared.batch)
        for cache in caches:
            ops.copy_branch_kv(cache, shared.batch)
        if shared.query_hook:
            shared.query_hook(self.index, queries)
        return [queries, *gates]

    def __call__(self, source: Tensor, shared: ForwardContext, residual: Tensor | None) -> Tensor:
        ops = self.ops
        queries, *gates = self.write_kv(source, shared)
        seen = ops.paged_attention(queries, *self._caches(shared), shared.batch)
        return ops.linear(ops.sigmoid_gate(seen, *gates) if gates else seen, self.o_proj, residual)

    def _caches(self, shared: ForwardContext) -> TensorPair:
        return shared.cache("keys", self.index), shared.cache("values", self.index)
