"""Binds each operation of `Backend` to the host function that lies beside its kernels, and loads weights."""

from collections.abc import Callable

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from pd.backends.base import FP8_BLOCK_WIDTH_UNIT, Backend, Fp8Weight, LinearWeight
from pd.backends.cuda import (
    attention,
    deltanet,
    dense_mla,
    indexer,
    linear,
    logits,
    mla,
    moe,
    rope_kv,
    rowwise,
    sampling,
)
from pd.backends.cuda.launcher import TritonLauncher


class CudaBackend(TritonLauncher, Backend):
    """The backend whose operations are Triton kernels.

    Its device is a GPU, the CPU under Triton's interpreter, or the meta device if the kernels are only to be compiled.
    With `vendor_matmul`, dense linear layers use the vendor's BLAS instead, which is not batch-invariant.
    """

    embed = rowwise.embed
    rms_norm = rowwise.rms_norm
    add_rms_norm = rowwise.add_rms_norm
    layer_norm = rowwise.layer_norm
    sigmoid_gate = rowwise.sigmoid_gate
    silu_gate = rowwise.silu_gate
    batched_linear = linear.batched_linear
    moe_topk = moe.moe_topk
    fused_moe = moe.fused_moe
    rope_cos_sin = rope_kv.rope_cos_sin
    apply_rope = rope_kv.apply_rope
    store_kv = rope_kv.store_kv
    copy_branch_kv = rope_kv.copy_branch_kv
    rope_and_store_kv = rope_kv.rope_and_store_kv
    paged_attention = attention.paged_attention
    mla_attention = mla.mla_attention
    dense_mla_attention = dense_mla.dense_mla_attention
    indexer_topk = indexer.indexer_topk
    causal_conv1d = deltanet.causal_conv1d
    gated_delta_rule = deltanet.gated_delta_rule
    apply_penalties = logits.apply_penalties
    apply_token_bitmask = logits.apply_token_bitmask
    sample = sampling.sample

    def __init__(self, dtype: torch.dtype, device: torch.device, *, vendor_matmul: bool = False) -> None:
        super().__init__(dtype, device)
        self.exact = not vendor_matmul
        parts = ["cuda", self.architecture, _toolchain(), str(dtype).removeprefix("torch.")]
        if vendor_matmul:
            parts.append("vendor")
        self.arithmetic_id = "-".join(parts)

    def progress(self) -> int:
        """Returns the number of `launch` calls and graph replays so far.

        The host is at most one step ahead of the device, so the count stops rising if the device hangs.
        """
        return self.launches

    def load_floats(self, read: Callable[[], Tensor | NDArray[np.float32]]) -> Tensor:
        return torch.as_tensor(read()).to(self.device, memory_format=torch.contiguous_format, copy=True)

    def load_stack(
        self,
        name: str,
        count: int,
        out_features: int,
        in_features: int,
        read: Callable[[int], Tensor],
        *,
        keep_fp32: bool = False,
    ) -> LinearWeight:
        data = self.empty(count, out_features, in_features, dtype=torch.float32 if keep_fp32 else self.dtype)
        for index in range(count):
            data[index] = read(index)
        return LinearWeight(data, out_features, in_features)

    def load_fp8_stack(self, count: int, read: Callable[[int], Fp8Weight | None]) -> LinearWeight | None:
        first = read(0)
        if first is None or first.block_size[1] % FP8_BLOCK_WIDTH_UNIT:
            return None

        data = self.empty(count, *first.data.shape, dtype=first.data.dtype)
        scales = self.empty(count, *first.scales.shape)
        for index in range(count):
            matrix = read(index)
            if matrix is None:
                return None
            data[index] = matrix.data
            scales[index] = matrix.scales
        return LinearWeight(data, data.shape[1], data.shape[2], scales, first.block_size)

    def capture(self, function: Callable[[int], Tensor], max_rows: int) -> Callable[[int], Tensor]:
        """Returns the function unchanged. `GpuDevice.capture` is what captures CUDA graphs."""
        return function

    def host_callback(self, function: Callable[[Tensor, Tensor], None], x: Tensor, width: int) -> Tensor:
        out = self.empty(len(x), width)
        function(x, out)
        return out

    def linear(self, x: Tensor, weight: LinearWeight, residual: Tensor | None = None) -> Tensor:
        if self.exact:
            return linear.linear(self, x, weight, residual)
        return linear.vendor_linear(x, weight, residual)

    def swiglu_linear(self, x: Tensor, gate: LinearWeight, up: LinearWeight) -> Tensor:
        if self.exact:
            return linear.swiglu_linear(self, x, gate, up)
        return linear.vendor_swiglu_linear(x, gate, up)


def _toolchain() -> str:
    """Returns the version of Triton, and that of the CUDA or HIP that torch was built for."""
    toolkits = {"cuda": torch.version.cuda, "hip": torch.version.hip}
    versions = [f"{name}{version}" for name, version in toolkits.items() if version]
    return "-".join([f"triton{triton.__version__}", *versions])
