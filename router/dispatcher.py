"""Takes each request from the queue, through as many attempts as it needs, to its one end. No I/O or clock."""

import bisect
import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from pd.config import RoutingSettings
from router.errors import RequestError, too_long
from router.placement import Lessons, Placement, big_enough, choose_prefill, place
from router.pools import Holding, Node, Pools
from router.request import Generated, Leased, Request
from wire.messages import (
    AttemptId,
    Declined,
    Failed,
    FromRouter,
    Output,
    Prefill,
    Prefilled,
    Reason,
    Release,
    Reserve,
    Reserved,
)

MAX_OVERTAKES = 8
"""Once this many later requests have got leases first, nothing behind a request is tried."""

LOOK_AHEAD = 16
"""How many requests that must wait are looked past."""

FAILURES_BEFORE_LOCAL = 2
MAX_FAILURES = 4
"""In a row, with no token gained."""

log = logging.getLogger(__name__)


@dataclass
class Attempt:
    id: AttemptId
    decode: Node
    prefill: Node | None
    leased: bool = False


@dataclass(eq=False)
class Entry:
    request: Request
    arrival: int
    waiting_since: float
    attempt: Attempt | None = None
    attempts: int = 0
    failures: int = 0
    overtaken: int = 0
    lessons: Lessons = field(default_factory=Lessons)


class Dispatcher:
    """After any event, `dispatch` starts the attempts that have become possible."""

    def __init__(self, pools: Pools, settings: RoutingSettings, send: Callable[[Node, FromRouter], None]) -> None:
        self._pools = pools
        self._settings = settings
        self._send = send
        self._entries: dict[str, Entry] = {}
        self._queue: list[Entry] = []  # by arrival; an entry keeps its place until it is leased
        self._arrivals = itertools.count()

    @property
    def queued(self) -> int:
        return sum(entry.attempt is None for entry in self._queue)

    @property
    def is_idle(self) -> bool:
        return not self._entries

    def submit(self, request: Request, now: float) -> None:
        entry = self._entries[request.id] = Entry(request, next(self._arrivals), now)
        if self._refuse_if_too_long(entry):
            return
        self._queue.append(entry)
        self.dispatch(now)
        if entry in self._queue and entry.attempt is None and self.queued > self._settings.max_queue:
            self._turn_away(entry, f"{self._settings.max_queue:,} requests are waiting already")

    def cancel(self, request: Request) -> None:
        if entry := self._entries.get(request.id):
            self._end(entry)

    def dispatch(self, now: float) -> None:
        passed = 0
        for entry in list(self._queue):
            if entry.attempt is None:
                if self._refuse_if_too_long(entry):
                    continue
                if placement := place(self._pools, entry.request, entry.lessons, self._settings.local_prefill_below):
                    self._begin(entry, placement, now)
                else:
                    passed += 1
            if passed >= LOOK_AHEAD or entry.overtaken >= MAX_OVERTAKES:
                break

    def expire(self, now: float) -> None:
        timeout_s = self._settings.queue_timeout
        for entry in list(self._queue):
            if entry.attempt is None and now - entry.waiting_since >= timeout_s:
                self._turn_away(entry, f"the request waited {timeout_s:g} s")

    def receive(self, node: Node, message: Reserved | Declined | Prefilled | Failed | Output, now: float) -> None:
        """What a node says of an attempt that it no longer holds for this router changes nothing."""
        if message.attempt not in node.holdings:
            return
        entry = self._entries[message.attempt.request]
        attempt = entry.attempt
        assert attempt is not None

        match message:
            case Output() if node is attempt.decode:
                self._take_tokens(entry, attempt, message, now)
            case Reserved() if node is attempt.decode and not attempt.leased:
                self._take_lease(entry, attempt, message, now)
            case Prefilled():
                _drop_prefill(attempt)
            case Declined(reason=Reason.BUSY) if node is attempt.prefill:
                node.others_requests = node.hello.max_requests  # It is full for everyone, until its next heartbeat.
                self._requeue(entry)
            case Declined(reason=Reason.BUSY):
                entry.lessons.declined[node] = node.heartbeats
                self._requeue(entry)
            case Failed(retry=False):
                self._end(entry, RequestError(500, message.detail, code="engine_error"))
            case Declined() | Failed():
                self.retry(message.attempt, f"{node.hello.node}: {message.detail}", now)

    def retry(self, attempt: AttemptId, why: str, now: float) -> None:
        """Ends a live attempt. The next one resumes from the tokens accepted so far."""
        entry = self._entries[attempt.request]
        entry.failures += 1
        log.warning("attempt %d of %s failed: %r", attempt.number, attempt.request, why)
        if entry.failures >= MAX_FAILURES:
            self._end(
                entry, RequestError(503, f"{MAX_FAILURES} attempts failed; the last: {why}", code="attempts_failed")
            )
            return
        entry.lessons.local_only = entry.failures >= FAILURES_BEFORE_LOCAL
        entry.waiting_since = now
        self._requeue(entry)

    def _refuse_if_too_long(self, entry: Entry) -> bool:
        request, nodes = entry.request, self._pools.ready("decode")
        if not nodes or entry.attempts or big_enough(self._pools, request):
            return False
        limit = max(node.pool_tokens for node in nodes)
        max_tokens = None if request.open_ended else request.sampling.max_tokens
        self._end(entry, too_long(limit, len(request.prompt), max_tokens, " here, as the KV pool holds no more"))
        return True

    def _begin(self, entry: Entry, placement: Placement, now: float) -> None:
        request, decode = entry.request, placement.decode
        if request.open_ended:
            # The limit is fixed once, and for the smallest pool, so that it does not depend on the node.
            room = min(node.pool_tokens for node in big_enough(self._pools, request)) - len(request.prompt)
            limit = min(room, request.sampling.max_tokens)
            request.sampling, request.open_ended = request.sampling.model_copy(update={"max_tokens": limit}), False

        entry.attempts += 1
        attempt = entry.attempt = Attempt(AttemptId(request.id, entry.attempts), decode, placement.prefill)
        decode.holdings[attempt.id] = Holding(now, decode.new_pages(request))
        if attempt.prefill is not None:
            attempt.prefill.holdings[attempt.id] = Holding(now, 0)

        order = Reserve(
            attempt=attempt.id,
            prompt=request.prompt,
            generated=tuple(request.generated),
            sampling=request.sampling,
            local_below=placement.local_below,
        )
        self._send(decode, order)

    def _take_lease(self, entry: Entry, attempt: Attempt, lease: Reserved, now: float) -> None:
        request = entry.request
        if lease.needs_transfer:
            attempt.prefill = attempt.prefill or choose_prefill(self._pools, request, attempt.decode)
            if attempt.prefill is None:
                entry.lessons.needs_prefill = True
                self._requeue(entry)
                return
            target, tokens = attempt.decode.hello.target, (*request.prompt, *request.generated)[:-1]
            assert target is not None
            attempt.prefill.holdings[attempt.id] = Holding(now, 0)
            self._send(attempt.prefill, Prefill(attempt=attempt.id, tokens=tokens, ticket=lease.ticket, target=target))
        else:
            _drop_prefill(attempt)

        attempt.leased = True
        position = self._queue.index(entry)
        for earlier in self._queue[:position]:
            earlier.overtaken += 1
        del self._queue[position]
        request.emit(Leased())

    def _take_tokens(self, entry: Entry, attempt: Attempt, output: Output, now: float) -> None:
        request = entry.request
        if output.first_index < len(request.generated):
            return  # a repeat
        if output.first_index > len(request.generated) or not attempt.leased:
            self.retry(attempt.id, "a message from the decode node was lost", now)
            return

        _drop_prefill(attempt)
        entry.failures = 0
        entry.lessons.local_only = False
        request.generated += [token.id for token in output.tokens]
        request.emit(Generated(output.tokens, output.finish))
        if output.finish is not None:
            self._end(entry)

    def _requeue(self, entry: Entry) -> None:
        self._release(entry)
        if entry not in self._queue:
            bisect.insort(self._queue, entry, key=lambda other: other.arrival)

    def _turn_away(self, entry: Entry, how_long: str) -> None:
        if big_enough(self._pools, entry.request):
            self._end(entry, RequestError(429, f"the cluster is full, and {how_long}", code="pool_full"))
        else:
            self._end(entry, RequestError(503, f"no decode node is ready, and {how_long}", code="no_decode_node"))

    def _end(self, entry: Entry, error: RequestError | None = None) -> None:
        self._release(entry)
        del self._entries[entry.request.id]
        if entry in self._queue:
            self._queue.remove(entry)
        if error is not None:
            entry.request.emit(error)

    def _release(self, entry: Entry) -> None:
        attempt, entry.attempt = entry.attempt, None
        if attempt is None:
            return
        for node in (attempt.prefill, attempt.decode):
            if node is not None:
                del node.holdings[attempt.id]
                self._send(node, Release(attempt=attempt.id))


def _drop_prefill(attempt: Attempt) -> None:
    if attempt.prefill is not None:
        del attempt.prefill.holdings[attempt.id]
        attempt.prefill = None
