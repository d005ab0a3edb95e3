"""Has a decode node check the KV of each prefill node that runs another engine. No I/O or clock."""

import logging
import random
import secrets
from functools import partial

from router.dispatcher import Dispatcher
from router.errors import RequestError
from router.placement import can_check
from router.pools import Node, Pools
from router.request import Event, Request
from wire.messages import Checked, Sampling

AGAIN_S = 5.0
"""From a check that reached no verdict to the next."""

PROMPT_IDS = 256
"""Every vocabulary has so many."""

log = logging.getLogger(__name__)


class Checks:
    """A check is a request like any other, so it waits, fails over and gives back what it holds as they do."""

    def __init__(self, pools: Pools, dispatcher: Dispatcher) -> None:
        self.refusals: list[tuple[Node, str]] = []
        """For the cluster to act on."""

        self._pools = pools
        self._dispatcher = dispatcher
        self._running: dict[Node, Request] = {}
        self._failed: set[Node] = set()
        self._again_at: dict[Node, float] = {}

    def tick(self, now: float) -> None:
        for node in [node for node in self._running if node not in self._pools.unchecked]:
            self._dispatcher.cancel(self._running.pop(node))
        self._again_at = {node: at for node, at in self._again_at.items() if at > now}
        self._again_at |= dict.fromkeys(self._failed, now + AGAIN_S)
        self._failed.clear()

        for node in self._pools.unchecked:
            is_due = node not in self._running and node not in self._again_at
            if is_due and any(can_check(decode, node) for decode in self._pools.ready("decode")):
                self._running[node] = self._request(node)
                self._dispatcher.submit(self._running[node], now)

    def receive(self, decode: Node, verdict: Checked) -> None:
        node = next((node for node, request in self._running.items() if request.id == verdict.attempt.request), None)
        if node is None or verdict.attempt not in decode.holdings:
            return
        self._dispatcher.cancel(self._running.pop(node))
        if verdict.mismatch is not None:
            self.refusals.append((node, f"its KV is not that of {decode.hello.node}: {verdict.mismatch}"))
        else:
            log.info("the KV of %r agrees with that of %r", node.hello.node, decode.hello.node)
            self._pools.approve(node)

    def _request(self, node: Node) -> Request:
        """The salt keeps what the node caches of it from every user."""
        prompt = tuple(random.Random(0).choices(range(PROMPT_IDS), k=node.hello.check_tokens + 1))
        sampling, emit = Sampling(seed=0, max_tokens=1), partial(self._hear, node)
        name, salt = f"check-{secrets.token_hex(8)}", secrets.token_bytes(16)
        return Request(name, prompt, sampling, open_ended=False, emit=emit, salt=salt, checks=node.peer)

    def _hear(self, node: Node, event: Event) -> None:
        if not isinstance(event, RequestError):
            return
        del self._running[node]
        self._failed.add(node)
        if event.reason == "invalid":
            self.refusals.append((node, f"it would not read the prompt of its check: {event.message}"))
        else:
            log.warning("the check of %r will be tried again: %r", node.hello.node, event.message)
