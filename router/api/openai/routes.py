"""The handlers of /v1, /tokenize and /detokenize."""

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
from router.limits.memory import MallocTrimmer, MemoryReservation, RequestMemory, measure_json
from router.limits.thread_pools import SizedThreadPools
from router.query import Query
from router.text.model import ModelTokenizer

_NAMED_FIELDS = 32
_PARSED_INLINE_BYTES = 8192
"""A body of up to this size is parsed in about the time of a hop to a thread and back."""

_WORK_BYTES_PER_PROMPT = 128
"""Planning even an empty prompt takes about as long as tokenizing this much text."""

_BYTES_PER_QUEUED_TOKEN = 8
_BYTES_PER_RUNNING_TOKEN = 256
"""A request that has its lease is not charged this much for each prompt token, since the nodes' KV bounds those."""

Kind = TypeVar("Kind", bound=ModelField)
Result = TypeVar("Result")


class OpenAiRoutes:
    """What grows with a body or a reply runs in a lane, so that it holds up no other client."""

    def __init__(
        self, settings: ApiSettings, model: ModelTokenizer, gate: InputProcessor, generator: GenerationService
    ) -> None:
        self._settings = settings
        self._model = model
        self._gate = gate
        self._generator = generator
        self._created = int(time.time())

        trimmer = MallocTrimmer()
        self._lanes = SizedThreadPools(trimmer)
        self._memory = RequestMemory(trimmer)
        self._transfers = BodyIO(trimmer)

    def route_table(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/chat/completions", self._chat),
            web.post("/v1/completions", self._completion),
            web.get("/v1/models", self._models),
            web.get("/v1/models/{name:.+}", self._one_model),
            web.post("/tokenize", self._tokenize),
            web.post("/detokenize", self._detokenize),
        ]

    async def _models(self, request: web.Request) -> web.StreamResponse:
        return web.json_response({"object": "list", "data": list(map(self._card, self._model.names))})

    async def _one_model(self, request: web.Request) -> web.StreamResponse:
        self._check_model(request.match_info["name"])
        return web.json_response(self._card(request.match_info["name"]))

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, ChatBody, ChatResponseBuilder)

    async def _completion(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, CompletionBody, CompletionResponseBuilder)

    async def _tokenize(self, request: web.Request) -> web.StreamResponse:
        def choose_form(fields: Json) -> type[TokenizeBody]:
            return TokenizeChatBody if fields.get("messages") is not None else TokenizeTextBody

        def tokenize(body: TokenizeBody) -> bytes:
            tokens, _ = self._gate.encode(body.to_prompt(), body.add_special_tokens)
            names = self._model.token_strings(tokens) if body.return_token_strs else None
            counts = {"count": len(tokens), "max_model_len": self._model.max_model_len}
            return json.dumps(counts | {"tokens": tokens, "token_strs": names}).encode()

        return await self._transfers.send_json(request, await self._convert(request, choose_form, tokenize))

    async def _detokenize(self, request: web.Request) -> web.StreamResponse:
        def detokenize(body: DetokenizeBody) -> bytes:
            self._gate.check_ids("tokens", body.tokens)
            size = sum(len(self._model.vocabulary.token_bytes(token)) for token in body.tokens)
            if size > MAX_BODY_BYTES:
                raise invalid("tokens", f"`tokens` make {size:,} bytes of text; the limit is {MAX_BODY_BYTES:,}")
            return json.dumps({"prompt": self._model.decode(body.tokens)}).encode()

        reply = await self._convert(request, lambda _: DetokenizeBody, detokenize)
        return await self._transfers.send_json(request, reply)

    async def _convert(
        self, request: web.Request, choose_form: Callable[[Json], type[Kind]], convert: Callable[[Kind], bytes]
    ) -> bytes:
        """Reads a body, and makes its reply in a lane."""
        with self._memory.reserve() as reservation:
            body, size = await self._read(request, choose_form, reservation)
            return await self._lanes.run(size, lambda: convert(body), reservation.made_at)

    async def _answer(
        self, request: web.Request, form: type[GenerationBody], kind: type[ResponseBuilder]
    ) -> web.StreamResponse:
        with self._memory.reserve() as reservation:
            body, size = await self._read(request, lambda _: form, reservation)
            query = await self._parse(size, body.to_query, reservation)
            if client := client_id_of(request):
                query = replace(query, client=client)
            if request.transport is not None:
                # A reply counts as finished only once the kernel has all of it. With 0, TLS would pause when empty.
                request.transport.set_write_buffer_limits(high=1, low=0)

            request_id = response_headers(request)[REQUEST_ID_HEADER]
            make_plans = partial(self._plan, query, size, reservation)
            async with self._generator.generate(request_id, query, make_plans) as generation:
                reservation.shrink_by(_BYTES_PER_RUNNING_TOKEN * generation.usage.prompt_tokens)
                reply = kind(body, self._model, generation, force_usage=self._settings.force_include_usage)
                if body.stream:
                    return await stream_response(request, reply, generation, self._lanes)
                return await self._transfers.send_json(request, await self._collect(reply, generation))

    async def _plan(self, query: Query, size: int, reservation: MemoryReservation) -> list[TokenizedPrompt]:
        """Passes a query through the gate, in a lane, and reserves the memory of its tokens."""
        work_size = size + _WORK_BYTES_PER_PROMPT * len(query.prompts)
        plans = await self._lanes.run(work_size, partial(self._gate.process, query), reservation.made_at)
        reservation.resize(reservation.size + _BYTES_PER_QUEUED_TOKEN * sum(len(plan.tokens) for plan in plans))
        return plans

    async def _collect(self, reply: ResponseBuilder, generation: Generation) -> bytes:
        """Waits for all of a reply that is not streamed."""
        pieces = []
        while not generation.is_done:
            pieces += await generation.take()
        size = reply.work_size(pieces)
        return await self._lanes.run(size, lambda: reply.full_response_json(pieces), time.monotonic())

    async def _parse(self, size: int, work: Callable[[], Result], reservation: MemoryReservation) -> Result:
        return work() if size <= _PARSED_INLINE_BYTES else await self._lanes.run(size, work, reservation.made_at)

    async def _read(
        self, request: web.Request, choose_form: Callable[[Json], type[Kind]], reservation: MemoryReservation
    ) -> tuple[Kind, int]:
        """Returns the checked body and its size in bytes, and reserves the memory that it holds."""
        raw = await self._transfers.read_body(request)
        if is_overloaded(request):
            raise overloaded("this router has as many connections with a request in hand as it can hold")
        reservation.resize(len(raw))

        def parse() -> tuple[Kind, list[str], int]:
            footprint = measure_json(raw) if len(raw) > _PARSED_INLINE_BYTES else len(raw)
            fields = load_json(raw)
            body = validate(choose_form(fields), fields)
            self._check_model(body.model)
            return body, list(body.unknown_fields()), footprint

        body, unknown, footprint = await self._parse(len(raw), parse, reservation)
        reservation.resize(footprint)
        if unknown and self._settings.strict_fields:
            raise invalid(unknown[0][:200], f"`{unknown[0]:.200}` is not a field that this server knows")
        if unknown:
            names = (quote(name[:80], safe="[]")[:80] for name in itertools.islice(unknown, _NAMED_FIELDS))
            response_headers(request)[UNKNOWN_FIELDS_HEADER] = ", ".join(names)
        return body, len(raw)

    def _check_model(self, name: str | None) -> None:
        if name is not None and name not in self._model.names:
            served = ", ".join(map(repr, self._model.names))
            message = f"the model {name!r:.200} is not served here; this cluster serves {served}"
            raise RequestError(404, message, code="model_not_found", param="model")

    def _card(self, name: str) -> Json:
        own = {"max_model_len": self._model.max_model_len, "eos_token_ids": self._model.stop_tokens}
        return {"id": name, "object": "model", "created": self._created, "owned_by": "pd"} | own
