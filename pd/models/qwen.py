"""Qwen2.5, Qwen3 and Qwen3-MoE, which are variations of Llama."""

from typing import Any, Literal

from pydantic import AliasChoices, Field, PositiveInt, model_validator

from pd.backends.base import TopKConfig
from pd.models.layers.attention import Attention
from pd.models.layers.decoder import FeedForward, Mixer
from pd.models.layers.moe import MoE
from pd.models.llama import LlamaConfig
from pd.models.loader import WeightLoader


class Qwen2Config(LlamaConfig):
    """Qwen2 and Qwen2.5: Llama with biases on the query, key and value projections."""

    max_position_embeddings: PositiveInt = 32_768
    qk_norm: Literal[False] = False
    layer_types: tuple[Literal["full_attention"], ...] | None = Field(default=None, exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_unused_window(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Drops `sliding_window`, which in Qwen counts only with `use_sliding_window`. That flag is rejected."""
        return {name: value for name, value in fields.items() if name != "sliding_window"}

    def mixer(self, loader: WeightLoader, prefix: str, index: int) -> Mixer:
        return Attention(self, loader, prefix, index, qkv_bias=True)


class _QKNormConfig(Qwen2Config):
    """The attention of Qwen3, which has no biases and applies RMSNorm to each query and key head."""

    def mixer(self, loader: WeightLoader, prefix: str, index: int) -> Mixer:
        return Attention(self, loader, prefix, index, qk_norm=True)


class Qwen3Config(_QKNormConfig):
    """Qwen3 with dense MLPs."""

    head_dim: PositiveInt = 128


class Qwen3MoeConfig(_QKNormConfig):
    """Qwen3-MoE, whose MoE layers have no shared experts."""

    num_experts: PositiveInt = Field(validation_alias=AliasChoices("num_experts", "num_local_experts"))
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt
    shared_expert_intermediate_size: Literal[0] = 0
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: tuple[int, ...] = ()

    def feed_forward(self, loader: WeightLoader, prefix: str, index: int) -> FeedForward:
        if index in self.mlp_only_layers or (index + 1) % self.decoder_sparse_step:
            return super().feed_forward(loader, prefix, index)
        topk_config = TopKConfig(self.num_experts, self.num_experts_per_tok, "softmax", self.norm_topk_prob)
        return MoE(loader, f"{prefix}.mlp", self.hidden_size, self.moe_intermediate_size, topk_config)
