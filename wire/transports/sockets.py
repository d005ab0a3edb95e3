"""What the transports that are set up over a stream socket share: the greeting, and a thread for each link."""

import contextlib
import hmac
import logging
import selectors
import socket
import threading
from abc import abstractmethod
from collections.abc import Iterator

from wire.messages import Endpoint
from wire.transports.base import Link, LinkError, LinkEvents, Listener

MAX_LINKS = 1024
GREETING_WAIT_S = 5.0
NAME_BYTES = 32
OK = b"\x01"

log = logging.getLogger(__name__)


@contextlib.contextmanager
def as_link_error(doing: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise LinkError(f"{doing}: {error}") from error


def read_exactly(connection: socket.socket, size: int) -> bytes:
    received = bytearray()
    while len(received) < size:
        piece = connection.recv(size - len(received))
        if not piece:
            raise ConnectionError("the peer closed the connection")
        received += piece
    return bytes(received)


class SocketLink(Link):
    def __init__(self, family: socket.AddressFamily, address: str | tuple[str, int], key: str, name: str) -> None:
        self._socket = socket.socket(family)
        try:
            self._socket.settimeout(GREETING_WAIT_S)
            self._socket.connect(address)
            self._socket.sendall(key.encode() + name.encode())
            self._finish_greeting()
        except BaseException:
            self._socket.close()
            raise

    @abstractmethod
    def _finish_greeting(self) -> None: ...

    def is_open(self) -> bool:
        try:
            with selectors.DefaultSelector() as selector:
                selector.register(self._socket, selectors.EVENT_READ)
                return not selector.select(0)
        except (OSError, ValueError):
            return False

    def close(self) -> None:
        self._socket.close()


class SocketListener(Listener):
    def __init__(self, server: socket.socket, transport: str, address: str, key: str, events: LinkEvents) -> None:
        self.endpoint = Endpoint(transport=transport, address=address)
        self._key = key
        self._server = server
        self._events = events
        self._links: dict[str, socket.socket] = {}
        self._room = threading.Semaphore(MAX_LINKS)
        self._closed = threading.Event()
        threading.Thread(target=self._accept, name=f"{transport}-accept", daemon=True).start()

    @abstractmethod
    def _serve(self, connection: socket.socket, link: str) -> None:
        """Answers the greeting, and returns or raises only when the link can write no more."""

    def _shut_down(self, link: str, how: int) -> None:
        if connection := self._links.get(link):
            with contextlib.suppress(OSError):
                connection.shutdown(how)

    def close(self) -> None:
        self._closed.set()
        with contextlib.suppress(OSError):
            self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()
        for link in list(self._links):
            self.fence(link)

    def _accept(self) -> None:
        while not self._closed.is_set():
            try:
                connection, _ = self._server.accept()
            except OSError:  # closed, or out of descriptors for now
                self._closed.wait(0.1)
                continue
            if self._room.acquire(blocking=False):
                threading.Thread(target=self._host, args=(connection,), name="link", daemon=True).start()
            else:
                connection.close()

    def _host(self, connection: socket.socket) -> None:
        with connection:
            try:
                link = self._greet(connection)
            except (OSError, ValueError) as error:
                log.warning("refused a %s link: %s", self.endpoint.transport, error)
            else:
                self._run(connection, link)
        self._room.release()

    def _greet(self, connection: socket.socket) -> str:
        connection.settimeout(GREETING_WAIT_S)
        if not hmac.compare_digest(read_exactly(connection, NAME_BYTES), self._key.encode()):
            raise ValueError("wrong key")
        link = read_exactly(connection, NAME_BYTES).decode("ascii")
        connection.settimeout(None)
        if self._links.setdefault(link, connection) is not connection:
            raise ValueError("its name is in use")
        return link

    def _run(self, connection: socket.socket, link: str) -> None:
        self._events.up(link)
        try:
            self._serve(connection, link)
        except OSError:
            pass  # The writer has gone.
        except LinkError as error:
            log.warning("ended a %s link: %s", self.endpoint.transport, error)
        finally:
            del self._links[link]
            self._events.down(link)
