"""The router's process: it builds all the parts, runs the HTTP server and the control socket, and serves the status."""

import asyncio
import contextlib
import logging
import signal
import ssl
import sys
import time
from typing import NoReturn

from aiohttp import web

from pd.checkpoint.files import ModelFiles
from pd.config import capabilities
from pd.config.settings import RouterSettings
from pd.errors import StartupError
from pd.files import cache_directory
from pd.runtime.http import HttpServer, cannot_listen, client_id_of
from pd.runtime.metrics import CallbackCollector, metrics_response
from pd.runtime.process import StartupEvent, StartupReporter, tune_gc
from pd.runtime.secret import load_secrets
from router.api.middleware import make_app
from router.api.openai.openapi import openapi_document
from router.api.openai.routes import OpenAiRoutes
from router.cluster.control_plane import HEARTBEAT_INTERVAL_S, ControlPlane
from router.errors import stopping
from router.generation.generation import GenerationService, PromptCompressor
from router.generation.input_processor import InputProcessor, SamplingDefaults, load_defaults
from router.limits.memory import tune_malloc
from router.monitor.monitor import Monitor
from router.monitor.page import serve_page
from router.text.model import ModelTokenizer
from wire.control import ControlServer

BUSY_TICK_S = 0.05
DISCONNECT_DELAY_S = 0.02
"""The pause after ZeroMQ reports a closed connection, which it does a moment before sending to it fails."""

SHUTDOWN_FLUSH_S = 1.0
MAX_CONNECTIONS = 16_384
GIL_SWITCH_S = 0.0005
"""While a worker thread runs Python, the event loop waits this long for the GIL after each system call. Python's
default is 5 ms."""

log = logging.getLogger(__name__)


class RouterService:
    """Connects the control plane, which does no I/O, to the sockets and the clock."""

    def __init__(
        self, settings: RouterSettings, model: ModelTokenizer, defaults: SamplingDefaults, secret: str
    ) -> None:
        try:
            self.control = ControlServer(settings.cluster_host, settings.control_port, secret)
        except OSError as error:
            raise cannot_listen(settings.cluster_host, settings.control_port, error, "--control-port") from error
        self._model = model
        self._control_plane = ControlPlane(settings, model.config.digest(), self.control.send)
        self._monitor = Monitor(self._control_plane, time.monotonic())
        self._wake = asyncio.Event()

        input_processor = InputProcessor(model, defaults)
        compressor = PromptCompressor(self._control_plane.compression, settings.queue_timeout)
        generation_service = GenerationService(
            compressor, model.vocabulary, self._control_plane.dispatcher, self._monitor, self._wake
        )
        self.app = make_app(settings, self._monitor.on_rejection)
        self.app.add_routes(OpenAiRoutes(settings, model, input_processor, generation_service).route_table())
        self.app.add_routes(
            [
                web.get("/", serve_page),
                web.get("/overview", self._overview),
                web.get("/metrics", self._metrics),
                web.get("/health", self._health),
                web.get("/capabilities", self._capabilities),
                web.get("/pool_status", self._pool_status),
                web.get("/openapi.json", self._openapi),
            ]
        )

    async def run(self, server: HttpServer, drain_timeout_s: float) -> None:
        """Serves until SIGTERM, and then until the open requests have ended or the drain timeout has passed."""
        loop = asyncio.get_running_loop()
        terminated = asyncio.Event()
        loop.add_signal_handler(signal.SIGTERM, terminated.set)
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(job) for job in (self._listen(), self._tick(), self._watch_disconnects())]
            await terminated.wait()
            log.info("stopping, once the requests in hand have ended")
            for dispatcher in (self._control_plane.compression, self._control_plane.dispatcher):
                loop.call_later(drain_timeout_s, dispatcher.fail_all, stopping())
            await server.stop(drain_timeout_s + SHUTDOWN_FLUSH_S)
            for task in tasks:
                task.cancel()
        self.control.close(SHUTDOWN_FLUSH_S)

    async def _listen(self) -> None:
        async for peer, message in self.control.receive():
            self._control_plane.receive(peer, message, time.monotonic())

    async def _watch_disconnects(self) -> NoReturn:
        """Finds a crashed node as soon as its connection closes, without waiting for the next heartbeat."""
        while True:
            await self.control.peer_disconnected.wait()
            self.control.peer_disconnected.clear()
            await asyncio.sleep(DISCONNECT_DELAY_S)
            self._control_plane.send_heartbeats_now(time.monotonic())

    async def _tick(self) -> NoReturn:
        """Ticks the control plane: often while there are requests, and otherwise once in each heartbeat interval."""
        while True:
            self._control_plane.tick(time.monotonic())
            self._monitor.tick(time.monotonic())
            if not self._control_plane.dispatcher.is_idle:
                await asyncio.sleep(BUSY_TICK_S)
                continue
            self._wake.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_INTERVAL_S):
                    await self._wake.wait()

    async def _health(self, request: web.Request) -> web.Response:
        if self._control_plane.registry.ready("decode"):
            return web.json_response({"status": "ok"})
        return web.json_response({"status": "no decode node"}, status=503)

    async def _capabilities(self, request: web.Request) -> web.Response:
        model = self._model
        registry = self._control_plane.registry
        from_nodes = registry.capabilities() & set(capabilities.NODE_CAPABILITIES)
        from_router = dict.fromkeys(capabilities.ROUTER_CAPABILITIES, True) | {
            "chat": model.can_chat,
            "tools": model.tool_format is not None,
            "tool_choice": model.can_chat and "grammar" in from_nodes,
            "reasoning": model.can_chat and model.supports_reasoning,
        }
        present = from_nodes | {name for name, has in from_router.items() if has and registry.ready("decode")}
        return web.json_response(capabilities.describe(model.config.model_type, capabilities.ENGINE, present))

    async def _openapi(self, request: web.Request) -> web.Response:
        return web.json_response(await asyncio.to_thread(openapi_document))

    async def _pool_status(self, request: web.Request) -> web.Response:
        return web.json_response({"model": self._model.name, "control": self.control.address} | self._monitor.status())

    async def _overview(self, request: web.Request) -> web.Response:
        """Serves the data of the status page. This route is not a public interface."""
        recent = self._monitor.recent(time.monotonic(), client_id_of(request))
        return web.json_response({"model": self._model.name} | self._monitor.status() | recent)

    async def _metrics(self, request: web.Request) -> web.Response:
        return metrics_response(CallbackCollector(self._monitor.collect_metrics))


def _tls_context(settings: RouterSettings) -> ssl.SSLContext | None:
    if settings.ssl_certfile is None:
        if settings.ssl_keyfile is not None:
            raise StartupError("--ssl-keyfile needs --ssl-certfile")
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, password="")
    except OSError as error:
        files = " and ".join(str(path) for path in (settings.ssl_certfile, settings.ssl_keyfile) if path)
        raise StartupError(
            f"{files} should hold a PEM certificate and its unencrypted key: {error.strerror}"
        ) from error
    return context


async def run_router(settings: RouterSettings, report: StartupReporter) -> None:
    """Loads the tokenizer, starts the servers, reports that the router is ready, and serves until it is stopped."""
    secret, *_ = load_secrets(settings, [settings.cluster_host])  # A CURVE server can use only one secret.
    files = ModelFiles(settings.model, cache_directory(settings.cache_dir), settings.revision)
    model = ModelTokenizer(files, settings)
    service = RouterService(settings, model, load_defaults(settings, files), secret)
    server = HttpServer(service.app, MAX_CONNECTIONS)
    tune_gc()
    sys.setswitchinterval(GIL_SWITCH_S)
    tune_malloc()
    await server.listen(settings.host, settings.port, "--port", _tls_context(settings))
    control = service.control.address
    message = f"listening on {server.url_at(settings.host)}; nodes join at {control}"
    report(StartupEvent("ready", message, url=server.url, control=control))
    await service.run(server, settings.drain_timeout)
