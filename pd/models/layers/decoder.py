"""The skeleton that all families share: an embedding, a stack of decoder layers, a final norm and the LM head."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, Literal, Protocol, Self

from pydantic import PositiveFloat, model_validator

from pd.checkpoint.slices import ZERO_ROW, WeightSlice
from pd.models.base import MTP_PLANE, CacheLookup, ModelConfig, QueryHook
from pd.models.loader import WeightLoader, weight_slice

if TYPE_CHECKING:
    from torch import Tensor

    from pd.backends.base import Batch, TensorPair


@dataclass
class ForwardContext:
    """The values that the layers of one forward pass share."""

    batch: Batch
    cache: CacheLookup
    cos_sin: Tensor  # [tokens, rotary size]
    query_hook: QueryHook | None = None
    topk_indices: Tensor | None = None  # [tokens, index_topk], the positions that the latest indexer selected


class Mixer(Protocol):
    """The part of a decoder layer through which a token sees earlier tokens: attention or a recurrence."""

    def write_kv(self, hidden_states: Tensor, context: ForwardContext) -> object:
        """Writes the layer's KV or recurrent state, and may skip the rest of the layer."""

    def __call__(self, hidden_states: Tensor, context: ForwardContext) -> Tensor:
        """Returns this rank's partial sum of the output."""


class FeedForward(Protocol):
    """The part of a decoder layer that treats each token by itself: an MLP or an MoE."""

    def __call__(self, hidden_states: Tensor) -> Tensor:
        """Returns this rank's partial sum of the output."""


class RMSNorm:
    """RMSNorm over each run of `size` elements in a row. `offset` is added to the stored weight."""

    def __init__(self, loader: WeightLoader, prefix: str, size: int, epsilon: float, offset: float = 0.0) -> None:
        self.ops = loader.ops
        self.epsilon = epsilon
        stored = WeightSlice(f"{prefix}.weight", (size,), range(size))
        self.weight = loader.floats(stored, transform=lambda weight: offset + weight)

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.rms_norm(x, self.weight, self.epsilon)

    def add(self, x: Tensor, residual: Tensor | None) -> TensorPair:
        """Adds `x` to the residual in place, and returns the norm of that sum and the residual.

        If there is no residual yet, `x` is the float32 embedding, and becomes the residual.
        """
        if residual is None:
            return self(x), x
        return self.ops.add_rms_norm(x, residual, self.weight, self.epsilon), residual


class DecoderConfig(ModelConfig):
    """The config of a decoder-only model. A family derives from it, and chooses each layer's modules."""

    norm_weight_offset: ClassVar[float] = 0.0  # what the family adds to a norm's stored weight

    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    hidden_act: Literal["silu"] = "silu"
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False

    @model_validator(mode="after")
    def _check_rotary_size(self) -> Self:
        if self.rotary_size % 2 or not self.rotary_size:
            raise ValueError(f"RoPE turns pairs, and this model's heads would give it {self.rotary_size} numbers")
        return self

    @property
    @abstractmethod
    def rotary_size(self) -> int:
        """The number of elements of a head that RoPE rotates."""

    @abstractmethod
    def mixer(self, loader: WeightLoader, prefix: str, index: int) -> Mixer:
        """Loads the mixer of the layer with this index, whose tensors' names start with `prefix`."""

    @abstractmethod
    def feed_forward(self, loader: WeightLoader, prefix: str, index: int) -> FeedForward:
        """Loads the MLP or MoE of the layer with this index, whose tensors' names start with `prefix`."""

    def norm(self, loader: WeightLoader, prefix: str, size: int | None = None) -> RMSNorm:
        """Loads an RMSNorm with the family's epsilon and offset. The default size is the hidden size."""
        return RMSNorm(loader, prefix, size or self.hidden_size, self.rms_norm_eps, self.norm_weight_offset)

    def require_one_per_layer(self, name: str, values: Sequence[object] | None) -> None:
        """Raises ValueError if a field is given and does not have one entry for each layer."""
        if values is not None and len(values) != self.num_hidden_layers:
            raise ValueError(f"{name} has {len(values)} entries for {self.num_hidden_layers} layers")

    def build(self, loader: WeightLoader, *, with_mtp: bool = False) -> DecoderModel:
        return DecoderModel(self, loader, with_mtp=with_mtp)


class DecoderLayer:
    """A pre-norm layer: a mixer and then a feed-forward layer, each followed by an all-reduce.

    It takes and returns an output that is not yet added to the residual, so that the next norm's kernel can add it.
    """

    def __init__(self, config: DecoderConfig, loader: WeightLoader, prefix: str, index: int) -> None:
        self.ops = loader.ops
        self.tp = loader.tp
        self.input_layernorm = config.norm(loader, f"{prefix}.input_layernorm")
        self.mixer = config.mixer(loader, prefix, index)
        self.post_attention_layernorm = config.norm(loader, f"{prefix}.post_attention_layernorm")
        self.feed_forward = config.feed_forward(loader, prefix, index)

    def __call__(self, x: Tensor, residual: Tensor | None, context: ForwardContext) -> TensorPair:
        x, residual = self.input_layernorm.add(x, residual)
        x = self.tp.all_reduce(self.ops, self.mixer(x, context))
        x, residual = self.post_attention_layernorm.add(x, residual)
        x = self.tp.all_reduce(self.ops, self.feed_forward(x))
        return x, residual

    def write_kv(self, x: Tensor, residual: Tensor | None, context: ForwardContext) -> Tensor:
        """Writes the layer's KV and skips the rest. The mixer's input is returned in place of an output."""
        x, _ = self.input_layernorm.add(x, residual)
        self.mixer.write_kv(x, context)
        return x


class MTPLayer:
    """The first of a checkpoint's multi-token-prediction layers. It uses the model's embedding and LM head."""

    def __init__(self, config: DecoderConfig, loader: WeightLoader) -> None:
        names = config.mtp_module_names()
        size = config.hidden_size
        self.ops = loader.ops
        self.token_norm = config.norm(loader, names.token_norm)
        self.hidden_norm = config.norm(loader, names.hidden_norm)
        # eh_proj takes the concatenated embedding and hidden state. Loading it as two matrices avoids that copy.
        self.token_proj = loader.matrix(weight_slice(names.eh_proj, size, 2 * size, columns=range(size)))
        hidden_proj = loader.matrix(weight_slice(names.eh_proj, size, 2 * size, columns=range(size, 2 * size)))
        self.hidden_proj = replace(hidden_proj, fp32_output=True)  # Its result starts the residual.
        self.layer = DecoderLayer(config, loader, names.layer, config.num_hidden_layers)
        self.norm = config.norm(loader, names.final_norm)

    def __call__(self, embeddings: Tensor, hidden_states: Tensor, context: ForwardContext, *, kv_only: bool) -> Tensor:
        x = self.ops.linear(self.token_norm(embeddings), self.token_proj)
        residual = self.ops.linear(self.hidden_norm(hidden_states), self.hidden_proj)
        if kv_only:
            return self.layer.write_kv(x, residual, context)
        x, _ = self.norm.add(*self.layer(x, residual, context))
        return x


class DecoderModel:
    """One rank's shard of a decoder-only model, which implements `CausalLM`.

    The embedding and the LM head are sharded by vocabulary.
    """

    def __init__(self, config: DecoderConfig, loader: WeightLoader, *, with_mtp: bool) -> None:
        self.ops = loader.ops
        self.tp = loader.tp
        self.config = config
        prefix = "model.language_model" if loader.has("model.language_model.embed_tokens.weight") else "model"
        self.rope_frequencies = loader.constant(config.rope.frequencies(config.rotary_size))

        # The all-gather of logits needs shards of equal size, so rows past the vocabulary's end are zeros.
        shard_size = -(-config.vocab_size // self.tp.size)
        self.first_token = self.tp.rank * shard_size
        rows: Sequence[int] = range(self.first_token, self.first_token + shard_size)
        if self.first_token + shard_size > config.vocab_size:
            rows = [token if token < config.vocab_size else ZERO_ROW for token in rows]
        embedding = weight_slice(f"{prefix}.embed_tokens", config.vocab_size, config.hidden_size, rows)
        lm_head = weight_slice("lm_head", config.vocab_size, config.hidden_size, rows)

        self.embed_tokens = loader.matrix(embedding)
        self.layers = [DecoderLayer(config, loader, f"{prefix}.layers.{index}", index) for index in config.layers]
        self.norm = config.norm(loader, f"{prefix}.norm")
        self.mtp_layer = MTPLayer(config, loader) if with_mtp else None

        # As in transformers, a stored LM head that differs from the embedding is used whatever the config says.
        is_tied = config.tie_word_embeddings and not (loader.has(lm_head.name) and loader.differ(embedding, lm_head))
        self.lm_head = replace(self.embed_tokens if is_tied else loader.matrix(lm_head), fp32_output=True)

    def forward(
        self, batch: Batch, cache: CacheLookup, *, kv_only: bool = False, query_hook: QueryHook | None = None
    ) -> Tensor:
        x = self._embed(batch)
        residual = None
        context = ForwardContext(batch, cache, self._cos_sin(batch), query_hook)
        *layers, last_layer = self.layers
        for layer in layers:
            x, residual = layer(x, residual, context)
        if kv_only:
            return last_layer.write_kv(x, residual, context)
        x, _ = self.norm.add(*last_layer(x, residual, context))
        return x

    def forward_mtp(self, batch: Batch, cache: CacheLookup, hidden_states: Tensor, *, kv_only: bool = False) -> Tensor:
        assert self.mtp_layer is not None
        context = ForwardContext(batch, lambda name, layer: cache(MTP_PLANE.format(name), layer), self._cos_sin(batch))
        return self.mtp_layer(self._embed(batch), hidden_states, context, kv_only=kv_only)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        padded_logits = self.tp.all_gather_cat(self.ops, self.ops.linear(hidden_states, self.lm_head))
        return padded_logits[:, : self.config.vocab_size]

    def _embed(self, batch: Batch) -> Tensor:
        return self.tp.all_reduce(self.ops, self.ops.embed(batch.tokens, self.embed_tokens, self.first_token))

    def _cos_sin(self, batch: Batch) -> Tensor:
        return self.ops.rope_cos_sin(batch.rope_positions, self.rope_frequencies, self.config.rope.cos_sin_scale)
