"""What rank 0 shows the outside, whichever engine it runs: its HTTP status routes, and its Hello to the routers."""

import os
import secrets
import socket
import time
from collections.abc import Iterable, Mapping, Set

from aiohttp import web
from prometheus_client import Metric

from pd.config import capabilities
from pd.config.settings import NodeSettings
from pd.distributed.channel import RankHandler
from pd.distributed.messages import Join
from pd.models.base import ModelConfig
from pd.node.addresses import advertised_host, router_addresses
from pd.node.metrics import read_metrics
from pd.node.role import NodeContext, NodeRole
from pd.node.routers import RouterConnections
from pd.node.service import EngineDriver, NodeService
from pd.runtime.http import HttpServer, require_key
from pd.runtime.metrics import make_registry, metrics_response
from pd.runtime.origins import reject_cross_site
from pd.runtime.process import StartupEvent, StartupReporter
from wire.kv.layout import LAYOUT_VERSION, Layout
from wire.messages import Hello, Role
from wire.transports.base import Binding

MAX_STATUS_CONNECTIONS = 256


class StatusRoutes:
    """Answers /health, /capabilities, /ranks, /metrics and the role's own routes.

    While the node is loading, all but /metrics answer 503.
    """

    def __init__(self, joins: Mapping[int, Join]) -> None:
        self.service: NodeService | None = None  # None until the node has loaded
        self._joins = joins
        self._registry = make_registry(self._read_metrics)

    async def handle(self, request: web.Request) -> web.Response:
        if request.path == "/metrics":
            return metrics_response(self._registry)
        if self.service is None:
            return web.json_response({"status": "loading"}, status=503)

        hello = self.service.hello
        name = request.match_info["name"]
        if name == "health":
            state = self.service.membership.health
            return web.json_response({"status": state}, status=200 if state == "ok" else 503)
        if name == "capabilities":
            return web.json_response(capabilities.describe(hello.profile, hello.engine, hello.capabilities))
        if name == "ranks":
            others = (self._joins[rank].model_dump(include={"rank", "host", "pid"}) for rank in sorted(self._joins))
            return web.json_response({"ranks": [{"rank": 0, "host": hello.host, "pid": hello.pid}, *others]})
        if route := self.service.role.routes().get(name):
            return web.json_response(route())
        raise web.HTTPNotFound

    def _read_metrics(self) -> Iterable[Metric]:
        if self.service is None:
            return ()
        return read_metrics(self.service.hello, self.service.role.stats(), len(self.service.membership.joined))


class NodeServer:
    """Owns a node's incarnation, its status server and its router connections.

    Start-up calls `listen` first. Once the engine has loaded, it calls `make_context`, `make_hello` and `serve`.
    """

    def __init__(
        self,
        role: Role,
        settings: NodeSettings,
        cluster_secrets: tuple[str, ...],
        report: StartupReporter,
        joins: Mapping[int, Join],
    ) -> None:
        """`joins` fills with the other ranks as they join, for /ranks."""
        self._role = role
        self._settings = settings
        self._report = report
        self._incarnation = secrets.token_hex(8)
        self.routers = RouterConnections(router_addresses(settings), self._incarnation, cluster_secrets)

        self._status = StatusRoutes(joins)
        middlewares = [reject_cross_site(settings, allowed_origins=None), require_key(settings.api_key)]
        app = web.Application(middlewares=middlewares, handler_args={"auto_decompress": False})
        app.router.add_get("/{name:(?!live$).+}", self._status.handle)
        self._http = HttpServer(app, MAX_STATUS_CONNECTIONS)

    async def listen(self) -> None:
        await self._http.listen(self._settings.host, self._settings.status_port, "--status-port")

    def report_progress(self, text: str) -> None:
        self._report(StartupEvent("progress", text))

    def make_context(self, binding: Binding, ranks: list[RankHandler]) -> NodeContext:
        return NodeContext(self._incarnation, binding, time.monotonic, self.routers.send, self._on_load_change, ranks)

    async def make_hello(
        self,
        role: NodeRole,
        config: ModelConfig,
        *,
        engine: str,
        fingerprint: str,
        arithmetic_id: str,
        layout: Layout,
        pages: int,
        max_requests: int,
        transports: tuple[str, ...],
        engine_capabilities: Set[str] = frozenset(),
        pages_offloaded: int = 0,
        compress_above: int | None = None,
        check_tokens: int = 0,
    ) -> Hello:
        """Returns the node's Hello: these facts about its engine, with the node's own name and addresses."""
        url = self._http.url_at(await advertised_host(self._settings.host, self._settings, self.routers))
        return Hello(
            layout_version=LAYOUT_VERSION,
            role=self._role,
            node=self._settings.node_id or f"{self._role}-{os.getpid()}",
            incarnation=self._incarnation,
            config_digest=config.digest(),
            fingerprint=fingerprint,
            arithmetic_id=arithmetic_id,
            profile=config.model_type,
            engine=engine,
            capabilities=dict.fromkeys(role.capabilities() | engine_capabilities, True),
            layout=layout,
            pages_total=pages,
            pages_offloaded=pages_offloaded,
            compress_above=compress_above,
            check_tokens=check_tokens,
            max_requests=max_requests,
            transports=transports,
            target=role.target,
            host=socket.gethostname(),
            pid=os.getpid(),
            url=url,
        )

    async def serve(self, role: NodeRole, driver: EngineDriver, context: NodeContext, hello: Hello) -> None:
        """Joins the routers and serves them, and returns once the node is drained."""
        service = self._status.service = NodeService(self._settings, driver, context, self.routers, role, hello)
        kv_tokens = hello.pages_total * hello.layout.page_tokens
        ready = StartupEvent("ready", f"ready, with {kv_tokens:,} tokens of KV ({hello.arithmetic_id})", url=hello.url)
        await service.run(on_joined=lambda: self._report(ready))

    def give_up(self, cause: str) -> None:
        """Tells the routers why the node is ending without a drain, if it had begun to serve."""
        if self._status.service is not None:
            self._status.service.leave(cause, drained=False)

    def _on_load_change(self) -> None:
        assert self._status.service is not None
        self._status.service.notify_load_changed()
