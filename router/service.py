"""The router's process: it builds all the parts, and runs the HTTP server and the control socket."""

import asyncio
import contextlib
import logging
import signal
import socket
import ssl
import sys
import time
from typing import NoReturn

from pd.checkpoint.files import ModelFiles
from pd.config.settings import RouterSettings
from pd.errors import StartupError
from pd.files import cache_directory
from pd.runtime.http import HttpServer, cannot_listen
from pd.runtime.process import StartupEvent, StartupReporter, tune_gc
from pd.runtime.router_workers import REPORT_HOST, WorkerContext, supervise_workers
from pd.runtime.secret import load_secrets
from router.api.middleware import make_app
from router.api.openai.routes import OpenAiRoutes
from router.api.status import StatusRoutes
from router.api.worker_reports import WorkerReports
from router.cluster.control_plane import HEARTBEAT_INTERVAL_S, ControlPlane
from router.errors import stopping
from router.generation.generation import GenerationService, PromptCompressor
from router.generation.input_processor import InputProcessor, SamplingDefaults, load_defaults
from router.limits.memory import tune_malloc
from router.monitor.monitor import Monitor
from router.text.model import ModelTokenizer
from wire.control import ControlServer
from wire.messages import Hello
from wire.router_workers import RouterWorkers

BUSY_TICK_S = 0.05
DISCONNECT_DELAY_S = 0.02
"""The pause after ZeroMQ reports a closed connection, which it does a moment before sending to it fails."""

SHUTDOWN_FLUSH_S = 1.0
MAX_CONNECTIONS = 16_384
MAX_REPORT_CONNECTIONS = 256
GIL_SWITCH_S = 0.0005
"""While a worker thread runs Python, the event loop waits this long for the GIL after each system call. Python's
default is 5 ms."""

log = logging.getLogger(__name__)


class RouterService:
    """Connects the control plane, which does no I/O, to the sockets and the clock."""

    def __init__(
        self,
        settings: RouterSettings,
        model: ModelTokenizer,
        defaults: SamplingDefaults,
        secret: str,
        worker: WorkerContext | None,
    ) -> None:
        try:
            self.control = ControlServer(settings.cluster_host, settings.control_port, secret)
        except OSError as error:
            raise cannot_listen(settings.cluster_host, settings.control_port, error, "--control-port") from error
        self._workers = RouterWorkers(index=worker.index, count=settings.router_workers) if worker else None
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
        self.reports = WorkerReports(worker)
        self._status = StatusRoutes(model, self._monitor, self.control.address, self.reports)
        self.app.add_routes(self._status.route_table())

    async def run(self, server: HttpServer, drain_timeout_s: float) -> None:
        """Serves until SIGTERM, and then until the open requests have ended or the drain timeout has passed."""
        loop = asyncio.get_running_loop()
        terminated = asyncio.Event()
        loop.add_signal_handler(signal.SIGTERM, terminated.set)
        jobs = [self._listen(), self._tick(), self._watch_disconnects()]
        if self._workers is not None:
            server.set_accepting(False)
            jobs += [self._announce_workers(self._workers), self._accept_while_useful(server)]
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(job) for job in jobs]
            await terminated.wait()
            log.info("stopping, once the requests in hand have ended")
            for dispatcher in (self._control_plane.compression, self._control_plane.dispatcher):
                loop.call_later(drain_timeout_s, dispatcher.fail_all, stopping())
            await server.stop(drain_timeout_s + SHUTDOWN_FLUSH_S)
            for task in tasks:
                task.cancel()
        self.control.close(SHUTDOWN_FLUSH_S)
        await self.reports.close()

    async def _listen(self) -> None:
        async for peer, message in self.control.receive():
            self._control_plane.receive(peer, message, time.monotonic())
            if self._workers is not None and isinstance(message, Hello) and peer in self._control_plane.registry.nodes:
                self.control.send(peer, self._workers)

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

    async def _announce_workers(self, workers: RouterWorkers) -> NoReturn:
        """Repeats to every node how many workers there are, since the answer to its Hello may have been lost."""
        while True:
            for peer in self._control_plane.registry.nodes:
                self.control.send(peer, workers)
            await asyncio.sleep(HEARTBEAT_INTERVAL_S)

    async def _accept_while_useful(self, server: HttpServer) -> NoReturn:
        """Leaves new connections to the other workers for as long as only they have a decode node."""
        while True:
            is_served_elsewhere = await self._status.any_worker_has_decode_node() and not self._monitor.has_decode_node
            server.set_accepting(not is_served_elsewhere)
            await asyncio.sleep(HEARTBEAT_INTERVAL_S)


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


async def run_router(settings: RouterSettings, report: StartupReporter, worker: WorkerContext | None) -> None:
    """Loads the tokenizer, starts the servers, reports that the router is ready, and serves until it is stopped.

    With --router-workers, this process only supervises the workers, each of which comes here with its context.
    """
    if settings.router_workers > 1 and worker is None:
        supervise_workers(settings, report)
        return

    secret, *_ = load_secrets(settings, [settings.cluster_host])  # A CURVE server can use only one secret.
    files = ModelFiles(settings.model, cache_directory(settings.cache_dir), settings.revision)
    model = ModelTokenizer(files, settings)
    service = RouterService(settings, model, load_defaults(settings, files), secret, worker)
    server = HttpServer(service.app, MAX_CONNECTIONS)
    tune_gc()
    sys.setswitchinterval(GIL_SWITCH_S)
    tune_malloc()
    if worker is None:
        await server.listen(settings.host, settings.port, "--port", _tls_context(settings))
    else:
        report_server = HttpServer(service.reports.app, MAX_REPORT_CONNECTIONS)
        await report_server.serve(socket.socket(fileno=worker.report_descriptor), REPORT_HOST)
        await server.serve(socket.socket(fileno=worker.http_descriptor), settings.host, _tls_context(settings))
    control = service.control.address
    message = f"listening on {server.url_at(settings.host)}; nodes join at {control}"
    report(StartupEvent("ready", message, url=server.url, control=control))
    await service.run(server, settings.drain_timeout)
