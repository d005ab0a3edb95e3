"""Holds the tuner's choices, which the matmuls look up by their shape and their number of tokens.

A choice applies only to calls that launch the very kernels which the tuner checked. So a `MatmulShape` has all that
Triton specializes them on, and a call whose tensors are laid out unlike the tuner's takes the canonical kernel.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor

from pd.backends.base import LinearWeight

Operation = Literal["linear", "swiglu_linear", "batched_linear", "fused_moe"]

_ALIGNMENT = 16
"""Triton compiles another kernel if an address or a stride is not a multiple of this."""


class TileConfig(NamedTuple):
    """The parts of a matmul's configuration that leave its order of summation alone."""

    block_m: int
    block_n: int
    num_warps: int
    max_stages: int | None = None  # A shorter pipeline than would fit leaves room for more programs on an SM.
    tma: bool = False  # whether the operands are loaded by the Tensor Memory Accelerator


class Candidate(NamedTuple):
    """One way to compute a matmul."""

    tile: TileConfig | None  # None stands for the vendor's library.
    parallel_splits: bool = False  # whether the splits along K run in one launch


VENDOR = Candidate(tile=None)


class WeightShape(NamedTuple):
    """A `LinearWeight` without its values."""

    size: tuple[int, ...]  # (matrices, out_features, in_features)
    dtype: torch.dtype
    scales_size: tuple[int, ...] | None
    block_size: tuple[int, int] | None
    fp32_output: bool

    @classmethod
    def of(cls, weight: LinearWeight) -> Self:
        scales_size = None if weight.scales is None else tuple(weight.scales.shape)
        return cls(tuple(weight.data.shape), weight.data.dtype, scales_size, weight.block_size, weight.fp32_output)


class MatmulShape(NamedTuple):
    """A call of a matmul operation, without its values and its number of tokens."""

    operation: Operation
    x_dtype: torch.dtype
    weights: tuple[WeightShape, ...]
    residual_dtype: torch.dtype | None = None
    top_k: int = 0  # for `fused_moe`

    def __str__(self) -> str:
        return f"{self.operation} {'x'.join(map(str, self.weights[0].size))}"


class Choices:
    """The candidates that replace the canonical kernels. It is empty until a tuner fills it."""

    def __init__(self) -> None:
        self._chosen: dict[MatmulShape, list[tuple[range, Candidate]]] = {}
        self._recorded: dict[MatmulShape, int] | None = None

    def add(self, shape: MatmulShape, token_counts: range, candidate: Candidate) -> None:
        """Chooses a candidate for those of these token counts that have none yet."""
        self._chosen.setdefault(shape, []).append((token_counts, candidate))

    def lookup(
        self,
        operation: Operation,
        x: Tensor,
        *weights: LinearWeight,
        residual: Tensor | None = None,
        top_k: int = 0,
    ) -> Candidate | None:
        """Returns the candidate that was chosen for a call, or None if it takes the canonical kernel."""
        if not _is_aligned(x) or (residual is not None and not _is_aligned(residual)):
            return None
        if not all(weight.data.is_contiguous() and weight.data.data_ptr() % _ALIGNMENT == 0 for weight in weights):
            return None

        residual_dtype = None if residual is None else residual.dtype
        shape = MatmulShape(operation, x.dtype, tuple(map(WeightShape.of, weights)), residual_dtype, top_k)
        num_tokens = len(x)
        if self._recorded is not None:
            self._recorded[shape] = max(num_tokens, self._recorded.get(shape, 0))
        for counts, candidate in self._chosen.get(shape, ()):
            if num_tokens in counts and (candidate != VENDOR or _starts_an_allocation(x)):
                return candidate
        return None

    def record(self, forward: Callable[[], object]) -> dict[MatmulShape, int]:
        """Runs `forward`, and returns each shape that it looked up, with the most tokens that the shape had."""
        self._recorded = {}
        try:
            forward()
            return self._recorded
        finally:
            self._recorded = None


def _starts_an_allocation(rows: Tensor) -> bool:
    """Returns whether rows lie as the tuner's do. The vendor's library picks its kernel by strides and alignment."""
    return rows.storage_offset() == 0 and rows.stride(0) == rows.shape[1]


def _is_aligned(rows: Tensor) -> bool:
    return rows.data_ptr() % _ALIGNMENT == rows.stride(0) % _ALIGNMENT == rows.shape[1] % _ALIGNMENT == 0
