"""Puts an engine together on rank 0, from a loaded worker and the features that are turned on."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from pd.compression.scorer import TokenImportanceScorer
from pd.config.settings import NodeSettings
from pd.core.engine import Engine, StepHook
from pd.core.scheduler import Scheduler
from pd.kv_offload.swap import SwapSpace
from pd.models.base import ModelConfig
from pd.node.role import LoadedEngine, WrapRole
from pd.worker.auxiliary_model import AuxiliaryModel
from pd.worker.executor import Executor
from pd.worker.model_runner import ModelRunner
from pd.worker.worker import Worker
from wire.messages import Role
from wire.transports.base import Transport


@dataclass
class EngineBuilder:
    """Holds the core of an engine while each feature adds its parts, and then builds the LoadedEngine."""

    role: Role
    worker: Worker
    executor: Executor  # runs a pass on all ranks, where `worker.executor` runs it on this one
    runner: ModelRunner
    scheduler: Scheduler
    draft_model: AuxiliaryModel | None  # on a decode node with --draft-model
    scorer: TokenImportanceScorer | None  # on a prefill node with --compress-model

    # The features fill in the rest. LoadedEngine explains the fields that it shares.
    hooks: list[StepHook] = field(default_factory=list)
    role_wrappers: list[WrapRole] = field(default_factory=list)
    capabilities: set[str] = field(default_factory=set)
    swap_space: SwapSpace | None = None  # with --offload
    pages_offloaded: int = 0
    compress_above: int | None = None
    events: Counter[str] = field(default_factory=Counter)
    """The counters of pd_node_events_total. Only the event loop's thread, which owns the engine, may change them."""

    @property
    def settings(self) -> NodeSettings:
        return self.worker.spec.settings

    @property
    def config(self) -> ModelConfig:
        return self.worker.config

    def build(self, transports: tuple[Transport, ...], tokenizer: Path | None) -> LoadedEngine:
        """Creates the engine. It overlaps its steps if the device is asynchronous."""
        worker = self.worker
        overlap = self.runner.overlap if worker.device.is_asynchronous else None
        return LoadedEngine(
            engine=Engine(self.scheduler, self.runner, overlap=overlap, hooks=self.hooks, events=self.events),
            progress=worker.device.ops.progress,
            memory=worker.memory,
            transports=transports,
            layout=worker.plan.layout,
            fingerprint=worker.fingerprint,
            arithmetic_id=worker.arithmetic_id,
            exact=worker.exact,
            vocabulary=self.config.vocab_size,
            max_length=worker.limits.context,
            max_requests=worker.limits.requests,
            max_writers=self.settings.max_writers,
            vendor_matmul=self.settings.matmul == "vendor",
            tokenizer=tokenizer,
            cores=worker.cores,
            feature_capabilities=frozenset(self.capabilities),
            role_wrappers=tuple(self.role_wrappers),
            pages_offloaded=self.pages_offloaded,
            compress_above=self.compress_above,
        )
