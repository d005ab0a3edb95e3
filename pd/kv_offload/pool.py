"""Connects page pools to the store: what a pool evicts is saved, and can be restored."""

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
    """A pool of pages or of state snapshots, with the store behind it.

    An entry's key in the store is its hash followed by `suffix`, so that both kinds can share one store.
    """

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

    def has(self, page_hash: bytes) -> bool:
        """Returns whether the page is in the pool or in the store."""
        return page_hash in self.pool.cached or page_hash + self.suffix in self.store.keys

    def restore_s(self, page_hash: bytes) -> float:
        """Estimates the time to bring a page that the node has into the pool."""
        if page_hash in self.pool.cached:
            return 0.0
        disk = self.store.disk
        reading_s = disk.read_rate.byte_s if disk and page_hash + self.suffix in disk.files else 0.0
        return self.size * (self._copy_rate.byte_s + reading_s)

    def restore(self, page_hash: bytes, data: Bytes) -> int:
        """Copies a stored page into a newly allocated one, which the caller then holds.

        The page enters the prefix cache unless the copy fails.
        """
        key = page_hash + self.suffix
        tier = "disk" if self.store.peek(key) is None else "host"
        self.store.discard(key)  # first, so that the page which this one evicts finds room
        page = self.pool.allocate()
        began_at = self._now()
        try:
            self._copier.write(page, data)
        except OSError as error:
            self._record_copy_error(error)
            return page

        self._copy_rate.add(self.size, self._now() - began_at)
        self.pool.cache_page(page, page_hash)
        self._events[f"offload_restored_{tier}"] += 1
        return page

    def _save(self, page_hash: bytes, page: int) -> None:
        """Stores a page that the pool is about to evict."""
        key = page_hash + self.suffix
        if key in self.store.keys:
            self.store.touch(key)
            return
        try:
            self._events["offload_saved"] += self.store.put(key, self._copier.read(page))
        except (OSError, MemoryError) as error:
            self._record_copy_error(error)

    def _record_copy_error(self, error: Exception) -> None:
        self._events["offload_copy_errors"] += 1
        if self._events["offload_copy_errors"].bit_count() == 1:  # Logs the 1st, 2nd, 4th, 8th, ... error.
            log.warning("a page could not be copied, so it will be computed again: %r", error)


@dataclass(frozen=True)
class OffloadedCache:
    """Says how much of a prefix the node has in any tier, and how much of that is worth restoring."""

    pages: OffloadedPool
    snapshots: OffloadedPool | None = None  # For a model with recurrent state, which resumes only at a snapshot.

    def resumable_prefix(self, hashes: list[bytes]) -> list[bytes]:
        """Returns the longest prefix of these hashes that the node has, and after which computation can resume."""
        counts = range(len(list(takewhile(self.pages.has, hashes))), 0, -1)
        return hashes[: next((count for count in counts if self._resumes_after(hashes[count - 1])), 0)]

    def worthwhile_prefix(self, hashes: list[bytes], page_s: float) -> list[bytes]:
        """Returns the resumable prefix that saves the most time, if computing a page takes `page_s`."""
        saved_s = 0.0
        best_s = 0.0
        best_count = 0
        for count, page_hash in enumerate(takewhile(self.pages.has, hashes), 1):
            saved_s += page_s - self.pages.restore_s(page_hash)
            if self._resumes_after(page_hash):
                net_s = saved_s - (self.snapshots.restore_s(page_hash) if self.snapshots else 0.0)
                if net_s > best_s:
                    best_s, best_count = net_s, count
        return hashes[:best_count]

    def _resumes_after(self, page_hash: bytes) -> bool:
        return self.snapshots is None or self.snapshots.has(page_hash)
