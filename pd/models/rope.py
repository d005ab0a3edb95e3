"""Rotary position embeddings (RoPE): their config, and the frequencies that follow from it.

Powers and logarithms are computed in decimal, since the last bit of numpy's and the C library's differs between hosts.
"""

import functools
import math
from decimal import Decimal
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

_REQUIRED_FIELDS = {
    "default": (),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": ("factor", "original_max_position_embeddings"),
}
_MROPE_FIELDS = ("mrope_section", "mrope_interleaved")  # ignored, since text has one position on all of their axes


class RopeConfig(BaseModel):
    """The RoPE parameters of a config: plain, or with Llama 3's or YaRN's scaling."""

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
    def _check_scaling(self) -> Self:
        if missing := [name for name in _REQUIRED_FIELDS[self.rope_type] if name not in self.model_fields_set]:
            raise ValueError(f"{self.rope_type} RoPE scaling lacks {', '.join(missing)}")
        if self.low_freq_factor >= self.high_freq_factor:
            raise ValueError("llama3 RoPE scaling needs a low_freq_factor below its high_freq_factor")
        return self

    @property
    def max_scaled_length(self) -> int:
        """The context length that YaRN was set up for, or 0 without YaRN.

        Configs often leave max_position_embeddings at the shorter, original length.
        """
        return int(self.factor * self.original_max_position_embeddings) if self.rope_type == "yarn" else 0

    @property
    def cos_sin_scale(self) -> float:
        """The factor by which YaRN multiplies the cosines and sines."""
        if self.rope_type != "yarn":
            return 1.0
        if self.attention_factor is None and self.mscale and self.mscale_all_dim:
            return self._yarn_mscale(self.mscale) / self._yarn_mscale(self.mscale_all_dim)
        return self.attention_factor or self._yarn_mscale(1.0)

    @property
    def softmax_mscale(self) -> float:
        """The factor by which MLA multiplies its softmax scale when RoPE is scaled."""
        mscale = self._yarn_mscale(self.mscale_all_dim)
        return 1.0 if self.rope_type == "default" else mscale * mscale

    def frequencies(self, size: int) -> NDArray[np.float32]:
        """Returns the `size // 2` inverse frequencies.

        They are rounded to float32 at the same points as in training, since far positions magnify any difference.
        """
        exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
        powers = [_power(self.rope_theta, exponent) for exponent in exponents.tolist()]
        unscaled = np.reciprocal(np.array(powers, np.float32))
        if self.rope_type == "default":
            return unscaled

        # Both scalings divide the low frequencies by the factor, keep the high ones, and blend those in between.
        ramp = np.clip(self._yarn_ramp(size) if self.rope_type == "yarn" else self._llama3_ramp(unscaled), 0, 1)
        return np.asarray((1 - ramp) * unscaled / self.factor + ramp * unscaled, np.float32)

    def _llama3_ramp(self, unscaled: NDArray[np.float32]) -> NDArray[Any]:
        """Returns how much of each frequency stays unscaled, before that is clipped to [0, 1]."""
        rotations = self.original_max_position_embeddings / (2 * math.pi / unscaled)
        return (rotations - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)

    def _yarn_ramp(self, size: int) -> NDArray[Any]:
        """Returns how much of each frequency stays unscaled, before that is clipped to [0, 1]."""

        def correction_dim(rotations: float) -> float:
            """Returns the index of the frequency that makes this many rotations in the original context."""
            period = self.original_max_position_embeddings / (2 * math.pi * rotations)
            return size / 2 * (_log(period) / _log(self.rope_theta))

        low = correction_dim(self.beta_fast)
        high = correction_dim(self.beta_slow)
        if self.truncate:
            low = math.floor(low)
            high = math.ceil(high)
        low = max(low, 0)
        high = min(high, size - 1)
        return 1 - (np.arange(size // 2, dtype=np.float32) - low) / (high - low or 1e-3)

    def _yarn_mscale(self, mscale: float) -> float:
        return 1 + 0.1 * mscale * _log(max(1.0, self.factor))


@functools.cache
def _power(base: float, exponent: float) -> float:
    return float(Decimal(base) ** Decimal(exponent))


def _log(value: float) -> float:
    return float(Decimal(value).ln())


class PartialRopeConfig(RopeConfig):
    """The RoPE parameters of a family that rotates only the start of each head."""

    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] = 0.25


def gather_rope(fields: dict[str, Any]) -> dict[str, Any]:
    """Collects a config's RoPE parameters into one dict for RopeConfig.

    transformers 5 writes one `rope_parameters`. Older configs have `rope_theta` and `rope_scaling`.
    """
    nested = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    if not isinstance(nested, dict):
        raise ValueError("the RoPE parameters should be an object")

    rope = {name: fields.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    rope["rope_type"] = nested.get("type")
    parameters = fields.get("rope_parameters")
    if fields.get("rope_scaling") and isinstance(parameters, dict):
        # A user has added `rope_scaling` to a newer config. The base values in `rope_parameters` must not be lost.
        rope |= {name: parameters[name] for name in ("rope_theta", "partial_rotary_factor") if name in parameters}
    rope |= nested
    if nested and fields.get("original_max_position_embeddings"):
        rope["original_max_position_embeddings"] = fields["original_max_position_embeddings"]
    return {name: value for name, value in rope.items() if value is not None and name not in ("type", *_MROPE_FIELDS)}
