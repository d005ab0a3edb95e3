"""An engine in the making, which each acceleration that is turned on fits itself to."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from pd.checkpoint.files import ModelFiles
from pd.config import NodeSettings
from pd.core.scheduler import Scheduler
from pd.engine import StepHook
from pd.models.base import ModelConfig
from pd.node.role import Additions
from pd.node.share import Worker
from pd.passes import Executor, LocalExecutor
from pd.runner import ModelRunner
from pd.tiers.parking import SwapSpace
from wire.memory import Memory
from wire.messages import Role


@dataclass
class EngineBuilder:
    role: Role
    settings: NodeSettings
    config: ModelConfig
    files: ModelFiles
    cache: Path
    report: Callable[[str], None]
    worker: Worker
    memory: Memory
    local_executor: LocalExecutor  # rank 0's
    executor: Executor  # on all ranks
    runner: ModelRunner
    scheduler: Scheduler

    swap_space: SwapSpace | None = None  # with --offload
    hooks: list[StepHook] = field(default_factory=list)
    additions: Additions = field(default_factory=Additions)
    events: Counter[str] = field(default_factory=Counter)
    """Only the engine's own thread counts."""
