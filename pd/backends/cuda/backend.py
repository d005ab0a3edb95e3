"""The cuda back end: a table of operations, each of which lies beside its kernels."""

from collections.abc import Callable

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from pd.backends.base import BLOCK_WIDTH_UNIT, Backend, Matrix, Scaled
from pd.backends.cuda import attention, deltanet, experts, heads, latent, linear, routing, rowwise, sampling
from pd.backends.cuda.launcher import Launcher


class CudaBackend(Launcher, Backend):
    """The device is a GPU, or the cpu under Triton's interpreter, or meta where kernels are only to be compiled."""

    embed = rowwise.embed
    rms_norm = rowwise.rms_norm
    layer_norm = rowwise.layer_norm
    sigmoid_gate = rowwise.sigmoid_gate
    silu_gate = rowwise.silu_gate
    rotation = heads.rotation
    rotate = heads.rotate
    store = heads.store
    inherit = heads.inherit
    rotate_and_store = heads.rotate_and_store
    head_linear = linear.head_linear
    route = routing.route
    mix = experts.mix
    attend = attention.attend
    attend_latent = latent.attend_latent
    choose = latent.choose
    convolve = deltanet.convolve
    recur = deltanet.recur
    sample = sampling.sample

    def __init__(self, dtype: torch.dtype, device: torch.device, *, vendor_matmul: bool = False) -> None:
        super().__init__(dtype, device)
        self.exact = not vendor_matmul
        parts = "cuda", self.architecture, _compiler(), str(dtype).removeprefix("torch.")
        self.arithmetic_id = "-".join(parts) + "-vendor" * vendor_matmul

    def progress(self) -> int:
        """The host runs ahead of the device by a step at most, so it stops launching when the device stops."""
        return self.launches

    def floats(self, read: Callable[[], Tensor | NDArray[np.float32]]) -> Tensor:
        return torch.as_tensor(read()).to(self.device, memory_format=torch.contiguous_format, copy=True)

    def stack(
        self, name: str, count: int, outputs: int, inputs: int, read: Callable[[int], Tensor], *, precise: bool = False
    ) -> Matrix:
        data = self.empty(count, outputs, inputs, dtype=torch.float32 if precise else self.dtype)
        for index in range(count):
            data[index] = read(index)
        return Matrix(data, outputs, inputs)

    def scaled_stack(self, count: int, read: Callable[[int], Scaled | None]) -> Matrix | None:
        first = read(0)
        if first is None or first.block[1] % BLOCK_WIDTH_UNIT:
            return None

        data = self.empty(count, *first.numbers.shape, dtype=first.numbers.dtype)
        scales = self.empty(count, *first.scales.shape)
        for index in range(count):
            if (member := read(index)) is None:
                return None
            data[index], scales[index] = member.numbers, member.scales
        return Matrix(data, data.shape[1], data.shape[2], scales, first.block)

    def record(self, function: Callable[[int], Tensor], max_rows: int) -> Callable[[int], Tensor]:
        return function

    def outside(self, function: Callable[[Tensor, Tensor], None], source: Tensor, width: int) -> Tensor:
        function(source, target := self.empty(len(source), width))
        return target

    def linear(self, source: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        if self.exact:
            return linear.linear(self, source, matrix, residual)
        return linear.vendor_linear(source, matrix, residual)

    def gated_linear(self, source: Tensor, gate: Matrix, up: Matrix) -> Tensor:
        if self.exact:
            return linear.gated_linear(self, source, gate, up)
        return linear.vendor_gated_linear(source, gate, up)


def _compiler() -> str:
    """Names Triton's version, and that of the CUDA or HIP that torch was built for."""
    toolkits = {"cuda": torch.version.cuda, "hip": torch.version.hip}
    versions = [f"{name}{version}" for name, version in toolkits.items() if version]
    return "-".join([f"triton{triton.__version__}", *versions])
