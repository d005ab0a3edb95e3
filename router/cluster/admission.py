"""Decides whether the router has room for all the requests of a reply, and words the refusal. No I/O or clock."""

from collections.abc import Iterator
from contextlib import contextmanager

from router.cluster.nodes import NodeRegistry
from router.cluster.queue import RequestGroup, RequestQueue
from router.errors import RequestError


class AdmissionControl:
    """The room is the free places of the queue, and the free slots of the decode nodes."""

    def __init__(self, pools: NodeRegistry, queue: RequestQueue, max_queue: int) -> None:
        self._pools = pools
        self._queue = queue
        self._max_queue = max_queue
        self._followers = 0  # of all groups
        self._tokenizing = 0

    @property
    def free_places(self) -> int:
        """The number of requests that may still join the queue. It is negative while the queue is over its limit."""
        return self._max_queue - self._queue.num_places_taken - self._followers

    def has_room(self, num_requests: int) -> bool:
        """Whether so many could wait or start. It errs towards yes, since it looks at slots and not at pages."""
        excess = num_requests - self.free_places
        return excess <= 0 or excess <= sum(node.free_slots for node in self._pools.ready("decode"))

    @contextmanager
    def tokenizing(self, num_requests: int) -> Iterator[None]:
        """Counts requests while they are tokenized. If they cannot fit, it raises RequestError before that work."""
        if not self.has_room(self._tokenizing + num_requests):
            raise self.refusal(num_requests)
        self._tokenizing += num_requests
        try:
            yield
        finally:
            self._tokenizing -= num_requests

    def set_followers(self, group: RequestGroup, followers: int) -> None:
        """Keeps places for the group's requests that have yet to be submitted."""
        self._followers += followers - group.followers
        group.followers = followers

    def refusal(self, num_requests: int, num_placed: int | None = None) -> RequestError:
        """The error for requests that do not fit. `num_placed` of them could have started, if that was tried."""
        nodes = self._pools.ready("decode")
        at_once = sum(node.hello.max_requests for node in nodes)
        if num_placed and self.free_places == self._max_queue and all(node.is_empty for node in nodes):
            at_once = num_placed  # The empty pools have pages for no more.

        if nodes and num_requests > self._max_queue + at_once:
            message = (
                f"the request has {num_requests:,} choices (prompts times `n`), and even when this cluster is idle "
                f"only {at_once:,} can run and {self._max_queue:,} can wait; send fewer at a time, or raise --max-queue"
            )
            return RequestError(400, message, code="too_many_choices")

        wanted = "this request" if num_requests == 1 else f"this request's {num_requests:,} choices"
        why = f"the queue of {self._max_queue:,} has no room for {wanted}"
        return pool_full(why) if nodes else no_decode_node("decode node", why)


def pool_full(why: str) -> RequestError:
    return RequestError(429, f"the cluster is full, and {why}", code="pool_full")


def no_decode_node(which: str, why: str) -> RequestError:
    return RequestError(503, f"no {which} is ready, and {why}", code="no_decode_node")
