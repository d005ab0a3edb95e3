"""Collects the pages that one sequence is about to be placed on, a batch at a time, and holds them until it is.

First come its cached and its restored pages. Then come blank ones, so that what they evict is saved at a pace that
neither holds up the event loop nor outruns the disk.

Holds sequences back while their pages are gathered. It does no I/O, and only the engine's thread calls it.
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


UNMEASURED_TOKEN_S = 0.01
SHORTEST_WAIT_S = 1.0
LONGEST_WAIT_S = 30.0
"""Between these, a sequence waits for as long as computing its stored pages would take."""

LINGER_S = 10.0
"""How long gathered pages are held for a sequence that is not placed at once, such as one whose grammar compiles."""


@dataclass
class PendingLoad:
    sequence: Sequence
    then: Callable[[], object] | None  # None once it has been let through
    deadline: float
    gathering: PrefetchOperation | None = None  # None until the pool has room for it beside the earlier ones


class Prefetcher(KVLoader):
    def __init__(
        self, scheduler: Scheduler, shelves: OffloadedCache, events: Counter[str], now: Callable[[], float]
    ) -> None:
        self.store = shelves.pages.store
        self.token_s = UNMEASURED_TOKEN_S
        self.wake: Callable[[], object] = lambda: None
        """Asks for a turn."""

        self.on_release: Callable[[], object] = lambda: None
        """A sequence has been let through, or pages are free again."""

        self._scheduler = scheduler
        self._pool = scheduler.pool
        self._shelves = shelves
        self._events = events
        self._now = now
        self._arrivals: dict[AttemptId, PendingLoad] = {}  # oldest first
        self.store.on_change = self._advertise
        scheduler.kv_loader = self

    def num_external_tokens(self, sequence: Sequence) -> int:
        return len(self._shelves.resumable_prefix(self._scheduler.reusable_hashes(sequence))) * self._pool.page_tokens

    def is_loading(self, sequence: Sequence) -> bool:
        return sequence.attempt in self._arrivals or self.prefetch(
            sequence, partial(self._scheduler.allocate, sequence)
        )

    def cancel(self, sequence: Sequence) -> None:
        self.drop(sequence.attempt)

    def prefetch(self, sequence: Sequence, then: Callable[[], object]) -> bool:
        """True if the sequence must wait, and `then` will be called. Else it should be placed now."""
        arrival = self._arrivals[sequence.attempt] = PendingLoad(sequence, then, self._now() + LONGEST_WAIT_S)
        if self._advance(arrival) is PrefetchStatus.DONE:
            self._linger(arrival)
            return False
        self.wake()
        return True

    def drop(self, attempt: AttemptId) -> bool:
        """Gives back what was gathered for it. False if it was not here."""
        if (arrival := self._arrivals.pop(attempt, None)) and arrival.gathering:
            arrival.gathering.release()
            self.wake()
        return arrival is not None

    def poll(self) -> bool:
        """Copies about a batch. True if there is more to do at once."""
        self.store.poll()
        for attempt, arrival in list(self._arrivals.items()):
            is_late = self._now() >= arrival.deadline
            if (then := arrival.then) is None:
                if is_late:
                    self.drop(attempt)
                    self.on_release()
            elif is_late or (turn := self._advance(arrival)) is PrefetchStatus.DONE:
                self._linger(arrival)
                then()
                self.on_release()
                return True
            elif turn is PrefetchStatus.BUSY:
                return True
        return False

    def _linger(self, arrival: PendingLoad) -> None:
        arrival.then, arrival.deadline = None, self._now() + LINGER_S

    def _advance(self, arrival: PendingLoad) -> PrefetchStatus:
        if arrival.gathering is None:
            keys = self._scheduler.reusable_hashes(arrival.sequence)
            cached, count = self._pool.lookup(keys), pages_for(len(arrival.sequence.tokens), self._pool.page_tokens)
            if not (self._scheduler.states.has_room() and self._pool.fits(cached, count)):
                return PrefetchStatus.DONE
            promised = sum(each.gathering.lacking for each in self._arrivals.values() if each.gathering and each.then)
            if not self._pool.fits(cached, count + promised):
                return PrefetchStatus.WAITING
            arrival.gathering = PrefetchOperation(
                self._shelves, self._choose(arrival, keys, len(cached)), count, self._now
            )
        return arrival.gathering.advance()

    def _choose(self, arrival: PendingLoad, keys: list[bytes], cached: int) -> list[bytes]:
        page_s = self.token_s * self._pool.page_tokens
        count = max(cached, len(self._shelves.worthwhile_prefix(keys, page_s)))
        self._events["offload_too_slow"] += max(0, len(self._shelves.resumable_prefix(keys)) - count)
        arrival.deadline = min(arrival.deadline, self._now() + max(SHORTEST_WAIT_S, (count - cached) * page_s))
        return keys[:count]

    def _advertise(self, name: bytes, added: bool) -> None:
        if len(name) == HASH_BYTES:  # not a checkpoint
            self._pool.record_event(name, added)
