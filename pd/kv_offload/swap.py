"""Swap space: host memory for pages of running sequences, under keys that their owners choose.

Unlike an offloaded prefix, such a page could not be computed again. So it stays in host memory until it is freed, and
offloaded prefixes make way for it. Routers never hear of these pages.

Only the engine's thread calls this module. No step may be writing a page that is swapped out, or using one that is
swapped in.
"""

from collections import Counter
from collections.abc import Hashable

from pd.kv_offload.copier import Bytes, PageCopier
from pd.kv_offload.store import TieredStore


class SwapSpace:
    """Keeps copies of pages in host memory that it reserves from the store."""

    def __init__(self, store: TieredStore, copier: PageCopier) -> None:
        self._store = store
        self._copier = copier
        self._pages: dict[Hashable, Bytes] = {}

    def __len__(self) -> int:
        return len(self._pages)

    def swap_out(self, key: Hashable, page: int) -> bool:
        """Copies a page out. Returns False if there is no room or the copy fails, and then the page must stay held."""
        try:
            data = self._copier.read(page)
        except (OSError, MemoryError):
            return False
        if key not in self._pages and not self._store.reserve(data.size):
            return False
        self._pages[key] = data
        return True

    def swap_in(self, key: Hashable, page: int) -> bool:
        """Copies the entry into a page, and keeps the entry.

        Returns False if there is no such entry or the copy fails, and then the page holds nothing of use.
        """
        if key not in self._pages:
            return False
        try:
            self._copier.write(page, self._pages[key])
        except OSError:
            return False
        return True

    def free(self, key: Hashable) -> None:
        """Removes an entry, if there is one, and returns its memory to the store."""
        if (data := self._pages.pop(key, None)) is not None:
            self._store.unreserve(data.size)


class RefCountedSwap:
    """Lets sequences share entries: a page is swapped out once, and freed when its last owner frees it."""

    def __init__(self, swap: SwapSpace) -> None:
        self.swap_in = swap.swap_in
        self._swap = swap
        self._ref_counts = Counter[Hashable]()

    def swap_out(self, key: Hashable, page: int) -> bool:
        """Adds a reference to the entry, and copies the page out if it is the first. Returns False if that fails."""
        if key not in self._ref_counts and not self._swap.swap_out(key, page):
            return False
        self._ref_counts[key] += 1
        return True

    def free(self, key: Hashable) -> None:
        """Drops a reference to the entry."""
        self._ref_counts[key] -= 1
        if not self._ref_counts[key]:
            del self._ref_counts[key]
            self._swap.free(key)
