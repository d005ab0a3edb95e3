"""Describes a worker before it is loaded. This module needs no torch."""

from dataclasses import dataclass
from pathlib import Path

from pd.checkpoint.files import ModelFiles
from pd.config.settings import NodeSettings
from pd.models.base import ModelConfig
from pd.worker.memory_plan import MemoryPlan


@dataclass(frozen=True)
class WorkerSpec:
    """Everything that a Worker is built from. Only the last three fields depend on the node's role."""

    settings: NodeSettings
    files: ModelFiles
    config: ModelConfig
    cache_dir: Path
    plan: MemoryPlan

    max_requests: int | None = None
    """The most requests in one batch. None means as many as the plan has room for."""

    verifies_drafts: bool = True
    """Whether batches and the state area get room for the plan's draft tokens."""

    shareable_pool: bool = True
    """Whether other processes can map the pool, to write KV into it."""
