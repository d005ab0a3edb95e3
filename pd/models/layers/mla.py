"""Multi-head latent attention, and the indexer that makes it sparse.

The cache holds each token's latent and one rotary key, whole on every rank. They are never expanded into heads: each
query is carried into the latent's space, and each result back, so that prefill and decode share one formula.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from pd.checkpoint.slices import ZERO_ROW
from pd.models.base import CacheDtype, plane_of
from pd.models.layers.decoder import DecoderConfig, ForwardContext, RMSNorm
from pd.models.loader import WeightLoader, head_range, head_rows, weight_slice
from wire.kv.layout import Plane

if TYPE_CHECKING:
    from torch import Tensor

_INNER_EPSILON = 1e-6  # transformers gives it to this layer's own norms, whatever rms_norm_eps is.
_ROTARY_UNIT = 16  # Kernels take whole vectors, so a narrower rotary key is filled up with zeros.


def _halves(size: int, interleaved: bool) -> list[int]:
    """The order of rows in which a rotary part's first half pairs with its second."""
    return [*range(0, size, 2), *range(1, size, 2)] if interleaved else list(range(size))


def _spell_out(pattern: Any) -> Any:
    return [{"F": "full", "S": "shared"}.get(sign, sign) for sign in pattern] if isinstance(pattern, str) else pattern


_Kinds = Annotated[tuple[Literal["full", "shared"], ...] | None, BeforeValidator(_spell_out)]


class MLAConfig(DecoderConfig):
    num_attention_heads: PositiveInt
    q_lora_rank: PositiveInt | None
    kv_lora_rank: PositiveInt
    qk_nope_head_dim: PositiveInt
    qk_rope_head_dim: PositiveInt
    v_head_dim: PositiveInt
    rope_interleave: bool = True

    @property
    def rotary_size(self) -> int:
        return self.qk_rope_head_dim

    def rotary_rows(self, first: int) -> list[int]:
        rows = [first + row for row in _halves(self.rotary_size, self.rope_interleave)]
        return rows + [ZERO_ROW] * (-self.rotary_size % _ROTARY_UNIT)

    def planes(self, dtype: CacheDtype) -> tuple[Plane, ...]:
        sizes = {"latents": self.kv_lora_rank, "rotary keys": len(self.rotary_rows(0))}
        return tuple(plane_of(name, self.layers, dtype, 1, size) for name, size in sizes.items())


class SparseMLAConfig(MLAConfig):
    q_lora_rank: PositiveInt
    index_topk: PositiveInt = Field(default=2048, le=2**16)
    index_n_heads: PositiveInt
    index_head_dim: PositiveInt
    indexer_rope_interleave: bool
    rope_interleave: Literal[True] = True
    layer_types: tuple[Literal["indexed_attention", "deepseek_sparse_attention"], ...] | None = None

    # Three ways to name the layers that have an indexer. The first that is given counts.
    indexer_types: _Kinds = None
    index_topk_pattern: _Kinds = None
    index_topk_freq: PositiveInt = 1
    index_skip_topk_offset: int = 2

    @model_validator(mode="after")
    def _indexer_fits(self) -> Self:
        self.require_one_per_layer("indexer_types", self.indexer_types)
        self.require_one_per_layer("index_topk_pattern", self.index_topk_pattern)
        if 0 not in self.indexer_layers:
            raise ValueError("the first layer shares an indexer, and there is none before it")
        if self.index_head_dim < self.rotary_size:
            raise ValueError("index_head_dim is less than qk_rope_head_dim")
        return self

    @property
    def indexer_layers(self) -> Sequence[int]:
        """Each other layer attends to what the last of these chose."""
        if kinds := self.indexer_types or self.index_topk_pattern:
            return [index for index in self.layers if kinds[index] == "full"]
        first, period = self.index_skip_topk_offset - 1, self.index_topk_freq
        return [index for index in self.layers if max(0, index - first) % period == 0]

    def planes(self, dtype: CacheDtype) -> tuple[Plane, ...]:
        return *super().planes(dtype), plane_of("indexer keys", self.indexer_layers, dtype, 1, self.index_head_dim)


class Indexer:
    """Picks the tokens that each row attends to. Every rank has all of it."""

    def __init__(self, config: SparseMLAConfig, loader: WeightLoader, block: str, index: int) -> None:
        name, heads, size = f"{block}.self_attn.indexer", config.index_n_heads, config.index_head_dim
        order = [*_halves(config.rotary_size, config.indexer_rope_interleave), *range(config.rotary_size, size)]
        self.ops, self.index, self.size, self.count = loader.ops, index, size, config.index_topk

        rows = head_rows(range(heads), size, order)
        self.queries = loader.matrix(weight_slice(f"{name}.wq_b", heads * size, config.q_lora_rank, rows))
        self.weights = loader.matrix(weight_slice(f"{name}.weights_proj", heads, config.hidden_size), keep_fp32=True)
        self.key = loader.matrix(weight_slice(f"{name}.wk", size, config.hidden_size, order))
        self.gain, self.bias = (loader.vector(f"{name}.k_norm.{part}", size, order) for part in ("weight", "bias"))

    def write_kv(self, source: Tensor, shared: ForwardContext) -> None:
        ops, keys = self.ops, shared.cache("indexer keys", self.index)
        key = ops.layer_norm(ops.linear(source, self.key), self.gain, self.bias, _INNER_EPSILON)
        ops.store_kv(ops.apply_rope(key, shared.cos_sin, self.size), keys, shared.batch)
        ops.copy_branch_kv(keys, shared.batch)

    def choose(self, source: Tensor, compressed: Tensor, shared: ForwardContext) -> Tensor:
        ops, keys = self.ops, shared.cache("indexer keys", self.index)
        queries = ops.apply_rope(ops.linear(compressed, self.queries), shared.cos_sin, self.size)
        return ops.indexer_topk(queries, ops.linear(source, self.weights), keys, shared.batch, self.count)


class MLAAttention:
    def __init__(
        self, config: MLAConfig, loader: WeightLoader, block: str, index: int, indexer: Indexer | None = None
    ) -> None:
        name, hidden, latent = f"{block}.self_attn", config.hidden_size, config.kv_lora_rank
        plain, rotary, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        count = config.num_attention_heads
        heads = loader.tp.shard_heads(count, "attention heads")
        self.ops, self.index, self.indexer = loader.ops, index, indexer
        self.latent_size, self.rotary_size = latent, len(config.rotary_rows(0))
        self.plain_width = len(heads) * plain
        self.scale = config.rope.softmax_mscale / math.sqrt(plain + rotary)

        rows = [*range(latent), *config.rotary_rows(latent)]
        self.compress = loader.matrix(weight_slice(f"{name}.kv_a_proj_with_mqa", latent + rotary, hidden, rows))
        self.latent_norm = RMSNorm(loader, f"{name}.kv_a_layernorm", latent, _INNER_EPSILON)

        self.narrowing = None
        if rank := config.q_lora_rank:
            narrow = loader.matrix(weight_slice(f"{name}.q_a_proj", rank, hidden))
            self.narrowing = narrow, RMSNorm(loader, f"{name}.q_a_layernorm", rank, _INNER_EPSILON)
        queries = f"{name}.q_b_proj" if rank else f"{name}.q_proj", count * (plain + rotary), rank or hidden
        parts = range(plain), config.rotary_rows(plain)
        self.queries = loader.matrix(
            *(weight_slice(*queries, head_rows(heads, plain + rotary, part)) for part in parts)
        )

        expand = f"{name}.kv_b_proj", count * (plain + value), latent
        starts = [head * (plain + value) for head in heads]
        self.to_latent = loader.stack([weight_slice(*expand, range(at, at + plain)) for at in starts], transposed=True)
        self.to_value = loader.stack([weight_slice(*expand, range(at + plain, at + plain + value)) for at in starts])
        self.output = loader.matrix(
            weight_slice(f"{name}.o_proj", hidden, count * value, columns=head_range(heads, value))
        )

    def write_kv(self, source: Tensor, shared: ForwardContext) -> tuple[Tensor, Tensor]:
        """Returns the caches of latents and of rotary keys."""
        ops, both = self.ops, self.ops.linear(source, self.compress)
        latents, rotary_keys = shared.cache("latents", self.index), shared.cache("rotary keys", self.index)
        ops.store_kv(self.latent_norm(both[:, : self.latent_size]), latents, shared.batch)
        ops.store_kv(
            ops.apply_rope(both[:, self.latent_size :], shared.cos_sin, self.rotary_size), rotary_keys, shared.batch
        )
        for cache in (latents, rotary_keys):
            ops.copy_branch_kv(cache, shared.batch)
        if self.indexer:
            self.indexer.write_kv(source, shared)
        return latents, rotary_keys

    def __call__(self, source: Tensor, shared: ForwardContext, residual: Tensor | None) -> Tensor:
        ops, caches, compressed = self.ops, self.write_kv(source, shared), source
        if self.narrowing:
            narrow, norm = self.narrowing
            compressed = norm(ops.linear(source, narrow))
        if self.indexer:
            shared.topk_indices = self.indexer.choose(source, compressed, shared)

        queries = ops.linear(compressed, self.queries)
        plain = ops.batched_linear(queries[:, : self.plain_width], self.to_latent)
        rotary = ops.apply_rope(queries[:, self.plain_width :], shared.cos_sin, self.rotary_size)
        seen = ops.mla_attention((plain, rotary), caches, shared.batch, self.scale, shared.topk_indices)
        return ops.linear(ops.batched_linear(seen, self.to_value), self.output, residual)
