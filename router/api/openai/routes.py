"""The handlers of /v1, /tokenize, /detokenize and /openapi.json."""

import asyncio
import itertools
import json
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar
from urllib.parse import quote

from aiohttp import web

from pd.config.settings import ApiSettings
from pd.runtime.http import client_id_of, is_overloaded
from router.api.body_io import MAX_BODY_BYTES, BodyIO
from router.api.middleware import REQUEST_ID_HEADER, UNKNOWN_FIELDS_HEADER, response_headers
from router.api.openai.openapi import openapi_document
from router.api.openai.requests import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    GenerationBody,
    ModelField,
    TokenizeBody,
    TokenizeChatBody,
    TokenizeTextBody,
)
from router.api.openai.responses import ChatResponseBuilder, CompletionResponseBuilder, Json, ResponseBuilder
from router.api.openai.streaming import stream_response
from router.api.validation import load_json, validate
from router.errors import RequestError, invalid, overloaded
from router.generation.generation import Generation, GenerationService
from router.generation.input_processor import InputProcessor, TokenizedPrompt
from router.generation.output_processor import ChoiceDelta
from router.limits.memory import MallocTrimmer, MemoryReservation, RequestMemory, measure_json
from router.limits.thread_pools import SizedThreadPools
from router.query import Query
from router.text.model import ModelTokenizer

_MAX_UNKNOWN_FIELDS_NAMED = 32
_PARSED_INLINE_BYTES = 8192
"""A body of up to this size is parsed on the event loop, which takes about as long as a hop to a thread and back."""

_WORK_BYTES_PER_PROMPT = 128
"""Processing even an empty prompt takes about as long as tokenizing this much text."""

_BYTES_PER_QUEUED_TOKEN = 8
_BYTES_RELEASED_PER_LEASED_TOKEN = 256
"""Once a request has its lease, its reservation shrinks by this much for each prompt token, since the nodes' KV
capacity bounds such requests."""

BodyType = TypeVar("BodyType", bound=ModelField)
Result = TypeVar("Result")


class OpenAiRoutes:
    """The route handlers.

    Work that grows with a body or a reply runs in a thread pool, so that it holds up no other client.
    """

    def __init__(
        self,
        settings: ApiSettings,
        model: ModelTokenizer,
        input_processor: InputProcessor,
        generation_service: GenerationService,
    ) -> None:
        self._settings = settings
        self._model = model
        self._input_processor = input_processor
        self._generation_service = generation_service
        self._created = int(time.time())

        trimmer = MallocTrimmer()
        self._thread_pools = SizedThreadPools(trimmer)
        self._memory = RequestMemory(trimmer)
        self._body_io = BodyIO(trimmer)

    def route_table(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/chat/completions", self._chat),
            web.post("/v1/completions", self._completion),
            web.get("/v1/models", self._models),
            web.get("/v1/models/{name:.+}", self._one_model),
            web.post("/tokenize", self._tokenize),
            web.post("/detokenize", self._detokenize),
            web.get("/openapi.json", self._openapi),
        ]

    async def _openapi(self, request: web.Request) -> web.StreamResponse:
        return web.json_response(await asyncio.to_thread(openapi_document))

    async def _models(self, request: web.Request) -> web.StreamResponse:
        return web.json_response({"object": "list", "data": list(map(self._model_card, self._model.names))})

    async def _one_model(self, request: web.Request) -> web.StreamResponse:
        self._check_model(request.match_info["name"])
        return web.json_response(self._model_card(request.match_info["name"]))

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(request, ChatBody, ChatResponseBuilder)

    async def _completion(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(request, CompletionBody, CompletionResponseBuilder)

    async def _tokenize(self, request: web.Request) -> web.StreamResponse:
        def choose_body_type(fields: Json) -> type[TokenizeBody]:
            return TokenizeChatBody if fields.get("messages") is not None else TokenizeTextBody

        def tokenize(body: TokenizeBody) -> bytes:
            tokens, _ = self._input_processor.encode(body.to_prompt(), body.add_special_tokens)
            names = self._model.token_strings(tokens) if body.return_token_strs else None
            counts = {"count": len(tokens), "max_model_len": self._model.max_model_len}
            return json.dumps(counts | {"tokens": tokens, "token_strs": names}).encode()

        return await self._body_io.send_json(request, await self._convert(request, choose_body_type, tokenize))

    async def _detokenize(self, request: web.Request) -> web.StreamResponse:
        def detokenize(body: DetokenizeBody) -> bytes:
            self._input_processor.check_ids("tokens", body.tokens)
            size = sum(len(self._model.vocabulary.token_bytes(token)) for token in body.tokens)
            if size > MAX_BODY_BYTES:
                raise invalid("tokens", f"`tokens` make {size:,} bytes of text; the limit is {MAX_BODY_BYTES:,}")
            return json.dumps({"prompt": self._model.decode(body.tokens)}).encode()

        reply = await self._convert(request, lambda _: DetokenizeBody, detokenize)
        return await self._body_io.send_json(request, reply)

    async def _convert(
        self,
        request: web.Request,
        choose_body_type: Callable[[Json], type[BodyType]],
        convert: Callable[[BodyType], bytes],
    ) -> bytes:
        """Serves a route that needs no node: reads the body, and runs `convert` on it in a thread pool."""
        with self._memory.reserve() as reservation:
            body, size = await self._read_body(request, choose_body_type, reservation)
            return await self._thread_pools.run(size, lambda: convert(body), reservation.made_at)

    async def _generate(
        self, request: web.Request, body_type: type[GenerationBody], builder_type: type[ResponseBuilder]
    ) -> web.StreamResponse:
        """Serves a chat or a completion, from reading its body to writing the end of its reply."""
        with self._memory.reserve() as reservation:
            body, size = await self._read_body(request, lambda _: body_type, reservation)
            query = await self._run_parser(size, body.to_query, reservation)
            if client := client_id_of(request):
                query = replace(query, client=client)
            if request.transport is not None:
                # Writes wait until the kernel has every byte, so that a reply counts as finished only then.
                # The limit is not 0, at which TLS would pause even with an empty buffer.
                request.transport.set_write_buffer_limits(high=1, low=0)

            request_id = response_headers(request)[REQUEST_ID_HEADER]
            tokenize = partial(self._process_input, query, size, reservation)
            async with self._generation_service.generate(request_id, query, tokenize) as generation:
                reservation.shrink_by(_BYTES_RELEASED_PER_LEASED_TOKEN * generation.usage.prompt_tokens)
                builder = builder_type(body, self._model, generation, force_usage=self._settings.force_include_usage)
                if body.stream:
                    return await stream_response(request, builder, generation, self._thread_pools)
                return await self._body_io.send_json(request, await self._collect(builder, generation))

    async def _process_input(self, query: Query, size: int, reservation: MemoryReservation) -> list[TokenizedPrompt]:
        """Tokenizes a query in a thread pool, and reserves the memory of its tokens."""
        work_size = size + _WORK_BYTES_PER_PROMPT * len(query.prompts)
        prompts = await self._thread_pools.run(
            work_size, partial(self._input_processor.process, query), reservation.made_at
        )
        reservation.resize(reservation.size + _BYTES_PER_QUEUED_TOKEN * sum(len(prompt.tokens) for prompt in prompts))
        return prompts

    async def _collect(self, builder: ResponseBuilder, generation: Generation) -> bytes:
        """Waits for the whole of a non-streaming reply, and returns it as JSON."""
        deltas: list[ChoiceDelta] = []

        def collect(new_deltas: list[ChoiceDelta]) -> bool:
            deltas.extend(new_deltas)
            return True

        while not generation.is_done:
            collect(await generation.take(collect))
        size = builder.work_size(deltas)
        return await self._thread_pools.run(size, lambda: builder.full_response_json(deltas), time.monotonic())

    async def _run_parser(self, size: int, work: Callable[[], Result], reservation: MemoryReservation) -> Result:
        return work() if size <= _PARSED_INLINE_BYTES else await self._thread_pools.run(size, work, reservation.made_at)

    async def _read_body(
        self, request: web.Request, choose_body_type: Callable[[Json], type[BodyType]], reservation: MemoryReservation
    ) -> tuple[BodyType, int]:
        """Returns the validated body and its size in bytes, and reserves the memory that it holds."""
        raw = await self._body_io.read_body(request)
        if is_overloaded(request):
            raise overloaded("this router has as many connections with a request in hand as it can hold")
        reservation.resize(len(raw))

        def parse() -> tuple[BodyType, list[str], int]:
            footprint = measure_json(raw) if len(raw) > _PARSED_INLINE_BYTES else len(raw)
            fields = load_json(raw)
            body = validate(choose_body_type(fields), fields)
            self._check_model(body.model)
            return body, list(body.unknown_fields()), footprint

        body, unknown, footprint = await self._run_parser(len(raw), parse, reservation)
        reservation.resize(footprint)
        if unknown and self._settings.strict_fields:
            raise invalid(unknown[0][:200], f"`{unknown[0]:.200}` is not a field that this server knows")
        if unknown:
            names = (quote(name[:80], safe="[]")[:80] for name in itertools.islice(unknown, _MAX_UNKNOWN_FIELDS_NAMED))
            response_headers(request)[UNKNOWN_FIELDS_HEADER] = ", ".join(names)
        return body, len(raw)

    def _check_model(self, name: str | None) -> None:
        if name is not None and name not in self._model.names:
            served = ", ".join(map(repr, self._model.names))
            message = f"the model {name!r:.200} is not served here; this cluster serves {served}"
            raise RequestError(404, message, code="model_not_found", param="model")

    def _model_card(self, name: str) -> Json:
        own = {"max_model_len": self._model.max_model_len, "eos_token_ids": self._model.stop_tokens}
        return {"id": name, "object": "model", "created": self._created, "owned_by": "pd"} | own
