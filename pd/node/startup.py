"""Takes a node from its settings to serving. It says Hello only once its engine is loaded and warm."""

import asyncio
import os
import secrets
import socket
from collections.abc import Callable

from aiohttp import web

from pd import capabilities
from pd.checkpoint.files import ModelFiles
from pd.config import NodeSettings
from pd.errors import StartupError
from pd.folders import cache_folder
from pd.http import listen
from pd.models.base import ModelConfig
from pd.models.families import parse_config
from pd.node.resources import available_bytes, usable_cores
from pd.node.role import NodeRole, Parts, Shell
from pd.node.service import NodeService
from pd.node.sizing import size_node
from pd.process import Report, Reporter
from wire.control import ControlClient
from wire.layout import LAYOUT_VERSION
from wire.messages import Hello, Role
from wire.transports.base import Options, Unavailable
from wire.transports.choice import usable


class StatusRoutes:
    """They answer while the node loads, too."""

    def __init__(self) -> None:
        self.service: NodeService | None = None

    async def handle(self, request: web.Request) -> web.Response:
        if self.service is None:
            return web.json_response({"status": "loading"}, status=503)

        hello, name = self.service.hello, request.match_info["name"]
        if name == "health":
            joined = bool(self.service.membership.joined)
            return web.json_response({"status": "ok" if joined else "no router"}, status=200 if joined else 503)
        if name == "capabilities":
            return web.json_response(capabilities.describe(hello.profile, hello.engine, hello.capabilities))
        if route := self.service.role.routes().get(name):
            return web.json_response(route())
        raise web.HTTPNotFound


async def run_node(
    role: Role, make_role: Callable[[Parts, Shell], NodeRole], settings: NodeSettings, report: Reporter
) -> None:
    try:
        transports = usable(Options(settings.transport))
    except Unavailable as error:
        raise StartupError(str(error)) from error
    incarnation = secrets.token_hex(8)
    routers = {address: _dial(address, incarnation) for address in map(str.strip, settings.router.split(","))}

    status, app = StatusRoutes(), web.Application()
    app.router.add_get("/{name:(?!live$).+}", status.handle)
    url = await listen(app, settings.host, settings.port)
    config, parts = await asyncio.to_thread(_load, role, settings, report)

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
            capabilities=dict.fromkeys(capabilities.BUILT + (("exact",) if parts.exact else ()), True),
            layout=parts.layout,
            pages_total=parts.engine.pool.total,
            max_requests=parts.max_requests,
            transports=tuple(transport.name for transport in transports),
            target=logic.target,
            host=socket.gethostname(),
            pid=os.getpid(),
            url=url,
        )

    service = status.service = NodeService(parts, incarnation, transports, routers, make_role, make_hello)
    report(Report("progress", f"joining the router at {settings.router}"))
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(service.run())
        await service.joined.wait()
        pool_tokens = parts.engine.pool.total * parts.layout.page_tokens
        report(Report("ready", f"ready, with {pool_tokens:,} tokens of KV ({parts.arithmetic_id})", url=url))


def _dial(address: str, incarnation: str) -> ControlClient:
    try:
        return ControlClient(address, incarnation, queue_while_down=False)
    except OSError as error:
        raise StartupError(f"cannot dial the router at {address}: {error.strerror}") from error


def _load(role: Role, settings: NodeSettings, report: Reporter) -> tuple[ModelConfig, Parts]:
    cache = cache_folder(settings.cache_dir)
    files = ModelFiles(settings.model, cache)
    config = parse_config(files.config())
    size = size_node(settings, config, settings.host_nodes, usable_cores(), available_bytes())
    paths = files.weights()

    from pd.node.loading import load_parts  # torch takes seconds, so it waits until the cheap checks pass.

    parts = load_parts(role, settings, config, paths, size, cache, lambda text: report(Report("progress", text)))
    return config, parts
