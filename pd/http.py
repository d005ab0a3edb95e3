"""Starts a service's HTTP server."""

import asyncio
import contextlib
import errno
import hmac
import os
import socket
import ssl
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from pd.errors import StartupError

OPEN_ROUTES = ("/", "/health", "/live", "/metrics")


class Server:
    """A handler is cancelled when its client hangs up."""

    def __init__(self, app: web.Application) -> None:
        self.url = ""
        self._scheme, self._port = "http", 0
        self._is_stopping = False
        self._handlers: set[asyncio.Task[Any]] = set()
        app.router.add_get("/live", _live)
        app.middlewares.insert(0, self._keep_count)
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True)

    async def listen(self, host: str, port: int, port_flag: str, tls: ssl.SSLContext | None = None) -> None:
        await self._runner.setup()
        try:
            server = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError as error:
            raise cannot_listen(host, port, error, port_flag) from error
        await web.SockSite(self._runner, server, backlog=1024, ssl_context=tls).start()

        self._scheme, self._port = "https" if tls else "http", server.getsockname()[1]
        self.url = self.url_at({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host))

    def url_at(self, host: str) -> str:
        return f"{self._scheme}://{f'[{host}]' if ':' in host else host}:{self._port}"

    async def stop(self, wait_s: float) -> None:
        """Takes no more connections, and waits for the requests in hand. aiohttp alone would stop reading bodies."""
        self._is_stopping = True
        for site in self._runner.sites:
            await site.stop()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(wait_s):
                while self._handlers:
                    await asyncio.wait(self._handlers)

    @web.middleware
    async def _keep_count(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        task = asyncio.current_task()  # It goes on to write the reply.
        assert task is not None
        self._handlers.add(task)
        task.add_done_callback(self._handlers.discard)
        response = await handler(request)
        if self._is_stopping:
            response.force_close()
        return response


def require_key(keys: tuple[str, ...]) -> Middleware:
    wanted = [key.encode() for key in keys]

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        given = key.strip().encode(errors="replace") if scheme.lower() == "bearer" else b""
        if wanted and request.path not in OPEN_ROUTES and not any(hmac.compare_digest(given, each) for each in wanted):
            raise web.HTTPUnauthorized(headers={"WWW-Authenticate": "Bearer"})
        return await handler(request)

    return check


def cannot_listen(host: str, port: int, error: OSError, flag: str) -> StartupError:
    if error.errno == errno.EADDRINUSE:
        return StartupError(f"port {port} on {host} is already in use; choose another with {flag}")
    cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
    return StartupError(f"cannot listen on {host} port {port}: {cause}")


async def _live(request: web.Request) -> web.Response:
    return web.json_response({"status": "live"})
