"""Has a decode node check the KV of each prefill node that runs another engine. No I/O or clock."""

import logging
import random
import secrets
from functools import partial

from router.cluster.dispatcher import Dispatcher
from router.cluster.nodes import NodeRegistry, NodeState
from router.cluster.placement import can_validate
from router.cluster.request import Event, Request
from router.errors import RequestError
from wire.messages import Checked, SamplingParams

RETRY_DELAY_S = 5.0
"""From a check that reached no verdict to the next."""

PROMPT_IDS = 256
"""Every vocabulary has so many."""

log = logging.getLogger(__name__)


class KVValidations:
    """A check is a request like any other, so it waits, fails over and gives back what it holds as they do."""

    def __init__(self, pools: NodeRegistry, dispatcher: Dispatcher) -> None:
        self.rejected_nodes: list[tuple[NodeState, str]] = []
        """For the cluster to act on."""

        self._pools = pools
        self._dispatcher = dispatcher
        self._running: dict[NodeState, Request] = {}
        self._failed: set[NodeState] = set()
        self._again_at: dict[NodeState, float] = {}

    def tick(self, now: float) -> None:
        for node in [node for node in self._running if node not in self._pools.unvalidated]:
            self._dispatcher.cancel(self._running.pop(node))
        self._again_at = {node: at for node, at in self._again_at.items() if at > now}
        self._again_at |= dict.fromkeys(self._failed, now + RETRY_DELAY_S)
        self._failed.clear()

        for node in self._pools.unvalidated:
            is_due = node not in self._running and node not in self._again_at
            if is_due and any(can_validate(decode, node) for decode in self._pools.ready("decode")):
                self._running[node] = self._request(node)
                self._dispatcher.submit(self._running[node], now)

    def receive(self, decode: NodeState, verdict: Checked) -> None:
        node = next((node for node, request in self._running.items() if request.id == verdict.attempt.request), None)
        if node is None or verdict.attempt not in decode.assignments:
            return
        self._dispatcher.cancel(self._running.pop(node))
        if verdict.mismatch is not None:
            self.rejected_nodes.append((node, f"its KV is not that of {decode.hello.node}: {verdict.mismatch}"))
        else:
            log.info("the KV of %r agrees with that of %r", node.hello.node, decode.hello.node)
            self._pools.approve(node)

    def _request(self, node: NodeState) -> Request:
        """The salt keeps what the node caches of it from every user."""
        prompt = tuple(random.Random(0).choices(range(PROMPT_IDS), k=node.hello.check_tokens + 1))
        sampling, emit = SamplingParams(seed=0, max_tokens=1), partial(self._hear, node)
        name, salt = f"check-{secrets.token_hex(8)}", secrets.token_bytes(16)
        return Request(name, prompt, sampling, open_ended=False, emit=emit, salt=salt, validates=node.peer)

    def _hear(self, node: NodeState, event: Event) -> None:
        if not isinstance(event, RequestError):
            return
        del self._running[node]
        self._failed.add(node)
        if event.reason == "invalid":
            self.rejected_nodes.append((node, f"it would not read the prompt of its check: {event.message}"))
        else:
            log.warning("the check of %r will be tried again: %r", node.hello.node, event.message)
