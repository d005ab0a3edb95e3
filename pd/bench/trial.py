"""Runs one trial: it sends a workload to one server at one load, and records every request."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import aiohttp

from pd.bench.client import Prompt, PromptMessage, ServerProfile, TimedReply, send
from pd.bench.results import RequestRecord, Status, Trial
from pd.bench.slo import SLO, Miss
from pd.bench.workloads import Conversation, ConversationTurn, PromptFormat, PromptGenerator, Workload, at_rate

WATCH_EVERY_S = 0.25


@dataclass(frozen=True)
class TrialProgress:
    """The numbers of a running trial's requests that have ended, are open, and have missed the SLO."""

    ended: int
    open: int
    missed: int


@dataclass(eq=False)
class _OpenRequest:
    """A request that is due and has not ended."""

    conversation: int
    number: int  # of its turn
    turn: ConversationTurn
    reply: TimedReply
    miss: Miss | None = None  # set as soon as a miss is certain


class _CannotPass(Exception):
    """Too many requests have missed, so the trial stops early."""


@dataclass
class TrialRunner:
    """Runs one trial, and fills in its `Trial`, also when it is cancelled."""

    http: aiohttp.ClientSession
    server: ServerProfile
    prompt_format: PromptFormat
    trial: Trial
    prompts: PromptGenerator = field(default_factory=PromptGenerator)
    targets: SLO = field(default_factory=SLO)
    stops_early: bool = False  # whether to stop as soon as the trial cannot pass
    on_progress: Callable[[TrialProgress], None] = lambda _: None

    _open: set[_OpenRequest] = field(default_factory=set, init=False)
    _missed: int = field(default=0, init=False)
    _started_at: float = field(default=0, init=False)

    async def run(self, workload: Workload) -> None:
        if self.trial.load.rate:
            workload = at_rate(workload, self.trial.load.rate)

        self._started_at = time.monotonic()
        try:
            async with asyncio.TaskGroup() as group:
                watch = group.create_task(self._watch())
                await self._send_all(workload)
                watch.cancel()
            self.trial.outcome = "passed" if self._can_pass() else "failed"
        except* _CannotPass:
            self.trial.outcome = "stopped"
        finally:
            self.trial.duration_s = round(time.monotonic() - self._started_at, 6)
            self.trial.requests.sort(key=lambda record: (record.conversation, record.turn))

    async def _send_all(self, workload: Workload) -> None:
        """Starts each conversation when a client is free (closed loop), or at its arrival time (open loop)."""
        waiting = enumerate(workload)

        async def client() -> None:
            for index, conversation in waiting:
                await self._run_conversation(index, conversation, time.monotonic())

        async with asyncio.TaskGroup() as group:
            if self.trial.load.concurrency:
                for _ in range(min(self.trial.load.concurrency, len(workload))):
                    group.create_task(client())
                return
            for index, conversation in waiting:
                due_at = self._started_at + conversation.arrival_s
                await asyncio.sleep(due_at - time.monotonic())
                group.create_task(self._run_conversation(index, conversation, due_at))

    async def _run_conversation(self, index: int, conversation: Conversation, due_at: float) -> None:
        """Sends a conversation's turns one after the other. After a failed turn, the rest count as failed too."""
        history = [PromptMessage("system", self.prompts.text(conversation.prefix))] if conversation.prefix else []
        has_failed = False
        for number, turn in enumerate(conversation.turns):
            with self._track(_OpenRequest(index, number, turn, TimedReply(due_at))) as reply:
                if has_failed:
                    reply.error = "not sent, since an earlier turn failed"
                else:
                    prompt = self._prompt(conversation, turn, history)
                    await send(self.http, self.server, prompt, turn.output_tokens, reply)
            history.append(PromptMessage("assistant", reply.text))
            has_failed = reply.error is not None
            due_at = time.monotonic()

    def _prompt(self, conversation: Conversation, turn: ConversationTurn, history: list[PromptMessage]) -> Prompt:
        """Returns a turn's prompt. In a chat, it also appends the user's message to the history."""
        if self.prompt_format == "chat":
            history.append(PromptMessage("user", self.prompts.text(turn.blocks)))
            return tuple(history)
        blocks = conversation.prefix + turn.blocks
        if self.prompt_format == "text":
            return self.prompts.text(blocks)
        return self.prompts.token_ids(blocks, self.prompt_format)

    @contextlib.contextmanager
    def _track(self, request: _OpenRequest) -> Iterator[TimedReply]:
        """Counts a request as open during the block, and records it afterwards, also if it is cancelled."""
        self._open.add(request)
        has_ended = False
        try:
            yield request.reply
            has_ended = True
        finally:
            self._open.remove(request)
            record = self._record(request, has_ended)
            self._missed += record.miss is not None
            self.trial.requests.append(record)

    def _record(self, request: _OpenRequest, has_ended: bool) -> RequestRecord:
        reply = request.reply
        turn = request.turn
        times_s = [round(time_s, 6) for time_s in reply.token_times_s]
        output_tokens = len(times_s) if reply.output_tokens is None else reply.output_tokens
        status = _status(reply, turn) if has_ended else "cancelled"

        miss = request.miss
        if status == "error":
            miss = "error"
        elif status == "short" and not (self.targets.allow_short and times_s):
            miss = "short"
        elif has_ended:
            miss = self._latency_miss(times_s[0], times_s, turn, output_tokens)

        return RequestRecord(
            conversation=request.conversation,
            turn=request.number,
            status=status,
            miss=miss,
            error=reply.error,
            due_s=round(reply.due_at - self._started_at, 6),
            sent_s=round((reply.sent_at or reply.due_at) - reply.due_at, 6),
            ended_s=round((reply.ended_at or reply.due_at) - reply.due_at, 6),
            token_times_s=times_s,
            prompt_tokens=reply.prompt_tokens or turn.prompt_tokens,
            output_tokens=output_tokens,
            cached_tokens=reply.cached_tokens,
            has_usage=reply.output_tokens is not None,
        )

    async def _watch(self) -> None:
        """Periodically marks the open requests that must miss, reports progress, and stops a trial that cannot pass."""
        while True:
            await asyncio.sleep(WATCH_EVERY_S)
            if self.targets.has_latency_target:
                for request in self._open:
                    request.miss = request.miss or self._certain_miss(request)
            self.on_progress(TrialProgress(len(self.trial.requests), len(self._open), self._misses()))
            if self.stops_early and not self._can_pass():
                raise _CannotPass

    def _certain_miss(self, request: _OpenRequest) -> Miss | None:
        """Returns the miss that an open request can no longer avoid, if there is one.

        It assumes the best case: that every chunk held a token, and that the next one arrives now.
        """
        reply = request.reply
        turn = request.turn
        if reply.finish_reason is not None:
            return None
        arrivals = [*(chunk.at for chunk in reply.chunks), time.monotonic()][: turn.output_tokens]
        times_s = [at - reply.due_at for at in arrivals]

        # Until there is text, the chunks may be padding, and the waits between them do not count as ITL.
        first_with_text = next((index for index, chunk in enumerate(reply.chunks) if chunk.text), len(times_s))
        return self._latency_miss(times_s[0], times_s[first_with_text:], turn, turn.output_tokens)

    def _latency_miss(
        self, ttft_s: float, times_s: list[float], turn: ConversationTurn, output_tokens: int
    ) -> Miss | None:
        if self.targets.misses_ttft(ttft_s, turn.prompt_tokens):
            return "first token"
        return "gap" if self.targets.misses_itl(times_s, output_tokens) else None

    def _misses(self) -> int:
        return self._missed + sum(request.miss is not None for request in self._open)

    def _can_pass(self) -> bool:
        return self._misses() <= self.targets.allowed_misses(self.trial.planned)


def _status(reply: TimedReply, turn: ConversationTurn) -> Status:
    """Classifies an ended request. It is "short" if it has fewer tokens than were asked for."""
    if reply.error is not None:
        return "error"
    if reply.output_tokens is None:
        is_whole = reply.finish_reason == "length" or len(reply.token_times_s) >= turn.output_tokens
    else:
        is_whole = reply.output_tokens >= turn.output_tokens
    return "ok" if is_whole and reply.token_times_s else "short"
