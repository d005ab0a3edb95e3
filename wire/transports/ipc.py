"""The `ipc` transport, between GPU pools of one Linux host: the writer maps the receiver's pool and copies into it.

The socket and the fence are those of `shm`. But a killed writer's socket may close while its copy kernel still runs.
So a link ends only once the writer has said that it has unmapped the pool, or its process has exited altogether.
"""

import contextlib
import os
import select
import socket
import struct
from collections.abc import Callable

from wire.kv.memory import DeviceError, DevicePool, Memory, PeerPool
from wire.kv.plan import Copies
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
from wire.transports.shm import LocalListener
from wire.transports.socket_links import OK, SocketLink, as_link_error, read_ok, refuse, require_inside
from wire.transports.sockets import read_exactly, seconds_until

UNMAPPED = b"\x02"

_OFFER = struct.Struct("<QH")  # the pool's size, and the length of the handle that follows


class IpcLink(SocketLink):
    """A writer's mapping of the receiver's GPU pool."""

    def __init__(self, source: DevicePool, endpoint: Endpoint, key: str, name: str) -> None:
        self._source = source
        self._cleanup = contextlib.ExitStack()
        super().__init__("ipc", socket.AF_UNIX, f"\0{endpoint.address}", key, name)

    def _set_up(self, name: str, deadline: float) -> None:
        """Maps the pool, and passes a pidfd with which the receiver can wait for this process to exit."""
        read_ok(self._socket, deadline)
        self._target_bytes, length = _OFFER.unpack(read_exactly(self._socket, _OFFER.size, deadline))
        self._target = self._open(read_exactly(self._socket, length, deadline))
        self._cleanup.callback(self._unmap)

        pidfd = os.pidfd_open(os.getpid())
        try:
            socket.send_fds(self._socket, [OK], [pidfd])
        finally:
            os.close(pidfd)

    def _open(self, handle: bytes) -> PeerPool:
        try:
            return self._source.open(handle, self._target_bytes)
        except DeviceError as error:
            refuse(self._socket, str(error))
            raise

    def _write(self, tenancy_id: TenancyId, copies: Copies) -> None:
        require_inside(copies, self._source.size, self._target_bytes)
        self._target.write(copies)
        self._require_open()  # A copy into a dead receiver's memory may succeed.

    def _unmap(self) -> None:
        with contextlib.suppress(DeviceError):  # A device that has failed runs no more kernels either.
            self._target.close()
        with contextlib.suppress(OSError):
            self._socket.sendall(UNMAPPED)

    def close(self) -> None:
        self._cleanup.close()
        super().close()


class IpcListener(LocalListener):
    """Passes the pool's IPC handle to each writer, and watches the writer's process."""

    def __init__(self, pool: DevicePool, key: str, events: LinkEvents) -> None:
        self._pool = pool  # It must outlive every mapping.
        self._handle = pool.export()
        super().__init__("ipc", key, events)

    def _share_pool(self, connection: socket.socket, deadline: float, confirm: Callable[[], None]) -> None:
        connection.sendall(OK + _OFFER.pack(self._pool.size, len(self._handle)) + self._handle)
        pidfd = _receive_pidfd(connection, deadline)
        try:
            confirm()
            if not _has_unmapped(connection):
                exited = select.poll()
                exited.register(pidfd, select.POLLIN)
                exited.poll()
        finally:
            os.close(pidfd)


def _receive_pidfd(connection: socket.socket, deadline: float) -> int:
    """Returns the pidfd that the writer passes, or raises LinkError with the cause of its refusal."""
    connection.settimeout(seconds_until(deadline))
    if connection.recv(1, socket.MSG_PEEK) != OK:
        read_ok(connection, deadline, "the writer")
    _, descriptors, _, _ = socket.recv_fds(connection, len(OK), 1)
    if not descriptors:
        raise LinkError("the writer passed no descriptor of its process")
    return descriptors[0]


def _has_unmapped(connection: socket.socket) -> bool:
    """Waits for the link's end, and returns whether the writer said that it has unmapped the pool."""
    with contextlib.suppress(OSError):
        return connection.recv(1) == UNMAPPED
    return False


class IpcTransport(Transport):
    """Copies between GPU pools through CUDA or HIP IPC."""

    name = "ipc"

    def __init__(self, options: TransportOptions) -> None:
        if not options.on_device:
            raise TransportUnavailable("the ipc transport needs a pool on a GPU; use --transport shm")
        try:
            os.close(os.pidfd_open(os.getpid()))
        except (AttributeError, OSError) as error:
            raise TransportUnavailable(f"the ipc transport needs the pidfd_open of Linux 5.3: {error}") from error
        super().__init__(options)

    def listen(self, pool: Memory, binding: Binding, key: str, events: LinkEvents) -> LinkListener:
        assert isinstance(pool, DevicePool)
        try:
            return IpcListener(pool, key, events)
        except DeviceError as error:
            raise TransportUnavailable(f"the ipc transport cannot export the pool: {error}") from error

    def connect(self, source: Memory, endpoint: Endpoint, key: str, name: str) -> Link:
        assert isinstance(source, DevicePool)
        with as_link_error("connecting over ipc"):
            return IpcLink(source, endpoint, key, name)
