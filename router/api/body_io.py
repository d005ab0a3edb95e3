"""Reads request bodies and writes non-streaming replies, with deadlines and with a bound on their total memory.

Each upload or reply is charged for the bytes that the router holds for it. When the total passes its bound, the oldest
large ones are dropped first. So a stalled client is dropped in favour of later ones, and nothing waits for room.
Replies may exceed their bound for a while, since none is dropped within REPLY_GRACE_S.
"""

import asyncio
import itertools
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from aiohttp import web

from router.errors import RequestError, overloaded
from router.limits.memory import MallocTrimmer

MAX_BODY_BYTES = 8 * 2**20
"""The largest body. For a compressed one, the limit applies both before and after decompression."""

MAX_UPLOADS_BYTES = 64 * 2**20
UPLOAD_SILENCE_S = 20.0
UPLOAD_TIMEOUT_S = 300.0

MAX_UNREAD_BYTES = 64 * 2**20
REPLY_GRACE_S = 2.0
"""A reply that is younger than this is never dropped, since generating it again costs more than resending a body."""

_SLICE_BYTES = 64 * 2**10
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


class _PendingBody:
    """One upload or reply in progress. It runs under `timeout`, which also ends it if it is dropped."""

    def __init__(self) -> None:
        self.began_at = _now()
        self.size = 0
        self.is_dropped = False
        self.timeout = asyncio.timeout(None)

    def set_deadline(self, deadline: float) -> None:
        if not self.is_dropped and not self.timeout.expired():
            self.timeout.reschedule(deadline)

    def drop(self) -> None:
        self.set_deadline(_now())
        self.is_dropped = True


class _BodyBudget:
    """Bounds the total bytes of the uploads, or of the replies, that are in progress."""

    def __init__(self, limit: int, grace_s: float, trimmer: MallocTrimmer) -> None:
        self._limit = limit
        self._grace_s = grace_s
        self._trimmer = trimmer
        self._pending: dict[_PendingBody, None] = {}  # oldest first
        self._total = 0

    @contextmanager
    def track(self) -> Iterator[_PendingBody]:
        pending = _PendingBody()
        self._pending[pending] = None
        try:
            yield pending
        finally:
            self._remove(pending)
            if pending.size > _SLICE_BYTES:
                self._trimmer.trim_soon()

    def charge(self, pending: _PendingBody, size: int) -> None:
        """Adds to a body's size, and drops the oldest bodies, large ones first, while the total is over the limit.

        It stops at a body that is still within its grace period, so the total may stay over the limit.
        """
        if pending.is_dropped:
            return
        pending.size += size
        self._total += size
        while self._total > self._limit:
            large = (each for each in self._pending if each.size > _SLICE_BYTES)
            oldest = next(itertools.chain(large, self._pending))
            if _now() - oldest.began_at < self._grace_s:
                break
            self._remove(oldest)
            oldest.drop()

    def _remove(self, pending: _PendingBody) -> None:
        if pending in self._pending:
            del self._pending[pending]
            self._total -= pending.size


class BodyIO:
    """Reads and writes the HTTP bodies of all requests."""

    def __init__(self, trimmer: MallocTrimmer) -> None:
        self._uploads = _BodyBudget(MAX_UPLOADS_BYTES, 0.0, trimmer)
        self._replies = _BodyBudget(MAX_UNREAD_BYTES, REPLY_GRACE_S, trimmer)

    async def read_body(self, request: web.Request) -> bytes:
        """Returns the body, decompressed. The application must have aiohttp's own decompression turned off."""
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise _too_large()
        encoding = request.headers.get("Content-Encoding", "identity").lower()
        if encoding not in ("identity", "gzip", "deflate"):
            raise RequestError(415, f"the Content-Encoding is {encoding!a:.80}, but it should be gzip, deflate or none")
        if encoding == "identity" and request.content.is_eof():
            return request.content.read_nowait()

        with self._uploads.track() as upload:
            try:
                async with upload.timeout:
                    body = await self._receive(request, upload)
                    return body if encoding == "identity" else await self._decompress(upload, body)
            except TimeoutError:
                if upload.is_dropped:
                    cause = f"unfinished uploads fill their {MAX_UPLOADS_BYTES >> 20} MiB, and this one was the oldest"
                    raise overloaded(cause) from None
                limits = f"{UPLOAD_TIMEOUT_S:g} s in all, and pause for {UPLOAD_SILENCE_S:g} s"
                raise RequestError(408, f"the body stopped after {upload.size:,} bytes; it may take {limits}") from None

    async def send_json(self, request: web.Request, reply: bytes) -> web.StreamResponse:
        """Sends a JSON reply. A large one is written in slices, so that the transport never holds a copy of it."""
        if len(reply) <= _SLICE_BYTES:
            return web.Response(body=reply, content_type="application/json", charset="utf-8")

        response = web.StreamResponse(headers={"Content-Type": "application/json; charset=utf-8"})
        response.content_length = len(reply)
        with self._replies.track() as pending:
            try:
                async with pending.timeout:
                    self._replies.charge(pending, len(reply))
                    await response.prepare(request)
                    for start in range(0, len(reply), _SLICE_BYTES):
                        await response.write(reply[start : start + _SLICE_BYTES])
            except (ConnectionError, TimeoutError):
                if request.transport is not None:
                    request.transport.abort()
        return response

    async def _receive(self, request: web.Request, upload: _PendingBody) -> bytes:
        body = bytearray()
        while not request.content.at_eof():
            upload.set_deadline(min(_now() + UPLOAD_SILENCE_S, upload.began_at + UPLOAD_TIMEOUT_S))
            self._append(upload, body, await request.content.readany())
        return bytes(body)

    async def _decompress(self, upload: _PendingBody, packed: bytes) -> bytes:
        body = bytearray()
        decompressor = zlib.decompressobj(_GZIP_OR_ZLIB)
        try:
            for start in range(0, len(packed), _SLICE_BYTES):
                rest = packed[start : start + _SLICE_BYTES]
                while rest and not decompressor.eof:
                    self._append(upload, body, decompressor.decompress(rest, 4 * _SLICE_BYTES))
                    rest = decompressor.unconsumed_tail
                    await asyncio.sleep(0)  # Other requests can run meanwhile.
        except zlib.error as error:
            raise RequestError(400, f"the body does not match its Content-Encoding: {error}") from None
        if not decompressor.eof:
            raise RequestError(400, "the body does not match its Content-Encoding: it ends too early")
        return bytes(body)

    def _append(self, upload: _PendingBody, body: bytearray, chunk: bytes) -> None:
        if len(body) + len(chunk) > MAX_BODY_BYTES:
            raise _too_large()
        body.extend(chunk)
        self._uploads.charge(upload, len(chunk))


def _now() -> float:
    return asyncio.get_running_loop().time()


def _too_large() -> RequestError:
    return RequestError(413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB")
