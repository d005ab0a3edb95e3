"""The boundary between a node's role, which holds the protocol logic, and the process around it.

A role is built from a LoadedEngine and a NodeContext, and the process calls it through the NodeRole interface. The
simulator builds the same roles around a simulated engine and context.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pd.config.capabilities import LOSSY_FEATURES
from pd.core.engine import Engine, SequenceOutput
from pd.core.page_pool import pages_for
from pd.core.sequence import NO_STATE, Sequence
from pd.distributed.channel import RankHandler
from pd.runtime.cpu_sharing import CoreAllocation
from pd.runtime.watchdog import InFlightJobs
from pd.worker.memory_plan import state_area_offset
from wire.kv.layout import Layout
from wire.kv.memory import Memory
from wire.kv.plan import PageTable
from wire.messages import AttemptId, CompressPrompt, FromNode, NodeStats, Prefill, Reason, Reserve, TransferTarget
from wire.transports.base import Binding, Transport

MakeTransferHandler = Callable[[int, Memory, Layout, tuple[Transport, ...], Binding], RankHandler]
"""Makes what sends or receives one rank's KV, from the rank's number, pool, layout, transports and binding."""


@dataclass(frozen=True)
class NodeContext:
    """What the process offers its role: a clock, messages to routers, and access to the ranks."""

    incarnation: str
    binding: Binding  # where the role may listen for other nodes
    now: Callable[[], float]
    to_router: Callable[[str, FromNode], None]  # takes the router's address
    notify_load_changed: Callable[[], None]
    """Wakes the engine, which may now have a step to run, and sends the routers a heartbeat soon."""

    ranks: list[RankHandler]
    """Each rank's handler of KV transfers, in rank order. The first is in this process."""

    transfers: InFlightJobs = field(default_factory=InFlightJobs)
    """The copies and checksums in flight, for the watchdog."""

    step_thread: Executor = field(default_factory=lambda: ThreadPoolExecutor(1, thread_name_prefix="step"))


class NodeRole(ABC):
    """The protocol logic of a prefill or decode node. Every method is called on the event loop's thread."""

    target: TransferTarget | None = None
    """Where prefill nodes send KV. A decode role sets it in `open`."""

    @abstractmethod
    def capabilities(self) -> set[str]:
        """Returns the names of the capabilities that the role adds to those of its engine."""

    async def open(self) -> None:  # noqa: B027 (few roles need it)
        """Opens the role's own sockets, before the node says Hello."""

    @abstractmethod
    async def serve(self) -> None:
        """Serves the role's own sockets, for as long as the node lives."""

    @abstractmethod
    def on_request(self, router: str, command: Reserve | Prefill) -> None:
        """Starts a router's attempt, or declines it."""

    def on_compress_prompt(self, router: str, command: CompressPrompt) -> None:  # noqa: B027 (most roles get none)
        """Selects which tokens of a prompt to keep, and replies with PromptCompressed."""

    @abstractmethod
    def renew(self, attempt: AttemptId) -> None:
        """Extends the attempt's lease, since its router still wants it."""

    @abstractmethod
    def release(self, attempt: AttemptId) -> None:
        """Ends the attempt, since its router no longer wants it."""

    @abstractmethod
    def on_step(self, outputs: list[SequenceOutput]) -> None:
        """Handles the outputs of a step. It is also called with none after scheduling, which may allocate sequences."""

    @abstractmethod
    def tick(self) -> None:
        """Checks the role's deadlines."""

    @abstractmethod
    def attempts(self, router: str) -> tuple[AttemptId, ...]:
        """Returns the router's attempts that are alive on this node."""

    @abstractmethod
    def stats(self) -> NodeStats:
        """Returns the node's load and counters, for heartbeats and metrics."""

    def routes(self) -> dict[str, Callable[[], Any]]:
        """Returns the role's own status routes: for each name, a function that gives its JSON."""
        return {}


class RoleWrapper(NodeRole):
    """A role that stands before another one, and passes on every call that a subclass does not override."""

    def __init__(self, role: NodeRole) -> None:
        self._role = role

    def capabilities(self) -> set[str]:
        return self._role.capabilities()

    async def open(self) -> None:
        await self._role.open()
        self.target = self._role.target

    async def serve(self) -> None:
        await self._role.serve()

    def on_request(self, router: str, command: Reserve | Prefill) -> None:
        self._role.on_request(router, command)

    def on_compress_prompt(self, router: str, command: CompressPrompt) -> None:
        self._role.on_compress_prompt(router, command)

    def renew(self, attempt: AttemptId) -> None:
        self._role.renew(attempt)

    def release(self, attempt: AttemptId) -> None:
        self._role.release(attempt)

    def on_step(self, outputs: list[SequenceOutput]) -> None:
        self._role.on_step(outputs)

    def tick(self) -> None:
        self._role.tick()

    def attempts(self, router: str) -> tuple[AttemptId, ...]:
        return self._role.attempts(router)

    def stats(self) -> NodeStats:
        return self._role.stats()

    def routes(self) -> dict[str, Callable[[], Any]]:
        return self._role.routes()


WrapRole = Callable[[NodeRole, NodeContext], NodeRole]


@dataclass(frozen=True)
class LoadedEngine:
    """The result of start-up on rank 0: a warm engine, and what a role and the node's Hello need to know about it."""

    engine: Engine
    progress: Callable[[], Hashable]
    """Returns a value that keeps changing while a step advances, for the watchdog. Any thread may call it."""

    memory: Memory
    transports: tuple[Transport, ...]
    layout: Layout
    fingerprint: str
    arithmetic_id: str
    exact: bool  # whether the model's results are batch-invariant
    vocabulary: int  # its size
    max_length: int  # of a sequence: the model's context, or the pool if that is smaller
    max_requests: int
    max_writers: int
    vendor_matmul: bool = False
    tokenizer: Path | None = None  # the exported tokenizer that a decode node compiles grammars with
    cores: CoreAllocation = field(default_factory=lambda: CoreAllocation(1))

    # What the features add.
    feature_capabilities: frozenset[str] = frozenset()
    role_wrappers: tuple[WrapRole, ...] = ()  # innermost first
    pages_offloaded: int = 0  # how many pages the offload tiers can hold
    compress_above: int | None = None  # the node compresses prompts that are longer than this

    @property
    def capabilities(self) -> set[str]:
        """The capabilities of the engine and its features. A lossy feature withdraws "exact"."""
        names = set(self.feature_capabilities)
        if self.exact and names.isdisjoint(LOSSY_FEATURES):
            names.add("exact")
        if self.vendor_matmul:
            names.add("vendor_matmul")
        return names

    @property
    def on_device(self) -> bool:
        return self.memory.on_device

    @property
    def span_tokens(self) -> int:
        """The most tokens in one KV copy. This engine sets no limit below a whole sequence."""
        return self.max_length

    def page_table(self, sequence: Sequence, start: int, end: int) -> PageTable:
        """Returns where a range of the sequence's tokens and its state lie in the pool. `start` must begin a page."""
        layout = self.layout
        pages = tuple(sequence.pages[start // layout.page_tokens : pages_for(end, layout.page_tokens)])
        state_offset = 0
        if sequence.state_slot != NO_STATE:
            state_offset = state_area_offset(layout, self.engine.pool.total) + sequence.state_slot * layout.state_bytes
        return PageTable(pages, start, state_offset)

    def rejection_reason(self, tokens: tuple[int, ...], length: int) -> tuple[Reason, str] | None:
        """Returns why the engine cannot run a request that names these token ids and may grow to this length."""
        return validate_tokens(tokens, length, self.max_length, self.vocabulary)


def validate_tokens(
    tokens: tuple[int, ...], length: int, max_length: int, vocab_size: int
) -> tuple[Reason, str] | None:
    """Returns why a request is too long or has an unknown token id, or None if it is valid.

    Kernels check no bounds, so a node checks for itself whatever a router sends.
    """
    if length > max_length:
        return Reason.TOO_LONG, f"the request needs {length:,} tokens; this node takes {max_length:,}"
    if (highest := max(tokens)) >= vocab_size:
        return Reason.INCOMPATIBLE, f"token id {highest} is outside the vocabulary of {vocab_size:,}"
    return None
