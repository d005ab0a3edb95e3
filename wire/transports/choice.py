"""The table of transports, and how two nodes settle on one."""

import logging

from wire.memory import PoolMemory
from wire.messages import Endpoint
from wire.transports.base import Link, LinkError, NameSpent, Options, Transport, Unavailable
from wire.transports.rdma import rdma_ports
from wire.transports.shm import Shm
from wire.transports.tcp import Tcp
from wire.transports.ucx import Ucx

TRANSPORTS: dict[str, type[Transport]] = {kind.name: kind for kind in (Shm, Ucx, Tcp)}
"""Best first."""

log = logging.getLogger(__name__)


def usable(options: Options) -> tuple[Transport, ...]:
    """The transports that this host has, of those that the setting allows. Raises Unavailable for none."""
    if options.setting != "auto":
        return (TRANSPORTS[options.setting](options),)

    found = []
    for kind in TRANSPORTS.values():
        try:
            found.append(kind(options))
        except Unavailable as error:
            if kind is Ucx and (rdma_ports() or options.nic or options.libucp):
                log.warning("KV will not travel over RDMA: %s", error)
    return tuple(found)


def open_link(
    source: PoolMemory, ours: tuple[Transport, ...], theirs: tuple[Endpoint, ...], key: str, name: str
) -> tuple[str, Link]:
    """The first transport that connects, and its link."""
    endpoints = {endpoint.transport: endpoint for endpoint in theirs}
    errors = {}
    for transport in (transport for transport in ours if transport.name in endpoints):
        try:
            link = transport.connect(source, endpoints[transport.name], key, name)
        except NameSpent:
            raise
        except LinkError as error:
            errors[transport.name] = str(error)
            continue

        if isinstance(transport, Tcp) and transport.options.setting == "auto" and rdma_ports():
            cause = errors.get(Ucx.name, f"{'this node' if Ucx.name in endpoints else 'the peer'} offers no ucx")
            log.warning(
                "this host has RDMA devices, but KV goes to %s over tcp: %s", endpoints[Tcp.name].address, cause
            )
        return transport.name, link

    names = ", ".join(transport.name for transport in ours)
    raise LinkError("; ".join(errors.values()) or f"this node has {names}, and its peer {', '.join(endpoints)}")
