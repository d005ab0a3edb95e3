"""What all families share: an embedding, blocks of a mixer and a feed-forward layer, and the output layer."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal, Protocol, Self

from pydantic import PositiveFloat, model_validator

from pd.checkpoint.slices import ZERO_ROW, WeightSlice
from pd.models.base import MTP_PLANE, CacheLookup, ModelConfig, QueryHook
from pd.models.loader import WeightLoader, weight_slice

if TYPE_CHECKING:
    from torch import Tensor

    from pd.backends.base import Batch


@dataclass
class ForwardContext:
    """What the layers of one forward pass share."""

    batch: Batch
    cache: CacheLookup
    cos_sin: Tensor
    query_hook: QueryHook | None = None
    topk_indices: Tensor | None = None  # the positions that the latest indexer picked for each row


class Mixer(Protocol):
    """A layer through which tokens see earlier ones."""

    def write_kv(self, source: Tensor, shared: ForwardContext) -> object:
        """Fills the layer's cache, and may stop there."""

    def __call__(self, source: Tensor, shared: ForwardContext, residual: Tensor | None) -> Tensor:
        """This rank's part of the result, plus the residual."""


class FeedForward(Protocol):
    def __call__(self, source: Tensor, residual: Tensor | None) -> Tensor: ...


class RMSNorm:
    """Over each run of `size` numbers in a row."""

    def __init__(self, loader: WeightLoader, module: str, size: int, epsilon: float, offset: float = 0.0) -> None:
        self.ops = loader.ops
        self.epsilon = epsilon
        self.weight = loader.floats(
            WeightSlice(f"{module}.weight", (size,), range(size)), then=lambda gain: offset + gain
        )

    def __call__(self, source: Tensor) -> Tensor:
        return self.ops.rms_norm(source, self.weight, self.epsilon)


class DecoderConfig(ModelConfig):
    norm_weight_offset: ClassVar[float] = 0.0  # what the family adds to a norm's stored gain

    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    hidden_act: Literal["silu"] = "silu"
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False

    @model_validator(mode="after")
    def _pairs_rotate(self) -> Self:
        if self.rotary_size % 2 or not self.rotary_size:
            raise ValueError(f"RoPE turns pairs, and this model's heads would give it {self.rotary_size} numbers")
        return self

    @property
    @abstractmethod
    def rotary_size(self) -> int: ...

    @abstractmethod
    def mixer(self, loader: WeightLoader, block: str, index: int) -> Mixer: ...

    @abstractmethod
    def feed_forward(self, loader: WeightLoader, block: str, index: int) -> FeedForward: ...

    def norm(self, loader: WeightLoader, module: str, size: int | None = None) -> RMSNorm:
        return RMSNorm(loader, module, size or self.hidden_size, self.rms_norm_eps, self.norm_weight_offset)

    def require_one_per_layer(self, name: str, values: Sequence[object] | None) -> None:
        if values is not None and len(values) != self.num_hidden_layers:
            raise ValueError(f"{name} has {len(values)} entries for {self.num_hidden_layers} layers")

    def build(self, loader: WeightLoader, *, with_mtp: bool = False) -> DecoderModel:
        return DecoderModel(self, loader, with_mtp=with_mtp)


class DecoderLayer:
    def __init__(self, config: DecoderConfig, loader: WeightLoader, name: str, index: int) -> None:
        self.ops, self.ranks = loader.ops, loader.tp
        self.mixer_norm = config.norm(loader, f"{name}.input_layernorm")
        self.mixer = config.mixer(loader, name, index)
        self.feed_forward_norm = config.norm(loader, f"{name}.post_attention_layernorm")
        self.feed_forward = config.feed_forward(loader, name, index)

    def __call__(self, hidden: Tensor, shared: ForwardContext) -> Tensor:
        ops, ranks = self.ops, self.ranks
        hidden = ranks.all_reduce(ops, self.mixer(self.mixer_norm(hidden), shared, ranks.on_rank0(hidden)))
        return ranks.all_reduce(ops, self.feed_forward(self.feed_forward_norm(hidden), ranks.on_rank0(hidden)))

    def write_kv(self, hidden: Tensor, shared: ForwardContext) -> Tensor:
        """Fills the cache alone. The result means nothing."""
        self.mixer.write_kv(self.mixer_norm(hidden), shared)
        return hidden


class MTPLayer:
    """The first of a checkpoint's multi-token-prediction layers. It has no embedding or output layer of its own."""

    def __init__(self, config: DecoderConfig, loader: WeightLoader) -> None:
        names, size = config.mtp_module_names(), config.hidden_size
        self.ops = loader.ops
        self.token_norm = config.norm(loader, names.token_norm)
        self.hidden_norm = config.norm(loader, names.hidden_norm)
        halves = (
            weight_slice(names.eh_proj, size, 2 * size, columns=range(first, first + size)) for first in (0, size)
        )
        self.of_token, self.of_hidden = map(loader.matrix, halves)
        self.block = DecoderLayer(config, loader, names.layer, config.num_hidden_layers)
        self.norm = config.norm(loader, names.final_norm)

    def __call__(self, embedded: Tensor, hidden: Tensor, shared: ForwardContext, *, kv_only: bool) -> Tensor:
        joined = self.ops.linear(self.token_norm(embedded), self.of_token)
        joined = self.ops.linear(self.hidden_norm(hidden), self.of_hidden, joined)
        return self.block.write_kv(joined, shared) if kv_only else self.norm(self.block(joined, shared))


class DecoderModel:
    def __init__(self, config: DecoderConfig, loader: WeightLoader, *, with_mtp: bool) -> None:
        self.ops, self.ranks, self.config = loader.ops, loader.tp, config
        root = "model.language_model" if loader.has("model.language_model.embed_tokens.weight") else "model"
        self.frequencies = loader.constant(config.rope.frequencies(config.rotary_size))

        share = -(-config.vocab_size // self.ranks.size)
        self.first_token = self.ranks.rank * share
        tokens = range(self.first_token, self.first_token + share)
        rows = (
            tokens if tokens.stop <= config.vocab_size else [t if t < config.vocab_size else ZERO_ROW for t in tokens]
        )
        table = config.vocab_size, config.hidden_size, rows

        embedding, head = weight_slice(f"{root}.embed_tokens", *table), weight_slice("lm_head", *table)
        self.embed_tokens = loader.matrix(embedding)
        self.layers = [DecoderLayer(config, loader, f"{root}.layers.{index}", index) for index in config.layers]
        self.norm = config.norm(loader, f"{root}.norm")
        self.mtp_layer = MTPLayer(config, loader) if with_mtp else None

        # As in transformers, a stored output layer that is no copy of the embedding is used whatever the config says.
        is_tied = config.tie_word_embeddings and not (loader.has(head.name) and loader.differ(embedding, head))
        self.lm_head = self.embed_tokens if is_tied else loader.matrix(head)

    def forward(
        self, batch: Batch, cache: CacheLookup, *, kv_only: bool = False, query_hook: QueryHook | None = None
    ) -> Tensor:
        hidden, shared = self._embed(batch), ForwardContext(batch, cache, self._rotation(batch), query_hook)
        *blocks, last = self.layers
        for block in blocks:
            hidden = block(hidden, shared)
        return last.write_kv(hidden, shared) if kv_only else self.norm(last(hidden, shared))

    def forward_mtp(self, batch: Batch, cache: CacheLookup, hidden: Tensor, *, kv_only: bool = False) -> Tensor:
        assert self.mtp_layer is not None
        shared = ForwardContext(batch, lambda name, layer: cache(MTP_PLANE.format(name), layer), self._rotation(batch))
        return self.mtp_layer(self._embed(batch), hidden, shared, kv_only=kv_only)

    def compute_logits(self, hidden: Tensor) -> Tensor:
        return self.ranks.all_gather_cat(self.ops, self.ops.linear(hidden, self.lm_head))[:, : self.config.vocab_size]

    def _embed(self, batch: Batch) -> Tensor:
        return self.ranks.all_reduce(self.ops, self.ops.embed(batch.tokens, self.embed_tokens, self.first_token))

    def _rotation(self, batch: Batch) -> Tensor:
        return self.ops.rope_cos_sin(batch.rope_positions, self.frequencies, self.config.rope.cos_sin_scale)
