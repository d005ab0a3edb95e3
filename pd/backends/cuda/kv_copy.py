"""Copies and checksums of ranges of bytes on a device. Each is queued on the current stream, and waits for nothing.

Ranges are cut into pieces, one for each program, which finds its range by halving. The host's work thus grows with the
count of ranges and not with their bytes.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from pd.backends.device import upload
from wire.kv import checksum as sums
from wire.kv.plan import Copies, Offsets, Ranges

_VECTOR_BYTES = 16
_PIECE_WORDS = tl.constexpr(2**14)
_LINE_WORDS = tl.constexpr(sums.LINE_WORDS)
_STEP, _FIRST_MIXER, _SECOND_MIXER = map(tl.constexpr, sums.MULTIPLIERS)
_FIELDS = tl.constexpr(4)


class _RangeTable(NamedTuple):
    entries: Tensor  # [ranges, _FIELDS]: the first piece, and in units the length, the offset, and where it goes
    pieces: int
    unit: int  # in words: a whole vector if all allow it, so that the compiler moves whole vectors


def copy(source: Tensor, target: Tensor, copies: Copies) -> None:
    """No target range may overlap another range."""
    sums.require_words(len(source), copies.source)
    sums.require_words(len(target), copies.target)
    if not np.array_equal(copies.source.lengths, copies.target.lengths):
        raise ValueError("the source's ranges and the target's differ in length")

    if copies.source.lengths.any():
        entries, pieces, unit = _table(copies.source, copies.target.offsets, target if target.is_cuda else source)
        _copy[(pieces,)](source, target, entries, len(entries), unit=unit, enable_fp_fusion=False)


def weighted_sum(pool: Tensor, ranges: Ranges) -> Tensor:
    """What `wire.kv.checksum.weighted_sum` gives, as an int64 on the pool's device."""
    sums.require_words(len(pool), ranges)
    total = pool.new_full((), int(ranges.lengths.sum()) // sums.WORD_BYTES, dtype=torch.int64)
    if ranges.lengths.any():
        entries, pieces, unit = _table(ranges, np.cumsum(ranges.lengths) - ranges.lengths, pool)
        _add_up[(pieces,)](pool, total, entries, len(entries), unit=unit, enable_fp_fusion=False)
    return total.bitwise_and_(sums.SUM_MASK)


def _table(ranges: Ranges, places: Offsets, beside: Tensor) -> _RangeTable:
    counts = np.maximum(1, -(-ranges.lengths // (_PIECE_WORDS.value * sums.WORD_BYTES)))
    unit_bytes = (
        sums.WORD_BYTES if ((ranges.offsets | ranges.lengths | places) % _VECTOR_BYTES).any() else _VECTOR_BYTES
    )
    columns = [np.cumsum(counts) - counts, *(each // unit_bytes for each in (ranges.lengths, ranges.offsets, places))]
    entries = upload(np.stack(columns, axis=1, dtype=np.int64), beside.device)
    return _RangeTable(entries, int(counts.sum()), unit_bytes // sums.WORD_BYTES)


@triton.jit(do_not_specialize=["ranges"])
def _copy(source: tl.tensor, target: tl.tensor, entries: tl.tensor, ranges: tl.tensor, unit: tl.constexpr) -> None:
    length, offset, place = _piece(entries, ranges, unit)
    source, target = source.to(tl.pointer_type(tl.uint32)) + offset, target.to(tl.pointer_type(tl.uint32)) + place
    for start in range(0, length, _LINE_WORDS):
        index = start + tl.arange(0, _LINE_WORDS)
        tl.store(target + index, tl.load(source + index, index < length), index < length)


@triton.jit(do_not_specialize=["ranges"])
def _add_up(pool: tl.tensor, total: tl.tensor, entries: tl.tensor, ranges: tl.tensor, unit: tl.constexpr) -> None:
    """Goes by the stream's lines, so that a lane stays in one column and takes that weight once."""
    length, offset, place = _piece(entries, ranges, unit)
    words, columns = pool.to(tl.pointer_type(tl.uint32)) + offset, tl.arange(0, _LINE_WORDS)
    lanes = tl.zeros([_LINE_WORDS], tl.uint64)
    for line in range(place // _LINE_WORDS, tl.cdiv(place + length, _LINE_WORDS)):
        first = tl.cast(line, tl.int64) * _LINE_WORDS - place
        index = first.to(tl.int32) + columns
        some = tl.load(words + index, (index >= 0) & (index < length), other=0)
        lanes += some.to(tl.uint64) * _weight(_LINE_WORDS + line)
    tl.atomic_add(total, tl.sum(lanes * _weight(columns)).to(tl.int64, bitcast=True), sem="relaxed")


@triton.jit
def _weight(index: tl.tensor) -> tl.tensor:
    bits = tl.cast(index + 1, tl.uint64) * _STEP
    bits = (bits ^ (bits >> 30)) * _FIRST_MIXER
    bits = (bits ^ (bits >> 27)) * _SECOND_MIXER
    return bits ^ (bits >> 31) | 1


@triton.jit
def _piece(entries: tl.tensor, ranges: tl.tensor, unit: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's length, offset and place, in words. Each range has a piece, so short ones need no search."""
    piece = tl.program_id(0)
    low, high = tl.maximum(piece - (tl.num_programs(0) - ranges), 0), tl.minimum(piece, ranges - 1)
    while low < high:
        middle = (low + high + 1) // 2
        reached = tl.load(entries + _FIELDS * middle) <= piece
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle - 1)

    entry = entries + _FIELDS * low
    passed = (piece - tl.load(entry)) * (_PIECE_WORDS // unit)
    length = tl.minimum(tl.load(entry + 1) - passed, _PIECE_WORDS // unit).to(tl.int32)
    return length * unit, (tl.load(entry + 2) + passed) * unit, (tl.load(entry + 3) + passed) * unit
