"""Streams a reply as OpenAI's chunks, in server-sent events."""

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
"""Deltas with up to this many tokens in all are rendered on the event loop."""

_PLACEHOLDER = "\0"
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class _ChunkRenderer:
    """Renders deltas as events.

    Most chunks of a choice differ only in their text, so the JSON around it is encoded once.
    """

    def __init__(self, builder: ResponseBuilder, thread_pools: SizedThreadPools) -> None:
        self._thread_pools = thread_pools
        self._builder = builder
        self._templates: dict[tuple[int, tuple[str, ...]], tuple[str, str]] = {}

    async def render(self, deltas: list[ChoiceDelta]) -> str:
        events = map(self._event, deltas)
        if sum([len(delta.tokens) for delta in deltas]) <= _INLINE_TOKENS:
            return "".join(events)
        return await self._thread_pools.run(self._builder.work_size(deltas), lambda: "".join(events), time.monotonic())

    def _event(self, delta: ChoiceDelta) -> str:
        is_content = len(delta.parts) == 1 and delta.parts[0].kind == "content"
        if not is_content or delta.finish or self._builder.shows_logprobs or self._builder.counts_in_each_chunk:
            return _events([self._builder.chunk(delta)])
        key = delta.choice, self._builder.lossy
        if key not in self._templates:
            sample = ChoiceDelta(delta.choice, parts=[TextDelta("content", _PLACEHOLDER)])
            before, _, after = _events([self._builder.chunk(sample)]).rpartition(_to_json(_PLACEHOLDER))
            self._templates[key] = before, after
        before, after = self._templates[key]
        return before + _to_json(delta.parts[0].text) + after


async def stream_response(
    request: web.Request, builder: ResponseBuilder, generation: Generation, thread_pools: SizedThreadPools
) -> web.StreamResponse:
    """Streams a generation to its end. An error after the headers is sent as the last event before `[DONE]`."""
    response = web.StreamResponse(headers=SSE_HEADERS)
    with closing(EventStreamWriter(request, response, generation.wake)) as writer:
        try:
            await response.prepare(request)
            await _send_events(request, writer, builder, generation, thread_pools)
        except ConnectionError:
            writer.drop_client()
    return response


async def _send_events(
    request: web.Request,
    writer: EventStreamWriter,
    builder: ResponseBuilder,
    generation: Generation,
    thread_pools: SizedThreadPools,
) -> None:
    renderer = _ChunkRenderer(builder, thread_pools)
    try:
        await writer.write(_events(builder.first_chunks()))
        while not generation.is_done:
            await writer.write(await renderer.render(await generation.take()))
        last = builder.last_chunks()
    except RequestError as error:
        record_failure(request, error)
        last = [error_body(error)]
    await writer.write(_events(last) + "data: [DONE]\n\n")


def _events(events: Iterable[Json]) -> str:
    return "".join([f"data: {_to_json(event)}\n\n" for event in events])
