"""TLS 1.3 for tcp links that may leave the host.

A receiver makes a self-signed certificate when it starts to listen. The certificate's SHA-256 fingerprint reaches
writers in the endpoint, through the authenticated control channel, and they accept no other certificate. A writer
has none of its own: it proves the decode node's key in the link's handshake, which runs inside TLS.
"""

import contextlib
import datetime
import hashlib
import os
import socket
import ssl
from collections.abc import Iterator

from wire.transports.base import LinkError
from wire.transports.sockets import seconds_until


class TlsServer:
    """A receiver's certificate and TLS context. The private key lives only in this process's memory."""

    def __init__(self) -> None:
        certificate, private_key = _self_signed()
        self.fingerprint = _fingerprint(ssl.PEM_cert_to_DER_cert(certificate.decode("ascii")))
        self._context = _context(ssl.PROTOCOL_TLS_SERVER)
        self._context.num_tickets = 0  # A writer would mistake a session ticket's bytes for the link's end.
        with _as_file(certificate) as certificate_file, _as_file(private_key) as key_file:
            self._context.load_cert_chain(certificate_file, key_file)

    def wrap(self, connection: socket.socket) -> ssl.SSLSocket:
        """Returns a TLS socket that takes over the descriptor. The connection's own thread runs the handshake."""
        return self._context.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)


def accept_tls(connection: ssl.SSLSocket, deadline: float) -> None:
    """Runs the receiver's side of the TLS handshake."""
    try:
        connection.settimeout(seconds_until(deadline))
        connection.do_handshake()
    except OSError as error:
        raise LinkError(f"its TLS handshake failed: {error}") from error


def connect_tls(connection: socket.socket, fingerprint: str, deadline: float) -> ssl.SSLSocket:
    """Runs the writer's side of the TLS handshake, and returns a socket that takes over the descriptor.

    It raises LinkError unless the receiver's certificate has this fingerprint.
    """
    context = _context(ssl.PROTOCOL_TLS_CLIENT)
    # The fingerprint takes the place of an authority, a name and a date. OpenSSL still checks that the peer
    # holds the certificate's private key.
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE

    connection.settimeout(seconds_until(deadline))
    encrypted = context.wrap_socket(connection)
    if _fingerprint(encrypted.getpeercert(binary_form=True) or b"") != fingerprint:
        encrypted.close()
        raise LinkError("the receiver's certificate is not the one that the decode node announced")
    return encrypted


def _context(protocol: int) -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    return context


def _fingerprint(certificate_der: bytes) -> str:
    return hashlib.sha256(certificate_der).hexdigest()


def _self_signed() -> tuple[bytes, bytes]:
    """Returns a new certificate and its private key, both as PEM."""
    # This import is local because writers import this module too, and those inside vLLM may lack `cryptography`.
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "pd decode node")])
    builder = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=datetime.datetime(2000, 1, 1),
        not_valid_after=datetime.datetime(9999, 12, 31, 23, 59, 59),  # RFC 5280's value for no expiry
    )
    pem = serialization.Encoding.PEM
    certificate = builder.sign(key, hashes.SHA256()).public_bytes(pem)
    return certificate, key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


@contextlib.contextmanager
def _as_file(content: bytes) -> Iterator[str]:
    """Yields the path of a pipe that holds `content`, since the ssl module loads keys only from paths.

    The content must fit the pipe's buffer, as a key or a certificate of a few hundred bytes does.
    """
    source, sink = os.pipe()
    try:
        with os.fdopen(sink, "wb") as file:
            file.write(content)
        yield f"/dev/fd/{source}"
    finally:
        os.close(source)
