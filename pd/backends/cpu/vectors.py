"""A vector of 16 float32 lanes for numba, which LLVM maps to one, two or four registers.

The width is the same on every processor, so the order of each sum is too. Kernels never let the compiler
reorder or fuse arithmetic: each fused multiply-add is written out.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from pd.backends.cpu.jit import define_operator, inline, primitive
from pd.backends.cpu.scalars import LOG2_E

LANES = 16

Vector = Any
"""Stands for a vector in annotations. Vectors exist only in compiled code."""

WORD = ir.IntType(32)
FLOATS = ir.VectorType(ir.FloatType(), LANES)
WORDS = ir.VectorType(WORD, LANES)
PAIRED_HALVES = ir.VectorType(ir.IntType(16), 2 * LANES)
_HALVES = ir.VectorType(ir.IntType(16), LANES)
_FLOAT8_MAX = 0x43E00000  # 448, as float32


class _VectorType(types.Type):  # type: ignore[misc]
    """numba's type for a vector."""

    pass


VECTOR = _VectorType("float32x16")
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))
define_operator(operator.add, (_VectorType, _VectorType), ir.IRBuilder.fadd)
define_operator(operator.sub, (_VectorType, _VectorType), ir.IRBuilder.fsub)
define_operator(operator.mul, (_VectorType, _VectorType), ir.IRBuilder.fmul)
define_operator(operator.truediv, (_VectorType, _VectorType), ir.IRBuilder.fdiv)


# Pieces of IR, shared with the tiles.


def emit_load(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(address, kind.as_pointer()), align=1)


def emit_store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)


def emit_shuffle(builder: Any, left: Any, right: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(left, right, ir.VectorType(WORD, len(order))(order))


def emit_splat(builder: Any, scalar: Any) -> Any:
    single = builder.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, WORD(0))
    return emit_shuffle(builder, single, single, [0] * LANES)


def emit_call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def emit_fma(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    return emit_call(builder, "llvm.fma.v16f32", FLOATS, left, right, addend)


def emit_prefetch(builder: Any, address: Any, non_temporal: bool = False) -> None:
    """Emits a prefetch of a cache line. An invalid address does no harm."""
    line = builder.bitcast(address, cgutils.voidptr_t)
    read = WORD(0)
    locality = WORD(0 if non_temporal else 2)
    data = WORD(1)
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), line, read, locality, data)


def emit_half(builder: Any, pairs: Any, half: int) -> Any:
    """Widens the first or second bfloat16 of each 32-bit word to float32."""
    count = pairs.type.count
    if half == 0:
        bits = builder.shl(pairs, pairs.type([16] * count))
    else:
        bits = builder.and_(pairs, pairs.type([0xFFFF0000] * count))
    return builder.bitcast(bits, ir.VectorType(ir.FloatType(), count))


def emit_float8(builder: Any, words: Any) -> Any:
    """Widens the FP8 in each word's low byte to float32, through float16, where subnormals cost nothing extra."""
    halves = builder.trunc(words, _HALVES)
    shift = _HALVES([7] * LANES)
    sign, magnitude = (builder.and_(halves, _HALVES([mask] * LANES)) for mask in (0x80, 0x7F))
    is_nan = builder.and_(builder.add(magnitude, _HALVES([1] * LANES)), _HALVES([0x80] * LANES))
    bits = builder.shl(builder.or_(builder.add(sign, sign), builder.or_(is_nan, magnitude)), shift)
    small = builder.fpext(builder.bitcast(bits, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
    return builder.fmul(small, FLOATS([256.0] * LANES))


def emit_load_as_float32(builder: Any, address: Any, dtype: Any) -> Any:
    """Loads 16 elements from float32, bfloat16, FP8 or int8 memory, as float32."""
    numbers = emit_load(builder, address, ir.VectorType(address.type.pointee, LANES))
    if dtype == types.uint16:
        return emit_half(builder, builder.zext(numbers, WORDS), 0)
    if dtype == types.uint8:
        return emit_float8(builder, builder.zext(numbers, WORDS))
    return builder.sitofp(numbers, FLOATS) if dtype == types.int8 else numbers


def _words(value: int) -> Any:
    return WORDS([value] * LANES)


def emit_to_bfloat16(builder: Any, vector: Any) -> Any:
    """Rounds to the nearest bfloat16, ties to even."""
    bits = builder.bitcast(vector, WORDS)
    odd = builder.and_(builder.lshr(bits, _words(16)), _words(1))
    rounded = builder.lshr(builder.add(bits, builder.add(odd, _words(0x7FFF))), _words(16))
    is_nan = builder.fcmp_unordered("uno", vector, vector)
    return builder.trunc(builder.select(is_nan, _words(0x7FC0), rounded), _HALVES)


def _emit_to_float8(builder: Any, vector: Any) -> Any:
    """Rounds to the nearest E4M3, ties to even, and saturates at its largest value."""
    bits = builder.bitcast(vector, WORDS)
    magnitude = builder.and_(bits, _words(0x7FFFFFFF))
    magnitude = builder.select(builder.icmp_signed("<", magnitude, _words(_FLOAT8_MAX)), magnitude, _words(_FLOAT8_MAX))
    odd = builder.and_(builder.lshr(magnitude, _words(20)), _words(1))
    normal = builder.sub(
        builder.lshr(builder.add(magnitude, builder.add(odd, _words(0x7FFFF))), _words(20)), _words(120 << 3)
    )

    # Below 2**-6 the numbers are 2**-9 apart, as are those of float32 just above 2**14.
    small = builder.bitcast(magnitude, FLOATS)
    subnormal = builder.bitcast(builder.fadd(small, FLOATS([2.0**14] * LANES)), WORDS)
    code = builder.select(builder.fcmp_ordered("<", small, FLOATS([2.0**-6] * LANES)), subnormal, normal)
    code = builder.select(builder.fcmp_unordered("uno", vector, vector), _words(0x7F), code)
    signed = builder.or_(code, builder.and_(builder.lshr(bits, _words(24)), _words(0x80)))
    return builder.trunc(signed, ir.VectorType(ir.IntType(8), LANES))


def _emit_maximum(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _emit_reduce(builder: Any, vector: Any, combine: Callable[..., Any]) -> Any:
    """Combines a vector's lanes by halving it again and again, so the order is the same on every processor."""
    while (half := vector.type.count // 2) > 0:
        low = emit_shuffle(builder, vector, vector, list(range(half)))
        high = emit_shuffle(builder, vector, vector, list(range(half, 2 * half)))
        vector = combine(builder, low, high)
    return builder.extract_element(vector, WORD(0))


def lowered(signature: Any, emit: Callable[..., Any]) -> tuple[Any, Callable[..., Any]]:
    """Builds a primitive's definition from a signature, and a function of the IR builder and the arguments' values."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        result = emit(builder, *values)
        return context.get_dummy_value() if signature.return_type == types.void else result

    return signature, generate


# What kernels call.


@primitive
def load(typing: Any, source: Any) -> Any:
    """Loads a vector from float32, bfloat16, FP8 or int8 memory."""
    return lowered(VECTOR(source), lambda builder, address: emit_load_as_float32(builder, address, source.dtype))


@primitive
def store(typing: Any, target: Any, vector: Any) -> Any:
    """Stores a vector to float32, bfloat16 or FP8 memory, and rounds it if need be."""
    narrow = {types.uint16: emit_to_bfloat16, types.uint8: _emit_to_float8}.get(target.dtype)

    def emit(builder: Any, address: Any, value: Any) -> None:
        emit_store(builder, address, narrow(builder, value) if narrow else value)

    return lowered(types.void(target, VECTOR), emit)


@primitive
def store_int16(typing: Any, target: Any, vector: Any) -> Any:
    """Rounds a vector to integers, and stores it as int16.

    Each four elements lie as first, third, second, fourth, since the tiles take the even bytes of int8 weights first.
    """

    def emit(builder: Any, address: Any, value: Any) -> None:
        biased = builder.fadd(value, FLOATS([1.5 * 2**23] * LANES))  # This leaves the integer in the low bits.
        halves = builder.trunc(builder.bitcast(biased, WORDS), _HALVES)
        order = [first + within for first in range(0, LANES, 4) for within in (0, 2, 1, 3)]
        emit_store(builder, address, emit_shuffle(builder, halves, halves, order))

    return lowered(types.void(target, VECTOR), emit)


@primitive
def from_integers(typing: Any, vector: Any) -> Any:
    """Converts lanes that were loaded as floats, but hold int32, to float32."""
    return lowered(VECTOR(VECTOR), lambda builder, lanes: builder.sitofp(builder.bitcast(lanes, WORDS), FLOATS))


@primitive
def prefetch(typing: Any, source: Any) -> Any:
    return lowered(types.void(source), emit_prefetch)


@primitive
def splat(typing: Any, scalar: Any) -> Any:
    """Returns a vector with this value in every lane."""
    return lowered(VECTOR(types.float32), emit_splat)


@primitive
def lane_indices(typing: Any) -> Any:
    """Returns the vector 0, 1, ..., 15."""
    return lowered(VECTOR(), lambda builder: FLOATS([float(lane) for lane in range(LANES)]))


@primitive
def fma(typing: Any, left: Any, right: Any, addend: Any) -> Any:
    """Returns `left * right + addend`, rounded once."""
    return lowered(VECTOR(VECTOR, VECTOR, VECTOR), emit_fma)


@primitive
def maximum(typing: Any, left: Any, right: Any) -> Any:
    """Returns the larger value in each lane, or `right` where either is not a number."""
    return lowered(VECTOR(VECTOR, VECTOR), _emit_maximum)


@primitive
def where_less(typing: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    """Returns `then` in the lanes where `left < right`, and `otherwise` in the others."""

    def emit(builder: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", left, right), then, otherwise)

    return lowered(VECTOR(VECTOR, VECTOR, VECTOR, VECTOR), emit)


@primitive
def any_less(typing: Any, left: Any, right: Any) -> Any:
    """Returns whether `left < right` in any lane."""

    def emit(builder: Any, left: Any, right: Any) -> Any:
        mask = builder.bitcast(builder.fcmp_ordered("<", left, right), ir.IntType(LANES))
        return builder.icmp_unsigned("!=", mask, mask.type(0))

    return lowered(types.boolean(VECTOR, VECTOR), emit)


@primitive
def reduce_sum(typing: Any, vector: Any) -> Any:
    return lowered(types.float32(VECTOR), lambda builder, lanes: _emit_reduce(builder, lanes, ir.IRBuilder.fadd))


@primitive
def reduce_max(typing: Any, vector: Any) -> Any:
    return lowered(types.float32(VECTOR), lambda builder, lanes: _emit_reduce(builder, lanes, _emit_maximum))


@primitive
def _low_bits_as_exponent(typing: Any, vector: Any) -> Any:
    def emit(builder: Any, lanes: Any) -> Any:
        return builder.bitcast(builder.shl(builder.bitcast(lanes, WORDS), _words(23)), FLOATS)

    return lowered(VECTOR(VECTOR), emit)


@inline
def _one_plus_exp_of_minus(value: Vector) -> Vector:
    return splat(1.0) + small_exp(where_less(value, splat(-88.0), splat(88.0), splat(0.0) - value))


@inline
def sigmoid(value: Vector) -> Vector:
    return splat(1.0) / _one_plus_exp_of_minus(value)


@inline
def silu(value: Vector) -> Vector:
    return value / _one_plus_exp_of_minus(value)


@inline
def small_exp(power: Vector) -> Vector:
    """Returns e to a power of up to 88, with a relative error of at most 3e-7.

    The result is exactly 1 at 0. It is 0 below -80, which keeps slow subnormals out of sums.
    """
    # Adding 2**23 rounds to a whole number and leaves it, with float32's bias, in the low bits.
    rounder = splat(2.0**23 + 127)
    biased = fma(power, splat(LOG2_E), rounder)
    exponent = biased - rounder
    remainder = fma(exponent, splat(-0.693359375), power)  # ln 2 in two parts, the first with few bits
    remainder = fma(exponent, splat(2.12194440e-4), remainder)

    series = fma(splat(1 / 720), remainder, splat(1 / 120))
    series = fma(series, remainder, splat(1 / 24))
    series = fma(series, remainder, splat(1 / 6))
    series = fma(series, remainder, splat(1 / 2))
    series = fma(series, remainder, splat(1.0))
    series = fma(series, remainder, splat(1.0))
    return where_less(power, splat(-80.0), splat(0.0), series * _low_bits_as_exponent(biased))


@inline
def softmax_exp(power: Vector) -> Vector:
    """Returns what `small_exp` does in fewer instructions, with a relative error of at most 2e-7 + 2e-8 * |power|."""
    rounder = splat(2.0**23 + 127)
    biased = fma(power, splat(LOG2_E), rounder)
    remainder = fma(power, splat(LOG2_E), rounder - biased)

    # The polynomial with the least relative error against 2**remainder, from -0.5 to 0.5.
    series = fma(splat(0.00132647272), remainder, splat(0.00967151281))
    series = fma(series, remainder, splat(0.0555073374))
    series = fma(series, remainder, splat(0.240222421))
    series = fma(series, remainder, splat(0.693146978))
    series = fma(series, remainder, splat(1.0))
    return where_less(power, splat(-80.0), splat(0.0), series * _low_bits_as_exponent(biased))
