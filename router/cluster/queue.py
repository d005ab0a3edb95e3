"""The router's queue, which holds the requests that have no lease. No operation scans it.

An entry is in the queue until it gets a lease. It is *waiting* while it has no attempt, and *reserving* while its
attempt asks a decode node for the lease. The decode nodes' slots bound the number of reserving entries.
"""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from router.cluster.attempts import Attempt
from router.cluster.placement import AttemptHistory
from router.cluster.request import Request


@dataclass(eq=False)
class RequestGroup:
    """One API call's requests, one for each prompt and choice. They are admitted, refused and timed out together."""

    arrival: int
    members: dict["RequestEntry", None] = field(default_factory=dict)  # those that have not ended, in order
    active: set["RequestEntry"] = field(default_factory=set)  # the members that have an attempt
    num_later_choices: int = 0  # admitted requests that are submitted once their prompt has been prefilled
    served_at: float | None = None  # when a member was last seen to hold a lease


@dataclass(eq=False)
class RequestEntry:
    """The dispatcher's record of a request, from its arrival to its end.

    It outlives the request's stay in the queue.
    """

    request: Request
    group: RequestGroup
    number: int  # unique and rising, which breaks ties in the queue's orders
    waiting_since: float
    due_at: float = 0.0  # when its timeout is next checked
    attempt: Attempt | None = None
    attempts: int = 0
    overtaken: int = 0  # how many later requests have got their leases first
    unread_tokens: int = 0  # tokens that were emitted, and that the client has not taken yet
    leased_at: float | None = None  # when it got its first lease
    has_begun: bool = False  # `Leased` was emitted, so the reply's headers may have been sent.
    is_backpressured: bool = False  # It gave up its lease, and stays out of the queue until its client catches up.
    # It waits for a prefill node and gets the next slot there that is not reserved for short prompts, so overtaking
    # it does no harm.
    waits_for_prefill_node: bool = False
    is_held_by_isolation: bool = False  # It is isolated, and other isolated requests occupy some nodes. See `poison`.
    last_tried_round: int = -1  # the dispatcher's round in which it last found no room
    history: AttemptHistory = field(default_factory=AttemptHistory)
    prompt_tokens: int = field(init=False)

    def __post_init__(self) -> None:
        self.prompt_tokens = len(self.request.prompt)


class _SortedEntries:
    """Entries sorted by some of their attributes, which must not change while an entry is here."""

    def __init__(self, *attributes: str) -> None:
        self._key = attrgetter(*attributes, "number")
        self._entries: list[RequestEntry] = []

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, entry: RequestEntry) -> bool:
        return self._find(entry) is not None

    def __iter__(self) -> Iterator[RequestEntry]:
        """Yields the entries in order. The caller may add and remove entries meanwhile."""
        index = 0
        while index < len(self._entries):
            entry = self._entries[index]
            key = self._key(entry)
            yield entry
            index = bisect_right(self._entries, key, key=self._key)

    def add(self, entry: RequestEntry) -> None:
        if entry not in self:
            insort(self._entries, entry, key=self._key)

    def discard(self, entry: RequestEntry) -> None:
        if (index := self._find(entry)) is not None:
            del self._entries[index]

    def _find(self, entry: RequestEntry) -> int | None:
        index = bisect_left(self._entries, self._key(entry), key=self._key)
        return index if index < len(self._entries) and self._entries[index] is entry else None


class RequestQueue:
    """Indexes the entries by arrival, and the waiting ones also by prompt length and by their next timeout check."""

    def __init__(self) -> None:
        self._by_arrival = _SortedEntries("group.arrival")
        self._by_length = _SortedEntries("prompt_tokens", "group.arrival")
        self._by_due_time = _SortedEntries("due_at")
        self._counted_entries: set[RequestEntry] = set()

    def __contains__(self, entry: RequestEntry) -> bool:
        return entry in self._by_arrival

    @property
    def num_waiting(self) -> int:
        return len(self._by_length)

    @property
    def num_counted(self) -> int:
        """The number of entries that count against --max-queue. A request that found a node on arrival does not."""
        return len(self._counted_entries)

    def is_counted(self, entry: RequestEntry) -> bool:
        return entry in self._counted_entries

    def oldest_first(self) -> Iterator[RequestEntry]:
        """Yields the waiting and the reserving entries."""
        return iter(self._by_arrival)

    def shortest_first(self) -> Iterator[RequestEntry]:
        """Yields the waiting entries."""
        return iter(self._by_length)

    def first_due(self, now: float) -> RequestEntry | None:
        """Returns a waiting entry whose timeout is due to be checked, if there is one."""
        entry = next(iter(self._by_due_time), None)
        return entry if entry is not None and entry.due_at <= now else None

    def enqueue(self, entry: RequestEntry, due_at: float) -> None:
        """Adds the entry as a waiting one, or makes it one, or changes the time that it is due."""
        self._by_due_time.discard(entry)
        entry.due_at = due_at
        self._by_due_time.add(entry)
        self._by_length.add(entry)
        self._by_arrival.add(entry)
        self._counted_entries.add(entry)

    def set_reserving(self, entry: RequestEntry) -> None:
        """Adds the entry as a reserving one, or makes it one. It is still counted, in case the node declines."""
        self._by_due_time.discard(entry)
        self._by_length.discard(entry)
        self._by_arrival.add(entry)

    def stop_counting(self, entry: RequestEntry) -> None:
        """Stops counting a reserving entry against --max-queue."""
        self._counted_entries.discard(entry)

    def discard(self, entry: RequestEntry) -> None:
        self._by_due_time.discard(entry)
        self._by_length.discard(entry)
        self._by_arrival.discard(entry)
        self._counted_entries.discard(entry)
