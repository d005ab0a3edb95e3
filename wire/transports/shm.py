"""The `shm` transport, between processes of one Linux host: the writer maps the receiver's pool and copies into it.

The pool's descriptor is passed over a Unix socket in the abstract namespace, so there is no file to leave behind.
The receiver cannot take the mapping back. So a link ends only when the writer's end of the socket closes, which means
that the writer has unmapped the pool or died.
"""

import mmap
import os
import secrets
import socket
import struct
import sys
from abc import abstractmethod
from collections.abc import Callable

import numpy as np

from wire.kv.memory import Memory, PoolMemory
from wire.kv.plan import Copies, Ranges
from wire.messages import Endpoint, TenancyId
from wire.transports.base import (
    Binding,
    Link,
    LinkError,
    LinkEvents,
    LinkListener,
    Transport,
    TransportOptions,
    TransportUnavailable,
)
from wire.transports.socket_links import OK, SocketLink, SocketListener, as_link_error, read_ok
from wire.transports.sockets import BACKLOG

_CREDENTIALS = struct.Struct("iII")  # process, user, group


class ShmLink(SocketLink):
    """A writer's mapping of the receiver's pool."""

    def __init__(self, source: PoolMemory, endpoint: Endpoint, key: str, name: str) -> None:
        self._source = source.bytes
        super().__init__("shm", socket.AF_UNIX, f"\0{endpoint.address}", key, name)

    def _set_up(self, name: str, deadline: float) -> None:
        read_ok(self._socket, deadline)
        _, descriptors, _, _ = socket.recv_fds(self._socket, len(OK), 1)
        if not descriptors:
            raise LinkError("the receiver passed no memory")
        try:
            self._target = np.frombuffer(mmap.mmap(descriptors[0], 0), np.uint8)
        finally:
            os.close(descriptors[0])

    def _write(self, tenancy_id: TenancyId, copies: Copies) -> None:
        for source, target in zip(copies.source.slices_to_write(), copies.target.slices_to_write(), strict=True):
            self._target[target] = self._source[source]  # numpy releases the GIL.
        self._require_open()  # A copy into a dead receiver's memory succeeds.

    def close(self) -> None:
        """Unmaps the pool, and only then closes the socket, whose end tells the receiver that the pages are safe."""
        self._target = np.empty(0, np.uint8)
        super().close()


class LocalListener(SocketListener):
    """A listener for writers that map the pool, which must run on this host and as this user."""

    def __init__(self, transport: str, key: str, events: LinkEvents) -> None:
        address = f"pd-{secrets.token_hex(16)}"
        server = socket.socket(socket.AF_UNIX)
        server.bind(f"\0{address}")
        server.listen(BACKLOG)
        super().__init__(server, transport, address, key, events)

    @abstractmethod
    def _share_pool(self, connection: socket.socket, deadline: float, confirm: Callable[[], None]) -> None:
        """Does the work of `_serve` for a writer whose user has been checked."""

    def _serve(self, connection: socket.socket, link: str, deadline: float, confirm: Callable[[], None]) -> None:
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        _, user, _ = _CREDENTIALS.unpack(credentials)
        if user != os.geteuid():
            raise LinkError(f"the writer runs as user {user}, and this node as {os.geteuid()}")
        self._share_pool(connection, deadline, confirm)

    def allow(self, link: str, tenancy_id: TenancyId, allowed: Ranges) -> None:
        """Does nothing, since a writer that has the mapping can write anywhere."""

    def revoke(self, tenancy_id: TenancyId) -> None:
        """Does nothing, since a mapping cannot be taken back."""

    def fence(self, link: str) -> None:
        """Asks the writer to close the link."""
        self._shut_down(link, socket.SHUT_WR)


class ShmListener(LocalListener):
    """Passes the pool's memfd to each writer."""

    def __init__(self, pool: PoolMemory, key: str, events: LinkEvents) -> None:
        self._pool = pool
        super().__init__("shm", key, events)

    def _share_pool(self, connection: socket.socket, deadline: float, confirm: Callable[[], None]) -> None:
        assert self._pool.descriptor is not None
        connection.sendall(OK)
        socket.send_fds(connection, [OK], [self._pool.descriptor])
        confirm()
        while connection.recv(1):
            pass


class ShmTransport(Transport):
    """Copies between host pools through shared memory."""

    name = "shm"

    def __init__(self, options: TransportOptions) -> None:
        if sys.platform != "linux" or not hasattr(os, "memfd_create"):
            raise TransportUnavailable("the shm transport needs Linux; use --transport tcp")
        if options.on_device:
            raise TransportUnavailable("the shm transport cannot reach a pool on a GPU; use --transport ipc")
        super().__init__(options)

    def listen(self, pool: Memory, binding: Binding, key: str, events: LinkEvents) -> LinkListener:
        assert isinstance(pool, PoolMemory)
        return ShmListener(pool, key, events)

    def connect(self, source: Memory, endpoint: Endpoint, key: str, name: str) -> Link:
        assert isinstance(source, PoolMemory)
        with as_link_error("connecting over shm"):
            return ShmLink(source, endpoint, key, name)
