"""Takes each request from its arrival, through as many attempts as it needs, to exactly one end.

1. Admit. One API call makes a request for each choice of each prompt, and they arrive as a group. If each can either
   start now or wait in the queue, all are admitted. Otherwise all are refused, before any node has heard of them.
2. Place. Whenever room may have been freed, waiting requests are tried in the order of `queue_policy`. If `placement`
   finds nodes for one, it gets an attempt, which asks the decode node for a lease.
3. Prefill. The lease means that the decode node has allocated the KV pages. The request leaves the queue. Unless the
   decode node prefills the prompt itself, the prefill node is told to compute the KV and send it there.
4. Relay. Tokens are accepted strictly in order, and emitted to the request's owner. If the client falls too far behind,
   the request gives up its lease until the client has caught up.
5. Retry. If a node declines, fails or is lost, the attempt ends and the request returns to its old position in the
   queue. The next attempt continues from the tokens accepted so far, so the client sees one unbroken reply.
6. End. A request ends with its last token, a cancellation or an error. `_end` releases all that it holds.

No event scans the queue. An event visits the requests that have attempts, which the nodes' slots bound, and a few of
the oldest and the shortest waiting ones. Only a node's crash and a shutdown visit every request.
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
from router.cluster.queue import RequestEntry, RequestGroup, RequestQueue
from router.cluster.request import FirstTokenTimes, Generated, Leased, Request
from router.cluster.timeouts import QueueTimeouts
from router.errors import RequestError
from wire.messages import AttemptId, Failed, Prefilled, Reason, RequestDeclined, Reserved, Role, Tokens

MAX_FAILURES = 4
"""A request ends with an error after this many failed attempts in a row that gained no token."""

EXTERNAL_REJECTION_WAIT_S = 5.0
"""A reply's headers wait up to this long for an external engine, which may still reject the request with a 400."""

MAX_UNREAD_TOKENS = 1024
"""A request whose client is this far behind gives up its lease, and is queued again once the client has caught up."""

log = logging.getLogger(__name__)


class Dispatcher:
    """Owns every request in the router. The caller runs `dispatch` after each event that may have freed room."""

    def __init__(self, registry: NodeRegistry, settings: RoutingSettings, send: SendToNode) -> None:
        self.retries = 0
        self.failovers = 0
        self._registry = registry
        self._settings = settings
        self._send = send
        self._entries: dict[str, RequestEntry] = {}
        self._active: dict[RequestEntry, Attempt] = {}  # the entries that have an attempt
        self._queue = RequestQueue()
        self._numbers = itertools.count()
        self._poison = PoisonRequestTracker()
        self._round = 0  # rises whenever room may have been freed
        self._timeouts = QueueTimeouts(registry, settings.queue_timeout)
        self.admission = AdmissionControl(registry, self._queue, settings.max_queue)

    @property
    def queued(self) -> int:
        return self._queue.num_waiting

    @property
    def is_idle(self) -> bool:
        return not self._entries

    def queued_for(self) -> Counter[Role]:
        """Counts the waiting requests by the role that they wait for.

        All of them are counted under the role that the oldest one waits for.
        """
        first = next((entry for entry in self._queue.oldest_first() if entry.attempt is None), None)
        return Counter({self._selector(first).blocking_role(): self.queued} if first else {})

    def submit(self, request: Request, now: float) -> None:
        self.submit_group([request], now)

    def submit_group(self, requests: Sequence[Request], now: float, num_later_choices: int = 0) -> RequestGroup:
        """Admits one API call's requests and reserves capacity for its later choices, or ends all with one error."""
        group = RequestGroup(next(self._numbers))
        entries = [self._register(request, group, now) for request in requests]
        unservable = next(filter(None, map(self._unservable_reason, entries)), None)
        error = unservable or self._start_queue_overflow(entries, num_later_choices, now)
        if error is not None:
            self._end_group(group, error)
            return group

        self.admission.set_later_choices(group, num_later_choices)
        for entry in entries:
            if entry.attempt is None:
                self._enqueue(entry)
        self._start_waiting(now)
        for entry in group.active:  # They never had to wait.
            self._queue.stop_counting(entry)
        return group

    def submit_later_choices(self, group: RequestGroup, requests: Sequence[Request], now: float) -> None:
        """Queues requests in the capacity that was reserved for them, ahead of later groups."""
        self.admission.set_later_choices(group, max(0, group.num_later_choices - len(requests)))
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
        """Records that the client has taken some tokens.

        A backpressured request is queued again once its client has no unread tokens left.
        """
        if entry := self._entries.get(request.id):
            entry.unread_tokens -= tokens
            if entry.is_backpressured and entry.unread_tokens == 0:
                entry.is_backpressured = False
                self._requeue(entry, now)

    def dispatch(self, now: float) -> None:
        """Starts the attempts that have become possible."""
        self._round += 1
        self._migrate_from_draining(now)
        self._start_waiting(now)

    def tick(self, now: float) -> None:
        """Repeats unanswered lease requests, begins delayed replies, and times out waiting requests."""
        self._poison.expire(now)
        if any(node.hello.role == "decode" for node in self._registry.draining):
            self._timeouts.on_decode_node_leaving(now)
        for entry, attempt in self._active.items():
            attempt.send_reserve(now)
            if entry.leased_at is not None and now - entry.leased_at >= EXTERNAL_REJECTION_WAIT_S:
                self._begin_reply(entry)
        while due := self._queue.first_due(now):
            self._check_timeout(due, now)

    def receive(self, node: NodeState, message: Reserved | RequestDeclined | Prefilled | Failed, now: float) -> None:
        """Handles a node's message about an attempt.

        A message about an attempt that has ended is ignored, unless it is an external engine's rejection of the
        request.
        """
        if isinstance(message, Failed) and message.reason is Reason.INCOMPATIBLE:
            self._on_external_rejection(node, message)
        if message.attempt not in node.assignments:
            return
        entry = self._entries[message.attempt.request]
        attempt = entry.attempt
        assert attempt is not None

        match message:
            case Reserved() if node is attempt.decode and not attempt.leased:
                self._on_lease(entry, attempt, message, now)
            case Prefilled():
                node.transfer_s = moving_average(node.transfer_s, message.transfer_s)
                self._on_prefilled(entry, attempt, message, now)
            case RequestDeclined(reason=Reason.BUSY) if node is attempt.prefill:
                node.others_requests = node.hello.max_requests  # The node counts as full until its next heartbeat.
                self._requeue(entry, now)
            case RequestDeclined(reason=Reason.BUSY):
                self._on_decode_node_full(entry, node, now)
            case RequestDeclined(reason=Reason.BAD_GRAMMAR) | Failed(reason=Reason.BAD_GRAMMAR):
                param = entry.request.needs.get("grammar")
                self._end(entry, errors.invalid(param, f"`{param}` cannot be enforced: {message.detail}"))
            case Failed(retry=False, reason=None):
                log.error("%s failed on %r: %r", entry.request.id, node.hello.node, message.detail)
                self._end(entry, RequestError(500, message.detail, code="engine_error"))
            case RequestDeclined() | Failed():
                self.retry(message.attempt, f"{node.hello.node}: {message.detail}", now)

    def on_tokens(self, node: NodeState, message: Tokens, now: float) -> None:
        """Emits tokens that continue their request exactly. Repeats are dropped, and a gap starts a new attempt.

        Every token passes through this loop, so it reads the message's arrays in place, and makes one object a row.
        """
        details = {each.row: each for each in message.details}
        rows = zip(message.requests, message.attempt_numbers, message.first_indices, message.counts, strict=True)
        ids = message.ids
        logprobs = message.logprobs
        end = 0
        for row, (request_id, attempt_number, first_index, count) in enumerate(rows):
            start = end
            end += count
            entry = self._entries.get(request_id)
            if entry is None or (attempt := entry.attempt) is None:
                continue
            if attempt.decode is not node or attempt.id.number != attempt_number:
                continue

            next_index = len(entry.request.generated)
            if first_index == next_index and attempt.leased:
                event = Generated(ids[start:end], logprobs[start:end], node.peer, now)
                if row in details:
                    event.add_details(details[row])
                self._accept_tokens(entry, attempt, event)
            elif first_index >= next_index:
                self.retry(attempt.id, "a message from the decode node was lost", now)

    def retry(self, attempt: AttemptId, why: str, now: float) -> None:
        """Ends a live attempt and queues its request again, unless that has failed too often.

        An attempt on a draining node does not count towards MAX_FAILURES.
        """
        entry = self._entries[attempt.request]
        assert entry.attempt is not None
        if not any(node.is_draining for node in entry.attempt.nodes):
            names = [node.hello.node for node in entry.attempt.nodes]
            log.warning("attempt %d of %s failed on %r: %r", attempt.number, attempt.request, names, why)
            self.retries += 1
            self.failovers += any(node.lost_because is not None for node in entry.attempt.nodes)
            entry.history.failures += 1
            entry.history.failed_on |= dict.fromkeys(entry.attempt.nodes, Interval(entry.attempt.began_at, now))

        if self._reject_if_unservable(entry):
            return
        if entry.history.failures >= MAX_FAILURES:
            self._end(entry, errors.attempts_failed(MAX_FAILURES, why))
        else:
            self._requeue(entry, now)

    def on_node_lost(self, node: NodeState, now: float, *, crashed: bool) -> None:
        """Retries every attempt that the node held.

        After a crash, the prompts that it was computing become suspects. See `poison`.
        """
        if node.hello.role == "decode":
            self._timeouts.on_decode_node_leaving(now)
        if crashed:
            self._poison.record_crash(self._requests_computing_on(node, now), node.hello.role)
        for attempt in list(node.assignments):
            self.retry(attempt, f"{node.hello.node} was lost: {node.lost_because}", now)

    def _requests_computing_on(self, node: NodeState, now: float) -> dict[Request, Interval]:
        """Returns the requests that may have crashed the node, each with the time that its attempt was there."""
        present = {}
        for entry in self._entries.values():
            if entry.request.validates is not None:  # Every validation has the same prompt, which is harmless.
                continue
            if entry.attempt is not None and entry.attempt.computing_on is node:
                present[entry.request] = Interval(entry.attempt.began_at, now)
            elif node.hello.role == "prefill" and node in entry.history.failed_on:
                # A prefill node's crash often reaches the router first as a decode node's report of a broken link.
                present[entry.request] = entry.history.failed_on[node]
        return present

    def _register(self, request: Request, group: RequestGroup, now: float) -> RequestEntry:
        entry = RequestEntry(request, group, next(self._numbers), now)
        self._entries[request.id] = entry
        group.members[entry] = None
        return entry

    def _start_queue_overflow(
        self, entries: list[RequestEntry], num_later_choices: int, now: float
    ) -> RequestError | None:
        """Starts the requests of a new group that the queue has no capacity for.

        If it cannot, it sends nothing and returns the refusal.

        Later choices cannot start yet. Free decode slots count as room for them only while no request is waiting.
        """
        size = len(entries) + num_later_choices
        if size <= self.admission.free_capacity:
            return None
        self._start_waiting(now)  # Earlier requests come first.
        if not self.admission.has_room(size) or queue_policy.has_starving_request(self._queue):
            return self.admission.refusal(size)
        if self.queued and num_later_choices > max(0, self.admission.free_capacity):
            return self.admission.refusal(size)

        excess = max(0, size - self.admission.free_capacity)
        shortest = sorted(entries, key=lambda entry: entry.prompt_tokens)[:excess]
        for num_placed, entry in enumerate(shortest):
            placement = self._selector(entry).place(self._settings.local_prefill_below) or self._place_locally(entry)
            if placement is None:
                for placed in shortest[:num_placed]:
                    self._release(placed)
                return self.admission.refusal(size, num_placed)
            self._create_attempt(entry, placement, now)
        for entry in shortest:
            self._reserve(entry, now)
        return None

    def _start_waiting(self, now: float) -> None:
        if self._queue.num_waiting and any(node.free_slots for node in self._registry.ready("decode")):
            queue_policy.try_waiting(self._queue, lambda entry: self._try_start(entry, now))

    def _try_start(self, entry: RequestEntry, now: float) -> bool:
        """Starts an attempt if there is room, and returns False if the request must go on waiting.

        A request is tried once in each round. One that has become unservable is ended here.
        """
        if entry.attempt is not None:
            return True
        if entry.last_tried_round == self._round:
            return False
        if self._reject_if_unservable(entry):
            return True
        selector = self._selector(entry)
        if placement := selector.place(self._settings.local_prefill_below):
            self._start_attempt(entry, placement, now)
            return True
        entry.last_tried_round = self._round
        entry.waits_for_prefill_node = selector.blocking_role() == "prefill"
        entry.is_held_by_isolation = bool(selector.excluded)
        return False

    def _selector(self, entry: RequestEntry) -> NodeSelector:
        """Starts a search for nodes. An isolated request may not use a node that has another one."""
        is_isolated = self._poison.is_isolated(entry.request)
        excluded: set[NodeState] = set()
        if is_isolated:
            for other, attempt in self._active.items():
                if other is not entry and self._poison.is_isolated(other.request):
                    excluded.update(attempt.nodes)
        return NodeSelector(self._registry, entry.request, entry.history, is_isolated, excluded)

    def _migrate_from_draining(self, now: float) -> None:
        """Moves requests off draining nodes.

        A request stays where it is for as long as no other node has room for it.
        """
        for node in self._registry.draining:
            for entry in [self._entries[attempt.request] for attempt in node.assignments]:
                if placement := self._selector(entry).place(self._settings.local_prefill_below):
                    self._requeue(entry, now)
                    self._start_attempt(entry, placement, now)

    def _unservable_reason(self, entry: RequestEntry) -> RequestError | None:
        if self._poison.is_blocked(entry.request):
            return errors.prompt_crashes_nodes(REMEMBER_S)
        return None if entry.attempts else unservable_reason(self._registry, entry.request)

    def _reject_if_unservable(self, entry: RequestEntry) -> bool:
        if error := self._unservable_reason(entry):
            self._end(entry, error)
        return error is not None

    def _start_attempt(self, entry: RequestEntry, placement: Placement, now: float) -> None:
        self._create_attempt(entry, placement, now)
        self._reserve(entry, now)

    def _create_attempt(self, entry: RequestEntry, placement: Placement, now: float) -> None:
        """Creates an attempt, which takes room in the router's own records. The nodes hear nothing until `_reserve`."""
        request = entry.request
        if request.open_ended:
            # The first attempt takes the limit of the smallest KV pool, so that it does not depend on the chosen node.
            smallest = None if entry.attempts else smallest_suitable(self._registry, request)
            limit = min(request.sampling.max_tokens, (smallest or placement.decode).pool_tokens - len(request.prompt))
            request.sampling = request.sampling.model_copy(update={"max_tokens": limit})
        entry.attempts += 1
        entry.attempt = Attempt(request, entry.attempts, placement, self._send, now)
        self._active[entry] = entry.attempt
        entry.group.active.add(entry)

    def _reserve(self, entry: RequestEntry, now: float) -> None:
        """Asks the attempt's decode node for the lease."""
        attempt = self._active[entry]
        self._queue.set_reserving(entry)
        attempt.send_reserve(now)
        for node in attempt.nodes:
            self._registry.pools[node.hello.role].record_pick(node)

    def _on_external_rejection(self, node: NodeState, failure: Failed) -> None:
        """Ends a request with a 400 because an external engine rejected it, unless its reply has begun.

        The attempt may have ended already, since the decode node's report that the writer stopped can arrive first.
        """
        entry = self._entries.get(failure.attempt.request)
        if entry and not entry.has_begun and (failure.attempt in node.assignments or node in entry.history.failed_on):
            self._end(entry, errors.invalid(None, failure.detail))

    def _on_lease(self, entry: RequestEntry, attempt: Attempt, lease: Reserved, now: float) -> None:
        """Starts the prefill, if the lease needs a transfer, and takes the request out of the queue."""
        if not lease.needs_transfer:
            attempt.drop_prefill()
        elif prefill := attempt.prefill or self._selector(entry).prefill_for(attempt.decode):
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
            entry.request.trace.first_token_times = FirstTokenTimes(
                leased_at=now,
                decode_node=attempt.decode.hello.node,
                prefill_node=attempt.prefill.hello.node if attempt.prefill else None,
                needs_prefill=len(entry.request.prompt) - lease.cached_tokens > 1,
            )
        if not (attempt.prefill and attempt.prefill.is_external):  # An external engine may still reject the request.
            self._begin_reply(entry)

    def _on_decode_node_full(self, entry: RequestEntry, node: NodeState, now: float) -> None:
        """Queues a request whose lease was declined. A new arrival that would overfill the queue is rejected."""
        entry.history.declined[node] = node.heartbeats
        is_arrival = entry.group.served_at is None and not self._queue.is_counted(entry)
        self._requeue(entry, now)
        if is_arrival and self.admission.free_capacity < 0:
            self._reject(entry, f"the queue of {self._settings.max_queue:,} has no room", now)

    def _on_prefilled(self, entry: RequestEntry, attempt: Attempt, message: Prefilled, now: float) -> None:
        attempt.drop_prefill()
        self._begin_reply(entry)
        times = entry.request.trace.first_token_times
        if times is not None and not entry.request.generated:
            times.prefilled_at = now
            times.waited_s = message.waited_s
            times.transfer_s = message.transfer_s

    def _accept_tokens(self, entry: RequestEntry, attempt: Attempt, event: Generated) -> None:
        request = entry.request
        if not attempt.has_tokens:
            attempt.has_tokens = True
            self._begin_reply(entry)
            attempt.drop_prefill()
            entry.history = AttemptHistory(attempt.decode.hello.arithmetic_id)
            request.fingerprint = attempt.decode.hello.fingerprint
            entry.overtaken = 0
        self._poison.clear(request)
        entry.unread_tokens += len(event.tokens)
        request.generated += event.tokens
        request.emit(event)

        if event.finish is not None:
            self._end(entry)
        elif entry.unread_tokens >= MAX_UNREAD_TOKENS:
            entry.is_backpressured = True
            self._release(entry)

    @staticmethod
    def _begin_reply(entry: RequestEntry) -> None:
        """Emits `Leased` once, which lets the API send the reply's headers."""
        if not entry.has_begun:
            entry.has_begun = True
            entry.request.emit(Leased())

    def _enqueue(self, entry: RequestEntry) -> None:
        self._queue.enqueue(entry, due_at=self._timeouts.first_check_at(entry))

    def _requeue(self, entry: RequestEntry, now: float) -> None:
        """Ends the attempt and makes the request wait. Its timeout starts anew only if it had left the queue."""
        self._release(entry)
        entry.waits_for_prefill_node = False
        if entry not in self._queue:
            entry.waiting_since = now
        self._enqueue(entry)

    def _check_timeout(self, entry: RequestEntry, now: float) -> None:
        """Rejects a request that has timed out, or sets the time of its next check."""
        next_check_at = self._timeouts.check(entry, now)
        if next_check_at is None:
            self._reject(entry, f"the request waited {now - entry.waiting_since:.0f} s", now)
        else:
            self._queue.enqueue(entry, due_at=next_check_at)

    def _place_locally(self, entry: RequestEntry) -> Placement | None:
        """Looks for a decode node to prefill the prompt itself, as the last chance before a rejection.

        A request gets this chance only once until it gains another token.
        """
        if entry.history.is_last_chance:
            return None
        entry.history.is_last_chance = True
        return self._selector(entry).place(local_below=0)

    def _reject(self, entry: RequestEntry, why: str, now: float) -> None:
        """Ends the request's group with a 429 or a 503, unless a decode node can prefill the prompt itself."""
        if placement := self._place_locally(entry):
            self._start_attempt(entry, placement, now)
        elif smallest_suitable(self._registry, entry.request):
            self._end_group(entry.group, pool_full(why))
        else:
            which = "decode node that could go on with this reply" if self._registry.ready("decode") else "decode node"
            self._end_group(entry.group, no_decode_node(which, why))

    def _end_group(self, group: RequestGroup, error: RequestError | None = None) -> None:
        self.admission.set_later_choices(group, 0)
        for entry in list(group.members):
            self._end(entry, error)

    def _end(self, entry: RequestEntry, error: RequestError | None = None) -> None:
        """Forgets the request and releases all that it holds. An error, if given, is its last event."""
        self._release(entry)
        self._queue.discard(entry)
        del self._entries[entry.request.id]
        del entry.group.members[entry]
        if error is not None:
            entry.request.emit(error)

    def _release(self, entry: RequestEntry) -> None:
        """Ends the request's attempt, if it has one, and frees its room on the nodes."""
        if entry.attempt is not None:
            entry.attempt.release()
            entry.attempt = None
            del self._active[entry]
            entry.group.active.remove(entry)
            self._round += 1
