"""Names the part of a stored tensor that a rank needs, and how 8-bit weights are stored. This needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, ConfigDict, PositiveInt

ZERO_ROW = -1
"""Among a cut's rows, one of zeros."""

SCALE_SUFFIX = "_scale_inv"
"""After an FP8 tensor's name, it names that tensor's scales."""


@dataclass(frozen=True)
class WeightSlice:
    name: str
    shape: tuple[int, ...]  # of the whole tensor, as the config implies it
    rows: Sequence[int]
    columns: range | None = None
    stack_index: int | None = None  # If the tensor is a stack of matrices, the rows and columns are this one's.


class Fp8BlockConfig(BaseModel):
    """FP8 weights with a scale for each block, as DeepSeek, Qwen and Z.ai publish them."""

    model_config = ConfigDict(frozen=True)

    quant_method: Literal["fp8"]
    fmt: Literal["e4m3"] = "e4m3"
    activation_scheme: Literal["dynamic"] = "dynamic"
    weight_block_size: tuple[PositiveInt, PositiveInt]
