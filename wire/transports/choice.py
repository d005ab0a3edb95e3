"""The table of transports, and how two nodes settle on one."""

from wire.memory import PoolMemory
from wire.messages import Endpoint
from wire.transports.base import Link, LinkError
from wire.transports.shm import SHM
from wire.transports.tcp import TCP

TRANSPORTS = {"shm": SHM, "tcp": TCP}
"""Best first."""


def usable(setting: str) -> tuple[str, ...]:
    """The transports that this host has, of those that the setting allows."""
    return tuple(name for name, kind in TRANSPORTS.items() if setting in ("auto", name) and kind.is_available())


def open_link(source: PoolMemory, ours: tuple[str, ...], theirs: tuple[Endpoint, ...], name: str) -> tuple[str, Link]:
    """The first transport that connects, and its link."""
    endpoints = {endpoint.transport: endpoint for endpoint in theirs}
    errors = []
    for transport in (transport for transport in ours if transport in endpoints):
        try:
            return transport, TRANSPORTS[transport].connect(source, endpoints[transport], name)
        except LinkError as error:
            errors.append(str(error))
    raise LinkError("; ".join(errors) or f"this node has {', '.join(ours)}, and its peer {', '.join(endpoints)}")
