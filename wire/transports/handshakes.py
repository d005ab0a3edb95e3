"""Bounds the threads, descriptors and time that a KV port spends on peers that have not proved the key."""

import socket
import threading
import time
from dataclasses import dataclass

from wire.transports.streams import shut_down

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
