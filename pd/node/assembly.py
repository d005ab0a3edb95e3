"""An engine in the making, which each acceleration that is turned on fits itself to."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from pd.checkpoint.files import ModelFiles
from pd.config import NodeSettings
from pd.core.scheduler import Scheduler
from pd.engine import Aid
from pd.models.base import ModelConfig
from pd.node.role import Additions
from pd.node.share import Share
from pd.passes import ModelPasses, Passes
from pd.runner import ModelRunner
from pd.tiers.parking import Parking
from wire.memory import Memory
from wire.messages import Role


@dataclass
class Assembly:
    role: Role
    settings: NodeSettings
    config: ModelConfig
    files: ModelFiles
    cache: Path
    report: Callable[[str], None]
    share: Share
    memory: Memory
    own_passes: ModelPasses  # rank 0's
    passes: Passes  # on all ranks
    runner: ModelRunner
    scheduler: Scheduler

    tiers: Parking | None = None  # with --offload
    aids: list[Aid] = field(default_factory=list)
    additions: Additions = field(default_factory=Additions)
    events: Counter[str] = field(default_factory=Counter)
    """Only the engine's own thread counts."""
