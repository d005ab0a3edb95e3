"""How control connections prove a secret: ZeroMQ's CURVE, with both sides' keys derived from it."""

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
    socket.curve_serverkey = zmq.curve_public(_private_key(secret, b"server"))
    socket.curve_secretkey = _private_key(secret, b"client")
    socket.curve_publickey = zmq.curve_public(_private_key(secret, b"client"))


class CurveAuthenticator:
    """Makes the socket a server that lets in one client key. It must be the only server of its context."""

    def __init__(self, socket: zmq.asyncio.Socket, secret: str) -> None:
        self._client_key = zmq.curve_public(_private_key(secret, b"client"))
        self._authenticator = AsyncioAuthenticator(socket.context)
        self._authenticator.configure_curve_callback(credentials_provider=self)
        self._authenticator.start()
        socket.curve_server = True
        socket.curve_secretkey = _private_key(secret, b"server")

    def callback(self, domain: str, key: bytes) -> bool:
        return hmac.compare_digest(key, self._client_key)

    def close(self) -> None:
        self._authenticator.stop()


def describe_handshake_failure(failure: zmq.Event, value: int) -> str:
    if failure is zmq.Event.HANDSHAKE_FAILED_NO_DETAIL:
        return "its handshake was cut off"
    if failure is zmq.Event.HANDSHAKE_FAILED_AUTH or value == zmq.PROTOCOL_ERROR_ZMTP_CRYPTOGRAPHIC:
        return "it has another secret"
    return "it does not speak CURVE"
