"""Defines how kernels are declared and compiled.

A kernel is a function `(args_ptr, row_start, row_end, part, scratch)` that runs one task: a range of rows, and one
`part` of each row's work, such as a head or a tile of columns. `scratch` is the calling thread's own memory.
`args_ptr[0]` is a named tuple of pointers, ints and floats. A kernel is compiled once for each combination of pointer
types, so one source serves every dtype.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic, lower_builtin, type_callable

from pd.backends.cpu.kernel_cache import load_or_compile

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {"error_model": "numpy", "_nrt": False}  # Kernels neither raise nor allocate.


@dataclass(frozen=True)
class Pointer(Generic[T]):
    """A typed address, which kernels index and add to as in C. bfloat16 is spelled uint16, and FP8 uint8."""

    address: int
    element: np.dtype[Any]

    if TYPE_CHECKING:

        def __getitem__(self, index: int) -> T: ...
        def __setitem__(self, index: int, value: T) -> None: ...
        def __add__(self, offset: int) -> Pointer[T]: ...


Floats = Pointer[float]
Ints = Pointer[int]
Kernel = Callable[[Pointer[Any], int, int, int, Floats], None]


def inline(function: Function) -> Function:
    """Declares a helper for kernels that is inlined into each of its callers."""
    return cast(Function, _helper(function, forceinline=True))


def routine(function: Function) -> Function:
    """Declares a helper for kernels that is too large to inline everywhere."""
    return cast(Function, _helper(function, forceinline=False))


def _helper(function: Callable[..., Any], forceinline: bool) -> Any:
    wrappers = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(function, forceinline=forceinline, **wrappers, **_OPTIONS)


def primitive(define: Callable[..., Any]) -> Callable[..., Any]:
    """Declares an operation that is written in LLVM IR.

    From the arguments' types, `define` returns a signature and an emitter.
    """
    return cast(Callable[..., Any], intrinsic(define))


def define_operator(symbol: Any, operands: tuple[Any, Any], emit: Callable[..., Any]) -> None:
    """Teaches numba a binary operator whose result has the type of its left operand."""

    def typer(left: Any, right: Any) -> Any:
        return left if isinstance(left, operands[0]) and isinstance(right, operands[1]) else None

    type_callable(symbol)(lambda context: typer)
    lower_builtin(symbol, *operands)(lambda context, builder, signature, values: emit(builder, *values))


define_operator(operator.add, (types.CPointer, types.Integer), lambda builder, at, by: builder.gep(at, [by]))


@primitive
def retype(typing: Any, pointer: Any, like: Any) -> Any:
    """Casts the first pointer to the second one's element type."""
    return like(pointer, like), lambda context, builder, signature, values: builder.bitcast(values[0], values[1].type)


def encode(arguments: tuple[Any, ...]) -> np.ndarray[Any, np.dtype[np.int64]]:
    """Returns the arguments as a kernel reads them: eight bytes each."""
    words = np.empty(len(arguments), np.int64)
    for index, value in enumerate(arguments):
        if isinstance(value, float):
            words.view(np.float64)[index] = value
        else:
            words[index] = value.address if isinstance(value, Pointer) else value
    return words


def compile_kernel(kernel: Kernel, arguments: tuple[Any, ...], cache: Path) -> Any:
    """Compiles a kernel for the types of these arguments, or finds it in the cache."""
    kinds = tuple(value.element if isinstance(value, Pointer) else isinstance(value, float) for value in arguments)
    return _specialize(kernel, type(arguments), kinds, cache)


@functools.cache
def _specialize(kernel: Kernel, args_class: type, kinds: tuple[np.dtype[Any] | bool, ...], cache: Path) -> Any:
    """Compiles a kernel for one signature. Each of `kinds` is a pointer's dtype, or whether a number is a float."""
    numbers = {True: types.float64, False: types.int64}
    members = [numbers[kind] if isinstance(kind, bool) else types.CPointer(numba.from_dtype(kind)) for kind in kinds]
    fields = types.BaseTuple.from_types(members, args_class)
    index = types.int64
    signature = types.void(types.CPointer(fields), index, index, index, types.CPointer(types.float32))
    return compile_function(kernel, signature, cache)


@functools.cache
def compile_function(function: Callable[..., None], signature: Any, cache: Path) -> Any:
    """Compiles a function to a C function, which has an `address` and a `ctypes` form."""
    return load_or_compile(function, signature, _OPTIONS, cache)
