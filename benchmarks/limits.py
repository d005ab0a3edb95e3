"""Measures the best that one core can do at reading memory and at multiplying."""

import contextlib
import mmap
import time
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from pd.backends.cpu.isa import Isa, vector_registers
from pd.backends.cpu.jit import primitive
from pd.backends.cpu.tiles import emit_dot
from pd.backends.cpu.vectors import FLOATS, LANES, WORDS, emit_fma, emit_load, emit_prefetch, emit_store, lowered

_INDEX = ir.IntType(64)
_LINE_BYTES = 64


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _compile(emit: Callable[..., None]) -> Any:
    """Compiles a function of an address and a count. `emit` writes its IR, given a byte pointer and an int64."""

    def cast_and_emit(builder: Any, address: Any, count: Any) -> None:
        emit(builder, builder.inttoptr(address, cgutils.voidptr_t), count)

    body = primitive(lambda typing, address, count: lowered(types.void(types.int64, types.int64), cast_and_emit))
    return numba.njit("void(int64, int64)")(lambda address, count: body(address, count))


def _reader(streams: int, prefetch_bytes: int, bypass_cache: bool) -> Any:
    """Compiles a function that reads memory as several interleaved sequential streams, with optional prefetching."""

    def emit(builder: Any, memory: Any, size: Any) -> None:
        share = builder.udiv(size, _INDEX(streams))
        seen = cgutils.alloca_once_value(builder, WORDS([0] * LANES))
        with cgutils.for_range_slice(builder, _INDEX(0), share, _INDEX(_LINE_BYTES)) as (offset, _):
            for stream in range(streams):
                line = builder.gep(memory, [builder.add(builder.mul(share, _INDEX(stream)), offset)])
                if prefetch_bytes:
                    emit_prefetch(builder, builder.gep(line, [_INDEX(prefetch_bytes)]), bypass_cache)
                builder.store(builder.xor(builder.load(seen), emit_load(builder, line, WORDS)), seen)
        emit_store(builder, memory, builder.load(seen))

    return _compile(emit)


def fastest_read(size: int) -> Callable[[], None]:
    """Returns a function that reads `size` bytes of huge pages, in the fastest of several access patterns."""
    mapping = mmap.mmap(-1, size + 4096, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(mapping, np.uint8)
    memory[:] = 1

    def reading(reader: Any) -> Callable[[], None]:
        return lambda: reader(memory.ctypes.data, size // 1024 * 1024)

    prefetches = ((0, False), (384, False), (384, True), (2048, False))
    reads = [reading(_reader(streams, *prefetch)) for streams in (1, 2, 4, 8) for prefetch in prefetches]
    return min(reads, key=lambda read: min(seconds(read) for _ in range(5)))


def peak_multiply(isa: Isa) -> tuple[Callable[[], None], int]:
    """Returns a function that runs independent multiply-adds on registers, and its FLOP count on this `isa`."""
    kind, multiply_add, products = (WORDS, emit_dot, 2) if isa is Isa.AVX512_BF16 else (FLOATS, emit_fma, 1)
    chains = vector_registers() * 3 // 4
    rounds = 20_000_000

    def emit(builder: Any, memory: Any, count: Any) -> None:
        cells = [builder.gep(memory, [_INDEX(chain * _LINE_BYTES)]) for chain in range(chains)]
        sums = [cgutils.alloca_once_value(builder, emit_load(builder, cell, FLOATS)) for cell in cells]
        operand = emit_load(builder, builder.gep(memory, [_INDEX(chains * _LINE_BYTES)]), kind)
        with cgutils.for_range(builder, count):
            for total in sums:
                builder.store(multiply_add(builder, operand, operand, builder.load(total)), total)
        for cell, total in zip(cells, sums, strict=True):
            emit_store(builder, cell, builder.load(total))

    function = _compile(emit)
    memory = np.full((chains + 1, LANES), 0.001, np.float32)
    return lambda: function(memory.ctypes.data, rounds), 2 * products * LANES * chains * rounds
