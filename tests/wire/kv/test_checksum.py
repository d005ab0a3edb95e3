"""The weighted sum: what it notices and what it does not. The GPU's tests hold both forms against plain Python."""

import numpy as np
import pytest

from wire.kv.checksum import LINE_WORDS, weighted_sum
from wire.kv.plan import Ranges

LINE = 4 * LINE_WORDS
SIZE = 150 * LINE + 40


def ranges(*pairs):
    return Ranges(*np.array(pairs, np.int64).reshape(-1, 2).T)


def whole(stream):
    return weighted_sum(stream, ranges((0, len(stream))))


@pytest.fixture
def stream():
    return np.random.default_rng(0).integers(0, 256, SIZE, np.uint8)


def test_single_words_take_the_published_numbers_of_splitmix64_as_their_weights():
    first, second = 0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4 | 1
    left, right = (whole(np.array(words, "<u4").view(np.uint8)) - 2 for words in ([1, 0], [0, 1]))
    assert left % 2 == 1
    assert left * second % 2**63 == right * first % 2**63


@pytest.mark.parametrize("cuts", [1, 7, 5000])
def test_the_sum_does_not_depend_on_how_the_stream_is_cut_or_where_its_ranges_lie(stream, cuts):
    random = np.random.default_rng(cuts)
    pieces = np.split(stream, np.sort(random.integers(0, SIZE // 4, cuts)) * 4)
    pool, placed, end = np.full(SIZE + 4 * len(pieces), 0xFF, np.uint8), {}, 0
    for index in random.permutation(len(pieces)):
        size = len(pieces[index])
        pool[end : end + size], placed[index] = pieces[index], (end, size)
        end += size + 4

    assert weighted_sum(pool, ranges(*(placed[index] for index in range(len(pieces))))) == whole(stream)


def test_swapped_zeroed_stale_and_shifted_data_each_give_another_sum(stream):
    damaged = [np.roll(stream, 4), np.roll(stream, LINE), np.append(stream, np.zeros(4, np.uint8))]
    for size in (4, 16, LINE, 64 * LINE):
        first, second = slice(0, size), slice(size, 2 * size)
        swapped, zeroed, stale = stream.copy(), stream.copy(), stream.copy()
        swapped[first], swapped[second] = stream[second], stream[first]
        zeroed[second], stale[second] = 0, stream[first]
        damaged += [swapped, zeroed, stale]
    for bit in range(32):
        damaged.append(flipped := stream.copy())
        flipped.view("<u4")[-1] ^= 1 << bit

    assert len({whole(each) for each in [stream, *damaged]}) == 1 + len(damaged)


@pytest.mark.parametrize(
    ("pair", "cause"), [((2, 8), "multiple"), ((0, 6), "multiple"), ((-4, 8), "outside"), ((SIZE - 4, 8), "outside")]
)
def test_a_range_that_is_not_whole_words_of_the_pool_is_refused(stream, pair, cause):
    with pytest.raises(ValueError, match=cause):
        weighted_sum(stream, ranges((0, 4), pair))
