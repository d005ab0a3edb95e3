"""Finds poison requests, whose prompts crash the nodes that compute them.

Every prompt that a node was computing when it crashed becomes a *suspect*. Most suspects are innocent, and their next
token clears them. Until then a suspect is *isolated*: no node runs two isolated requests at once, so that another crash
points at one prompt. A prompt that is present at too many crashes is *blocked* for REMEMBER_S.
"""

import math
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from router.cluster.request import Request
from wire.messages import Role

REMEMBER_S = 600.0
MAX_SUSPECTS = 10_000

MAX_CRASHES = 3
"""A prompt that was present at this many crashes is blocked, once it is the only earlier suspect at a crash."""

MAX_DECODE_CRASHES = 2
"""The limit is lower for decode nodes, because a cluster can serve without prefill nodes but not without these."""


class Interval(NamedTuple):
    """The time for which an attempt was on a node."""

    began_at: float
    ended_at: float


@dataclass
class CrashRecord:
    """The crashes that one prompt was present at, as the roles of the nodes that crashed."""

    last_crash_at: float = -math.inf
    crashes: list[Role] = field(default_factory=list)
    is_blocked: bool = False


class PoisonRequestTracker:
    """Keeps a crash record for each suspect prompt. `request in tracker` is True for a suspect."""

    def __init__(self) -> None:
        self._records: OrderedDict[bytes, CrashRecord] = OrderedDict()

    def __contains__(self, request: Request) -> bool:
        return self._find(request) is not None

    def is_blocked(self, request: Request) -> bool:
        record = self._find(request)
        return record is not None and record.is_blocked

    def is_isolated(self, request: Request) -> bool:
        """Returns True if the request may not share a node with another isolated one.

        A request that was already decoding is isolated only after its second crash, so that a node's batch resumes
        together.
        """
        record = self._find(request)
        return record is not None and (not request.generated or len(record.crashes) > 1)

    def record_crash(self, present: dict[Request, Interval], role: Role) -> None:
        """Records one node's crash against the requests that it was computing.

        It blocks a prompt only if no other suspect was there.
        """
        suspects = {request.digest for request in present if request in self}
        for request, interval in present.items():
            record = self._records.setdefault(request.digest, CrashRecord())
            if interval.began_at < record.last_crash_at:
                continue  # Crashes that overlap in time count as one outage.
            record.last_crash_at = interval.ended_at
            record.crashes.append(role)
            is_enough = len(record.crashes) >= MAX_CRASHES or record.crashes.count("decode") >= MAX_DECODE_CRASHES
            record.is_blocked |= is_enough and len(suspects) == 1
            self._records.move_to_end(request.digest)
        while len(self._records) > MAX_SUSPECTS:
            self._records.popitem(last=False)

    def clear(self, request: Request) -> None:
        """Clears a suspect that has produced a token. A blocked prompt stays blocked."""
        if self._records and request in self and not self.is_blocked(request):
            del self._records[request.digest]

    def expire(self, now: float) -> None:
        while self._records and next(iter(self._records.values())).last_crash_at + REMEMBER_S <= now:
            self._records.popitem(last=False)

    def _find(self, request: Request) -> CrashRecord | None:
        """Returns the prompt's record. No prompt is hashed while there are no suspects."""
        return self._records.get(request.digest) if self._records else None
