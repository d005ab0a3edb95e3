"""The cpu backend's class, which binds each operation to the function that stands beside its kernel."""

import platform
from collections.abc import Callable, Hashable
from pathlib import Path

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pd.backends.base import Backend, LinearWeight
from pd.backends.cpu import attention, deltanet, dense_mla, embedding_kv, indexer, linear, logits, mla, moe, rowwise
from pd.backends.cpu.isa import Isa, has_bfloat16_dot
from pd.backends.cpu.launcher import CpuKernelLauncher, require_whole_vectors, with_stride
from pd.backends.cpu.packing import load_packed
from pd.backends.cpu.sampler import CpuSampler
from pd.backends.cpu.thread_pool import KernelThreadPool
from pd.backends.cpu.weight_cache import PackedWeightCache
from pd.core.sampling import RowSampling
from pd.runtime.cpu_sharing import CoreAllocation
from wire.messages import Token


class CpuBackend(CpuKernelLauncher, Backend):
    """The batch-invariant backend for CPUs. `Backend` documents each operation.

    Compiled kernels are kept under `cache`, and packed weights in `weights_directory`. `confirm_source` must raise
    if the checkpoint has changed since it was hashed.
    """

    exact = True
    caches_weights = True

    embed = embedding_kv.embed
    store_kv = embedding_kv.store_kv
    copy_branch_kv = embedding_kv.copy_branch_kv
    rms_norm = rowwise.rms_norm
    add_rms_norm = rowwise.add_rms_norm
    layer_norm = rowwise.layer_norm
    sigmoid_gate = rowwise.sigmoid_gate
    silu_gate = rowwise.silu_gate
    rope_cos_sin = rowwise.rope_cos_sin
    apply_rope = rowwise.apply_rope
    swiglu_linear = linear.swiglu_linear
    batched_linear = linear.batched_linear
    linear = linear.linear  # This hides the module from the rest of the class's body.
    moe_topk = moe.moe_topk
    fused_moe = moe.fused_moe
    paged_attention = attention.paged_attention
    mla_attention = mla.mla_attention
    dense_mla_attention = dense_mla.dense_mla_attention
    indexer_topk = indexer.indexer_topk
    causal_conv1d = deltanet.causal_conv1d
    gated_delta_rule = deltanet.gated_delta_rule
    apply_penalties = logits.apply_penalties
    apply_token_bitmask = logits.apply_token_bitmask

    def __init__(
        self,
        dtype: torch.dtype,
        isa: Isa,
        cores: CoreAllocation,
        cache: Path,
        weights_directory: Path,
        *,
        int8: bool = False,
        confirm_source: Callable[[], None] = lambda: None,
    ) -> None:
        self._weights_dtype = torch.int8 if int8 else dtype
        uses_bfloat16_dot = isa is Isa.AVX512_BF16 and self._weights_dtype is torch.bfloat16
        super().__init__(KernelThreadPool(cores, cache), uses_bfloat16_dot=uses_bfloat16_dot)
        weights_name = str(self._weights_dtype).removeprefix("torch.")
        self._weight_cache = PackedWeightCache(weights_directory, weights_name, confirm_source)
        self._sampler: CpuSampler | None = None
        self._sampler_inputs: object = None  # the addresses and strides that the sampler was built for

        instructions = f"{platform.machine()}-{Isa.PORTABLE}"
        if uses_bfloat16_dot:
            instructions = isa if has_bfloat16_dot() else f"{isa}-emulated"
        dtypes = str(dtype).removeprefix("torch.") + "-int8" * int8
        self.arithmetic_id = f"cpu-numba{numba.__version__}-{instructions}-{dtypes}"

    def progress(self) -> Hashable:
        return self.thread_pool.progress()

    def load_floats(self, read: Callable[[], Tensor | NDArray[np.float32]]) -> Tensor:
        return torch.as_tensor(read()).clone(memory_format=torch.contiguous_format)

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
        require_whole_vectors(f"the input of {name.split()[0]}", in_features)
        dtype = torch.float32 if keep_fp32 else self._weights_dtype
        return load_packed(self._weight_cache, name, (count, out_features, in_features), dtype, read)

    def sample(
        self, logits: Tensor, params: list[RowSampling], processed_logits: Tensor | None = None
    ) -> list[Token | None]:
        processed = logits if processed_logits is None else processed_logits
        rows, vocab_size = logits.shape
        inputs = logits.data_ptr(), logits.stride(), processed.data_ptr(), processed.stride(), vocab_size
        if inputs != self._sampler_inputs or self._sampler is None or self._sampler.rows < rows:
            self._sampler = CpuSampler(self.thread_pool, rows, vocab_size, with_stride(logits), with_stride(processed))
            self._sampler_inputs = inputs
        return self._sampler(params)
