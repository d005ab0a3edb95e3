"""A reply as server-sent events."""

import json
import time
from collections.abc import Iterable
from contextlib import closing

from aiohttp import web

from router.api.middleware import error_body, record_failure
from router.api.openai.responses import Json, ResponseBuilder
from router.api.sse import SSE_HEADERS, EventStreamWriter
from router.errors import RequestError
from router.generation.generation import Generation
from router.generation.output_processor import ChoiceDelta
from router.limits.thread_pools import SizedThreadPools
from router.text.parsers.stream import TextDelta

_INLINE_TOKENS = 64
_BLANK = "\0"
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class _Renderer:
    """Most events differ from their choice's others only in their text, so what surrounds that is made once."""

    def __init__(self, reply: ResponseBuilder, lanes: SizedThreadPools) -> None:
        self._lanes = lanes
        self._reply = reply
        self._frames: dict[tuple[int, tuple[str, ...]], tuple[str, str]] = {}

    async def render(self, pieces: list[ChoiceDelta]) -> str:
        events = map(self._event, pieces)
        if sum([len(piece.tokens) for piece in pieces]) <= _INLINE_TOKENS:
            return "".join(events)
        return await self._lanes.run(self._reply.work_size(pieces), lambda: "".join(events), time.monotonic())

    def _event(self, piece: ChoiceDelta) -> str:
        is_content = len(piece.deltas) == 1 and piece.deltas[0].kind == "content"
        if not is_content or piece.finish or self._reply.shows_logprobs or self._reply.counts_in_each_chunk:
            return _events([self._reply.chunk(piece)])
        kind = piece.choice, self._reply.lossy
        if kind not in self._frames:
            sample = ChoiceDelta(piece.choice, deltas=[TextDelta("content", _BLANK)])
            before, _, after = _events([self._reply.chunk(sample)]).rpartition(_to_json(_BLANK))
            self._frames[kind] = before, after
        before, after = self._frames[kind]
        return before + _to_json(piece.deltas[0].text) + after


async def stream_response(
    request: web.Request, reply: ResponseBuilder, generation: Generation, lanes: SizedThreadPools
) -> web.StreamResponse:
    response = web.StreamResponse(headers=SSE_HEADERS)
    with closing(EventStreamWriter(request, response, generation.wake)) as outlet:
        try:
            await response.prepare(request)
            await _send_events(request, outlet, reply, generation, lanes)
        except ConnectionError:
            outlet.drop_client()
    return response


async def _send_events(
    request: web.Request,
    outlet: EventStreamWriter,
    reply: ResponseBuilder,
    generation: Generation,
    lanes: SizedThreadPools,
) -> None:
    renderer = _Renderer(reply, lanes)
    try:
        await outlet.write(_events(reply.first_chunks()))
        while not generation.is_done:
            await outlet.write(await renderer.render(await generation.take()))
        last = reply.last_chunks()
    except RequestError as error:
        record_failure(request, error)
        last = [error_body(error)]
    await outlet.write(_events(last) + "data: [DONE]\n\n")


def _events(events: Iterable[Json]) -> str:
    return "".join([f"data: {_to_json(event)}\n\n" for event in events])
