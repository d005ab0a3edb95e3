"""DeepSeek-V3 and V3.2: MLA, and experts that are routed by groups. V3.2 adds the indexer of sparse attention."""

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
    """DeepSeek-V3, whose first layers have an MLP and whose other layers have an MoE with shared experts."""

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
    def _check_mlp_layer_types(self) -> Self:
        self.require_one_per_layer("mlp_layer_types", self.mlp_layer_types)
        return self

    def mtp_module_names(self) -> MTPModuleNames:
        if not self.num_nextn_predict_layers:
            raise StartupError(f"{NO_MTP_LAYER}, and config.json counts none in num_nextn_predict_layers")
        layer = f"model.layers.{self.num_hidden_layers}"
        return MTPModuleNames(
            layer=layer,
            token_norm=f"{layer}.enorm",
            hidden_norm=f"{layer}.hnorm",
            eh_proj=f"{layer}.eh_proj",
            final_norm=f"{layer}.shared_head.norm",
        )

    def mixer(self, loader: WeightLoader, prefix: str, index: int) -> Mixer:
        return MLAAttention(self, loader, prefix, index)

    def feed_forward(self, loader: WeightLoader, prefix: str, index: int) -> FeedForward:
        prefix = f"{prefix}.mlp"
        if self._is_dense(index):
            return MLP(loader, prefix, self.hidden_size, self.intermediate_size)

        shared_experts = None
        if self.n_shared_experts:
            shared_size = self.n_shared_experts * self.moe_intermediate_size
            shared_experts = MLP(loader, f"{prefix}.shared_experts", self.hidden_size, shared_size)
        topk_config = TopKConfig(
            num_experts=self.n_routed_experts,
            top_k=self.num_experts_per_tok,
            scoring_func="sigmoid",
            renormalize=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
            num_groups=self.n_group,
            topk_groups=self.topk_group,
        )
        return MoE(loader, prefix, self.hidden_size, self.moe_intermediate_size, topk_config, shared_experts)

    def _is_dense(self, index: int) -> bool:
        if index not in self.layers:  # The MTP layer always has an MoE.
            return False
        if self.mlp_layer_types:
            return self.mlp_layer_types[index] == "dense"
        return index < self.first_k_dense_replace


class DeepseekV32Config(SparseMLAConfig, DeepseekV3Config):
    """DeepSeek-V3.2, in which each token attends only to the positions that an indexer selects."""

    max_position_embeddings: PositiveInt = 163_840
    indexer_rope_interleave: bool = False

    def mixer(self, loader: WeightLoader, prefix: str, index: int) -> Mixer:
        is_mtp_layer = index not in self.layers
        indexer = Indexer(self, loader, prefix, index) if is_mtp_layer or index in self.indexer_layers else None
        return MLAAttention(self, loader, prefix, index, indexer)
