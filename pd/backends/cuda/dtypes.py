"""How kernels read, write and multiply numbers of each dtype. FP8 comes to them as bytes, which every target has."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
"""For `dot`."""

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def fp8_as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8) if tensor.dtype is torch.float8_e4m3fn else tensor


@triton.jit
def load_as(pointers: tl.tensor, mask: tl.tensor, dtype: tl.constexpr = tl.float32) -> tl.tensor:
    """Zero where the mask is false. Asking for a product's dtype spares its operand a detour through registers."""
    stored = tl.load(pointers, mask=mask, other=0)
    if stored.dtype == tl.uint8:
        if cuda_capability_geq(8, 9):
            stored = stored.to(tl.float8e4nv, bitcast=True)
        else:
            # In a float16's place, these bits stand for a 256th of their value, also if it is subnormal.
            bits = (stored.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
            bits = tl.where((stored & 0x7F) == 0x7F, 0x7E00, bits).to(tl.int16)
            stored = bits.to(tl.float16, bitcast=True) * 256
    return stored.to(dtype)


@triton.jit
def store_rounded(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Rounds float32 values to the nearest, and ties to even. FP8 saturates."""
    if pointers.dtype.element_ty == tl.uint8:
        values = _fp8_codes(values)
    tl.store(pointers, values.to(pointers.dtype.element_ty), mask=mask)


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, accumulator: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """accumulator + left @ right, with both factors rounded to the dtype. The accumulator is float32, or None."""
    left, right = left.to(dtype), right.to(dtype)
    if _INTERPRETED:
        # numpy orders a sum by its place in the tile, which a GPU does not. In float64 that leaves no trace.
        total = tl.dot(left.to(tl.float64), right.to(tl.float64), out_dtype=tl.float64).to(tl.float32)
        total = total if accumulator is None else accumulator + total
    else:
        total = tl.dot(left, right, accumulator, input_precision="ieee")
    return total


@triton.jit
def _fp8_codes(values: tl.tensor) -> tl.tensor:
    bits = values.to(tl.int32, bitcast=True)
    size = tl.minimum(bits & 0x7FFFFFFF, 0x43E00000)  # 448, the largest
    normal = ((size + 0x7FFFF + ((size >> 20) & 1)) >> 20) - ((127 - 7) << 3)

    # Beside 2**14, float32 has the subnormals' step of 2**-9, so the addition rounds to it.
    subnormal = (size.to(tl.float32, bitcast=True) + 2.0**14).to(tl.int32, bitcast=True) & 0xF
    codes = tl.where(size < (127 - 6) << 23, subnormal, normal)
    return tl.where(values != values, 0x7F, codes) | ((bits >> 24) & 0x80)
