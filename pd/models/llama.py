"""The Llama architecture: Llama 2 and 3, and SmolLM2."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import PositiveFloat, PositiveInt, TypeAdapter, ValidationError, model_validator

from pd.models.base import DTYPE_BYTES, Cache, Dtype, ModelConfig
from pd.models.rope import Rope, gather_rope
from wire.layout import Plane

if TYPE_CHECKING:
    from torch import Tensor

    from pd.backends.base import Batch
    from pd.models.loader import Loader

_COUNT = TypeAdapter(PositiveInt)


class LlamaConfig(ModelConfig):
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt
    rms_norm_eps: PositiveFloat = 1e-6
    rope: Rope
    tie_word_embeddings: bool = False
    hidden_act: Literal["silu"] = "silu"
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, fields: dict[str, Any]) -> dict[str, Any]:
        hidden, heads = fields.get("hidden_size"), fields.get("num_attention_heads")
        implied = {"num_key_value_heads": heads}
        with contextlib.suppress(ValidationError):  # The field's own check names it.
            implied["head_dim"] = _COUNT.validate_python(hidden) // _COUNT.validate_python(heads)
        given = {name: value for name, value in fields.items() if value is not None}
        return implied | given | {"rope": gather_rope(fields)}

    @model_validator(mode="after")
    def _heads_group(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads != 0:
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
        return self

    def planes(self, dtype: Dtype) -> tuple[Plane, ...]:
        layers = tuple(range(self.num_hidden_layers))
        head_bytes = self.head_dim * DTYPE_BYTES[dtype]
        return tuple(
            Plane(name=name, layers=layers, dtype=dtype, heads=self.num_key_value_heads, head_bytes=head_bytes)
            for name in ("keys", "values")
        )

    def parameter_count(self) -> int:
        attention = 2 * (self.num_attention_heads + self.num_key_value_heads) * self.head_dim
        layers = self.num_hidden_layers * (attention + 3 * self.intermediate_size + 2)
        tables = 1 if self.tie_word_embeddings else 2
        return self.hidden_size * (layers + tables * self.vocab_size + 1)

    def build(self, loader: Loader) -> Llama:
        return Llama(self, loader)


class Layer:
    def __init__(self, config: LlamaConfig, loader: Loader, index: int) -> None:
        hidden, inner = config.hidden_size, config.intermediate_size
        query_width = config.num_attention_heads * config.head_dim
        kv_width = config.num_key_value_heads * config.head_dim
        name = f"model.layers.{index}"

        self.ops = loader.ops
        self.index = index
        self.epsilon = config.rms_norm_eps
        self.widths = [query_width, kv_width, kv_width]

        self.attention_gain = loader.vector(f"{name}.input_layernorm", hidden)
        projections = zip((f"{name}.self_attn.{part}_proj" for part in "qkv"), self.widths, strict=True)
        self.qkv = loader.matrix(dict(projections), hidden)
        self.output = loader.matrix({f"{name}.self_attn.o_proj": hidden}, query_width)

        self.mlp_gain = loader.vector(f"{name}.post_attention_layernorm", hidden)
        self.gate = loader.matrix({f"{name}.mlp.gate_proj": inner}, hidden)
        self.up = loader.matrix({f"{name}.mlp.up_proj": inner}, hidden)
        self.down = loader.matrix({f"{name}.mlp.down_proj": hidden}, inner)

    def remember(self, hidden: Tensor, rotation: Tensor, batch: Batch, cache: Cache) -> Tensor:
        """Fills this layer's cache, and returns the queries."""
        ops = self.ops
        normed = ops.rms_norm(hidden, self.attention_gain, self.epsilon)
        queries, keys, values = ops.linear(normed, self.qkv).split_with_sizes(self.widths, dim=1)
        ops.store(ops.rotate(keys, rotation), cache("keys", self.index), batch)
        ops.store(values, cache("values", self.index), batch)
        return queries

    def forward(self, hidden: Tensor, rotation: Tensor, batch: Batch, cache: Cache) -> Tensor:
        ops = self.ops
        queries = ops.rotate(self.remember(hidden, rotation, batch, cache), rotation)
        attended = ops.attend(queries, cache("keys", self.index), cache("values", self.index), batch)
        hidden = ops.linear(attended, self.output, residual=hidden)

        normed = ops.rms_norm(hidden, self.mlp_gain, self.epsilon)
        return ops.linear(ops.gated_linear(normed, self.gate, self.up), self.down, residual=hidden)


class Llama:
    def __init__(self, config: LlamaConfig, loader: Loader) -> None:
        self.ops = loader.ops
        self.epsilon = config.rms_norm_eps
        self.frequencies = loader.constant(config.rope.frequencies(config.head_dim))
        self.embedding = loader.matrix({"model.embed_tokens": config.vocab_size}, config.hidden_size)
        self.layers = [Layer(config, loader, index) for index in range(config.num_hidden_layers)]
        self.gain = loader.vector("model.norm", config.hidden_size)
        self.head = self.embedding
        if not config.tie_word_embeddings:
            self.head = loader.matrix({"lm_head": config.vocab_size}, config.hidden_size)

    def forward(self, batch: Batch, cache: Cache, *, only_cache: bool = False) -> Tensor:
        hidden = self.ops.embed(batch.tokens, self.embedding)
        rotation = self.ops.rotation(batch.positions, self.frequencies)
        *layers, last = self.layers
        for layer in layers:
            hidden = layer.forward(hidden, rotation, batch, cache)
        return (last.remember if only_cache else last.forward)(hidden, rotation, batch, cache)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.ops.linear(self.ops.rms_norm(hidden, self.gain, self.epsilon), self.head)
