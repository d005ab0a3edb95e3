"""Generation as an API sees it, whichever API that is: a query goes in, and pieces of its choices come out."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial

from router.choice import Choice, Piece
from router.compression import Compression
from router.dispatcher import Dispatcher
from router.errors import RequestError
from router.gate import Gate, Plan
from router.monitor.monitor import Monitor
from router.monitor.trace import Trace
from router.query import Query
from router.request import Event, Generated, Request
from router.text.vocabulary import Vocabulary

MAX_EVENTS_TAKEN = 64


@dataclass
class Usage:
    prompt_tokens: int
    cached_tokens: int = 0
    completion_tokens: int = 0


class Generation:
    """Each choice is a request of its own. A prompt's other choices follow its first, to the node that has its KV."""

    def __init__(
        self, id: str, query: Query, plans: list[Plan], vocabulary: Vocabulary, dispatcher: Dispatcher, monitor: Monitor
    ) -> None:
        self.id = id
        self.usage = Usage(sum(plan.prompt_tokens for plan in plans))
        self.lossy: tuple[str, ...] = ("prompt_compression",) if any(plan.dropped for plan in plans) else ()
        """The lossy modes that have touched any of its choices so far."""

        self.choices = len(plans) * query.choices
        self._query = query
        self._plans = plans
        self._vocabulary = vocabulary
        self._dispatcher = dispatcher
        self._monitor = monitor
        self._open: dict[int, tuple[Request, Choice]] = {}
        self._events: deque[tuple[int, Event]] = deque()  # The dispatcher bounds what is unread.
        self._news: asyncio.Future[None] | None = None

    @property
    def is_done(self) -> bool:
        return not self._open

    def submit(self, arrived_at: float) -> None:
        for number, plan in enumerate(self._plans):
            self._submit(number * self._query.choices, plan, arrived_at, follows=None)

    async def leased(self) -> None:
        if not self._events:
            await self._wait()
        _, first = self._events.popleft()
        if isinstance(first, RequestError):
            raise first

    async def take(self) -> list[Piece]:
        """Waits for news, which may be none, and returns what has come. An error is raised only after all before it."""
        if not self._events:
            await self._wait()
        pieces: list[Piece] = []
        while self._events and len(pieces) < MAX_EVENTS_TAKEN:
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
        for request, _ in self._open.values():
            self._end(request, "cancelled")

    def _wait(self) -> asyncio.Future[None]:
        self._news = asyncio.get_running_loop().create_future()
        return self._news

    def _read(self, index: int, event: Generated) -> list[Piece]:
        if event.is_partial and "bounded_residency" not in self.lossy:
            self.lossy += ("bounded_residency",)

        request, choice = self._open[index]
        pieces = self._follow(index, request, event) if not choice.generated and not request.sampling.choice else []
        pieces.append(choice.read(event.tokens, event.finish))
        self.usage.completion_tokens += len(pieces[-1].tokens)
        if pieces[-1].finish is None:
            self._dispatcher.was_read(request, len(event.tokens), time.monotonic())
        else:
            del self._open[index]
            self._end(request, "length" if pieces[-1].finish == "length" else "stop")
        return pieces

    def _end(self, request: Request, outcome: str) -> None:
        self._dispatcher.cancel(request)
        self._monitor.ended(request.trace, outcome, time.monotonic())

    def _follow(self, index: int, leader: Request, first: Generated) -> list[Piece]:
        """Starts a prompt's other choices, and returns the echoes."""
        self.usage.cached_tokens += first.cached_tokens
        plan = self._plans[index // self._query.choices]
        for number in range(1, self._query.choices):
            sampling = leader.sampling.model_copy(update={"choice": number, "score_prompt": False})
            self._submit(index + number, replace(plan, sampling=sampling), leader.trace.arrived_at, follows=first.node)

        prompt = self._query.prompts[index // self._query.choices]
        text = prompt if isinstance(prompt, str) else None
        echoing = range(index, index + self._query.choices) if self._query.echo else ()
        return [self._open[each][1].echo(leader.prompt, text, first.prompt_scores) for each in echoing]

    def _submit(self, index: int, plan: Plan, arrived_at: float, follows: bytes | None) -> None:
        id = self.id if self.choices == 1 else f"{self.id}-{index}"
        request = Request(
            id=id,
            prompt=plan.prompt,
            sampling=plan.sampling,
            open_ended=plan.open_ended,
            emit=partial(self._emit, index),
            salt=plan.salt,
            needs=plan.needs,
            is_sibling=index > 0,
            follows=follows,
            trace=Trace(id, arrived_at, plan.prompt_tokens),
        )
        self._monitor.began(request.trace)
        self._open[index] = request, Choice(index, self._query, plan.expected, self._vocabulary)
        self._dispatcher.submit(request, time.monotonic())

    def _emit(self, index: int, event: Event) -> None:
        request, _ = self._open[index]
        if isinstance(event, Generated):
            self._monitor.generated(request, event, time.monotonic())
        elif isinstance(event, RequestError):
            self._monitor.ended(request.trace, event.reason, time.monotonic())
        self._events.append((index, event))
        self.wake()


class Generator:
    def __init__(
        self,
        gate: Gate,
        compression: Compression,
        vocabulary: Vocabulary,
        dispatcher: Dispatcher,
        monitor: Monitor,
        wake: asyncio.Event,
    ) -> None:
        self._gate = gate
        self._compression = compression
        self._vocabulary = vocabulary
        self._dispatcher = dispatcher
        self._monitor = monitor
        self._wake = wake

    @asynccontextmanager
    async def generate(self, id: str, query: Query) -> AsyncIterator[Generation]:
        """Enters once the reply has a lease. Leaving, in any way, gives back all that it holds."""
        arrived_at = time.monotonic()
        plans = await asyncio.to_thread(self._gate.plan, query)
        if not query.echo:
            plans = await self._compression.shorten(id, plans)
        generation = Generation(id, query, plans, self._vocabulary, self._dispatcher, self._monitor)
        try:
            generation.submit(arrived_at)
            self._wake.set()
            await generation.leased()
            yield generation
        finally:
            generation.cancel()
