"""Decides how long a request may wait in the queue.

Until some request of a reply has had a lease, the limit is --queue-timeout. After that the reply may have begun, and a
429 can no longer be sent. Its requests then wait RESUME_WAIT_S longer, and the time in which any of them holds a lease
does not count. That extension needs a decode node that could serve them: without one, --queue-timeout applies again.
"""

import math

from router.cluster.nodes import NodeRegistry
from router.cluster.placement import smallest_suitable
from router.cluster.queue import RequestEntry

RESUME_WAIT_S = 600.0
"""The extra time that a request may wait once its reply has had a lease."""

MIN_REVIEW_S = 1.0
"""A request with extra time is checked once in each --queue-timeout, but no more often than this."""


class QueueTimeouts:
    """Computes the deadlines of waiting requests."""

    def __init__(self, registry: NodeRegistry, timeout_s: float) -> None:
        self._registry = registry
        self._timeout_s = timeout_s
        self._decode_left_at = -math.inf

    def on_decode_node_leaving(self, now: float) -> None:
        """Records that a decode node is draining or was lost. Its replacement gets one timeout from now to join."""
        self._decode_left_at = now

    def first_check_at(self, entry: RequestEntry) -> float:
        return entry.waiting_since + self._timeout_s

    def check(self, entry: RequestEntry, now: float) -> float | None:
        """Returns the time of the request's next check, or None if it has timed out."""
        group = entry.group
        if any(member.attempt is not None and member.attempt.leased for member in group.active):
            group.served_at = now
        deadline = self._deadline(entry)
        if group.served_at is None and group.active:  # Another member is about to get the group's first lease.
            deadline = now + MIN_REVIEW_S

        if now >= deadline:
            return None
        return min(deadline, now + max(self._timeout_s, MIN_REVIEW_S))

    def _deadline(self, entry: RequestEntry) -> float:
        served_at = entry.group.served_at
        if served_at is None:
            return entry.waiting_since + self._timeout_s
        deadline = max(entry.waiting_since, served_at) + RESUME_WAIT_S + self._timeout_s
        if smallest_suitable(self._registry, entry.request):
            return deadline
        return min(deadline, max(entry.waiting_since, self._decode_left_at) + self._timeout_s)
