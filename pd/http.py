"""Starts a service's HTTP server."""

import errno
import os
import socket
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from aiohttp import web

from pd.errors import StartupError


@dataclass(frozen=True)
class Server:
    url: str
    stop: Callable[[], Awaitable[None]]
    """Takes no more requests, and waits for those in hand."""


async def listen(app: web.Application, host: str, port: int, port_flag: str, stop_wait_s: float = 0) -> Server:
    """A handler is cancelled when its client hangs up."""
    app.router.add_get("/live", _live)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=stop_wait_s)
    await runner.setup()
    try:
        server = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise cannot_listen(host, port, error, port_flag) from error
    await web.SockSite(runner, server, backlog=1024).start()

    shown = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(host, f"[{host}]" if ":" in host else host)
    return Server(f"http://{shown}:{server.getsockname()[1]}", runner.cleanup)


def cannot_listen(host: str, port: int, error: OSError, flag: str) -> StartupError:
    if error.errno == errno.EADDRINUSE:
        return StartupError(f"port {port} on {host} is already in use; choose another with {flag}")
    cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
    return StartupError(f"cannot listen on {host} port {port}: {cause}")


async def _live(request: web.Request) -> web.Response:
    return web.json_response({"status": "live"})
