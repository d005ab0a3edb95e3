"""Where one sequence's whole pages are: in its table, set aside in the pool, or parked in host memory.

A page that was whole before any was left out is exact. It keeps its prefix key, under which sequences share it in the
pool and when parked. Any later page has a key that is no prefix key and names this lodging, and enters no cache.
"""

from collections import Counter
from collections.abc import Hashable
from itertools import islice

from pd.core.page_pool import PagePool
from pd.core.sequence import Sequence
from pd.kv_offload.swap import SwapSpace


class RefCountedSwap:
    """A page is parked once, and forgotten when the last sequence that parked it has ended."""

    def __init__(self, parking: SwapSpace) -> None:
        self.swap_in = parking.swap_in
        self._parking = parking
        self._owners = Counter[Hashable]()

    def swap_out(self, key: Hashable, page: int) -> bool:
        if key not in self._owners and not self._parking.swap_out(key, page):
            return False
        self._owners[key] += 1
        return True

    def free(self, key: Hashable) -> None:
        self._owners[key] -= 1
        if not self._owners[key]:
            del self._owners[key]
            self._parking.free(key)


class SparsePageTable:
    """No step may be in flight while it moves pages."""

    def __init__(self, sequence: Sequence, pool: PagePool, parking: RefCountedSwap, events: Counter[str]) -> None:
        self.lost: set[int] = set()
        self._sequence = sequence
        self._pool = pool
        self._parking = parking
        self._events = events

        self._exact_keys: list[bytes] = []
        self._left_out: set[int] = set()
        self._aside: dict[int, int] = {}  # left out and still held, with their places in the pool
        self._parked: set[int] = set()  # They stay so when they are recalled, and then leave without a copy.

    @property
    def is_stale(self) -> bool:
        """Whether the scheduler has taken the sequence's pages: it has ended, or must be computed again."""
        return (
            not self._sequence.pages
            or self._sequence.num_dropped_tokens != len(self._left_out) * self._pool.page_tokens
        )

    @property
    def whole_residents(self) -> int:
        return (self._sequence.num_computed_tokens - self._sequence.num_dropped_tokens) // self._pool.page_tokens

    def residents(self) -> list[int]:
        whole = self._sequence.num_computed_tokens // self._pool.page_tokens
        return [number for number in range(whole) if number not in self._left_out]

    def arrange(self, wanted: set[int], most_parked: int) -> None:
        """Pages leave before others come, so that a swap takes no more of the pool."""
        sequence, residents = self._sequence, self.residents()
        if not self._left_out:
            self._exact_keys = sequence.page_hashes[: sequence.num_hashed_pages]
        table, unfinished = dict(zip(residents, sequence.pages, strict=False)), sequence.pages[len(residents) :]

        for number in sorted(table.keys() - wanted):
            self._aside[number] = table.pop(number)
            self._left_out.add(number)
        table |= {number: self._aside.pop(number) for number in wanted & self._aside.keys()}
        self.swap_out(most_parked)
        for number in sorted(wanted - table.keys()):
            if (page := self._recall(number)) is not None:
                table[number] = page

        self._events["residency_recalled"] += len(self._left_out & table.keys())
        self._left_out -= table.keys()
        sequence.pages = [table[number] for number in sorted(table)] + unfinished
        sequence.num_dropped_tokens = len(self._left_out) * self._pool.page_tokens

    def swap_out(self, most: int) -> None:
        """Frees pages that were set aside, last first, as a prefix cache prefers. With no room they stay held."""
        for number in list(islice(reversed(self._aside), most)):
            if number not in self._parked:
                if not self._parking.swap_out(self._key(number), self._aside[number]):
                    self._events["residency_not_parked"] += 1
                    return
                self._parked.add(number)
                self._events["residency_parked"] += 1
            self._pool.release([self._aside.pop(number)])

    def close(self) -> None:
        self._pool.release([self._aside[number] for number in sorted(self._aside)])
        for number in self._parked:
            self._parking.free(self._key(number))

    def _key(self, number: int) -> Hashable:
        return self._exact_keys[number] if number < len(self._exact_keys) else (self, number)

    def _recall(self, number: int) -> int | None:
        """None if the pool is full, or the page is lost."""
        if (acquired := self._pool.acquire(self._exact_keys[number : number + 1], 1)) is None:
            return None
        [page], was_cached = acquired
        if was_cached or self._parking.swap_in(self._key(number), page):
            return page

        self._pool.release([page])
        self.lost.add(number)
        self._events["residency_lost"] += 1
        return None
