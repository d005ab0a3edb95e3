"""Tracks where each of one sequence's full pages is, and rewrites the sequence's page table.

A full page is resident (in the table), or dropped. A dropped page stays held in the pool until it has been swapped out
to host memory. A page's `number` is its index within the sequence, and `page` is its index in the pool.

A page that was full before any was dropped is exact. It keeps its prefix hash, under which sequences share it in the
pool and in the swap space. Any later page is lossy: its key names this table, and it never enters a prefix cache.
"""

from collections import Counter
from collections.abc import Hashable
from itertools import islice

from pd.core.page_pool import PagePool
from pd.core.sequence import Sequence
from pd.kv_offload.swap import RefCountedSwap


class SparsePageTable:
    """Moves one sequence's pages into and out of its page table. No step may be in flight while it does."""

    def __init__(self, sequence: Sequence, pool: PagePool, swap: RefCountedSwap, events: Counter[str]) -> None:
        self.lost: set[int] = set()
        """The dropped pages that could not be brought back. The sequence goes on without them."""
        self._sequence = sequence
        self._pool = pool
        self._swap = swap
        self._events = events

        self._exact_hashes: list[bytes] = []
        self._dropped: set[int] = set()
        self._pending_swap_out: dict[int, int] = {}  # the dropped pages that are still held, by number
        self._swapped_out: set[int] = set()  # A page keeps its copy when it is swapped in, so it is copied only once.

    @property
    def is_stale(self) -> bool:
        """Whether the scheduler has taken the sequence's pages, because it has ended or was preempted."""
        num_dropped_tokens = len(self._dropped) * self._pool.page_tokens
        return not self._sequence.pages or self._sequence.num_dropped_tokens != num_dropped_tokens

    @property
    def num_resident_pages(self) -> int:
        """How many full pages are in the table."""
        return (self._sequence.num_computed_tokens - self._sequence.num_dropped_tokens) // self._pool.page_tokens

    def residents(self) -> list[int]:
        """Returns the numbers of the full pages that are in the table."""
        num_full_pages = self._sequence.num_computed_tokens // self._pool.page_tokens
        return [number for number in range(num_full_pages) if number not in self._dropped]

    def arrange(self, wanted: set[int], max_swap_outs: int) -> None:
        """Makes the `wanted` pages resident, as far as they can be had, and drops the others.

        Pages leave before others come, so that an exchange needs no extra room in the pool.
        """
        sequence = self._sequence
        residents = self.residents()
        if not self._dropped:
            self._exact_hashes = sequence.page_hashes[: sequence.num_hashed_pages]
        table = dict(zip(residents, sequence.pages, strict=False))
        partial_pages = sequence.pages[len(residents) :]

        for number in sorted(table.keys() - wanted):
            self._pending_swap_out[number] = table.pop(number)
            self._dropped.add(number)
        table |= {number: self._pending_swap_out.pop(number) for number in wanted & self._pending_swap_out.keys()}
        self.swap_out(max_swap_outs)
        for number in sorted(wanted - table.keys()):
            if (page := self._swap_in(number)) is not None:
                table[number] = page

        self._events["residency_recalled"] += len(self._dropped & table.keys())
        self._dropped -= table.keys()
        sequence.pages = [table[number] for number in sorted(table)] + partial_pages
        sequence.num_dropped_tokens = len(self._dropped) * self._pool.page_tokens

    def swap_out(self, limit: int) -> None:
        """Swaps out and releases up to `limit` dropped pages. If the swap space is full, they stay held.

        Of pages dropped together the last goes first, so the prefix cache evicts a prefix after what follows it.
        """
        for number in list(islice(reversed(self._pending_swap_out), limit)):
            if number not in self._swapped_out:
                if not self._swap.swap_out(self._key(number), self._pending_swap_out[number]):
                    self._events["residency_not_parked"] += 1
                    return
                self._swapped_out.add(number)
                self._events["residency_parked"] += 1
            self._pool.release([self._pending_swap_out.pop(number)])

    def close(self) -> None:
        """Releases the dropped pages, in the pool and in the swap space."""
        self._pool.release([self._pending_swap_out[number] for number in sorted(self._pending_swap_out)])
        for number in self._swapped_out:
            self._swap.free(self._key(number))

    def _key(self, number: int) -> Hashable:
        """Returns a page's key in the swap space. Only an exact page's key is shared with other sequences."""
        return self._exact_hashes[number] if number < len(self._exact_hashes) else (self, number)

    def _swap_in(self, number: int) -> int | None:
        """Brings a page back from the prefix cache or the swap space.

        Returns its index in the pool, or None if the pool is full or the page is lost.
        """
        hashes = self._exact_hashes[number : number + 1]  # empty for a lossy page
        acquired = self._pool.acquire(hashes, 1)
        if acquired is None:
            return None
        [page], was_cached = acquired
        if was_cached or self._swap.swap_in(self._key(number), page):
            return page

        self._pool.release([page])
        self.lost.add(number)
        self._events["residency_lost"] += 1
        return None
