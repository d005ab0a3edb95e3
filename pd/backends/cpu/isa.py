"""Detects what this processor's vector unit offers."""

import functools
from enum import StrEnum

from numba.core.registry import cpu_target


class Isa(StrEnum):
    """The instruction set that matmuls use. The two give different bits, so it is part of the arithmetic id."""

    AVX512_BF16 = "avx512bf16"
    """Linear layers round their inputs to bfloat16 and multiply two pairs an instruction."""

    PORTABLE = "portable"
    """Fused multiply-adds in float32, on whatever vectors LLVM finds: AVX2, AVX-512 or NEON."""


@functools.cache
def _features() -> frozenset[str]:
    """Returns the processor features that numba compiles for. The kernel cache is keyed by the same values."""
    _, _, features = cpu_target.target_context.codegen().magic_tuple()
    return frozenset(name[1:] for name in features.split(",") if name.startswith("+"))


def _is_amd() -> bool:
    return "sse4a" in _features()  # Only AMD has it.


def has_bfloat16_dot() -> bool:
    return "avx512bf16" in _features()


def has_integer_dot() -> bool:
    """Returns whether the processor has AVX512-VNNI."""
    return "avx512vnni" in _features()


def has_wide_vectors() -> bool:
    """Returns whether the processor has AVX-512."""
    return "avx512f" in _features()


def prefers_non_temporal_prefetch() -> bool:
    """Returns whether data that is read once should bypass the caches. That gains a tenth on AMD's Zen 2."""
    return _is_amd()


def widening_delays_multiplies() -> bool:
    """Returns whether converting bfloat16 to float32 takes turns with the multiply-adds, as with Intel's AVX-512."""
    return has_wide_vectors() and not _is_amd()


def best_isa() -> Isa:
    return Isa.AVX512_BF16 if has_bfloat16_dot() else Isa.PORTABLE


def vector_registers() -> int:
    """Returns how many vectors of 16 lanes fit in registers. AVX2 has 16 registers of 8 lanes, and NEON 32 of 4."""
    return 32 if has_wide_vectors() else 8
