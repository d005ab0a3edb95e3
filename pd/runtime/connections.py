"""Accepts an HTTP server's connections, and bounds their number and how long each may wait on its client.

A connection is either busy, while the server owes it a reply, or waiting on its client: for a TLS handshake, for a
request's headers or body, or to read what was sent. Every wait has a deadline here, except the wait for a body, which
the handler that reads it must bound. At the cap, the connections that have waited longest are closed to make room for
new ones. Some slots are kept for health checks and refusals, so the handler of a long request must check
`is_overloaded` and refuse it.
"""

import asyncio
import errno
import itertools
import logging
import math
import resource
import socket
import ssl
import time
from collections import OrderedDict
from collections.abc import Callable

from aiohttp import StreamReader

HEADERS_TIMEOUT_S = 20.0
"""The time for a request's headers, from their first byte. On a new connection it covers the TLS handshake too."""

KEEP_ALIVE_TIMEOUT_S = 75.0
"""The time between requests. It is longer than the minute for which most proxies keep a connection."""

UNREAD_TIMEOUT_S = 600.0
"""The time for which a client may read none of its reply."""

MAX_HEADERS_BYTES = 64 * 2**10
"""A connection whose unfinished headers exceed this size is closed after SWEEP_INTERVAL_S, not HEADERS_TIMEOUT_S."""

GRACE_S = 0.5
"""A connection must have waited this long before it can be evicted, so that a new one can send its request."""

SWEEP_INTERVAL_S = 1.0
WARNING_INTERVAL_S = 600.0

_ACCEPT_BATCH = 64  # Streaming replies make progress between the batches of a burst.
_EVICT_BATCH = 16
_ACCEPT_PAUSE_S = 0.02
_MAX_RESERVED_FILES = 1024
_OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)

log = logging.getLogger(__name__)


def connection_cap(wanted: int) -> int:
    """Returns the wanted cap, lowered to leave a quarter of the file descriptors (at most 1,024) for other work."""
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return min(wanted, files - min(files // 4, _MAX_RESERVED_FILES))


class HttpConnection(asyncio.Protocol):
    """One client's connection. It passes each event on to aiohttp's protocol, and tracks who is waiting for whom."""

    def __init__(self, listener: "HttpListener", http: asyncio.Protocol) -> None:
        self.listener = listener
        self.opening: asyncio.Task[None] | None = None
        self._http = http
        self._transport: asyncio.Transport | None = None
        self._body: StreamReader | None = None  # of the latest request
        self._requests = 0  # A pipelined request may begin before the end of the last is reported.
        self._is_write_paused = False
        self._header_bytes = 0
        self._deadline = time.monotonic() + HEADERS_TIMEOUT_S

    def begin_request(self, body: StreamReader) -> None:
        self._requests += 1
        self._body = body
        self._header_bytes = 0
        if not body.is_eof():
            body.on_eof(self._update)
        self._update()

    def end_request(self) -> None:
        self._requests -= 1
        self._update()

    def is_overdue(self, now: float, waited_s: float) -> bool:
        """True if the connection should be closed, having waited `waited_s` on its client."""
        return now >= self._deadline or (self._header_bytes > MAX_HEADERS_BYTES and waited_s >= SWEEP_INTERVAL_S)

    def abort(self) -> None:
        """Closes the connection at once, even in the middle of its TLS handshake."""
        self.listener.forget(self)
        if self._transport is not None:
            self._transport.abort()
        elif self.opening is not None:
            self.opening.cancel()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self._transport = transport
        self._http.connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.listener.forget(self)
        self._body = None
        self._http.connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if not self._requests and (self._body is None or self._body.is_eof()):
            if not self._header_bytes:
                self._deadline = min(self._deadline, time.monotonic() + HEADERS_TIMEOUT_S)
                self.listener.mark_waiting(self)
            self._header_bytes += len(data)
        self._http.data_received(data)

    def pause_writing(self) -> None:
        self._is_write_paused = True
        self._update()
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._is_write_paused = False
        self._update()
        self._http.resume_writing()

    def _update(self) -> None:
        """Marks the connection as busy, or as waiting on its client until the deadline for that kind of wait."""
        if self._is_write_paused:
            timeout_s = UNREAD_TIMEOUT_S
        elif not self._requests:
            timeout_s = KEEP_ALIVE_TIMEOUT_S
        elif self._body is not None and not self._body.is_eof():
            timeout_s = math.inf  # The handler that reads a body has its own deadline, and answers with a 408.
        else:
            self.listener.mark_busy(self)
            return
        self._deadline = time.monotonic() + timeout_s
        self.listener.mark_waiting(self)


class HttpListener:
    """Accepts connections up to a cap, and closes those that are overdue.

    It replaces asyncio's server, which accepts without a bound and spins when it runs out of files.
    """

    def __init__(
        self, server: socket.socket, make_protocol: Callable[[], asyncio.Protocol], tls: ssl.SSLContext | None, cap: int
    ) -> None:
        self.cap = cap
        self._max_busy = cap - max(1, cap // 8)
        self._server = server
        self._make_protocol = make_protocol
        self._tls = tls
        self._loop = asyncio.get_running_loop()
        self._open: set[HttpConnection] = set()
        self._waiting_since: OrderedDict[HttpConnection, float] = OrderedDict()  # longest first
        self._warned_at = -math.inf
        self._is_accepting = True

        server.setblocking(False)
        self._resume_accepting()
        self._loop.call_later(SWEEP_INTERVAL_S, self._sweep)

    @property
    def keeps_connections(self) -> bool:
        """True while a connection should be kept for a next request."""
        return self._is_accepting and len(self._open) <= self._max_busy

    @property
    def is_overloaded(self) -> bool:
        """True when busy connections have taken some of the slots that are kept for short requests."""
        return len(self._open) - len(self._waiting_since) > self._max_busy

    def close(self) -> None:
        """Accepts no more connections. Those that are open stay so."""
        self._loop.remove_reader(self._server)
        self._server.close()

    def set_accepting(self, is_accepting: bool) -> None:
        if is_accepting != self._is_accepting and not self._is_closed:
            self._is_accepting = is_accepting
            self._loop.remove_reader(self._server)
            self._resume_accepting()

    def mark_waiting(self, connection: HttpConnection) -> None:
        if connection in self._open:
            self._waiting_since[connection] = time.monotonic()
            self._waiting_since.move_to_end(connection)

    def mark_busy(self, connection: HttpConnection) -> None:
        self._waiting_since.pop(connection, None)

    def forget(self, connection: HttpConnection) -> None:
        self._open.discard(connection)
        self._waiting_since.pop(connection, None)

    @property
    def _is_closed(self) -> bool:
        return self._server.fileno() < 0

    def _accept(self) -> None:
        """Accepts a batch of connections, as far as the cap allows."""
        room = self.cap - len(self._open)
        if room <= 0:
            self._make_room(f"{self.cap:,} HTTP connections are open, which is the cap")
        for _ in range(min(room, _ACCEPT_BATCH)):
            try:
                client, _ = self._server.accept()
            except OSError as error:  # Usually there is just no other connection to accept.
                if error.errno in _OUT_OF_RESOURCES:
                    self._make_room(f"an HTTP connection cannot be accepted ({error.strerror})")
                return
            connection = HttpConnection(self, self._make_protocol())
            self._open.add(connection)
            self.mark_waiting(connection)
            connection.opening = self._loop.create_task(self._open_transport(connection, client))

    async def _open_transport(self, connection: HttpConnection, client: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(lambda: connection, client, ssl=self._tls)
        except OSError:  # A TLS handshake failed.
            self.forget(connection)
        finally:
            connection.opening = None

    def _make_room(self, cause: str) -> None:
        """Closes the connections that have waited longest, or pauses accepting if none has waited GRACE_S."""
        now = time.monotonic()
        if now - self._warned_at >= WARNING_INTERVAL_S:
            self._warned_at = now
            files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
            log.warning("%s, so idle ones are closed to make room; the limit on open files is %d", cause, files)

        longest = itertools.islice(self._waiting_since.items(), min(_EVICT_BATCH, self.cap - self._max_busy))
        evicted = [connection for connection, since in longest if now - since >= GRACE_S]
        for connection in evicted:
            connection.abort()
        if not evicted:
            self._loop.remove_reader(self._server)
            self._loop.call_later(_ACCEPT_PAUSE_S, self._resume_accepting)

    def _resume_accepting(self) -> None:
        if self._is_accepting and not self._is_closed:
            self._loop.add_reader(self._server, self._accept)

    def _sweep(self) -> None:
        """Closes overdue connections, and schedules itself again."""
        now = time.monotonic()
        overdue = [each for each, since in self._waiting_since.items() if each.is_overdue(now, now - since)]
        for connection in overdue:
            connection.abort()
        if self._open or not self._is_closed:
            self._loop.call_later(SWEEP_INTERVAL_S, self._sweep)
