"""Prompts that were being computed when a node died. One that keeps doing so is refused for a while."""

import math
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from router.cluster.request import Request
from wire.messages import Role

REMEMBER_S = 600.0
MAX_SUSPECTS = 10_000

MAX_DEATHS = 3
MAX_DECODE_DEATHS = 2
"""Lower, because a cluster can do without prefill nodes and not without these."""


class Interval(NamedTuple):
    """When an attempt was on a node."""

    began_at: float
    ended_at: float


@dataclass
class CrashRecord:
    last_death_at: float = -math.inf
    deaths: list[Role] = field(default_factory=list)
    is_guilty: bool = False


class PoisonRequestTracker:
    """Most are bystanders, and are cleared by their next token."""

    def __init__(self) -> None:
        self._records: OrderedDict[bytes, CrashRecord] = OrderedDict()

    def __contains__(self, request: Request) -> bool:
        return self._find(request) is not None

    def is_blocked(self, request: Request) -> bool:
        record = self._find(request)
        return record is not None and record.is_guilty

    def is_isolated(self, request: Request) -> bool:
        """A node takes one such request at a time. A stream that was running well gets one death's grace."""
        record = self._find(request)
        return record is not None and (not request.generated or len(record.deaths) > 1)

    def record_crash(self, present: dict[Request, Interval], role: Role) -> None:
        """For one node's death. It convicts a prompt only if no other suspect was there."""
        suspects = {request.digest for request in present if request in self}
        for request, stay in present.items():
            record = self._records.setdefault(request.digest, CrashRecord())
            if stay.began_at < record.last_death_at:
                continue  # Deaths that overlap are one outage.
            record.last_death_at = stay.ended_at
            record.deaths.append(role)
            is_enough = len(record.deaths) >= MAX_DEATHS or record.deaths.count("decode") >= MAX_DECODE_DEATHS
            record.is_guilty |= is_enough and len(suspects) == 1
            self._records.move_to_end(request.digest)
        while len(self._records) > MAX_SUSPECTS:
            self._records.popitem(last=False)

    def clear(self, request: Request) -> None:
        if request in self and not self.is_blocked(request):
            del self._records[request.digest]

    def expire(self, now: float) -> None:
        while self._records and next(iter(self._records.values())).last_death_at + REMEMBER_S <= now:
            self._records.popitem(last=False)

    def _find(self, request: Request) -> CrashRecord | None:
        """No prompt is hashed while there are no suspects."""
        return self._records.get(request.digest) if self._records else None
