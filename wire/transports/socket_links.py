"""The life cycle that all links share, since each is set up over a stream socket and ends with it.

1. The writer connects, TLS starts if the transport uses it, and both ends prove the key.
2. The transport sets itself up, for example by passing the pool's descriptor or a remote key.
3. The receiver sends OK, and the writer answers OK. The receiver then reports the link as up, and sends a last OK.
4. The receiver serves the link on a thread of its own. That thread reports it as down once no byte can arrive on it.

During set-up either end may send REFUSED and a cause in place of OK.
"""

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
"""The timeout from the handshake until the link is up. Registering a large pool with a NIC touches all its pages."""
STALL_S = 30.0
"""A write fails when it has not advanced for this long."""

OK = b"\x01"
REFUSED = b"\x00"
_CAUSE_LENGTH = struct.Struct("<H")

log = logging.getLogger(__name__)


@contextlib.contextmanager
def as_link_error(doing: str) -> Iterator[None]:
    """Turns an I/O error into a LinkError whose text starts with what was being done."""
    try:
        yield
    except LinkNameUsed:
        raise
    except (OSError, ValueError, LinkError) as error:
        raise LinkError(f"{doing}: {error}") from error


def read_ok(connection: socket.socket, deadline: float, sender: str = "the peer") -> None:
    """Reads one status byte, and raises LinkError unless it is OK. The error holds the cause of a refusal."""
    status = read_exactly(connection, len(OK), deadline)
    if status == REFUSED:
        (length,) = _CAUSE_LENGTH.unpack(read_exactly(connection, _CAUSE_LENGTH.size, deadline))
        raise LinkError(f"{sender} refused: {read_exactly(connection, length, deadline).decode(errors='replace')}")
    if status != OK:
        raise LinkError(f"{sender} sent {status!r} where {OK!r} was due")


def refuse(connection: socket.socket, cause: str) -> None:
    """Sends REFUSED and its cause, if the peer is still there."""
    text = cause.encode()[: 2**16 - 1]
    with contextlib.suppress(OSError):
        connection.sendall(REFUSED + _CAUSE_LENGTH.pack(len(text)) + text)


def require_inside(copies: Copies, source_bytes: int, target_bytes: int) -> None:
    """Raises LinkError unless every range lies inside its pool. Copies between raw addresses have no other check."""
    lengths = copies.source.lengths
    for whose, ranges, size in (("writer's", copies.source, source_bytes), ("receiver's", copies.target, target_bytes)):
        if np.any((ranges.offsets < 0) | (lengths < 0) | (lengths > size - ranges.offsets)):
            raise LinkError(f"a range lies outside the {size:,} bytes of the {whose} pool")


class SocketLink(Link):
    """A writer's end of a link. The constructor connects, authenticates and sets the link up."""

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
            self._start_tls(deadline)
            handshake_as_writer(self._socket, transport, key, name, deadline)

            deadline = time.monotonic() + SET_UP_WAIT_S
            self._set_up(name, deadline)
            self._confirm(deadline)
            self._socket.settimeout(STALL_S)
        except BaseException:
            self.close()
            raise

    def _start_tls(self, deadline: float) -> None:
        """Starts TLS before the handshake, if the transport uses it."""

    @abstractmethod
    def _set_up(self, name: str, deadline: float) -> None:
        """Runs the transport's own part of the set-up, after the handshake."""

    @abstractmethod
    def _write(self, tenancy_id: TenancyId, copies: Copies) -> None:
        """Copies the ranges in the transport's own way. `write` closes the link if this raises."""

    def _confirm(self, deadline: float) -> None:
        """Exchanges the three OKs that bring the link up."""
        read_ok(self._socket, deadline)
        try:
            self._socket.sendall(OK)
            read_ok(self._socket, deadline)
        except (OSError, LinkError) as error:
            raise LinkNameUsed(f"the {self._transport} link ended as it came up: {error}") from error

    def write(self, tenancy_id: TenancyId, copies: Copies) -> None:
        try:
            with as_link_error(f"writing over {self._transport}"):
                self._require_open()
                self._write(tenancy_id, copies)
        except BaseException:
            self.close()  # The caller may now reuse the source, so nothing may stay queued.
            raise

    def _require_open(self) -> None:
        if not self.is_open():
            raise LinkError("the link has ended")

    def is_open(self) -> bool:
        """Returns whether the link is still up. A receiver only sends replies, so a readable socket means it ended."""
        if self._socket.fileno() < 0:
            return False
        readable = select.poll()
        readable.register(self._socket, select.POLLIN)
        return not readable.poll(0)

    def close(self) -> None:
        self._socket.close()


class SocketListener(LinkListener):
    """A receiver's end of a transport. One thread accepts connections, and each connection gets a thread of its own."""

    def __init__(self, server: socket.socket, transport: str, address: str, key: str, events: LinkEvents) -> None:
        self.endpoint = Endpoint(transport=transport, address=address)
        self._key = key
        self._server = server
        self._events = events
        self._links: dict[str, socket.socket] = {}
        self._links_lock = threading.Lock()  # A connection is not closed while another thread shuts it down.
        self._handshakes = HandshakeSlots()
        self._warnings = RateLimitedLog()
        self._closed = threading.Event()
        threading.Thread(target=self._accept_loop, name=f"{transport}-accept", daemon=True).start()

    @abstractmethod
    def _serve(self, connection: socket.socket, link: str, deadline: float, confirm: Callable[[], None]) -> None:
        """Sets the link up by the deadline, calls `confirm`, and returns only when the link can write no more."""

    def _wrap(self, connection: socket.socket) -> socket.socket:
        """Returns the socket to use in place of a new connection. It must not wait for the peer."""
        return connection

    def _start_tls(self, connection: socket.socket, deadline: float) -> None:
        """Starts TLS before the handshake, if the transport uses it."""

    def _shut_down(self, link: str, how: int) -> None:
        with self._links_lock:
            if connection := self._links.get(link):
                shut_down(connection, how)

    def close(self) -> None:
        """Stops accepting connections, and fences every link."""
        self._closed.set()
        shut_down(self._server, socket.SHUT_RDWR)
        self._server.close()
        for link in list(self._links):
            self.fence(link)

    def _accept_loop(self) -> None:
        """Accepts connections until the listener closes, and starts a thread for each."""
        while not self._closed.is_set():
            try:
                connection, _ = self._server.accept()
            except OSError as error:  # closed, or out of descriptors for now
                if not self._closed.wait(ACCEPT_RETRY_S):
                    self._warnings.warn(f"cannot accept a {self.endpoint.transport} link", error)
                continue
            with contextlib.suppress(OSError):  # The peer has gone already.
                connection = self._wrap(connection)
                slot = self._handshakes.take(connection)
                thread = threading.Thread(target=self._handle_connection, args=(connection, slot), name="link")
                thread.daemon = True
                thread.start()

    def _handle_connection(self, connection: socket.socket, slot: HandshakeSlot) -> None:
        """Runs on a connection's own thread: it authenticates the peer, and then serves its link."""
        with connection:
            try:
                link = self._authenticate(connection, time.monotonic() + HANDSHAKE_TIMEOUT_S)
            except LinkError as error:
                self._handshakes.failed(slot)
                cause, _, detail = str(error).partition(": ")
                self._warnings.warn(f"refused a {self.endpoint.transport} link: {cause}", detail or None)
            else:
                self._handshakes.succeeded(slot)
                self._run_link(connection, link)

    def _authenticate(self, connection: socket.socket, deadline: float) -> str:
        """Runs the handshake, and returns the link's name.

        Up to its first colon, an error's text is one of a fixed few, so that the log can rate-limit it.
        """
        try:
            set_tcp_options(connection)
            self._start_tls(connection, deadline)
            return handshake_as_receiver(connection, self.endpoint.transport, self._key, deadline)
        except (OSError, ValueError) as error:
            raise LinkError(f"its handshake failed: {error}") from error

    def _register(self, connection: socket.socket, link: str) -> None:
        """Records a link under its name, or raises LinkError if the name is in use or there are too many links."""
        with self._links_lock:
            if link in self._links:
                raise LinkError("the link's name is in use")
            if len(self._links) >= MAX_LINKS:
                raise LinkError(f"this node has its limit of {MAX_LINKS:,} links")
            self._links[link] = connection

    def _run_link(self, connection: socket.socket, link: str) -> None:
        """Serves an authenticated link until it ends, and reports `up` and `down` if it ever came up."""
        deadline = time.monotonic() + SET_UP_WAIT_S
        is_up = False

        def confirm() -> None:
            """Reports the link as up, but only once the writer has said OK.

            A writer whose set-up fails tries the same name on the next transport, so no event may come earlier.
            """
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
