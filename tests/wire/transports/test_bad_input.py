"""Peers that misbehave, written from the formats in docs/internals/transports.md."""

import contextlib
import hashlib
import hmac
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.links import (
    KEY,
    NAME,
    TENANCY_ID,
    WAIT_S,
    every_transport,
    in_place,
    over,
    ranges,
    source_bytes,
    wait_until,
)
from wire.kv.plan import Copies
from wire.messages import Endpoint
from wire.transports import socket_links
from wire.transports.base import LinkError
from wire.transports.registry import open_link

NONCE = bytes(range(32))

tcp_only = over("tcp")
ucx_only = over("ucx")


def dial(endpoint):
    host, _, port = endpoint.address.partition(":")
    peer = socket.socket(socket.AF_INET if port else socket.AF_UNIX)
    peer.settimeout(WAIT_S)
    peer.connect((host, int(port)) if port else f"\0{host}")
    return peer


def read(peer, size):
    with peer.makefile("rb", buffering=0) as stream:
        return b"".join(stream.read(1) for _ in range(size))


def proof(label, challenge, nonce=NONCE, name=NAME):
    return hmac.new(KEY.encode(), label.encode() + challenge + nonce + name.encode(), hashlib.sha256).digest()


def greet(peer, transport):
    challenge = read(peer, 32)
    handshake = NONCE + NAME.encode() + proof(f"pd {transport} writer", challenge)
    peer.sendall(handshake)
    assert read(peer, 32) == proof(f"pd {transport} receiver", challenge)
    return handshake


@contextlib.contextmanager
def tcp_peer(receiver):
    with dial(receiver.endpoint()) as peer:
        greet(peer, "tcp")
        assert read(peer, 1) == b"\x01"
        peer.sendall(b"\x01")
        assert read(peer, 1) == b"\x01"
        receiver.admit(allowed=(0, 8))
        yield peer


@contextlib.contextmanager
def false_receiver(play):
    """The endpoint of a tcp receiver that does as `play` says."""
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor(1) as thread:

        def serve():
            with server.accept()[0] as peer:
                play(peer)

        server.settimeout(WAIT_S)
        played = thread.submit(serve)
        yield Endpoint(transport="tcp", address=f"127.0.0.1:{server.getsockname()[1]}")
        played.result()


@pytest.fixture
def logs_and_serves_on(writer, receiver, caplog):
    def check(cause):
        wait_until(lambda: cause in caplog.text)
        assert KEY not in caplog.text
        writer.link_to(receiver, "g" * 32).write(TENANCY_ID, in_place(1, 64))  # No other event came first.
        assert np.array_equal(receiver.bytes[:64], source_bytes(64))

    return check


@every_transport
@pytest.mark.parametrize(
    ("sent", "cause"),
    [(bytes(range(256)), "did not prove the key"), (b"x" * 40, "handshake was cut off")],
    ids=["garbage", "cut off"],
)
def test_a_bad_handshake_is_refused(receiver, logs_and_serves_on, sent, cause):
    with dial(receiver.endpoint()) as peer:
        read(peer, 32)
        peer.sendall(sent)
    logs_and_serves_on(cause)


@every_transport
def test_a_wrong_key_is_refused(writer, receiver, logs_and_serves_on):
    with pytest.raises(LinkError, match="refused the handshake"):
        writer.connect(receiver.endpoint(), key="x" * 32)
    logs_and_serves_on("did not prove the key")


@tcp_only
def test_a_recorded_handshake_is_of_no_use_again(receiver, logs_and_serves_on):
    with dial(receiver.endpoint()) as first, dial(receiver.endpoint()) as second:
        second.sendall(greet(first, "tcp"))
        logs_and_serves_on("did not prove the key")


@tcp_only
def test_a_proof_holds_for_one_name_only(receiver, logs_and_serves_on):
    with dial(receiver.endpoint()) as peer:
        peer.sendall(NONCE + b"o" * 32 + proof("pd tcp writer", read(peer, 32)))
        logs_and_serves_on("did not prove the key")


@tcp_only
def test_a_handshake_that_trickles_in_meets_one_deadline(receiver, logs_and_serves_on, monkeypatch):
    monkeypatch.setattr(socket_links, "HANDSHAKE_TIMEOUT_S", 0.3)
    with dial(receiver.endpoint()) as peer, pytest.raises(ConnectionError):
        for _ in range(95):
            peer.sendall(b"x")
            time.sleep(0.05)  # Each byte is well in time for a timeout on each read.
    monkeypatch.undo()
    logs_and_serves_on("handshake took more than")


@tcp_only
def test_a_writer_neither_sends_the_key_nor_trusts_its_own_proof_played_back(writer):
    def play(peer):
        peer.sendall(NONCE)
        handshake = read(peer, 96)
        peer.sendall(handshake[64:])
        assert KEY.encode() not in handshake
        assert peer.recv(1) == b""

    with false_receiver(play) as endpoint, pytest.raises(LinkError, match="did not prove the key"):
        writer.connect(endpoint)


@tcp_only
def test_a_name_that_may_have_come_up_is_not_taken_to_the_next_transport(writer):
    def play(peer):
        peer.sendall(NONCE)
        peer.sendall(proof("pd tcp receiver", NONCE, read(peer, 96)[:32]) + b"\x01")
        assert read(peer, 1) == b"\x01"

    class Next:
        name = "next"

        def connect(self, *_):
            pytest.fail("the name was used again")

    with false_receiver(play) as endpoint, pytest.raises(LinkError, match="ended as it came up"):
        open_link(
            writer.pool, (writer.transport, Next()), (endpoint, Endpoint(transport="next", address="")), KEY, NAME
        )


@every_transport
def test_a_link_that_is_dropped_during_set_up_has_no_events(options, receiver, logs_and_serves_on):
    with dial(receiver.endpoint()) as peer:
        greet(peer, options.setting)
    logs_and_serves_on(f"refused a {options.setting} link")


@every_transport
def test_a_name_in_use_is_refused_and_its_link_lives_on(writer, receiver):
    link = writer.link_to(receiver)
    with pytest.raises(LinkError, match="name is in use"):
        writer.connect(receiver.endpoint())
    link.write(TENANCY_ID, in_place(1, 64))
    assert receiver.events.empty()


@ucx_only
def test_a_trial_write_that_is_claimed_but_never_lands_gets_no_link(receiver, logs_and_serves_on):
    with dial(receiver.endpoint()) as peer:
        greet(peer, "ucx")
        answer, _, pool_address, size, trial_address, *lengths = struct.unpack("<BBQQQHHH", read(peer, 32))
        assert (answer, size) == (1, receiver.bytes.size)
        assert trial_address + 4096 <= pool_address or trial_address >= pool_address + size
        read(peer, sum(lengths))
        peer.sendall(b"\x01")
        assert read(peer, 1) == b"\x00"
    logs_and_serves_on("the trial write did not arrive")


@tcp_only
@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        (struct.pack("<QQQ", 3, 5, 65_537), "a frame has 65,537 ranges"),
        (struct.pack("<QQQ", 3, 5, 1)[:10], "a frame was cut off"),
        (struct.pack("<QQQq", 3, 5, 1, 0), "a frame was cut off"),
        (struct.pack("<QQQqq", 3, 5, 1, 0, 8) + b"1234", "a frame was cut off"),
        (struct.pack("<QQQqq", 3, 5, 1, -(2**63), 8), "outside the pages"),
        (struct.pack("<QQQqq", 3, 5, 1, 4, 2**63 - 1), "outside the pages"),
    ],
    ids=["oversized", "cut in its header", "cut in its ranges", "cut in its data", "lowest offset", "longest range"],
)
def test_a_bad_tcp_frame_ends_its_link(receiver, logs_and_serves_on, frame, cause):
    with tcp_peer(receiver) as peer:
        peer.sendall(frame)
    receiver.expect("down")
    receiver.listener.revoke(TENANCY_ID)
    logs_and_serves_on(cause)


@tcp_only
@pytest.mark.parametrize(
    ("tenancy_id", "target"),
    [
        (TENANCY_ID, (99, 8)),
        (TENANCY_ID, (193, 8)),
        (TENANCY_ID, (-8, 8)),
        (TENANCY_ID._replace(generation=4), (100, 8)),
    ],
)
def test_tcp_refuses_a_write_outside_the_tenancy(writer, receiver, tenancy_id, target):
    link = writer.link_to(receiver, allowed=(100, 100))
    with pytest.raises(LinkError):
        link.write(tenancy_id, Copies(ranges((0, 8)), ranges(target)))
    receiver.expect("down")
    assert not receiver.bytes.any()


@tcp_only
def test_no_byte_lands_after_a_revoke_in_the_middle_of_a_range(receiver):
    with tcp_peer(receiver) as peer:
        peer.sendall(struct.pack("<QQQqq", TENANCY_ID.slot, TENANCY_ID.generation, 1, 0, 8) + b"1234")
        receiver.wait_for_byte(3)

        receiver.listener.revoke(TENANCY_ID)
        peer.sendall(b"5678")
        receiver.expect("down")
    assert bytes(receiver.bytes[:8]) == b"1234\0\0\0\0"
