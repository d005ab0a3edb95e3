"""The cpu back end: a table of operations, each of which lies beside its kernels."""

import platform
from collections.abc import Callable, Hashable
from pathlib import Path

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pd.backends.base import Backend, LinearWeight
from pd.backends.cpu import attention, deltanet, linear, rowwise
from pd.backends.cpu import embedding_kv as lookup
from pd.backends.cpu import mla as latent
from pd.backends.cpu import moe as experts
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
    exact = True
    caches_weights = True

    embed = lookup.embed
    store_kv = lookup.store_kv
    copy_branch_kv = lookup.copy_branch_kv
    rms_norm = rowwise.rms_norm
    layer_norm = rowwise.layer_norm
    sigmoid_gate = rowwise.sigmoid_gate
    silu_gate = rowwise.silu_gate
    rope_cos_sin = rowwise.rope_cos_sin
    apply_rope = rowwise.apply_rope
    swiglu_linear = linear.swiglu_linear
    batched_linear = linear.batched_linear
    linear = linear.linear
    moe_topk = experts.moe_topk
    fused_moe = experts.fused_moe
    paged_attention = attention.paged_attention
    mla_attention = latent.mla_attention
    indexer_topk = latent.indexer_topk
    causal_conv1d = deltanet.causal_conv1d
    gated_delta_rule = deltanet.gated_delta_rule

    def __init__(
        self,
        dtype: torch.dtype,
        isa: Isa,
        cores: CoreAllocation,
        cache: Path,
        weights_folder: Path,
        *,
        int8: bool = False,
        confirm_source: Callable[[], None] = lambda: None,
    ) -> None:
        """`confirm_source` raises if the checkpoint has changed since it was hashed."""
        self._weights_dtype = torch.int8 if int8 else dtype
        uses_bfloat16_dot = isa is Isa.AVX512_BF16 and self._weights_dtype is torch.bfloat16
        super().__init__(KernelThreadPool(cores, cache), uses_bfloat16_dot=uses_bfloat16_dot)
        self._shelf = PackedWeightCache(weights_folder, str(self._weights_dtype).removeprefix("torch."), confirm_source)
        self._sampler: CpuSampler | None = None
        self._sampler_place: object = None

        unit = f"{platform.machine()}-{Isa.PORTABLE}"
        if uses_bfloat16_dot:
            unit = isa if has_bfloat16_dot() else f"{isa}-emulated"
        dtypes = str(dtype).removeprefix("torch.") + "-int8" * int8
        self.arithmetic_id = f"cpu-numba{numba.__version__}-{unit}-{dtypes}"

    def progress(self) -> Hashable:
        return self.thread_pool.progress()

    def load_floats(self, read: Callable[[], Tensor | NDArray[np.float32]]) -> Tensor:
        return torch.as_tensor(read()).clone(memory_format=torch.contiguous_format)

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
        require_whole_vectors(f"the input of {name.split()[0]}", inputs)
        dtype = torch.float32 if keep_fp32 else self._weights_dtype
        return load_packed(self._shelf, name, (count, outputs, inputs), dtype, read)

    def sample(self, logits: Tensor, draws: list[RowSampling], scores: Tensor | None = None) -> list[Token | None]:
        scores = logits if scores is None else scores
        rows, vocabulary = logits.shape
        place = logits.data_ptr(), logits.stride(), scores.data_ptr(), scores.stride(), vocabulary
        if place != self._sampler_place or self._sampler is None or self._sampler.rows < rows:
            self._sampler = CpuSampler(self.thread_pool, rows, vocabulary, with_stride(logits), with_stride(scores))
            self._sampler_place = place
        return self._sampler(draws)
