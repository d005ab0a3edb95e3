"""Ties one pool, of pages or of checkpoints, to the store: what it evicts is saved, and can be put back."""

import logging
from collections import Counter
from collections.abc import Callable

from pd.core.pool import PagePool
from pd.tiers.copier import Bytes, PageCopier
from pd.tiers.rate import BandwidthEstimator
from pd.tiers.store import TieredStore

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
