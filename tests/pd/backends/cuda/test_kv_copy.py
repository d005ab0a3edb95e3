"""Copies and checksums of ranges on a device, and the same checksum on the host, against plain Python."""

import itertools
import mmap
import random
import struct

import numpy as np
import pytest
import torch

from tests.pd.backends.variants import GPU, INTERPRETER, on
from wire.kv import checksum
from wire.kv.plan import Copies, Ranges

kv_copy = pytest.importorskip("pd.backends.cuda.kv_copy")
pytestmark = on([INTERPRETER[0], GPU[0]])

POOL = 2**20
LENGTHS = {
    "one": [16],
    "vectors": [16, 4096, 65536, 32, 65552, 0, 200_000, 8192, 16],
    "words": [20, 65540, 4, 131072, 8188, 0, 36],
    "many": 40 * [16, 48],
    "none": [],
}


def scattered(lengths, seed):
    """Returns ranges of these lengths, out of order and with gaps between them."""
    offsets = [0] * len(lengths)
    end = 0
    for index in random.Random(seed).sample(range(len(lengths)), len(lengths)):
        offsets[index] = end + 16
        end = offsets[index] + lengths[index]
    return Ranges(np.array(offsets, np.int64), np.array(lengths, np.int64))


def on_device(data, variant):
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).to(variant.device)


def splitmix64():
    state = 0
    while True:
        bits = state = (state + 0x9E3779B97F4A7C15) % 2**64
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        yield bits ^ bits >> 31


def plain_sum(stream):
    words = [word for (word,) in struct.iter_unpack("<I", stream)]
    weights = [number | 1 for number in itertools.islice(splitmix64(), 2048 + len(words) // 2048 + 1)]
    terms = (word * weights[at % 2048] * weights[2048 + at // 2048] for at, word in enumerate(words))
    return (len(words) + sum(terms)) % 2**63


@pytest.mark.parametrize("lengths", LENGTHS.values(), ids=LENGTHS)
def test_a_copy_writes_its_ranges_and_nothing_else(variant, lengths):
    source = random.Random(0).randbytes(POOL)
    expected = bytearray(random.Random(1).randbytes(POOL))
    target = on_device(expected, variant)
    copies = Copies(scattered(lengths, 2), scattered(lengths, 3))
    kv_copy.copy(on_device(source, variant), target, copies)

    for here, there in zip(copies.source.slices(), copies.target.slices(), strict=True):
        expected[there] = source[here]
    assert target.cpu().numpy().tobytes() == expected


@pytest.mark.parametrize("lengths", LENGTHS.values(), ids=LENGTHS)
def test_device_and_host_give_the_same_sum(variant, lengths):
    pool = random.Random(0).randbytes(POOL)
    ranges = scattered(lengths, 2)
    expected = plain_sum(b"".join(pool[piece] for piece in ranges.slices()))
    assert kv_copy.weighted_sum(on_device(pool, variant), ranges).item() == expected
    assert checksum.weighted_sum(np.frombuffer(pool, np.uint8), ranges) == expected


@pytest.mark.parametrize("length", [64, 36])
def test_offsets_pass_32_bits(variant, length):
    """The host maps pages only as they are touched."""
    size = 2**32 + 2**16
    data = random.Random(0).randbytes(length)
    if variant.device == "cpu":
        pool = torch.frombuffer(mmap.mmap(-1, size), dtype=torch.uint8)
    else:
        pool = torch.empty(size, dtype=torch.uint8, device=variant.device)
    first, second = (Ranges(np.array([2**32 + offset]), np.array([length])) for offset in (16, 4096))
    pool[2**32 + 16 :][:length] = on_device(data, variant)

    kv_copy.copy(pool, pool, Copies(first, second))
    assert pool[2**32 + 4096 :][:length].cpu().numpy().tobytes() == data
    assert kv_copy.weighted_sum(pool, second).item() == plain_sum(data)


@pytest.mark.parametrize(
    ("source", "target", "cause"),
    [
        ((0, 16), (52, 16), "outside"),
        ((52, 16), (0, 16), "outside"),
        ((0, 16), (2, 16), "multiple"),
        ((0, 16), (0, 32), "differ"),
    ],
)
def test_a_bad_copy_is_refused_before_a_byte_moves(variant, source, target, cause):
    pools = on_device(64 * b"\1", variant), on_device(bytes(64), variant)
    with pytest.raises(ValueError, match=cause):
        kv_copy.copy(*pools, Copies(*(Ranges(*np.array([pair]).T) for pair in (source, target))))
    assert not pools[1].any()
