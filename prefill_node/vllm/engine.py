"""Makes vLLM look like pd's engine: a submitted sequence is prefilled, and keeps its blocks until it is aborted.

Each prompt goes to vLLM's HTTP server as a request of its own. The plugin in vLLM's scheduler reports when it starts
(JobStarted) and which blocks hold its KV (BlocksHeld), and keeps those blocks until it is sent FreeBlocks.
"""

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
"""How long to wait for BlocksHeld after vLLM's reply. It comes before the reply, unless something is amiss."""

STEP_STALL_TIMEOUTS = 10
"""How many stall timeouts one of vLLM's steps may take. Nothing shows progress inside such a step."""

RequestPrefill = Callable[[str, list[int], bytes], Awaitable[VllmRejection | None]]
"""Sends vLLM a job's name, tokens and cache salt, and returns once vLLM has replied."""


@dataclass(eq=False)
class VllmPrefill:
    """One prompt that was given to vLLM."""

    sequence: Sequence
    job: str = field(default_factory=lambda: secrets.token_hex(16))  # its name in the plugin's messages
    task: asyncio.Task[None] | None = None
    request: str | None = None  # vLLM's id for it, known once its blocks are held


class VllmEngine:
    """The PrefillEngine and the EngineDriver of a node that runs vLLM."""

    def __init__(
        self,
        hello: VllmSchedulerHello,
        page_tokens: int,
        request_prefill: RequestPrefill,
        send_to_scheduler: Callable[[ConnectorMessage], None],
    ) -> None:
        self.pool = PagePool(hello.blocks * hello.block_tokens // page_tokens, page_tokens)
        """Holds no KV. It mimics vLLM's prefix cache, so that the node can send prefix hints to routers."""

        self.progress_check = ProgressCheck(lambda: self._usage.steps if self._computing else None, STEP_STALL_TIMEOUTS)
        self._hello = hello
        self._request_prefill = request_prefill
        self._send_to_scheduler = send_to_scheduler
        self._prefills: dict[str, VllmPrefill] = {}  # by job
        self._computing: set[VllmPrefill] = set()  # those whose blocks are not held yet
        self._rejected: list[tuple[VllmPrefill, VllmRejection]] = []
        self._has_updates = asyncio.Event()

        self._usage = BlockUsage()
        self._step_stats = StepStats()
        self._step_times = StepTimeEstimator()
        self._measured_at = 0.0  # Busy time is counted up to here.
        self._tokens_computed = 0
        self._tokens_cached = 0

    def submit(self, sequence: Sequence) -> None:
        if not self._computing:
            self._measured_at = time.monotonic()
        prefill = VllmPrefill(sequence)
        prefill.task = asyncio.create_task(self._run(prefill))
        self._prefills[prefill.job] = prefill
        self._computing.add(prefill)

    def abort(self, sequence: Sequence) -> None:
        [prefill] = (each for each in self._prefills.values() if each.sequence is sequence)
        del self._prefills[prefill.job]
        if self._computing == {prefill}:
            self._step_stats.busy_s += time.monotonic() - self._measured_at
        self._computing.discard(prefill)
        if prefill.request is not None:
            self._send_to_scheduler(FreeBlocks(request=prefill.request))
        if prefill.task is not None:
            prefill.task.cancel()

    def on_message(self, message: ConnectorMessage) -> None:
        """Handles a message from the plugin in vLLM's scheduler."""
        match message:
            case BlockUsage():
                self._usage = message
            case BlocksHeld() if message.job not in self._prefills:  # It was aborted just as it ended.
                self._send_to_scheduler(FreeBlocks(request=message.request))
            case BlocksHeld():
                self._on_computed(self._prefills[message.job], message)
            case JobStarted() if message.job in self._prefills:
                sequence = self._prefills[message.job].sequence
                if sequence.num_cached_tokens is None:  # Only the first start counts, not one after a preemption.
                    sequence.num_cached_tokens = message.cached_tokens
        self._has_updates.set()

    def wake(self) -> None:
        """Does nothing, since vLLM schedules its own steps."""

    async def drive(self, role: NodeRole, notify_load_changed: Callable[[], None]) -> NoReturn:
        assert isinstance(role, PrefillRole)
        while True:
            await self._has_updates.wait()
            self._has_updates.clear()
            while self._rejected:
                prefill, rejection = self._rejected.pop()
                if prefill.job in self._prefills:
                    reason = Reason.INCOMPATIBLE if rejection.is_bad_request else None
                    role.fail(prefill.sequence.attempt, rejection.detail, retry=reason is None, reason=reason)
            role.on_step([])

    def stats(self) -> NodeStats:
        held = self._usage.blocks_held * self._hello.block_tokens // self.pool.page_tokens
        backlog = sum(len(each.sequence.tokens) - (each.sequence.num_cached_tokens or 0) for each in self._computing)
        unmeasured_s = time.monotonic() - self._measured_at if self._computing else 0
        return NodeStats(
            pages_held=held,
            pages_cached=min(self.pool.evictable, self.pool.total - held),
            prompt_tokens_computed=self._tokens_computed,
            tokens_cached=self._tokens_cached,
            steps=self._usage.steps,
            busy_s=self._step_stats.busy_s + unmeasured_s,
            waited_s=self._step_stats.waited_s,
            step_times=StepTimes(
                backlog_tokens=backlog,
                prefill_token_s=self._step_times.token_s,
                prefill_step_s=self._step_times.prefill_step_s,
            ),
        )

    async def _run(self, prefill: VllmPrefill) -> None:
        """Sends the prompt to vLLM, and records a rejection if vLLM ends the request without holding its blocks."""
        rejection = await self._request_prefill(prefill.job, prefill.sequence.tokens, prefill.sequence.salt)
        if rejection is None:
            await asyncio.sleep(HELD_WAIT_S)
            rejection = VllmRejection("vLLM ended the request, and held no blocks for it")
        if prefill.request is None:
            self._rejected.append((prefill, rejection))
            self._has_updates.set()

    def _on_computed(self, prefill: VllmPrefill, held: BlocksHeld) -> None:
        """Marks the whole prompt as computed. Its time since the last measurement counts as one step."""
        sequence = prefill.sequence
        cached = sequence.num_cached_tokens or 0
        prefill.request = held.request
        sequence.pages = list(held.blocks)
        sequence.num_cached_tokens = cached
        sequence.num_computed_tokens = len(sequence.tokens)
        self._computing.remove(prefill)

        now = time.monotonic()
        seconds = now - self._measured_at
        self._measured_at = now
        computed = sequence.num_computed_tokens - cached
        self._step_stats.add_step(seconds, 1, len(self._computing))
        self._step_times.add_step(seconds, 0, computed)
        self._tokens_computed += computed
        self._tokens_cached += cached
        if self._hello.caches_prefixes:
            self._mirror_prefix(sequence)

    def _mirror_prefix(self, sequence: Sequence) -> None:
        """Enters the prompt's page hashes in the pool, as far as vLLM caches it, which is in whole blocks."""
        length = sequence.num_computed_tokens - sequence.num_computed_tokens % self._hello.block_tokens
        hashes = hash_pages([], sequence.tokens, length, self.pool.page_tokens, sequence.salt)
        if acquired := self.pool.acquire(hashes, len(hashes)):
            pages = acquired[0]
            for page, page_hash in zip(pages, hashes, strict=True):
                self.pool.cache_page(page, page_hash)
            self.pool.release(pages)
