"""Batches on their way from rank 0 to the other ranks."""

import random

import msgpack

from pd.core.batch import ScheduledSequence
from pd.distributed.batches import BatchPacker, BatchUnpacker
from pd.distributed.messages import PackedBatch


def frame_of(packed):
    return msgpack.packb(packed.model_dump())


def test_a_rank_gets_each_batch_however_page_lists_grow_move_and_are_replaced():
    rng, packer, unpacker = random.Random(0), BatchPacker(4), BatchUnpacker()
    lists = [[number] for number in range(7)]
    for _ in range(300):
        rng.choice(lists).append(rng.randrange(1000))
        if rng.random() < 0.3:
            lists[rng.randrange(7)] = rng.choices(range(1000), k=rng.randrange(5))
        batch = [
            ScheduledSequence([rng.randint(-3, 9)], 1, pages, (2, 3), num_dropped_tokens=4, prefill_end=5, parent=row)
            for row, pages in enumerate(rng.choices(lists, k=rng.randint(1, 4)))
        ]
        received = PackedBatch.model_validate(msgpack.unpackb(frame_of(packer.pack(batch))))
        assert unpacker.unpack(received) == batch


def test_a_step_sends_only_the_new_page_and_the_rank_keeps_its_list():
    packer, unpacker = BatchPacker(4), BatchUnpacker()
    entry = ScheduledSequence([1], 9599, list(range(600)))
    [first] = unpacker.unpack(packer.pack([entry]))
    entry.pages.append(7)
    packed = packer.pack([entry])
    [second] = unpacker.unpack(packed)
    assert len(frame_of(packed)) < 150
    assert second.pages is first.pages and second.pages == [*range(600), 7]
