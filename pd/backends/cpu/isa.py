"""What this processor's vector unit offers."""

import functools
from enum import StrEnum

from numba.core.registry import cpu_target


class Isa(StrEnum):
    AVX512_BF16 = "avx512bf16"
    """Linear layers round their inputs to bfloat16 and multiply two pairs an instruction."""

    PORTABLE = "portable"
    """Fused multiply-adds in float32, on whatever vectors LLVM finds: AVX2, AVX-512 or NEON."""


@functools.cache
def _features() -> frozenset[str]:
    """The features that numba compiles for. Its cache is keyed by the same values."""
    _, _, features = cpu_target.target_context.codegen().magic_tuple()
    return frozenset(name[1:] for name in features.split(",") if name.startswith("+"))


def has_bfloat16_dot() -> bool:
    return "avx512bf16" in _features()


def best_isa() -> Isa:
    return Isa.AVX512_BF16 if has_bfloat16_dot() else Isa.PORTABLE


def accumulator_budget() -> int:
    """How many 16-lane sums fit in registers, beside a tile's operands."""
    if "avx512f" in _features():
        return 24  # of 32 registers with 16 lanes
    return 6  # AVX2 has 16 registers with 8 lanes, and NEON has 32 with 4
