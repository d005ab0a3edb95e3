"""Collects the pages that one sequence is about to be placed on, a batch at a time, and holds them until it is.

First come its cached and its restored pages. Then come blank ones, so that what they evict is saved at a pace that
neither holds up the event loop nor outruns the disk.
"""

from collections.abc import Callable
from enum import Enum, auto
from itertools import islice, takewhile

from pd.tiers.copier import Bytes
from pd.tiers.disk import DiskJob
from pd.tiers.shelf import OffloadedPool
from pd.tiers.shelves import OffloadedCache

WRITE_WAIT_S = 1.0
"""For so long after it begins, a gathering waits for the disk to take the pages that it evicts."""


class PrefetchStatus(Enum):
    BUSY = auto()  # It has copied a batch, and could go on at once.
    WAITING = auto()
    DONE = auto()


class PrefetchOperation:
    def __init__(self, shelves: OffloadedCache, keys: list[bytes], count: int, now: Callable[[], float]) -> None:
        """Of `count` pages, the first of which should hold `keys`."""
        self._shelves = shelves
        self._pool = shelves.pages.pool
        self._store = shelves.pages.store
        self._keys = keys
        self._count = count
        self._now = now
        self._began_at = now()
        self._pages: list[int] = []
        self._reading: DiskJob | None = None

        for key in reversed(keys):  # Else the pages that these evict could push them out.
            self._store.touch(key)
        if shelves.snapshots and keys:
            self._store.touch(keys[-1] + shelves.snapshots.suffix)

    @property
    def lacking(self) -> int:
        return self._count - len(self._pages)

    def advance(self) -> PrefetchStatus:
        budget = self._store.batch_bytes
        while self.lacking:
            key = self._keys[len(self._pages)] if len(self._pages) < len(self._keys) else None
            if key is not None and (cached := self._pool.lookup([key])):
                self._pool.acquire([key], 1)
                self._pages += cached
            elif not self._pool.available:
                return PrefetchStatus.DONE
            elif key is None and self._pool.available > self._pool.evictable:
                self._pages.append(self._pool.allocate())
            elif budget <= 0:
                return PrefetchStatus.BUSY
            elif self._copy(key):
                budget -= self._shelves.pages.size
            else:
                return PrefetchStatus.WAITING
        return self._restore_checkpoint()

    def release(self) -> None:
        self._pool.release(self._pages)
        self._pages = []

    def _copy(self, key: bytes | None) -> bool:
        """Takes the next page, or gives up on its key. False: it must wait."""
        shelf, index = self._shelves.pages, len(self._pages)
        frees_room = key is not None and self._store.peek(key) is not None
        is_patient = self._now() - self._began_at < WRITE_WAIT_S
        if is_patient and not frees_room and self._store.is_congested(shelf.size):
            return False

        if key is None:
            self._pages.append(self._pool.allocate())
        elif (data := self._at_hand(key)) is not None:
            self._pages.append(shelf.restore(key, data))
        elif self._awaits(shelf, self._keys[index:]):
            return False
        if key not in self._pool.cached:
            del self._keys[index:]
        return True

    def _restore_checkpoint(self) -> PrefetchStatus:
        """It is not held, since every slot may be promised to a step. It is the last that would be evicted."""
        shelf = self._shelves.snapshots
        while shelf and shelf.pool.available and (keys := self._shelves.resumable_prefix(self._keys)):
            if keys[-1] in shelf.pool.cached:
                break
            if (data := self._at_hand(keys[-1] + shelf.suffix)) is not None:
                shelf.pool.release([shelf.restore(keys[-1], data)])
            elif self._awaits(shelf, keys[-1:]):
                return PrefetchStatus.WAITING
            else:
                self._keys = keys[:-1]
        return PrefetchStatus.DONE

    def _at_hand(self, name: bytes) -> Bytes | None:
        if self._reading and self._reading.has_ended and name in self._reading.pages:
            return self._reading.pages.pop(name)
        return self._store.peek(name)

    def _awaits(self, shelf: OffloadedPool, keys: list[bytes]) -> bool:
        """Has the first of these read, and those that follow it on the disk. False if there is no hope of it."""
        disk = self._store.disk
        if disk is None or disk.is_stalled or keys[0] + shelf.suffix not in disk.files:
            return False
        if self._reading is None or self._reading.has_ended:
            names = takewhile(disk.files.__contains__, (key + shelf.suffix for key in keys))
            self._reading = disk.read(list(islice(names, self._store.batch_bytes // shelf.size)))
        return True
