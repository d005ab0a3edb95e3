"""Launches Triton kernels on one device, and defines the tuples in which tensors reach them.

No operation waits for the device, and grids and allocations follow from shapes alone, so a CUDA graph can capture any
of them. Kernels never specialize on the number of tokens. A new batch size compiles something only if it selects
another of a matmul's few configurations, such as a larger tile.
A kernel's argument may be None, but a field of a tuple may not: Triton 3.6 cannot compile that.
"""

from typing import Any, NamedTuple, overload

import torch
import triton
from torch import Tensor
from triton.language.target_info import current_target

from pd.backends.cuda.choices import Choices
from pd.backends.cuda.dtypes import fp8_as_bytes

_MAX_STAGES = 8


class StridedRows(NamedTuple):
    """A kernel argument for a matrix whose rows are contiguous and lie `stride` elements apart."""

    ptr: Tensor
    stride: int


class PagedCache(NamedTuple):
    """A kernel argument for one layer's KV cache tensor, shaped [pages, heads, page tokens, head dim].

    Within a page, one head's tokens are contiguous.
    """

    ptr: Tensor
    page_stride: int
    head_stride: int


@overload
def strided_rows(tensor: Tensor) -> StridedRows: ...
@overload
def strided_rows(tensor: None) -> None: ...
def strided_rows(tensor: Tensor | None) -> StridedRows | None:
    if tensor is None:
        return None
    assert tensor.stride(1) == 1 or tensor.shape[1] == 1
    return StridedRows(tensor, tensor.stride(0))


def paged_cache(cache: Tensor) -> PagedCache:
    assert cache.stride()[2:] == (cache.shape[3], 1)
    return PagedCache(fp8_as_bytes(cache), cache.stride(0), cache.stride(1))


def ceil_div(count: int, block: int) -> int:
    return -(-count // block)


def next_power_of_2(count: int) -> int:
    """Rounds a size up to a side of a tile, which must be a power of two."""
    return 1 << (count - 1).bit_length()


class TritonLauncher:
    """Holds the device and the served dtype, allocates results, and launches kernels with batch-invariant options."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self.device = device
        self.launches = 0
        self.architecture = "interpreter"
        self.is_amd = False
        self.has_tma = False
        self.choices = Choices()
        self._shared_bytes = 0

        if device.type == "cuda" and device.index is not None:
            torch.cuda.set_device(device)  # Triton launches on the thread's current device.
        if device.type != "cpu" and (target := current_target()):
            driver = triton.runtime.driver.active
            self._shared_bytes = driver.utils.get_device_properties(driver.get_current_device())["max_shared_mem"]
            self.is_amd = target.backend == "hip"
            self.has_tma = not self.is_amd and target.arch >= 90
            self.architecture = target.arch if self.is_amd else f"sm_{target.arch}"

    @property
    def activation_dtype(self) -> torch.dtype:
        return self.dtype

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def num_stages(self, stage_bytes: int, programs_per_sm: int) -> int:
        """Returns the depth of a loop's software pipeline at which this many programs fit in an SM's shared memory."""
        if self.is_amd:
            return 2 if stage_bytes <= self._shared_bytes * 3 // 4 else 1
        return max(2, min(_MAX_STAGES, self._shared_bytes // programs_per_sm // stage_bytes))

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **named: object) -> None:
        """Launches a kernel without floating-point fusion, and on AMD with a fixed matrix instruction.

        The compiler would otherwise decide both by the tile's shape, which depends on the batch size.
        """
        pinned = {"matrix_instr_nonkdim": 16} if self.is_amd else {}
        kernel[grid](*arguments, **named, **pinned, enable_fp_fusion=False)
        self.launches += 1
