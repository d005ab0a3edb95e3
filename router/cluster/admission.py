"""Admission control: decides whether there is room for all the requests of a reply, and builds the error if not."""

from collections.abc import Iterator
from contextlib import contextmanager

from router.cluster.nodes import NodeRegistry
from router.cluster.queue import RequestGroup, RequestQueue
from router.errors import RequestError


class AdmissionControl:
    """Counts the room for new requests, which is the queue's free capacity plus the decode nodes' free slots."""

    def __init__(self, registry: NodeRegistry, queue: RequestQueue, max_queue: int) -> None:
        self._registry = registry
        self._queue = queue
        self._max_queue = max_queue
        self._num_later_choices = 0  # of all groups
        self._num_tokenizing = 0

    @property
    def free_capacity(self) -> int:
        """The number of requests that may still join the queue. It is negative while the queue is over its limit."""
        return self._max_queue - self._queue.num_counted - self._num_later_choices

    def has_room(self, num_requests: int) -> bool:
        """Returns True if this many requests could wait or start. It errs towards yes, since it ignores KV pages."""
        excess = num_requests - self.free_capacity
        return excess <= 0 or excess <= sum(node.free_slots for node in self._registry.ready("decode"))

    @contextmanager
    def tokenizing(self, num_requests: int) -> Iterator[None]:
        """Counts requests as admitted while they are tokenized.

        If they do not fit, it raises before that work is done.
        """
        if not self.has_room(self._num_tokenizing + num_requests):
            raise self.refusal(num_requests)
        self._num_tokenizing += num_requests
        try:
            yield
        finally:
            self._num_tokenizing -= num_requests

    def set_later_choices(self, group: RequestGroup, num_later_choices: int) -> None:
        """Reserves capacity in the queue for the group's requests that have yet to be submitted."""
        self._num_later_choices += num_later_choices - group.num_later_choices
        group.num_later_choices = num_later_choices

    def refusal(self, num_requests: int, num_placed: int | None = None) -> RequestError:
        """Returns the error for requests that do not fit: a 400 if they never could, and otherwise a 429 or a 503.

        `num_placed` is how many of them found a node, if placement was tried.
        """
        nodes = self._registry.ready("decode")
        at_once = sum(node.hello.max_requests for node in nodes)
        if num_placed and self.free_capacity == self._max_queue and all(node.is_empty for node in nodes):
            at_once = num_placed  # The cluster is idle, so its KV pools can never hold more of them at once.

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
