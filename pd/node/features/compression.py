"""Installs prompt compression (--compress-above) on a prefill node, and answers the routers' CompressPrompt.

A small model scores a long prompt one window at a time, and the reply names the runs of tokens to keep. The scorer's
forward passes run on the step thread, and so take turns with the engine's steps.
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
from pd.node.preflight import blamed_on
from pd.node.role import NodeContext, NodeRole, RoleWrapper
from pd.runtime.cpu_sharing import CoreAllocation
from pd.worker.auxiliary_model import AuxiliaryModel
from pd.worker.worker import Worker
from wire.handoff.tenancy import LEASE_TTL_S
from wire.messages import CompressPrompt, NodeStats, PromptCompressed

POOL_TOKENS = 16_384
"""The size of the scorer's own pool, which is also its prefix cache."""

log = logging.getLogger(__name__)


def install_compression(builder: EngineBuilder) -> None:
    """Puts a CompressingRole before the prefill role.

    It does nothing on a decode node, which may well have been given the same settings as the prefill nodes.
    """
    settings = builder.settings
    scorer = builder.scorer
    if settings.compress_above is None or scorer is None:
        return

    config = CompressionConfig(
        score=scorer.score,
        vocab_size=scorer.config.vocab_size,
        above=settings.compress_above,
        keep=settings.compress_keep,
        max_jobs=builder.worker.limits.requests,
        cores=builder.worker.cores,
        events=builder.events,
    )
    builder.role_wrappers.append(partial(CompressingRole, config))
    builder.capabilities.add("prompt_compression")
    builder.compress_above = settings.compress_above


def load_scorer(worker: Worker, name: str, report: Callable[[str], None]) -> TokenImportanceScorer:
    """Loads the named model beside the worker's, and returns a warm scorer."""
    with blamed_on("--compress-model"):
        # A batch has room for --chunk-tokens plus one token for each sequence. With OBSERVATION_WINDOW as the number of
        # sequences, the observation window fits in one batch however small --chunk-tokens is.
        model = AuxiliaryModel(worker, name, POOL_TOKENS, OBSERVATION_WINDOW, report)
    assert isinstance(model.config, AttentionConfig)
    scorer = TokenImportanceScorer(model, model.config, worker.spec.settings.chunk_tokens)
    try:
        scorer.warm_up()
    except FloatingPointError as error:
        raise StartupError(f"--compress-model: {error}; its weights are damaged") from error
    return scorer


@dataclass(frozen=True)
class CompressionConfig:
    """The loaded scorer and the settings that a CompressingRole works with."""

    score: Callable[[list[int], bytes], ScoringRun]  # from a window of tokens and the prefix cache's salt
    vocab_size: int  # the scorer's
    above: int  # Only longer prompts are compressed.
    keep: float  # the fraction of a prompt to keep
    max_jobs: int  # for each router
    cores: CoreAllocation
    events: Counter[str]


class ScoringKey(NamedTuple):
    router: str
    request: str


@dataclass(eq=False)
class ScoringJob:
    """One prompt that is being scored."""

    key: ScoringKey
    selector: ChunkSelector
    salt: bytes
    renewed_at: float  # when the router last repeated its CompressPrompt
    deadline: int
    """The node's count of scored windows at which this job would end if it ran alone.

    The earliest deadline runs first, so short prompts overtake a long one, but cannot starve it.
    """


class CompressingRole(RoleWrapper):
    """Adds the scoring of prompts to a prefill role."""

    def __init__(self, config: CompressionConfig, role: NodeRole, context: NodeContext) -> None:
        super().__init__(role)
        self._config = config
        self._events = config.events
        self._context = context
        self._jobs: dict[ScoringKey, ScoringJob] = {}
        self._has_jobs = asyncio.Event()
        self._windows_scored = 0
        self._busy_s = 0.0

    async def serve(self) -> None:
        await asyncio.gather(super().serve(), self._scoring_loop())

    def on_compress_prompt(self, router: str, command: CompressPrompt) -> None:
        """Starts a job, or renews it if the command is a repeat. A command without tokens withdraws the job."""
        key = ScoringKey(router, command.request)
        now = self._context.now()
        if not command.tokens:
            self._withdraw(key)
        elif job := self._jobs.get(key):
            job.renewed_at = now
        elif reason := self._rejection_reason(router, command.tokens):
            self._fail(key, reason)
        else:
            selector = ChunkSelector(command.tokens)
            self._jobs[key] = ScoringJob(key, selector, command.salt, now, self._windows_scored + selector.windows_left)
            self._has_jobs.set()

    def on_step(self, outputs: list[SequenceOutput]) -> None:
        super().on_step(outputs)
        if self._jobs:  # An engine without a step lends its cores to other nodes after this call, so take them back.
            asyncio.get_running_loop().call_soon(self._keep_cores)

    def tick(self) -> None:
        super().tick()
        for job in list(self._jobs.values()):
            if self._context.now() - job.renewed_at >= LEASE_TTL_S:
                self._withdraw(job.key)

    def stats(self) -> NodeStats:
        stats = super().stats()
        return stats.model_copy(update={"busy_s": stats.busy_s + self._busy_s})

    def _rejection_reason(self, router: str, tokens: tuple[int, ...]) -> str | None:
        config = self._config
        if len(tokens) <= config.above:
            return f"the prompt has {len(tokens):,} tokens, and this node compresses above {config.above:,}"
        if (highest := max(tokens)) >= config.vocab_size:  # Kernels check no bounds.
            return f"token id {highest} is outside the scorer's vocabulary of {config.vocab_size:,}"
        if sum(key.router == router for key in self._jobs) >= config.max_jobs:
            return "the scorer's queue is full"
        return None

    async def _scoring_loop(self) -> NoReturn:
        while True:
            await self._has_jobs.wait()
            self._keep_cores()
            while self._jobs:
                await self._advance(min(self._jobs.values(), key=lambda job: job.deadline))
            self._has_jobs.clear()
            self._context.notify_load_changed()

    def _keep_cores(self) -> None:
        if self._jobs:
            self._config.cores.set_busy(True)

    async def _advance(self, job: ScoringJob) -> None:
        """Scores the job's next window, and replies to the router if that was its last."""
        try:
            scores = await self._score_window(job)
        except DeviceLost:
            raise
        except Exception as error:
            log.exception("scoring %r failed", job.key.request)
            self._fail(job.key, f"the scorer failed: {error!r}")
            return

        if scores is not None and self._is_wanted(job):
            self._windows_scored += 1
            job.selector.add_scores(scores)
            if not job.selector.windows_left:
                self._finish(job)

    async def _score_window(self, job: ScoringJob) -> Scores | None:
        """Returns the scores of the job's next window, or None if the job was withdrawn before they were ready."""
        run = self._config.score(job.selector.window(), job.salt)
        scores = None
        while scores is None and self._is_wanted(job):
            scores = await self._run_pass(run)
        run.close()  # Not in a `finally`: if this task is cancelled, the step thread may still be inside the run.
        return scores

    async def _run_pass(self, run: ScoringRun) -> Scores | None:
        """Runs one of the scorer's forward passes, and adds its time to the node's busy time.

        An engine step that waited for the pass has counted that time already, so the engine's time is subtracted.
        """
        began_at = self._context.now()
        engine_busy_s = super().stats().busy_s
        scores = await asyncio.get_running_loop().run_in_executor(self._context.step_thread, next, run)
        self._busy_s += max(0.0, self._context.now() - began_at - (super().stats().busy_s - engine_busy_s))
        return scores

    def _is_wanted(self, job: ScoringJob) -> bool:
        return self._jobs.get(job.key) is job

    def _finish(self, job: ScoringJob) -> None:
        del self._jobs[job.key]
        runs = job.selector.runs(self._config.keep)
        kept = sum(end - start for start, end in runs)
        self._events["compression_prompts"] += 1
        self._events["compression_tokens_kept"] += kept
        self._events["compression_tokens_dropped"] += len(job.selector.tokens) - kept
        self._context.to_router(job.key.router, PromptCompressed(request=job.key.request, kept=runs))

    def _fail(self, key: ScoringKey, detail: str) -> None:
        self._jobs.pop(key, None)
        self._events["compression_failures"] += 1
        self._context.to_router(key.router, PromptCompressed(request=key.request, detail=detail))

    def _withdraw(self, key: ScoringKey) -> None:
        if self._jobs.pop(key, None):
            self._events["compression_withdrawals"] += 1
