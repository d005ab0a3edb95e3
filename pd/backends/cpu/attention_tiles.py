"""Attention's two matmuls, Q @ K.T and P @ V, written in LLVM IR.

The operands are float32, or bfloat16 for AVX512-BF16's dot product. The type of the pointer to scratch memory says
which. `packed_tiles` says what words and lines are. Strides in the KV cache count its elements.

Many queries share one packed copy of a block: `pack_keys`, `pack_values` and `packed_matmul`. A few queries would not
repay the copy, so `score_cached_keys` and `add_cached_values` make the same lines in registers. Either way, an output
is one chain of multiply-adds over the lines in their order, so it has the same bits.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from pd.backends.cpu.jit import primitive
from pd.backends.cpu.packed_tiles import Accumulators, emit_offset, for_each_pass, for_row_count
from pd.backends.cpu.tiles import TILE_COLUMNS
from pd.backends.cpu.vectors import (
    FLOATS,
    LANES,
    WORD,
    WORDS,
    emit_float8,
    emit_half,
    emit_load,
    emit_load_as_float32,
    emit_prefetch,
    emit_shuffle,
    emit_store,
    lowered,
)

CACHE_LINE_BYTES = 64

_INDEX = ir.IntType(64)
_STEP_WORDS = 4  # Keys are transposed four words at a time, since shuffles within 128 bits are the cheapest.


def _opaque(builder: Any, address: Any) -> Any:
    """Hides how an address was computed. LLVM would keep a pointer to each of 16 keys, and run out of registers."""
    return builder.asm(ir.FunctionType(address.type, [address.type]), "", "=r,0", [address], side_effect=False)


def _emit_interleave(builder: Any, left: Any, right: Any, words: int, half: int) -> Any:
    """Alternates runs of `words` from the first or second half of each 128 bits of two vectors."""
    order = [
        side + group + 2 * half + run + word
        for group in range(0, LANES, _STEP_WORDS)
        for run in range(0, 2, words)
        for side in (0, LANES)
        for word in range(words)
    ]
    return emit_shuffle(builder, left, right, order)


def _emit_transposed_words(builder: Any, keys: Any, stride: Any) -> list[Any]:
    """Loads four words from each of 16 keys. Returns a vector for each word, with a key in each lane."""

    def concatenate(left: Any, right: Any) -> Any:
        return emit_shuffle(builder, left, right, list(range(2 * left.type.count)))

    piece = ir.VectorType(WORD, _STEP_WORDS)
    groups = [_opaque(builder, emit_offset(builder, keys, key, stride)) for key in range(0, LANES, _STEP_WORDS)]
    rows = []
    for key in range(_STEP_WORDS):
        pieces = [emit_load(builder, emit_offset(builder, group, key, stride), piece) for group in groups]
        rows.append(concatenate(concatenate(*pieces[:2]), concatenate(*pieces[2:])))

    vectors = []
    for half in (0, 1):
        left = _emit_interleave(builder, rows[0], rows[1], 1, half)
        right = _emit_interleave(builder, rows[2], rows[3], 1, half)
        vectors += [_emit_interleave(builder, left, right, 2, quarter) for quarter in (0, 1)]
    return vectors


class _Operands:
    """Emits the lines that the KV cache's dtype gives for the operands' dtype."""

    def __init__(self, builder: Any, dtype: Any, cache_dtype: Any) -> None:
        self.builder = builder
        self.cache_dtype = cache_dtype
        self.is_paired = dtype == types.uint16
        self.per_word = 32 // dtype.bitwidth
        self.step_size = _STEP_WORDS * 32 // cache_dtype.bitwidth  # a key's elements in one step
        self.cache_line_size = CACHE_LINE_BYTES * 8 // cache_dtype.bitwidth
        self.lines_per_step = self.step_size // self.per_word
        assert cache_dtype == types.uint16 or not self.is_paired

    def for_each_key_line(self, keys: Any, head_size: Any, use: Callable[[Any, Any], None], upcoming: Any) -> None:
        """Emits a loop that calls `use(index, line)` for each line of 16 keys, and may prefetch as much elsewhere."""
        builder = self.builder
        with cgutils.for_range(builder, builder.udiv(head_size, _INDEX(self.step_size))) as loop:
            step_keys = emit_offset(builder, keys, loop.index, self.step_size)
            first_index = builder.mul(loop.index, _INDEX(self.lines_per_step))
            index = 0
            for word, words in enumerate(_emit_transposed_words(builder, step_keys, head_size)):
                if upcoming is not None:  # A step reads four cache lines.
                    cache_line = builder.add(builder.mul(loop.index, _INDEX(_STEP_WORDS)), _INDEX(word))
                    emit_prefetch(builder, emit_offset(builder, upcoming, cache_line, self.cache_line_size))
                for line in self._key_lines(words):
                    use(builder.add(first_index, _INDEX(index)), line)
                    index += 1

    def _key_lines(self, words: Any) -> list[Any]:
        """Converts a word of each of 16 keys to lines."""
        builder = self.builder
        if self.cache_dtype == types.float32:
            return [builder.bitcast(words, FLOATS)]
        if self.cache_dtype == types.uint16:
            return [words] if self.is_paired else [emit_half(builder, words, half) for half in (0, 1)]
        return [emit_float8(builder, builder.lshr(words, WORDS([8 * byte] * LANES))) for byte in range(4)]

    def count_value_lines(self, count: Any) -> Any:
        return self.builder.udiv(self.builder.add(count, _INDEX(self.per_word - 1)), _INDEX(self.per_word))

    def value_rows(self, values: Any, head_size: Any, count: Any, index: Any) -> list[Any]:
        """Returns the addresses of the values in one line.

        An odd last value is paired with itself, since the slot after it may hold a NaN. The second probability is 0.
        """
        builder = self.builder
        first = builder.mul(index, _INDEX(self.per_word))
        rows = [first]
        if self.is_paired:
            second = builder.add(first, _INDEX(1))
            rows.append(builder.select(builder.icmp_signed("<", second, count), second, first))
        return [emit_offset(builder, values, row, head_size) for row in rows]

    def value_line(self, rows: list[Any], panel: Any) -> Any:
        """Loads 16 columns of the values that `value_rows` gave."""
        builder = self.builder
        addresses = [emit_offset(builder, row, panel, LANES) for row in rows]
        if self.is_paired:
            first, second = (emit_load(builder, each, ir.VectorType(ir.IntType(16), LANES)) for each in addresses)
            order = [side + lane for lane in range(LANES) for side in (0, LANES)]
            return builder.bitcast(emit_shuffle(builder, first, second, order), WORDS)
        return emit_load_as_float32(builder, addresses[0], self.cache_dtype)


@primitive
def pack_keys(typing: Any, keys: Any, head_size: Any, packed: Any) -> Any:
    """Transposes 16 keys into 16 columns of a packed matrix."""

    def emit(builder: Any, start: Any, size: Any, target: Any) -> None:
        def store_line(index: Any, line: Any) -> None:
            words = builder.bitcast(target, WORD.as_pointer())
            emit_store(builder, emit_offset(builder, words, index, TILE_COLUMNS), line)

        _Operands(builder, packed.dtype, keys.dtype).for_each_key_line(start, size, store_line, None)

    return lowered(types.void(keys, types.int64, packed), emit)


@primitive
def pack_values(typing: Any, values: Any, head_size: Any, count: Any, packed: Any) -> Any:
    """Copies 16 columns of `count` values into 16 columns of a packed matrix."""

    def emit(builder: Any, start: Any, size: Any, num_values: Any, target: Any) -> None:
        operands = _Operands(builder, packed.dtype, values.dtype)
        words = builder.bitcast(target, WORD.as_pointer())
        with cgutils.for_range(builder, operands.count_value_lines(num_values)) as loop:
            line = operands.value_line(operands.value_rows(start, size, num_values, loop.index), 0)
            emit_store(builder, emit_offset(builder, words, loop.index, TILE_COLUMNS), line)

    return lowered(types.void(values, types.int64, types.int64, packed), emit)


@primitive
def score_cached_keys(
    typing: Any, rows: Any, queries: Any, keys: Any, head_size: Any, scores: Any, upcoming: Any
) -> Any:
    """Writes the scores of up to TILE_ROWS queries for 16 keys, and prefetches as many bytes from `upcoming`.

    The queries are `head_size` words apart, and their scores 64.
    """

    def emit(builder: Any, row_count: Any, source: Any, start: Any, size: Any, target: Any, ahead: Any) -> None:
        def emit_rows(count: int) -> None:
            accs = Accumulators(builder, source, size, count, [0])
            _Operands(builder, queries.dtype, keys.dtype).for_each_key_line(start, size, accs.add, ahead)
            accs.store(target, TILE_COLUMNS)

        for_row_count(builder, row_count, emit_rows)

    return lowered(types.void(types.int64, queries, keys, types.int64, scores, upcoming), emit)


@primitive
def add_cached_values(
    typing: Any, rows: Any, probs: Any, values: Any, head_size: Any, count: Any, acc: Any, upcoming: Any
) -> Any:
    """Adds `probs @ values` to 64 columns of up to TILE_ROWS accumulators, and prefetches as much from `upcoming`.

    The rows of probabilities are 64 words apart, and the accumulators `head_size`.
    """

    def emit(
        builder: Any, row_count: Any, source: Any, start: Any, size: Any, num_values: Any, target: Any, ahead: Any
    ) -> None:
        operands = _Operands(builder, probs.dtype, values.dtype)

        def emit_pass(num_rows: int, panels: list[Any]) -> None:
            accs = Accumulators(builder, source, TILE_COLUMNS, num_rows, panels)
            accs.load(target, size)
            with cgutils.for_range(builder, operands.count_value_lines(num_values)) as loop:
                for row in operands.value_rows(ahead, size, num_values, loop.index):
                    for panel in panels[:: operands.cache_line_size // LANES]:
                        emit_prefetch(builder, emit_offset(builder, row, panel, LANES))
                value_rows = operands.value_rows(start, size, num_values, loop.index)
                accs.add(loop.index, *(operands.value_line(value_rows, panel) for panel in panels))
            accs.store(target, size)

        for_each_pass(builder, row_count, emit_pass)

    index = types.int64
    return lowered(types.void(index, probs, values, index, index, acc, upcoming), emit)
