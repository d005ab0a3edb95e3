"""How the two ends of a new connection prove to each other that they hold the key, without sending it."""

import hmac
import secrets
import socket

from wire.transports.base import LinkError
from wire.transports.streams import read_exactly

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
