"""Writes server-sent events, and keeps a silent stream alive with comments."""

import asyncio
from collections.abc import Callable

from aiohttp import web

KEEP_ALIVE_S = 10.0
"""A stream that has been silent for this long gets a comment, since proxies close silent connections."""

SSE_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class EventStreamWriter:
    """Writes one streaming response.

    When a keep-alive is due, the writer calls `wake`. The handler should then call `write`, with an empty text if it
    has no events. One timer serves the whole stream, since a timeout for each token would cost as much as the token.
    """

    def __init__(self, request: web.Request, response: web.StreamResponse, wake: Callable[[], None]) -> None:
        self._request = request
        self._response = response
        self._wake = wake
        self._loop = asyncio.get_running_loop()
        self._wrote_at = self._loop.time()
        self._timer = self._loop.call_later(KEEP_ALIVE_S, self._check_silence)
        self._is_keep_alive_due = False

    async def write(self, text: str) -> None:
        """Writes formatted events. An empty text writes a keep-alive comment if one is due, and otherwise nothing."""
        if text or self._is_keep_alive_due:
            self._is_keep_alive_due = False
            await self._response.write((text or ": keep-alive\n\n").encode())
            self._wrote_at = self._loop.time()

    def drop_client(self) -> None:
        if self._request.transport is not None:
            self._request.transport.abort()

    def close(self) -> None:
        self._timer.cancel()

    def _check_silence(self) -> None:
        silent_s = self._loop.time() - self._wrote_at
        if silent_s >= KEEP_ALIVE_S:
            self._is_keep_alive_due = True
            self._wake()
        self._timer = self._loop.call_later(KEEP_ALIVE_S - silent_s % KEEP_ALIVE_S, self._check_silence)
