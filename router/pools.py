"""What the router knows of each node, and which nodes may join."""

import logging
from collections import deque
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pd.core.pool import pages_for
from pd.core.prefix import extend_keys
from router.request import Request
from wire.layout import LAYOUT_VERSION, Layout
from wire.messages import AttemptId, Heartbeat, Hello, Load, Role

MAX_NODES = 4096
LOST_NODES_SHOWN = 64
TOKENS_PER_REQUEST = 256
"""In choosing a node, each request that it has in hand weighs as much as this many uncached tokens."""

_SHOWN = {"role", "incarnation", "host", "pid", "url", "arithmetic_id", "pages_total", "max_requests", "transports"}

log = logging.getLogger(__name__)


@dataclass
class Holding:
    """One of this router's attempts on a node."""

    heard_at: float
    unreported_pages: int  # what it will take that the node's load does not show yet


@dataclass(eq=False)
class Node:
    peer: bytes
    hello: Hello
    heard_at: float
    load: Load = field(default_factory=Load)
    heartbeats: int = 0
    others_requests: int = 0  # other routers', and those in quarantine
    prefixes: set[bytes] = field(default_factory=set)
    holdings: dict[AttemptId, Holding] = field(default_factory=dict)
    is_quiet: bool = False
    is_draining: bool = False
    lost_because: str | None = None
    earlier_loss: str | None = None  # why the last node of this name was lost

    @property
    def pool_tokens(self) -> int:
        return self.hello.pages_total * self.hello.layout.page_tokens

    @cached_property
    def capabilities(self) -> set[str]:
        return {name for name, has in self.hello.capabilities.items() if has}

    @property
    def requests(self) -> int:
        return self.others_requests + len(self.holdings)

    @property
    def state(self) -> str:
        return "lost" if self.lost_because is not None else "draining" if self.is_draining else "ready"

    def absorb(self, heartbeat: Heartbeat, now: float) -> None:
        self.heartbeats += 1
        self.is_draining |= heartbeat.draining
        self.load = heartbeat.load
        self.others_requests = heartbeat.load.requests - len(heartbeat.attempts)
        self.prefixes.difference_update(heartbeat.prefixes_evicted)
        self.prefixes.update(heartbeat.prefixes_added)
        if len(self.prefixes) > 2 * self.hello.pages_total:  # Lost heartbeats have left stale hints.
            self.prefixes.clear()
        for attempt in self.holdings.keys() & heartbeat.attempts:
            self.holdings[attempt] = Holding(now, 0)

    def uncached_tokens(self, request: Request) -> int:
        """A hint at how many tokens before the last this node would lack."""
        size = self.hello.layout.page_tokens
        keys = extend_keys(
            request.keys.setdefault(size, []), request.prompt, len(request.prompt) - 1, size, request.salt
        )
        cached = next((index for index, key in enumerate(keys) if key not in self.prefixes), len(keys))
        return request.length - 1 - cached * size

    def new_pages(self, request: Request) -> int:
        return pages_for(self.uncached_tokens(request) + 1, self.hello.layout.page_tokens)

    def may_have_room(self, request: Request) -> bool:
        """Errs towards yes: the node itself has the last word."""
        if self.is_quiet or self.requests >= self.hello.max_requests:
            return False
        if self.hello.role == "prefill":
            return True
        taken = self.load.pages_held + sum(holding.unreported_pages for holding in self.holdings.values())
        return self.load.waiting == 0 and taken + self.new_pages(request) <= self.hello.pages_total

    def cost(self, request: Request) -> int:
        return self.uncached_tokens(request) + TOKENS_PER_REQUEST * self.requests

    def describe(self) -> dict[str, Any]:
        return {
            "id": self.hello.node,
            "state": self.state,
            "lost_because": self.lost_because,
            "earlier_loss": self.earlier_loss,
            **self.hello.model_dump(include=_SHOWN),
            "page_tokens": self.hello.layout.page_tokens,
            **self.load.model_dump(),
        }


class Pools:
    def __init__(self, config_digest: str) -> None:
        self.nodes: dict[bytes, Node] = {}
        self.losses = 0
        self._config_digest = config_digest
        self._lost: deque[Node] = deque(maxlen=LOST_NODES_SHOWN)

    def ready(self, role: Role) -> list[Node]:
        return [node for node in self.nodes.values() if node.hello.role == role and not node.is_draining]

    def draining(self) -> list[Node]:
        return [node for node in self.nodes.values() if node.is_draining]

    def objection(self, hello: Hello) -> str | None:
        """The router has no weights, so the nodes that are here set the fingerprint."""
        if hello.layout_version != LAYOUT_VERSION:
            return f"its layout version is {hello.layout_version}, and the router's is {LAYOUT_VERSION}"
        if hello.config_digest != self._config_digest:
            return f"it has another model: config {hello.config_digest}, and the router has {self._config_digest}"
        if hello.role == "decode" and hello.target is None:
            return "it is a decode node and names no target"
        if len(self.nodes) >= MAX_NODES:
            return f"the router has its limit of {MAX_NODES:,} nodes"

        member = next((node.hello for node in self.nodes.values()), hello)
        if hello.layout.planes != member.layout.planes:
            return f"its cache is {_summary(hello.layout)}, and {member.node}'s is {_summary(member.layout)}"
        if hello.fingerprint != member.fingerprint:
            return f"it has other weights: fingerprint {hello.fingerprint}, and {member.node} has {member.fingerprint}"
        return None

    def add(self, peer: bytes, hello: Hello, now: float) -> None:
        newcomer = self.nodes[peer] = Node(peer, hello, now)
        for earlier in [node for node in self._lost if node.hello.node == hello.node]:
            self._lost.remove(earlier)
            newcomer.earlier_loss = earlier.lost_because
        log.log(logging.INFO if newcomer.earlier_loss else logging.DEBUG, "%r joined", hello.node)

    def remove(self, node: Node, reason: str) -> None:
        del self.nodes[node.peer]
        self.losses += not node.is_draining
        node.lost_because = reason
        node.load = node.load.model_copy(update={"requests": 0, "pages_held": 0, "pages_cached": 0, "waiting": 0})
        node.prefixes.clear()
        self._lost.append(node)
        log.log(logging.INFO if node.is_draining else logging.WARNING, "lost %r: %r", node.hello.node, reason)

    def capabilities(self) -> set[str]:
        """What some decode node can do. It is exact only while all nodes are, with one arithmetic."""
        offered = {name for node in self.ready("decode") for name in node.capabilities}
        arithmetics = {node.hello.arithmetic_id for node in self.nodes.values()}
        if len(arithmetics) > 1 or not all("exact" in node.capabilities for node in self.nodes.values()):
            offered.discard("exact")
        return offered

    def listed(self) -> list[Node]:
        """The members, and the latest that were lost."""
        nodes = [*self.nodes.values(), *self._lost]
        return sorted(nodes, key=lambda node: (node.hello.role != "prefill", node.hello.node))


def _summary(layout: Layout) -> str:
    return " and ".join(f"{plane.name} in {plane.dtype}" for plane in layout.planes)
