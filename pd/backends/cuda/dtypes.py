"""Loads, stores and multiplies each dtype inside a kernel. FP8 reaches kernels as bytes, which every target has."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

TRITON_DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
"""The dtypes in which `dot` can multiply."""

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def fp8_as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8) if tensor.dtype is torch.float8_e4m3fn else tensor


@triton.jit
def load_as(ptrs: tl.tensor, mask: tl.tensor, DTYPE: tl.constexpr = tl.float32) -> tl.tensor:
    """Loads a tile and converts it to DTYPE. Bytes are decoded as FP8, and masked elements are zero.

    Loading an operand of `dot` in the dtype of that product spares it a detour through registers.
    """
    stored = tl.load(ptrs, mask=mask, other=0)
    if stored.dtype == tl.uint8:
        if cuda_capability_geq(8, 9):
            stored = stored.to(tl.float8e4nv, bitcast=True)
        else:
            # Read as a float16, the shifted bits are 1/256 of the FP8 value, also for subnormals.
            bits = (stored.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
            bits = tl.where((stored & 0x7F) == 0x7F, 0x7E00, bits).to(tl.int16)  # NaN
            stored = bits.to(tl.float16, bitcast=True) * 256
    return stored.to(DTYPE)


@triton.jit
def store_rounded(ptrs: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Stores float32 values in the pointers' dtype, rounded to nearest with ties to even. FP8 saturates."""
    if ptrs.dtype.element_ty == tl.uint8:
        values = _encode_fp8(values)
    tl.store(ptrs, values.to(ptrs.dtype.element_ty), mask=mask)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Returns `acc + a @ b`, with both operands rounded to DTYPE. `acc` is float32, or None."""
    a = a.to(DTYPE)
    b = b.to(DTYPE)
    if _INTERPRETED:
        # numpy's order of summation depends on the place in the tile, and a GPU's does not. float64 hides that.
        result = tl.dot(a.to(tl.float64), b.to(tl.float64), out_dtype=tl.float64).to(tl.float32)
        result = result if acc is None else acc + result
    else:
        result = tl.dot(a, b, acc, input_precision="ieee")
    return result


@triton.jit
def _encode_fp8(values: tl.tensor) -> tl.tensor:
    """Returns the E4M3 bit patterns of float32 values."""
    bits = values.to(tl.int32, bitcast=True)
    magnitude = tl.minimum(bits & 0x7FFFFFFF, 0x43E00000)  # 448, the largest FP8 value
    normal = ((magnitude + 0x7FFFF + ((magnitude >> 20) & 1)) >> 20) - ((127 - 7) << 3)

    # Near 2**14, float32 has a step of 2**-9, as FP8's subnormals do, so the addition rounds to that step.
    subnormal = (magnitude.to(tl.float32, bitcast=True) + 2.0**14).to(tl.int32, bitcast=True) & 0xF
    codes = tl.where(magnitude < (127 - 6) << 23, subnormal, normal)
    return tl.where(values != values, 0x7F, codes) | ((bits >> 24) & 0x80)
