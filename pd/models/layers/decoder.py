"""What all families share: an embedding, blocks of a mixer and a feed-forward layer, and the output layer."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal, Protocol, Self

from pydantic import PositiveFloat, model_validator

from pd.checkpoint.cuts import BLANK, Cut
from pd.models.base import PREDICTOR_PLANE, Cache, ModelConfig, Watch
from pd.models.loader import Loader, weight

if TYPE_CHECKING:
    from torch import Tensor

    from pd.backends.base import Batch


@dataclass
class Pass:
    """What the layers of one forward pass share."""

    batch: Batch
    cache: Cache
    rotation: Tensor
    watch: Watch | None = None
    chosen: Tensor | None = None  # the positions that the latest indexer picked for each row


class Mixer(Protocol):
    """A layer through which tokens see earlier ones."""

    def remember(self, source: Tensor, shared: Pass) -> object:
        """Fills the layer's cache, and may stop there."""

    def __call__(self, source: Tensor, shared: Pass, residual: Tensor | None) -> Tensor:
        """This rank's part of the result, plus the residual."""


class FeedForward(Protocol):
    def __call__(self, source: Tensor, residual: Tensor | None) -> Tensor: ...


class Norm:
    """Over each run of `size` numbers in a row."""

    def __init__(self, loader: Loader, module: str, size: int, epsilon: float, offset: float = 0.0) -> None:
        self.ops = loader.ops
        self.epsilon = epsilon
        self.gain = loader.floats(Cut(f"{module}.weight", (size,), range(size)), then=lambda gain: offset + gain)

    def __call__(self, source: Tensor) -> Tensor:
        return self.ops.rms_norm(source, self.gain, self.epsilon)


class DecoderConfig(ModelConfig):
    gain_offset: ClassVar[float] = 0.0  # what the family adds to a norm's stored gain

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
    def mixer(self, loader: Loader, block: str, index: int) -> Mixer: ...

    @abstractmethod
    def feed_forward(self, loader: Loader, block: str, index: int) -> FeedForward: ...

    def norm(self, loader: Loader, module: str, size: int | None = None) -> Norm:
        return Norm(loader, module, size or self.hidden_size, self.rms_norm_eps, self.gain_offset)

    def require_one_a_layer(self, name: str, values: Sequence[object] | None) -> None:
        if values is not None and len(values) != self.num_hidden_layers:
            raise ValueError(f"{name} has {len(values)} entries for {self.num_hidden_layers} layers")

    def build(self, loader: Loader, *, predicts: bool = False) -> Decoder:
        return Decoder(self, loader, predicts=predicts)


class Block:
    def __init__(self, config: DecoderConfig, loader: Loader, name: str, index: int) -> None:
        self.ops, self.ranks = loader.ops, loader.ranks
        self.mixer_norm = config.norm(loader, f"{name}.input_layernorm")
        self.mixer = config.mixer(loader, name, index)
        self.feed_forward_norm = config.norm(loader, f"{name}.post_attention_layernorm")
        self.feed_forward = config.feed_forward(loader, name, index)

    def __call__(self, hidden: Tensor, shared: Pass) -> Tensor:
        ops, ranks = self.ops, self.ranks
        hidden = ranks.add(ops, self.mixer(self.mixer_norm(hidden), shared, ranks.once(hidden)))
        return ranks.add(ops, self.feed_forward(self.feed_forward_norm(hidden), ranks.once(hidden)))

    def remember(self, hidden: Tensor, shared: Pass) -> Tensor:
        """Fills the cache alone. The result means nothing."""
        self.mixer.remember(self.mixer_norm(hidden), shared)
        return hidden


class Predictor:
    """The first of a checkpoint's multi-token-prediction layers. It has no embedding or output layer of its own."""

    def __init__(self, config: DecoderConfig, loader: Loader) -> None:
        names, size = config.predictor_names(), config.hidden_size
        self.ops = loader.ops
        self.token_norm = config.norm(loader, names.token_norm)
        self.hidden_norm = config.norm(loader, names.hidden_norm)
        halves = (weight(names.joint, size, 2 * size, columns=range(first, first + size)) for first in (0, size))
        self.of_token, self.of_hidden = map(loader.matrix, halves)
        self.block = Block(config, loader, names.block, config.num_hidden_layers)
        self.norm = config.norm(loader, names.final_norm)

    def __call__(self, embedded: Tensor, hidden: Tensor, shared: Pass, *, only_cache: bool) -> Tensor:
        joined = self.ops.linear(self.token_norm(embedded), self.of_token)
        joined = self.ops.linear(self.hidden_norm(hidden), self.of_hidden, joined)
        return self.block.remember(joined, shared) if only_cache else self.norm(self.block(joined, shared))


class Decoder:
    def __init__(self, config: DecoderConfig, loader: Loader, *, predicts: bool) -> None:
        self.ops, self.ranks, self.config = loader.ops, loader.ranks, config
        root = "model.language_model" if loader.has("model.language_model.embed_tokens.weight") else "model"
        self.frequencies = loader.constant(config.rope.frequencies(config.rotary_size))

        share = -(-config.vocab_size // self.ranks.count)
        self.first_token = self.ranks.rank * share
        tokens = range(self.first_token, self.first_token + share)
        rows = tokens if tokens.stop <= config.vocab_size else [t if t < config.vocab_size else BLANK for t in tokens]
        table = config.vocab_size, config.hidden_size, rows

        embedding, head = weight(f"{root}.embed_tokens", *table), weight("lm_head", *table)
        self.embedding = loader.matrix(embedding)
        self.blocks = [Block(config, loader, f"{root}.layers.{index}", index) for index in config.layers]
        self.norm = config.norm(loader, f"{root}.norm")
        self.predictor = Predictor(config, loader) if predicts else None

        # As in transformers, a stored output layer that is no copy of the embedding is used whatever the config says.
        is_tied = config.tie_word_embeddings and not (loader.has(head.name) and loader.differ(embedding, head))
        self.head = self.embedding if is_tied else loader.matrix(head)

    def forward(self, batch: Batch, cache: Cache, *, only_cache: bool = False, watch: Watch | None = None) -> Tensor:
        hidden, shared = self._embed(batch), Pass(batch, cache, self._rotation(batch), watch)
        *blocks, last = self.blocks
        for block in blocks:
            hidden = block(hidden, shared)
        return last.remember(hidden, shared) if only_cache else self.norm(last(hidden, shared))

    def predict(self, batch: Batch, cache: Cache, hidden: Tensor, *, only_cache: bool = False) -> Tensor:
        assert self.predictor is not None
        shared = Pass(batch, lambda name, layer: cache(PREDICTOR_PLANE.format(name), layer), self._rotation(batch))
        return self.predictor(self._embed(batch), hidden, shared, only_cache=only_cache)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.ranks.join(self.ops, self.ops.linear(hidden, self.head))[:, : self.config.vocab_size]

    def _embed(self, batch: Batch) -> Tensor:
        return self.ranks.add(self.ops, self.ops.embed(batch.tokens, self.embedding, self.first_token))

    def _rotation(self, batch: Batch) -> Tensor:
        return self.ops.rotation(batch.angles, self.frequencies, self.config.rope.amplitude)
