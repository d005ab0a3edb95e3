"""DeepSeek-V3 and V3.2: latent attention, and experts that are routed by groups. V3.2 adds the sparse indexer."""

from typing import Literal, Self

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from pd.backends.base import Routing
from pd.errors import StartupError
from pd.models.base import NO_PREDICTOR, PredictorNames
from pd.models.layers.decoder import FeedForward, Mixer
from pd.models.layers.feed_forward import Mixture, Mlp
from pd.models.layers.latent import IndexedConfig, Indexer, LatentAttention, LatentConfig
from pd.models.loader import Loader


class DeepseekV3Config(LatentConfig):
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
        self.require_one_a_layer("mlp_layer_types", self.mlp_layer_types)
        return self

    def predictor_names(self) -> PredictorNames:
        if not self.num_nextn_predict_layers:
            raise StartupError(f"{NO_PREDICTOR}, and config.json counts none in num_nextn_predict_layers")
        block = f"model.layers.{self.num_hidden_layers}"
        return PredictorNames(block, *(f"{block}.{part}" for part in ("enorm", "hnorm", "eh_proj", "shared_head.norm")))

    def mixer(self, loader: Loader, block: str, index: int) -> Mixer:
        return LatentAttention(self, loader, block, index)

    def feed_forward(self, loader: Loader, block: str, index: int) -> FeedForward:
        name, hidden, inner = f"{block}.mlp", self.hidden_size, self.moe_intermediate_size
        kinds = self.mlp_layer_types
        if index in self.layers and (kinds[index] == "dense" if kinds else index < self.first_k_dense_replace):
            return Mlp(loader, name, hidden, self.intermediate_size)

        always = None
        if self.n_shared_experts:
            always = Mlp(loader, f"{name}.shared_experts", hidden, self.n_shared_experts * inner)
        routing = Routing(
            self.n_routed_experts,
            self.num_experts_per_tok,
            "sigmoid",
            self.norm_topk_prob,
            scale=self.routed_scaling_factor,
            groups=self.n_group,
            kept_groups=self.topk_group,
        )
        return Mixture(loader, name, hidden, inner, routing, always)


class DeepseekV32Config(IndexedConfig, DeepseekV3Config):
    max_position_embeddings: PositiveInt = 163_840
    indexer_rope_interleave: bool = False

    def mixer(self, loader: Loader, block: str, index: int) -> Mixer:
        shares = index in self.layers and index not in self.indexer_layers
        return LatentAttention(self, loader, block, index, None if shares else Indexer(self, loader, block, index))
