"""Holds sequences back while their pages are gathered. It does no I/O, and only the engine's thread calls it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from pd.core.pool import pages_for
from pd.core.prefix import HASH_BYTES
from pd.core.scheduler import KVLoader, Scheduler
from pd.core.sequence import Sequence
from pd.tiers.gathering import PrefetchOperation, PrefetchStatus
from pd.tiers.shelves import OffloadedCache
from wire.messages import AttemptId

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
