"""Selects a row's highest values inside one program, with no sort.

A binary search finds the threshold, and a scan compacts the values that reach it. A cheap bound shortens the list
before the search, so that few passes go over the whole row.
"""

import math

import triton
import triton.language as tl

SCAN_BLOCK = 4096
"""How many values of a row `select_top_k` should take at a time."""

SCAN_WARPS = 16
"""The warps of a program that scans a whole row by itself."""

_INFINITY = tl.constexpr(math.inf)


@triton.jit
def select_top_k(
    source_ptr: tl.tensor,  # [length]
    length: tl.tensor,
    k: tl.tensor,
    values_ptr: tl.tensor,  # [length], which may be the source
    ids_ptr: tl.tensor,  # [length]: scratch, which may be `out_ids_ptr`
    out_ids_ptr: tl.tensor,  # [k]
    lane_max_ptr: tl.tensor,  # [BLOCK]: scratch
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Writes the `k` highest values to `values_ptr` and their indices to `out_ids_ptr`, and returns their number.

    They are in ascending order of index, and ties go to the lower index.
    """
    lane_max = tl.full([BLOCK], -_INFINITY, tl.float32)
    for start in range(0, length, BLOCK):
        index = start + tl.arange(0, BLOCK)
        lane_max = tl.maximum(lane_max, tl.load(source_ptr + index, index < length, other=-_INFINITY))
    tl.store(lane_max_ptr + tl.arange(0, BLOCK), lane_max)
    tl.debug_barrier()

    # If the maxima of `k` lanes reach a value, then so do `k` of the source's values.
    floor, _ = _kth_highest(lane_max_ptr, BLOCK, k, BLOCK)
    length = _compact(source_ptr, None, length, floor, k, values_ptr, ids_ptr, BLOCK)
    threshold, num_above = _kth_highest(values_ptr, length, k, BLOCK)
    return _compact(values_ptr, ids_ptr, length, threshold, k - num_above, values_ptr, out_ids_ptr, BLOCK)


@triton.jit
def _kth_highest(
    values_ptr: tl.tensor, length: tl.tensor, k: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the `k`-th highest value, or minus infinity if there are fewer, and the number of values above it."""
    low = tl.cast(-_INFINITY, tl.float32)
    high = tl.cast(_INFINITY, tl.float32)
    num_above = tl.cast(0, tl.int32)
    while low < high:
        middle = float_midpoint(low, high)
        counts = tl.zeros([BLOCK], tl.int32)
        min_kept = tl.full([BLOCK], _INFINITY, tl.float32)
        max_dropped = tl.full([BLOCK], -_INFINITY, tl.float32)
        for start in range(0, length, BLOCK):
            index = start + tl.arange(0, BLOCK)
            values = tl.load(values_ptr + index, index < length, other=-_INFINITY)
            is_kept = values >= middle
            counts += is_kept.to(tl.int32)
            min_kept = tl.where(is_kept, tl.minimum(min_kept, values), min_kept)
            max_dropped = tl.where(is_kept, max_dropped, tl.maximum(max_dropped, values))

        count = tl.sum(counts)
        if count >= k:
            low = tl.min(min_kept)
        else:
            high = tl.max(max_dropped)
            num_above = count
    return low, num_above


@triton.jit
def float_midpoint(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Returns a float above `low` that halves the number of floats up to `high`. So any search ends in 32 steps."""
    low_key = _sortable_bits(low.to(tl.int32, bitcast=True))
    high_key = _sortable_bits(high.to(tl.int32, bitcast=True))
    middle = _sortable_bits(((low_key.to(tl.int64) + high_key + 1) >> 1).to(tl.int32)).to(tl.float32, bitcast=True)
    return tl.where(middle > low, middle, high)  # -0.0 and 0.0 have different keys, but compare equal.


@triton.jit
def _sortable_bits(bits: tl.tensor) -> tl.tensor:
    """Maps a float's bits to an integer that sorts as the float does. The map is its own inverse."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _compact(
    values_ptr: tl.tensor,
    ids_ptr: tl.tensor,  # None if each value's id is its index
    length: tl.tensor,
    threshold: tl.tensor,
    max_ties: tl.tensor,
    out_values_ptr: tl.tensor,
    out_ids_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Copies the values above the threshold, and the first `max_ties` that equal it, and returns their number.

    The output may be the input.
    """
    num_kept = 0
    max_ties = tl.cast(max_ties, tl.int32)
    for start in range(0, length, BLOCK):
        index = start + tl.arange(0, BLOCK)
        mask = index < length
        values = tl.load(values_ptr + index, mask, other=-_INFINITY)
        ids = index if ids_ptr is None else tl.load(ids_ptr + index, mask)

        # One scan counts both kinds: higher values in the low 16 bits, and ties in the high 16.
        is_higher = values > threshold
        is_tied = mask & (values == threshold)
        flags = is_higher.to(tl.int32) + (is_tied.to(tl.int32) << 16)
        counts = tl.cumsum(flags, 0)
        total = tl.sum(flags)
        is_kept = is_higher | (is_tied & (counts >> 16 <= max_ties))
        out_index = num_kept + (counts & 0xFFFF) + tl.minimum(counts >> 16, max_ties) - 1

        tl.debug_barrier()
        tl.store(out_values_ptr + out_index, values, is_kept)
        tl.store(out_ids_ptr + out_index, ids, is_kept)
        num_kept += (total & 0xFFFF) + tl.minimum(total >> 16, max_ties)
        max_ties -= tl.minimum(total >> 16, max_ties)

    tl.debug_barrier()
    return num_kept
