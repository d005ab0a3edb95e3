"""Ties one pool, of pages or of checkpoints, to the store: what it evicts is saved, and can be put back.

How much of a prefix the node has, and how much of that is worth bringing back.
"""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile

from pd.core.page_pool import PagePool
from pd.kv_offload.bandwidth import BandwidthEstimator
from pd.kv_offload.copier import Bytes, PageCopier
from pd.kv_offload.store import TieredStore

log = logging.getLogger(__name__)


class OffloadedPool:
    """A key's name in the store is the key and the shelf's suffix."""

    def __init__(
        self,
        pool: PagePool,
        copier: PageCopier,
        store: TieredStore,
        events: Counter[str],
        now: Callable[[], float],
        suffix: bytes = b"",
    ) -> None:
        self.pool = pool
        self.store = store
        self.size = copier.size
        self.suffix = suffix
        self._copier = copier
        self._events = events
        self._now = now
        self._copy_rate = BandwidthEstimator(now)
        pool.before_eviction = self._save

    def has(self, key: bytes) -> bool:
        return key in self.pool.cached or key + self.suffix in self.store.keys

    def restore_s(self, key: bytes) -> float:
        """How long it should take to get one that it has into the pool."""
        if key in self.pool.cached:
            return 0.0
        disk = self.store.disk
        reading_s = disk.read_rate.byte_s if disk and key + self.suffix in disk.files else 0.0
        return self.size * (self._copy_rate.byte_s + reading_s)

    def restore(self, key: bytes, data: Bytes) -> int:
        """A page that the caller holds. It is in the cache unless the copy has failed."""
        name = key + self.suffix
        tier = "disk" if self.store.peek(name) is None else "host"
        self.store.discard(name)  # first, so that the page which this one evicts finds room
        page, began_at = self.pool.allocate(), self._now()
        try:
            self._copier.write(page, data)
        except OSError as error:
            self._failed(error)
            return page

        self._copy_rate.add(self.size, self._now() - began_at)
        self.pool.cache_page(page, key)
        self._events[f"offload_restored_{tier}"] += 1
        return page

    def _save(self, key: bytes, page: int) -> None:
        name = key + self.suffix
        if name in self.store.keys:
            self.store.touch(name)
            return
        try:
            self._events["offload_saved"] += self.store.put(name, self._copier.read(page))
        except (OSError, MemoryError) as error:
            self._failed(error)

    def _failed(self, error: Exception) -> None:
        self._events["offload_copy_errors"] += 1
        if self._events["offload_copy_errors"].bit_count() == 1:  # ever more rarely
            log.warning("a page could not be copied, so it will be computed again: %r", error)


@dataclass(frozen=True)
class OffloadedCache:
    pages: OffloadedPool
    snapshots: OffloadedPool | None = None  # With recurrent state, computing can resume only where there is one.

    def resumable_prefix(self, keys: list[bytes]) -> list[bytes]:
        """The longest start of these pages that computing could go on from."""
        counts = range(len(list(takewhile(self.pages.has, keys))), 0, -1)
        return keys[: next((count for count in counts if self._resumes_after(keys[count - 1])), 0)]

    def worthwhile_prefix(self, keys: list[bytes], page_s: float) -> list[bytes]:
        """The start that saves the most time, if a page takes so long to compute."""
        best_s, best, saved_s = 0.0, 0, 0.0
        for count, key in enumerate(takewhile(self.pages.has, keys), 1):
            saved_s += page_s - self.pages.restore_s(key)
            if self._resumes_after(key):
                net_s = saved_s - (self.snapshots.restore_s(key) if self.snapshots else 0.0)
                if net_s > best_s:
                    best_s, best = net_s, count
        return keys[:best]

    def _resumes_after(self, key: bytes) -> bool:
        return self.snapshots is None or self.snapshots.has(key)
