"""What the engine needs of a model family. Reading a config needs no torch, so routers can do it too."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, Protocol

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PositiveInt

from wire.layout import Plane

if TYPE_CHECKING:
    from torch import Tensor

    from pd.backends.base import Batch
    from pd.models.loader import Loader

Dtype = Literal["bfloat16", "float32"]
DTYPE_BYTES: dict[Dtype, int] = {"bfloat16": 2, "float32": 4}

Cache = Callable[[str, int], "Tensor"]
"""From a plane's name and a layer to its view of the pool: [pages, heads, page tokens, head size]."""


class Model(Protocol):
    def forward(self, batch: Batch, cache: Cache, *, only_cache: bool = False) -> Tensor:
        """Fills the cache, and returns each row's hidden state. With `only_cache` the result means nothing."""

    def logits(self, hidden: Tensor) -> Tensor: ...


class ModelConfig(BaseModel, ABC):
    """The fields of config.json that bear on the arithmetic. One that pd cannot honour fails validation."""

    model_config = ConfigDict(frozen=True, protected_namespaces=())

    model_type: str
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    max_position_embeddings: PositiveInt = 2048
    stored_dtype: str | None = Field(default=None, validation_alias=AliasChoices("dtype", "torch_dtype"))
    quantization_config: None = None

    @abstractmethod
    def planes(self, dtype: Dtype) -> tuple[Plane, ...]: ...

    @abstractmethod
    def parameter_count(self) -> int: ...

    @abstractmethod
    def build(self, loader: Loader) -> Model: ...

    def served_dtype(self, setting: Dtype | Literal["auto"]) -> Dtype:
        if setting != "auto":
            return setting
        return "float32" if self.stored_dtype == "float32" else "bfloat16"

    def digest(self) -> str:
        """Equal for configs that mean the same, however they are spelled."""
        return hashlib.sha256(self.model_dump_json(exclude={"stored_dtype"}).encode()).hexdigest()[:16]
