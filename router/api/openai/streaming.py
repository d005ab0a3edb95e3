"""Streams a reply as OpenAI's chunks, in server-sent events."""

import json
import secrets
import time
from collections.abc import Iterable
from contextlib import closing
from functools import partial
from json.encoder import encode_basestring_ascii

from aiohttp import web

from router.api.middleware import error_body, log_crash, record_failure
from router.api.openai.responses import Json, ResponseBuilder
from router.api.sse import SSE_HEADERS, EventStreamWriter
from router.errors import RequestError
from router.generation.generation import Generation
from router.generation.output_processor import ChoiceDelta
from router.limits.thread_pools import SizedThreadPools
from router.text.parsers.stream import Kind, TextDelta

_INLINE_TOKENS = 64
"""Deltas with up to this many tokens in all are rendered on the event loop."""

_PLACEHOLDER = secrets.token_hex(16)
"""Stands for a delta's text in a template. It is random, so that no other field of a chunk can contain it."""

_TEXT_KINDS = ("content", "reasoning")
_NO_TEXT = TextDelta("content", "")
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class _ChunkWriter:
    """Renders deltas as events, and writes them.

    Most chunks of a choice differ only in their text, so the JSON around it is encoded once, as a template.
    """

    def __init__(
        self,
        writer: EventStreamWriter,
        builder: ResponseBuilder,
        generation: Generation,
        thread_pools: SizedThreadPools,
    ) -> None:
        self._writer = writer
        self._builder = builder
        self._generation = generation
        self._thread_pools = thread_pools
        self._uses_templates = not builder.shows_logprobs and not builder.counts_in_each_chunk
        self._templates: dict[tuple[int, Kind, tuple[str, ...]], list[str]] = {}

    def try_write(self, deltas: list[ChoiceDelta]) -> bool:
        """Writes the deltas if that needs no waiting, for a thread or for the client. Returns True if it did."""
        if not _is_small(deltas) or not self._writer.can_write_now():
            return False
        self._writer.write_now(self._render(deltas))
        return True

    async def write(self, deltas: list[ChoiceDelta]) -> None:
        size = 0 if _is_small(deltas) else self._builder.work_size(deltas)
        await self._writer.write(await self._thread_pools.run(size, partial(self._render, deltas), time.monotonic()))

    def _render(self, deltas: list[ChoiceDelta]) -> str:
        events = []
        for delta in deltas:
            kind, text = delta.parts[0] if delta.parts else _NO_TEXT
            if self._uses_templates and len(delta.parts) <= 1 and kind in _TEXT_KINDS and not delta.finish:
                key = delta.choice, kind, self._generation.lossy
                template = self._templates.get(key) or self._add_template(*key)
                events.append(encode_basestring_ascii(text).join(template))
            else:
                events.append(_events([self._builder.chunk(delta)]))
        return "".join(events)

    def _add_template(self, choice: int, kind: Kind, lossy: tuple[str, ...]) -> list[str]:
        """Returns the pieces of an event that lie around its text. Reasoning stands in two fields."""
        sample = ChoiceDelta(choice, parts=[TextDelta(kind, _PLACEHOLDER)])
        template = _events([self._builder.chunk(sample)]).split(_to_json(_PLACEHOLDER))
        self._templates[choice, kind, lossy] = template
        return template


def _is_small(deltas: list[ChoiceDelta]) -> bool:
    num_tokens = 0
    for delta in deltas:
        num_tokens += delta.num_tokens
    return num_tokens <= _INLINE_TOKENS


async def stream_response(
    request: web.Request, builder: ResponseBuilder, generation: Generation, thread_pools: SizedThreadPools
) -> web.StreamResponse:
    """Streams a generation to its end. An error after the headers is sent as the last event before `[DONE]`."""
    response = web.StreamResponse(headers=SSE_HEADERS)
    with closing(EventStreamWriter(request, response, generation.wake)) as writer:
        try:
            await writer.prepare()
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
    chunks = _ChunkWriter(writer, builder, generation, thread_pools)
    try:
        await writer.write(_events(builder.first_chunks()))
        while not generation.is_done:
            await chunks.write(await generation.take(chunks.try_write))
        last = builder.last_chunks()
    except ConnectionError:
        raise
    except Exception as error:  # The middleware would write a second response into this one's body.
        last = [_error_event(request, error if isinstance(error, RequestError) else log_crash(request))]
    await writer.write(_events(last) + "data: [DONE]\n\n")


def _error_event(request: web.Request, error: RequestError) -> Json:
    record_failure(request, error)
    return error_body(error)


def _events(events: Iterable[Json]) -> str:
    return "".join([f"data: {_to_json(event)}\n\n" for event in events])
