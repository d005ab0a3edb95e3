"""Takes each request from the queue, through as many attempts as it needs, to its one end. No I/O or clock."""

import bisect
import itertools
import logging
from collections import Counter
from dataclasses import dataclass, field

from pd.config import RoutingSettings
from pd.core.meter import smooth
from router import errors
from router.attempts import Attempt, Send
from router.errors import RequestError
from router.monitor.trace import Way
from router.placement import Lessons, Placement, Search, misfit, smallest_suitable
from router.pools import Node, Pools
from router.request import Generated, Leased, Request
from router.suspects import REMEMBER_S, Stay, Suspects
from wire.messages import AttemptId, Declined, Failed, Output, Prefilled, Reason, Reserved, Role

MAX_OVERTAKES = 8
"""Once this many later requests have got leases first, nothing behind a request that lacks a decode node is tried."""

LOOK_AHEAD = 16
"""How many requests that must wait are looked past. Beyond them the shortest are tried, until one must wait."""

MAX_FAILURES = 4
"""In a row, with no token gained."""

RESUME_WAIT_S = 600.0
"""A reply that has begun cannot take a 429, so it waits this much longer for room."""

OBJECTION_S = 5.0
"""A reply's headers wait so long for another engine to call its request a bad one."""

MAX_UNREAD_TOKENS = 1024
"""A reader this far behind loses its lease, and gets a new one when it has caught up."""

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Entry:
    request: Request
    arrival: int
    waiting_since: float
    attempt: Attempt | None = None
    attempts: int = 0
    overtaken: int = 0
    unread_tokens: int = 0
    leased_at: float | None = None  # first
    has_begun: bool = False
    is_parked: bool = False
    lacks_prefill: bool = False  # The next open place there is its own, so those that pass it take nothing from it.
    wanted_room_for_s: float = 0.0
    lessons: Lessons = field(default_factory=Lessons)


class Dispatcher:
    """After any event, `dispatch` starts the attempts that have become possible."""

    def __init__(self, pools: Pools, settings: RoutingSettings, send: Send) -> None:
        self.retries = 0
        self.failovers = 0
        self._pools = pools
        self._settings = settings
        self._send = send
        self._entries: dict[str, Entry] = {}
        self._queue: list[Entry] = []  # by arrival; an entry keeps its place until it is leased
        self._arrivals = itertools.count()
        self._suspects = Suspects()

    @property
    def queued(self) -> int:
        return sum(entry.attempt is None for entry in self._queue)

    @property
    def is_idle(self) -> bool:
        return not self._entries

    def queued_for(self) -> Counter[Role]:
        """Those behind the first wait for what it does."""
        first = next((entry for entry in self._queue if entry.attempt is None), None)
        return Counter({self._search(first).lacks(): self.queued} if first else {})

    def submit(self, request: Request, now: float) -> None:
        entry = self._entries[request.id] = Entry(request, next(self._arrivals), now)
        if self._refuse_if_hopeless(entry):
            return
        self._queue.append(entry)
        self.dispatch(now)
        is_waiting = entry in self._queue and entry.attempt is None
        if is_waiting and not request.is_sibling and self.queued > self._settings.max_queue:
            self._turn_away(entry, f"{self._settings.max_queue:,} requests are waiting already", now)

    def cancel(self, request: Request) -> None:
        if entry := self._entries.get(request.id):
            self._end(entry)

    def fail_all(self, error: RequestError) -> None:
        for entry in list(self._entries.values()):
            self._end(entry, error)

    def was_read(self, request: Request, tokens: int, now: float) -> None:
        if entry := self._entries.get(request.id):
            entry.unread_tokens -= tokens
            if entry.is_parked and entry.unread_tokens == 0:
                entry.is_parked = False
                self._requeue(entry, now)

    def dispatch(self, now: float) -> None:
        self._evacuate(now)
        if not self._queue:
            return
        passed, queue = 0, iter(list(self._queue))
        for entry in queue:
            passed += self._must_wait(entry, now)
            if entry.overtaken >= MAX_OVERTAKES and not entry.lacks_prefill:
                return
            if passed >= LOOK_AHEAD:
                break
        for entry in sorted(queue, key=lambda entry: len(entry.request.prompt)):
            if self._must_wait(entry, now):
                return

    def expire(self, now: float) -> None:
        self._suspects.expire(now)
        for entry in self._entries.values():
            if entry.leased_at is not None and now - entry.leased_at >= OBJECTION_S:
                self._begin_reply(entry)
        for entry in self._queue:
            if entry.attempt is not None:
                entry.attempt.ask(now)
        for entry in [entry for entry in self._queue if entry.attempt is None]:
            waited_s = now - entry.waiting_since
            is_patient = entry.leased_at is not None or entry.request.is_sibling
            if is_patient and entry.wanted_room_for_s < RESUME_WAIT_S and smallest_suitable(self._pools, entry.request):
                entry.wanted_room_for_s += waited_s
                entry.waiting_since = now
            elif waited_s >= self._settings.queue_timeout:
                self._turn_away(entry, f"the request waited {entry.wanted_room_for_s + waited_s:.0f} s", now)

    def receive(self, node: Node, message: Reserved | Declined | Prefilled | Failed | Output, now: float) -> None:
        """What a node says of an attempt that it no longer holds for this router changes nothing, but for a 400."""
        if isinstance(message, Failed) and message.reason is Reason.INCOMPATIBLE:
            self._take_objection(node, message)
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
                node.transfer_s = smooth(node.transfer_s, message.transfer_s)
                attempt.drop_prefill()
                self._begin_reply(entry)
                if (way := entry.request.trace.way) and not entry.request.generated:
                    way.prefilled_at, way.waited_s, way.transfer_s = now, message.waited_s, message.transfer_s
            case Declined(reason=Reason.BUSY) if node is attempt.prefill:
                node.others_requests = node.hello.max_requests  # It is full for everyone, until its next heartbeat.
                self._requeue(entry, now)
            case Declined(reason=Reason.BUSY):
                entry.lessons.declined[node] = node.heartbeats
                self._requeue(entry, now)
            case Declined(reason=Reason.BAD_GRAMMAR) | Failed(reason=Reason.BAD_GRAMMAR):
                param = entry.request.needs.get("grammar")
                self._end(entry, errors.invalid(param, f"`{param}` cannot be enforced: {message.detail}"))
            case Failed(retry=False, reason=None):
                log.error("%s failed on %r: %r", entry.request.id, node.hello.node, message.detail)
                self._end(entry, RequestError(500, message.detail, code="engine_error"))
            case Declined() | Failed():
                self.retry(message.attempt, f"{node.hello.node}: {message.detail}", now)

    def retry(self, attempt: AttemptId, why: str, now: float) -> None:
        """Ends a live attempt. The next one resumes from the tokens accepted so far."""
        entry = self._entries[attempt.request]
        assert entry.attempt is not None
        if not any(node.is_draining for node in entry.attempt.nodes):
            names = [node.hello.node for node in entry.attempt.nodes]
            log.warning("attempt %d of %s failed on %r: %r", attempt.number, attempt.request, names, why)
            self.retries += 1
            self.failovers += any(node.lost_because is not None for node in entry.attempt.nodes)
            entry.lessons.failures += 1
            entry.lessons.failed_on |= dict.fromkeys(entry.attempt.nodes, Stay(entry.attempt.began_at, now))

        if self._refuse_if_hopeless(entry):
            return
        if entry.lessons.failures >= MAX_FAILURES:
            self._end(entry, errors.attempts_failed(MAX_FAILURES, why))
        else:
            self._requeue(entry, now)

    def lose(self, node: Node, now: float, *, crashed: bool) -> None:
        """Moves all that the node held, and blames a crash on what it was computing."""
        present = {}
        for entry in self._entries.values() if crashed else ():
            if entry.request.checks is not None:  # All checks have one prompt, and it is harmless.
                continue
            if entry.attempt is not None and entry.attempt.computing_on is node:
                present[entry.request] = Stay(entry.attempt.began_at, now)
            elif node.hello.role == "prefill" and node in entry.lessons.failed_on:
                # Its death often reaches the router first as a decode node's report of a broken link.
                present[entry.request] = entry.lessons.failed_on[node]
        self._suspects.blame(present, node.hello.role)
        for attempt in list(node.holdings):
            self.retry(attempt, f"{node.hello.node} was lost: {node.lost_because}", now)

    def _must_wait(self, entry: Entry, now: float) -> bool:
        """Begins an attempt if it can. One that waits for another suspect's trial need hold nobody up."""
        if entry.attempt is not None or self._refuse_if_hopeless(entry):
            return False
        search = self._search(entry)
        if placement := search.place(self._settings.local_prefill_below):
            self._begin(entry, placement, now)
            return False
        entry.lacks_prefill = search.lacks() == "prefill"
        return not search.barred

    def _search(self, entry: Entry) -> Search:
        is_on_trial = self._suspects.is_on_trial(entry.request)
        barred: set[Node] = set()
        for other in self._entries.values() if is_on_trial else ():
            if other is not entry and other.attempt is not None and self._suspects.is_on_trial(other.request):
                barred.update(other.attempt.nodes)
        return Search(self._pools, entry.request, entry.lessons, is_on_trial, barred)

    def _evacuate(self, now: float) -> None:
        """A request stays on a draining node for as long as no other has room for it."""
        for node in self._pools.draining:
            for entry in [self._entries[attempt.request] for attempt in node.holdings]:
                if placement := self._search(entry).place(self._settings.local_prefill_below):
                    self._requeue(entry, now)
                    self._begin(entry, placement, now)

    def _refuse_if_hopeless(self, entry: Entry) -> bool:
        if self._suspects.is_guilty(entry.request):
            self._end(entry, errors.poisonous(REMEMBER_S))
        elif not entry.attempts and (error := misfit(self._pools, entry.request)):
            self._end(entry, error)
        return entry.request.id not in self._entries

    def _begin(self, entry: Entry, placement: Placement, now: float) -> None:
        request = entry.request
        if request.open_ended:
            # At first the limit is that of the smallest pool, so that it does not depend on the node.
            smallest = None if entry.attempts else smallest_suitable(self._pools, request)
            limit = min(request.sampling.max_tokens, (smallest or placement.decode).pool_tokens - len(request.prompt))
            request.sampling = request.sampling.model_copy(update={"max_tokens": limit})
        entry.attempts += 1
        entry.attempt = Attempt(request, entry.attempts, placement, self._send, now)
        for node in entry.attempt.nodes:
            self._pools.of[node.hello.role].give_turn(node)

    def _take_objection(self, node: Node, failure: Failed) -> None:
        """The decode node's word that the writer has stopped may come first, and have ended the attempt."""
        entry = self._entries.get(failure.attempt.request)
        if entry and not entry.has_begun and (failure.attempt in node.holdings or node in entry.lessons.failed_on):
            self._end(entry, errors.invalid(None, failure.detail))

    def _take_lease(self, entry: Entry, attempt: Attempt, lease: Reserved, now: float) -> None:
        if not lease.needs_transfer:
            attempt.drop_prefill()
        elif prefill := attempt.prefill or self._search(entry).prefill_for(attempt.decode):
            attempt.start_prefill(prefill, lease.ticket, now)
        else:
            entry.lessons.needs_prefill = True
            self._requeue(entry, now)
            return

        position = self._queue.index(entry)
        for earlier in self._queue[:position]:
            earlier.overtaken += not earlier.lacks_prefill
        del self._queue[position]
        attempt.leased = True
        if entry.leased_at is None:
            entry.leased_at = now
        entry.request.trace.attempts += 1
        if not entry.request.generated:
            names = attempt.decode.hello.node, attempt.prefill.hello.node if attempt.prefill else None
            entry.request.trace.way = Way(now, *names, len(entry.request.prompt) - lease.cached_tokens > 1)
        if not (attempt.prefill and attempt.prefill.is_foreign):  # Another engine may yet call it a bad request.
            self._begin_reply(entry)

    @staticmethod
    def _begin_reply(entry: Entry) -> None:
        if not entry.has_begun:
            entry.has_begun = True
            entry.request.emit(Leased())

    def _take_tokens(self, entry: Entry, attempt: Attempt, output: Output, now: float) -> None:
        request = entry.request
        if output.first_index < len(request.generated):
            return  # a repeat
        if output.first_index > len(request.generated) or not attempt.leased:
            self.retry(attempt.id, "a message from the decode node was lost", now)
            return

        if not attempt.has_tokens:
            attempt.has_tokens = True
            self._begin_reply(entry)
            attempt.drop_prefill()
            entry.lessons = Lessons(attempt.decode.hello.arithmetic_id)
            request.fingerprint = attempt.decode.hello.fingerprint
            entry.wanted_room_for_s, entry.overtaken = 0.0, 0
        self._suspects.clear(request)
        entry.unread_tokens += len(output.tokens)
        request.generated += [token.id for token in output.tokens]
        first = output.cached_tokens, output.prompt_scores
        request.emit(Generated(output.tokens, output.finish, attempt.decode.peer, *first, is_partial=output.is_partial))

        if output.finish is not None:
            self._end(entry)
        elif entry.unread_tokens >= MAX_UNREAD_TOKENS:
            entry.is_parked = True
            self._release(entry)

    def _requeue(self, entry: Entry, now: float) -> None:
        self._release(entry)
        entry.lacks_prefill = False
        if entry not in self._queue:
            entry.waiting_since = now
            bisect.insort(self._queue, entry, key=lambda other: other.arrival)

    def _turn_away(self, entry: Entry, how_long: str, now: float) -> None:
        """The cluster is not full while a decode node could read the prompt itself, so that is tried first."""
        was_tried, entry.lessons.is_out_of_time = entry.lessons.is_out_of_time, True
        if not was_tried and (placement := self._search(entry).place(local_below=0)):
            self._begin(entry, placement, now)
        elif smallest_suitable(self._pools, entry.request):
            self._end(entry, RequestError(429, f"the cluster is full, and {how_long}", code="pool_full"))
        else:
            which = "decode node that could go on with this reply" if self._pools.ready("decode") else "decode node"
            self._end(entry, RequestError(503, f"no {which} is ready, and {how_long}", code="no_decode_node"))

    def _end(self, entry: Entry, error: RequestError | None = None) -> None:
        self._release(entry)
        del self._entries[entry.request.id]
        if entry in self._queue:
            self._queue.remove(entry)
        if error is not None:
            entry.request.emit(error)

    @staticmethod
    def _release(entry: Entry) -> None:
        if entry.attempt is not None:
            entry.attempt.release()
            entry.attempt = None
