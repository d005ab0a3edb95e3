"""exp, log, sine and cosine in float64, from additions, multiplications and divisions alone.

The C library's functions differ in their last bit between its versions and between processors, which would let two
hosts with one arithmetic id disagree. These are within a few units of float64's last place, and the same everywhere.
"""

import math

import numpy as np

from pd.backends.cpu.jit import inline, routine

LOG2_E = 1.4426950408889634

# Each constant is the sum of its parts. All but the last have few bits, so that their multiples are exact.
_LN_2 = (0.6931471803691238, 1.9082149292705877e-10)
_HALF_PI = (1.570796325802803, 9.920935184482005e-10, 6.123233995736766e-17)

# Taylor coefficients, from the highest power down.
_EXP = tuple(1 / math.factorial(power) for power in range(14, -1, -1))
_COS = tuple((-1) ** term / math.factorial(2 * term) for term in range(9, -1, -1))
_SIN = tuple((-1) ** term / math.factorial(2 * term + 1) for term in range(9, -1, -1))
_ATANH = tuple(1 / (2 * term + 1) for term in range(17, -1, -1))

_EXPONENT_BIAS = 1023
_MANTISSA_BITS = 52
_EXP_LIMIT = 708.0


@inline
def _polynomial(coefficients: tuple[float, ...], value: float) -> float:
    """Evaluates a polynomial by Horner's rule."""
    result = 0.0
    for coefficient in coefficients:
        result = result * value + coefficient
    return result


@inline
def _power_of_two(exponent: int) -> float:
    return float(np.int64((exponent + _EXPONENT_BIAS) << _MANTISSA_BITS).view(np.float64))


@routine
def exp(power: float) -> float:
    """Returns e to this power, or 0 or infinity for a power beyond 708 either way."""
    if power < -_EXP_LIMIT:
        return 0.0
    if not power <= _EXP_LIMIT:
        return power + math.inf  # NaN stays NaN.
    exponent = math.floor(power * LOG2_E + 0.5)
    remainder = power - exponent * _LN_2[0] - exponent * _LN_2[1]
    return _polynomial(_EXP, remainder) * _power_of_two(exponent)


@routine
def log1p(value: float) -> float:
    """Returns log(1 + value), for a value from 0 to 1."""
    ratio = value / (2 + value)
    return 2 * ratio * _polynomial(_ATANH, ratio * ratio)


@routine
def log(value: float) -> float:
    """Returns the logarithm of a finite value of at least 1, and NaN for any other."""
    if not 1 <= value < math.inf:
        return math.nan
    exponent = int(np.float64(value).view(np.int64) >> _MANTISSA_BITS) - _EXPONENT_BIAS
    return exponent * _LN_2[0] + (log1p(value / _power_of_two(exponent) - 1) + exponent * _LN_2[1])


@inline
def cos_and_sin(angle: float) -> tuple[float, float]:
    """Returns the cosine and the sine of an angle of up to 2**26."""
    quadrant = math.floor(angle * (2 / math.pi) + 0.5)
    remainder = angle - quadrant * _HALF_PI[0] - quadrant * _HALF_PI[1] - quadrant * _HALF_PI[2]
    cos = _polynomial(_COS, remainder * remainder)
    sin = _polynomial(_SIN, remainder * remainder) * remainder
    if quadrant & 1:
        cos, sin = -sin, cos
    if quadrant & 2:
        return -cos, -sin
    return cos, sin
