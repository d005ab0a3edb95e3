"""Runs a query on the cluster, and gives its API the deltas of its choices.

Each choice of each prompt is one request. A prompt's first choice, the *leader*, is submitted at once. Its other
choices, the *later choices*, are submitted when the leader has its first token. They go to the leader's decode node,
which has the prompt's KV by then, so the prompt is normally prefilled and transferred only once. The exceptions, such
as models with recurrent state, are in `NodeSelector.place`.

Most tokens wake no task. Waking one costs more than all the work on a token, so a handler that waits in
`Generation.take` leaves a plain function there, which writes or collects the deltas. One callback of the event loop
runs that function for every generation that has new events. The task wakes only when it has something to wait for,
such as a slow client, or when the reply ends.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial

from pd.config.capabilities import SPARSE_KV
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
"""Keeps compressed prompts apart in the KV caches. An ordinary salt is empty or one digest long, so none can equal a
prefixed one."""

MAX_DELTAS_TAKEN = 64
"""One call of `Generation.take` stops collecting once it has this many deltas."""

MAX_TOKENS_PER_TURN = 4096
"""A reply that has processed this many tokens without waiting, echoed ones included, yields to the event loop."""


@dataclass
class TokenUsage:
    """The token counts of a reply, over all its prompts and choices."""

    prompt_tokens: int
    cached_tokens: int = 0
    completion_tokens: int = 0


Consumer = Callable[[list[ChoiceDelta]], bool]
"""Handles deltas without waiting and returns True, or leaves them untouched and returns False."""


class DeliveryBatch:
    """Runs the deliveries of many generations in one callback of the event loop.

    The callback runs as soon as the router stops reading its nodes' messages. A router that is behind reads several
    steps first, and so writes each client's tokens together.
    """

    def __init__(self) -> None:
        self._deliveries: list[Callable[[], None]] = []

    def add(self, deliver: Callable[[], None]) -> None:
        if not self._deliveries:
            asyncio.get_running_loop().call_soon(self._run)
        self._deliveries.append(deliver)

    def _run(self) -> None:
        deliveries = self._deliveries
        self._deliveries = []
        for deliver in deliveries:
            deliver()


class Generation:
    """The requests of one reply, and the events that they have emitted and the API has not yet taken."""

    def __init__(
        self,
        id: str,
        query: Query,
        prompts: list[TokenizedPrompt],
        vocabulary: Vocabulary,
        dispatcher: Dispatcher,
        monitor: Monitor,
        deliveries: DeliveryBatch,
    ) -> None:
        self.id = id
        self.usage = TokenUsage(sum(tokenized.prompt_tokens for tokenized in prompts))
        is_compressed = any(tokenized.num_dropped_tokens for tokenized in prompts)
        self.lossy: tuple[str, ...] = ("prompt_compression",) if is_compressed else ()
        """The lossy modes that have affected any of its choices so far."""

        self.num_choices = len(prompts) * query.n
        self._query = query
        self._prompts = prompts
        self._vocabulary = vocabulary
        self._dispatcher = dispatcher
        self._monitor = monitor
        self._deliveries = deliveries
        self._open: dict[int, tuple[Request, OutputProcessor]] = {}
        self._events: deque[tuple[int, Event]] = deque()  # The dispatcher bounds what is unread.
        self._waiter: asyncio.Future[list[ChoiceDelta]] | None = None
        self._consume: Consumer | None = None  # set while `take` waits
        self._group: RequestGroup | None = None
        self._prompt_logprobs: dict[int, tuple[Token, ...]] = {}  # by prompt, for its choices' echoes
        self._tokens_this_turn = 0

    @property
    def is_done(self) -> bool:
        return not self._open

    def submit(self, arrived_at: float) -> None:
        """Submits each prompt's first choice. The dispatcher admits or refuses all the choices together."""
        leaders = [
            self._open_choice(number * self._query.n, tokenized, arrived_at, follows=None)
            for number, tokenized in enumerate(self._prompts)
        ]
        self._group = self._dispatcher.submit_group(
            leaders, time.monotonic(), num_later_choices=self.num_choices - len(leaders)
        )

    async def wait_for_lease(self) -> None:
        """Waits until one of the requests has a lease, or raises the error that refused them."""
        if not self._events:
            await self._wait(None)
        _, first = self._events.popleft()
        if isinstance(first, RequestError):
            raise first

    async def take(self, consume: Consumer) -> list[ChoiceDelta]:
        """Waits for events, and returns their deltas. The list may be empty, as it is after `wake`.

        Deltas that come during the wait are offered to `consume`, and the wait goes on for as long as it takes them.
        An error is raised only once the deltas before it have been returned.
        """
        if not self._events:
            return await self._wait(consume)
        if self._tokens_this_turn >= MAX_TOKENS_PER_TURN:
            await asyncio.sleep(0)
            self._tokens_this_turn = 0
        return self._process_events()

    def wake(self) -> None:
        """Ends the wait in `take`."""
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result([])

    def cancel(self) -> None:
        """Ends the requests that are still open, and releases what they hold."""
        if self._group is not None:
            self._dispatcher.cancel_group(self._group)
        for request, _ in self._open.values():
            self._monitor.on_end(request.trace, "cancelled", time.monotonic())
        # Requests and errors refer back to this object, and the cycles would keep the prompts until a collection.
        self._open.clear()
        self._events.clear()

    async def _wait(self, consume: Consumer | None) -> list[ChoiceDelta]:
        self._consume = consume
        self._waiter = asyncio.get_running_loop().create_future()
        try:
            return await self._waiter
        finally:
            self._consume = self._waiter = None  # Both may refer back to this object.

    def _deliver(self) -> None:
        """Offers the new events' deltas to the consumer, and wakes the waiting task if anything is left for it."""
        waiter = self._waiter
        if waiter is None or waiter.done():
            return
        if self._consume is None:
            waiter.set_result([])
            return

        self._tokens_this_turn = 0
        try:
            deltas = self._process_events()
            if not self._consume(deltas):
                waiter.set_result(deltas)
            elif self._events or not self._open:
                waiter.set_result([])
        except Exception as error:  # It belongs to this reply alone, and the other deliveries must go on.
            waiter.set_exception(error)

    def _process_events(self) -> list[ChoiceDelta]:
        """Returns the deltas of the oldest events, up to an error. If the error comes first, it is raised."""
        deltas: list[ChoiceDelta] = []
        events = self._events
        while events and len(deltas) < MAX_DELTAS_TAKEN and self._tokens_this_turn < MAX_TOKENS_PER_TURN:
            if deltas and isinstance(events[0][1], RequestError):
                break
            index, event = events.popleft()
            if index in self._open and isinstance(event, Generated):
                self._process_tokens(index, event, deltas)
            elif index in self._open and isinstance(event, RequestError):
                raise event
        return deltas

    def _process_tokens(self, index: int, event: Generated, deltas: list[ChoiceDelta]) -> None:
        """Appends the deltas of one event, and tells the dispatcher that its tokens were taken."""
        if event.used_sparse_kv and SPARSE_KV not in self.lossy:
            self.lossy += (SPARSE_KV,)

        request, processor = self._open[index]
        if not processor.num_generated:
            if not request.sampling.choice:
                self._submit_followers(index, request, event)
            if self._query.echo:
                deltas.append(self._echo(processor, request))
        delta = processor.process(event)
        deltas.append(delta)
        self._tokens_this_turn += delta.num_tokens
        self.usage.completion_tokens += delta.num_tokens
        if delta.finish is None:
            self._dispatcher.was_read(request, delta.num_tokens, time.monotonic())
        else:
            del self._open[index]
            self._dispatcher.cancel(request)
            self._monitor.on_end(request.trace, "length" if delta.finish == "length" else "stop", time.monotonic())

    def _submit_followers(self, index: int, leader: Request, first: Generated) -> None:
        """Submits a prompt's other choices, now that a decode node has its KV."""
        assert self._group is not None
        self.usage.cached_tokens += first.cached_tokens
        self._prompt_logprobs[index // self._query.n] = first.prompt_logprobs
        tokenized = self._prompts[index // self._query.n]
        later_choices = []
        for number in range(1, self._query.n):
            sampling = leader.sampling.model_copy(update={"choice": number, "prompt_logprobs": False})
            own_prompt = replace(tokenized, sampling=sampling)
            later_choices.append(
                self._open_choice(index + number, own_prompt, leader.trace.arrived_at, follows=first.node)
            )
        if later_choices:
            self._dispatcher.submit_later_choices(self._group, later_choices, time.monotonic())

    def _echo(self, processor: OutputProcessor, request: Request) -> ChoiceDelta:
        number = processor.index // self._query.n
        prompt = self._query.prompts[number]
        self._tokens_this_turn += len(request.prompt)
        return processor.echo(
            request.prompt, prompt if isinstance(prompt, str) else None, self._prompt_logprobs[number]
        )

    def _open_choice(self, index: int, tokenized: TokenizedPrompt, arrived_at: float, follows: bytes | None) -> Request:
        """Makes the request and the output processor of one choice."""
        id = self.id if self.num_choices == 1 else f"{self.id}-{index}"
        request = Request(
            id=id,
            prompt=tokenized.tokens,
            sampling=tokenized.sampling,
            open_ended=tokenized.open_ended,
            emit=partial(self._on_event, index),
            salt=tokenized.salt,
            needs=tokenized.needs,
            follows=follows,
            trace=RequestTrace(id, arrived_at, tokenized.prompt_tokens, client=self._query.client),
        )
        self._monitor.on_arrival(request.trace)
        self._open[index] = request, OutputProcessor(index, self._query, tokenized.parser_config, self._vocabulary)
        return request

    def _on_event(self, index: int, event: Event) -> None:
        request, _ = self._open[index]
        if isinstance(event, Generated):
            self._monitor.on_tokens(request, event)
        elif isinstance(event, RequestError):
            self._monitor.on_end(request.trace, event.reason, time.monotonic())
        if not self._events:  # Otherwise a delivery is due already, or the task is awake.
            self._deliveries.add(self._deliver)
        self._events.append((index, event))


class PromptCompressor:
    """Compresses long prompts before they become requests, so that everything after it sees ordinary prompts."""

    def __init__(self, dispatcher: CompressionDispatcher, queue_timeout_s: float) -> None:
        self._dispatcher = dispatcher
        self._queue_timeout_s = queue_timeout_s

    async def compress(self, id: str, prompts: list[TokenizedPrompt]) -> list[TokenizedPrompt]:
        """Returns the prompts, with the long ones compressed. Unfinished jobs are cancelled however this call ends."""
        jobs: list[CompressionJob] = []
        results: dict[int, asyncio.Queue[CompressionResult]] = {}
        try:
            for number, tokenized in enumerate(prompts):
                if self._dispatcher.should_compress(len(tokenized.tokens), set(tokenized.needs)):
                    command = CompressPrompt.model_construct(
                        request=f"{id}-{number}", tokens=tokenized.tokens, salt=tokenized.salt
                    )
                    results[number] = asyncio.Queue(1)
                    jobs.append(CompressionJob(command, self._queue_timeout_s, results[number].put_nowait))
                    self._dispatcher.submit(jobs[-1], time.monotonic())
            return [
                _apply_compression(tokenized, await results[number].get()) if number in results else tokenized
                for number, tokenized in enumerate(prompts)
            ]
        finally:
            for job in jobs:
                self._dispatcher.cancel(job)


def _apply_compression(tokenized: TokenizedPrompt, result: CompressionResult) -> TokenizedPrompt:
    if isinstance(result, RequestError):
        raise result
    dropped = len(tokenized.tokens) - len(result)
    if not dropped:
        return tokenized
    return replace(tokenized, tokens=result, salt=SALT_PREFIX + tokenized.salt, num_dropped_tokens=dropped)


class GenerationService:
    """Starts generations. `wake` is set whenever one is submitted, so that an idle router starts ticking faster."""

    def __init__(
        self,
        compressor: PromptCompressor,
        vocabulary: Vocabulary,
        dispatcher: Dispatcher,
        monitor: Monitor,
        wake: asyncio.Event,
    ) -> None:
        self._compressor = compressor
        self._vocabulary = vocabulary
        self._dispatcher = dispatcher
        self._monitor = monitor
        self._wake = wake
        self._deliveries = DeliveryBatch()

    @asynccontextmanager
    async def generate(
        self, id: str, query: Query, tokenize: Callable[[], Awaitable[list[TokenizedPrompt]]]
    ) -> AsyncIterator[Generation]:
        """Starts a generation, and enters the context once it has a lease.

        Leaving it in any way releases all that it holds.

        `tokenize` runs the input processor on the query. It is not called if the queue has no room.
        """
        arrived_at = time.monotonic()
        with self._dispatcher.admission.tokenizing(len(query.prompts) * query.n):
            prompts = await tokenize()
        if not query.echo:
            prompts = await self._compressor.compress(id, prompts)
        generation = Generation(id, query, prompts, self._vocabulary, self._dispatcher, self._monitor, self._deliveries)
        try:
            generation.submit(arrived_at)
            self._wake.set()
            await generation.wait_for_lease()
            yield generation
        finally:
            generation.cancel()
