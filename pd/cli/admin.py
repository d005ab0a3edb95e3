"""`pd status` and `pd drain`, and the HTTP client through which they and `pd probe` reach a router."""

import asyncio
import contextlib
import http.client
import json
import secrets
import time
import urllib.error
import urllib.request
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

from rich.console import Console
from rich.table import Table
from rich.text import Text

from pd.config.settings import DrainSettings, StatusSettings
from pd.errors import StartupError
from pd.runtime.secret import SECRET_VARIABLE, load_secrets
from wire.control import ControlClient
from wire.messages import DRAINED, Drain, MessageRefused

WAIT_S = 5.0
GENERATION_WAIT_S = 300.0
MAX_REPLY_BYTES = 16 * 2**20

POLL_S = 0.2
CONTROL_WAIT_S = 10.0
LEAVE_GRACE_S = 10.0
"""The time that a drained node gets to leave, beyond the drain timeout."""


@dataclass(frozen=True)
class PoolStatus:
    """The parts of a router's /pool_status that the commands use."""

    url: str
    model: str
    control: str
    queued: int
    bottleneck: str
    nodes: list[dict[str, Any]]
    workers: list[dict[str, Any]]


class RouterErrorResponse(StartupError):
    """The router answered with an error."""


class RouterHttpClient:
    """Calls a router's JSON routes, and turns every failure into a StartupError."""

    def __init__(self, settings: StatusSettings) -> None:
        url = settings.url if "://" in settings.url else f"http://{settings.url}"
        self.url = url.rstrip("/").removesuffix("/v1")
        if not self.url.startswith(("http://", "https://")):
            raise StartupError(f"{url} is not an HTTP URL")
        self._headers = {"Authorization": f"Bearer {settings.api_key[0]}"} if settings.api_key else {}

    def request(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """Returns the JSON of a GET, or of a POST if there is a body."""
        data = None if body is None else json.dumps(body).encode()
        wait_s = WAIT_S if body is None else GENERATION_WAIT_S
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # A web proxy cannot see into a cluster.
        try:
            with direct.open(urllib.request.Request(self.url + path, data, self._headers), timeout=wait_s) as response:
                return json.loads(response.read(MAX_REPLY_BYTES))
        except urllib.error.HTTPError as error:
            if error.code == HTTPStatus.UNAUTHORIZED:
                raise StartupError(f"{self.url} wants a key; give it with --api-key or PD_API_KEY") from error
            raise RouterErrorResponse(f"{self.url}{path} answered {error.code} {error.reason}") from error
        except (OSError, http.client.HTTPException) as error:
            raise StartupError(f"no router answers at {self.url}: {getattr(error, 'reason', error)}") from error
        except ValueError as error:
            raise self.not_a_router_error() from error

    def pool_status(self) -> PoolStatus:
        try:
            status = self.request("/pool_status")
            sentence = status["bottleneck"]["sentence"]
            return PoolStatus(
                self.url,
                status["model"],
                status["control"],
                status["queued"],
                sentence,
                status["nodes"],
                status.get("workers", []),  # An older router has none.
            )
        except (RouterErrorResponse, LookupError, TypeError) as error:
            raise self.not_a_router_error() from error

    def not_a_router_error(self) -> StartupError:
        return StartupError(f"what answers at {self.url} is not a pd router")


_COLUMNS = (
    "node",
    "role",
    "state",
    "host",
    "pid",
    "busy",
    "requests",
    "pages held",
    "prefilled",
    "generated",
    "KV received",
    "",
)


def show_status(settings: StatusSettings) -> None:
    """Runs `pd status`: prints the router's view of its nodes."""
    status = RouterHttpClient(settings).pool_status()
    table = Table(*_COLUMNS, box=None, pad_edge=False)
    for node in status.nodes:
        table.add_row(*map(Text, _table_row(node)))

    console = Console(width=1000)  # A narrow terminal wraps the lines, and no figure is cut short.
    console.print(Text(f"{status.model} at {status.url}: {status.queued} queued"))
    if len(status.workers) > 1:
        for worker in status.workers:
            console.print(Text(_worker_line(worker)))
    console.print(table if status.nodes else "No node has joined.")
    console.print(Text(status.bottleneck))


def _worker_line(worker: dict[str, Any]) -> str:
    line = f"router worker {worker['index']}: {worker['state']}"
    if worker["pid"] is None:
        return line
    return f"{line}; pid {worker['pid']}, control address {worker['control']}, {worker['queued']} queued"


def _table_row(node: dict[str, Any]) -> list[str]:
    earlier = f"back after a loss: {node['earlier_loss']}" if node["earlier_loss"] else ""
    return [
        node["id"],
        node["role"],
        node["state"],
        node["host"],
        str(node["pid"]),
        f"{node['busy']:.0%}",
        str(node["requests"]),
        f"{node['pages_held']:,} of {node['pages_total']:,}",
        f"{node['prompt_tokens_computed']:,}",
        f"{node['tokens_generated']:,}",
        f"{node['kv_bytes_received'] / 2**20:,.1f} MiB",
        node["lost_because"] or earlier,
    ]


def drain(settings: DrainSettings) -> None:
    """Runs `pd drain`: asks the router to drain a node, and waits until the node has left."""
    status = RouterHttpClient(settings).pool_status()
    node = _find_node(status, settings.node_id)
    host, _, port = status.control.rpartition(":")
    if host == "0.0.0.0":
        host = urlsplit(status.url).hostname or host
    asyncio.run(_send_drain(f"{host}:{port}", load_secrets(settings, [host]), node["incarnation"]))
    print(f"{node['id']} is draining", flush=True)

    deadline = time.monotonic() + settings.drain_timeout + LEAVE_GRACE_S
    while (reason := _loss_reason(RouterHttpClient(settings).pool_status(), node)) is None:
        if time.monotonic() >= deadline:
            raise StartupError(f"{node['id']} is still draining after {settings.drain_timeout:g} s")
        time.sleep(POLL_S)
    if reason != DRAINED:
        raise StartupError(f"{node['id']} was lost before it had drained: {reason}")
    print(f"{node['id']} has left")


def _loss_reason(status: PoolStatus, node: dict[str, Any]) -> str | None:
    """Returns why the node has left the cluster, or None if it has not.

    A successor with its name may have replaced it in the list, and then carries the reason as `earlier_loss`.
    """
    listed = {other["incarnation"]: other["lost_because"] for other in status.nodes}
    earlier = (other["earlier_loss"] for other in status.nodes if other["id"] == node["id"])
    reason: str | None = listed.get(node["incarnation"], next(earlier, "the router has forgotten it"))
    return reason


def _live_nodes(status: PoolStatus) -> list[dict[str, Any]]:
    return [node for node in status.nodes if node["state"] != "lost"]


def _find_node(status: PoolStatus, name: str | None) -> dict[str, Any]:
    named = [node for node in _live_nodes(status) if node["id"] == name]
    if len(named) > 1:
        raise StartupError(f"{len(named)} nodes are named {name}; send SIGTERM to the one that you mean")
    if not named:
        names = ", ".join(node["id"] for node in _live_nodes(status)) or "none"
        problem = f"no node is named {name}" if name else "name a node"
        raise StartupError(f"{problem}; the router has {names}")
    return named[0]


async def _send_drain(address: str, cluster_secrets: tuple[str, ...], incarnation: str) -> None:
    """Sends the Drain command over the router's control channel, again and again until the router replies."""
    name = f"operator-{secrets.token_hex(8)}"
    with contextlib.closing(ControlClient(address, name, cluster_secrets, queue_while_down=False)) as router:
        reply = asyncio.ensure_future(anext(router.receive()))
        deadline = time.monotonic() + CONTROL_WAIT_S
        while not reply.done():
            if router.failed_handshakes >= len(cluster_secrets):
                advice = f"give its --secret-file, {SECRET_VARIABLE} or --cache-dir"
                raise StartupError(f"the router at {address} refused the secret; {advice}")
            if time.monotonic() >= deadline:
                raise StartupError(f"the router's control address, {address}, does not answer")
            router.send(Drain(incarnation=incarnation))
            await asyncio.wait([reply], timeout=POLL_S)

    message = reply.result()
    if isinstance(message, MessageRefused):
        raise StartupError(f"the router refused: {message.detail}")
