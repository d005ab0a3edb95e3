"""Takes each request from the queue, through as many attempts as it needs, to its one end. No I/O or clock.

No event scans the queue. It looks at the requests that have attempts, which the nodes' slots bound, and at a few of the
oldest and the shortest waiting ones. Only the loss of a node and a shutdown visit every request.
"""

import itertools
import logging
from collections import Counter
from collections.abc import Sequence

from pd.config.settings import RoutingSettings
from pd.core.stats import moving_average
from router import errors
from router.cluster import queue_policy
from router.cluster.admission import AdmissionControl, no_decode_node, pool_full
from router.cluster.attempts import Attempt, SendToNode
from router.cluster.nodes import NodeRegistry, NodeState
from router.cluster.placement import AttemptHistory, NodeSelector, Placement, smallest_suitable, unservable_reason
from router.cluster.poison import REMEMBER_S, Interval, PoisonRequestTracker
from router.cluster.queue import QueuedRequest, RequestGroup, RequestQueue
from router.cluster.request import FirstTokenTimes, Generated, Leased, Request
from router.cluster.timeouts import QueueTimeouts
from router.errors import RequestError
from wire.messages import AttemptId, Failed, Prefilled, Reason, RequestDeclined, Reserved, Role, TokenOutput

MAX_FAILURES = 4
"""In a row, with no token gained."""

OBJECTION_S = 5.0
"""A reply's headers wait so long for another engine to call its request a bad one."""

MAX_UNREAD_TOKENS = 1024
"""A reader this far behind loses its lease, and gets a new one when it has caught up."""

log = logging.getLogger(__name__)


class Dispatcher:
    """After any event, `dispatch` starts the attempts that have become possible."""

    def __init__(self, pools: NodeRegistry, settings: RoutingSettings, send: SendToNode) -> None:
        self.retries = 0
        self.failovers = 0
        self._pools = pools
        self._settings = settings
        self._send = send
        self._entries: dict[str, QueuedRequest] = {}
        self._active: dict[QueuedRequest, Attempt] = {}  # the entries that have an attempt
        self._queue = RequestQueue()
        self._numbers = itertools.count()
        self._suspects = PoisonRequestTracker()
        self._round = 0  # rises whenever room may have been freed
        self._timeouts = QueueTimeouts(pools, settings.queue_timeout)
        self.admission = AdmissionControl(pools, self._queue, settings.max_queue)

    @property
    def queued(self) -> int:
        return self._queue.num_waiting

    @property
    def is_idle(self) -> bool:
        return not self._entries

    def queued_for(self) -> Counter[Role]:
        """Those behind the first wait for what it does."""
        first = next((entry for entry in self._queue.oldest_first() if entry.attempt is None), None)
        return Counter({self._search(first).blocking_role(): self.queued} if first else {})

    def submit(self, request: Request, now: float) -> None:
        self.submit_group([request], now)

    def submit_group(self, requests: Sequence[Request], now: float, followers: int = 0) -> RequestGroup:
        """Admits the requests of one reply and keeps places for its followers, or ends them all with one error."""
        group = RequestGroup(next(self._numbers))
        entries = [self._register(request, group, now) for request in requests]
        error = next(filter(None, map(self._why_hopeless, entries)), None)
        if error := error or self._start_excess(entries, followers, now):
            self._end_group(group, error)
            return group

        self.admission.set_followers(group, followers)
        for entry in entries:
            if entry.attempt is None:
                self._enqueue(entry)
        self._start_waiting(now)
        for entry in group.active:  # They never had to wait.
            self._queue.free_place(entry)
        return group

    def submit_followers(self, group: RequestGroup, requests: Sequence[Request], now: float) -> None:
        """Queues requests in the places that were kept for them, ahead of later groups."""
        self.admission.set_followers(group, max(0, group.followers - len(requests)))
        for request in requests:
            self._enqueue(self._register(request, group, now))
        self._start_waiting(now)

    def cancel(self, request: Request) -> None:
        if entry := self._entries.get(request.id):
            self._end(entry)

    def cancel_group(self, group: RequestGroup) -> None:
        self._end_group(group)

    def fail_all(self, error: RequestError) -> None:
        for entry in list(self._entries.values()):
            self._end(entry, error.copy())

    def was_read(self, request: Request, tokens: int, now: float) -> None:
        if entry := self._entries.get(request.id):
            entry.unread_tokens -= tokens
            if entry.is_backpressured and entry.unread_tokens == 0:
                entry.is_backpressured = False
                self._requeue(entry, now)

    def dispatch(self, now: float) -> None:
        self._round += 1
        self._evacuate(now)
        self._start_waiting(now)

    def expire(self, now: float) -> None:
        self._suspects.expire(now)
        if any(node.hello.role == "decode" for node in self._pools.draining):
            self._timeouts.on_decode_node_leaving(now)
        for entry, attempt in self._active.items():
            attempt.send_reserve(now)
            if entry.leased_at is not None and now - entry.leased_at >= OBJECTION_S:
                self._begin_reply(entry)
        while due := self._queue.first_due(now):
            self._review_timeout(due, now)

    def receive(
        self, node: NodeState, message: Reserved | RequestDeclined | Prefilled | Failed | TokenOutput, now: float
    ) -> None:
        """What a node says of an attempt that it no longer holds for this router changes nothing, but for a 400."""
        if isinstance(message, Failed) and message.reason is Reason.INCOMPATIBLE:
            self._take_objection(node, message)
        if message.attempt not in node.assignments:
            return
        entry = self._entries[message.attempt.request]
        attempt = entry.attempt
        assert attempt is not None

        match message:
            case TokenOutput() if node is attempt.decode:
                self._take_tokens(entry, attempt, message, now)
            case Reserved() if node is attempt.decode and not attempt.leased:
                self._take_lease(entry, attempt, message, now)
            case Prefilled():
                node.transfer_s = moving_average(node.transfer_s, message.transfer_s)
                attempt.drop_prefill()
                self._begin_reply(entry)
                if (way := entry.request.trace.first_token_times) and not entry.request.generated:
                    way.prefilled_at, way.waited_s, way.transfer_s = now, message.waited_s, message.transfer_s
            case RequestDeclined(reason=Reason.BUSY) if node is attempt.prefill:
                node.others_requests = node.hello.max_requests  # It is full for everyone, until its next heartbeat.
                self._requeue(entry, now)
            case RequestDeclined(reason=Reason.BUSY):
                entry.history.declined[node] = node.heartbeats
                is_arrival = entry.group.served_at is None and not self._queue.has_place(entry)
                self._requeue(entry, now)
                if is_arrival and self.admission.free_places < 0:
                    self._turn_away(entry, f"the queue of {self._settings.max_queue:,} has no room", now)
            case RequestDeclined(reason=Reason.BAD_GRAMMAR) | Failed(reason=Reason.BAD_GRAMMAR):
                param = entry.request.needs.get("grammar")
                self._end(entry, errors.invalid(param, f"`{param}` cannot be enforced: {message.detail}"))
            case Failed(retry=False, reason=None):
                log.error("%s failed on %r: %r", entry.request.id, node.hello.node, message.detail)
                self._end(entry, RequestError(500, message.detail, code="engine_error"))
            case RequestDeclined() | Failed():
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
            entry.history.failures += 1
            entry.history.failed_on |= dict.fromkeys(entry.attempt.nodes, Interval(entry.attempt.began_at, now))

        if self._refuse_if_hopeless(entry):
            return
        if entry.history.failures >= MAX_FAILURES:
            self._end(entry, errors.attempts_failed(MAX_FAILURES, why))
        else:
            self._requeue(entry, now)

    def on_node_lost(self, node: NodeState, now: float, *, crashed: bool) -> None:
        """Moves all that the node held, and blames a crash on what it was computing."""
        if node.hello.role == "decode":
            self._timeouts.on_decode_node_leaving(now)
        present = {}
        for entry in self._entries.values() if crashed else ():
            if entry.request.validates is not None:  # All checks have one prompt, and it is harmless.
                continue
            if entry.attempt is not None and entry.attempt.computing_on is node:
                present[entry.request] = Interval(entry.attempt.began_at, now)
            elif node.hello.role == "prefill" and node in entry.history.failed_on:
                # Its death often reaches the router first as a decode node's report of a broken link.
                present[entry.request] = entry.history.failed_on[node]
        self._suspects.record_crash(present, node.hello.role)
        for attempt in list(node.assignments):
            self.retry(attempt, f"{node.hello.node} was lost: {node.lost_because}", now)

    def _register(self, request: Request, group: RequestGroup, now: float) -> QueuedRequest:
        entry = QueuedRequest(request, group, next(self._numbers), now)
        self._entries[request.id] = entry
        group.members[entry] = None
        return entry

    def _start_excess(self, entries: list[QueuedRequest], followers: int, now: float) -> RequestError | None:
        """Starts those of a new group that the queue has no places for, or else sends nothing and returns the refusal.

        Followers cannot start yet. Free slots count as room for them, unless requests wait in spite of those slots.
        """
        size = len(entries) + followers
        if size <= self.admission.free_places:
            return None
        self._start_waiting(now)  # Earlier requests come first.
        if not self.admission.has_room(size) or queue_policy.has_starving_request(self._queue):
            return self.admission.refusal(size)
        if self.queued and followers > max(0, self.admission.free_places):
            return self.admission.refusal(size)

        excess = max(0, size - self.admission.free_places)
        shortest = sorted(entries, key=lambda entry: entry.prompt_tokens)[:excess]
        for num_placed, entry in enumerate(shortest):
            placement = self._search(entry).place(self._settings.local_prefill_below) or self._place_locally(entry)
            if placement is None:
                for placed in shortest[:num_placed]:
                    self._release(placed)
                return self.admission.refusal(size, num_placed)
            self._hold(entry, placement, now)
        for entry in shortest:
            self._reserve(entry, now)
        return None

    def _start_waiting(self, now: float) -> None:
        if self._queue.num_waiting and any(node.free_slots for node in self._pools.ready("decode")):
            queue_policy.try_waiting(self._queue, lambda entry: self._must_wait(entry, now))

    def _must_wait(self, entry: QueuedRequest, now: float) -> bool:
        """Begins an attempt if it can. A request that found no room is not tried again in the same round."""
        if entry.attempt is not None:
            return False
        if entry.searched_in == self._round:
            return True
        if self._refuse_if_hopeless(entry):
            return False
        search = self._search(entry)
        if placement := search.place(self._settings.local_prefill_below):
            self._begin(entry, placement, now)
            return False
        entry.searched_in = self._round
        entry.lacks_prefill = search.blocking_role() == "prefill"
        entry.is_held_by_isolation = bool(search.excluded)
        return True

    def _search(self, entry: QueuedRequest) -> NodeSelector:
        is_on_trial = self._suspects.is_isolated(entry.request)
        barred: set[NodeState] = set()
        for other, attempt in self._active.items() if is_on_trial else ():
            if other is not entry and self._suspects.is_isolated(other.request):
                barred.update(attempt.nodes)
        return NodeSelector(self._pools, entry.request, entry.history, is_on_trial, barred)

    def _evacuate(self, now: float) -> None:
        """A request stays on a draining node for as long as no other has room for it."""
        for node in self._pools.draining:
            for entry in [self._entries[attempt.request] for attempt in node.assignments]:
                if placement := self._search(entry).place(self._settings.local_prefill_below):
                    self._requeue(entry, now)
                    self._begin(entry, placement, now)

    def _why_hopeless(self, entry: QueuedRequest) -> RequestError | None:
        if self._suspects.is_blocked(entry.request):
            return errors.prompt_crashes_nodes(REMEMBER_S)
        return None if entry.attempts else unservable_reason(self._pools, entry.request)

    def _refuse_if_hopeless(self, entry: QueuedRequest) -> bool:
        if error := self._why_hopeless(entry):
            self._end(entry, error)
        return error is not None

    def _begin(self, entry: QueuedRequest, placement: Placement, now: float) -> None:
        self._hold(entry, placement, now)
        self._reserve(entry, now)

    def _hold(self, entry: QueuedRequest, placement: Placement, now: float) -> None:
        """Makes an attempt, which takes room in the router's own books. The nodes hear nothing yet."""
        request = entry.request
        if request.open_ended:
            # At first the limit is that of the smallest pool, so that it does not depend on the node.
            smallest = None if entry.attempts else smallest_suitable(self._pools, request)
            limit = min(request.sampling.max_tokens, (smallest or placement.decode).pool_tokens - len(request.prompt))
            request.sampling = request.sampling.model_copy(update={"max_tokens": limit})
        entry.attempts += 1
        entry.attempt = Attempt(request, entry.attempts, placement, self._send, now)
        self._active[entry] = entry.attempt
        entry.group.active.add(entry)

    def _reserve(self, entry: QueuedRequest, now: float) -> None:
        attempt = self._active[entry]
        self._queue.set_reserving(entry)
        attempt.send_reserve(now)
        for node in attempt.nodes:
            self._pools.pools[node.hello.role].record_pick(node)

    def _take_objection(self, node: NodeState, failure: Failed) -> None:
        """The decode node's word that the writer has stopped may come first, and have ended the attempt."""
        entry = self._entries.get(failure.attempt.request)
        if entry and not entry.has_begun and (failure.attempt in node.assignments or node in entry.history.failed_on):
            self._end(entry, errors.invalid(None, failure.detail))

    def _take_lease(self, entry: QueuedRequest, attempt: Attempt, lease: Reserved, now: float) -> None:
        if not lease.needs_transfer:
            attempt.drop_prefill()
        elif prefill := attempt.prefill or self._search(entry).prefill_for(attempt.decode):
            attempt.start_prefill(prefill, lease.tenancy_id, now)
        else:
            entry.history.needs_prefill = True
            self._requeue(entry, now)
            return

        queue_policy.count_overtakes(self._queue, entry)
        self._queue.discard(entry)
        attempt.leased = True
        entry.group.served_at = now
        if entry.leased_at is None:
            entry.leased_at = now
        entry.request.trace.attempts += 1
        if not entry.request.generated:
            names = attempt.decode.hello.node, attempt.prefill.hello.node if attempt.prefill else None
            entry.request.trace.first_token_times = FirstTokenTimes(
                now, *names, len(entry.request.prompt) - lease.cached_tokens > 1
            )
        if not (attempt.prefill and attempt.prefill.is_external):  # Another engine may yet call it a bad request.
            self._begin_reply(entry)

    @staticmethod
    def _begin_reply(entry: QueuedRequest) -> None:
        if not entry.has_begun:
            entry.has_begun = True
            entry.request.emit(Leased())

    def _take_tokens(self, entry: QueuedRequest, attempt: Attempt, output: TokenOutput, now: float) -> None:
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
            entry.history = AttemptHistory(attempt.decode.hello.arithmetic_id)
            request.fingerprint = attempt.decode.hello.fingerprint
            entry.overtaken = 0
        self._suspects.clear(request)
        entry.unread_tokens += len(output.tokens)
        request.generated += [token.id for token in output.tokens]
        first = output.cached_tokens, output.prompt_logprobs
        request.emit(
            Generated(output.tokens, output.finish, attempt.decode.peer, *first, used_sparse_kv=output.used_sparse_kv)
        )

        if output.finish is not None:
            self._end(entry)
        elif entry.unread_tokens >= MAX_UNREAD_TOKENS:
            entry.is_backpressured = True
            self._release(entry)

    def _enqueue(self, entry: QueuedRequest) -> None:
        self._queue.set_waiting(entry, due_at=self._timeouts.first_review_at(entry))

    def _requeue(self, entry: QueuedRequest, now: float) -> None:
        self._release(entry)
        entry.lacks_prefill = False
        if entry not in self._queue:
            entry.waiting_since = now
        self._enqueue(entry)

    def _review_timeout(self, entry: QueuedRequest, now: float) -> None:
        """Rejects a request that has timed out, or sets the time of its next review."""
        next_review_at = self._timeouts.review(entry, now)
        if next_review_at is None:
            self._turn_away(entry, f"the request waited {now - entry.waiting_since:.0f} s", now)
        else:
            self._queue.set_waiting(entry, due_at=next_review_at)

    def _place_locally(self, entry: QueuedRequest) -> Placement | None:
        """Finds a decode node to prefill the prompt itself. A request gets this chance once."""
        if entry.history.is_out_of_time:
            return None
        entry.history.is_out_of_time = True
        return self._search(entry).place(local_below=0)

    def _turn_away(self, entry: QueuedRequest, why: str, now: float) -> None:
        """Ends the request's group, unless a decode node could prefill the prompt itself."""
        if placement := self._place_locally(entry):
            self._begin(entry, placement, now)
        elif smallest_suitable(self._pools, entry.request):
            self._end_group(entry.group, pool_full(why))
        else:
            which = "decode node that could go on with this reply" if self._pools.ready("decode") else "decode node"
            self._end_group(entry.group, no_decode_node(which, why))

    def _end_group(self, group: RequestGroup, error: RequestError | None = None) -> None:
        self.admission.set_followers(group, 0)
        for entry in list(group.members):
            self._end(entry, error)

    def _end(self, entry: QueuedRequest, error: RequestError | None = None) -> None:
        self._release(entry)
        self._queue.discard(entry)
        del self._entries[entry.request.id]
        del entry.group.members[entry]
        if error is not None:
            entry.request.emit(error)

    def _release(self, entry: QueuedRequest) -> None:
        if entry.attempt is not None:
            entry.attempt.release()
            entry.attempt = None
            del self._active[entry]
            entry.group.active.remove(entry)
            self._round += 1
