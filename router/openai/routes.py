"""The handlers of /v1, /tokenize and /detokenize."""

import asyncio
import itertools
import json
import time
from collections.abc import Callable
from typing import TypeVar
from urllib.parse import quote

from aiohttp import web

from pd.config import ApiSettings
from router.errors import RequestError, invalid
from router.gate import Gate
from router.generation import Generator
from router.openai.bodies import (
    Body,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    ModelField,
    TokenizeBody,
    TokenizeChatBody,
    TokenizeTextBody,
)
from router.openai.envelope import REQUEST_ID_HEADER, UNKNOWN_FIELDS_HEADER, own_headers, read_body
from router.openai.fields import load_json, validate
from router.openai.replies import ChatReply, CompletionReply, Json, Reply
from router.openai.streams import stream
from router.text.model import TextModel

_NAMED_FIELDS = 32
_INLINE_BYTES = 8192
"""A body of up to this size is read in about the time of a hop to a thread and back."""

Kind = TypeVar("Kind", bound=ModelField)
Result = TypeVar("Result")


class OpenAiRoutes:
    """What grows with a body or a reply runs on threads, so that it holds up no other client's stream."""

    def __init__(self, settings: ApiSettings, model: TextModel, gate: Gate, generator: Generator) -> None:
        self._settings = settings
        self._model = model
        self._gate = gate
        self._generator = generator
        self._created = int(time.time())

    def table(self) -> list[web.RouteDef]:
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
        return await self._answer(request, await self._read(request, ChatBody), ChatReply)

    async def _completion(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, await self._read(request, CompletionBody), CompletionReply)

    async def _tokenize(self, request: web.Request) -> web.StreamResponse:
        fields = await self._load(request)
        form: type[TokenizeBody] = TokenizeChatBody if fields.get("messages") is not None else TokenizeTextBody
        body = await self._check(request, form, fields)
        tokens, _ = await asyncio.to_thread(lambda: self._gate.encode(body.subject(), body.add_special_tokens))
        names = await asyncio.to_thread(self._model.spell, tokens) if body.return_token_strs else None
        counts = {"count": len(tokens), "max_model_len": self._model.context}
        return web.json_response(counts | {"tokens": tokens, "token_strs": names})

    async def _detokenize(self, request: web.Request) -> web.StreamResponse:
        body = await self._read(request, DetokenizeBody)
        self._gate.check_ids("tokens", body.tokens)
        return web.json_response({"prompt": await asyncio.to_thread(self._model.decode, body.tokens)})

    async def _answer(self, request: web.Request, body: Body, kind: type[Reply]) -> web.StreamResponse:
        query = await _work_on_body(request, body.query)
        if request.transport is not None:  # A reply counts as finished only once the kernel has all of it.
            request.transport.set_write_buffer_limits(0)

        async with self._generator.generate(own_headers(request)[REQUEST_ID_HEADER], query) as generation:
            reply = kind(body, self._model, generation, force_usage=self._settings.force_include_usage)
            if body.stream:
                return await stream(request, reply, generation)
            pieces = []
            while not generation.is_done:
                pieces += await generation.take()
        return web.json_response(text=await asyncio.to_thread(lambda: json.dumps(reply.whole(pieces))))

    async def _read(self, request: web.Request, form: type[Kind]) -> Kind:
        return await self._check(request, form, await self._load(request))

    @staticmethod
    async def _load(request: web.Request) -> Json:
        raw = await read_body(request)
        return await _work_on_body(request, lambda: load_json(raw))

    async def _check(self, request: web.Request, form: type[Kind], fields: Json) -> Kind:
        def check() -> tuple[Kind, list[str]]:
            body = validate(form, fields)
            self._check_model(body.model)
            return body, list(body.unknown())

        body, unknown = await _work_on_body(request, check)
        if unknown and self._settings.strict_fields:
            raise invalid(unknown[0][:200], f"`{unknown[0]:.200}` is not a field that this server knows")
        if unknown:
            names = (quote(name[:80], safe="[]")[:80] for name in itertools.islice(unknown, _NAMED_FIELDS))
            own_headers(request)[UNKNOWN_FIELDS_HEADER] = ", ".join(names)
        return body

    def _check_model(self, name: str | None) -> None:
        if name is not None and name not in self._model.names:
            served = ", ".join(map(repr, self._model.names))
            message = f"the model {name!r:.200} is not served here; this cluster serves {served}"
            raise RequestError(404, message, code="model_not_found", param="model")

    def _card(self, name: str) -> Json:
        own = {"max_model_len": self._model.context, "eos_token_ids": self._model.stop_tokens}
        return {"id": name, "object": "model", "created": self._created, "owned_by": "pd"} | own


async def _work_on_body(request: web.Request, work: Callable[[], Result]) -> Result:
    """Its size is taken once it has been read, as it may have been compressed."""
    return work() if len(await request.read()) <= _INLINE_BYTES else await asyncio.to_thread(work)
