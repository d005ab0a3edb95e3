"""The cpu back end: a table of operations, each of which lies beside its kernels."""

import platform
from collections.abc import Callable, Hashable
from pathlib import Path

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pd.backends.base import Backend, Matrix
from pd.backends.cpu import attention, deltanet, experts, latent, linear, lookup, rowwise
from pd.backends.cpu.isa import Isa, has_bfloat16_dot
from pd.backends.cpu.launcher import Launcher, require_whole_vectors, with_stride
from pd.backends.cpu.packing import load_packed
from pd.backends.cpu.sampler import Sampler
from pd.backends.cpu.shelf import Shelf
from pd.backends.cpu.team import Team
from pd.core.sampling import Draw
from pd.cores import Cores
from wire.messages import Token


class CpuBackend(Launcher, Backend):
    exact = True
    caches_weights = True

    embed = lookup.embed
    store = lookup.store_heads
    inherit = lookup.inherit
    rms_norm = rowwise.rms_norm
    layer_norm = rowwise.layer_norm
    sigmoid_gate = rowwise.sigmoid_gate
    silu_gate = rowwise.silu_gate
    rotation = rowwise.rotation
    rotate = rowwise.rotate
    gated_linear = linear.gated_linear
    head_linear = linear.head_linear
    linear = linear.linear
    route = experts.route
    mix = experts.mix
    attend = attention.attend
    attend_latent = latent.attend_latent
    choose = latent.choose
    convolve = deltanet.convolve
    recur = deltanet.recur

    def __init__(
        self,
        dtype: torch.dtype,
        isa: Isa,
        cores: Cores,
        cache: Path,
        weights_folder: Path,
        *,
        int8: bool = False,
        confirm_source: Callable[[], None] = lambda: None,
    ) -> None:
        """`confirm_source` raises if the checkpoint has changed since it was hashed."""
        self._weights_dtype = torch.int8 if int8 else dtype
        pairs_bfloat16 = isa is Isa.AVX512_BF16 and self._weights_dtype is torch.bfloat16
        super().__init__(Team(cores, cache), pairs_bfloat16=pairs_bfloat16)
        self._shelf = Shelf(weights_folder, str(self._weights_dtype).removeprefix("torch."), confirm_source)
        self._sampler: Sampler | None = None
        self._sampler_place: object = None

        unit = f"{platform.machine()}-{Isa.PORTABLE}"
        if pairs_bfloat16:
            unit = isa if has_bfloat16_dot() else f"{isa}-emulated"
        dtypes = str(dtype).removeprefix("torch.") + "-int8" * int8
        self.arithmetic_id = f"cpu-numba{numba.__version__}-{unit}-{dtypes}"

    def progress(self) -> Hashable:
        return self.team.progress()

    def floats(self, read: Callable[[], Tensor | NDArray[np.float32]]) -> Tensor:
        return torch.as_tensor(read()).clone(memory_format=torch.contiguous_format)

    def stack(
        self, name: str, count: int, outputs: int, inputs: int, read: Callable[[int], Tensor], *, precise: bool = False
    ) -> Matrix:
        require_whole_vectors(f"the input of {name.split()[0]}", inputs)
        dtype = torch.float32 if precise else self._weights_dtype
        return load_packed(self._shelf, name, (count, outputs, inputs), dtype, read)

    def sample(self, logits: Tensor, draws: list[Draw], scores: Tensor | None = None) -> list[Token | None]:
        scores = logits if scores is None else scores
        rows, vocabulary = logits.shape
        place = logits.data_ptr(), logits.stride(), scores.data_ptr(), scores.stride(), vocabulary
        if place != self._sampler_place or self._sampler is None or self._sampler.rows < rows:
            self._sampler = Sampler(self.team, rows, vocabulary, with_stride(logits), with_stride(scores))
            self._sampler_place = place
        return self._sampler(draws)
