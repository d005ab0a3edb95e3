"""Shortens long prompts before they ask for leases, so that all that follows sees ordinary ones.

Generation as an API sees it, whichever API that is: a query goes in, and pieces of its choices come out.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial

from router.cluster.compression import CompressionDispatcher, CompressionJob, CompressionResult
from router.cluster.dispatcher import Dispatcher
from router.cluster.queue import RequestGroup
from router.cluster.request import Event, Generated, Request, RequestTrace
from router.errors import RequestError
from router.generation.input_processor import TokenizedPrompt
from router.generation.output_processor import ChoiceDelta, OutputProcessor
from router.monitor.monitor import Monitor
from router.query import Query
from router.text.vocabulary import Vocabulary
from wire.messages import CompressPrompt, Token

SALT_PREFIX = b"compressed:"
"""A plan's salt is empty or a whole digest, so none has the length of one that starts so."""


class PromptCompressor:
    def __init__(self, selections: CompressionDispatcher, patience_s: float) -> None:
        self._selections = selections
        self._patience_s = patience_s

    async def compress(self, id: str, plans: list[TokenizedPrompt]) -> list[TokenizedPrompt]:
        """Leaving, in any way, withdraws what is unanswered."""
        questions: list[CompressionJob] = []
        answers: dict[int, asyncio.Queue[CompressionResult]] = {}
        try:
            for number, plan in enumerate(plans):
                if self._selections.should_compress(len(plan.tokens), set(plan.needs)):
                    order = CompressPrompt.model_construct(request=f"{id}-{number}", tokens=plan.tokens, salt=plan.salt)
                    answers[number] = asyncio.Queue(1)
                    questions.append(CompressionJob(order, self._patience_s, answers[number].put_nowait))
                    self._selections.submit(questions[-1], time.monotonic())
            return [
                _shortened(plan, await answers[number].get()) if number in answers else plan
                for number, plan in enumerate(plans)
            ]
        finally:
            for question in questions:
                self._selections.cancel(question)


def _shortened(plan: TokenizedPrompt, answer: CompressionResult) -> TokenizedPrompt:
    if isinstance(answer, RequestError):
        raise answer
    dropped = len(plan.tokens) - len(answer)
    return replace(plan, tokens=answer, salt=SALT_PREFIX + plan.salt, num_dropped_tokens=dropped) if dropped else plan


MAX_EVENTS_TAKEN = 64
MAX_TOKENS_PER_TURN = 4096
"""A reply that has taken so many tokens without waiting, echoed ones included, lets other tasks run."""


@dataclass
class TokenUsage:
    prompt_tokens: int
    cached_tokens: int = 0
    completion_tokens: int = 0


class Generation:
    """Each choice is a request of its own. A prompt's other choices follow its first, to the node that has its KV."""

    def __init__(
        self,
        id: str,
        query: Query,
        plans: list[TokenizedPrompt],
        vocabulary: Vocabulary,
        dispatcher: Dispatcher,
        monitor: Monitor,
    ) -> None:
        self.id = id
        self.usage = TokenUsage(sum(plan.prompt_tokens for plan in plans))
        self.lossy: tuple[str, ...] = ("prompt_compression",) if any(plan.num_dropped_tokens for plan in plans) else ()
        """The lossy modes that have touched any of its choices so far."""

        self.num_choices = len(plans) * query.n
        self._query = query
        self._plans = plans
        self._vocabulary = vocabulary
        self._dispatcher = dispatcher
        self._monitor = monitor
        self._open: dict[int, tuple[Request, OutputProcessor]] = {}
        self._events: deque[tuple[int, Event]] = deque()  # The dispatcher bounds what is unread.
        self._news: asyncio.Future[None] | None = None
        self._group: RequestGroup | None = None
        self._prompt_scores: dict[int, tuple[Token, ...]] = {}  # by prompt, for its choices' echoes
        self._tokens_this_turn = 0

    @property
    def is_done(self) -> bool:
        return not self._open

    def submit(self, arrived_at: float) -> None:
        """Submits each prompt's first choice. The dispatcher admits or refuses all the choices together."""
        leaders = [
            self._open_choice(number * self._query.n, plan, arrived_at, follows=None)
            for number, plan in enumerate(self._plans)
        ]
        self._group = self._dispatcher.submit_group(
            leaders, time.monotonic(), followers=self.num_choices - len(leaders)
        )

    async def wait_for_lease(self) -> None:
        if not self._events:
            await self._wait()
        _, first = self._events.popleft()
        if isinstance(first, RequestError):
            raise first

    async def take(self) -> list[ChoiceDelta]:
        """Waits for news, which may be none, and returns what has come. An error is raised only after all before it."""
        if not self._events:
            await self._wait()
            self._tokens_this_turn = 0
        elif self._tokens_this_turn >= MAX_TOKENS_PER_TURN:
            await asyncio.sleep(0)
            self._tokens_this_turn = 0
        pieces: list[ChoiceDelta] = []
        while self._events and len(pieces) < MAX_EVENTS_TAKEN and self._tokens_this_turn < MAX_TOKENS_PER_TURN:
            if pieces and isinstance(self._events[0][1], RequestError):
                break
            index, event = self._events.popleft()
            if index in self._open and isinstance(event, Generated):
                pieces += self._read(index, event)
            elif index in self._open and isinstance(event, RequestError):
                raise event
        return pieces

    def wake(self) -> None:
        """Ends the wait in `take`."""
        if self._news is not None and not self._news.done():
            self._news.set_result(None)

    def cancel(self) -> None:
        if self._group is not None:
            self._dispatcher.cancel_group(self._group)
        for request, _ in self._open.values():
            self._monitor.on_end(request.trace, "cancelled", time.monotonic())
        # Requests and errors refer back to this object, and the cycles would keep the prompts until a collection.
        self._open.clear()
        self._events.clear()

    def _wait(self) -> asyncio.Future[None]:
        self._news = asyncio.get_running_loop().create_future()
        return self._news

    def _read(self, index: int, event: Generated) -> list[ChoiceDelta]:
        if event.used_sparse_kv and "bounded_residency" not in self.lossy:
            self.lossy += ("bounded_residency",)

        request, choice = self._open[index]
        pieces = []
        if not choice.num_generated and not request.sampling.choice:
            self._follow(index, request, event)
        if not choice.num_generated and self._query.echo:
            pieces.append(self._echo(choice, request))
        pieces.append(choice.process(event.tokens, event.finish))
        self._tokens_this_turn += len(event.tokens)
        self.usage.completion_tokens += len(pieces[-1].tokens)
        if pieces[-1].finish is None:
            self._dispatcher.was_read(request, len(event.tokens), time.monotonic())
        else:
            del self._open[index]
            self._dispatcher.cancel(request)
            self._monitor.on_end(request.trace, "length" if pieces[-1].finish == "length" else "stop", time.monotonic())
        return pieces

    def _follow(self, index: int, leader: Request, first: Generated) -> None:
        """Submits a prompt's other choices, now that a decode node has its KV."""
        assert self._group is not None
        self.usage.cached_tokens += first.cached_tokens
        self._prompt_scores[index // self._query.n] = first.prompt_logprobs
        plan = self._plans[index // self._query.n]
        followers = []
        for number in range(1, self._query.n):
            sampling = leader.sampling.model_copy(update={"choice": number, "prompt_logprobs": False})
            own_plan = replace(plan, sampling=sampling)
            followers.append(self._open_choice(index + number, own_plan, leader.trace.arrived_at, follows=first.node))
        if followers:
            self._dispatcher.submit_followers(self._group, followers, time.monotonic())

    def _echo(self, choice: OutputProcessor, request: Request) -> ChoiceDelta:
        number = choice.index // self._query.n
        prompt = self._query.prompts[number]
        self._tokens_this_turn += len(request.prompt)
        return choice.echo(request.prompt, prompt if isinstance(prompt, str) else None, self._prompt_scores[number])

    def _open_choice(self, index: int, plan: TokenizedPrompt, arrived_at: float, follows: bytes | None) -> Request:
        id = self.id if self.num_choices == 1 else f"{self.id}-{index}"
        request = Request(
            id=id,
            prompt=plan.tokens,
            sampling=plan.sampling,
            open_ended=plan.open_ended,
            emit=partial(self._emit, index),
            salt=plan.salt,
            needs=plan.needs,
            follows=follows,
            trace=RequestTrace(id, arrived_at, plan.prompt_tokens, client=self._query.client),
        )
        self._monitor.on_arrival(request.trace)
        self._open[index] = request, OutputProcessor(index, self._query, plan.parser_config, self._vocabulary)
        return request

    def _emit(self, index: int, event: Event) -> None:
        request, _ = self._open[index]
        if isinstance(event, Generated):
            self._monitor.on_tokens(request, event, time.monotonic())
        elif isinstance(event, RequestError):
            self._monitor.on_end(request.trace, event.reason, time.monotonic())
        self._events.append((index, event))
        self.wake()


class GenerationService:
    def __init__(
        self,
        compression: PromptCompressor,
        vocabulary: Vocabulary,
        dispatcher: Dispatcher,
        monitor: Monitor,
        wake: asyncio.Event,
    ) -> None:
        self._compression = compression
        self._vocabulary = vocabulary
        self._dispatcher = dispatcher
        self._monitor = monitor
        self._wake = wake

    @asynccontextmanager
    async def generate(
        self, id: str, query: Query, make_plans: Callable[[], Awaitable[list[TokenizedPrompt]]]
    ) -> AsyncIterator[Generation]:
        """Enters once the reply has a lease. Leaving, in any way, gives back all that it holds.

        `make_plans` passes the query through the gate. It is not called if the queue has no room.
        """
        arrived_at = time.monotonic()
        with self._dispatcher.admission.tokenizing(len(query.prompts) * query.n):
            plans = await make_plans()
        if not query.echo:
            plans = await self._compression.compress(id, plans)
        generation = Generation(id, query, plans, self._vocabulary, self._dispatcher, self._monitor)
        try:
            generation.submit(arrived_at)
            self._wake.set()
            await generation.wait_for_lease()
            yield generation
        finally:
            generation.cancel()
