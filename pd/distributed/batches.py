"""Carries batches from rank 0 to the other ranks. Page lists stay on those ranks, and only their changes are sent.

Every batch that is packed must be unpacked, in order. That holds because a rank that misses a command ends the node.
"""

from collections.abc import Sequence

from pd.core.batch import ScheduledSequence
from pd.distributed.messages import PackedBatch
from pd.worker.page_tables import PageListTracker


class BatchPacker:
    """Packs rank 0's batches, of up to `max_sequences` entries."""

    def __init__(self, max_sequences: int) -> None:
        self._tracker = PageListTracker(max_sequences)

    def pack(self, batch: Sequence[ScheduledSequence]) -> PackedBatch:
        slots, updates = self._tracker.update([entry.pages for entry in batch])
        return PackedBatch(
            tokens=[entry.tokens for entry in batch],
            starts=[entry.start for entry in batch],
            states=[entry.states for entry in batch],
            num_dropped_tokens=[entry.num_dropped_tokens for entry in batch],
            prefill_ends=[entry.prefill_end for entry in batch],
            parents=[entry.parent for entry in batch],
            page_slots=slots,
            page_updates=list(updates),
        )


class BatchUnpacker:
    """Unpacks batches on another rank. A page list stays one object while it grows, as it does on rank 0."""

    def __init__(self) -> None:
        self._page_lists: dict[int, list[int]] = {}  # by slot

    def unpack(self, packed: PackedBatch) -> list[ScheduledSequence]:
        for slot, num_kept, new_pages in packed.page_updates:
            if num_kept:
                self._page_lists[slot] += new_pages
            else:
                self._page_lists[slot] = new_pages

        pages = [self._page_lists[slot] for slot in packed.page_slots]
        fields = packed.tokens, packed.starts, pages, packed.states, packed.num_dropped_tokens, packed.prefill_ends
        return list(map(ScheduledSequence, *fields, packed.parents))
