"""Reading and opening stream sockets."""

import contextlib
import ipaddress
import socket
import time

from wire.transports.base import Binding

BACKLOG = 1024
"""A flooded port works through this many connections well within a writer's wait for its greeting."""

KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}
"""An idle link to a host that has vanished ends after a minute, and gives back its thread and registration."""


def read_exactly(connection: socket.socket, size: int, deadline: float | None = None) -> bytes:
    """A deadline is a time of `time.monotonic`. It holds for all the bytes, however slowly they trickle in."""
    received = bytearray()
    while len(received) < size:
        if deadline is not None:
            connection.settimeout(seconds_until(deadline))
        piece = connection.recv(size - len(received))
        if not piece:
            raise ConnectionError(f"the peer closed the connection after {len(received):,} of {size:,} bytes")
        received += piece
    return bytes(received)


def seconds_until(deadline: float) -> float:
    if (left := deadline - time.monotonic()) <= 0:
        raise TimeoutError("timed out")
    return left


def listen_on(binding: Binding, port_offset: int) -> tuple[socket.socket, str]:
    """A TCP server, and the address to dial it at."""
    server = socket.create_server((binding.host, binding.port(port_offset)), backlog=BACKLOG)
    return server, binding.address(server.getsockname()[1])


def is_loopback(host: str) -> bool:
    """Names are not looked up."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def shut_down(connection: socket.socket, how: int) -> None:
    """Wakes whoever uses the connection. Another thread may call it, since it leaves any TLS state alone.

    SSLSocket.shutdown would drop that state, and the reader would go on to take ciphertext for data.
    """
    with contextlib.suppress(OSError):
        socket.socket.shutdown(connection, how)


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host, int(port)


def local_address_towards(address: str) -> str | None:
    """This host's own address on the way there."""
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect(split_address(address))  # This picks a route, and sends nothing.
        return str(probe.getsockname()[0])
    return None


def set_tcp_options(connection: socket.socket) -> None:
    if connection.family != socket.AF_INET:
        return
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in KEEPALIVE.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
