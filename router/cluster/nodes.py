"""What the router knows of each node, and which nodes may join."""

import logging
from bisect import bisect_left
from collections import deque
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from typing import Any

from pd.config.capabilities import LOSSY_FEATURES
from pd.core.page_pool import pages_for
from router.cluster.request import Request
from wire.kv.layout import LAYOUT_VERSION, Layout
from wire.messages import AttemptId, Heartbeat, Hello, NodeStats, Role

MAX_NODES = 4096
LOST_NODES_SHOWN = 64
REFUSALS_KEPT = 256

# A node's burden is counted in tokens that wait to be read.
TOKENS_PER_REQUEST = 256
UNCACHED_WEIGHT = 4
"""A token that must be computed again also delays later requests, so it weighs more than one that is waited for."""

TURNS_PER_NODE = 16
FAIR_TURNS = 20
TOKENS_PER_EXTRA_TURN = 4096
"""A pool remembers who took its latest attempts, so that a prefix that all share draws no node much over its share."""

KEPT_SHARE = 4
"""One in this many places of a prefill node's queue is kept for prompts that are short beside those that it has."""

SHORTLIST = 2

_SHOWN = {
    "role",
    "incarnation",
    "host",
    "pid",
    "url",
    "engine",
    "arithmetic_id",
    "pages_total",
    "max_requests",
    "transports",
}

log = logging.getLogger(__name__)


@dataclass
class Assignment:
    """One of this router's attempts on a node."""

    heard_at: float
    is_in_short_prompt_slot: bool = field(default=False, kw_only=True)

    # What it will take, and give the node to read, that the node's load does not show yet:
    pages: int = 0
    tokens: int = 0


@dataclass(eq=False)
class NodeState:
    peer: bytes
    hello: Hello
    heard_at: float
    load: NodeStats = field(default_factory=NodeStats)
    heartbeats: int = 0
    others_requests: int = 0  # other routers', and those in quarantine
    prefixes: set[bytes] = field(default_factory=set)
    incomplete_hint_epoch: int | None = None  # set while `prefixes` lacks some of the node's hints
    assignments: dict[AttemptId, Assignment] = field(default_factory=dict)
    is_quiet: bool = False
    is_draining: bool = False
    is_validated: bool = False  # by a check of its KV
    lost_because: str | None = None
    earlier_loss: str | None = None  # why the last node of this name was lost
    transfer_s: float = 0.0  # of late, from a prompt's last chunk until its KV has arrived
    recent_picks: int = 0  # of its pool's latest
    load_score: int = 0
    _unreported_pages: int = 0
    _unreported_tokens: int = 0
    _next_hints: tuple[int, int] = (0, 0)  # the epoch and the sequence number that the next heartbeat should have

    @cached_property
    def pool_tokens(self) -> int:
        return self.hello.pages_total * self.hello.layout.page_tokens

    @cached_property
    def capabilities(self) -> set[str]:
        return {name for name, has in self.hello.capabilities.items() if has}

    @property
    def is_external(self) -> bool:
        """Whether it runs another engine than pd's."""
        return self.hello.check_tokens > 0

    @property
    def is_unvalidated(self) -> bool:
        return self.is_external and not self.is_validated

    @property
    def requests(self) -> int:
        return self.others_requests + len(self.assignments)

    @property
    def free_slots(self) -> int:
        """On a decode node: the most requests that it might take now."""
        if self.is_quiet or self.load.waiting:
            return 0
        return max(0, self.hello.max_requests - self.requests)

    @property
    def is_empty(self) -> bool:
        return self.free_slots == self.hello.max_requests and not self.load.pages_held

    @property
    def has_general_slot(self) -> bool:
        """On a prefill node: one for a prompt of any length."""
        kept = sum(holding.is_in_short_prompt_slot for holding in self.assignments.values())
        return self.requests - kept < self.hello.max_requests - self.hello.max_requests // KEPT_SHARE

    @property
    def backlog_tokens(self) -> int:
        return self.load.step_times.backlog_tokens + self._unreported_tokens

    @property
    def state(self) -> str:
        if self.lost_because is not None:
            return "lost"
        return "draining" if self.is_draining else "checking" if self.is_unvalidated else "ready"

    def on_heartbeat(self, heartbeat: Heartbeat, now: float) -> None:
        self.heartbeats += 1
        self.load = heartbeat.stats
        self.others_requests = heartbeat.stats.requests - len(heartbeat.attempts)
        self._apply_hints(heartbeat)
        for attempt in self.assignments.keys() & heartbeat.attempts:
            self._count(self.assignments[attempt], -1)
            self.assignments[attempt] = replace(self.assignments[attempt], heard_at=now, pages=0, tokens=0)
        self.update_load_score()

    def assign(self, attempt: AttemptId, holding: Assignment) -> None:
        self.assignments[attempt] = holding
        self._count(holding, 1)
        self.update_load_score()

    def unassign(self, attempt: AttemptId) -> None:
        self._count(self.assignments.pop(attempt), -1)
        self.update_load_score()

    def update_load_score(self) -> None:
        """The burden is kept up to date, so that ranking a pool takes no arithmetic."""
        for_turns = self.recent_picks + TOKENS_PER_EXTRA_TURN * max(0, self.recent_picks - FAIR_TURNS)
        self.load_score = self.backlog_tokens + TOKENS_PER_REQUEST * self.requests + for_turns

    def uncached_tokens(self, request: Request) -> int:
        """A hint at how many tokens before the last this node would lack. A prefix outlives what follows it."""
        size = self.hello.layout.page_tokens
        keys = request.page_hashes(size)
        has_any = bool(keys) and keys[0] in self.prefixes
        cached = bisect_left(keys, True, key=lambda key: key not in self.prefixes) if has_any else 0
        return request.length - 1 - cached * size

    def new_pages(self, request: Request) -> int:
        return pages_for(self.uncached_tokens(request) + 1, self.hello.layout.page_tokens)

    def may_have_room(self, request: Request) -> bool:
        """Errs towards yes: the node itself has the last word."""
        if self.is_quiet or self.requests >= self.hello.max_requests:
            return False
        if self.hello.role == "prefill":
            return self.has_general_slot or 2 * self.uncached_tokens(request) * self.requests <= self.backlog_tokens
        taken = self.load.pages_held + self._unreported_pages
        return self.load.waiting == 0 and taken + self.new_pages(request) <= self.hello.pages_total

    def cost(self, request: Request) -> int:
        return UNCACHED_WEIGHT * self.uncached_tokens(request) + self.load_score

    def describe(self) -> dict[str, Any]:
        return {
            "id": self.hello.node,
            "state": self.state,
            "lost_because": self.lost_because,
            "earlier_loss": self.earlier_loss,
            **self.hello.model_dump(include=_SHOWN),
            "tp": self.hello.layout.ranks,
            "page_tokens": self.hello.layout.page_tokens,
            **self.load.model_dump(exclude={"step_times"}),
        }

    def _apply_hints(self, heartbeat: Heartbeat) -> None:
        """Updates `prefixes`. After a gap they stay in use as they are, until the node starts a new epoch."""
        epoch, sequence = heartbeat.hint_epoch, heartbeat.hint_sequence
        if (epoch, sequence) < self._next_hints:
            return  # a late or repeated heartbeat
        if sequence == 0:
            self.prefixes.clear()
            self.incomplete_hint_epoch = None
        elif (epoch, sequence) != self._next_hints:
            self.incomplete_hint_epoch = epoch
        self._next_hints = (epoch, sequence + 1)

        self.prefixes.difference_update(heartbeat.prefixes_evicted)
        self.prefixes.update(heartbeat.prefixes_added)
        capacity = self.hello.pages_total + self.hello.pages_offloaded
        if len(self.prefixes) > 2 * capacity:  # This bounds the router's memory, whatever was lost.
            self.prefixes.clear()
            self.incomplete_hint_epoch = epoch

    def _count(self, holding: Assignment, sign: int) -> None:
        self._unreported_pages += sign * holding.pages
        self._unreported_tokens += sign * holding.tokens


class NodePool:
    """The nodes of one role that take new attempts."""

    def __init__(self) -> None:
        self.nodes: list[NodeState] = []
        self.smallest_first: list[NodeState] = []
        self._turns: deque[NodeState] = deque()

    def fill(self, nodes: list[NodeState]) -> None:
        self.nodes = nodes
        self.smallest_first = sorted(nodes, key=attrgetter("pool_tokens"))

    def record_pick(self, node: NodeState) -> None:
        self._turns.append(node)
        node.recent_picks += 1
        node.update_load_score()
        while len(self._turns) > TURNS_PER_NODE * len(self.nodes):
            earliest = self._turns.popleft()
            earliest.recent_picks -= 1
            earliest.update_load_score()

    def shortlist(self, request: Request) -> list[NodeState]:
        """The least burdened nodes, and the least burdened of those that have the most of the prompt."""
        if len(self.nodes) <= 2 * SHORTLIST:
            return self.nodes
        lightest = holders = sorted(self.nodes, key=attrgetter("load_score"))
        keys = request.page_hashes(lightest[0].hello.layout.page_tokens)

        # To beat the lightest node, another must have the first page that it lacks.
        low, high = bisect_left(keys, True, key=lambda key: key not in lightest[0].prefixes), len(keys)
        middle = low
        while low < high:
            key = keys[middle]
            if found := [node for node in holders if key in node.prefixes]:
                holders, low = found, middle + 1
            else:
                high = middle
            middle = (low + high) // 2
        return list(dict.fromkeys(lightest[:SHORTLIST] + holders[:SHORTLIST]))


class NodeRegistry:
    def __init__(self, config_digest: str) -> None:
        self.nodes: dict[bytes, NodeState] = {}
        self.num_lost = 0
        self._config_digest = config_digest
        self._lost: deque[NodeState] = deque(maxlen=LOST_NODES_SHOWN)
        self.pools: dict[Role, NodePool] = {"prefill": NodePool(), "decode": NodePool()}
        self.draining: list[NodeState] = []
        self.unvalidated: list[NodeState] = []
        self._refused: deque[tuple[str, str]] = deque(maxlen=REFUSALS_KEPT)  # incarnations, and why

    def ready(self, role: Role) -> list[NodeState]:
        return self.pools[role].nodes

    def drain(self, node: NodeState) -> None:
        if not node.is_draining:
            node.is_draining = True
            self._regroup()

    def approve(self, node: NodeState) -> None:
        node.is_validated = True
        self._regroup()

    def ban(self, node: NodeState, reason: str) -> None:
        """It would only fail its check again."""
        self._refused.append((node.hello.incarnation, reason))

    def rejection_reason(self, hello: Hello) -> str | None:
        """The router has no weights, so the nodes that are here set the fingerprint."""
        if reason := dict(self._refused).get(hello.incarnation):
            return reason
        if hello.layout_version != LAYOUT_VERSION:
            return f"its layout version is {hello.layout_version}, and the router's is {LAYOUT_VERSION}"
        if hello.config_digest != self._config_digest:
            return f"it has another model: config {hello.config_digest}, and the router has {self._config_digest}"
        if hello.role == "decode" and hello.target is None:
            return "it is a decode node and names no target"
        if hello.role == "decode" and hello.check_tokens:
            return "it is a decode node and asks for a check"
        if len(self.nodes) >= MAX_NODES:
            return f"the router has its limit of {MAX_NODES:,} nodes"

        member = next((node.hello for node in self.nodes.values()), hello)
        if hello.layout.planes != member.layout.planes:
            return f"its cache is {_summary(hello.layout)}, and {member.node}'s is {_summary(member.layout)}"
        if hello.fingerprint != member.fingerprint:
            return f"it has other weights: fingerprint {hello.fingerprint}, and {member.node} has {member.fingerprint}"
        return None

    def add(self, peer: bytes, hello: Hello, now: float) -> None:
        newcomer = self.nodes[peer] = NodeState(peer, hello, now)
        self._regroup()
        for earlier in [node for node in self._lost if node.hello.node == hello.node]:
            self._lost.remove(earlier)
            newcomer.earlier_loss = earlier.lost_because
        log.log(logging.INFO if newcomer.earlier_loss else logging.DEBUG, "%r joined", hello.node)

    def remove(self, node: NodeState, reason: str) -> None:
        del self.nodes[node.peer]
        self._regroup()
        self.num_lost += not node.is_draining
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
        if any(node.load.foreign_handoffs for node in self.nodes.values()):  # Their KV may be cached for ever.
            offered.discard("exact")
        if any(node.hello.compress_above for node in self.ready("prefill")):
            offered.add("prompt_compression")
        if not offered.isdisjoint(LOSSY_FEATURES):
            offered.discard("exact")
        if any("vendor_matmul" in node.capabilities for node in self.nodes.values()):
            offered.add("vendor_matmul")
        return offered

    def listed(self) -> list[NodeState]:
        """The members, and the latest that were lost."""
        nodes = [*self.nodes.values(), *self._lost]
        return sorted(nodes, key=lambda node: (node.hello.role != "prefill", node.hello.node))

    def _regroup(self) -> None:
        self.draining = [node for node in self.nodes.values() if node.is_draining]
        self.unvalidated = [node for node in self.nodes.values() if node.state == "checking"]
        for role, pool in self.pools.items():
            pool.fill([node for node in self.nodes.values() if node.hello.role == role and node.state == "ready"])


def _summary(layout: Layout) -> str:
    return " and ".join(f"{plane.name} in {plane.dtype}" for plane in layout.planes)
