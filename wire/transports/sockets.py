"""Helpers for stream sockets: reads with a deadline, listening, addresses and TCP options."""

import contextlib
import ipaddress
import socket
import time

from wire.transports.base import Binding

BACKLOG = 1024
"""The listen backlog. Even a flooded port accepts this many connections before a writer's handshake times out."""

KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}
"""An idle link to a host that has vanished ends after a minute, and gives back its thread and registration."""


def read_exactly(connection: socket.socket, size: int, deadline: float | None = None) -> bytes:
    """Reads `size` bytes, or raises ConnectionError or TimeoutError.

    The deadline is a time of `time.monotonic`. It holds for all the bytes together, however slowly they arrive.
    """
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
    """Returns the time that is left, or raises TimeoutError if there is none."""
    left_s = deadline - time.monotonic()
    if left_s <= 0:
        raise TimeoutError("timed out")
    return left_s


def listen_on(binding: Binding, port_offset: int) -> tuple[socket.socket, str]:
    """Opens a listening TCP socket, and returns it with the address that writers should dial."""
    server = socket.create_server((binding.host, binding.port(port_offset)), backlog=BACKLOG)
    return server, binding.address(server.getsockname()[1])


def is_loopback(host: str) -> bool:
    """Returns whether the host is a loopback address or `localhost`. Names are not resolved."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def shut_down(connection: socket.socket, how: int) -> None:
    """Shuts a connection down, which wakes any thread that is blocked on it. Any thread may call it.

    It bypasses SSLSocket.shutdown, which drops the TLS state, so that a reader would take ciphertext for data.
    """
    with contextlib.suppress(OSError):
        socket.socket.shutdown(connection, how)


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host, int(port)


def local_address_towards(address: str) -> str | None:
    """Returns this host's own IP address on the route to an address, or None if there is no route."""
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect(split_address(address))  # This picks a route, and sends nothing.
        return str(probe.getsockname()[0])
    return None


def set_tcp_options(connection: socket.socket) -> None:
    """Turns Nagle's algorithm off and keepalive on. It leaves Unix sockets alone."""
    if connection.family != socket.AF_INET:
        return
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in KEEPALIVE.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
