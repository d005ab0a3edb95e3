"""The register-tiled matmul whose right operand is a short-lived copy in scratch memory, written in LLVM IR.

A *word* is one float32, or two bfloat16 that follow each other in the sum, and a *line* is a word for each of 16
columns. A *packed matrix* is [lines, 64] words, and strides count words. Where many rows share such a copy, their tiles
need not convert anything, and their prefetches are free to fetch what will be packed next. The sums are those of
`tiles`, bit for bit.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from pd.backends.cpu.jit import Floats, primitive, routine
from pd.backends.cpu.tiles import TILE_COLUMNS, TILE_PANELS, TILE_ROWS, emit_dot, emit_outer_product, panels_per_pass
from pd.backends.cpu.vectors import (
    FLOATS,
    LANES,
    WORD,
    WORDS,
    emit_fma,
    emit_half,
    emit_load,
    emit_prefetch,
    emit_store,
    lowered,
)

_INDEX = ir.IntType(64)


def emit_offset(builder: Any, base: Any, count: Any, stride: Any) -> Any:
    """Emits `base + count * stride`."""
    factors = [_INDEX(factor) if isinstance(factor, int) else factor for factor in (count, stride)]
    return builder.gep(base, [builder.mul(*factors)])


class Accumulators:
    """Some rows and panels of a product, held in registers."""

    def __init__(self, builder: Any, source: Any, source_stride: Any, rows: int, panels: list[Any]) -> None:
        self.builder = builder
        words = builder.bitcast(source, WORD.as_pointer())
        self.sources = [emit_offset(builder, words, row, source_stride) for row in range(rows)]
        self.cells = [(row, panel) for row in range(rows) for panel in panels]
        self.accs = [cgutils.alloca_once_value(builder, FLOATS([0.0] * LANES)) for _ in self.cells]

    def _addresses(self, target: Any, stride: Any) -> list[Any]:
        builder = self.builder
        return [
            emit_offset(builder, emit_offset(builder, target, row, stride), panel, LANES) for row, panel in self.cells
        ]

    def load(self, target: Any, stride: Any) -> None:
        for address, acc in zip(self._addresses(target, stride), self.accs, strict=True):
            self.builder.store(emit_load(self.builder, address, FLOATS), acc)

    def add(self, index: Any, *lines: Any) -> None:
        """Adds the product of each row's word at this index and each panel's line."""
        scalars = [self.builder.gep(source, [index]) for source in self.sources]
        emit_outer_product(self.builder, self.accs, scalars, lines, emit_dot if lines[0].type == WORDS else emit_fma)

    def store(self, target: Any, stride: Any) -> None:
        for address, acc in zip(self._addresses(target, stride), self.accs, strict=True):
            emit_store(self.builder, address, self.builder.load(acc))


def for_row_count(builder: Any, row_count: Any, emit: Callable[[int], None]) -> None:
    """Emits a branch that calls `emit(rows)` for each possible count of rows."""
    for rows in range(1, TILE_ROWS + 1):
        with builder.if_then(builder.icmp_signed("==", row_count, _INDEX(rows))):
            emit(rows)


def for_each_pass(builder: Any, row_count: Any, emit: Callable[[int, list[Any]], None]) -> None:
    """Emits loops that call `emit(rows, panels)` for as many of a tile's panels at a time as the registers allow."""

    def emit_rows(rows: int) -> None:
        width = panels_per_pass(rows)
        with cgutils.for_range_slice(builder, _INDEX(0), _INDEX(TILE_PANELS), _INDEX(width)) as (first, _):
            emit(rows, [builder.add(first, _INDEX(index)) for index in range(width)])

    for_row_count(builder, row_count, emit_rows)


class Rows(NamedTuple):
    """A matrix in scratch memory."""

    data: Floats
    stride: int


@primitive
def _packed_matmul(
    typing: Any, rows: Any, source: Any, packed: Any, lines: Any, target: Any, accumulate: Any, upcoming: Any
) -> Any:
    is_paired = source[0].dtype == types.uint16
    line_type = WORDS if is_paired else FLOATS
    line_size = 2 * LANES if is_paired else LANES

    def emit(
        builder: Any, row_count: Any, left: Any, right: Any, num_lines: Any, out: Any, adds: Any, ahead: Any
    ) -> None:
        left = Rows(*cgutils.unpack_tuple(builder, left))
        out = Rows(*cgutils.unpack_tuple(builder, out))

        def emit_pass(num_rows: int, panels: list[Any]) -> None:
            accs = Accumulators(builder, left.data, left.stride, num_rows, panels)
            with builder.if_then(adds):
                accs.load(out.data, out.stride)
            with cgutils.for_range(builder, num_lines) as loop:
                emit_prefetch(builder, emit_offset(builder, ahead, loop.index, line_size))
                row = emit_offset(builder, right, loop.index, TILE_COLUMNS)
                addresses = [emit_offset(builder, row, panel, LANES) for panel in panels]
                accs.add(loop.index, *(emit_load(builder, address, line_type) for address in addresses))
            accs.store(out.data, out.stride)

        for_each_pass(builder, row_count, emit_pass)

    return lowered(types.void(types.int64, source, packed, types.int64, target, types.boolean, upcoming), emit)


@routine
def packed_matmul(
    rows: int, source: Rows, packed: Floats, lines: int, target: Rows, accumulate: bool, upcoming: Floats
) -> None:
    """Writes `source @ packed` to the target's first 64 columns, or adds it to them, for up to TILE_ROWS rows.

    Meanwhile it prefetches a quarter as many elements from `upcoming` as the packed matrix has.
    """
    _packed_matmul(rows, source, packed, lines, target, accumulate, upcoming)


@primitive
def widen_line(typing: Any, line: Any, packed: Any) -> Any:
    """Converts a line of bfloat16 pairs to two lines of a packed float32 matrix."""

    def emit(builder: Any, source: Any, target: Any) -> None:
        pairs = emit_load(builder, source, WORDS)
        for half in (0, 1):
            emit_store(builder, emit_offset(builder, target, half, TILE_COLUMNS), emit_half(builder, pairs, half))

    return lowered(types.void(line, packed), emit)
