"""Prompts that were being computed when a node died. One that keeps doing so is refused for a while."""

from collections import OrderedDict
from dataclasses import dataclass, field

from router.pools import Node
from router.request import Request

REMEMBER_S = 600.0
MAX_SUSPECTS = 10_000

MAX_DEATHS = 3
MAX_DECODE_DEATHS = 2
"""Lower, because a cluster can do without prefill nodes and not without these."""


@dataclass
class Record:
    expires_at: float = 0.0
    deaths: dict[bytes, str] = field(default_factory=dict)  # each node's role

    @property
    def is_guilty(self) -> bool:
        roles = list(self.deaths.values())
        return len(roles) >= MAX_DEATHS or roles.count("decode") >= MAX_DECODE_DEATHS


class Suspects:
    """Most are bystanders, and are cleared by their next token."""

    def __init__(self) -> None:
        self._records: OrderedDict[bytes, Record] = OrderedDict()

    def __contains__(self, request: Request) -> bool:
        return self._find(request) is not None

    def is_guilty(self, request: Request) -> bool:
        record = self._find(request)
        return record is not None and record.is_guilty

    def blame(self, request: Request, node: Node, now: float) -> None:
        record = self._records.setdefault(request.digest, Record())
        record.deaths[node.peer] = node.hello.role
        record.expires_at = now + REMEMBER_S
        self._records.move_to_end(request.digest)
        if len(self._records) > MAX_SUSPECTS:
            self._records.popitem(last=False)

    def clear(self, request: Request) -> None:
        if request in self and not self.is_guilty(request):
            del self._records[request.digest]

    def expire(self, now: float) -> None:
        while self._records and next(iter(self._records.values())).expires_at <= now:
            self._records.popitem(last=False)

    def _find(self, request: Request) -> Record | None:
        """No prompt is hashed while there are no suspects."""
        return self._records.get(request.digest) if self._records else None
