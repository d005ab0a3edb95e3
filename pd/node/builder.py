"""An engine in the making, which each acceleration that is turned on fits itself to."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from pd.checkpoint.files import ModelFiles
from pd.config.settings import NodeSettings
from pd.core.engine import StepHook
from pd.core.scheduler import Scheduler
from pd.kv_offload.swap import SwapSpace
from pd.models.base import ModelConfig
from pd.node.role import Additions
from pd.worker.executor import Executor, LocalExecutor
from pd.worker.model_runner import ModelRunner
from pd.worker.worker import Worker
from wire.kv.memory import Memory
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
