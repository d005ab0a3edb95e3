"""The router's process: its two servers, its clock, and the status routes."""

import asyncio
import contextlib
import time
from typing import NoReturn

from aiohttp import web

from pd import capabilities
from pd.checkpoint.files import ModelFiles
from pd.config import CLUSTER_HOST, RouterSettings
from pd.folders import cache_folder
from pd.http import cannot_listen, listen
from pd.process import Report, Reporter
from router.cluster import ROSTER_S, Cluster
from router.generation import Generator
from router.openai.routes import MAX_BODY_BYTES, OpenAiRoutes, envelope_errors
from router.text.model import TextModel
from wire.control import ControlServer

BUSY_TICK_S = 0.05


class RouterService:
    def __init__(self, settings: RouterSettings, model: TextModel) -> None:
        try:
            self.control = ControlServer(CLUSTER_HOST, settings.control_port)
        except OSError as error:
            raise cannot_listen(CLUSTER_HOST, settings.control_port, error, "--control-port") from error
        self._model = model
        self._cluster = Cluster(settings, model.config.digest(), self.control.send)
        self._wake = asyncio.Event()

        api = OpenAiRoutes(model, Generator(model, self._cluster.dispatcher, self._wake))
        self.app = web.Application(middlewares=[envelope_errors], client_max_size=MAX_BODY_BYTES)
        self.app.add_routes(
            [
                web.post("/v1/chat/completions", api.chat),
                web.post("/v1/completions", api.completion),
                web.get("/v1/models", api.models),
                web.get("/health", self._health),
                web.get("/capabilities", self._capabilities),
                web.get("/pool_status", self._pool_status),
            ]
        )

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._tick())
            async for peer, message in self.control.receive():
                self._cluster.receive(peer, message, time.monotonic())

    async def _tick(self) -> NoReturn:
        while True:
            self._cluster.tick(time.monotonic())
            if not self._cluster.dispatcher.is_idle:
                await asyncio.sleep(BUSY_TICK_S)
                continue
            self._wake.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(ROSTER_S):
                    await self._wake.wait()

    async def _health(self, request: web.Request) -> web.Response:
        if self._cluster.pools.ready("decode"):
            return web.json_response({"status": "ok"})
        return web.json_response({"status": "no decode node"}, status=503)

    async def _capabilities(self, request: web.Request) -> web.Response:
        present = self._cluster.pools.capabilities() - set(capabilities.NOT_BUILT)
        return web.json_response(capabilities.describe(self._model.config.model_type, capabilities.ENGINE, present))

    async def _pool_status(self, request: web.Request) -> web.Response:
        nodes, queued = self._cluster.pools.describe(), self._cluster.dispatcher.queued
        return web.json_response({"model": self._model.name, "nodes": nodes, "queued": queued})


async def run_router(settings: RouterSettings, report: Reporter) -> None:
    model = TextModel(ModelFiles(settings.model, cache_folder(settings.cache_dir)))
    service = RouterService(settings, model)
    url = await listen(service.app, settings.host, settings.port)
    control = service.control.address
    report(Report("ready", f"listening on {url}; nodes join at {control}", url=url, control=control))
    await service.run()
