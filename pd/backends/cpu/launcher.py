"""Turns kernel calls into work: run at once, or recorded into programs that each step replays."""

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
    torch.bfloat16: np.dtype(np.uint16),
    torch.float8_e4m3fn: np.dtype(np.uint8),
    torch.int8: np.dtype(np.int8),
    torch.int16: np.dtype(np.int16),
    torch.int32: np.dtype(np.int32),
}

Stage = Callable[[int], None]
"""A part of a recording, for this many rows."""


def pointer(tensor: Tensor | None, dtype_if_none: torch.dtype = torch.float32) -> Pointer[Any]:
    if tensor is None:
        return Pointer(0, _ELEMENTS[dtype_if_none])
    assert tensor.stride(-1) == 1 or tensor.shape[-1] == 1
    return Pointer(tensor.data_ptr(), _ELEMENTS[tensor.dtype])


def with_stride(tensor: Tensor | None, dtype_if_none: torch.dtype = torch.float32) -> tuple[Pointer[Any], int]:
    return pointer(tensor, dtype_if_none), 0 if tensor is None else tensor.stride(0)


def require_whole_vectors(what: str, *widths: int) -> None:
    for width in widths:
        if width % LANES != 0:
            raise StartupError(
                f"{what} is {width} wide, and the cpu back end needs a multiple of {LANES}; try --backend reference"
            )


class _GraphCapture:
    """Calls, and their activations' memory. A dead activation's memory serves a later one, as in any run."""

    def __init__(self, max_rows: int) -> None:
        self.max_rows = max_rows
        self.calls: list[KernelCall | Stage] = []
        self.memory: list[object] = []
        self._free: defaultdict[int, list[Any]] = defaultdict(list)

    def allocate(self, floats: int) -> Tensor:
        free = self._free[floats]
        if not free:
            free.append(aligned_zeros(1, floats))
            self.memory.append(free[-1])

        buffer = free.pop()
        lent = buffer[0, :floats]
        weakref.finalize(lent, free.append, buffer)
        return torch.from_numpy(lent)


class CpuKernelLauncher:
    def __init__(self, thread_pool: KernelThreadPool, *, uses_bfloat16_dot: bool) -> None:
        self.thread_pool = thread_pool
        self.uses_bfloat16_dot = uses_bfloat16_dot  # whether bfloat16 weights want their inputs in bfloat16 too
        self._recording: _GraphCapture | None = None

    def capture(self, function: Callable[[int], Tensor], max_rows: int) -> Callable[[int], Tensor]:
        recording = self._recording = _GraphCapture(max_rows)
        try:
            result = function(max_rows)
        finally:
            self._recording = None

        stages: list[Stage] = []
        for are_kernels, run in groupby(recording.calls, key=lambda call: isinstance(call, KernelCall)):
            calls: list[Any] = list(run)
            if are_kernels:
                calls = [
                    functools.partial(
                        self.thread_pool.run, KernelGraph(calls, self.thread_pool.cache, (function, recording.memory))
                    )
                ]
            stages += calls
        first_rows = functools.lru_cache(maxsize=64)(lambda rows: result[:rows])

        def replay(rows: int) -> Tensor:
            assert rows <= max_rows
            for stage in stages:
                stage(rows)
            return first_rows(rows)

        return replay

    def host_callback(self, function: Callable[[Tensor, Tensor], None], source: Tensor, width: int) -> Tensor:
        target = self.empty(len(source), width)
        if self._recording is None:
            function(source, target)
        else:
            first, second = _unowned(source), _unowned(target)
            self._recording.calls.append(lambda rows: function(first[:rows], second[:rows]))
        return target

    def empty(self, rows: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        if self._recording is None:
            return torch.empty(rows, width, dtype=dtype)
        return self._recording.allocate(rows * width * dtype.itemsize // 4).view(dtype).view(rows, width)

    def launch(self, call: KernelCall, rows: int) -> None:
        """In a recording, `rows` is a multiple of the batch's."""
        if self._recording is None:
            self.thread_pool.run(KernelGraph([call], self.thread_pool.cache), rows)
        else:
            self._recording.calls.append(replace(call, fanout=rows // self._recording.max_rows))


def _unowned(matrix: Tensor) -> Tensor:
    """The same float32 memory, in a tensor that does not keep the recording from lending it again."""
    rows, width = matrix.shape
    floats = ctypes.c_float * ((rows - 1) * matrix.stride(0) + width)
    return torch.frombuffer(floats.from_address(matrix.data_ptr()), dtype=torch.float32).as_strided(
        matrix.shape, matrix.stride()
    )
