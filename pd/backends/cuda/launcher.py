"""Launches kernels on one device, and says how tensors come to them.

No operation waits for the device, and grids and allocations follow from shapes alone, so a graph can capture any.
Counts of rows are never specialized on, so a kernel is not compiled anew for each.
A kernel's argument may be None, but a field of a tuple may not: Triton 3.6 cannot compile that.
"""

from typing import Any, NamedTuple, overload

import torch
import triton
from torch import Tensor
from triton.language.target_info import current_target

from pd.backends.cuda.dtypes import fp8_as_bytes

_MOST_STAGES = 8


class StridedRows(NamedTuple):
    start: Tensor
    stride: int


class PagedCache(NamedTuple):
    """A plane of the cache. Within a page, a head's tokens follow each other without gaps."""

    start: Tensor
    stride: int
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
    """The sides of a tile are powers of two."""
    return 1 << (count - 1).bit_length()


class TritonLauncher:
    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self.device = device
        self.launches = 0
        self.architecture = "interpreter"
        self._shared_bytes = 0
        self._amd = False

        if device.type == "cuda" and device.index is not None:
            torch.cuda.set_device(device)  # Triton launches on the thread's current device.
        if device.type != "cpu" and (target := current_target()):
            driver = triton.runtime.driver.active
            self._shared_bytes = driver.utils.get_device_properties(driver.get_current_device())["max_shared_mem"]
            self._amd = target.backend == "hip"
            self.architecture = target.arch if self._amd else f"sm_{target.arch}"

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def stages(self, stage_bytes: int, programs: int) -> int:
        """How deep a loop's loads may run ahead, if so many programs are to share a multiprocessor's memory."""
        if self._amd:
            return 2 if stage_bytes <= self._shared_bytes * 3 // 4 else 1
        return max(2, min(_MOST_STAGES, self._shared_bytes // programs // stage_bytes))

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **named: object) -> None:
        """Left to itself, the compiler would fuse roundings, and on AMD pick the matrix instruction, by the tile."""
        pinned = {"matrix_instr_nonkdim": 16} if self._amd else {}
        kernel[grid](*arguments, **named, **pinned, enable_fp_fusion=False)
        self.launches += 1
