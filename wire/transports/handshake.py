"""The handshake that opens every KV link, and the limit on how many may be in progress.

The two ends prove to each other that they hold the decode node's key, without sending it. Each sends a nonce, and then
an HMAC of both nonces and the link's name. HandshakeSlots bounds the threads, descriptors and time that a KV port
spends on peers that have not proved the key.
"""

import hmac
import secrets
import socket
import threading
import time
from dataclasses import dataclass

from wire.transports.base import LinkError
from wire.transports.sockets import read_exactly, shut_down

HANDSHAKE_TIMEOUT_S = 5.0
FIELD_BYTES = 32
"""The size of a link's name, of a nonce and of a proof."""

MAX_HANDSHAKES = 128
MIN_SLOT_S = 0.25
"""A connection that does not prove the key holds its slot for at least this long. So a port takes at most 512 such
connections a second."""


def handshake_as_writer(connection: socket.socket, transport: str, key: str, link: str, deadline: float) -> None:
    """Proves the key and sends the link's name. It raises LinkError unless the receiver proves the key too."""
    name = link.encode("ascii")
    nonce = secrets.token_bytes(FIELD_BYTES)
    assert len(name) == FIELD_BYTES
    transcript = read_exactly(connection, FIELD_BYTES, deadline) + nonce + name
    connection.sendall(nonce + name + _proof(key, transport, "writer", transcript))

    try:
        proof = read_exactly(connection, FIELD_BYTES, deadline)
    except ConnectionError as error:
        raise LinkError("the receiver refused the handshake; its log says why") from error
    if not hmac.compare_digest(proof, _proof(key, transport, "receiver", transcript)):
        raise LinkError("the receiver did not prove the key")


def handshake_as_receiver(connection: socket.socket, transport: str, key: str, deadline: float) -> str:
    """Checks the writer's proof, proves the key in return, and returns the link's name.

    The writer proves first, so an unauthenticated peer gets nothing that depends on the key.
    """
    nonce = secrets.token_bytes(FIELD_BYTES)
    try:
        connection.sendall(nonce)
        reply = read_exactly(connection, 3 * FIELD_BYTES, deadline)
    except TimeoutError as error:
        raise LinkError(f"its handshake took more than {HANDSHAKE_TIMEOUT_S:g} s") from error
    except ConnectionError as error:
        raise LinkError(f"its handshake was cut off: {error}") from error

    transcript = nonce + reply[:-FIELD_BYTES]
    proof = reply[-FIELD_BYTES:]
    if not hmac.compare_digest(proof, _proof(key, transport, "writer", transcript)):
        raise LinkError("it did not prove the key")
    connection.sendall(_proof(key, transport, "receiver", transcript))
    return transcript[-FIELD_BYTES:].decode("ascii")


def _proof(key: str, transport: str, role: str, transcript: bytes) -> bytes:
    """Returns one end's HMAC. It covers the role, so neither end's proof can be replayed as the other's."""
    return hmac.digest(key.encode(), f"pd {transport} {role}".encode() + transcript, "sha256")


@dataclass(eq=False)
class HandshakeSlot:
    """One unauthenticated connection's place among MAX_HANDSHAKES."""

    connection: socket.socket | None  # None once the handshake has failed
    taken_at: float


class HandshakeSlots:
    """Limits how many connections to one port may be unauthenticated at once.

    When all slots are taken, the oldest handshake is cut off, so idle connections cannot keep a real writer out. One
    thread takes slots, and any thread may report on one.
    """

    def __init__(self) -> None:
        self._slots: list[HandshakeSlot] = []  # oldest first
        self._changed = threading.Condition()

    def take(self, connection: socket.socket) -> HandshakeSlot:
        """Returns a slot for a new connection, after waiting for at most MIN_SLOT_S."""
        with self._changed:
            while len(self._slots) >= MAX_HANDSHAKES:
                oldest = self._slots[0]
                left_s = oldest.taken_at + MIN_SLOT_S - time.monotonic()
                if left_s > 0:
                    self._changed.wait(left_s)
                    continue
                self._slots.remove(oldest)
                if oldest.connection is not None:
                    shut_down(oldest.connection, socket.SHUT_RDWR)

            slot = HandshakeSlot(connection, time.monotonic())
            self._slots.append(slot)
            return slot

    def succeeded(self, slot: HandshakeSlot) -> None:
        """Frees the slot of a connection that has proved the key."""
        with self._changed:
            if slot in self._slots:
                self._slots.remove(slot)
            self._changed.notify()

    def failed(self, slot: HandshakeSlot) -> None:
        """Detaches a failed connection from its slot, which stays taken.

        Call it before closing the connection, since its descriptor may then be reused.
        """
        with self._changed:
            slot.connection = None
