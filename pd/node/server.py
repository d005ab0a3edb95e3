"""What every node does to join a cluster, whatever its engine: its status routes, its Hello, and its service."""

import os
import secrets
import socket
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from aiohttp import web
from prometheus_client import Metric

from pd.config import capabilities
from pd.config.settings import NodeSettings
from pd.distributed.channel import RankHandler
from pd.distributed.messages import Join
from pd.models.base import ModelConfig
from pd.node.metrics import read_metrics
from pd.node.role import Additions, NodeContext, NodeRole
from pd.node.routers import RouterConnections
from pd.node.service import EngineDriver, NodeService
from pd.node.survey import advertised
from pd.runtime.http import HttpServer, require_key
from pd.runtime.metrics import make_registry, metrics_response
from pd.runtime.origins import reject_cross_site
from pd.runtime.process import StartupEvent, StartupReporter
from pd.runtime.secret import load_secrets
from wire.kv.layout import LAYOUT_VERSION, Layout
from wire.messages import Hello, Role
from wire.transports.base import Binding

MAX_STATUS_CONNECTIONS = 256


class StatusRoutes:
    """They answer while the node loads, too."""

    def __init__(self, joins: Mapping[int, Join]) -> None:
        self._joins = joins
        self.service: NodeService | None = None
        self._registry = make_registry(self._read_metrics)

    async def handle(self, request: web.Request) -> web.Response:
        if request.path == "/metrics":
            return metrics_response(self._registry)
        if self.service is None:
            return web.json_response({"status": "loading"}, status=503)

        hello, name = self.service.hello, request.match_info["name"]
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
        return read_metrics(self.service.hello, self.service.role.load(), len(self.service.membership.joined))


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What Hello says of a node's engine."""

    engine: str
    config: ModelConfig
    fingerprint: str
    arithmetic_id: str
    capabilities: set[str]
    layout: Layout
    max_requests: int
    transports: tuple[str, ...]
    additions: Additions
    check_tokens: int = 0


def router_addresses(settings: NodeSettings) -> list[str]:
    return [address.strip() for address in settings.router.split(",")]


def node_secrets(settings: NodeSettings, *other_addresses: str) -> tuple[str, ...]:
    addresses = (*router_addresses(settings), *other_addresses)
    return load_secrets(settings, [settings.cluster_host, *(address.rpartition(":")[0] for address in addresses)])


class NodeServer:
    def __init__(
        self,
        role: Role,
        settings: NodeSettings,
        cluster_secrets: tuple[str, ...],
        report: StartupReporter,
        joins: Mapping[int, Join],
    ) -> None:
        self._role = role
        self._settings = settings
        self._report = report
        self._incarnation = secrets.token_hex(8)
        self.routers = RouterConnections(router_addresses(settings), self._incarnation, cluster_secrets)

        self._status = StatusRoutes(joins)
        middlewares = [reject_cross_site(settings, allowed_origins=None), require_key(settings.api_key)]
        app = web.Application(middlewares=middlewares, handler_args={"auto_decompress": False})
        app.router.add_get("/{name:(?!live$).+}", self._status.handle)
        self._server = HttpServer(app, MAX_STATUS_CONNECTIONS)

    async def listen(self) -> None:
        await self._server.listen(self._settings.host, self._settings.status_port, "--status-port")

    def progress(self, text: str) -> None:
        self._report(StartupEvent("progress", text))

    def shell(self, binding: Binding, ranks: list[RankHandler]) -> NodeContext:
        return NodeContext(self._incarnation, binding, time.monotonic, self.routers.send, self._changed, ranks)

    async def serve(self, role: NodeRole, driver: EngineDriver, shell: NodeContext, traits: Traits) -> None:
        """Returns once the node is drained."""
        url = self._server.url_at(await advertised(self._settings.host, self._settings, self.routers))
        hello = self._hello(role, driver.pool.total, traits, url)
        service = self._status.service = NodeService(self._settings, driver, shell, self.routers, role, hello)

        kv_tokens = driver.pool.total * traits.layout.page_tokens
        ready = StartupEvent("ready", f"ready, with {kv_tokens:,} tokens of KV ({traits.arithmetic_id})", url=url)
        await service.run(on_joining=lambda: self._report(ready))

    def give_up(self, cause: str) -> None:
        if self._status.service is not None:
            self._status.service.leave(cause, drained=False)

    def _changed(self) -> None:
        assert self._status.service is not None
        self._status.service.changed()

    def _hello(self, role: NodeRole, pages: int, traits: Traits, url: str) -> Hello:
        return Hello(
            layout_version=LAYOUT_VERSION,
            role=self._role,
            node=self._settings.node_id or f"{self._role}-{os.getpid()}",
            incarnation=self._incarnation,
            config_digest=traits.config.digest(),
            fingerprint=traits.fingerprint,
            arithmetic_id=traits.arithmetic_id,
            profile=traits.config.model_type,
            engine=traits.engine,
            capabilities=dict.fromkeys(role.capabilities() | traits.capabilities, True),
            layout=traits.layout,
            pages_total=pages,
            pages_offloaded=traits.additions.pages_offloaded,
            compress_above=traits.additions.compress_above,
            check_tokens=traits.check_tokens,
            max_requests=traits.max_requests,
            transports=traits.transports,
            target=role.target,
            host=socket.gethostname(),
            pid=os.getpid(),
            url=url,
        )
