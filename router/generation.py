"""Generation as an API sees it, whichever API that is: a query goes in, and pieces of text come out."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from router.dispatcher import Dispatcher
from router.errors import RequestError, invalid, too_long
from router.request import Event, Generated, Request
from router.text.model import TextModel
from router.text.vocabulary import Detokenizer
from wire.messages import Finish, Sampling, Token


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, str]]


@dataclass(frozen=True)
class Query:
    prompt: Chat | str | list[int]
    max_tokens: int | None
    temperature: float
    top_k: int
    top_p: float
    seed: int | None
    top_logprobs: int
    ignore_eos: bool


@dataclass(frozen=True)
class Piece:
    token: Token
    text: str
    finish: Finish | None


@dataclass(frozen=True)
class Generation:
    id: str
    prompt_tokens: int
    pieces: AsyncIterator[list[Piece]]
    """Raises RequestError if the request fails on the way."""


class Generator:
    def __init__(self, model: TextModel, dispatcher: Dispatcher, wake: asyncio.Event) -> None:
        self._model = model
        self._dispatcher = dispatcher
        self._wake = wake

    @asynccontextmanager
    async def generate(self, query: Query) -> AsyncIterator[Generation]:
        """Enters once the request has a lease. Leaving, in any way, gives back all that it holds."""
        prompt = await asyncio.to_thread(self._encode, query)
        sampling = Sampling(
            seed=secrets.randbits(64) if query.seed is None else query.seed % 2**64,
            temperature=query.temperature,
            top_k=query.top_k,
            top_p=query.top_p,
            top_logprobs=query.top_logprobs,
            max_tokens=query.max_tokens or self._model.context - len(prompt),
            stop_tokens=() if query.ignore_eos else self._model.stop_tokens,
        )

        events: asyncio.Queue[Event] = asyncio.Queue()  # The dispatcher bounds what is unread.
        request = Request(secrets.token_hex(12), tuple(prompt), sampling, query.max_tokens is None, events.put_nowait)
        try:
            self._dispatcher.submit(request, time.monotonic())
            self._wake.set()
            if isinstance(first := await events.get(), RequestError):
                raise first
            yield Generation(request.id, len(prompt), self._pieces(events, request))
        finally:
            self._dispatcher.cancel(request)

    def _encode(self, query: Query) -> list[int]:
        model, prompt = self._model, query.prompt
        param = "messages" if isinstance(prompt, Chat) else "prompt"
        if isinstance(prompt, Chat):
            prompt = model.encode_chat(prompt.messages)
        elif isinstance(prompt, str):
            prompt = model.encode(prompt)

        if not prompt:
            raise invalid(param, "the prompt is empty")
        if len(prompt) + (query.max_tokens or 1) > model.context:
            raise too_long(model.context, len(prompt), query.max_tokens)
        for token in prompt:
            if not 0 <= token < model.config.vocab_size:
                raise invalid(
                    param, f"token id {token} is out of range; ids run from 0 to {model.config.vocab_size - 1}"
                )
        return prompt

    async def _pieces(self, events: asyncio.Queue[Event], request: Request) -> AsyncIterator[list[Piece]]:
        detokenizer = Detokenizer(self._model.vocabulary, request.sampling.stop_tokens)
        while True:
            event = await events.get()
            if isinstance(event, RequestError):
                raise event
            assert isinstance(event, Generated)
            self._dispatcher.was_read(request, len(event.tokens), time.monotonic())

            pieces = [Piece(token, detokenizer.add(token.id), None) for token in event.tokens]
            if event.finish is not None:
                pieces[-1] = Piece(pieces[-1].token, pieces[-1].text + detokenizer.finish(), event.finish)
            yield pieces
            if event.finish is not None:
                return
