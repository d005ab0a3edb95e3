"""The table of transports, and how two nodes settle on one."""

import errno
import logging
import os

from wire.memory import Memory
from wire.messages import Endpoint
from wire.transports.base import (
    Binding,
    Link,
    LinkError,
    LinkEvents,
    Listener,
    NameSpent,
    Options,
    Transport,
    Unavailable,
)
from wire.transports.ipc import Ipc
from wire.transports.rdma import rdma_ports
from wire.transports.shm import Shm
from wire.transports.tcp import Tcp
from wire.transports.ucx import Ucx

TRANSPORTS: dict[str, type[Transport]] = {kind.name: kind for kind in (Ipc, Shm, Ucx, Tcp)}
"""Best first."""

_NO_LISTENER = os.strerror(errno.ECONNREFUSED)  # as for every peer on another host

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
            elif kind is Ipc and options.on_device:
                log.warning("KV will not travel straight between this host's GPUs: %s", error)
    return tuple(found)


def listen(transport: Transport, pool: Memory, binding: Binding, key: str, events: LinkEvents) -> Listener | None:
    """Under `auto`, a transport that cannot serve this pool is left out. One that was named raises Unavailable."""
    try:
        return transport.listen(pool, binding, key, events)
    except Unavailable as error:
        if transport.options.setting != "auto":
            raise
        log.warning("KV that would have come over %s will come more slowly, as over tcp: %s", transport.name, error)
        return None


def open_link(
    source: Memory, ours: tuple[Transport, ...], theirs: tuple[Endpoint, ...], key: str, name: str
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

        if Ipc.name in errors and _NO_LISTENER not in errors[Ipc.name]:
            log.warning("KV goes to a GPU of this host over %s: %s", transport.name, errors[Ipc.name])
        if isinstance(transport, Tcp) and transport.options.setting == "auto" and rdma_ports():
            cause = errors.get(Ucx.name, f"{'this node' if Ucx.name in endpoints else 'the peer'} offers no ucx")
            address, _, _ = endpoints[Tcp.name].address.partition("#")
            log.warning("this host has RDMA devices, but KV goes to %s over tcp: %s", address, cause)
        return transport.name, link

    names = ", ".join(transport.name for transport in ours)
    raise LinkError("; ".join(errors.values()) or f"this node has {names}, and its peer {', '.join(endpoints)}")
