"""Remembers ended attempts, so that a late message cannot bring one back."""

from collections import OrderedDict

from wire.messages import AttemptId

TOMBSTONE_TTL_S = 120.0
MAX_TOMBSTONES = 1_000_000


class Tombstones:
    """The attempts that ended within the last TOMBSTONE_TTL_S. Beyond MAX_TOMBSTONES, the oldest are dropped early."""

    def __init__(self) -> None:
        self._expiries: OrderedDict[AttemptId, float] = OrderedDict()

    def __contains__(self, attempt: AttemptId) -> bool:
        return attempt in self._expiries

    def add(self, attempt: AttemptId, now: float) -> None:
        self._expiries[attempt] = now + TOMBSTONE_TTL_S
        self._expiries.move_to_end(attempt)
        if len(self._expiries) > MAX_TOMBSTONES:
            self._expiries.popitem(last=False)

    def expire(self, now: float) -> None:
        while self._expiries and next(iter(self._expiries.values())) <= now:
            self._expiries.popitem(last=False)
