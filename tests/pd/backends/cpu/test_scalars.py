import math
import random
import re
from pathlib import Path

import numba
import pytest

import pd.backends.cpu
from pd.backends.cpu.scalars import cos_and_sin, exp, log, log1p


@numba.njit
def evaluate(power, fraction, large, angle):
    return exp(power), log1p(fraction), log(large), cos_and_sin(angle)


def test_the_functions_are_as_exact_as_the_c_library():
    numbers = random.Random(0)
    for _ in range(3000):
        power, fraction = numbers.uniform(-700, 700), numbers.random() ** 8
        large, angle = 2 ** numbers.uniform(0, 20), 2 ** numbers.uniform(-20, 26)
        *results, wave = evaluate(power, fraction, large, angle)
        expected = [math.exp(power), math.log1p(fraction), math.log(large)]
        assert results == pytest.approx(expected, rel=1e-15, abs=0)
        assert wave == pytest.approx((math.cos(angle), math.sin(angle)), rel=0, abs=4e-16)


def test_the_ends_of_their_ranges():
    assert evaluate(0.0, 0.0, 1.0, 0.0) == (1, 0, 0, (1, 0))
    powers = [-math.inf, -1e30, 1e30, math.inf]
    assert [evaluate(power, 0.0, 1.0, 0.0)[0] for power in powers] == [0, 0, math.inf, math.inf]
    assert all(map(math.isnan, evaluate(math.nan, math.nan, math.nan, 0.0)[:3]))


def test_no_kernel_calls_a_function_whose_last_bit_depends_on_the_host():
    inexact = re.compile(r"\b(?:math|np)\.(?:exp|log|pow|sin|cos|tan|erf)\w*")
    sources = Path(pd.backends.cpu.__file__).parent.glob("*.py")
    assert [call for path in sources for call in inexact.findall(path.read_text())] == []
