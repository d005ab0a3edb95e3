"""Decides in which order waiting requests are tried, and how often one may be overtaken.

Requests are tried oldest first. One that must wait is passed over, so a long prompt does not block short ones that fit.
After LOOK_AHEAD requests have been passed over, the rest are tried shortest first, until one must wait. This keeps the
cost of an event independent of the queue's length.

A request that waits for a decode node is starving once it has been overtaken MAX_OVERTAKES times. Nothing behind it is
tried until it has its lease.
"""

import itertools
from collections.abc import Callable

from router.cluster.queue import RequestEntry, RequestQueue

MAX_OVERTAKES = 8
"""How many later requests may get their leases before a request that waits for a decode node."""

LOOK_AHEAD = 16
"""How many waiting requests the oldest-first search passes over."""

MAX_ISOLATED_PASSED = 64
"""How many more it passes over if they wait only for a node without another isolated request. See `poison`."""


def try_waiting(queue: RequestQueue, try_start: Callable[[RequestEntry], bool]) -> None:
    """Calls `try_start` on requests in the policy's order. It returns False for one that must go on waiting."""
    passed: set[RequestEntry] = set()
    num_isolated = 0
    for entry in queue.oldest_first():
        if not try_start(entry):
            passed.add(entry)
            num_isolated += entry.is_held_by_isolation
        if _is_starving(entry):
            return
        if len(passed) - min(num_isolated, MAX_ISOLATED_PASSED) >= LOOK_AHEAD:
            break

    for entry in queue.shortest_first():
        if entry not in passed and not try_start(entry):
            num_isolated += entry.is_held_by_isolation
            if not entry.is_held_by_isolation or num_isolated > MAX_ISOLATED_PASSED:
                return


def count_overtakes(queue: RequestQueue, leased: RequestEntry) -> None:
    """Counts one overtake for each request that is ahead of `leased` in the queue, unless it waits for a prefill node.

    It stops after LOOK_AHEAD waiting requests.
    """
    num_waiting = 0
    for earlier in queue.oldest_first():
        if earlier is leased or num_waiting == LOOK_AHEAD:
            return
        earlier.overtaken += not earlier.waits_for_prefill_node
        num_waiting += earlier.attempt is None


def has_starving_request(queue: RequestQueue) -> bool:
    """Returns True if one of the oldest LOOK_AHEAD waiting requests may not be overtaken again."""
    waiting = (entry for entry in queue.oldest_first() if entry.attempt is None)
    return any(map(_is_starving, itertools.islice(waiting, LOOK_AHEAD)))


def _is_starving(entry: RequestEntry) -> bool:
    return entry.overtaken >= MAX_OVERTAKES and not entry.waits_for_prefill_node
