"""The register-tiled matmul that linear layers and attention are built from, written in LLVM IR.

The right operand of a product lies in *panels* of 16 columns. A panel is a series of *lines* of 64 bytes along the K
dimension. For each column, a line holds one float32, or two bfloat16 or four bytes that follow each other in the sum.
Every output is one chain of multiply-adds in that order, so it has the same bits in a tile of any shape.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from pd.backends.cpu.isa import (
    has_bfloat16_dot,
    has_integer_dot,
    has_wide_vectors,
    prefers_non_temporal_prefetch,
    vector_registers,
)
from pd.backends.cpu.jit import Floats, primitive, routine
from pd.backends.cpu.vectors import (
    FLOATS,
    LANES,
    PAIRED_HALVES,
    WORD,
    WORDS,
    emit_call,
    emit_float8,
    emit_fma,
    emit_half,
    emit_load,
    emit_load_as_float32,
    emit_prefetch,
    emit_shuffle,
    emit_splat,
    emit_store,
    emit_to_bfloat16,
    lowered,
)

TILE_ROWS = 6
TILE_PANELS = 4
TILE_COLUMNS = TILE_PANELS * LANES
TRANSPOSED_ROWS = 8

_INDEX = ir.IntType(64)
_PREFETCH_LINES = 6


class Panels(NamedTuple):
    """The right operand of a tile: four panels. Strides count elements."""

    data: Floats
    lines: int
    line_stride: int
    panel_stride: int


class PlainRows(NamedTuple):
    """A right operand that is not packed: rows of 64 columns in any dtype, which count as four panels side by side."""

    data: Floats
    lines: int
    line_stride: int
    prefetch_offset: int  # from each line to one that will be read soon


class _Bfloat16(ir.Type):  # type: ignore[misc]
    """LLVM's bfloat type, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"


_PAIRS = ir.VectorType(_Bfloat16(), 2 * LANES)  # made once, since llvmlite compares such a type by identity


def emit_dot(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    """Emits AVX512-BF16's dot product of pairs. Elsewhere it is emulated, so that any host can test this path."""
    if has_bfloat16_dot():
        operands = builder.bitcast(left, _PAIRS), builder.bitcast(right, _PAIRS)
        return emit_call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, addend, *operands)

    for half in (1, 0):
        addend = emit_fma(builder, emit_half(builder, left, half), emit_half(builder, right, half), addend)
    return addend


def emit_to_pairs(builder: Any, first: Any, second: Any) -> Any:
    """Rounds two vectors to 32 bfloat16, in their order. They must hold no subnormal, which the instruction flushes."""
    if has_bfloat16_dot():
        halves = emit_call(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", _PAIRS, second, first)
        return builder.bitcast(halves, WORDS)

    halves = emit_to_bfloat16(builder, first), emit_to_bfloat16(builder, second)
    return builder.bitcast(emit_shuffle(builder, *halves, list(range(2 * LANES))), WORDS)


def _emit_int16_dot(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    """Emits a dot product of int16 pairs, into lanes that hold int32. Without VNNI, LLVM picks the instructions."""
    if has_integer_dot():
        # No sum saturates. The saturating instruction is used because on Intel, LLVM splits the plain one in two.
        operands = builder.bitcast(addend, WORDS), left, right
        return builder.bitcast(emit_call(builder, "llvm.x86.avx512.vpdpwssds.512", WORDS, *operands), FLOATS)

    wide = ir.VectorType(WORD, 2 * LANES)
    products = builder.mul(*(builder.sext(builder.bitcast(each, PAIRED_HALVES), wide) for each in (left, right)))
    even, odd = (emit_shuffle(builder, products, products, list(range(first, 2 * LANES, 2))) for first in (0, 1))
    return builder.bitcast(builder.add(builder.bitcast(addend, WORDS), builder.add(even, odd)), FLOATS)


def _emit_register_barrier(builder: Any, value: Any) -> Any:
    """Keeps later loads from moving above an accumulator's update. With AVX-512, LLVM would load all rows and spill."""
    if not has_wide_vectors():
        return value
    return builder.asm(ir.FunctionType(FLOATS, [FLOATS]), "", "=v,0,~{memory}", [value], side_effect=True)


def emit_outer_product(
    builder: Any, accs: list[Any], scalars: list[Any], vectors: Sequence[Any], multiply_add: Any
) -> None:
    """Adds the outer product of the scalars at these addresses and the vectors to the accumulators."""
    for row, address in enumerate(scalars):
        splat = emit_splat(builder, emit_load(builder, address, vectors[0].type.element))
        for vector, acc in zip(vectors, accs[row * len(vectors) :], strict=False):
            updated = multiply_add(builder, splat, vector, builder.load(acc))
            builder.store(_emit_register_barrier(builder, updated), acc)


def panels_per_pass(rows: int) -> int:
    """Returns how many of a tile's four panels the registers can hold the sums of at once."""
    # A pass holds an accumulator for each row and panel, and a line of each panel unless there is only one row.
    fits = [width for width in (2, 4) if (rows + 1) * width <= vector_registers() - 1 or rows == 1]
    return max(fits, default=1)


class _MatmulEmitter:
    """Emits `target[rows, 64] (+)= source[rows, :] @ panels`. Each `step_` method handles one line in some dtypes."""

    def __init__(self, builder: Any, values: tuple[Any, ...], dtype: Any, is_plain: bool) -> None:
        self.builder = builder
        self.dtype = dtype  # of the panels
        self.source, self.source_stride, panels, self.target, self.target_stride, self.accumulate = values
        self.panels = Panels(*cgutils.unpack_tuple(builder, panels))
        self.prefetch_offset = None
        if is_plain:  # The last field of PlainRows is its prefetch offset.
            self.prefetch_offset = self.panels.panel_stride
            self.panels = self.panels._replace(panel_stride=LANES)

    def address(self, base: Any, *terms: tuple[Any, Any]) -> Any:
        """Emits `base` plus each term's count times its stride."""
        for count, stride in terms:
            factors = [_INDEX(factor) if isinstance(factor, int) else factor for factor in (count, stride)]
            base = self.builder.gep(base, [self.builder.mul(*factors)])
        return base

    def emit(self, rows: int, step: Any) -> None:
        """Emits the product for this many rows, in as few passes over the four panels as the registers allow."""
        width = panels_per_pass(rows)
        with cgutils.for_range_slice(self.builder, _INDEX(0), _INDEX(TILE_PANELS), _INDEX(width)) as (first, _):
            self.emit_pass(rows, [self.builder.add(first, _INDEX(index)) for index in range(width)], step)

    def emit_pass(self, rows: int, panels: list[Any], step: Any) -> None:
        """Emits the loop over K for some of the panels."""
        builder = self.builder
        cells = [(row, panel) for row in range(rows) for panel in panels]
        targets = [self.address(self.target, (row, self.target_stride), (panel, LANES)) for row, panel in cells]
        accs = [cgutils.alloca_once_value(builder, FLOATS([0.0] * LANES)) for _ in cells]
        with builder.if_then(self.accumulate):
            for target, acc in zip(targets, accs, strict=True):
                builder.store(emit_load(builder, target, FLOATS), acc)

        sources = [self.address(self.source, (row, self.source_stride)) for row in range(rows)]
        starts = [self.address(self.panels.data, (panel, self.panels.panel_stride)) for panel in panels]

        non_temporal = False
        if self.prefetch_offset is not None:
            prefetch_offset = self.prefetch_offset, 1
        elif len(panels) > 1:  # Several panels are read at once, so a short prefetch distance keeps memory busy.
            prefetch_offset = _PREFETCH_LINES, self.panels.line_stride
            non_temporal = rows < TILE_ROWS and prefers_non_temporal_prefetch()
        else:  # A pass over one panel does more arithmetic for each line, so it prefetches a whole panel ahead.
            prefetch_offset = self.panels.lines, self.panels.line_stride
        with cgutils.for_range(builder, self.panels.lines) as loop:
            lines = [self.address(start, (loop.index, self.panels.line_stride)) for start in starts]
            for line in lines:
                emit_prefetch(builder, self.address(line, prefetch_offset), non_temporal)
            step(self, sources, loop.index, lines, accs)

        for target, acc in zip(targets, accs, strict=True):
            emit_store(builder, target, builder.load(acc))

    def step_float32(self, sources: list[Any], index: Any, lines: list[Any], accs: list[Any]) -> None:
        """Multiplies float32 inputs by a line that has one element for each column."""
        vectors = [emit_load_as_float32(self.builder, line, self.dtype) for line in lines]
        scalars = [self.address(source, (index, 1)) for source in sources]
        emit_outer_product(self.builder, accs, scalars, vectors, emit_fma)

    def step_widened(self, sources: list[Any], index: Any, lines: list[Any], accs: list[Any]) -> None:
        """Multiplies float32 inputs by a line of bfloat16 or FP8, which is widened to float32."""
        builder = self.builder
        parts = 32 // self.dtype.bitwidth
        for part in range(parts):
            words = [emit_load(builder, line, WORDS) for line in lines]
            if self.dtype == types.uint8:
                vectors = [emit_float8(builder, builder.lshr(each, WORDS([8 * part] * LANES))) for each in words]
            else:
                vectors = [emit_half(builder, each, part) for each in words]
            scalars = [self.address(source, (index, parts), (part, 1)) for source in sources]
            emit_outer_product(self.builder, accs, scalars, vectors, emit_fma)
            # An empty instruction that loads cannot cross. LLVM would hoist them, and run out of AVX2's registers.
            builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)

    def step_bfloat16_dot(self, sources: list[Any], index: Any, lines: list[Any], accs: list[Any]) -> None:
        """Multiplies bfloat16 inputs by a line of bfloat16, a pair at a time."""
        vectors = [emit_load(self.builder, line, WORDS) for line in lines]
        scalars = [self.address(source, (index, 2)) for source in sources]
        emit_outer_product(self.builder, accs, scalars, vectors, emit_dot)

    def step_int8(self, sources: list[Any], index: Any, lines: list[Any], accs: list[Any]) -> None:
        """Multiplies int16 inputs by a line of int8: first each column's even bytes, and then its odd ones."""
        builder = self.builder
        eight = PAIRED_HALVES([8] * 2 * LANES)
        for half in (0, 1):
            pairs = [emit_load(builder, line, PAIRED_HALVES) for line in lines]
            halves = [builder.ashr(each if half else builder.shl(each, eight), eight) for each in pairs]
            vectors = [builder.bitcast(each, WORDS) for each in halves]
            scalars = [self.address(source, (index, 4), (half, 2)) for source in sources]
            emit_outer_product(self.builder, accs, scalars, vectors, _emit_int16_dot)


@primitive
def _tile_matmul(
    typing: Any, rows: Any, source: Any, source_stride: Any, panels: Any, target: Any, stride: Any, accumulate: Any
) -> Any:
    """Selects the step for the operands' dtypes, and emits one unrolled product for each possible count of rows."""
    is_plain = panels.instance_class is PlainRows
    step = {
        (types.float32, types.float32): _MatmulEmitter.step_float32,
        (types.float32, types.uint16): _MatmulEmitter.step_widened,
        (types.float32, types.uint8): _MatmulEmitter.step_widened,
        (types.uint16, types.uint16): _MatmulEmitter.step_bfloat16_dot,
        (types.int16, types.int8): _MatmulEmitter.step_int8,
    }[source.dtype, types.float32 if is_plain else panels[0].dtype]

    def emit(builder: Any, row_count: Any, *values: Any) -> None:
        emitter = _MatmulEmitter(builder, values, panels[0].dtype, is_plain)
        for count in range(1, TILE_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", row_count, _INDEX(count))):
                emitter.emit(count, step)

    index = types.int64
    return lowered(types.void(index, source, index, panels, target, index, types.boolean), emit)


@routine
def tile_matmul(
    rows: int,
    source: Floats,
    source_stride: int,
    panels: Panels | PlainRows,
    target: Floats,
    target_stride: int,
    accumulate: bool,
) -> None:
    """Writes `source @ panels` to the target's first 64 columns, or adds it to them, for up to TILE_ROWS rows."""
    _tile_matmul(rows, source, source_stride, panels, target, target_stride, accumulate)


def _emit_transpose(builder: Any, rows: list[Any]) -> list[Any]:
    """Transposes eight vectors of eight words, in three rounds of shuffles that each cost one instruction."""
    rounds = (
        (1, [0, 8, 2, 10, 4, 12, 6, 14], [1, 9, 3, 11, 5, 13, 7, 15]),
        (2, [0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15]),
        (4, [0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]),
    )
    for distance, low, high in rounds:
        rows = [
            emit_shuffle(builder, rows[index & ~distance], rows[index | distance], high if index & distance else low)
            for index in range(8)
        ]
    return rows


@primitive
def transpose(typing: Any, source: Any, source_stride: Any, target: Any) -> Any:
    """Turns 8 rows of 16 numbers into 8 columns of 16 float32 lines of a panel."""

    def emit(builder: Any, start: Any, stride: Any, panel: Any) -> None:
        starts = [builder.gep(start, [builder.mul(stride, _INDEX(row))]) for row in range(8)]
        if source.dtype == types.uint16:
            words = [emit_load(builder, row_start, ir.VectorType(WORD, 8)) for row_start in starts]
            lines = [emit_half(builder, pairs, half) for pairs in _emit_transpose(builder, words) for half in (0, 1)]
        else:
            rows = [emit_load_as_float32(builder, row_start, source.dtype) for row_start in starts]
            halves = ([emit_shuffle(builder, row, row, list(range(lane, lane + 8))) for row in rows] for lane in (0, 8))
            lines = [line for half in halves for line in _emit_transpose(builder, half)]
        for index, line in enumerate(lines):
            emit_store(builder, builder.gep(panel, [_INDEX(index * LANES)]), line)

    return lowered(types.void(source, types.int64, target), emit)


@primitive
def transpose_words(typing: Any, source: Any, source_stride: Any, target: Any) -> Any:
    """Turns 8 rows of 8 words into 8 columns of 8 lines of a panel. A word is four bytes of any dtype."""

    def emit(builder: Any, start: Any, stride: Any, panel: Any) -> None:
        starts = [builder.gep(start, [builder.mul(stride, _INDEX(row))]) for row in range(8)]
        rows = [emit_load(builder, address, ir.VectorType(WORD, 8)) for address in starts]
        for index, line in enumerate(_emit_transpose(builder, rows)):
            emit_store(builder, builder.gep(panel, [_INDEX(index * LANES)]), line)

    return lowered(types.void(source, types.int64, target), emit)
