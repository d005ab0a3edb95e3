"""The handlers of /v1, and errors in OpenAI's envelope."""

import asyncio
import itertools
import json
import logging
import time
from urllib.parse import quote

from aiohttp import web
from aiohttp.typedefs import Handler

from router.errors import RequestError
from router.generation import Generation, Generator, Query
from router.openai.bodies import Body, ChatBody, CompletionBody, parse
from router.openai.replies import ChatReply, CompletionReply, Json, Reply, error_body
from router.text.model import TextModel

MAX_BODY_BYTES = 8 * 2**20
RETRY_AFTER_S = 1
READER_WAIT_S = 600.0
"""A client that takes no data for this long is dropped."""

UNKNOWN_FIELDS_HEADER = "x-pd-unknown-fields"
_NAMED_FIELDS = 32

log = logging.getLogger(__name__)


class OpenAiRoutes:
    def __init__(self, model: TextModel, generator: Generator) -> None:
        self._model = model
        self._generator = generator
        self._card = {
            "id": model.name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "pd",
            "max_model_len": model.context,
        }

    async def models(self, request: web.Request) -> web.StreamResponse:
        return web.json_response({"object": "list", "data": [self._card]})

    async def model(self, request: web.Request) -> web.StreamResponse:
        self._check_model(request.match_info["name"])
        return web.json_response(self._card)

    async def chat(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, ChatBody, ChatReply)

    async def completion(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, CompletionBody, CompletionReply)

    def _check_model(self, name: str | None) -> None:
        if name not in (None, self._model.name):
            message = f"the model {name!r:.200} is not served here; this cluster serves {self._model.name!r}"
            raise RequestError(404, message, code="model_not_found", param="model")

    def _read(self, form: type[ChatBody | CompletionBody], raw: bytes) -> tuple[Body, Query, list[str]]:
        body: ChatBody | CompletionBody = parse(form, raw)
        self._check_model(body.model)
        return body, body.query(), list(body.unknown())

    async def _answer(
        self, request: web.Request, form: type[ChatBody | CompletionBody], kind: type[Reply]
    ) -> web.StreamResponse:
        # A large body takes long enough to hold up other clients' streams.
        body, query, unknown = await asyncio.to_thread(self._read, form, await request.read())
        names = ", ".join(quote(name, safe="[]")[:80] for name in itertools.islice(unknown, _NAMED_FIELDS))
        headers = {UNKNOWN_FIELDS_HEADER: names} if unknown else {}

        if request.transport is not None:  # A reply counts as finished only once the kernel has all of it.
            request.transport.set_write_buffer_limits(0)
        async with self._generator.generate(query) as generation:
            reply = kind(body, self._model, generation)
            if not body.stream:
                pieces = [piece async for batch in generation.pieces for piece in batch]
                return web.json_response(reply.whole(pieces), headers=headers)

            response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
            response.headers.update(headers)
            try:
                await response.prepare(request)
                await _stream(response, reply, generation)
            except (ConnectionError, TimeoutError):  # The client hung up, or reads no more.
                if request.transport is not None:
                    request.transport.abort()
            return response


async def _stream(response: web.StreamResponse, reply: Reply, generation: Generation) -> None:
    async def write(data: str) -> None:
        async with asyncio.timeout(READER_WAIT_S):
            await response.write(f"data: {data}\n\n".encode())

    async def send(*events: Json) -> None:
        for event in events:
            await write(json.dumps(event, separators=(",", ":")))

    try:
        await send(*reply.opening())
        async for pieces in generation.pieces:
            await send(reply.chunk(pieces))
        await send(*reply.closing())
    except RequestError as error:
        await send(error_body(error))
    await write("[DONE]")


@web.middleware
async def envelope_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except RequestError as error:
        failure = error
    except web.HTTPRequestEntityTooLarge:
        failure = RequestError(413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB")
    except web.HTTPError as error:
        failure = RequestError(error.status, f"{error.reason}: {request.method} {request.path:.200}")
    except web.RequestPayloadError:
        failure = RequestError(400, "the body does not match its Content-Encoding or Transfer-Encoding")
    except Exception:
        log.exception("a request crashed its handler")
        failure = RequestError(500, "the router failed; its log has the cause")

    headers = {}
    if failure.status in (429, 503):
        headers["Retry-After"] = str(RETRY_AFTER_S)
    if failure.status == 501:
        headers["x-should-retry"] = "false"
    return web.json_response(error_body(failure), status=failure.status, headers=headers)
