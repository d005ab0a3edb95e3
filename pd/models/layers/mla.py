"""Multi-head latent attention (MLA), and the indexer that makes it sparse.

The cache holds each token's latent and one RoPE key, replicated on every rank. To decode, kv_b_proj is absorbed: `w_uk`
maps each query into the latent space, and `w_uv` maps each output back. To prefill, it expands the latents into each
head's keys and values, which takes a third of the arithmetic for each query and key. With an indexer, each token has
keys of its own, so all tokens take the absorbed form.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from pd.backends.base import MLAWeights
from pd.checkpoint.slices import ZERO_ROW
from pd.models.base import CacheDtype, plane_of
from pd.models.layers.decoder import DecoderConfig, ForwardContext, RMSNorm
from pd.models.loader import WeightLoader, head_range, head_rows, weight_slice
from wire.kv.layout import Plane

if TYPE_CHECKING:
    from torch import Tensor

_INNER_EPSILON = 1e-6  # transformers gives it to this layer's own norms, whatever rms_norm_eps is.
_ROTARY_UNIT = 16  # Kernels take whole vectors, so a narrower RoPE key is padded with zeros.


def _neox_order(size: int, interleaved: bool) -> list[int]:
    """Returns the order of a RoPE part's rows in which its first half pairs with its second, as `apply_rope` needs."""
    return [*range(0, size, 2), *range(1, size, 2)] if interleaved else list(range(size))


def _expand_pattern(pattern: Any) -> Any:
    """Turns a string such as "FSS" into a list of indexer types."""
    if not isinstance(pattern, str):
        return pattern
    return [{"F": "full", "S": "shared"}.get(letter, letter) for letter in pattern]


_IndexerTypes = Annotated[tuple[Literal["full", "shared"], ...] | None, BeforeValidator(_expand_pattern)]


class MLAConfig(DecoderConfig):
    """The config fields and cache planes of a model with MLA."""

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

    @property
    def has_two_formulas(self) -> bool:
        return True

    def rotary_rows(self, first: int) -> list[int]:
        """Returns the rows to load for a RoPE part that starts at row `first`: in NeoX order, and padded with zeros."""
        rows = [first + row for row in _neox_order(self.rotary_size, self.rope_interleave)]
        return rows + [ZERO_ROW] * (-self.rotary_size % _ROTARY_UNIT)

    def planes(self, dtype: CacheDtype) -> tuple[Plane, ...]:
        sizes = {"latents": self.kv_lora_rank, "rotary keys": len(self.rotary_rows(0))}
        return tuple(plane_of(name, self.layers, dtype, 1, size) for name, size in sizes.items())


class SparseMLAConfig(MLAConfig):
    """The config of MLA with an indexer (DeepSeek Sparse Attention), whose keys take one more plane."""

    q_lora_rank: PositiveInt
    index_topk: PositiveInt = Field(default=2048, le=2**16)
    index_n_heads: PositiveInt
    index_head_dim: PositiveInt
    indexer_rope_interleave: bool
    rope_interleave: Literal[True] = True
    layer_types: tuple[Literal["indexed_attention", "deepseek_sparse_attention"], ...] | None = None

    # There are three ways to name the layers that have an indexer. The first that is given counts.
    indexer_types: _IndexerTypes = None
    index_topk_pattern: _IndexerTypes = None
    index_topk_freq: PositiveInt = 1
    index_skip_topk_offset: int = 2

    @model_validator(mode="after")
    def _check_indexer(self) -> Self:
        self.require_one_per_layer("indexer_types", self.indexer_types)
        self.require_one_per_layer("index_topk_pattern", self.index_topk_pattern)
        if 0 not in self.indexer_layers:
            raise ValueError("the first layer shares an indexer, and there is none before it")
        if self.index_head_dim < self.rotary_size:
            raise ValueError("index_head_dim is less than qk_rope_head_dim")
        return self

    @property
    def has_two_formulas(self) -> bool:
        return False

    @property
    def indexer_layers(self) -> Sequence[int]:
        """The indices of the layers that have an indexer. Any other layer reuses the latest indexer's selection."""
        if indexer_types := self.indexer_types or self.index_topk_pattern:
            return [index for index in self.layers if indexer_types[index] == "full"]
        first = self.index_skip_topk_offset - 1
        return [index for index in self.layers if max(0, index - first) % self.index_topk_freq == 0]

    def planes(self, dtype: CacheDtype) -> tuple[Plane, ...]:
        return *super().planes(dtype), plane_of("indexer keys", self.indexer_layers, dtype, 1, self.index_head_dim)


class Indexer:
    """Selects the positions that each token attends to. It is replicated on every rank."""

    def __init__(self, config: SparseMLAConfig, loader: WeightLoader, prefix: str, index: int) -> None:
        prefix = f"{prefix}.self_attn.indexer"
        num_heads = config.index_n_heads
        head_dim = config.index_head_dim
        self.ops = loader.ops
        self.index = index
        self.head_dim = head_dim
        self.top_k = config.index_topk

        order = [*_neox_order(config.rotary_size, config.indexer_rope_interleave), *range(config.rotary_size, head_dim)]
        q_rows = head_rows(range(num_heads), head_dim, order)
        self.wq_b = loader.matrix(weight_slice(f"{prefix}.wq_b", num_heads * head_dim, config.q_lora_rank, q_rows))
        self.weights_proj = loader.matrix(
            weight_slice(f"{prefix}.weights_proj", num_heads, config.hidden_size), keep_fp32=True
        )
        self.wk = loader.matrix(weight_slice(f"{prefix}.wk", head_dim, config.hidden_size, order))
        self.k_norm_weight = loader.vector(f"{prefix}.k_norm.weight", head_dim, order)
        self.k_norm_bias = loader.vector(f"{prefix}.k_norm.bias", head_dim, order)

    def write_kv(self, hidden_states: Tensor, context: ForwardContext) -> None:
        """Writes the indexer's keys."""
        ops = self.ops
        cache = context.cache("indexer keys", self.index)
        keys = ops.layer_norm(ops.linear(hidden_states, self.wk), self.k_norm_weight, self.k_norm_bias, _INNER_EPSILON)
        ops.store_kv(ops.apply_rope(keys, context.cos_sin, self.head_dim), cache, context.batch)
        ops.copy_branch_kv(cache, context.batch)

    def select(self, hidden_states: Tensor, q_compressed: Tensor, context: ForwardContext) -> Tensor:
        """Returns the selected positions as [tokens, top_k]. The batch's keys must be in the cache already."""
        ops = self.ops
        cache = context.cache("indexer keys", self.index)
        queries = ops.apply_rope(ops.linear(q_compressed, self.wq_b), context.cos_sin, self.head_dim)
        weights = ops.linear(hidden_states, self.weights_proj)
        return ops.indexer_topk(queries, weights, cache, context.batch, self.top_k)


class MLAAttention:
    """One rank's heads of an MLA layer. Without an indexer, it reuses the selection of an earlier layer, if any."""

    def __init__(
        self, config: MLAConfig, loader: WeightLoader, prefix: str, index: int, indexer: Indexer | None = None
    ) -> None:
        prefix = f"{prefix}.self_attn"
        hidden_size = config.hidden_size
        num_heads = config.num_attention_heads
        q_rank = config.q_lora_rank
        kv_rank = config.kv_lora_rank
        nope_dim = config.qk_nope_head_dim
        rope_dim = config.qk_rope_head_dim
        v_dim = config.v_head_dim
        qk_dim = nope_dim + rope_dim
        heads = loader.tp.shard_heads(num_heads, "attention heads")
        self.ops = loader.ops
        self.index = index
        self.indexer = indexer
        self.latent_size = kv_rank
        self.rotary_size = len(config.rotary_rows(0))  # with its padding
        self.nope_width = len(heads) * nope_dim
        self.scale = config.rope.softmax_mscale / math.sqrt(qk_dim)

        kv_a_rows = [*range(kv_rank), *config.rotary_rows(kv_rank)]
        kv_a = weight_slice(f"{prefix}.kv_a_proj_with_mqa", kv_rank + rope_dim, hidden_size, kv_a_rows)
        self.kv_a_proj = loader.matrix(kv_a)
        self.kv_a_layernorm = RMSNorm(loader, f"{prefix}.kv_a_layernorm", kv_rank, _INNER_EPSILON)

        self.q_compression = None
        q_weight = f"{prefix}.q_proj", num_heads * qk_dim, hidden_size
        if q_rank:
            q_a_proj = loader.matrix(weight_slice(f"{prefix}.q_a_proj", q_rank, hidden_size))
            self.q_compression = q_a_proj, RMSNorm(loader, f"{prefix}.q_a_layernorm", q_rank, _INNER_EPSILON)
            q_weight = f"{prefix}.q_b_proj", num_heads * qk_dim, q_rank
        # The outputs are reordered: first the NoPE parts of all heads, and then their RoPE parts.
        q_nope = weight_slice(*q_weight, head_rows(heads, qk_dim, range(nope_dim)))
        q_rope = weight_slice(*q_weight, head_rows(heads, qk_dim, config.rotary_rows(nope_dim)))
        self.q_proj = loader.matrix(q_nope, q_rope)

        # kv_b_proj has, for each head, the rows of its key and then the rows of its value.
        kv_b = f"{prefix}.kv_b_proj", num_heads * (nope_dim + v_dim), kv_rank
        key_starts = [head * (nope_dim + v_dim) for head in heads]
        key_slices = [weight_slice(*kv_b, range(start, start + nope_dim)) for start in key_starts]
        value_slices = [weight_slice(*kv_b, range(start + nope_dim, start + nope_dim + v_dim)) for start in key_starts]
        self.w_uk = loader.stack(key_slices, transposed=True)
        self.w_uv = loader.stack(value_slices)
        self.w_k = loader.stack(key_slices) if config.has_two_formulas else None
        o_proj = weight_slice(f"{prefix}.o_proj", hidden_size, num_heads * v_dim, columns=head_range(heads, v_dim))
        self.o_proj = loader.matrix(o_proj)

    def write_kv(self, hidden_states: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        """Writes the latents, the RoPE keys and the indexer's keys. Returns the caches of the first two."""
        ops = self.ops
        batch = context.batch
        kv_a = ops.linear(hidden_states, self.kv_a_proj)  # [tokens, latent size + rotary size]
        latent_cache = context.cache("latents", self.index)
        rope_cache = context.cache("rotary keys", self.index)
        ops.store_kv(self.kv_a_layernorm(kv_a[:, : self.latent_size]), latent_cache, batch)
        ops.store_kv(ops.apply_rope(kv_a[:, self.latent_size :], context.cos_sin, self.rotary_size), rope_cache, batch)
        for cache in (latent_cache, rope_cache):
            ops.copy_branch_kv(cache, batch)
        if self.indexer:
            self.indexer.write_kv(hidden_states, context)
        return latent_cache, rope_cache

    def __call__(self, hidden_states: Tensor, context: ForwardContext) -> Tensor:
        ops = self.ops
        caches = self.write_kv(hidden_states, context)
        q_compressed = hidden_states
        if self.q_compression:
            q_a_proj, q_a_layernorm = self.q_compression
            q_compressed = q_a_layernorm(ops.linear(hidden_states, q_a_proj))
        if self.indexer:
            context.topk_indices = self.indexer.select(hidden_states, q_compressed, context)

        queries = ops.linear(q_compressed, self.q_proj)
        q_nope = queries[:, : self.nope_width]
        q_rope = ops.apply_rope(queries[:, self.nope_width :], context.cos_sin, self.rotary_size)
        if self.w_k is None:
            q_latent = ops.batched_linear(q_nope, self.w_uk)  # [tokens, heads * latent size]
            latents = ops.mla_attention((q_latent, q_rope), caches, context.batch, self.scale, context.topk_indices)
            output = ops.batched_linear(latents, self.w_uv)
        else:
            weights = MLAWeights(self.w_uk, self.w_k, self.w_uv)
            output = ops.dense_mla_attention((q_nope, q_rope), caches, weights, context.batch, self.scale)
        return ops.linear(output, self.o_proj)
