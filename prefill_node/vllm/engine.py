"""vLLM in the place of pd's engine: a sequence that is submitted is computed, and holds its blocks until aborted."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import NoReturn

from pd.core.page_pool import PagePool, hash_pages
from pd.core.sequence import Sequence
from pd.core.stats import StepStats, StepTimeEstimator
from pd.node.role import NodeRole
from pd.runtime.watchdog import ProgressCheck
from prefill_node.role import PrefillRole
from prefill_node.vllm.plugin.messages import (
    BlocksHeld,
    BlockUsage,
    ConnectorMessage,
    FreeBlocks,
    JobStarted,
    VllmSchedulerHello,
)
from prefill_node.vllm.process import VllmRejection
from wire.messages import NodeStats, Reason, StepTimes

HELD_WAIT_S = 10.0
"""From vLLM's reply until its scheduler names the blocks, which it has done already unless something is amiss."""

STEP_PATIENCE = 10
"""In stall timeouts. Nothing shows progress inside one of vLLM's steps."""

ReadPrompt = Callable[[str, list[int], bytes], Awaitable[VllmRejection | None]]


@dataclass(eq=False)
class VllmPrefill:
    sequence: Sequence
    job: str = field(default_factory=lambda: secrets.token_hex(16))
    task: asyncio.Task[None] | None = None
    request: str | None = None  # vLLM's, once it holds the blocks


class VllmEngine:
    def __init__(
        self,
        here: VllmSchedulerHello,
        page_tokens: int,
        read_prompt: ReadPrompt,
        tell_scheduler: Callable[[ConnectorMessage], None],
    ) -> None:
        self.pool = PagePool(here.blocks * here.block_tokens // page_tokens, page_tokens)
        """No KV lies in it. It mimics vLLM's prefix cache, for routers' hints."""

        self.stall = ProgressCheck(lambda: self._usage.steps if self._unread else None, STEP_PATIENCE)
        self._here = here
        self._read_prompt = read_prompt
        self._tell_scheduler = tell_scheduler
        self._readings: dict[str, VllmPrefill] = {}  # by job
        self._unread: set[VllmPrefill] = set()
        self._news = asyncio.Event()
        self._refused: list[tuple[VllmPrefill, VllmRejection]] = []

        self._usage = BlockUsage()
        self._meter = StepStats()
        self._speed = StepTimeEstimator()
        self._measured_at = 0.0
        self._tokens_computed = 0
        self._tokens_cached = 0

    def submit(self, sequence: Sequence) -> None:
        if not self._unread:
            self._measured_at = time.monotonic()
        reading = VllmPrefill(sequence)
        reading.task = asyncio.create_task(self._read(reading))
        self._readings[reading.job] = reading
        self._unread.add(reading)

    def abort(self, sequence: Sequence) -> None:
        [reading] = (each for each in self._readings.values() if each.sequence is sequence)
        del self._readings[reading.job]
        if self._unread == {reading}:
            self._meter.busy_s += time.monotonic() - self._measured_at
        self._unread.discard(reading)
        if reading.request is not None:
            self._tell_scheduler(FreeBlocks(request=reading.request))
        if reading.task is not None:
            reading.task.cancel()

    def on_message(self, body: ConnectorMessage) -> None:
        """From vLLM's scheduler."""
        match body:
            case BlockUsage():
                self._usage = body
            case BlocksHeld() if body.job not in self._readings:  # It was aborted as it ended.
                self._tell_scheduler(FreeBlocks(request=body.request))
            case BlocksHeld():
                self._computed(self._readings[body.job], body)
            case JobStarted() if (
                reading := self._readings.get(body.job)
            ) and reading.sequence.num_cached_tokens is None:
                reading.sequence.num_cached_tokens = body.cached_tokens
        self._news.set()

    def wake(self) -> None:
        """vLLM schedules its own steps."""

    async def drive(self, role: NodeRole, changed: Callable[[], None]) -> NoReturn:
        assert isinstance(role, PrefillRole)
        while True:
            await self._news.wait()
            self._news.clear()
            while self._refused:
                reading, refusal = self._refused.pop()
                if reading.job in self._readings:
                    reason = Reason.INCOMPATIBLE if refusal.is_bad_request else None
                    role.fail(reading.sequence.attempt, refusal.detail, retry=reason is None, reason=reason)
            role.on_step([])

    def metrics(self) -> NodeStats:
        held = self._usage.blocks_held * self._here.block_tokens // self.pool.page_tokens
        backlog = sum(len(each.sequence.tokens) - (each.sequence.num_cached_tokens or 0) for each in self._unread)
        return NodeStats(
            pages_held=held,
            pages_cached=min(self.pool.evictable, self.pool.total - held),
            prompt_tokens_computed=self._tokens_computed,
            tokens_cached=self._tokens_cached,
            steps=self._usage.steps,
            busy_s=self._meter.busy_s + (time.monotonic() - self._measured_at if self._unread else 0),
            waited_s=self._meter.waited_s,
            step_times=StepTimes(
                backlog_tokens=backlog, prefill_token_s=self._speed.token_s, prefill_step_s=self._speed.prefill_step_s
            ),
        )

    async def _read(self, reading: VllmPrefill) -> None:
        refusal = await self._read_prompt(reading.job, reading.sequence.tokens, reading.sequence.salt)
        if refusal is None:
            await asyncio.sleep(HELD_WAIT_S)
        if reading.request is None:
            self._refused.append(
                (reading, refusal or VllmRejection("vLLM ended the request, and held no blocks for it"))
            )
            self._news.set()

    def _computed(self, reading: VllmPrefill, held: BlocksHeld) -> None:
        sequence, cached = reading.sequence, reading.sequence.num_cached_tokens or 0
        reading.request = held.request
        sequence.pages, sequence.num_cached_tokens, sequence.num_computed_tokens = (
            list(held.blocks),
            cached,
            len(sequence.tokens),
        )
        self._unread.remove(reading)

        seconds, self._measured_at = time.monotonic() - self._measured_at, time.monotonic()
        self._meter.add_step(seconds, 1, len(self._unread))
        self._speed.add_step(seconds, 0, sequence.num_computed_tokens - cached)
        self._tokens_computed += sequence.num_computed_tokens - cached
        self._tokens_cached += cached
        if self._here.caches_prefixes:
            self._remember(sequence)

    def _remember(self, sequence: Sequence) -> None:
        """vLLM caches whole blocks alone."""
        length = sequence.num_computed_tokens - sequence.num_computed_tokens % self._here.block_tokens
        keys = hash_pages([], sequence.tokens, length, self.pool.page_tokens, sequence.salt)
        if acquired := self.pool.acquire(keys, len(keys)):
            for page, key in zip(acquired[0], keys, strict=True):
                self.pool.cache_page(page, key)
            self.pool.release(acquired[0])
