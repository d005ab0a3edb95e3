"""Launches kernel calls: either at once, or by capturing them into graphs that each step replays."""

import ctypes
import functools
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pd.backends.cpu.jit import Pointer
from pd.backends.cpu.kernel_graph import KernelCall, KernelGraph, aligned_zeros
from pd.backends.cpu.thread_pool import KernelThreadPool
from pd.backends.cpu.vectors import LANES
from pd.errors import StartupError

_ELEMENTS: dict[torch.dtype, np.dtype[Any]] = {
    torch.float32: np.dtype(np.float32),
    torch.float64: np.dtype(np.float64),
    torch.uint8: np.dtype(np.uint8),
    torch.bfloat16: np.dtype(np.uint16),
    torch.float8_e4m3fn: np.dtype(np.uint8),
    torch.int8: np.dtype(np.int8),
    torch.int16: np.dtype(np.int16),
    torch.int32: np.dtype(np.int32),
}

_Segment = Callable[[int], None]
"""Runs one part of a captured function for this many rows: a graph of kernels, or a host callback."""


def pointer(tensor: Tensor | None, dtype_if_none: torch.dtype = torch.float32) -> Pointer[Any]:
    """Returns a tensor's address as a kernel argument, or a typed null pointer for None."""
    if tensor is None:
        return Pointer(0, _ELEMENTS[dtype_if_none])
    assert tensor.stride(-1) == 1 or tensor.shape[-1] == 1
    return Pointer(tensor.data_ptr(), _ELEMENTS[tensor.dtype])


def with_stride(tensor: Tensor | None, dtype_if_none: torch.dtype = torch.float32) -> tuple[Pointer[Any], int]:
    """Returns a tensor's pointer and the stride of its first dimension, in elements."""
    return pointer(tensor, dtype_if_none), 0 if tensor is None else tensor.stride(0)


def require_whole_vectors(what: str, *widths: int) -> None:
    """Raises StartupError unless each width is a multiple of the vector width. Kernels have no loop for a remainder."""
    for width in widths:
        if width % LANES != 0:
            raise StartupError(
                f"{what} is {width} wide, and the cpu backend needs a multiple of {LANES}; try --backend reference"
            )


class _GraphCapture:
    """The calls that have been captured so far, and the memory of their activations.

    When Python drops an activation, its buffer serves a later one of the same size, as it would in a direct run.
    """

    def __init__(self, max_rows: int) -> None:
        self.max_rows = max_rows
        self.calls: list[KernelCall | _Segment] = []
        self.buffers: list[object] = []
        self._free_by_size: defaultdict[int, list[Any]] = defaultdict(list)

    def allocate(self, floats: int) -> Tensor:
        free = self._free_by_size[floats]
        if not free:
            free.append(aligned_zeros(1, floats))
            self.buffers.append(free[-1])

        buffer = free.pop()
        view = buffer[0, :floats]
        weakref.finalize(view, free.append, buffer)
        return torch.from_numpy(view)


class CpuKernelLauncher:
    """The part of the cpu backend that operations are written against: they allocate with `empty`, and `launch`."""

    def __init__(self, thread_pool: KernelThreadPool, *, uses_bfloat16_dot: bool) -> None:
        self.thread_pool = thread_pool
        self.uses_bfloat16_dot = uses_bfloat16_dot  # If so, bfloat16 weights need their inputs in bfloat16 too.
        self._capture: _GraphCapture | None = None

    def capture(self, function: Callable[[int], Tensor], max_rows: int) -> Callable[[int], Tensor]:
        """Calls the function once for `max_rows` without running any kernel. The graphs serve any smaller batch."""
        capture = _GraphCapture(max_rows)
        self._capture = capture
        try:
            result = function(max_rows)
        finally:
            self._capture = None

        segments: list[_Segment] = []
        for are_kernels, group in groupby(capture.calls, key=lambda call: isinstance(call, KernelCall)):
            calls: list[Any] = list(group)
            if are_kernels:
                graph = KernelGraph(calls, self.thread_pool.cache, keep_alive=(function, capture.buffers))
                segments.append(functools.partial(self.thread_pool.run, graph))
            else:
                segments += calls
        first_rows = functools.lru_cache(maxsize=64)(lambda rows: result[:rows])

        def replay(rows: int) -> Tensor:
            assert rows <= max_rows
            for segment in segments:
                segment(rows)
            return first_rows(rows)

        return replay

    def host_callback(self, function: Callable[[Tensor, Tensor], None], x: Tensor, width: int) -> Tensor:
        out = self.empty(len(x), width)
        if self._capture is None:
            function(x, out)
        else:
            x_alias = _unowned(x)
            out_alias = _unowned(out)
            self._capture.calls.append(lambda rows: function(x_alias[:rows], out_alias[:rows]))
        return out

    def empty(self, rows: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Allocates an activation, from the capture's memory if a capture is under way."""
        if self._capture is None:
            return torch.empty(rows, width, dtype=dtype)
        return self._capture.allocate(rows * width * dtype.itemsize // 4).view(dtype).view(rows, width)

    def launch(self, call: KernelCall, rows: int) -> None:
        """Runs the call, or captures it. In a capture, `rows` must be a multiple of the batch's rows."""
        if self._capture is None:
            self.thread_pool.run(KernelGraph([call], self.thread_pool.cache), rows)
        else:
            self._capture.calls.append(replace(call, fanout=rows // self._capture.max_rows))


def _unowned(x: Tensor) -> Tensor:
    """Returns the same float32 memory, in a tensor that does not keep the capture from reusing it."""
    rows, width = x.shape
    floats = ctypes.c_float * ((rows - 1) * x.stride(0) + width)
    flat = torch.frombuffer(floats.from_address(x.data_ptr()), dtype=torch.float32)
    return flat.as_strided(x.shape, x.stride())
