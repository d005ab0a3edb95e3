"""Answers routers' questions on a prefill node. The scorer's passes take turns with the engine's steps.

Fits compression to a node.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, NoReturn

from pd.compression.scorer import OBSERVATION_WINDOW, TokenImportanceScorer
from pd.compression.selection import ChunkSelector, Scores, ScoringRun
from pd.core.engine import SequenceOutput
from pd.errors import DeviceLost, StartupError
from pd.models.layers.attention import AttentionConfig
from pd.node.builder import EngineBuilder
from pd.node.role import NodeContext, NodeRole, RoleWrapper
from pd.runtime.cpu_sharing import CoreAllocation
from pd.worker.auxiliary_model import AuxiliaryModel
from wire.handoff.tenancy import LEASE_TTL_S
from wire.messages import CompressPrompt, NodeStats, PromptCompressed

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CompressionConfig:
    """What start-up made."""

    read: Callable[[list[int], bytes], ScoringRun]
    vocabulary: int
    above: int
    keep: float
    max_questions: int  # for each router
    cores: CoreAllocation
    events: Counter[str]


class ScoringKey(NamedTuple):
    router: str
    request: str


@dataclass(eq=False)
class ScoringJob:
    asker: ScoringKey
    selection: ChunkSelector
    salt: bytes
    asked_at: float
    due: int
    """The count of windows read at which it would end if it were alone. So short prompts pass, but not for ever."""


class CompressingRole(RoleWrapper):
    def __init__(self, compressor: CompressionConfig, role: NodeRole, shell: NodeContext) -> None:
        super().__init__(role)
        self._compressor = compressor
        self._events = compressor.events
        self._shell = shell
        self._jobs: dict[ScoringKey, ScoringJob] = {}
        self._has_jobs = asyncio.Event()
        self._windows_read = 0
        self._busy_s = 0.0

    async def serve(self) -> None:
        await asyncio.gather(super().serve(), self._score())

    def on_select(self, router: str, order: CompressPrompt) -> None:
        asker, now = ScoringKey(router, order.request), self._shell.now()
        if not order.tokens:
            self._drop(asker)
        elif job := self._jobs.get(asker):
            job.asked_at = now
        elif objection := self._objection(router, order.tokens):
            self._fail(asker, objection)
        else:
            selection = ChunkSelector(order.tokens)
            self._jobs[asker] = ScoringJob(
                asker, selection, order.salt, now, self._windows_read + selection.windows_left
            )
            self._has_jobs.set()

    def on_step(self, progress: list[SequenceOutput]) -> None:
        super().on_step(progress)
        if self._jobs:  # The node is about to lend its cores, if its engine has no step.
            asyncio.get_running_loop().call_soon(self._keep_cores)

    def tick(self) -> None:
        super().tick()
        for job in list(self._jobs.values()):
            if self._shell.now() - job.asked_at >= LEASE_TTL_S:
                self._drop(job.asker)

    def load(self) -> NodeStats:
        load = super().load()
        return load.model_copy(update={"busy_s": load.busy_s + self._busy_s})

    def _objection(self, router: str, tokens: tuple[int, ...]) -> str | None:
        compressor = self._compressor
        if len(tokens) <= compressor.above:
            return f"the prompt has {len(tokens):,} tokens, and this node compresses above {compressor.above:,}"
        if (highest := max(tokens)) >= compressor.vocabulary:  # Kernels check no bounds.
            return f"token id {highest} is outside the scorer's vocabulary of {compressor.vocabulary:,}"
        if sum(asker.router == router for asker in self._jobs) >= compressor.max_questions:
            return "the scorer's queue is full"
        return None

    async def _score(self) -> NoReturn:
        while True:
            await self._has_jobs.wait()
            self._keep_cores()
            while self._jobs:
                await self._advance(min(self._jobs.values(), key=lambda job: job.due))
            self._has_jobs.clear()
            self._shell.notify_load_changed()

    def _keep_cores(self) -> None:
        if self._jobs:
            self._compressor.cores.set_busy(True)

    async def _advance(self, job: ScoringJob) -> None:
        """By one window."""
        try:
            scores = await self._read(job)
        except DeviceLost:
            raise
        except Exception as error:
            log.exception("scoring %r failed", job.asker.request)
            self._fail(job.asker, f"the scorer failed: {error!r}")
            return

        if scores is not None and self._is_wanted(job):
            self._windows_read += 1
            job.selection.add_scores(scores)
            if not job.selection.windows_left:
                self._answer(job)

    async def _read(self, job: ScoringJob) -> Scores | None:
        reading, scores = self._compressor.read(job.selection.window(), job.salt), None
        while scores is None and self._is_wanted(job):
            scores = await self._pass(reading)
        reading.close()  # Not if this task is cancelled: the worker may then be inside it.
        return scores

    async def _pass(self, reading: ScoringRun) -> Scores | None:
        """A step that waits for the pass counts that time already."""
        began_at, stepped_s = self._shell.now(), super().load().busy_s
        scores = await asyncio.get_running_loop().run_in_executor(self._shell.step_thread, next, reading)
        self._busy_s += max(0.0, self._shell.now() - began_at - (super().load().busy_s - stepped_s))
        return scores

    def _is_wanted(self, job: ScoringJob) -> bool:
        return self._jobs.get(job.asker) is job

    def _answer(self, job: ScoringJob) -> None:
        del self._jobs[job.asker]
        runs = job.selection.runs(self._compressor.keep)
        kept = sum(end - start for start, end in runs)
        self._events["compression_prompts"] += 1
        self._events["compression_tokens_kept"] += kept
        self._events["compression_tokens_dropped"] += len(job.selection.tokens) - kept
        self._shell.to_router(job.asker.router, PromptCompressed(request=job.asker.request, kept=runs))

    def _fail(self, asker: ScoringKey, detail: str) -> None:
        self._jobs.pop(asker, None)
        self._events["compression_failures"] += 1
        self._shell.to_router(asker.router, PromptCompressed(request=asker.request, detail=detail))

    def _drop(self, asker: ScoringKey) -> None:
        if self._jobs.pop(asker, None):
            self._events["compression_withdrawals"] += 1


POOL_TOKENS = 16_384
"""The scorer's prefix cache."""


def install_compression(assembly: EngineBuilder) -> None:
    """A decode node may share these settings with prefill nodes, and has no part in it."""
    settings = assembly.settings
    above, model = settings.compress_above, settings.compress_model
    if above is None or model is None or assembly.role != "prefill":
        return

    scorer = load_scorer(assembly, model)
    compressor = CompressionConfig(
        read=scorer.score,
        vocabulary=scorer.config.vocab_size,
        above=above,
        keep=settings.compress_keep,
        max_questions=assembly.worker.limits.requests,
        cores=assembly.worker.cores,
        events=assembly.events,
    )
    assembly.additions.fronts.append(partial(CompressingRole, compressor))
    assembly.additions.capabilities.add("prompt_compression")
    assembly.additions.compress_above = above


def load_scorer(assembly: EngineBuilder, model: str) -> TokenImportanceScorer:
    # A pass has a row for each sequence beside its chunk, so the observers fit however small that is.
    companion = AuxiliaryModel(assembly, "--compress-model", model, POOL_TOKENS, sequences=OBSERVATION_WINDOW)
    assert isinstance(companion.config, AttentionConfig)
    scorer = TokenImportanceScorer(companion, companion.config, assembly.settings.chunk_tokens)
    try:
        scorer.warm_up()
    except FloatingPointError as error:
        raise StartupError(f"--compress-model: {error}; its weights are damaged") from error
    return scorer
