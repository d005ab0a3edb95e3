"""Describes the part of a stored tensor that a rank needs, and how FP8 weights are stored. It needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, ConfigDict, PositiveInt

ZERO_ROW = -1
"""Among a slice's rows, this stands for a row of zeros, which pads the slice."""

SCALE_SUFFIX = "_scale_inv"
"""An FP8 tensor's scales are stored under that tensor's name with this suffix."""


@dataclass(frozen=True)
class WeightSlice:
    """Some rows and columns of a tensor in the checkpoint."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor, as the config implies it
    rows: Sequence[int]  # in the order in which they are loaded
    columns: range | None = None  # None means all of them.
    stack_index: int | None = None  # If the tensor is a stack of matrices, the rows and columns are this one's.


class Fp8BlockConfig(BaseModel):
    """The `quantization_config` of FP8 weights with a scale for each block, as DeepSeek, Qwen and Z.ai publish them."""

    model_config = ConfigDict(frozen=True)

    quant_method: Literal["fp8"]
    fmt: Literal["e4m3"] = "e4m3"
    activation_scheme: Literal["dynamic"] = "dynamic"
    weight_block_size: tuple[PositiveInt, PositiveInt]
