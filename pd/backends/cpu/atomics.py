"""The primitives that compiled code needs to work with other threads. The atomic ones are sequentially consistent."""

from typing import Any

from llvmlite import ir
from numba import types

from pd.backends.cpu.jit import primitive
from pd.backends.cpu.vectors import WORD, emit_call, lowered


@primitive
def fetch_add(typing: Any, counter: Any, amount: Any) -> Any:
    """Atomically adds to an int64, and returns its old value."""

    def emit(builder: Any, address: Any, value: Any) -> Any:
        return builder.atomic_rmw("add", address, value, "seq_cst")

    return lowered(types.int64(counter, types.int64), emit)


@primitive
def atomic_load(typing: Any, counter: Any) -> Any:
    """Atomically reads an int64."""
    return lowered(types.int64(counter), lambda builder, address: builder.load_atomic(address, "seq_cst", 8))


@primitive
def words_at(typing: Any, address: Any) -> Any:
    """Turns an integer address into a pointer to int64."""
    kind = ir.IntType(64).as_pointer()
    return lowered(types.CPointer(types.int64)(types.int64), lambda builder, value: builder.inttoptr(value, kind))


@primitive
def yield_core(typing: Any) -> Any:
    """Calls sched_yield."""
    return lowered(types.void(), lambda builder: emit_call(builder, "sched_yield", WORD))


@primitive
def sleep_us(typing: Any, microseconds: Any) -> Any:
    """Calls usleep."""
    return lowered(types.void(types.int32), lambda builder, value: emit_call(builder, "usleep", WORD, value))


@primitive
def invoke(typing: Any, kernel: Any, arguments: Any, row_start: Any, row_end: Any, part: Any, scratch: Any) -> Any:
    """Calls the compiled kernel at an address, to run one task."""

    def emit(builder: Any, address: Any, *values: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(address, kind.as_pointer()), values)

    return lowered(types.void(*[types.int64] * 6), emit)
