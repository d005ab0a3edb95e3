"""Takes a node from its settings to serving. It says Hello only once its engine is loaded and warm."""

import asyncio
import logging
import os
import secrets
import socket
from collections.abc import Callable, Iterable

from aiohttp import web
from prometheus_client import Metric

from pd import capabilities
from pd.checkpoint.files import ModelFiles
from pd.config import ANY_ADDRESS, NodeSettings
from pd.errors import StartupError
from pd.folders import cache_folder
from pd.http import Server, require_key
from pd.metrics import make_registry, scrape
from pd.models.base import ModelConfig
from pd.models.families import parse_config
from pd.node.metrics import read_metrics
from pd.node.resources import available_bytes, usable_cores
from pd.node.role import NodeRole, Parts, Shell
from pd.node.routers import Routers
from pd.node.service import NodeService
from pd.node.sizing import size_own
from pd.process import Report, Reporter
from pd.secret import is_loopback, load_secrets
from wire.layout import LAYOUT_VERSION
from wire.messages import Hello, Role
from wire.transports.base import Binding, Options, Unavailable
from wire.transports.choice import usable

log = logging.getLogger(__name__)


class StatusRoutes:
    """They answer while the node loads, too."""

    def __init__(self) -> None:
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
        if route := self.service.role.routes().get(name):
            return web.json_response(route())
        raise web.HTTPNotFound

    def _read_metrics(self) -> Iterable[Metric]:
        if self.service is None:
            return ()
        return read_metrics(self.service.hello, self.service.role.load(), len(self.service.membership.joined))


async def run_node(
    role: Role, make_role: Callable[[Parts, Shell], NodeRole], settings: NodeSettings, report: Reporter
) -> None:
    if (
        role == "decode"
        and is_loopback(settings.cluster_host)
        and not is_loopback(settings.advertise_host or "localhost")
    ):
        raise StartupError("--advertise-host needs a --cluster-host that others can reach, such as 0.0.0.0")
    addresses = [address.strip() for address in settings.router.split(",")]
    hosts = [settings.cluster_host, *(address.rpartition(":")[0] for address in addresses)]
    incarnation, cluster_secrets = secrets.token_hex(8), load_secrets(settings, hosts)
    routers = Routers(addresses, incarnation, cluster_secrets)

    status, app = StatusRoutes(), web.Application(middlewares=[require_key(settings.api_key)])
    app.router.add_get("/{name:(?!live$).+}", status.handle)
    server = Server(app)
    await server.listen(settings.host, settings.status_port, "--status-port")
    config, parts = await asyncio.to_thread(_load, role, settings, report)

    report(Report("progress", f"joining the router at {settings.router}"))
    advertised = await _advertised(settings.cluster_host, settings, routers) if role == "decode" else None
    if settings.cluster_host == ANY_ADDRESS and advertised and is_loopback(advertised):
        log.warning("only prefill nodes of this host can reach %s; for others, set --advertise-host", advertised)
    binding = Binding(settings.cluster_host, settings.kv_port, advertised)
    url = server.url_at(await _advertised(settings.host, settings, routers))

    def make_hello(logic: NodeRole) -> Hello:
        return Hello(
            layout_version=LAYOUT_VERSION,
            role=role,
            node=settings.node_id or f"{role}-{os.getpid()}",
            incarnation=incarnation,
            config_digest=config.digest(),
            fingerprint=parts.fingerprint,
            arithmetic_id=parts.arithmetic_id,
            profile=config.model_type,
            engine=capabilities.ENGINE,
            capabilities=dict.fromkeys(logic.capabilities() | ({"exact"} if parts.exact else set()), True),
            layout=parts.layout,
            pages_total=parts.engine.pool.total,
            max_requests=parts.max_requests,
            transports=tuple(transport.name for transport in parts.transports),
            target=logic.target,
            host=socket.gethostname(),
            pid=os.getpid(),
            url=url,
        )

    service = status.service = NodeService(settings, parts, incarnation, binding, routers, make_role, make_hello)

    pool_tokens = parts.engine.pool.total * parts.layout.page_tokens
    ready = Report("ready", f"ready, with {pool_tokens:,} tokens of KV ({parts.arithmetic_id})", url=url)
    await service.run(on_joining=lambda: report(ready))


async def _advertised(bound: str, settings: NodeSettings, routers: Routers) -> str:
    """Where others reach a port that is bound to this address. One on loopback is for this host alone."""
    if bound in (ANY_ADDRESS, "::"):
        return settings.advertise_host or await routers.own_address()
    return bound if is_loopback(bound) else settings.advertise_host or bound


def _load(role: Role, settings: NodeSettings, report: Reporter) -> tuple[ModelConfig, Parts]:
    cache = cache_folder(settings.cache_dir)
    files = ModelFiles(settings.model, cache, settings.revision)
    config = parse_config(files.config())
    size = size_own(settings, config, usable_cores(), available_bytes())
    try:
        transports = usable(Options(settings.transport, size.pool_bytes, settings.libucp, settings.nic))
    except Unavailable as error:
        raise StartupError(str(error)) from error
    files.weights()

    from pd.node.loading import load_parts  # torch takes seconds, so it waits until the cheap checks pass.

    def progress(text: str) -> None:
        report(Report("progress", text))

    return config, load_parts(role, settings, config, files, size, cache, transports, progress)
