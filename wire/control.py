"""The ZeroMQ sockets that carry control messages.

Sending never blocks: a message that cannot be queued is dropped, and the protocol's timers make up for it.
"""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import AsyncIterator, Sequence
from enum import Enum, auto

import zmq
import zmq.asyncio
from pydantic import TypeAdapter
from zmq.utils.monitor import parse_monitor_message

from wire.auth import HANDSHAKE_FAILURES, CurveAuthenticator, describe_handshake_failure, set_client_keys
from wire.codec import MAX_FRAME_BYTES, MESSAGES, BadFrame, MessageT, decode_as, encode
from wire.kv.layout import Frozen
from wire.messages import ControlMessage, MessageRefused
from wire.rate_limited_log import RateLimitedLog
from wire.throttle import ThrottledListener

QUEUED_MESSAGES = 10_000
"""The most messages that ZeroMQ queues for each peer and direction."""

CUT_OFF_BYTES = 4 * MAX_FRAME_BYTES
"""ZeroMQ closes the connection at a frame longer than this, without reading it or saying why."""

HANDSHAKE_TIMEOUT_MS = 5_000
UNACKNOWLEDGED_MS = 15_000
"""TCP drops a connection whose data goes unacknowledged for this long, so that the peer is dialled again."""

REDIAL_S = 0.5
READ_SLICE_S = 0.1
"""How often a busy reader yields to the event loop, since awaiting an already queued message lets no other task run.

A router that is behind reads several steps' tokens in one slice, and catches up by writing them together.
"""

log = logging.getLogger(__name__)


class Delivery(Enum):
    """What became of a message that was sent: it was queued, the queue was full, or the peer is not connected."""

    QUEUED = auto()
    DROPPED = auto()
    DISCONNECTED = auto()


async def _receive_fairly(socket: zmq.asyncio.Socket) -> AsyncIterator[list[bytes]]:
    """Yields a socket's messages, and lets other tasks run at least once in READ_SLICE_S."""
    yield_at = 0.0
    while True:
        if time.monotonic() >= yield_at:
            await asyncio.sleep(0)
            yield_at = time.monotonic() + READ_SLICE_S
        yield await socket.recv_multipart()


class _MonitoredSocket:
    """A ZeroMQ socket whose connection events go to `_on_event`.

    It has a ZeroMQ context of its own, and must be made inside an event loop.
    """

    def __init__(self, kind: int, events: zmq.Event) -> None:
        self._socket = zmq.asyncio.Context().socket(kind)
        self._socket.maxmsgsize = CUT_OFF_BYTES
        self._socket.hwm = QUEUED_MESSAGES
        self._socket.handshake_ivl = HANDSHAKE_TIMEOUT_MS
        self._socket.tcp_maxrt = UNACKNOWLEDGED_MS
        self._warnings = RateLimitedLog()
        self._monitor = self._socket.get_monitor_socket(events | HANDSHAKE_FAILURES | zmq.Event.HANDSHAKE_SUCCEEDED)
        self._monitor_task = asyncio.create_task(self._read_monitor())

    async def _read_monitor(self) -> None:
        async for frames in _receive_fairly(self._monitor):
            report = parse_monitor_message(frames)
            self._on_event(zmq.Event(report["event"]), report["value"])

    def _on_event(self, event: zmq.Event, value: int) -> None:
        raise NotImplementedError

    def _send(self, frames: list[bytes]) -> Delivery:
        # With DONTWAIT the future is done already.
        error = asyncio.ensure_future(self._socket.send_multipart(frames, zmq.DONTWAIT)).exception()
        if error is None:
            return Delivery.QUEUED
        return Delivery.DROPPED if isinstance(error, zmq.Again) else Delivery.DISCONNECTED

    def close(self, flush_s: float = 0) -> None:
        """Closes the socket. It blocks while queued messages go out, for at most `flush_s`."""
        self._monitor_task.cancel()
        self._socket.disable_monitor()
        self._socket.context.destroy(linger=int(flush_s * 1000))


class ControlServer(_MonitoredSocket):
    """A socket that listens for many peers, and knows each by the name that the peer chose."""

    def __init__(self, host: str, port: int, secret: str) -> None:
        self._listener = ThrottledListener(host, port, HANDSHAKE_TIMEOUT_MS / 1000)
        super().__init__(zmq.ROUTER, zmq.Event.ACCEPTED | zmq.Event.ACCEPT_FAILED | zmq.Event.DISCONNECTED)
        self.address = self._listener.address
        self.peer_disconnected = asyncio.Event()
        """Set when any peer's connection closes. To learn which, send to each and look for DISCONNECTED."""

        self._failure: str | None = None  # why the last handshake failed, until its connection closes
        self._authenticator = CurveAuthenticator(self._socket, secret)
        self._socket.router_mandatory = True
        self._socket.router_handover = True
        self._socket.use_fd = self._listener.duplicate()
        self._socket.bind(f"tcp://{self.address}")

    def send(self, peer: bytes, message: Frozen) -> Delivery:
        return self._send([peer, encode(message)])

    def receive(self) -> AsyncIterator[tuple[bytes, ControlMessage]]:
        return self.receive_as(MESSAGES)

    async def receive_as(self, adapter: TypeAdapter[MessageT]) -> AsyncIterator[tuple[bytes, MessageT]]:
        """Yields each peer's name and message. A bad frame is logged, and answered with MessageRefused."""
        async for peer, *frames in _receive_fairly(self._socket):
            try:
                message = decode_as(adapter, frames[-1])
            except BadFrame as error:
                log.warning("refused a control message: %s", error)
                self.send(peer, MessageRefused(detail=str(error)))
            else:
                yield peer, message

    def close(self, flush_s: float = 0) -> None:
        self._listener.close()
        self._authenticator.close()
        super().close(flush_s)

    def _on_event(self, event: zmq.Event, value: int) -> None:
        """Reports each connection's progress to the throttle, and logs failed handshakes.

        ZeroMQ's handshake events do not name their connection, so they are matched by their order. A wrong match
        affects only the log and a count.
        """
        if event is zmq.Event.ACCEPTED:
            self._listener.on_accepted(value)
        elif event is zmq.Event.ACCEPT_FAILED:
            self._listener.on_accept_failed(value)
        elif event is zmq.Event.HANDSHAKE_SUCCEEDED:
            self._listener.on_authenticated()
        elif event is not zmq.Event.DISCONNECTED:
            self._failure = describe_handshake_failure(event, value)
        else:
            was_unauthenticated = self._listener.on_disconnected(value)
            if self._failure or was_unauthenticated:
                self._warnings.warn(f"refused a control connection: {self._failure or 'it does not speak ZeroMQ'}")
            self._failure = None
            self.peer_disconnected.set()


class ControlClient(_MonitoredSocket):
    """A socket that connects to one server, tries each secret in turn until one fits, and reconnects after a break.

    Without `queue_while_down`, a break also makes ZeroMQ drop messages that have arrived but have not been read.
    """

    def __init__(self, address: str, name: str, secrets: Sequence[str], *, queue_while_down: bool) -> None:
        super().__init__(zmq.DEALER, zmq.Event.DISCONNECTED)
        self.failed_handshakes = 0
        """How many handshakes in a row have failed."""

        self.is_broken = False
        """True while the connection has closed and there is no new one."""

        self._address = address
        self._secrets = itertools.cycle(secrets)
        self._num_secrets = len(secrets)
        self._redial: asyncio.TimerHandle | None = None
        self._socket.routing_id = name.encode()
        self._socket.immediate = not queue_while_down
        self._socket.linger = 0
        self._socket.reconnect_ivl_max = 1000
        try:
            self._dial()
        except zmq.ZMQError as error:
            self.close()
            raise OSError(error.errno, error.strerror) from error

    def send(self, message: Frozen) -> Delivery:
        return self._send([encode(message)])

    def receive(self) -> AsyncIterator[ControlMessage]:
        return self.receive_as(MESSAGES)

    async def receive_as(self, adapter: TypeAdapter[MessageT]) -> AsyncIterator[MessageT]:
        """Yields the server's messages. A bad frame is logged and dropped."""
        async for frames in _receive_fairly(self._socket):
            try:
                message = decode_as(adapter, frames[-1])
            except BadFrame as error:
                log.warning("dropped a control message: %s", error)
            else:
                yield message

    def close(self, flush_s: float = 0) -> None:
        if self._redial is not None:
            self._redial.cancel()
        super().close(flush_s)

    def _dial(self) -> None:
        self._redial = None
        self.is_broken = False
        set_client_keys(self._socket, next(self._secrets))
        self._socket.connect(f"tcp://{self._address}")

    def _on_event(self, event: zmq.Event, value: int) -> None:
        """Tracks the connection's state. After a failed handshake, it soon dials again with the next secret."""
        if event is zmq.Event.HANDSHAKE_SUCCEEDED:
            self.failed_handshakes = 0
            self.is_broken = False
        elif event is zmq.Event.DISCONNECTED:
            self.is_broken = True
        elif self._redial is None:
            # ZeroMQ keeps the keys that it first dialled with, and after some failures never dials again.
            with contextlib.suppress(zmq.ZMQError):
                self._socket.disconnect(f"tcp://{self._address}")
            self._redial = asyncio.get_running_loop().call_later(REDIAL_S, self._dial)
            self.failed_handshakes += 1
            if self.failed_handshakes > self._num_secrets:
                self._warnings.warn(f"{self._address} does not finish the handshake; does it have another secret?")
