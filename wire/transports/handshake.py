"""How the two ends of a new connection prove to each other that they hold the key, without sending it.

Bounds the threads, descriptors and time that a KV port spends on peers that have not proved the key.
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


def handshake_as_writer(connection: socket.socket, transport: str, key: str, link: str, deadline: float) -> None:
    name, nonce = link.encode("ascii"), secrets.token_bytes(FIELD_BYTES)
    assert len(name) == FIELD_BYTES
    transcript = read_exactly(connection, FIELD_BYTES, deadline) + nonce + name
    connection.sendall(nonce + name + _proof(key, transport, "writer", transcript))

    try:
        proof = read_exactly(connection, FIELD_BYTES, deadline)
    except ConnectionError as error:
        raise LinkError("the receiver refused the greeting; its log says why") from error
    if not hmac.compare_digest(proof, _proof(key, transport, "receiver", transcript)):
        raise LinkError("the receiver did not prove the key")


def handshake_as_receiver(connection: socket.socket, transport: str, key: str, deadline: float) -> str:
    """Returns the link's name. The writer proves first, so a stranger gets nothing that depends on the key."""
    nonce = secrets.token_bytes(FIELD_BYTES)
    try:
        connection.sendall(nonce)
        answer = read_exactly(connection, 3 * FIELD_BYTES, deadline)
    except TimeoutError as error:
        raise LinkError(f"its greeting took more than {HANDSHAKE_TIMEOUT_S:g} s") from error
    except ConnectionError as error:
        raise LinkError(f"its greeting was cut off: {error}") from error

    transcript, proof = nonce + answer[:-FIELD_BYTES], answer[-FIELD_BYTES:]
    if not hmac.compare_digest(proof, _proof(key, transport, "writer", transcript)):
        raise LinkError("it did not prove the key")
    connection.sendall(_proof(key, transport, "receiver", transcript))
    return transcript[-FIELD_BYTES:].decode("ascii")


def _proof(key: str, transport: str, role: str, transcript: bytes) -> bytes:
    """With the role in it, neither end's proof can be played back as the other's."""
    return hmac.digest(key.encode(), f"pd {transport} {role}".encode() + transcript, "sha256")


MAX_HANDSHAKES = 128
MIN_SLOT_S = 0.25
"""A connection holds its slot for this long unless it proves the key, so a port takes at most 512 others a second."""


@dataclass(eq=False)
class HandshakeSlot:
    connection: socket.socket | None  # None once the handshake has failed
    taken_at: float


class HandshakeSlots:
    """One thread takes slots, and any thread may report on one.

    When all are taken, the oldest handshake is cut off. Idle connections thus cannot keep a real writer out.
    """

    def __init__(self) -> None:
        self._slots: list[HandshakeSlot] = []  # oldest first
        self._changed = threading.Condition()

    def take(self, connection: socket.socket) -> HandshakeSlot:
        """Waits for at most MIN_SLOT_S."""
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
        with self._changed:
            if slot in self._slots:
                self._slots.remove(slot)
            self._changed.notify()

    def failed(self, slot: HandshakeSlot) -> None:
        """Must come before the connection is closed, since its descriptor may then be reused."""
        with self._changed:
            slot.connection = None
