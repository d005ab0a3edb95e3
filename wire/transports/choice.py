"""The table of transports, and how two nodes settle on one."""

import contextlib

from wire.memory import PoolMemory
from wire.messages import Endpoint
from wire.transports.base import Link, LinkError, Options, Transport, Unavailable
from wire.transports.shm import Shm
from wire.transports.tcp import Tcp

TRANSPORTS: dict[str, type[Transport]] = {kind.name: kind for kind in (Shm, Tcp)}
"""Best first."""


def usable(options: Options) -> tuple[Transport, ...]:
    """The transports that this host has, of those that the setting allows. Raises Unavailable for none."""
    if options.setting != "auto":
        return (TRANSPORTS[options.setting](options),)

    found = []
    for kind in TRANSPORTS.values():
        with contextlib.suppress(Unavailable):
            found.append(kind(options))
    return tuple(found)


def open_link(
    source: PoolMemory, ours: tuple[Transport, ...], theirs: tuple[Endpoint, ...], key: str, name: str
) -> tuple[str, Link]:
    """The first transport that connects, and its link."""
    endpoints = {endpoint.transport: endpoint for endpoint in theirs}
    errors = []
    for transport in (transport for transport in ours if transport.name in endpoints):
        try:
            return transport.name, transport.connect(source, endpoints[transport.name], key, name)
        except LinkError as error:
            errors.append(str(error))
    names = ", ".join(transport.name for transport in ours)
    raise LinkError("; ".join(errors) or f"this node has {names}, and its peer {', '.join(endpoints)}")
