"""The routes that describe the router and its cluster. With several workers, each route answers for all of them."""

import asyncio
import time

from aiohttp import web

from pd.config import capabilities
from pd.runtime.http import client_id_of
from pd.runtime.metrics import CallbackCollector, metrics_response
from router.api.worker_reports import WorkerReports
from router.monitor.monitor import Monitor
from router.monitor.page import serve_page
from router.monitor.reports import (
    MetricReport,
    RecentReport,
    StatusReport,
    best_informed,
    merge_metrics,
    merge_recent,
    merge_status,
)
from router.text.model import ModelTokenizer


class StatusRoutes:
    """The route handlers. `control` is the address at which nodes join this worker."""

    def __init__(self, model: ModelTokenizer, monitor: Monitor, control: str, reports: WorkerReports) -> None:
        self._model = model
        self._monitor = monitor
        self._num_workers = reports.num_workers
        self._gather_health = reports.add("health", bool, lambda client: monitor.has_decode_node)
        self._gather_status = reports.add("status", StatusReport, lambda client: monitor.status(control))
        self._gather_metrics = reports.add("metrics", list[MetricReport], lambda client: monitor.metrics())
        self._gather_recent = reports.add(
            "recent", RecentReport, lambda client: monitor.recent(time.monotonic(), client)
        )

    def route_table(self) -> list[web.RouteDef]:
        return [
            web.get("/", serve_page),
            web.get("/overview", self._overview),
            web.get("/metrics", self._metrics),
            web.get("/health", self._health),
            web.get("/capabilities", self._capabilities),
            web.get("/pool_status", self._pool_status),
        ]

    async def any_worker_has_decode_node(self) -> bool:
        return self._monitor.has_decode_node or any((await self._gather_health(b"")).values())

    async def _health(self, request: web.Request) -> web.Response:
        if await self.any_worker_has_decode_node():
            return web.json_response({"status": "ok"})
        return web.json_response({"status": "no decode node"}, status=503)

    async def _capabilities(self, request: web.Request) -> web.Response:
        model = self._model
        status = best_informed((await self._gather_status(b"")).values())
        from_nodes = status.capabilities & set(capabilities.NODE_CAPABILITIES)
        from_router = dict.fromkeys(capabilities.ROUTER_CAPABILITIES, True) | {
            "chat": model.can_chat,
            "tools": model.tool_format is not None,
            "tool_choice": model.can_chat and "grammar" in from_nodes,
            "reasoning": model.can_chat and model.supports_reasoning,
        }
        present = from_nodes | {name for name, has in from_router.items() if has and status.load.decode.nodes}
        return web.json_response(capabilities.describe(model.config.model_type, capabilities.ENGINE, present))

    async def _pool_status(self, request: web.Request) -> web.Response:
        status = merge_status(await self._gather_status(b""), self._num_workers)
        return web.json_response({"model": self._model.name} | status)

    async def _overview(self, request: web.Request) -> web.Response:
        """Serves the data of the status page. This route is not a public interface."""
        client = client_id_of(request)
        statuses, recents = await asyncio.gather(self._gather_status(client), self._gather_recent(client))
        overview = merge_status(statuses, self._num_workers) | merge_recent(recents, time.monotonic())
        return web.json_response({"model": self._model.name} | overview)

    async def _metrics(self, request: web.Request) -> web.Response:
        metrics = merge_metrics(await self._gather_metrics(b""), self._num_workers)
        return metrics_response(CallbackCollector(lambda: metrics))
