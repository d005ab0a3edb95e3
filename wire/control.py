"""The ZeroMQ sockets that carry control messages. Sending never blocks: what cannot be queued is dropped."""

import asyncio
import logging
from collections.abc import AsyncIterator
from enum import Enum, auto

import zmq
import zmq.asyncio

from wire.codec import MAX_FRAME_BYTES, BadFrame, WrongVersion, decode, encode
from wire.messages import Message, Refused

QUEUED_MESSAGES = 10_000
"""For each peer and direction."""

log = logging.getLogger(__name__)


class Delivery(Enum):
    QUEUED = auto()
    DROPPED = auto()
    DISCONNECTED = auto()


class _Socket:
    def __init__(self, kind: int) -> None:
        self._socket = zmq.asyncio.Context.instance().socket(kind)
        self._socket.linger = 0
        self._socket.maxmsgsize = MAX_FRAME_BYTES
        self._socket.hwm = QUEUED_MESSAGES

    def _send(self, frames: list[bytes]) -> Delivery:
        # With DONTWAIT the future is done already.
        error = asyncio.ensure_future(self._socket.send_multipart(frames, zmq.DONTWAIT)).exception()
        if error is None:
            return Delivery.QUEUED
        return Delivery.DROPPED if isinstance(error, zmq.Again) else Delivery.DISCONNECTED

    def close(self) -> None:
        self._socket.close()


class ControlServer(_Socket):
    """Listens for many peers, and knows each by the name that it chose."""

    def __init__(self, host: str, port: int) -> None:
        super().__init__(zmq.ROUTER)
        self._socket.router_mandatory = True
        self._socket.router_handover = True
        try:
            self._socket.bind(f"tcp://{host}:{port or '*'}")
        except zmq.ZMQError as error:
            self.close()
            raise OSError(error.errno, error.strerror) from error
        self.address = self._socket.getsockopt_string(zmq.LAST_ENDPOINT).removeprefix("tcp://")

    def send(self, peer: bytes, message: Message) -> Delivery:
        return self._send([peer, encode(message)])

    async def receive(self) -> AsyncIterator[tuple[bytes, Message]]:
        while True:
            peer, *frames = await self._socket.recv_multipart()
            try:
                message = decode(frames[-1])
            except BadFrame as error:
                log.warning("dropped a control message: %s", error)
                if isinstance(error, WrongVersion):
                    self.send(peer, Refused(detail=str(error)))
            else:
                yield peer, message


class ControlClient(_Socket):
    """Dials one server, and dials again whenever the connection breaks."""

    def __init__(self, address: str, name: str, *, queue_while_down: bool) -> None:
        super().__init__(zmq.DEALER)
        self._socket.routing_id = name.encode()
        self._socket.immediate = not queue_while_down
        self._socket.reconnect_ivl_max = 1000
        try:
            self._socket.connect(f"tcp://{address}")
        except zmq.ZMQError as error:
            self.close()
            raise OSError(error.errno, error.strerror) from error

    def send(self, message: Message) -> Delivery:
        return self._send([encode(message)])

    async def receive(self) -> AsyncIterator[Message]:
        while True:
            try:
                message = decode(await self._socket.recv())
            except BadFrame as error:
                log.warning("dropped a control message: %s", error)
            else:
                yield message
