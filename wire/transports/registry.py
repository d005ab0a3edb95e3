"""The table of transports, and how two nodes choose one."""

import errno
import logging
import os

from wire.kv.memory import Memory
from wire.messages import Endpoint
from wire.transports.base import (
    Binding,
    Link,
    LinkError,
    LinkEvents,
    LinkListener,
    LinkNameUsed,
    Transport,
    TransportOptions,
    TransportUnavailable,
)
from wire.transports.ipc import IpcTransport
from wire.transports.shm import ShmTransport
from wire.transports.tcp import TcpTransport
from wire.transports.ucx.devices import rdma_ports
from wire.transports.ucx.transport import UcxTransport

TRANSPORTS: dict[str, type[Transport]] = {
    kind.name: kind for kind in (IpcTransport, ShmTransport, UcxTransport, TcpTransport)
}
"""Every transport by name, best first."""

_NO_LISTENER = os.strerror(errno.ECONNREFUSED)  # how ipc fails for every peer on another host

log = logging.getLogger(__name__)


def usable_transports(options: TransportOptions) -> tuple[Transport, ...]:
    """Returns the transports that this host has and the setting allows, best first.

    If the setting names one that this host lacks, it raises TransportUnavailable.
    """
    if options.setting != "auto":
        return (TRANSPORTS[options.setting](options),)

    found = []
    for kind in TRANSPORTS.values():
        try:
            found.append(kind(options))
        except TransportUnavailable as error:
            if kind is UcxTransport and (rdma_ports() or options.nic or options.libucp):
                log.warning("KV will not travel over RDMA: %s", error)
            elif kind is IpcTransport and options.on_device:
                log.warning("KV will not travel straight between this host's GPUs: %s", error)
    return tuple(found)


def start_listener(
    transport: Transport, pool: Memory, binding: Binding, key: str, events: LinkEvents
) -> LinkListener | None:
    """Starts a transport's listener.

    If the transport cannot serve this pool, it returns None under `auto`, and otherwise raises TransportUnavailable.
    """
    try:
        return transport.listen(pool, binding, key, events)
    except TransportUnavailable as error:
        if transport.options.setting != "auto":
            raise
        log.warning("KV that would have come over %s will come more slowly, as over tcp: %s", transport.name, error)
        return None


def open_link(
    source: Memory, ours: tuple[Transport, ...], theirs: tuple[Endpoint, ...], key: str, name: str
) -> tuple[str, Link]:
    """Opens a link over the first of our transports that connects, and returns the transport's name and the link."""
    endpoints = {endpoint.transport: endpoint for endpoint in theirs}
    errors: dict[str, str] = {}
    for transport in ours:
        if transport.name not in endpoints:
            continue
        try:
            link = transport.connect(source, endpoints[transport.name], key, name)
        except LinkNameUsed:
            raise
        except LinkError as error:
            errors[transport.name] = str(error)
            continue

        _warn_of_fallback(transport, endpoints, errors)
        return transport.name, link

    names = ", ".join(transport.name for transport in ours)
    raise LinkError("; ".join(errors.values()) or f"this node has {names}, and its peer {', '.join(endpoints)}")


def _warn_of_fallback(chosen: Transport, endpoints: dict[str, Endpoint], errors: dict[str, str]) -> None:
    """Warns if a link uses a slower transport than the hardware offers. `errors` says why the better ones failed."""
    if IpcTransport.name in errors and _NO_LISTENER not in errors[IpcTransport.name]:
        log.warning("KV goes to a GPU of this host over %s: %s", chosen.name, errors[IpcTransport.name])
    if isinstance(chosen, TcpTransport) and chosen.options.setting == "auto" and rdma_ports():
        side_without_ucx = "this node" if UcxTransport.name in endpoints else "the peer"
        cause = errors.get(UcxTransport.name, f"{side_without_ucx} offers no ucx")
        address, _, _ = endpoints[TcpTransport.name].address.partition("#")
        log.warning("this host has RDMA devices, but KV goes to %s over tcp: %s", address, cause)
