"""Grouped-query attention over plain keys and values."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import PositiveInt, TypeAdapter, ValidationError, model_validator

from pd.backends.base import HeadNorms, Pair
from pd.checkpoint.cuts import Cut
from pd.models.base import CacheDtype, plane_of
from pd.models.layers.decoder import DecoderConfig, Pass
from pd.models.loader import Loader, span, spread, weight
from wire.layout import Plane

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
        loader: Loader,
        block: str,
        index: int,
        *,
        biased: bool = False,
        normed: bool = False,
        gated: bool = False,
    ) -> None:
        name, hidden, size = f"{block}.self_attn", config.hidden_size, config.head_dim
        query_width, kv_width = config.num_attention_heads * size, config.num_key_value_heads * size
        heads = loader.ranks.heads(config.num_attention_heads, "attention heads")
        kv_heads = loader.ranks.heads(config.num_key_value_heads, "KV heads", may_repeat=True)
        self.ops, self.index = loader.ops, index

        cuts = [weight(f"{name}.{part}_proj", kv_width, hidden, span(kv_heads, size)) for part in "kv"]
        if gated:  # Each head's query is followed by its gate.
            halves = (spread(heads, 2 * size, range(start, start + size)) for start in (0, size))
            cuts += [weight(f"{name}.q_proj", 2 * query_width, hidden, rows) for rows in halves]
        else:
            cuts.append(weight(f"{name}.q_proj", query_width, hidden, span(heads, size)))
        self.widths = [len(cut.rows) for cut in cuts]
        self.projections = loader.matrix(*cuts)
        self.output = loader.matrix(weight(f"{name}.o_proj", hidden, query_width, columns=span(heads, size)))

        biases = (Cut(f"{cut.name.removesuffix('weight')}bias", cut.shape[:1], cut.rows) for cut in cuts)
        self.bias = loader.floats(*biases) if biased else None
        self.norms = None
        if normed:
            query_norm, key_norm = (config.norm(loader, f"{name}.{part}_norm", size) for part in "qk")
            self.norms = HeadNorms(query_norm.gain, key_norm.gain, key_norm.epsilon)

    def remember(self, source: Tensor, shared: Pass) -> list[Tensor]:
        """Returns the queries, ready for attention, and their gates if they have any."""
        ops, caches = self.ops, self._caches(shared)
        bias = None if self.bias is None else self.bias.expand(len(source), -1)
        keys, values, queries, *gates = ops.linear(source, self.projections, bias).split_with_sizes(self.widths, dim=1)
        queries = ops.rotate_and_store(queries, (keys, values), caches, self.norms, shared.rotation, shared.batch)
        for cache in caches:
            ops.inherit(cache, shared.batch)
        if shared.watch:
            shared.watch(self.index, queries)
        return [queries, *gates]

    def __call__(self, source: Tensor, shared: Pass, residual: Tensor | None) -> Tensor:
        ops = self.ops
        queries, *gates = self.remember(source, shared)
        seen = ops.attend(queries, *self._caches(shared), shared.batch)
        return ops.linear(ops.sigmoid_gate(seen, *gates) if gates else seen, self.output, residual)

    def _caches(self, shared: Pass) -> Pair:
        return shared.cache("keys", self.index), shared.cache("values", self.index)
