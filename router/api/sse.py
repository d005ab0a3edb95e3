"""Writes server-sent events, and keeps a silent stream alive with comments."""

import asyncio
import time
from collections.abc import Callable

from aiohttp import hdrs, web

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
        self._wrote_at = time.monotonic()
        self._timer = self._loop.call_later(KEEP_ALIVE_S, self._check_silence)
        self._is_keep_alive_due = False
        self._protocol = request.protocol
        self._is_chunked = False

    async def prepare(self) -> None:
        """Sends the response's headers."""
        await self._response.prepare(self._request)
        self._is_chunked = hdrs.TRANSFER_ENCODING in self._response.headers  # HTTP/1.0 has no chunks.

    def can_write_now(self) -> bool:
        """Returns True if the client is connected, and the kernel has taken all that was written so far."""
        transport = self._protocol.transport
        return transport is not None and not transport.is_closing() and not self._protocol.writing_paused

    def write_now(self, text: str) -> None:
        """Writes formatted events straight to the transport, which needs no task. `can_write_now` must be True."""
        assert self._protocol.transport is not None
        if text:  # An empty chunk would end the response.
            data = text.encode()
            self._protocol.transport.write(b"%x\r\n%b\r\n" % (len(data), data) if self._is_chunked else data)
            self._wrote_at = time.monotonic()

    async def write(self, text: str) -> None:
        """Writes formatted events. An empty text writes a keep-alive comment if one is due, and otherwise nothing."""
        if text or self._is_keep_alive_due:
            self._is_keep_alive_due = False
            await self._response.write((text or ": keep-alive\n\n").encode())
            self._wrote_at = time.monotonic()

    def drop_client(self) -> None:
        if self._request.transport is not None:
            self._request.transport.abort()

    def close(self) -> None:
        self._timer.cancel()

    def _check_silence(self) -> None:
        silent_s = time.monotonic() - self._wrote_at
        if silent_s >= KEEP_ALIVE_S:
            self._is_keep_alive_due = True
            self._wake()
        self._timer = self._loop.call_later(KEEP_ALIVE_S - silent_s % KEEP_ALIVE_S, self._check_silence)
