"""Validates the KV of each prefill node that runs an external engine, such as vLLM, before it serves users.

The prefill node computes a fixed prompt and sends its KV to a decode node. The decode node computes the same prompt,
compares the two, and reports the result. The prefill node is then approved or rejected.
"""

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
"""The delay before a validation that reached no result is tried again."""

PROMPT_IDS = 256
"""The prompt's token ids are below this, so that every vocabulary has them."""

log = logging.getLogger(__name__)


class KVValidations:
    """Runs one validation for each unvalidated prefill node.

    A validation is an ordinary request, so the dispatcher queues it, retries it and releases what it holds.
    """

    def __init__(self, registry: NodeRegistry, dispatcher: Dispatcher) -> None:
        self.rejected_nodes: list[tuple[NodeState, str]] = []
        """The nodes that failed, each with the reason. The control plane takes them from here and removes them."""

        self._registry = registry
        self._dispatcher = dispatcher
        self._running: dict[NodeState, Request] = {}
        self._failed: set[NodeState] = set()
        self._retry_at: dict[NodeState, float] = {}

    def tick(self, now: float) -> None:
        """Cancels the validations of nodes that have left, and starts those that are due."""
        for node in [node for node in self._running if node not in self._registry.unvalidated]:
            self._dispatcher.cancel(self._running.pop(node))
        self._retry_at = {node: at for node, at in self._retry_at.items() if at > now}
        self._retry_at |= dict.fromkeys(self._failed, now + RETRY_DELAY_S)
        self._failed.clear()

        for node in self._registry.unvalidated:
            is_due = node not in self._running and node not in self._retry_at
            if is_due and any(can_validate(decode, node) for decode in self._registry.ready("decode")):
                self._running[node] = self._make_request(node)
                self._dispatcher.submit(self._running[node], now)

    def receive(self, decode: NodeState, result: Checked) -> None:
        """Approves or rejects a prefill node. A result from an attempt that has ended is ignored."""
        node = next((node for node, request in self._running.items() if request.id == result.attempt.request), None)
        if node is None or result.attempt not in decode.assignments:
            return
        self._dispatcher.cancel(self._running.pop(node))
        if result.mismatch is not None:
            self.rejected_nodes.append((node, f"its KV is not that of {decode.hello.node}: {result.mismatch}"))
        else:
            log.info("the KV of %r agrees with that of %r", node.hello.node, decode.hello.node)
            self._registry.approve(node)

    def _make_request(self, node: NodeState) -> Request:
        """Makes the validation request.

        Its random salt keeps the pages that it leaves in caches apart from all users'.
        """
        prompt = tuple(random.Random(0).choices(range(PROMPT_IDS), k=node.hello.check_tokens + 1))
        return Request(
            id=f"check-{secrets.token_hex(8)}",
            prompt=prompt,
            sampling=SamplingParams(seed=0, max_tokens=1),
            open_ended=False,
            emit=partial(self._on_event, node),
            salt=secrets.token_bytes(16),
            validates=node.peer,
        )

    def _on_event(self, node: NodeState, event: Event) -> None:
        if not isinstance(event, RequestError):
            return
        del self._running[node]
        self._failed.add(node)
        if event.reason == "invalid":
            self.rejected_nodes.append((node, f"it would not prefill the prompt of its check: {event.message}"))
        else:
            log.warning("the check of %r will be tried again: %r", node.hello.node, event.message)
