"""Bounds the connections that a control port takes from peers that have not proved the secret.

libzmq accepts every connection, and spins when it has no descriptor for one. So pd opens the listening socket itself,
and pauses it with a socket filter, under which Linux drops requests to connect. Established connections are not
affected, and a peer's TCP repeats its request by itself.
"""

import asyncio
import contextlib
import ctypes
import os
import socket
import struct
import sys
import time
from collections import deque

from wire.rate_limited_log import RateLimitedLog

MAX_HANDSHAKES = 128
MAX_ACCEPTS_PER_S = 256
BACKLOG = 32
SPARE_DESCRIPTORS = BACKLOG + 8
"""Descriptors that are closed when the process runs out, so that libzmq can empty the backlog and stop spinning."""

RECHECK_S = 0.1

_SO_ATTACH_FILTER = 26
_SO_DETACH_FILTER = 27
_SYN = 0x02
_DROP_SYN = (  # classic BPF over the TCP header: opcode, jump if true, jump if false, operand
    (0x30, 0, 0, 13),  # Load the byte of flags.
    (0x45, 0, 1, _SYN),  # If SYN is set,
    (0x06, 0, 0, 0),  # drop the packet,
    (0x06, 0, 0, 0xFFFFFFFF),  # and else keep all of it.
)


class ThrottledListener:
    """A listening socket for libzmq that pauses while too many peers are unauthenticated, or descriptors have run out.

    Its owner reports what becomes of each connection.
    """

    def __init__(self, host: str, port: int, handshake_timeout_s: float) -> None:
        self._socket = socket.create_server((host, port), backlog=BACKLOG)
        self._socket.setblocking(False)
        self.address = "{}:{}".format(*self._socket.getsockname())
        self._handshake_timeout_s = handshake_timeout_s
        self._handshakes: dict[int, float] = {}  # when each descriptor was accepted, oldest first
        self._accepted_at: deque[float] = deque(maxlen=MAX_ACCEPTS_PER_S)
        self._spares: list[int] = []
        self._recheck: asyncio.TimerHandle | None = None  # while it is paused
        self._warnings = RateLimitedLog()
        self._take_spares()

    def duplicate(self) -> int:
        """Returns a descriptor of the socket that the caller must close."""
        return os.dup(self._socket.fileno())

    def on_accepted(self, descriptor: int) -> None:
        """Counts a new connection as unauthenticated, and pauses the port if that reaches a limit."""
        self._handshakes[descriptor] = time.monotonic()
        self._accepted_at.append(time.monotonic())
        if self._is_full():
            self._pause("too many have not proved the secret")

    def on_authenticated(self) -> None:
        """Stops counting one connection against the limits.

        libzmq does not say which connection it was, but the count is right whichever is removed.
        """
        if self._handshakes:
            self._handshakes.popitem()
        if self._accepted_at:
            self._accepted_at.pop()

    def on_disconnected(self, descriptor: int) -> bool:
        """Forgets a connection, and returns whether it was still counted as unauthenticated."""
        return self._handshakes.pop(descriptor, None) is not None

    def on_accept_failed(self, error_number: int) -> None:
        """Pauses the port and frees the spare descriptors, since the process has probably run out of them."""
        self._pause(os.strerror(error_number))
        self._release_spares()

    def close(self) -> None:
        if self._recheck is not None:
            self._recheck.cancel()
        self._release_spares()
        self._socket.close()

    def _is_full(self) -> bool:
        now = time.monotonic()
        if len(self._accepted_at) == MAX_ACCEPTS_PER_S and now - self._accepted_at[0] < 1:
            return True
        # libzmq ends a handshake at the timeout. So an older entry is that of an authenticated peer, for which
        # `on_authenticated` removed another entry, and it is not counted.
        return sum(now - at < self._handshake_timeout_s for at in self._handshakes.values()) >= MAX_HANDSHAKES

    def _pause(self, cause: str) -> None:
        if self._recheck is None:
            self._warnings.warn(f"the control port {self.address} takes no new connections for now: {cause}")
            _drop_new_connections(self._socket, True)
            self._recheck = asyncio.get_running_loop().call_later(RECHECK_S, self._resume_if_possible)

    def _resume_if_possible(self) -> None:
        if self._is_full() or not self._take_spares():
            self._recheck = asyncio.get_running_loop().call_later(RECHECK_S, self._resume_if_possible)
        else:
            self._recheck = None
            _drop_new_connections(self._socket, False)

    def _take_spares(self) -> bool:
        """Opens all the spare descriptors or none, and returns whether it has them."""
        try:
            while len(self._spares) < SPARE_DESCRIPTORS:
                self._spares.append(os.open(os.devnull, os.O_RDONLY))
        except OSError:
            self._release_spares()
        return bool(self._spares)

    def _release_spares(self) -> None:
        while self._spares:
            os.close(self._spares.pop())


def _drop_new_connections(server: socket.socket, drop: bool) -> None:
    """Attaches or detaches the filter that drops requests to connect.

    Only Linux has socket filters, and some of its sandboxes refuse them. There the port is never paused.
    """
    if sys.platform != "linux":
        return
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in _DROP_SYN))
    program = struct.pack("HP", len(_DROP_SYN), ctypes.addressof(code))
    with contextlib.suppress(OSError):
        server.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER if drop else _SO_DETACH_FILTER, program)
