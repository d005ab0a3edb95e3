"""The backends that the operations' tests run on."""

import functools
import os
from dataclasses import dataclass, fields

import pytest
import torch
from torch.testing import assert_close

from pd.backends.base import Batch
from pd.backends.cpu.isa import Isa

FP8 = torch.float8_e4m3fn


@dataclass(frozen=True)
class Variant:
    """One backend with its dtypes."""

    dtype: torch.dtype
    cache_dtype: torch.dtype
    isa: Isa | None = None  # of the cpu backend
    device: str | None = None  # of the cuda backend

    @property
    def rounding(self):
        """The extra error from rounding the operands of attention and of the experts, as a GPU's tensor cores need."""
        return 8 * torch.finfo(self.dtype).eps if self.device and self.dtype is not torch.float32 else 0

    def afford(self, whole, *, interpreted):
        """Returns a test's size: a smaller one under Triton's interpreter, which is slow."""
        return interpreted if self.device == "cpu" else whole


_INTERPRETED = [
    pytest.mark.triton,
    pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="needs TRITON_INTERPRET=1"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # numpy's, about infinities, which a GPU accepts
]
_ON_A_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

REFERENCE = [
    pytest.param(Variant(torch.float32, torch.float32), id="reference-float32"),
    pytest.param(Variant(torch.bfloat16, FP8), id="reference-fp8"),
]
CPU = [
    pytest.param(Variant(torch.float32, torch.float32, Isa.PORTABLE), id="portable-float32"),
    pytest.param(Variant(torch.bfloat16, torch.bfloat16, Isa.PORTABLE), id="portable-bfloat16"),
    # Other hosts emulate its one instruction. That has no bearing on attention, so this variant stands for FP8.
    pytest.param(Variant(torch.bfloat16, FP8, Isa.AVX512_BF16), id="avx512-bfloat16"),
]
INTERPRETER = [  # It cannot multiply bfloat16.
    pytest.param(Variant(torch.float32, torch.float32, device="cpu"), id="triton-float32", marks=_INTERPRETED),
    pytest.param(Variant(torch.float16, FP8, device="cpu"), id="triton-float16-fp8", marks=_INTERPRETED),
]
GPU = [
    pytest.param(Variant(torch.bfloat16, torch.bfloat16, device="cuda"), id="gpu-bfloat16", marks=_ON_A_GPU),
    pytest.param(Variant(torch.bfloat16, FP8, device="cuda"), id="gpu-bfloat16-fp8", marks=_ON_A_GPU),
    pytest.param(Variant(torch.float32, torch.float32, device="cuda"), id="gpu-float32", marks=_ON_A_GPU),
]
ONE_OF_EACH = [CPU[0], INTERPRETER[0], GPU[0]]
"""For operations that are float32 in every variant."""


def assert_close_once_rounded(found, expected, atol=1e-5, rtol=1.3e-6):
    """Compares with a float32 result. The defaults are torch's, and a 16-bit result may be off by half a ULP more."""
    rounding = 0 if found.dtype is torch.float32 else torch.finfo(found.dtype).eps / 2
    assert_close(found.float(), expected, atol=atol, rtol=rtol + rounding)


def on(variants):
    return pytest.mark.parametrize("variant", variants)


class Ferry:
    """Lets a backend on another device take host tensors. Each call copies their whole storage there and back."""

    def __init__(self, ops):
        self._ops = ops

    def __getattr__(self, name):
        found = getattr(self._ops, name)
        return functools.partial(self._call, found) if callable(found) else found

    def _call(self, operation, *arguments, **named):
        storages = {}

        def to_device(tensor):
            on_host = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
            _, on_device = storages.setdefault(on_host.data_ptr(), (on_host, on_host.to(self._ops.device, copy=True)))
            view = tensor.storage_offset(), tensor.shape, tensor.stride()
            return on_device.new_empty(0, dtype=tensor.dtype).set_(on_device.untyped_storage(), *view)

        result = operation(
            *_each(to_device, arguments), **{name: _each(to_device, value) for name, value in named.items()}
        )
        for on_host, on_device in storages.values():
            on_host.copy_(on_device)
        return _each(torch.Tensor.cpu, result)


def _each(move, value):
    """Applies `move` to every tensor in an argument. Weights stay where their backend put them."""
    if isinstance(value, torch.Tensor):
        return move(value)
    if isinstance(value, Batch):
        return Batch(*(_each(move, getattr(value, field.name)) for field in fields(value)))
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(_each(move, item) for item in value)
    return value
