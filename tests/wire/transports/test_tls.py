"""KV that leaves its host over tcp, as seen and changed by a relay between the two ends."""

import contextlib
import hashlib
import socket
import ssl
import subprocess
import sys
import threading
from dataclasses import replace

import numpy as np
import pytest

from tests.support.links import KEY, SIZE, WAIT_S, Receiver, in_place, options_for, over, source_bytes, wait_until
from wire.transports.base import Binding, LinkError
from wire.transports.sockets import split_address

WRITTEN = 2**18
COPIES = in_place(4, WRITTEN // 4)

off_loopback = over("tcp+tls", "tcp+tls from stand-in to stand-in")


class Relay:
    """Forwards one connection and records it. It can change the byte at one position of the writer's stream."""

    def __init__(self, endpoint, flip_at=None):
        self.recorded = bytearray()
        self._flip_at = flip_at
        self._server = socket.create_server(("127.0.0.1", 0))
        self._server.settimeout(WAIT_S)
        address, mark, fingerprint = endpoint.address.partition("#")
        self._receiver_address = split_address(address)
        own_address = f"127.0.0.1:{self._server.getsockname()[1]}"
        self.endpoint = endpoint.model_copy(update={"address": own_address + mark + fingerprint})
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self):
        with self._server, self._server.accept()[0] as writer, socket.create_connection(self._receiver_address) as to:
            back = threading.Thread(target=self._forward, args=(to, writer, bytearray(), None), daemon=True)
            back.start()
            self._forward(writer, to, self.recorded, self._flip_at)
            back.join()

    def _forward(self, source, target, recorded, flip_at):
        with contextlib.suppress(OSError):
            while data := bytearray(source.recv(65_536)):
                if flip_at is not None and 0 <= flip_at - len(recorded) < len(data):
                    data[flip_at - len(recorded)] ^= 1
                recorded += data
                target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)


def write_through(relay, writer, receiver):
    writer.connect(relay.endpoint)
    receiver.admit()
    writer.write(COPIES)


def samples_seen(relay):
    sent = source_bytes(WRITTEN).tobytes()
    return sum(sent[start : start + 16] in relay.recorded for start in range(0, WRITTEN, 1024))


@off_loopback
def test_a_relay_sees_none_of_the_kv(writer, receiver):
    relay = Relay(receiver.endpoint())
    write_through(relay, writer, receiver)
    assert np.array_equal(receiver.bytes[:WRITTEN], source_bytes(WRITTEN))
    assert len(relay.recorded) > WRITTEN
    assert samples_seen(relay) == 0


@over("tcp")
def test_kv_on_loopback_is_not_encrypted(writer, receiver):
    relay = Relay(receiver.endpoint())
    write_through(relay, writer, receiver)
    assert samples_seen(relay) == WRITTEN // 1024


@off_loopback
def test_a_flipped_bit_ends_the_link_and_never_lands(writer, receiver, caplog):
    with pytest.raises(LinkError):
        write_through(Relay(receiver.endpoint(), flip_at=WRITTEN // 2), writer, receiver)
    receiver.expect("down")

    landed = np.flatnonzero(receiver.bytes)
    assert 0 < landed.size <= WRITTEN // 2
    assert np.array_equal(receiver.bytes[landed], source_bytes()[landed])
    assert "ended a tcp link: TLS failed" in caplog.text


@over("tcp+tls")
def test_a_receiver_with_the_key_but_another_certificate_gets_no_handshake(options, writer, receiver):
    other = Receiver(options)
    address = other.endpoint().address.partition("#")[0] + "#" + receiver.endpoint().address.partition("#")[2]
    with contextlib.closing(other.listener), pytest.raises(LinkError, match="certificate is not the one"):
        writer.connect(other.endpoint().model_copy(update={"address": address}))
    assert other.events.empty()


@over("tcp+tls")
def test_a_writer_does_not_fall_back_to_a_receiver_without_tls(writer, receiver):
    plain = Receiver(options_for("tcp"))
    address = plain.endpoint().address + "#" + receiver.endpoint().address.partition("#")[2]
    with contextlib.closing(plain.listener), pytest.raises(LinkError, match="SSL"):
        writer.connect(plain.endpoint().model_copy(update={"address": address}))
    assert plain.events.empty()


@over("tcp+tls")
def test_a_receiver_does_not_fall_back_to_a_writer_without_tls(receiver, caplog):
    with socket.create_connection(split_address(receiver.endpoint().address.partition("#")[0])) as peer:
        peer.sendall(bytes(96))
        wait_until(lambda: "refused a tcp link: its TLS handshake failed" in caplog.text)
    assert receiver.events.empty()


@over("tcp+tls")
def test_tls_alone_does_not_admit_a_writer(writer, receiver, caplog):
    with pytest.raises(LinkError, match="refused the handshake"):
        writer.connect(receiver.endpoint(), key="x" * len(KEY))
    wait_until(lambda: "did not prove the key" in caplog.text)


@over("tcp+tls")
def test_the_receiver_speaks_only_tls_1_3_with_the_certificate_that_it_announced(receiver):
    address, _, fingerprint = receiver.endpoint().address.partition("#")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    with context.wrap_socket(socket.create_connection(split_address(address))) as peer:
        assert peer.version() == "TLSv1.3"
        assert hashlib.sha256(peer.getpeercert(binary_form=True)).hexdigest() == fingerprint

    context.maximum_version = ssl.TLSVersion.TLSv1_2
    with pytest.raises(ssl.SSLError, match="PROTOCOL_VERSION"):
        context.wrap_socket(socket.create_connection(split_address(address)))


@over("tcp")
@pytest.mark.parametrize(
    ("binding", "has_tls"),
    [
        (Binding("127.0.0.1"), False),
        (Binding("127.0.0.2", advertised="127.0.0.2"), False),
        (Binding("localhost", advertised="localhost"), False),
        (Binding("127.0.0.1", advertised="decode.example"), True),
        (Binding("0.0.0.0", advertised="127.0.0.1"), True),
    ],
)
def test_only_a_listener_that_is_on_loopback_alone_goes_without_tls(options, binding, has_tls):
    receiver = Receiver(replace(options, binding=binding))
    receiver.listener.close()
    assert ("#" in receiver.endpoint().address) == has_tls


@over("tcp+tls")
def test_a_writer_needs_no_cryptography_package_as_vllm_may_lack_it(receiver):
    script = f"""
import sys
sys.modules["cryptography"] = None
from wire.kv.memory import PoolMemory
from wire.messages import Endpoint
from wire.transports.registry import TransportOptions, open_link, usable_transports
transports = usable_transports(TransportOptions("tcp"))
open_link(PoolMemory({SIZE}, shareable=False), transports, ({receiver.endpoint()!r},), {KEY!r}, "n" * 32)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=WAIT_S)
    receiver.expect("up")
