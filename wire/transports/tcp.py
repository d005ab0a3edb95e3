"""Between any two hosts: the writer sends from its pool, and a thread of the receiver reads into its own."""

import select
import socket
import struct
import threading
from dataclasses import dataclass, field

import numpy as np

from wire.memory import PoolMemory
from wire.messages import Endpoint, Ticket
from wire.plan import Copies, Ranges
from wire.transports.base import Link, LinkError, LinkEvents, Listener, Transport
from wire.transports.sockets import OK, SocketLink, SocketListener, as_link_error, read_exactly

MAX_FRAME_RANGES = 65_536
STALL_S = 30.0
"""A write fails when it has moved no byte for this long."""

_HEADER = struct.Struct("<QQQ")  # slot, generation, count of ranges
_WORD = np.dtype("<i8")


def _tune(connection: socket.socket) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)


class TcpLink(SocketLink):
    def __init__(self, source: PoolMemory, endpoint: Endpoint, key: str, name: str) -> None:
        self._source = source.bytes.data
        host, _, port = endpoint.address.rpartition(":")
        super().__init__(socket.AF_INET, (host, int(port)), key, name)

    def _finish_greeting(self) -> None:
        _tune(self._socket)
        read_exactly(self._socket, len(OK))
        self._socket.settimeout(STALL_S)

    def write(self, ticket: Ticket, copies: Copies) -> None:
        with as_link_error("writing over tcp"):
            for first in range(0, len(copies.target.offsets), MAX_FRAME_RANGES):
                part = slice(first, first + MAX_FRAME_RANGES)
                source, target = (Ranges(side.offsets[part], side.lengths[part]) for side in copies)
                self._write_frame(ticket, source, target)

    def _write_frame(self, ticket: Ticket, source: Ranges, target: Ranges) -> None:
        header = _HEADER.pack(ticket.slot, ticket.generation, len(target.offsets))
        self._socket.sendall(header + np.concatenate(target).astype(_WORD).tobytes())
        for piece in source.slices():
            rest = self._source[piece]
            while rest:
                rest = rest[self._socket.send(rest) :]
        read_exactly(self._socket, len(OK))


@dataclass
class _Grant:
    """The lock is held for each read into the pool, so no byte lands once `revoke` has returned."""

    extent: Ranges
    links: set[str] = field(default_factory=set)
    lock: threading.Lock = field(default_factory=threading.Lock)
    revoked: bool = False

    def covers(self, ranges: Ranges) -> bool:
        homes = np.searchsorted(self.extent.offsets, ranges.offsets, side="right") - 1
        room = self.extent.offsets[homes] + self.extent.lengths[homes] - ranges.offsets
        return bool(np.all((homes >= 0) & (ranges.lengths > 0) & (ranges.lengths <= room)))


class TcpListener(SocketListener):
    def __init__(self, pool: PoolMemory, host: str, key: str, events: LinkEvents) -> None:
        self._pool = pool.bytes.data
        self._grants: dict[tuple[int, int], _Grant] = {}
        server = socket.create_server((host, 0))
        super().__init__(server, "tcp", f"{host}:{server.getsockname()[1]}", key, events)

    def allow(self, link: str, ticket: Ticket, extent: Ranges) -> None:
        if link in self._links:
            self._grants.setdefault((ticket.slot, ticket.generation), _Grant(extent)).links.add(link)

    def revoke(self, ticket: Ticket) -> None:
        if grant := self._grants.pop((ticket.slot, ticket.generation), None):
            with grant.lock:
                grant.revoked = True

    def fence(self, link: str) -> None:
        self._shut_down(link, socket.SHUT_RDWR)

    def _serve(self, connection: socket.socket, link: str) -> None:
        _tune(connection)
        readable = select.poll()
        readable.register(connection, select.POLLIN)
        while True:
            connection.sendall(OK)
            grant, ranges = self._read_header(connection, link)
            for piece in ranges.slices():
                _read_into(connection, readable, self._pool[piece], grant)

    def _read_header(self, connection: socket.socket, link: str) -> tuple[_Grant, Ranges]:
        slot, generation, count = _HEADER.unpack(read_exactly(connection, _HEADER.size))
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


def _read_into(connection: socket.socket, readable: "select.poll", rest: memoryview, grant: _Grant) -> None:
    while rest:
        try:
            with grant.lock:
                if grant.revoked:
                    raise LinkError("its tenancy ended in the middle of a write")
                count = connection.recv_into(rest, 0, socket.MSG_DONTWAIT)
        except BlockingIOError:
            readable.poll()  # A fence wakes this.
            continue
        if count == 0:
            raise ConnectionError("the writer closed the connection")
        rest = rest[count:]


class Tcp(Transport):
    name = "tcp"

    def listen(self, pool: PoolMemory, host: str, key: str, events: LinkEvents) -> Listener:
        return TcpListener(pool, host, key, events)

    def connect(self, source: PoolMemory, endpoint: Endpoint, key: str, name: str) -> Link:
        with as_link_error("connecting over tcp"):
            return TcpLink(source, endpoint, key, name)
