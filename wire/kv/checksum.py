"""The two checksums that verify a KV transfer, computed over host memory. They detect corruption, but not tampering.

Two host pools use XXH3. If either pool is on a GPU, both sides use a weighted sum, which a GPU can add up in parallel.
For that sum, the ranges are laid end to end and read as little-endian 32-bit words, in lines of `LINE_WORDS`. The sum
is the count of words, plus each word times its column's weight and its line's, modulo 2**63. Weights are odd, so a
change in any one word shows.
"""

from collections.abc import Iterator

import numpy as np
import xxhash
from numpy.typing import NDArray

from wire.kv.plan import Ranges

WORD_BYTES = 4
LINE_WORDS = 2048
SUM_MASK = 2**63 - 1

MULTIPLIERS = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
"""SplitMix64's constants. Its n-th number, made odd, weighs column n - 1 or line n - 1 - LINE_WORDS."""

_LINE_BYTES = LINE_WORDS * WORD_BYTES
_WINDOW_BYTES = 64 * _LINE_BYTES  # what is gathered at once


def xxh3_checksum(pool: NDArray[np.uint8], ranges: Ranges) -> int:
    """Returns the XXH3-64 of the ranges' bytes, in their order."""
    digest = xxhash.xxh3_64()
    for piece in ranges.slices():
        digest.update(pool[piece].data)
    return digest.intdigest()


def weighted_sum(pool: NDArray[np.uint8], ranges: Ranges) -> int:
    """Returns the weighted sum of the ranges' bytes, which equals the one that a GPU computes."""
    require_words(len(pool), ranges)
    column_weights = _weights(0, LINE_WORDS)
    total = ranges.size // WORD_BYTES
    next_weight = LINE_WORDS  # The lines' weights follow the columns'.
    for window in _windows(pool, ranges):
        line_sums = np.einsum("lc,c->l", window, column_weights)
        total += int(line_sums @ _weights(next_weight, len(line_sums)))
        next_weight += len(line_sums)
    return total & SUM_MASK


def require_words(pool_bytes: int, ranges: Ranges) -> None:
    """Raises ValueError unless every range lies inside the pool and is made of whole, aligned words."""
    offsets, lengths = ranges
    if ((offsets | lengths) % WORD_BYTES).any():
        raise ValueError(f"a range's offset or length is not a multiple of {WORD_BYTES} bytes")
    if ((offsets | lengths) < 0).any() or (lengths > pool_bytes - offsets).any():
        raise ValueError(f"a range lies outside the pool of {pool_bytes:,} bytes")


def _weights(first: int, count: int) -> NDArray[np.uint64]:
    """Returns `count` numbers of SplitMix64, each made odd, skipping the `first` ones."""
    step, *mixers = MULTIPLIERS
    bits = np.arange(first + 1, first + 1 + count, dtype=np.uint64) * np.uint64(step)
    for shift, mixer in zip((30, 27), mixers, strict=True):
        bits = (bits ^ (bits >> shift)) * np.uint64(mixer)
    bits ^= bits >> 31
    bits |= 1
    return bits


def _windows(pool: NDArray[np.uint8], ranges: Ranges) -> Iterator[NDArray[np.uint32]]:
    """Yields the ranges' bytes as [lines, LINE_WORDS] at a time, with the last line padded with zeros.

    A window that lies within one range is not copied.
    """
    memory = pool.data
    size = ranges.size
    ends = np.cumsum(ranges.lengths)  # of each range, when all are laid end to end
    starts = ends - ranges.lengths
    for start in range(0, size, _WINDOW_BYTES):
        end = min(start + _WINDOW_BYTES, size)
        overlapping = slice(np.searchsorted(ends, start, "right"), np.searchsorted(starts, end))
        shifts = ranges.offsets[overlapping] - starts[overlapping]
        lows = np.maximum(starts[overlapping], start) + shifts
        highs = np.minimum(ends[overlapping], end) + shifts

        pieces = [memory[low:high] for low, high in zip(lows.tolist(), highs.tolist(), strict=True)]
        if end % _LINE_BYTES:
            pieces.append(memoryview(bytes(-end % _LINE_BYTES)))
        yield np.frombuffer(pieces[0] if len(pieces) == 1 else b"".join(pieces), "<u4").reshape(-1, LINE_WORDS)
