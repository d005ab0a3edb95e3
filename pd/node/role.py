"""The border between a node's logic, which does no I/O, and the process around it.

A role that stands before another, and passes on whatever it does not override.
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
from wire.kv.layout import Layout
from wire.kv.memory import Memory
from wire.kv.plan import PageTable
from wire.messages import AttemptId, CompressPrompt, FromNode, NodeStats, Prefill, Reason, Reserve, TransferTarget
from wire.transports.base import Binding, Transport


@dataclass(frozen=True)
class LoadedEngine:
    """What start-up made."""

    engine: Engine
    progress: Callable[[], Hashable]
    """Changes while a step gets on. Any thread may ask."""

    memory: Memory
    transports: tuple[Transport, ...]
    layout: Layout
    fingerprint: str
    arithmetic_id: str
    exact: bool
    vocabulary: int
    max_length: int  # of a sequence: the model's context, or the pool if that is smaller
    max_requests: int
    max_writers: int
    vendor_matmul: bool = False
    tokenizer: Path | None = None
    cores: CoreAllocation = field(default_factory=lambda: CoreAllocation(1))
    additions: "Additions" = field(default_factory=lambda: Additions())

    @property
    def capabilities(self) -> set[str]:
        added = self.additions.capabilities
        own = {"exact": self.exact and added.isdisjoint(LOSSY_FEATURES), "vendor_matmul": self.vendor_matmul}
        return added | {name for name, has in own.items() if has}

    @property
    def on_device(self) -> bool:
        return self.memory.on_device

    @property
    def span_tokens(self) -> int:
        """The most that one copy takes."""
        return self.max_length

    def page_table(self, sequence: Sequence, start: int, end: int) -> PageTable:
        """Where these of its tokens lie, from a page border, and its state. States follow the pages and a spare one."""
        layout, size = self.layout, self.layout.page_tokens
        state_offset = (self.engine.pool.total + 1) * layout.page_bytes + sequence.state_slot * layout.state_bytes
        pages = tuple(sequence.pages[start // size : pages_for(end, size)])
        return PageTable(pages, start, 0 if sequence.state_slot == NO_STATE else state_offset)

    def rejection_reason(self, tokens: tuple[int, ...], length: int) -> tuple[Reason, str] | None:
        return validate_tokens(tokens, length, self.max_length, self.vocabulary)


def validate_tokens(
    tokens: tuple[int, ...], length: int, max_length: int, vocabulary: int
) -> tuple[Reason, str] | None:
    """Kernels check no bounds, so a node checks for itself whatever a router sends."""
    if length > max_length:
        return Reason.TOO_LONG, f"the request needs {length:,} tokens; this node takes {max_length:,}"
    if (highest := max(tokens)) >= vocabulary:
        return Reason.INCOMPATIBLE, f"token id {highest} is outside the vocabulary of {vocabulary:,}"
    return None


@dataclass(frozen=True)
class RankPool:
    """What one rank needs to move KV."""

    rank: int
    memory: Memory
    layout: Layout
    transports: tuple[Transport, ...]
    binding: Binding


@dataclass(frozen=True)
class NodeContext:
    """What the process does for its role. Routers are known by their addresses."""

    incarnation: str
    binding: Binding  # where the role may listen for other nodes
    now: Callable[[], float]
    to_router: Callable[[str, FromNode], None]
    notify_load_changed: Callable[[], None]
    """The load has changed: there may be a step to run, and routers should hear of it."""

    ranks: list[RankHandler]
    """Each rank's links or listeners, this process's first."""

    transfers: InFlightJobs = field(default_factory=InFlightJobs)
    """The copies and checksums in flight."""

    step_thread: Executor = field(default_factory=lambda: ThreadPoolExecutor(1, thread_name_prefix="step"))
    """The thread that steps compute on."""


class NodeRole(ABC):
    target: TransferTarget | None = None

    @abstractmethod
    def capabilities(self) -> set[str]: ...

    async def open(self) -> None:  # noqa: B027 (few roles need it)
        """Before the node says Hello."""

    @abstractmethod
    async def serve(self) -> None:
        """Runs the role's own sockets, for as long as the node lives."""

    @abstractmethod
    def on_request(self, router: str, order: Reserve | Prefill) -> None: ...

    def on_select(self, router: str, order: CompressPrompt) -> None:  # noqa: B027 (only a node that compresses is asked)
        """Answers with Selected."""

    @abstractmethod
    def renew(self, attempt: AttemptId) -> None: ...

    @abstractmethod
    def release(self, attempt: AttemptId) -> None: ...

    @abstractmethod
    def on_step(self, progress: list[SequenceOutput]) -> None:
        """Called after each commit, and with no progress after each scheduling, which may place sequences."""

    @abstractmethod
    def tick(self) -> None: ...

    @abstractmethod
    def attempts(self, router: str) -> tuple[AttemptId, ...]:
        """The router's attempts that are alive here."""

    @abstractmethod
    def load(self) -> NodeStats: ...

    def routes(self) -> dict[str, Callable[[], Any]]:
        """The role's own status routes."""
        return {}


@dataclass
class Additions:
    """What the accelerations bring to a node, beyond its engine."""

    capabilities: set[str] = field(default_factory=set)
    fronts: list[Callable[[NodeRole, NodeContext], NodeRole]] = field(default_factory=list)
    pages_offloaded: int = 0
    compress_above: int | None = None

    def around(self, role: NodeRole, shell: NodeContext) -> NodeRole:
        for front in self.fronts:
            role = front(role, shell)
        return role


class RoleWrapper(NodeRole):
    def __init__(self, role: NodeRole) -> None:
        self._role = role

    def capabilities(self) -> set[str]:
        return self._role.capabilities()

    async def open(self) -> None:
        await self._role.open()
        self.target = self._role.target

    async def serve(self) -> None:
        await self._role.serve()

    def on_request(self, router: str, order: Reserve | Prefill) -> None:
        self._role.on_request(router, order)

    def on_select(self, router: str, order: CompressPrompt) -> None:
        self._role.on_select(router, order)

    def renew(self, attempt: AttemptId) -> None:
        self._role.renew(attempt)

    def release(self, attempt: AttemptId) -> None:
        self._role.release(attempt)

    def on_step(self, progress: list[SequenceOutput]) -> None:
        self._role.on_step(progress)

    def tick(self) -> None:
        self._role.tick()

    def attempts(self, router: str) -> tuple[AttemptId, ...]:
        return self._role.attempts(router)

    def load(self) -> NodeStats:
        return self._role.load()

    def routes(self) -> dict[str, Callable[[], Any]]:
        return self._role.routes()
