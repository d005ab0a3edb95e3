"""DeepSeek-V3 and V3.2: latent attention, and experts that are routed by groups. V3.2 adds the sparse indexer."""

from typing import Literal, Self

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from pd.backends.base import TopKConfig
from pd.errors import StartupError
from pd.models.base import NO_MTP_LAYER, MTPModuleNames
from pd.models.layers.decoder import FeedForward, Mixer
from pd.models.layers.mla import Indexer, MLAAttention, MLAConfig, SparseMLAConfig
from pd.models.layers.mlp import MLP
from pd.models.layers.moe import MoE
from pd.models.loader import WeightLoader


class DeepseekV3Config(MLAConfig):
    max_position_embeddings: PositiveInt = 4096
    intermediate_size: PositiveInt
    moe_intermediate_size: PositiveInt
    first_k_dense_replace: NonNegativeInt = 3
    mlp_layer_types: tuple[Literal["dense", "sparse"], ...] | None = None
    n_routed_experts: PositiveInt = Field(validation_alias=AliasChoices("num_experts", "n_routed_experts"))
    n_shared_experts: NonNegativeInt = 1
    num_experts_per_tok: PositiveInt = 8
    n_group: PositiveInt = 8
    topk_group: PositiveInt = 4
    norm_topk_prob: bool = True
    routed_scaling_factor: PositiveFloat = 2.5
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    moe_layer_freq: Literal[1] = 1

    @model_validator(mode="after")
    def _layers_are_named(self) -> Self:
        self.require_one_per_layer("mlp_layer_types", self.mlp_layer_types)
        return self

    def mtp_module_names(self) -> MTPModuleNames:
        if not self.num_nextn_predict_layers:
            raise StartupError(f"{NO_MTP_LAYER}, and config.json counts none in num_nextn_predict_layers")
        block = f"model.layers.{self.num_hidden_layers}"
        return MTPModuleNames(block, *(f"{block}.{part}" for part in ("enorm", "hnorm", "eh_proj", "shared_head.norm")))

    def mixer(self, loader: WeightLoader, block: str, index: int) -> Mixer:
        return MLAAttention(self, loader, block, index)

    def feed_forward(self, loader: WeightLoader, block: str, index: int) -> FeedForward:
        name, hidden, inner = f"{block}.mlp", self.hidden_size, self.moe_intermediate_size
        kinds = self.mlp_layer_types
        if index in self.layers and (kinds[index] == "dense" if kinds else index < self.first_k_dense_replace):
            return MLP(loader, name, hidden, self.intermediate_size)

        always = None
        if self.n_shared_experts:
            always = MLP(loader, f"{name}.shared_experts", hidden, self.n_shared_experts * inner)
        routing = TopKConfig(
            self.n_routed_experts,
            self.num_experts_per_tok,
            "sigmoid",
            self.norm_topk_prob,
            scale=self.routed_scaling_factor,
            num_groups=self.n_group,
            topk_groups=self.topk_group,
        )
        return MoE(loader, name, hidden, inner, routing, always)


class DeepseekV32Config(SparseMLAConfig, DeepseekV3Config):
    max_position_embeddings: PositiveInt = 163_840
    indexer_rope_interleave: bool = False

    def mixer(self, loader: WeightLoader, block: str, index: int) -> Mixer:
        shares = index in self.layers and index not in self.indexer_layers
        return MLAAttention(self, loader, block, index, None if shares else Indexer(self, loader, block, index))
