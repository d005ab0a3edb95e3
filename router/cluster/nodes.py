"""What the router knows of each node, and which nodes may join.

`NodeState` combines a node's last heartbeat with the attempts that the router has given it since. `NodePool` holds the
ready nodes of one role, and `NodeRegistry` holds all of them.
"""

import logging
from bisect import bisect_left
from collections import deque
from dataclasses import dataclass, field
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
MAX_BANNED = 256

# A node's load score and a request's cost are measured in prompt tokens that wait for prefill.
TOKENS_PER_REQUEST = 256
UNCACHED_WEIGHT = 4
"""An uncached token of the request weighs more than one of the backlog, since computing it also delays later
requests."""

PICKS_PER_NODE = 16
FAIR_PICKS = 20
TOKENS_PER_EXTRA_PICK = 4096
"""A pool remembers its last PICKS_PER_NODE picks per node, and penalizes a node that got more than FAIR_PICKS of them.
Otherwise a prefix that all prompts share would draw them all to one node."""

SHORT_PROMPT_SHARE = 4
"""One in this many slots of a prefill node's queue is reserved for short prompts, to avoid head-of-line blocking. A
prompt is short if its uncached length is at most half the average remaining length in that queue."""

SHORTLIST = 2
"""How many nodes a large pool's shortlist takes for their low load, and how many more for their cached prefix."""

_HELLO_FIELDS_SHOWN = {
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

    heard_at: float  # when it began, or when a heartbeat last listed it
    is_in_short_prompt_slot: bool = field(default=False, kw_only=True)

    # The KV pages and the prefill work that it adds to the node, until a heartbeat includes them:
    pages: int = 0
    tokens: int = 0


@dataclass(eq=False)
class NodeState:
    """The router's record of one node. `peer` is the node's address on the control socket."""

    peer: bytes
    hello: Hello
    heard_at: float
    stats: NodeStats = field(default_factory=NodeStats)
    heartbeats: int = 0
    others_requests: int = 0  # other routers' requests, and ended tenancies that still wait for a writer to stop
    prefixes: set[bytes] = field(default_factory=set)  # the prefix hints: hashes of the pages that it has cached
    incomplete_hint_epoch: int | None = None  # set while `prefixes` lacks some of the node's hints
    assignments: dict[AttemptId, Assignment] = field(default_factory=dict)
    is_quiet: bool = False  # It has missed heartbeats, so it gets no new attempts.
    is_draining: bool = False
    is_validated: bool = False  # Its KV has passed validation.
    lost_because: str | None = None
    earlier_loss: str | None = None  # why the last node of this name was lost
    transfer_s: float = 0.0  # the moving average of the time from a prompt's last chunk until its KV has arrived
    recent_picks: int = 0  # how many of its pool's latest attempts it got
    load_score: int = 0
    _unreported_pages: int = 0
    _unreported_tokens: int = 0
    _next_hints: tuple[int, int] = (0, 0)  # the epoch and the sequence number that the next heartbeat should have

    @cached_property
    def pool_tokens(self) -> int:
        """The capacity of the node's KV cache, in tokens."""
        return self.hello.pages_total * self.hello.layout.page_tokens

    @cached_property
    def capabilities(self) -> set[str]:
        return {name for name, has in self.hello.capabilities.items() if has}

    @property
    def is_external(self) -> bool:
        """True if the node runs an external engine, such as vLLM."""
        return self.hello.check_tokens > 0

    @property
    def is_unvalidated(self) -> bool:
        return self.is_external and not self.is_validated

    @property
    def requests(self) -> int:
        return self.others_requests + len(self.assignments)

    @property
    def free_slots(self) -> int:
        """The most requests that this decode node might take now."""
        if self.is_quiet or self.stats.waiting:
            return 0
        return max(0, self.hello.max_requests - self.requests)

    @property
    def is_empty(self) -> bool:
        return self.free_slots == self.hello.max_requests and not self.stats.pages_held

    @property
    def has_general_slot(self) -> bool:
        """True if this prefill node has a free slot that is not reserved for short prompts."""
        num_short = sum(assignment.is_in_short_prompt_slot for assignment in self.assignments.values())
        return self.requests - num_short < self.hello.max_requests - self.hello.max_requests // SHORT_PROMPT_SHARE

    @property
    def backlog_tokens(self) -> int:
        """The prompt tokens that the node has yet to prefill."""
        return self.stats.step_times.backlog_tokens + self._unreported_tokens

    @property
    def state(self) -> str:
        if self.lost_because is not None:
            return "lost"
        if self.is_draining:
            return "draining"
        return "checking" if self.is_unvalidated else "ready"

    def on_heartbeat(self, heartbeat: Heartbeat, now: float) -> None:
        """Stores the node's statistics and prefix hints.

        The statistics include the attempts that the heartbeat lists, so the router drops its own estimates for those.
        """
        self.heartbeats += 1
        self.stats = heartbeat.stats
        self.others_requests = heartbeat.stats.requests - len(heartbeat.attempts)
        self._apply_hints(heartbeat)
        for attempt in self.assignments.keys() & heartbeat.attempts:
            assignment = self.assignments[attempt]
            self._count_unreported(assignment, -1)
            assignment.heard_at = now
            assignment.pages = assignment.tokens = 0
        self.update_load_score()

    def assign(self, attempt: AttemptId, assignment: Assignment) -> None:
        self.assignments[attempt] = assignment
        self._count_unreported(assignment, 1)
        self.update_load_score()

    def unassign(self, attempt: AttemptId) -> None:
        self._count_unreported(self.assignments.pop(attempt), -1)
        self.update_load_score()

    def update_load_score(self) -> None:
        """Recomputes the load score. It is stored at each change, so that ranking a pool is only a sort."""
        pick_penalty = self.recent_picks + TOKENS_PER_EXTRA_PICK * max(0, self.recent_picks - FAIR_PICKS)
        self.load_score = self.backlog_tokens + TOKENS_PER_REQUEST * self.requests + pick_penalty

    def uncached_tokens(self, request: Request) -> int:
        """Estimates from the prefix hints how many of the request's tokens, apart from the last, this node lacks.

        A page is evicted only after the pages that follow it, so a binary search finds the end of the cached prefix.
        """
        page_tokens = self.hello.layout.page_tokens
        hashes = request.page_hashes(page_tokens)
        has_any = bool(hashes) and hashes[0] in self.prefixes
        cached = bisect_left(hashes, True, key=lambda page_hash: page_hash not in self.prefixes) if has_any else 0
        return request.length - 1 - cached * page_tokens

    def new_pages(self, request: Request) -> int:
        """Estimates how many KV pages the request would newly take on this node."""
        return pages_for(self.uncached_tokens(request) + 1, self.hello.layout.page_tokens)

    def may_have_room(self, request: Request) -> bool:
        """Returns True if the node seems to have room for the request.

        It errs towards yes, since the node can still decline.
        """
        if self.is_quiet or self.requests >= self.hello.max_requests:
            return False
        if self.hello.role == "prefill":
            return self.has_general_slot or 2 * self.uncached_tokens(request) * self.requests <= self.backlog_tokens
        taken = self.stats.pages_held + self._unreported_pages
        return self.stats.waiting == 0 and taken + self.new_pages(request) <= self.hello.pages_total

    def cost(self, request: Request) -> int:
        """Returns the cost of placing the request here. The node with the lowest cost is chosen."""
        return UNCACHED_WEIGHT * self.uncached_tokens(request) + self.load_score

    def describe(self) -> dict[str, Any]:
        """Returns the node's entry in /pool_status."""
        return {
            "id": self.hello.node,
            "state": self.state,
            "lost_because": self.lost_because,
            "earlier_loss": self.earlier_loss,
            **self.hello.model_dump(include=_HELLO_FIELDS_SHOWN),
            "tp": self.hello.layout.ranks,
            "page_tokens": self.hello.layout.page_tokens,
            **self.stats.model_dump(exclude={"step_times"}),
        }

    def _apply_hints(self, heartbeat: Heartbeat) -> None:
        """Applies a heartbeat's changes to `prefixes`.

        If a heartbeat was lost, the incomplete hints stay in use until the node has sent all its page hashes again.
        """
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

    def _count_unreported(self, assignment: Assignment, sign: int) -> None:
        self._unreported_pages += sign * assignment.pages
        self._unreported_tokens += sign * assignment.tokens


class NodePool:
    """The nodes of one role that take new attempts."""

    def __init__(self) -> None:
        self.nodes: list[NodeState] = []
        self.smallest_first: list[NodeState] = []
        self._recent_picks: deque[NodeState] = deque()

    def set_nodes(self, nodes: list[NodeState]) -> None:
        self.nodes = nodes
        self.smallest_first = sorted(nodes, key=attrgetter("pool_tokens"))

    def record_pick(self, node: NodeState) -> None:
        """Records that the node got an attempt. The pool remembers only its last PICKS_PER_NODE picks per node."""
        self._recent_picks.append(node)
        node.recent_picks += 1
        node.update_load_score()
        while len(self._recent_picks) > PICKS_PER_NODE * len(self.nodes):
            earliest = self._recent_picks.popleft()
            earliest.recent_picks -= 1
            earliest.update_load_score()

    def shortlist(self, request: Request) -> list[NodeState]:
        """Returns the least loaded nodes, and the least loaded of those that cache the longest prefix of the prompt.

        A pool of up to 2 * SHORTLIST nodes is returned whole.
        """
        if len(self.nodes) <= 2 * SHORTLIST:
            return self.nodes
        lightest = holders = sorted(self.nodes, key=attrgetter("load_score"))
        hashes = request.page_hashes(lightest[0].hello.layout.page_tokens)

        # Binary search for the longest cached prefix. It starts at the first page that the lightest node lacks.
        low = bisect_left(hashes, True, key=lambda page_hash: page_hash not in lightest[0].prefixes)
        high = len(hashes)
        middle = low
        while low < high:
            page_hash = hashes[middle]
            if found := [node for node in holders if page_hash in node.prefixes]:
                holders = found
                low = middle + 1
            else:
                high = middle
            middle = (low + high) // 2
        return list(dict.fromkeys(lightest[:SHORTLIST] + holders[:SHORTLIST]))


class NodeRegistry:
    """All the nodes that are members, grouped by state, and the latest that were lost."""

    def __init__(self, config_digest: str) -> None:
        self.nodes: dict[bytes, NodeState] = {}
        self.num_lost = 0
        self._config_digest = config_digest
        self._lost: deque[NodeState] = deque(maxlen=LOST_NODES_SHOWN)
        self.pools: dict[Role, NodePool] = {"prefill": NodePool(), "decode": NodePool()}
        self.draining: list[NodeState] = []
        self.unvalidated: list[NodeState] = []
        self._banned: deque[tuple[str, str]] = deque(maxlen=MAX_BANNED)  # incarnations, with the reasons

    def ready(self, role: Role) -> list[NodeState]:
        """Returns the nodes of this role that take new attempts."""
        return self.pools[role].nodes

    def drain(self, node: NodeState) -> None:
        if not node.is_draining:
            node.is_draining = True
            self._regroup()

    def approve(self, node: NodeState) -> None:
        """Makes a node ready once its KV has passed validation."""
        node.is_validated = True
        self._regroup()

    def ban(self, node: NodeState, reason: str) -> None:
        """Refuses this incarnation of the node from now on, since it would only fail validation again."""
        self._banned.append((node.hello.incarnation, reason))

    def rejection_reason(self, hello: Hello) -> str | None:
        """Returns why a node may not join, or None if it may.

        The router has no weights, so the current members decide which weights and KV layout are right.
        """
        if reason := dict(self._banned).get(hello.incarnation):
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
            offered = _describe_layout(hello.layout)
            expected = _describe_layout(member.layout)
            return f"its cache is {offered}, and {member.node}'s is {expected}"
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
        node.stats = node.stats.model_copy(update={"requests": 0, "pages_held": 0, "pages_cached": 0, "waiting": 0})
        node.prefixes.clear()
        self._lost.append(node)
        log.log(logging.INFO if node.is_draining else logging.WARNING, "lost %r: %r", node.hello.node, reason)

    def capabilities(self) -> set[str]:
        """Returns the cluster's capabilities, which are mostly those that some ready decode node has.

        `exact` (batch invariance) needs every node to have it with the same arithmetic id, and no lossy mode to be on.
        """
        offered = {name for node in self.ready("decode") for name in node.capabilities}
        arithmetics = {node.hello.arithmetic_id for node in self.nodes.values()}
        if len(arithmetics) > 1 or not all("exact" in node.capabilities for node in self.nodes.values()):
            offered.discard("exact")
        # KV from an external engine has other bits, and may stay in a prefix cache after that engine has left.
        if any(node.stats.foreign_handoffs for node in self.nodes.values()):
            offered.discard("exact")
        if any(node.hello.compress_above for node in self.ready("prefill")):
            offered.add("prompt_compression")
        if not offered.isdisjoint(LOSSY_FEATURES):
            offered.discard("exact")
        if any("vendor_matmul" in node.capabilities for node in self.nodes.values()):
            offered.add("vendor_matmul")
        return offered

    def listed(self) -> list[NodeState]:
        """Returns the members and the latest lost nodes, in the order of /pool_status."""
        nodes = [*self.nodes.values(), *self._lost]
        return sorted(nodes, key=lambda node: (node.hello.role != "prefill", node.hello.node))

    def _regroup(self) -> None:
        self.draining = [node for node in self.nodes.values() if node.is_draining]
        self.unvalidated = [node for node in self.nodes.values() if node.state == "checking"]
        for role, pool in self.pools.items():
            pool.set_nodes([node for node in self.nodes.values() if node.hello.role == role and node.state == "ready"])


def _describe_layout(layout: Layout) -> str:
    return " and ".join(f"{plane.name} in {plane.dtype}" for plane in layout.planes)
