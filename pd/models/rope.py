"""Rotary position embeddings: their config, and the frequencies that follow from it."""

import math
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, model_validator


class Rope(BaseModel):
    model_config = ConfigDict(frozen=True)

    rope_type: Literal["default", "llama3"] = "default"
    rope_theta: PositiveFloat = 10_000.0
    partial_rotary_factor: Literal[1] = 1
    factor: PositiveFloat | None = None
    low_freq_factor: PositiveFloat | None = None
    high_freq_factor: PositiveFloat | None = None
    original_max_position_embeddings: PositiveInt | None = None

    @model_validator(mode="after")
    def _scaling_is_whole(self) -> Self:
        if self.rope_type == "llama3":
            if missing := [name for name, value in self if value is None]:
                raise ValueError(f"llama3 RoPE scaling lacks {', '.join(missing)}")
            if (self.low_freq_factor or 0) >= (self.high_freq_factor or 0):
                raise ValueError("llama3 RoPE scaling needs a low_freq_factor below its high_freq_factor")
        return self

    def frequencies(self, head_size: int) -> NDArray[np.float32]:
        """Rounded to float32 at the same points as in training: far positions magnify any difference."""
        exponents = np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size)
        plain = np.reciprocal((self.rope_theta ** exponents.astype(np.float64)).astype(np.float32))
        if self.rope_type == "default":
            return plain

        # Llama 3 slows the waves that turn few times in the original context, and blends in the middle ones.
        factor, low, high = self.factor, self.low_freq_factor, self.high_freq_factor
        assert factor and low and high and self.original_max_position_embeddings
        turns = self.original_max_position_embeddings / (2 * math.pi / plain)
        kept = np.clip((turns - low) / (high - low), 0, 1)
        return np.asarray((1 - kept) * plain / factor + kept * plain, np.float32)


def gather_rope(fields: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 writes one `rope_parameters`. Older configs have `rope_theta` and `rope_scaling`."""
    nested = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    if not isinstance(nested, dict):
        raise ValueError("the RoPE parameters should be an object")

    rope = {name: fields[name] for name in ("rope_theta", "partial_rotary_factor") if fields.get(name) is not None}
    if "type" in nested:
        rope["rope_type"] = nested["type"]
    return rope | nested
