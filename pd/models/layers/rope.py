"""Rotary position embeddings: their config, and the frequencies that follow from it.

Powers and logarithms are computed in decimal, since numpy's and the C library's last bit differs between hosts.
"""

import functools
import math
from decimal import Decimal
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

_NEEDS = {
    "default": (),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": ("factor", "original_max_position_embeddings"),
}
_FOR_IMAGES = ("mrope_section", "mrope_interleaved")  # A text token has the same position on each of their axes.


class RopeConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    rope_type: Literal["default", "llama3", "yarn"] = "default"
    rope_theta: Annotated[float, Field(gt=1)] = 10_000.0
    partial_rotary_factor: Annotated[float, Field(ge=1, le=1)] = 1.0
    factor: PositiveFloat = 1.0
    original_max_position_embeddings: PositiveInt = 1

    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0

    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    truncate: bool = True
    attention_factor: PositiveFloat | None = None
    mscale: NonNegativeFloat = 0.0
    mscale_all_dim: NonNegativeFloat = 0.0

    @model_validator(mode="after")
    def _scaling_is_whole(self) -> Self:
        if missing := [name for name in _NEEDS[self.rope_type] if name not in self.model_fields_set]:
            raise ValueError(f"{self.rope_type} RoPE scaling lacks {', '.join(missing)}")
        if self.low_freq_factor >= self.high_freq_factor:
            raise ValueError("llama3 RoPE scaling needs a low_freq_factor below its high_freq_factor")
        return self

    @property
    def max_scaled_length(self) -> int:
        """The context that YaRN was set up for, which configs often leave out of max_position_embeddings."""
        return int(self.factor * self.original_max_position_embeddings) if self.rope_type == "yarn" else 0

    @property
    def cos_sin_scale(self) -> float:
        """Of the cosines and sines."""
        if self.rope_type != "yarn":
            return 1.0
        if self.attention_factor is None and self.mscale and self.mscale_all_dim:
            return self._yarn_gain(self.mscale) / self._yarn_gain(self.mscale_all_dim)
        return self.attention_factor or self._yarn_gain(1.0)

    @property
    def softmax_mscale(self) -> float:
        """What latent attention multiplies all its scores by."""
        gain = self._yarn_gain(self.mscale_all_dim)
        return 1.0 if self.rope_type == "default" else gain * gain

    def frequencies(self, size: int) -> NDArray[np.float32]:
        """Rounded to float32 at the same points as in training: far positions magnify any difference."""
        exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
        powers = [_power(self.rope_theta, exponent) for exponent in exponents.tolist()]
        plain = np.reciprocal(np.array(powers, np.float32))
        if self.rope_type == "default":
            return plain

        # Both scalings slow the waves that turn few times in the original context, and blend in the middle ones.
        kept = np.clip(self._yarn_ramp(size) if self.rope_type == "yarn" else self._llama3_ramp(plain), 0, 1)
        return np.asarray((1 - kept) * plain / self.factor + kept * plain, np.float32)

    def _llama3_ramp(self, plain: NDArray[np.float32]) -> NDArray[Any]:
        turns = self.original_max_position_embeddings / (2 * math.pi / plain)
        return (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)

    def _yarn_ramp(self, size: int) -> NDArray[Any]:
        def wave_with(turns: float) -> float:
            period = self.original_max_position_embeddings / (2 * math.pi * turns)
            return size / 2 * (_log(period) / _log(self.rope_theta))

        first, last = wave_with(self.beta_fast), wave_with(self.beta_slow)
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, size - 1)
        return 1 - (np.arange(size // 2, dtype=np.float32) - first) / (last - first or 1e-3)

    def _yarn_gain(self, strength: float) -> float:
        return 1 + 0.1 * strength * _log(max(1.0, self.factor))


@functools.cache
def _power(base: float, exponent: float) -> float:
    return float(Decimal(base) ** Decimal(exponent))


def _log(value: float) -> float:
    return float(Decimal(value).ln())


class PartialRopeConfig(RopeConfig):
    """For a family that turns only the start of each head."""

    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] = 0.25


def gather_rope(fields: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 writes one `rope_parameters`. Older configs have `rope_theta` and `rope_scaling`."""
    nested = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    if not isinstance(nested, dict):
        raise ValueError("the RoPE parameters should be an object")

    rope = {name: fields.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    rope["rope_type"] = nested.get("type")
    if fields.get("rope_scaling") and isinstance(beside := fields.get("rope_parameters"), dict):
        # A user has added a scaling to a newer config, whose base must not be lost.
        rope |= {name: beside[name] for name in ("rope_theta", "partial_rotary_factor") if name in beside}
    rope |= nested
    if nested and (original := fields.get("original_max_position_embeddings")):
        rope["original_max_position_embeddings"] = original
    return {name: value for name, value in rope.items() if value is not None and name not in ("type", *_FOR_IMAGES)}
