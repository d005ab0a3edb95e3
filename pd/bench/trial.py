"""One pass of a workload over one server."""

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
    ended: int
    open: int
    missed: int


@dataclass(eq=False)
class _OpenRequest:
    conversation: int
    number: int
    turn: ConversationTurn
    reply: TimedReply
    miss: Miss | None = None  # once it is certain


class _CannotPass(Exception):
    pass


@dataclass
class TrialRunner:
    """Runs one trial, and fills it in also when it is cancelled."""

    http: aiohttp.ClientSession
    server: ServerProfile
    form: PromptFormat
    trial: Trial
    writer: PromptGenerator = field(default_factory=PromptGenerator)
    targets: SLO = field(default_factory=SLO)
    stops_early: bool = False
    on_tally: Callable[[TrialProgress], None] = lambda _: None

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
                await self._arrive(workload)
                watch.cancel()
            self.trial.outcome = "passed" if self._can_pass() else "failed"
        except* _CannotPass:
            self.trial.outcome = "stopped"
        finally:
            self.trial.duration_s = round(time.monotonic() - self._started_at, 6)
            self.trial.requests.sort(key=lambda record: (record.conversation, record.turn))

    async def _arrive(self, workload: Workload) -> None:
        waiting = enumerate(workload)

        async def client() -> None:
            for index, conversation in waiting:
                await self._converse(index, conversation, time.monotonic())

        async with asyncio.TaskGroup() as group:
            if self.trial.load.concurrency:
                for _ in range(min(self.trial.load.concurrency, len(workload))):
                    group.create_task(client())
                return
            for index, conversation in waiting:
                due_at = self._started_at + conversation.arrival_s
                await asyncio.sleep(due_at - time.monotonic())
                group.create_task(self._converse(index, conversation, due_at))

    async def _converse(self, index: int, conversation: Conversation, due_at: float) -> None:
        history = [PromptMessage("system", self.writer.text(conversation.prefix))] if conversation.prefix else []
        has_failed = False
        for number, turn in enumerate(conversation.turns):
            with self._recorded(_OpenRequest(index, number, turn, TimedReply(due_at))) as reply:
                if has_failed:
                    reply.error = "not sent, since an earlier turn failed"
                else:
                    prompt = self._prompt(conversation, turn, history)
                    await send(self.http, self.server, prompt, turn.output_tokens, reply)
            history.append(PromptMessage("assistant", reply.text))
            has_failed, due_at = reply.error is not None, time.monotonic()

    def _prompt(self, conversation: Conversation, turn: ConversationTurn, history: list[PromptMessage]) -> Prompt:
        if self.form == "chat":
            history.append(PromptMessage("user", self.writer.text(turn.blocks)))
            return tuple(history)
        blocks = conversation.prefix + turn.blocks
        return self.writer.text(blocks) if self.form == "text" else self.writer.token_ids(blocks, self.form)

    @contextlib.contextmanager
    def _recorded(self, request: _OpenRequest) -> Iterator[TimedReply]:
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
        reply, turn = request.reply, request.turn
        times_s = [round(time_s, 6) for time_s in reply.token_times_s]
        output_tokens = len(times_s) if reply.output_tokens is None else reply.output_tokens
        status = _status(reply, turn) if has_ended else "cancelled"

        miss = request.miss
        if status == "error":
            miss = "error"
        elif status == "short" and not (self.targets.allow_short and times_s):
            miss = "short"
        elif has_ended:
            miss = self._lateness(times_s[0], times_s, turn, output_tokens)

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
        while True:
            await asyncio.sleep(WATCH_EVERY_S)
            if self.targets.has_latency_target:
                for request in self._open:
                    request.miss = request.miss or self._foresee(request)
            self.on_tally(TrialProgress(len(self.trial.requests), len(self._open), self._misses()))
            if self.stops_early and not self._can_pass():
                raise _CannotPass

    def _foresee(self, request: _OpenRequest) -> Miss | None:
        """Judges an open request at its best: as if every chunk held a token, and the next one came now."""
        reply, turn = request.reply, request.turn
        if reply.finish_reason is not None:
            return None
        moments = [*(chunk.at for chunk in reply.chunks), time.monotonic()][: turn.output_tokens]
        times_s = [moment - reply.due_at for moment in moments]

        # Until there is text, the chunks may be padding, and the waits between them no gaps.
        opening = next((index for index, chunk in enumerate(reply.chunks) if chunk.text), len(times_s))
        return self._lateness(times_s[0], times_s[opening:], turn, turn.output_tokens)

    def _lateness(
        self, first_s: float, times_s: list[float], turn: ConversationTurn, output_tokens: int
    ) -> Miss | None:
        if self.targets.misses_ttft(first_s, turn.prompt_tokens):
            return "first token"
        return "gap" if self.targets.misses_itl(times_s, output_tokens) else None

    def _misses(self) -> int:
        return self._missed + sum(request.miss is not None for request in self._open)

    def _can_pass(self) -> bool:
        return self._misses() <= self.targets.allowed_misses(self.trial.planned)


def _status(reply: TimedReply, turn: ConversationTurn) -> Status:
    if reply.error is not None:
        return "error"
    if reply.output_tokens is None:
        is_whole = reply.finish_reason == "length" or len(reply.token_times_s) >= turn.output_tokens
    else:
        is_whole = reply.output_tokens >= turn.output_tokens
    return "ok" if is_whole and reply.token_times_s else "short"
