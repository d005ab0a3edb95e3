"""The text model of Qwen3.5, dense and with experts: Gated DeltaNet layers between layers of gated attention."""

from collections.abc import Sequence
from typing import ClassVar, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from pd.backends.base import TopKConfig
from pd.errors import StartupError
from pd.models.base import CacheDtype, MTPModuleNames
from pd.models.layers.attention import Attention, AttentionConfig
from pd.models.layers.decoder import FeedForward, Mixer
from pd.models.layers.deltanet import DeltaNetConfig, GatedDeltaNet
from pd.models.layers.mlp import MLP
from pd.models.layers.moe import MoE
from pd.models.loader import WeightLoader
from pd.models.rope import PartialRopeConfig
from wire.kv.layout import Plane


class _HybridConfig(AttentionConfig, DeltaNetConfig):
    """The mixers and cache planes that Qwen3.5's dense and MoE models share."""

    norm_weight_offset: ClassVar[float] = 1.0

    max_position_embeddings: PositiveInt = 32_768
    head_dim: PositiveInt = 256
    rope: PartialRopeConfig
    layer_types: tuple[Literal["linear_attention", "full_attention"], ...] | None = None
    full_attention_interval: PositiveInt = 4
    qkv_bias: Literal[False] = False
    attn_output_gate: Literal[True] = True
    mtp_use_dedicated_embeddings: bool = Field(default=False, exclude=True)

    @model_validator(mode="after")
    def _check_layer_types(self) -> Self:
        self.require_one_per_layer("layer_types", self.layer_types)
        if not self.attention_layers:
            raise ValueError("no layer has full attention, and pd needs one")
        return self

    @property
    def attention_layers(self) -> Sequence[int]:
        if self.layer_types is None:
            return self.layers[self.full_attention_interval - 1 :: self.full_attention_interval]
        return [index for index in self.layers if self.layer_types[index] == "full_attention"]

    def planes(self, dtype: CacheDtype) -> tuple[Plane, ...]:
        recurrent_layers = [index for index in self.layers if index not in self.attention_layers]
        return super().planes(dtype) + (self.state_planes(recurrent_layers) if recurrent_layers else ())

    def mtp_module_names(self) -> MTPModuleNames:
        if self.mtp_use_dedicated_embeddings:
            raise StartupError("config.json sets mtp_use_dedicated_embeddings, which is not built for --speculate mtp")
        return MTPModuleNames(
            layer="mtp.layers.0",
            token_norm="mtp.pre_fc_norm_embedding",
            hidden_norm="mtp.pre_fc_norm_hidden",
            eh_proj="mtp.fc",
            final_norm="mtp.norm",
        )

    def mixer(self, loader: WeightLoader, prefix: str, index: int) -> Mixer:
        is_mtp_layer = index not in self.layers
        if is_mtp_layer or index in self.attention_layers:
            return Attention(self, loader, prefix, index, qk_norm=True, output_gate=True)
        return GatedDeltaNet(self, loader, prefix, index)


class Qwen35Config(_HybridConfig):
    """Qwen3.5 with dense MLPs."""

    intermediate_size: PositiveInt

    def feed_forward(self, loader: WeightLoader, prefix: str, index: int) -> FeedForward:
        return MLP(loader, f"{prefix}.mlp", self.hidden_size, self.intermediate_size)


class Qwen35MoeConfig(_HybridConfig):
    """Qwen3.5-MoE, in which every layer has routed experts and one gated shared expert."""

    num_experts: PositiveInt
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt
    shared_expert_intermediate_size: PositiveInt
    norm_topk_prob: Literal[True] = True
    decoder_sparse_step: Literal[1] = 1
    mlp_only_layers: tuple[()] = ()

    def feed_forward(self, loader: WeightLoader, prefix: str, index: int) -> FeedForward:
        shared_expert = MLP(
            loader,
            f"{prefix}.mlp.shared_expert",
            self.hidden_size,
            self.shared_expert_intermediate_size,
            output_gate=f"{prefix}.mlp.shared_expert_gate",
        )
        topk_config = TopKConfig(self.num_experts, self.num_experts_per_tok, "softmax", renormalize=True)
        return MoE(loader, f"{prefix}.mlp", self.hidden_size, self.moe_intermediate_size, topk_config, shared_expert)
