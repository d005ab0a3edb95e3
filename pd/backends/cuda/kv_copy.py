"""Copies and checksums byte ranges in device memory, for KV transfers.

Each call is queued on the current stream, and waits for nothing. Every range is cut into blocks, one for each program,
and a program finds its range by binary search. So the host's work grows with the number of ranges, not with their size.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from pd.backends.device import upload
from wire.kv import checksum
from wire.kv.plan import Copies, Offsets, Ranges

_VECTOR_BYTES = 16
_BLOCK_WORDS = tl.constexpr(2**14)
_LINE_WORDS = tl.constexpr(checksum.LINE_WORDS)
_SPLITMIX_STEP, _SPLITMIX_FIRST, _SPLITMIX_SECOND = map(tl.constexpr, checksum.MULTIPLIERS)
_ENTRY_FIELDS = tl.constexpr(4)


class _RangeTable(NamedTuple):
    """The ranges of one launch, on the device."""

    entries: Tensor  # [ranges, 4]: the first block, then the length, source offset and target offset in units
    num_blocks: int
    unit_words: int  # the words in a unit: one, or a vector's if all ranges are aligned, so that loads are vectorized


def copy(source: Tensor, target: Tensor, copies: Copies) -> None:
    """Copies ranges of the source to ranges of the target. No target range may overlap another range."""
    checksum.require_words(len(source), copies.source)
    checksum.require_words(len(target), copies.target)
    if not np.array_equal(copies.source.lengths, copies.target.lengths):
        raise ValueError("the source's ranges and the target's differ in length")

    if copies.source.lengths.any():
        device = target.device if target.is_cuda else source.device
        table = _range_table(copies.source, copies.target.offsets, device)
        _copy_kernel[(table.num_blocks,)](
            source, target, table.entries, len(table.entries), UNIT_WORDS=table.unit_words, enable_fp_fusion=False
        )


def weighted_sum(pool: Tensor, ranges: Ranges) -> Tensor:
    """Returns the checksum that `wire.kv.checksum.weighted_sum` defines, as an int64 on the pool's device."""
    checksum.require_words(len(pool), ranges)
    total = pool.new_full((), int(ranges.lengths.sum()) // checksum.WORD_BYTES, dtype=torch.int64)
    if ranges.lengths.any():
        packed_offsets = np.cumsum(ranges.lengths) - ranges.lengths
        table = _range_table(ranges, packed_offsets, pool.device)
        _checksum_kernel[(table.num_blocks,)](
            pool, total, table.entries, len(table.entries), UNIT_WORDS=table.unit_words, enable_fp_fusion=False
        )
    return total.bitwise_and_(checksum.SUM_MASK)


def _range_table(ranges: Ranges, target_offsets: Offsets, device: torch.device) -> _RangeTable:
    blocks = np.maximum(1, -(-ranges.lengths // (_BLOCK_WORDS.value * checksum.WORD_BYTES)))
    is_unaligned = ((ranges.offsets | ranges.lengths | target_offsets) % _VECTOR_BYTES).any()
    unit_bytes = checksum.WORD_BYTES if is_unaligned else _VECTOR_BYTES
    first_blocks = np.cumsum(blocks) - blocks
    columns = [first_blocks, ranges.lengths // unit_bytes, ranges.offsets // unit_bytes, target_offsets // unit_bytes]
    entries = upload(np.stack(columns, axis=1, dtype=np.int64), device)
    return _RangeTable(entries, int(blocks.sum()), unit_bytes // checksum.WORD_BYTES)


@triton.jit(do_not_specialize=["num_ranges"])
def _copy_kernel(
    source_ptr: tl.tensor,
    target_ptr: tl.tensor,
    entries_ptr: tl.tensor,
    num_ranges: tl.tensor,
    UNIT_WORDS: tl.constexpr,
) -> None:
    length, source_offset, target_offset = _find_block(entries_ptr, num_ranges, UNIT_WORDS)
    source_ptr = source_ptr.to(tl.pointer_type(tl.uint32)) + source_offset
    target_ptr = target_ptr.to(tl.pointer_type(tl.uint32)) + target_offset
    for start in range(0, length, _LINE_WORDS):
        index = start + tl.arange(0, _LINE_WORDS)
        tl.store(target_ptr + index, tl.load(source_ptr + index, index < length), index < length)


@triton.jit(do_not_specialize=["num_ranges"])
def _checksum_kernel(
    pool_ptr: tl.tensor, total_ptr: tl.tensor, entries_ptr: tl.tensor, num_ranges: tl.tensor, UNIT_WORDS: tl.constexpr
) -> None:
    """Adds one block's weighted words to the total.

    The loop follows the lines of the packed ranges, so each lane stays in one column and applies its weight once.
    """
    length, pool_offset, packed_offset = _find_block(entries_ptr, num_ranges, UNIT_WORDS)
    words_ptr = pool_ptr.to(tl.pointer_type(tl.uint32)) + pool_offset
    column = tl.arange(0, _LINE_WORDS)
    acc = tl.zeros([_LINE_WORDS], tl.uint64)
    for line in range(packed_offset // _LINE_WORDS, tl.cdiv(packed_offset + length, _LINE_WORDS)):
        line_start = tl.cast(line, tl.int64) * _LINE_WORDS - packed_offset
        index = line_start.to(tl.int32) + column
        words = tl.load(words_ptr + index, (index >= 0) & (index < length), other=0)
        acc += words.to(tl.uint64) * _weight(_LINE_WORDS + line)
    tl.atomic_add(total_ptr, tl.sum(acc * _weight(column)).to(tl.int64, bitcast=True), sem="relaxed")


@triton.jit
def _weight(index: tl.tensor) -> tl.tensor:
    """Returns SplitMix64's output at this index, made odd."""
    bits = tl.cast(index + 1, tl.uint64) * _SPLITMIX_STEP
    bits = (bits ^ (bits >> 30)) * _SPLITMIX_FIRST
    bits = (bits ^ (bits >> 27)) * _SPLITMIX_SECOND
    return bits ^ (bits >> 31) | 1


@triton.jit
def _find_block(
    entries_ptr: tl.tensor, num_ranges: tl.tensor, UNIT_WORDS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the length, the source offset and the target offset of this program's block, in words.

    Every range has at least one block, which bounds the search. If all ranges are short, there is no search at all.
    """
    block = tl.program_id(0)
    low = tl.maximum(block - (tl.num_programs(0) - num_ranges), 0)
    high = tl.minimum(block, num_ranges - 1)
    while low < high:
        middle = (low + high + 1) // 2
        has_started = tl.load(entries_ptr + _ENTRY_FIELDS * middle) <= block
        low = tl.where(has_started, middle, low)
        high = tl.where(has_started, high, middle - 1)

    BLOCK_UNITS: tl.constexpr = _BLOCK_WORDS // UNIT_WORDS
    entry_ptr = entries_ptr + _ENTRY_FIELDS * low
    skipped = (block - tl.load(entry_ptr)) * BLOCK_UNITS
    length = tl.minimum(tl.load(entry_ptr + 1) - skipped, BLOCK_UNITS).to(tl.int32) * UNIT_WORDS
    source_offset = (tl.load(entry_ptr + 2) + skipped) * UNIT_WORDS
    target_offset = (tl.load(entry_ptr + 3) + skipped) * UNIT_WORDS
    return length, source_offset, target_offset
