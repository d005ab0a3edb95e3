"""Runs a service's HTTP server, and checks API keys."""

import asyncio
import contextlib
import errno
import hashlib
import hmac
import logging
import os
import socket
import ssl
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler, Middleware

from pd.errors import StartupError
from pd.runtime.connections import HttpConnection, HttpListener, connection_cap

OPEN_ROUTES = ("/", "/health", "/live", "/metrics")
"""These routes need no API key."""

LISTEN_BACKLOG = 65_535
"""The kernel lowers it to net.core.somaxconn. A client that finds the backlog full tries again only a second later."""

_CLIENT_ID = web.RequestKey("client", bytes)


def _is_server_error(record: logging.LogRecord) -> bool:
    """False for a log record about malformed HTTP. Its client gets a 400, and must not fill the log with tracebacks."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError))


log = logging.getLogger(__name__)
log.addFilter(_is_server_error)


class HttpServer:
    """Serves an aiohttp application within the cap and the deadlines of `pd.runtime.connections`, and adds /live to it.

    A handler is cancelled when its client hangs up.
    """

    def __init__(self, app: web.Application, max_connections: int) -> None:
        self._max_connections = max_connections
        self._listener: HttpListener | None = None
        self.url = ""
        self._scheme = "http"
        self._port = 0
        self._is_stopping = False
        self._handlers: set[asyncio.Task[Any]] = set()
        app.router.add_get("/live", _live)
        app.middlewares.insert(0, self._track_request)
        self._runner = web.AppRunner(app, access_log=None, logger=log, handler_cancellation=True)

    async def listen(self, host: str, port: int, port_flag: str, tls: ssl.SSLContext | None = None) -> None:
        """Starts serving, and sets `url`. If the port is taken, the StartupError names `port_flag`."""
        await self.serve(open_port(host, port, port_flag), host, tls)

    async def serve(self, server: socket.socket, host: str, tls: ssl.SSLContext | None = None) -> None:
        """Starts serving on a socket that listens on `host` already, and sets `url`."""
        await self._runner.setup()
        assert self._runner.server is not None
        self._listener = HttpListener(server, self._runner.server, tls, connection_cap(self._max_connections))

        self._scheme = "https" if tls else "http"
        self._port = server.getsockname()[1]
        self.url = self.url_at({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host))

    def set_accepting(self, is_accepting: bool) -> None:
        """Stops or resumes accepting connections, which leaves them to other processes that share the socket."""
        assert self._listener is not None
        self._listener.set_accepting(is_accepting)

    def url_at(self, host: str) -> str:
        """Returns this server's URL for clients that know it by another address."""
        return f"{self._scheme}://{f'[{host}]' if ':' in host else host}:{self._port}"

    async def stop(self, wait_s: float) -> None:
        """Stops accepting connections, and waits up to `wait_s` for the requests in progress.

        aiohttp's own shutdown would stop reading their bodies.
        """
        self._is_stopping = True
        if self._listener is not None:
            self._listener.close()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(wait_s):
                while self._handlers:
                    await asyncio.wait(self._handlers)

    @web.middleware
    async def _track_request(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Marks the request's connection as busy until its reply is written.

        The connection is closed after the reply if the server is stopping, is not accepting, or is near its cap.
        """
        task = asyncio.current_task()  # It goes on to write the reply.
        assert task is not None
        self._handlers.add(task)
        task.add_done_callback(self._handlers.discard)
        connection = _connection_of(request)
        if connection is not None:
            connection.begin_request(request.content)
            task.add_done_callback(lambda _: connection.end_request())

        response = await handler(request)
        if self._is_stopping or (connection is not None and not connection.listener.keeps_connections):
            response.force_close()
        return response


def is_overloaded(request: web.Request) -> bool:
    """True if the server has no connection to spare for a request that may take long."""
    connection = _connection_of(request)
    return connection is not None and connection.listener.is_overloaded


def require_key(keys: tuple[str, ...]) -> Middleware:
    """Returns middleware that demands one of these bearer keys, if there are any, on all but OPEN_ROUTES."""
    wanted = [_key_digest(key) for key in keys]

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        if wanted and request.path not in OPEN_ROUTES:
            scheme, _, key = request.headers.get("Authorization", "").partition(" ")
            given = _key_digest(key.strip() if scheme.lower() == "bearer" else "")
            if not any(hmac.compare_digest(given, each) for each in wanted):
                raise web.HTTPUnauthorized(headers={"WWW-Authenticate": "Bearer"})
            request[_CLIENT_ID] = given
        return await handler(request)

    return check


def client_id_of(request: web.Request) -> bytes:
    """Returns a digest of the request's API key, the same on every router. It is empty if no key is required."""
    client: bytes = request.get(_CLIENT_ID, b"")
    return client


def open_port(host: str, port: int, port_flag: str) -> socket.socket:
    """Returns a listening socket for an HTTP server. If the port is taken, the StartupError names `port_flag`."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=LISTEN_BACKLOG)
    except OSError as error:
        raise cannot_listen(host, port, error, port_flag) from error


def cannot_listen(host: str, port: int, error: OSError, flag: str) -> StartupError:
    """Turns a failure to bind into an error for the user. `flag` is the one that sets the port."""
    if error.errno == errno.EADDRINUSE:
        return StartupError(f"port {port} on {host} is already in use; choose another with {flag}")
    cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
    return StartupError(f"cannot listen on {host} port {port}: {cause}")


def _key_digest(key: str) -> bytes:
    return hashlib.sha256(b"pd api key:" + key.encode(errors="replace")).digest()


def _connection_of(request: web.Request) -> HttpConnection | None:
    protocol = request.transport.get_protocol() if request.transport is not None else None
    return protocol if isinstance(protocol, HttpConnection) else None


async def _live(request: web.Request) -> web.Response:
    return web.json_response({"status": "live"})
