"""The Llama architecture: Llama 2 and 3, and SmolLM2."""

from pydantic import Field, PositiveInt

from pd.models.base import PlainLayerTypes
from pd.models.layers.attention import Attention, AttentionConfig
from pd.models.layers.decoder import FeedForward, Mixer
from pd.models.layers.mlp import MLP
from pd.models.loader import WeightLoader


class LlamaConfig(AttentionConfig):
    """Llama, in which every layer has grouped-query attention and a SwiGLU MLP."""

    intermediate_size: PositiveInt
    layer_types: PlainLayerTypes | None = Field(default=None, exclude=True)

    def mixer(self, loader: WeightLoader, prefix: str, index: int) -> Mixer:
        return Attention(self, loader, prefix, index)

    def feed_forward(self, loader: WeightLoader, prefix: str, index: int) -> FeedForward:
        return MLP(loader, f"{prefix}.mlp", self.hidden_size, self.intermediate_size)
