"""Takes a node from its settings to serving. It says Hello only once its engine is loaded and warm."""

import asyncio
import os
import secrets
import socket
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from aiohttp import web
from prometheus_client import Metric

from pd import capabilities
from pd.config import NodeSettings
from pd.errors import StartupError
from pd.gpus import with_device
from pd.http import Server, require_key
from pd.metrics import make_registry, scrape
from pd.models.base import ModelConfig
from pd.node.following import FollowingRank
from pd.node.metrics import read_metrics
from pd.node.role import NodeRole, Parts, RankPool, Shell
from pd.node.routers import Routers
from pd.node.service import NodeService
from pd.node.survey import Survey, advertised, find_binding, survey
from pd.process import Report, Reporter, first_error
from pd.ranks.children import die_with_parent
from pd.ranks.leader import Leader
from pd.ranks.line import RankIO, RankLost
from pd.ranks.messages import Join
from pd.ranks.place import Place, find_place, terms_of
from pd.secret import is_loopback, load_secrets
from wire.layout import LAYOUT_VERSION
from wire.messages import Hello, Role


class StatusRoutes:
    """They answer while the node loads, too."""

    def __init__(self, joins: Mapping[int, Join]) -> None:
        self._joins = joins
        self.service: NodeService | None = None
        self._registry = make_registry(self._read_metrics)

    async def handle(self, request: web.Request) -> web.Response:
        if request.path == "/metrics":
            return scrape(self._registry)
        if self.service is None:
            return web.json_response({"status": "loading"}, status=503)

        hello, name = self.service.hello, request.match_info["name"]
        if name == "health":
            membership = self.service.membership
            state = "draining" if membership.is_draining else "ok" if membership.joined else "no router"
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


@dataclass(frozen=True)
class NodeKind:
    role: Role
    make_role: Callable[[Parts, Shell], NodeRole]
    make_io: Callable[[RankPool], RankIO]


async def run_node(kind: NodeKind, settings: NodeSettings, report: Reporter) -> None:
    settings = with_device(settings)
    place = find_place(kind.role, settings)
    if (
        kind.role == "decode"
        and is_loopback(settings.cluster_host)
        and not is_loopback(settings.advertise_host or "localhost")
    ):
        raise StartupError("--advertise-host needs a --cluster-host that others can reach, such as 0.0.0.0")
    addresses = [address.strip() for address in settings.router.split(",")]
    hosts = [settings.cluster_host, *(address.rpartition(":")[0] for address in (*addresses, place.leader))]
    cluster_secrets = load_secrets(settings, hosts)
    if place.rank == 0:
        await _Start(kind, place, settings, addresses, cluster_secrets, report).run()
        return

    if place.rank != place.local.start:
        die_with_parent()
    found = await asyncio.to_thread(survey, settings, place)
    binding = await find_binding(settings, place, Routers([*addresses, place.leader], "", cluster_secrets))
    await FollowingRank(place, settings, found, cluster_secrets, report).run(binding, kind.make_io)


class _Start:
    """Of rank 0, which may be the only one."""

    def __init__(
        self,
        kind: NodeKind,
        place: Place,
        settings: NodeSettings,
        addresses: list[str],
        cluster_secrets: tuple[str, ...],
        report: Reporter,
    ) -> None:
        self._kind = kind
        self._place = place
        self._settings = settings
        self._report = report
        self._incarnation = secrets.token_hex(8)
        self._routers = Routers(addresses, self._incarnation, cluster_secrets)
        self._leader = Leader(place, settings.stall_timeout, cluster_secrets[0]) if place.count > 1 else None

        self._status = StatusRoutes(self._leader.joins if self._leader else {})
        app = web.Application(middlewares=[require_key(settings.api_key)])
        app.router.add_get("/{name:(?!live$).+}", self._status.handle)
        self._server = Server(app)

    async def run(self) -> None:
        await self._server.listen(self._settings.host, self._settings.status_port, "--status-port")
        found = await asyncio.to_thread(survey, self._settings, self._place)
        if self._leader is None:
            await self._serve(found)
            return

        try:
            async with self._leader.together():
                self._progress(f"waiting for its {self._place.count} ranks")
                terms = terms_of(self._place, self._settings, found.config)
                pages = await self._leader.assemble(terms, found.size.pages)
                await self._serve(replace(found, size=replace(found.size, pages=pages)))
        except* RankLost as lost:
            if self._status.service is not None:
                self._status.service.leave(str(first_error(lost)), drained=False)
            raise

    async def _serve(self, found: Survey) -> None:
        settings, routers = self._settings, self._routers
        parts = await asyncio.to_thread(self._load, found)

        self._progress(f"joining the router at {settings.router}")
        binding = await find_binding(settings, self._place, routers)
        own = self._kind.make_io(RankPool(0, parts.memory, parts.layout, parts.transports, binding))
        ranks = [own, *(self._leader.lines if self._leader else ())]
        shell = Shell(self._incarnation, binding, time.monotonic, routers.send, lambda: service.changed(), ranks)
        role = parts.additions.around(self._kind.make_role(parts, shell), shell)
        await role.open()
        if self._leader is not None:
            self._leader.patience_s = settings.stall_timeout

        url = self._server.url_at(await advertised(settings.host, settings, routers))
        hello = self._hello(found.config, parts, role, url)
        service: NodeService = NodeService(settings, parts, shell, routers, role, hello)
        self._status.service = service

        kv_tokens = parts.engine.pool.total * parts.layout.page_tokens
        ready = Report("ready", f"ready, with {kv_tokens:,} tokens of KV ({parts.arithmetic_id})", url=url)
        await service.run(on_joining=lambda: self._report(ready))

    def _load(self, found: Survey) -> Parts:
        found.files.weights()

        from pd.node.loading import load_parts  # torch takes seconds, so it waits until the cheap checks pass.

        model = found.config, found.files, found.size, found.cache
        return load_parts(self._kind.role, self._settings, *model, found.transports, self._progress, self._leader)

    def _hello(self, config: ModelConfig, parts: Parts, role: NodeRole, url: str) -> Hello:
        return Hello(
            layout_version=LAYOUT_VERSION,
            role=self._kind.role,
            node=self._settings.node_id or f"{self._kind.role}-{os.getpid()}",
            incarnation=self._incarnation,
            config_digest=config.digest(),
            fingerprint=parts.fingerprint,
            arithmetic_id=parts.arithmetic_id,
            profile=config.model_type,
            engine=capabilities.ENGINE,
            capabilities=dict.fromkeys(role.capabilities() | parts.capabilities, True),
            layout=parts.layout,
            pages_total=parts.engine.pool.total,
            pages_offloaded=parts.additions.pages_offloaded,
            compress_above=parts.additions.compress_above,
            max_requests=parts.max_requests,
            transports=tuple(transport.name for transport in parts.transports),
            target=role.target,
            host=socket.gethostname(),
            pid=os.getpid(),
            url=url,
        )

    def _progress(self, text: str) -> None:
        self._report(Report("progress", text))
