"""What the transports that are set up over a stream socket share: a link's life, and a thread for each."""

import contextlib
import logging
import select
import socket
import struct
import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator

import numpy as np

from wire.kv.memory import DeviceError
from wire.kv.plan import Copies
from wire.messages import Endpoint, TenancyId
from wire.rate_limited_log import RateLimitedLog
from wire.transports.base import Link, LinkError, LinkEvents, LinkListener, LinkNameUsed
from wire.transports.handshake import (
    HANDSHAKE_TIMEOUT_S,
    HandshakeSlot,
    HandshakeSlots,
    handshake_as_receiver,
    handshake_as_writer,
)
from wire.transports.sockets import read_exactly, set_tcp_options, shut_down

MAX_LINKS = 1024
ACCEPT_RETRY_S = 0.1
SET_UP_WAIT_S = 60.0
"""From the greeting until the link is up. Registering a large pool with a NIC touches all its pages."""
STALL_S = 30.0
"""A write fails when it has not advanced for this long."""

OK = b"\x01"
REFUSED = b"\x00"
_CAUSE_LENGTH = struct.Struct("<H")

log = logging.getLogger(__name__)


@contextlib.contextmanager
def as_link_error(doing: str) -> Iterator[None]:
    try:
        yield
    except LinkNameUsed:
        raise
    except (OSError, ValueError, LinkError) as error:
        raise LinkError(f"{doing}: {error}") from error


def read_ok(connection: socket.socket, deadline: float, speaker: str = "the peer") -> None:
    answer = read_exactly(connection, len(OK), deadline)
    if answer == REFUSED:
        (length,) = _CAUSE_LENGTH.unpack(read_exactly(connection, _CAUSE_LENGTH.size, deadline))
        raise LinkError(f"{speaker} refused: {read_exactly(connection, length, deadline).decode(errors='replace')}")
    if answer != OK:
        raise LinkError(f"{speaker} sent {answer!r} where {OK!r} was due")


def refuse(connection: socket.socket, cause: str) -> None:
    text = cause.encode()[: 2**16 - 1]
    with contextlib.suppress(OSError):
        connection.sendall(REFUSED + _CAUSE_LENGTH.pack(len(text)) + text)


def require_inside(copies: Copies, source_bytes: int, target_bytes: int) -> None:
    """For those who copy between bare addresses."""
    lengths = copies.source.lengths
    for whose, ranges, size in (("writer's", copies.source, source_bytes), ("receiver's", copies.target, target_bytes)):
        if np.any((ranges.offsets < 0) | (lengths < 0) | (lengths > size - ranges.offsets)):
            raise LinkError(f"a range lies outside the {size:,} bytes of the {whose} pool")


class SocketLink(Link):
    def __init__(
        self, transport: str, family: socket.AddressFamily, address: str | tuple[str, int], key: str, name: str
    ) -> None:
        self._transport = transport
        self._socket = socket.socket(family)
        try:
            deadline = time.monotonic() + HANDSHAKE_TIMEOUT_S
            self._socket.settimeout(HANDSHAKE_TIMEOUT_S)
            self._socket.connect(address)
            set_tcp_options(self._socket)
            self._secure(deadline)
            handshake_as_writer(self._socket, transport, key, name, deadline)

            deadline = time.monotonic() + SET_UP_WAIT_S
            self._set_up(name, deadline)
            self._confirm(deadline)
            self._socket.settimeout(STALL_S)
        except BaseException:
            self.close()
            raise

    def _secure(self, deadline: float) -> None:
        """Runs whatever comes before the greeting."""

    @abstractmethod
    def _set_up(self, name: str, deadline: float) -> None: ...

    @abstractmethod
    def _write(self, ticket: TenancyId, copies: Copies) -> None: ...

    def _confirm(self, deadline: float) -> None:
        read_ok(self._socket, deadline)
        try:
            self._socket.sendall(OK)
            read_ok(self._socket, deadline)
        except (OSError, LinkError) as error:
            raise LinkNameUsed(f"the {self._transport} link ended as it came up: {error}") from error

    def write(self, ticket: TenancyId, copies: Copies) -> None:
        try:
            with as_link_error(f"writing over {self._transport}"):
                self._require_open()
                self._write(ticket, copies)
        except BaseException:
            self.close()  # The caller may now reuse the source, so nothing may stay queued.
            raise

    def _require_open(self) -> None:
        if not self.is_open():
            raise LinkError("the link has ended")

    def is_open(self) -> bool:
        """A receiver sends nothing unasked, so anything to read is the end."""
        if self._socket.fileno() < 0:
            return False
        readable = select.poll()
        readable.register(self._socket, select.POLLIN)
        return not readable.poll(0)

    def close(self) -> None:
        self._socket.close()


class SocketListener(LinkListener):
    def __init__(self, server: socket.socket, transport: str, address: str, key: str, events: LinkEvents) -> None:
        self.endpoint = Endpoint(transport=transport, address=address)
        self._key = key
        self._server = server
        self._events = events
        self._links: dict[str, socket.socket] = {}
        self._links_lock = threading.Lock()  # A connection is not closed while another thread shuts it down.
        self._handshakes = HandshakeSlots()
        self._complaints = RateLimitedLog()
        self._closed = threading.Event()
        threading.Thread(target=self._accept, name=f"{transport}-accept", daemon=True).start()

    @abstractmethod
    def _serve(self, connection: socket.socket, link: str, deadline: float, confirm: Callable[[], None]) -> None:
        """Sets the link up by the deadline, calls `confirm`, and ends only when the link can write no more."""

    def _wrap(self, connection: socket.socket) -> socket.socket:
        """Returns the socket to use in place of a new connection. It must not wait for the peer."""
        return connection

    def _secure(self, connection: socket.socket, deadline: float) -> None:
        """Runs whatever comes before the greeting."""

    def _shut_down(self, link: str, how: int) -> None:
        with self._links_lock:
            if connection := self._links.get(link):
                shut_down(connection, how)

    def close(self) -> None:
        self._closed.set()
        shut_down(self._server, socket.SHUT_RDWR)
        self._server.close()
        for link in list(self._links):
            self.fence(link)

    def _accept(self) -> None:
        while not self._closed.is_set():
            try:
                connection, _ = self._server.accept()
            except OSError as error:  # closed, or out of descriptors for now
                if not self._closed.wait(ACCEPT_RETRY_S):
                    self._complaints.warn(f"cannot accept a {self.endpoint.transport} link", error)
                continue
            with contextlib.suppress(OSError):  # The peer has gone already.
                connection = self._wrap(connection)
                slot = self._handshakes.take(connection)
                threading.Thread(target=self._host, args=(connection, slot), name="link", daemon=True).start()

    def _host(self, connection: socket.socket, slot: HandshakeSlot) -> None:
        with connection:
            try:
                link = self._greet(connection, time.monotonic() + HANDSHAKE_TIMEOUT_S)
            except LinkError as error:
                self._handshakes.failed(slot)
                cause, _, detail = str(error).partition(": ")
                self._complaints.warn(f"refused a {self.endpoint.transport} link: {cause}", detail or None)
            else:
                self._handshakes.succeeded(slot)
                self._run(connection, link)

    def _greet(self, connection: socket.socket, deadline: float) -> str:
        """Returns the link's name. An error's text is one of a fixed few, up to its first colon."""
        try:
            set_tcp_options(connection)
            self._secure(connection, deadline)
            return handshake_as_receiver(connection, self.endpoint.transport, self._key, deadline)
        except (OSError, ValueError) as error:
            raise LinkError(f"its greeting failed: {error}") from error

    def _register(self, connection: socket.socket, link: str) -> None:
        with self._links_lock:
            if link in self._links:
                raise LinkError("the link's name is in use")
            if len(self._links) >= MAX_LINKS:
                raise LinkError(f"this node has its limit of {MAX_LINKS:,} links")
            self._links[link] = connection

    def _run(self, connection: socket.socket, link: str) -> None:
        deadline = time.monotonic() + SET_UP_WAIT_S
        is_up = False

        def confirm() -> None:
            """A writer whose set-up fails takes its name to the next transport. So events wait for its word."""
            nonlocal is_up
            connection.sendall(OK)
            read_ok(connection, deadline)
            connection.settimeout(None)
            is_up = True
            self._events.up(link)
            connection.sendall(OK)

        try:
            self._register(connection, link)
            if self._closed.is_set():
                raise LinkError("the listener has closed")
            self._serve(connection, link, deadline, confirm)
        except (OSError, LinkError) as error:
            if not is_up:
                log.warning("refused a %s link: %s", self.endpoint.transport, error)
                refuse(connection, str(error))
            elif isinstance(error, LinkError | DeviceError):  # Any other error says that the writer has gone.
                log.warning("ended a %s link: %s", self.endpoint.transport, error)
        finally:
            with self._links_lock:
                if self._links.get(link) is connection:
                    del self._links[link]
            if is_up:
                self._events.down(link)
