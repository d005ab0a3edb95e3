"""What the engine needs of a model family. Reading a config needs no torch, so routers can do it too."""

from __future__ import annotations

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, model_validator

from pd.checkpoint.slices import Fp8BlockConfig
from pd.errors import StartupError
from pd.models.layers.rope import RopeConfig, gather_rope
from pd.models.loader import WeightCounter, WeightLoader
from pd.models.parallel import TPGroup
from wire.kv.layout import Per, Plane

if TYPE_CHECKING:
    from torch import Tensor

    from pd.backends.base import Batch

Dtype = Literal["bfloat16", "float32"]
CacheDtype = Dtype | Literal["float8_e4m3fn"]
DTYPE_BYTES: dict[CacheDtype, int] = {"float8_e4m3fn": 1, "bfloat16": 2, "float32": 4}
MAX_LAYERS = 1024

PlainLayerTypes = tuple[Literal["full_attention", "sliding_attention", "chunked_attention"], ...]
_WINDOWS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
"""From a layer's type to the field that has its window."""

CacheLookup = Callable[[str, int], "Tensor"]
"""From a plane's name and a layer to [pages, heads, page tokens, head size], or for a state [slots, heads, size]."""

QueryHook = Callable[[int, "Tensor"], None]
"""It is shown each plain attention layer's number, and its rotated queries."""


MTP_PLANE = "mtp {}"
"""The multi-token-prediction layer has planes of its own, so that a layout says whether a node has that layer."""

NO_MTP_LAYER = "--speculate mtp needs a checkpoint with a multi-token-prediction layer"


class MTPModuleNames(NamedTuple):
    """Of that layer's modules."""

    layer: str
    token_norm: str
    hidden_norm: str
    eh_proj: str
    final_norm: str


def plane_of(name: str, layers: Sequence[int], dtype: CacheDtype, heads: int, size: int, per: Per = "token") -> Plane:
    return Plane(
        name=name, layers=tuple(layers), dtype=dtype, heads=heads, head_bytes=size * DTYPE_BYTES[dtype], per=per
    )


class CausalLM(Protocol):
    def forward(
        self, batch: Batch, cache: CacheLookup, *, kv_only: bool = False, query_hook: QueryHook | None = None
    ) -> Tensor:
        """Fills the cache, and returns each row's hidden state. With `kv_only` the result means nothing."""

    def forward_mtp(self, batch: Batch, cache: CacheLookup, hidden: Tensor, *, kv_only: bool = False) -> Tensor:
        """Likewise for the multi-token-prediction layer, whose row is a hidden state and the token that follows it.

        A row has that state's position, and its result stands for the next position's state.
        """

    def compute_logits(self, hidden: Tensor) -> Tensor: ...


class ModelConfig(BaseModel, ABC):
    """The fields of config.json that bear on the arithmetic. One that pd cannot honour fails validation."""

    model_config = ConfigDict(frozen=True, protected_namespaces=(), allow_inf_nan=False)

    model_type: str
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    num_hidden_layers: PositiveInt = Field(le=MAX_LAYERS)
    num_nextn_predict_layers: NonNegativeInt | None = Field(
        default=None, validation_alias=AliasChoices("num_nextn_predict_layers", "num_mtp_layers")
    )
    max_position_embeddings: PositiveInt = 2048
    rope: RopeConfig
    stored_dtype: str | None = Field(default=None, validation_alias=AliasChoices("dtype", "torch_dtype"))
    quantization_config: Fp8BlockConfig | None = None

    # transformers, vLLM or SGLang would act on these.
    is_causal: Literal[True] = True
    per_layer_config: None = None
    llama_4_scaling: None = None
    rswa_window: None = None
    layer_scale: Literal[False] = False
    swiglu_limit: None = None
    attn_logit_softcapping: None = None
    final_logit_softcapping: None = None
    logit_scale: Literal[1] | None = None
    kv_sharing_modes: None = None
    configuration_files: None = None
    transformers_weights: None = None

    # These are accepted only where they change nothing, so they stay out of the digest.
    sliding_window: int | None = Field(default=None, exclude=True)
    attention_chunk_size: int | None = Field(default=None, exclude=True)
    layer_types: tuple[str, ...] | None = Field(default=None, exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _gather_rope(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return fields | {"rope": gather_rope(fields)}

    @model_validator(mode="after")
    def _attention_sees_the_whole_context(self) -> Self:
        for kind, name in _WINDOWS.items():
            window = getattr(self, name)
            if window is not None and window < self.context:
                raise ValueError(
                    f"{name} = {window} is not supported: it is less than the context of {self.context:,} tokens, "
                    "and pd attends to all of them; lower max_position_embeddings to the window to serve that many"
                )
            if window is None and kind in (self.layer_types or ()):
                raise ValueError(f"layer_types has {kind!r}, which is not supported")
        return self

    @property
    def layers(self) -> range:
        return range(self.num_hidden_layers)

    @property
    def context(self) -> int:
        return max(self.max_position_embeddings, self.rope.max_scaled_length)

    @abstractmethod
    def planes(self, dtype: CacheDtype) -> tuple[Plane, ...]: ...

    @abstractmethod
    def build(self, loader: WeightLoader, *, with_mtp: bool = False) -> CausalLM:
        """`predicts`: with the multi-token-prediction layer."""

    def mtp_module_names(self) -> MTPModuleNames:
        raise StartupError(f"{NO_MTP_LAYER}, and pd knows of none for {self.model_type}; try --speculate ngram")

    def mtp_planes(self, dtype: CacheDtype) -> tuple[Plane, ...]:
        """That layer comes after the last, and has attention of the model's own kind."""
        return tuple(
            plane.model_copy(update={"name": MTP_PLANE.format(plane.name), "layers": (self.num_hidden_layers,)})
            for plane in self.planes(dtype)
            if plane.per == "token"
        )

    def count_weights(self, ranks: int = 1, *, with_mtp: bool = False) -> WeightCounter:
        """Builds the last rank's share, which is the largest, without weights. It fails if they cannot be shared so."""
        census = WeightCounter(TPGroup(ranks - 1, ranks))
        self.build(census.loader, with_mtp=with_mtp)
        return census

    def parameter_count(self) -> int:
        return self.count_weights().parameters

    def served_dtype(self, setting: Dtype | Literal["auto"]) -> Dtype:
        if setting != "auto":
            return setting
        return "float32" if self.stored_dtype == "float32" else "bfloat16"

    def digest(self) -> str:
        """Equal for configs that mean the same, however they are spelled."""
        fields = self.model_dump(exclude={"stored_dtype"}, exclude_defaults=True)  # A new option then changes none.
        return hashlib.sha256(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()).hexdigest()[:16]
