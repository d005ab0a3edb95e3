"""Restores a sequence's offloaded prefix into the pool before the sequence is allocated.

The `Prefetcher` delays the sequence, and runs a `PrefetchOperation` for it, one batch of copies for each poll. The
operation holds the pages until the scheduler allocates the sequence and finds them in the prefix cache. Only the
engine's thread calls this module, and it never waits for the disk.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from itertools import islice, takewhile

from pd.core.page_pool import HASH_BYTES, pages_for
from pd.core.scheduler import KVLoader, Scheduler
from pd.core.sequence import Sequence
from pd.kv_offload.copier import Bytes
from pd.kv_offload.disk import DiskJob
from pd.kv_offload.pool import OffloadedCache, OffloadedPool
from wire.messages import AttemptId

WRITE_WAIT_S = 1.0
"""For this long after it begins, a prefetch waits for the disk to save the pages that it evicts."""

UNMEASURED_TOKEN_S = 0.01
"""The assumed time to prefill one token, until the engine has measured it."""

SHORTEST_WAIT_S = 1.0
LONGEST_WAIT_S = 30.0
"""Within these bounds, a sequence waits for its stored pages for as long as computing them would take."""

LINGER_S = 10.0
"""How long prefetched pages are held for a sequence that is not allocated at once, as while its grammar compiles."""


class PrefetchStatus(Enum):
    """The result of advancing a prefetch."""

    BUSY = auto()  # It has copied a batch, and could go on at once.
    WAITING = auto()  # for the disk, or for room in the pool
    DONE = auto()  # The sequence need not wait any longer, though its prefix may be incomplete.


class PrefetchOperation:
    """Collects the pages that one sequence is about to be allocated, a batch at a time, and holds them until then.

    It takes the cached and the restored pages first. Then it takes empty pages for the remaining tokens, so that what
    these evict is saved at a pace that neither holds up the event loop nor outruns the disk.
    """

    def __init__(self, cache: OffloadedCache, hashes: list[bytes], count: int, now: Callable[[], float]) -> None:
        """Prepares to collect `count` pages, of which the first should hold the prefix with these hashes."""
        self._cache = cache
        self._pool = cache.pages.pool
        self._store = cache.pages.store
        self._hashes = hashes
        self._count = count
        self._now = now
        self._began_at = now()
        self._pages: list[int] = []
        self._read_job: DiskJob | None = None

        for page_hash in reversed(hashes):  # Otherwise the pages that they evict could push them out of the store.
            self._store.touch(page_hash)
        if cache.snapshots and hashes:
            self._store.touch(hashes[-1] + cache.snapshots.suffix)

    @property
    def num_missing(self) -> int:
        """How many pages are still to be collected."""
        return self._count - len(self._pages)

    def advance(self) -> PrefetchStatus:
        """Collects pages until it has all, has copied a batch, or must wait. It gives up if the pool runs out."""
        budget = self._store.batch_bytes
        while self.num_missing:
            page_hash = self._hashes[len(self._pages)] if len(self._pages) < len(self._hashes) else None
            if page_hash is not None and (cached := self._pool.lookup([page_hash])):
                self._pool.acquire([page_hash], 1)
                self._pages += cached
            elif not self._pool.available:
                return PrefetchStatus.DONE
            elif page_hash is None and self._pool.available > self._pool.evictable:  # A free page evicts nothing.
                self._pages.append(self._pool.allocate())
            elif budget <= 0:
                return PrefetchStatus.BUSY
            elif self._copy(page_hash):
                budget -= self._cache.pages.size
            else:
                return PrefetchStatus.WAITING
        return self._restore_snapshot()

    def release(self) -> None:
        """Releases the collected pages. Those of the prefix stay in the prefix cache."""
        self._pool.release(self._pages)
        self._pages = []

    def _copy(self, page_hash: bytes | None) -> bool:
        """Takes the next page, which may evict another. Returns False if it must wait for the disk.

        If the page belongs to the prefix and cannot be restored, the prefix ends before it.
        """
        offloaded = self._cache.pages
        index = len(self._pages)
        frees_room = page_hash is not None and self._store.peek(page_hash) is not None
        may_wait = self._now() - self._began_at < WRITE_WAIT_S
        if may_wait and not frees_room and self._store.is_congested(offloaded.size):
            return False

        if page_hash is None:
            self._pages.append(self._pool.allocate())
        elif (data := self._loaded(page_hash)) is not None:
            self._pages.append(offloaded.restore(page_hash, data))
        elif self._request_read(offloaded, self._hashes[index:]):
            return False
        if page_hash not in self._pool.cached:
            del self._hashes[index:]
        return True

    def _restore_snapshot(self) -> PrefetchStatus:
        """Restores the state snapshot at the prefix's end, or failing that an earlier one.

        The snapshot is not held, since every slot may be promised to a step. But it is the last that would be evicted.
        """
        offloaded = self._cache.snapshots
        while offloaded and offloaded.pool.available and (hashes := self._cache.resumable_prefix(self._hashes)):
            if hashes[-1] in offloaded.pool.cached:
                break
            if (data := self._loaded(hashes[-1] + offloaded.suffix)) is not None:
                offloaded.pool.release([offloaded.restore(hashes[-1], data)])
            elif self._request_read(offloaded, hashes[-1:]):
                return PrefetchStatus.WAITING
            else:
                self._hashes = hashes[:-1]
        return PrefetchStatus.DONE

    def _loaded(self, key: bytes) -> Bytes | None:
        """Returns an entry's bytes if a finished read or the host tier has them."""
        if self._read_job and self._read_job.has_ended and key in self._read_job.pages:
            return self._read_job.pages.pop(key)
        return self._store.peek(key)

    def _request_read(self, offloaded: OffloadedPool, hashes: list[bytes]) -> bool:
        """Makes sure that the first of these pages is being read, with those that follow it on disk.

        Returns False if it will not come: it is not on disk, or the disk is stalled.
        """
        disk = self._store.disk
        if disk is None or disk.is_stalled or hashes[0] + offloaded.suffix not in disk.files:
            return False
        if self._read_job is None or self._read_job.has_ended:
            keys = takewhile(disk.files.__contains__, (page_hash + offloaded.suffix for page_hash in hashes))
            self._read_job = disk.read(list(islice(keys, self._store.batch_bytes // offloaded.size)))
        return True


@dataclass
class PendingLoad:
    """A sequence that waits for its prefix, or whose prefetched pages wait for it."""

    sequence: Sequence
    then: Callable[[], object] | None  # ends the sequence's wait; None once the wait has ended
    deadline: float
    operation: PrefetchOperation | None = None  # None until the pool has room for it beside the earlier loads


class Prefetcher(KVLoader):
    """The scheduler's `KVLoader` for offloaded pages. It serves the oldest sequence first, and each has a deadline."""

    def __init__(
        self, scheduler: Scheduler, cache: OffloadedCache, events: Counter[str], now: Callable[[], float]
    ) -> None:
        self.store = cache.pages.store
        self.token_s = UNMEASURED_TOKEN_S
        """The time to prefill one token, against which restoring is weighed."""

        self.wake: Callable[[], object] = lambda: None
        """Called to ask for `poll` to be run soon."""

        self.on_release: Callable[[], object] = lambda: None
        """Called when a sequence's wait has ended or pages are free again, so that the engine schedules anew."""

        self._scheduler = scheduler
        self._pool = scheduler.pool
        self._cache = cache
        self._events = events
        self._now = now
        self._loads: dict[AttemptId, PendingLoad] = {}  # oldest first
        self.store.on_change = self._advertise
        scheduler.kv_loader = self

    def num_external_tokens(self, sequence: Sequence) -> int:
        return len(self._cache.resumable_prefix(self._scheduler.reusable_hashes(sequence))) * self._pool.page_tokens

    def start_or_poll_load(self, sequence: Sequence) -> bool:
        return sequence.attempt in self._loads or self.prefetch(sequence, partial(self._scheduler.allocate, sequence))

    def release(self, sequence: Sequence) -> None:
        self.drop(sequence.attempt)

    def prefetch(self, sequence: Sequence, then: Callable[[], object]) -> bool:
        """Starts loading the sequence's prefix.

        Returns True if the sequence must wait, and `then` will be called later. Otherwise it should be allocated now.
        """
        load = PendingLoad(sequence, then, self._now() + LONGEST_WAIT_S)
        self._loads[sequence.attempt] = load
        if self._advance(load) is PrefetchStatus.DONE:
            self._linger(load)
            return False
        self.wake()
        return True

    def drop(self, attempt: AttemptId) -> bool:
        """Releases the pages that were prefetched for an attempt. Returns False if the attempt was not here."""
        load = self._loads.pop(attempt, None)
        if load and load.operation:
            load.operation.release()
            self.wake()
        return load is not None

    def poll(self) -> bool:
        """Copies about one batch, and ends the wait of a finished or overdue load.

        Returns True if there is more to do at once.
        """
        self.store.poll()
        for attempt, load in list(self._loads.items()):
            is_late = self._now() >= load.deadline
            then = load.then
            if then is None:  # Its pages are waiting for the sequence to be allocated.
                if is_late:
                    self.drop(attempt)
                    self.on_release()
                continue

            status = PrefetchStatus.DONE if is_late else self._advance(load)
            if status is PrefetchStatus.DONE:
                self._linger(load)
                then()
                self.on_release()
                return True
            if status is PrefetchStatus.BUSY:
                return True
        return False

    def _linger(self, load: PendingLoad) -> None:
        """Ends the wait, and keeps the pages for LINGER_S more."""
        load.then = None
        load.deadline = self._now() + LINGER_S

    def _advance(self, load: PendingLoad) -> PrefetchStatus:
        """Advances a load. It starts only once the pool has room for it beside the earlier loads.

        A sequence that would not fit even alone is done at once, and waits in the scheduler instead.
        """
        if load.operation is None:
            hashes = self._scheduler.reusable_hashes(load.sequence)
            cached = self._pool.lookup(hashes)
            count = pages_for(len(load.sequence.tokens), self._pool.page_tokens)
            if not (self._scheduler.states.has_room() and self._pool.fits(cached, count)):
                return PrefetchStatus.DONE
            promised = sum(each.operation.num_missing for each in self._loads.values() if each.operation and each.then)
            if not self._pool.fits(cached, count + promised):
                return PrefetchStatus.WAITING
            prefix = self._choose_prefix(load, hashes, len(cached))
            load.operation = PrefetchOperation(self._cache, prefix, count, self._now)
        return load.operation.advance()

    def _choose_prefix(self, load: PendingLoad, hashes: list[bytes], num_cached: int) -> list[bytes]:
        """Returns the prefix that is faster to restore than to compute, and shortens the deadline to match."""
        page_s = self.token_s * self._pool.page_tokens
        count = max(num_cached, len(self._cache.worthwhile_prefix(hashes, page_s)))
        self._events["offload_too_slow"] += max(0, len(self._cache.resumable_prefix(hashes)) - count)
        load.deadline = min(load.deadline, self._now() + max(SHORTEST_WAIT_S, (count - num_cached) * page_s))
        return hashes[:count]

    def _advertise(self, key: bytes, added: bool) -> None:
        """Tells the pool, and so the routers, that the store has gained or lost a page."""
        if len(key) == HASH_BYTES:  # A snapshot's key has a suffix, and is not advertised.
            self._pool.record_event(key, added)
