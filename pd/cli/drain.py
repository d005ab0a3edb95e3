"""`pd drain`: asks a router to drain a node, and waits until it has left."""

import asyncio
import contextlib
import secrets
import time
from typing import Any
from urllib.parse import urlsplit

from pd.cli.remote import PoolStatus, RouterHttpClient
from pd.config import DrainSettings
from pd.errors import StartupError
from pd.secret import SECRET_VARIABLE, load_secrets
from wire.control import ControlClient
from wire.messages import DRAINED, Drain, MessageRefused

ASK_S = 0.2
ANSWER_WAIT_S = 10.0
LEAVING_S = 10.0
"""Beyond the drain timeout."""


def drain(settings: DrainSettings) -> None:
    status = RouterHttpClient(settings).pool_status()
    node = _find(status, settings.node_id)
    host, _, port = status.control.rpartition(":")
    host = (urlsplit(status.url).hostname or host) if host == "0.0.0.0" else host
    asyncio.run(_order(f"{host}:{port}", load_secrets(settings, [host]), node["incarnation"]))
    print(f"{node['id']} is draining", flush=True)

    deadline = time.monotonic() + settings.drain_timeout + LEAVING_S
    while (fate := _fate(RouterHttpClient(settings).pool_status(), node)) is None:
        if time.monotonic() >= deadline:
            raise StartupError(f"{node['id']} is still draining after {settings.drain_timeout:g} s")
        time.sleep(ASK_S)
    if fate != DRAINED:
        raise StartupError(f"{node['id']} was lost before it had drained: {fate}")
    print(f"{node['id']} has left")


def _fate(status: PoolStatus, node: dict[str, Any]) -> str | None:
    """Why it is no member any more. Its successor may have taken its place in the list."""
    listed = {other["incarnation"]: other["lost_because"] for other in status.nodes}
    earlier = (other["earlier_loss"] for other in status.nodes if other["id"] == node["id"])
    fate: str | None = listed.get(node["incarnation"], next(earlier, "the router has forgotten it"))
    return fate


def _members(status: PoolStatus) -> list[dict[str, Any]]:
    return [node for node in status.nodes if node["state"] != "lost"]


def _find(status: PoolStatus, name: str | None) -> dict[str, Any]:
    named = [node for node in _members(status) if node["id"] == name]
    if len(named) > 1:
        raise StartupError(f"{len(named)} nodes are named {name}; send SIGTERM to the one that you mean")
    if not named:
        names = ", ".join(node["id"] for node in _members(status)) or "none"
        raise StartupError(f"{f'no node is named {name}' if name else 'name a node'}; the router has {names}")
    return named[0]


async def _order(address: str, cluster_secrets: tuple[str, ...], incarnation: str) -> None:
    name = f"operator-{secrets.token_hex(8)}"
    with contextlib.closing(ControlClient(address, name, cluster_secrets, queue_while_down=False)) as router:
        answer = asyncio.ensure_future(anext(router.receive()))
        deadline = time.monotonic() + ANSWER_WAIT_S
        while not answer.done():
            if router.failed_handshakes >= len(cluster_secrets):
                raise StartupError(
                    f"the router at {address} refused the secret; give its --secret-file, {SECRET_VARIABLE} or --cache-dir"
                )
            if time.monotonic() >= deadline:
                raise StartupError(f"the router's control address, {address}, does not answer")
            router.send(Drain(incarnation=incarnation))
            await asyncio.wait([answer], timeout=ASK_S)

    if isinstance(refusal := answer.result(), MessageRefused):
        raise StartupError(f"the router refused: {refusal.detail}")
