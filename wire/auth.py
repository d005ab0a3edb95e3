"""Authenticates and encrypts control connections with ZeroMQ's CURVE. Both sides derive their keys from one secret."""

import hmac

import zmq
import zmq.asyncio
from zmq.auth.asyncio import AsyncioAuthenticator
from zmq.utils import z85

HANDSHAKE_FAILURES = (
    zmq.Event.HANDSHAKE_FAILED_NO_DETAIL | zmq.Event.HANDSHAKE_FAILED_PROTOCOL | zmq.Event.HANDSHAKE_FAILED_AUTH
)


def _private_key(secret: str, side: bytes) -> bytes:
    return z85.encode(hmac.digest(secret.encode(), b"pd curve " + side, "sha256"))


def set_client_keys(socket: zmq.asyncio.Socket, secret: str) -> None:
    """Gives a socket the CURVE keys with which it proves the secret on its next connection."""
    socket.curve_serverkey = zmq.curve_public(_private_key(secret, b"server"))
    socket.curve_secretkey = _private_key(secret, b"client")
    socket.curve_publickey = zmq.curve_public(_private_key(secret, b"client"))


class CurveAuthenticator:
    """Makes a socket a CURVE server that accepts only the client key derived from the secret.

    The socket must be the only server of its context, since ZeroMQ has one authenticator for each context.
    """

    def __init__(self, socket: zmq.asyncio.Socket, secret: str) -> None:
        self._client_key = zmq.curve_public(_private_key(secret, b"client"))
        self._authenticator = AsyncioAuthenticator(socket.context)
        self._authenticator.configure_curve_callback(credentials_provider=self)
        self._authenticator.start()
        socket.curve_server = True
        socket.curve_secretkey = _private_key(secret, b"server")

    def callback(self, domain: str, key: bytes) -> bool:
        """Returns whether a client's public key is accepted. pyzmq calls it by this name."""
        return hmac.compare_digest(key, self._client_key)

    def close(self) -> None:
        self._authenticator.stop()


def describe_handshake_failure(failure: zmq.Event, value: int) -> str:
    """Returns the cause of a failed handshake, for the log, from a socket monitor's event and its value."""
    if failure is zmq.Event.HANDSHAKE_FAILED_NO_DETAIL:
        return "its handshake was cut off"
    if failure is zmq.Event.HANDSHAKE_FAILED_AUTH or value == zmq.PROTOCOL_ERROR_ZMTP_CRYPTOGRAPHIC:
        return "it has another secret"
    return "it does not speak CURVE"
