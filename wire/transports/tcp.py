"""The `tcp` transport, between any two hosts: the writer sends from its pool, and the receiver reads into its own.

A frame is a header, the target ranges and their bytes, and the receiver acknowledges each. At either end, a GPU
pool's bytes pass through staging buffers. Unless the receiver is on loopback alone, links run inside TLS, and its
address ends in `#` and its certificate's fingerprint. Only a link's own thread reads or writes its socket.
"""

import contextlib
import select
import socket
import ssl
import struct
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from wire.kv.memory import DevicePool, HostBytes, Memory
from wire.kv.plan import Copies, Ranges
from wire.kv.staging import DoubleBuffer
from wire.messages import Endpoint, TenancyId
from wire.transports.base import Binding, Link, LinkError, LinkEvents, LinkListener, Transport
from wire.transports.socket_links import OK, SocketLink, SocketListener, as_link_error
from wire.transports.sockets import is_loopback, listen_on, read_exactly, split_address
from wire.transports.tls import TlsServer, accept_tls, connect_tls

MAX_FRAME_RANGES = 65_536
MAX_SEND_BYTES = 4 * 2**20
"""The most bytes for one `send`. The socket's timeout applies to each call, and under TLS a call may not return until
it has sent all its bytes, so a larger one could time out while it is making progress."""

_HEADER = struct.Struct("<QQQ")  # slot, generation, count of ranges
_WORD = np.dtype("<i8")


def _host_side(pool: Memory) -> HostBytes | DoubleBuffer:
    """Returns the host memory that a socket reads or writes: the pool itself, or new staging buffers for a GPU's."""
    if isinstance(pool, DevicePool):
        return DoubleBuffer(pool)
    assert isinstance(pool, HostBytes)
    return pool


class TcpLink(SocketLink):
    """A writer's TCP connection."""

    def __init__(self, source: Memory, endpoint: Endpoint, key: str, name: str) -> None:
        self._source = _host_side(source)
        address, _, self._fingerprint = endpoint.address.partition("#")
        super().__init__("tcp", socket.AF_INET, split_address(address), key, name)

    def _start_tls(self, deadline: float) -> None:
        if self._fingerprint:
            self._socket = connect_tls(self._socket, self._fingerprint, deadline)
        elif not is_loopback(self._socket.getpeername()[0]):
            raise LinkError("the receiver is not on loopback, and its endpoint names no certificate")

    def _set_up(self, name: str, deadline: float) -> None:
        """Does nothing, since the socket is all that this link needs."""

    def _write(self, tenancy_id: TenancyId, copies: Copies) -> None:
        for first in range(0, len(copies.target.offsets), MAX_FRAME_RANGES):
            part = slice(first, first + MAX_FRAME_RANGES)
            source, target = (Ranges(side.offsets[part], side.lengths[part]) for side in copies)
            self._write_frame(tenancy_id, source, target)

    def _write_frame(self, tenancy_id: TenancyId, source: Ranges, target: Ranges) -> None:
        header = _HEADER.pack(tenancy_id.slot, tenancy_id.generation, len(target.offsets))
        self._socket.sendall(header + np.concatenate(target).astype(_WORD).tobytes())
        if isinstance(self._source, DoubleBuffer):
            self._source.send(source, lambda buffer, part: self._send(buffer.bytes.data[: part.size]))
        else:
            whole = self._source.bytes.data
            for piece in source.slices_to_write():
                self._send(whole[piece])
        read_exactly(self._socket, len(OK))

    def _send(self, rest: memoryview) -> None:
        while rest:
            rest = rest[self._socket.send(rest[:MAX_SEND_BYTES]) :]


@dataclass
class _WriteGrant:
    """The ranges that some links may write for one tenancy.

    The lock is held for each write to the pool, so no byte arrives once `revoke` has returned.
    """

    allowed: Ranges
    links: set[str] = field(default_factory=set)
    lock: threading.Lock = field(default_factory=threading.Lock)
    revoked: bool = False

    def require_unrevoked(self) -> None:
        if self.revoked:
            raise LinkError("its tenancy ended in the middle of a write")

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Guards one write to the pool."""
        with self.lock:
            self.require_unrevoked()
            yield

    def covers(self, ranges: Ranges) -> bool:
        """Returns whether each range is non-empty and lies within one of the allowed ranges."""
        containing = np.searchsorted(self.allowed.offsets, ranges.offsets, side="right") - 1
        room = self.allowed.offsets[containing] + self.allowed.lengths[containing] - ranges.offsets
        return bool(np.all((containing >= 0) & (ranges.lengths > 0) & (ranges.lengths <= room)))


class TcpListener(SocketListener):
    """Receives frames into the pool, and ends any link that writes outside its tenancy's pages."""

    def __init__(self, pool: Memory, binding: Binding, key: str, events: LinkEvents) -> None:
        self._pool = pool
        self._grants: dict[tuple[int, int], _WriteGrant] = {}
        server, address = listen_on(binding, TcpTransport.port_offset)
        is_local = is_loopback(server.getsockname()[0]) and binding.advertised in (None, binding.host)
        self._tls = None if is_local else TlsServer()
        if self._tls is not None:
            address += f"#{self._tls.fingerprint}"
        super().__init__(server, "tcp", address, key, events)

    def _wrap(self, connection: socket.socket) -> socket.socket:
        return connection if self._tls is None else self._tls.wrap(connection)

    def _start_tls(self, connection: socket.socket, deadline: float) -> None:
        if isinstance(connection, ssl.SSLSocket):
            accept_tls(connection, deadline)

    def allow(self, link: str, tenancy_id: TenancyId, allowed: Ranges) -> None:
        if link in self._links:
            self._grants.setdefault((tenancy_id.slot, tenancy_id.generation), _WriteGrant(allowed)).links.add(link)

    def revoke(self, tenancy_id: TenancyId) -> None:
        """Withdraws the tenancy's grant, and waits for any read into the pool that is under way."""
        if grant := self._grants.pop((tenancy_id.slot, tenancy_id.generation), None):
            grant.revoked = True  # Set first, or a reader that always has data could keep taking the lock.
            with grant.lock:
                pass

    def fence(self, link: str) -> None:
        self._shut_down(link, socket.SHUT_RDWR)

    def _serve(self, connection: socket.socket, link: str, deadline: float, confirm: Callable[[], None]) -> None:
        """Reads frames into the pool and acknowledges each, until the connection ends."""
        target = _host_side(self._pool)
        confirm()
        # With this, closing resets the connection. A mere end of file would leave a writer blocked in `send`.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        readable = select.poll()
        readable.register(connection, select.POLLIN)
        try:
            while start := connection.recv(_HEADER.size):
                try:
                    grant, ranges = self._read_header(connection, link, start)
                    connection.setblocking(False)  # No read may wait while it holds the grant's lock.
                    _read_ranges(connection, readable, target, ranges, grant)
                    connection.setblocking(True)
                except ConnectionError as error:
                    raise LinkError(f"a frame was cut off: {error}") from error
                connection.sendall(OK)
        except ssl.SSLError as error:
            raise LinkError(f"TLS failed: {error}") from error

    def _read_header(self, connection: socket.socket, link: str, start: bytes) -> tuple[_WriteGrant, Ranges]:
        """Reads the rest of a frame's header and its ranges, and raises LinkError unless the link may write them."""
        slot, generation, count = _HEADER.unpack(start + read_exactly(connection, _HEADER.size - len(start)))
        if count > MAX_FRAME_RANGES:
            raise LinkError(f"a frame has {count:,} ranges; the limit is {MAX_FRAME_RANGES:,}")
        words = np.frombuffer(read_exactly(connection, 2 * count * _WORD.itemsize), _WORD)
        ranges = Ranges(words[:count], words[count:])

        grant = self._grants.get((slot, generation))
        if grant is None or link not in grant.links:
            raise LinkError(f"it is not admitted to slot {slot}, generation {generation}")
        if not grant.covers(ranges):
            raise LinkError(f"it wrote outside the pages of slot {slot}")
        return grant, ranges


def _read_ranges(
    connection: socket.socket,
    readable: "select.poll",
    target: HostBytes | DoubleBuffer,
    ranges: Ranges,
    grant: _WriteGrant,
) -> None:
    """Reads a frame's bytes into the pool, through the staging buffers if the pool is on a GPU."""
    if isinstance(target, DoubleBuffer):
        # A read into a staging buffer leaves the lock to the copy that runs beside it.
        unlocked = contextlib.nullcontext()
        target.receive(ranges, lambda part: _read_into(connection, readable, part, grant, unlocked), grant.writing)
    else:
        whole = target.bytes.data
        for piece in ranges.slices():
            _read_into(connection, readable, whole[piece], grant, grant.lock)


def _read_into(
    connection: socket.socket,
    readable: "select.poll",
    rest: memoryview,
    grant: _WriteGrant,
    lock: contextlib.AbstractContextManager[object],
) -> None:
    """Fills a buffer from a non-blocking socket. The lock is held for each read, but never while waiting."""
    while rest:
        try:
            with lock:
                grant.require_unrevoked()
                count = connection.recv_into(rest)  # TLS hands over a record only once it has verified it.
        except (BlockingIOError, ssl.SSLWantReadError):
            readable.poll()  # A fence wakes this.
            continue
        if count == 0:
            raise ConnectionError("the writer closed the connection")
        rest = rest[count:]


class TcpTransport(Transport):
    """Sends KV over TCP. Every host has it."""

    name = "tcp"
    port_offset = 1

    def listen(self, pool: Memory, binding: Binding, key: str, events: LinkEvents) -> LinkListener:
        return TcpListener(pool, binding, key, events)

    def connect(self, source: Memory, endpoint: Endpoint, key: str, name: str) -> Link:
        with as_link_error("connecting over tcp"):
            return TcpLink(source, endpoint, key, name)
