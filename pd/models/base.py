"""Declares what the engine needs of a model family. Parsing a config needs no torch, so routers can do it too."""

from __future__ import annotations

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, model_validator

from pd.checkpoint.slices import Fp8BlockConfig
from pd.errors import StartupError
from pd.models.loader import WeightCounter, WeightLoader
from pd.models.parallel import TPGroup
from pd.models.rope import RopeConfig, gather_rope
from wire.kv.layout import Per, Plane

if TYPE_CHECKING:
    from torch import Tensor

    from pd.backends.base import Batch

Dtype = Literal["bfloat16", "float32"]
CacheDtype = Dtype | Literal["float8_e4m3fn"]
DTYPE_BYTES: dict[CacheDtype, int] = {"float8_e4m3fn": 1, "bfloat16": 2, "float32": 4}
MAX_LAYERS = 1024

PlainLayerTypes = tuple[Literal["full_attention", "sliding_attention", "chunked_attention"], ...]
_WINDOW_FIELDS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
"""Maps a layer's type to the config field that holds its window."""

CacheLookup = Callable[[str, int], "Tensor"]
"""A function that returns one layer's part of a named plane.

That is [pages, heads, page tokens, head size] for KV, and [slots, heads, size] for recurrent state.
"""

QueryHook = Callable[[int, "Tensor"], None]
"""A function that each grouped-query attention layer calls with its index and its queries after RoPE."""

MTP_PLANE = "mtp {}"
"""The multi-token-prediction (MTP) layer has planes of its own, so a layout shows whether a node has that layer."""

NO_MTP_LAYER = "--speculate mtp needs a checkpoint with a multi-token-prediction layer"


class MTPModuleNames(NamedTuple):
    """The names that a checkpoint gives to the modules of its MTP layer."""

    layer: str
    token_norm: str
    hidden_norm: str
    eh_proj: str
    final_norm: str


def plane_of(name: str, layers: Sequence[int], dtype: CacheDtype, heads: int, size: int, per: Per = "token") -> Plane:
    """Describes a cache plane whose heads have `size` elements each."""
    return Plane(
        name=name, layers=tuple(layers), dtype=dtype, heads=heads, head_bytes=size * DTYPE_BYTES[dtype], per=per
    )


class CausalLM(Protocol):
    """One rank's shard of a loaded model."""

    def forward(
        self, batch: Batch, cache: CacheLookup, *, kv_only: bool = False, query_hook: QueryHook | None = None
    ) -> Tensor:
        """Writes the batch's KV, and returns each token's hidden state, in the backend's `activation_dtype`.

        With `kv_only` the result's values are undefined.
        """

    def forward_mtp(self, batch: Batch, cache: CacheLookup, hidden_states: Tensor, *, kv_only: bool = False) -> Tensor:
        """Runs the MTP layer as `forward` runs the model. A row's inputs are a hidden state and the token after it.

        A row has the position of its hidden state, and its result stands for the hidden state of the next position.
        """

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Returns [tokens, vocabulary] in float32, complete on every rank."""


class ModelConfig(BaseModel, ABC):
    """The fields of config.json that affect the arithmetic. A value that pd cannot honour fails validation."""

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

    # transformers, vLLM or SGLang would act on these, so any value but the neutral one is rejected.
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
    def _check_windows_cover_context(self) -> Self:
        for layer_type, name in _WINDOW_FIELDS.items():
            window = getattr(self, name)
            if window is not None and window < self.context:
                raise ValueError(
                    f"{name} = {window} is not supported: it is less than the context of {self.context:,} tokens, "
                    "and pd attends to all of them; lower max_position_embeddings to the window to serve that many"
                )
            if window is None and layer_type in (self.layer_types or ()):
                raise ValueError(f"layer_types has {layer_type!r}, which is not supported")
        return self

    @property
    def layers(self) -> range:
        """The indices of the decoder layers. An MTP layer has the next index."""
        return range(self.num_hidden_layers)

    @property
    def context(self) -> int:
        """The longest sequence that the model supports, in tokens."""
        return max(self.max_position_embeddings, self.rope.max_scaled_length)

    @abstractmethod
    def planes(self, dtype: CacheDtype) -> tuple[Plane, ...]:
        """Describes the model's KV cache in this dtype, and its recurrent state if it has any."""

    @property
    def has_two_formulas(self) -> bool:
        """Whether a layer computes a prompt's token with other rounding than a generated one."""
        return False

    @abstractmethod
    def build(self, loader: WeightLoader, *, with_mtp: bool = False) -> CausalLM:
        """Loads one rank's shard of the model, with its MTP layer if `with_mtp` is set."""

    def mtp_module_names(self) -> MTPModuleNames:
        """Returns where the checkpoint keeps its MTP layer. Raises StartupError if it has none that pd can run."""
        raise StartupError(f"{NO_MTP_LAYER}, and pd knows of none for {self.model_type}; try --speculate ngram")

    def mtp_planes(self, dtype: CacheDtype) -> tuple[Plane, ...]:
        """Describes the KV cache of the MTP layer, which has the same kind of attention as the model."""
        return tuple(
            plane.model_copy(update={"name": MTP_PLANE.format(plane.name), "layers": (self.num_hidden_layers,)})
            for plane in self.planes(dtype)
            if plane.per == "token"
        )

    def count_weights(self, tp_size: int = 1, *, with_mtp: bool = False) -> WeightCounter:
        """Counts the weights of the last rank's shard, which is the largest, by building it without any weights.

        Raises StartupError if the model cannot be sharded over this many ranks.
        """
        counter = WeightCounter(TPGroup(tp_size - 1, tp_size))
        self.build(counter.loader, with_mtp=with_mtp)
        return counter

    def served_dtype(self, setting: Dtype | Literal["auto"]) -> Dtype:
        """Resolves the --dtype setting. `auto` means bfloat16, unless the checkpoint is in float32."""
        if setting != "auto":
            return setting
        return "float32" if self.stored_dtype == "float32" else "bfloat16"

    def digest(self) -> str:
        """Returns a hash of the parsed fields. Aliases, key order and explicit defaults do not affect it."""
        # Defaults are left out, so that a new field changes no existing digest.
        fields = self.model_dump(exclude={"stored_dtype"}, exclude_defaults=True)
        return hashlib.sha256(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()).hexdigest()[:16]
