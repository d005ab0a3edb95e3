"""A reply as server-sent events."""

import asyncio
import json

from aiohttp import web

from router.choice import Piece
from router.errors import RequestError
from router.generation import Generation
from router.openai.envelope import note_failure
from router.openai.replies import Json, Reply, error_body

KEEP_ALIVE_S = 10.0
"""Proxies cut a stream that stays silent."""

READER_WAIT_S = 600.0
"""A client that takes no data for this long is dropped."""

_INLINE_TOKENS = 64
_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


async def stream(request: web.Request, reply: Reply, generation: Generation) -> web.StreamResponse:
    response = web.StreamResponse(headers=_HEADERS)
    try:
        await response.prepare(request)
        await _send_events(request, response, reply, generation)
    except (ConnectionError, TimeoutError):  # The client hung up, or reads no more.
        if request.transport is not None:
            request.transport.abort()
    return response


async def _send_events(
    request: web.Request, response: web.StreamResponse, reply: Reply, generation: Generation
) -> None:
    loop = asyncio.get_running_loop()

    async def write(text: str) -> float:
        async with asyncio.timeout(READER_WAIT_S):
            await response.write(text.encode())
        return loop.time() + KEEP_ALIVE_S

    def render(piece: Piece) -> str:
        return _events([reply.chunk(piece)])

    try:
        speak_by = await write(_events(reply.opening()))
        while not generation.is_done:
            try:
                async with asyncio.timeout_at(speak_by):
                    pieces = await generation.take()
            except TimeoutError:
                speak_by = await write(": keep-alive\n\n")
                continue
            for piece in pieces:
                is_large = len(piece.tokens) > _INLINE_TOKENS
                speak_by = await write(await asyncio.to_thread(render, piece) if is_large else render(piece))
        await write(_events(reply.closing()))
    except RequestError as error:
        note_failure(request, error)
        await write(_events([error_body(error)]))
    await write("data: [DONE]\n\n")


def _events(events: list[Json]) -> str:
    return "".join(f"data: {json.dumps(event, separators=(',', ':'))}\n\n" for event in events)
