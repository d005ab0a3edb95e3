"""The cuda back end: a table of operations, each of which lies beside its kernels."""

from collections.abc import Callable

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from pd.backends.base import FP8_BLOCK_WIDTH_UNIT, Backend, Fp8Weight, LinearWeight
from pd.backends.cuda import attention, deltanet, linear, rowwise, sampling
from pd.backends.cuda import mla as latent
from pd.backends.cuda import moe as experts
from pd.backends.cuda import moe as routing
from pd.backends.cuda import rope_kv as heads
from pd.backends.cuda.launcher import TritonLauncher


class CudaBackend(TritonLauncher, Backend):
    """The device is a GPU, or the cpu under Triton's interpreter, or meta where kernels are only to be compiled."""

    embed = rowwise.embed
    rms_norm = rowwise.rms_norm
    layer_norm = rowwise.layer_norm
    sigmoid_gate = rowwise.sigmoid_gate
    silu_gate = rowwise.silu_gate
    rope_cos_sin = heads.rope_cos_sin
    apply_rope = heads.apply_rope
    store_kv = heads.store_kv
    copy_branch_kv = heads.copy_branch_kv
    rope_and_store_kv = heads.rope_and_store_kv
    batched_linear = linear.batched_linear
    moe_topk = routing.moe_topk
    fused_moe = experts.fused_moe
    paged_attention = attention.paged_attention
    mla_attention = latent.mla_attention
    indexer_topk = latent.indexer_topk
    causal_conv1d = deltanet.causal_conv1d
    gated_delta_rule = deltanet.gated_delta_rule
    sample = sampling.sample

    def __init__(self, dtype: torch.dtype, device: torch.device, *, vendor_matmul: bool = False) -> None:
        super().__init__(dtype, device)
        self.exact = not vendor_matmul
        parts = "cuda", self.architecture, _compiler(), str(dtype).removeprefix("torch.")
        self.arithmetic_id = "-".join(parts) + "-vendor" * vendor_matmul

    def progress(self) -> int:
        """The host runs ahead of the device by a step at most, so it stops launching when the device stops."""
        return self.launches

    def load_floats(self, read: Callable[[], Tensor | NDArray[np.float32]]) -> Tensor:
        return torch.as_tensor(read()).to(self.device, memory_format=torch.contiguous_format, copy=True)

    def load_stack(
        self,
        name: str,
        count: int,
        outputs: int,
        inputs: int,
        read: Callable[[int], Tensor],
        *,
        keep_fp32: bool = False,
    ) -> LinearWeight:
        data = self.empty(count, outputs, inputs, dtype=torch.float32 if keep_fp32 else self.dtype)
        for index in range(count):
            data[index] = read(index)
        return LinearWeight(data, outputs, inputs)

    def load_fp8_stack(self, count: int, read: Callable[[int], Fp8Weight | None]) -> LinearWeight | None:
        first = read(0)
        if first is None or first.block_size[1] % FP8_BLOCK_WIDTH_UNIT:
            return None

        data = self.empty(count, *first.data.shape, dtype=first.data.dtype)
        scales = self.empty(count, *first.scales.shape)
        for index in range(count):
            if (member := read(index)) is None:
                return None
            data[index], scales[index] = member.data, member.scales
        return LinearWeight(data, data.shape[1], data.shape[2], scales, first.block_size)

    def capture(self, function: Callable[[int], Tensor], max_rows: int) -> Callable[[int], Tensor]:
        return function

    def host_callback(self, function: Callable[[Tensor, Tensor], None], source: Tensor, width: int) -> Tensor:
        function(source, target := self.empty(len(source), width))
        return target

    def linear(self, source: Tensor, matrix: LinearWeight, residual: Tensor | None = None) -> Tensor:
        if self.exact:
            return linear.linear(self, source, matrix, residual)
        return linear.vendor_linear(source, matrix, residual)

    def swiglu_linear(self, source: Tensor, gate: LinearWeight, up: LinearWeight) -> Tensor:
        if self.exact:
            return linear.swiglu_linear(self, source, gate, up)
        return linear.vendor_swiglu_linear(source, gate, up)


def _compiler() -> str:
    """Names Triton's version, and that of the CUDA or HIP that torch was built for."""
    toolkits = {"cuda": torch.version.cuda, "hip": torch.version.hip}
    versions = [f"{name}{version}" for name, version in toolkits.items() if version]
    return "-".join([f"triton{triton.__version__}", *versions])
