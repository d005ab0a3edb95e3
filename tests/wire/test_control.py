import asyncio
import contextlib
import re
import socket
from pathlib import Path
from typing import get_args

import msgpack
import pytest
import zmq
import zmq.asyncio
from hypothesis import given
from hypothesis import strategies as st

from wire.auth import set_client_keys
from wire.codec import BadFrame, decode, encode
from wire.control import ControlClient, ControlServer, Delivery
from wire.messages import PROTOCOL_VERSION, AttemptId, ControlMessage, MessageRefused, Release, Welcome

RELEASE = Release(attempt=AttemptId("abc", 2))


def test_a_message_is_a_msgpack_map_with_a_version_and_a_type():
    fields = {"version": 2, "type": "release", "attempt": ["abc", 2]}
    assert msgpack.unpackb(encode(RELEASE)) == fields
    assert decode(msgpack.packb(fields)) == RELEASE


def test_a_refusal_is_read_whatever_its_version():
    assert decode(msgpack.packb({"version": 99, "type": "refused", "detail": "no"})) == MessageRefused(detail="no")


@given(st.binary(max_size=64), st.integers(0, len(encode(RELEASE)) - 1))
def test_garbage_and_cut_frames_are_bad_frames(garbage, cut):
    for frame in (garbage, encode(RELEASE)[:cut], msgpack.packb({"version": 2, "type": "release", "attempt": garbage})):
        with pytest.raises(BadFrame):
            decode(frame)


@pytest.mark.parametrize("kind", get_args(ControlMessage))
def test_the_protocol_page_names_every_message_and_field(kind):
    page = Path(__file__).parents[2].joinpath("docs/internals/protocol.md").read_text()
    row = re.search(rf"^\| `{kind.model_fields['type'].default}` \|(.*?)\|", page, re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", row[1])) == set(kind.model_fields) - {"type"}


@pytest.fixture
async def server():
    with contextlib.closing(ControlServer("127.0.0.1", 0, "right")) as server:
        yield server


@pytest.fixture
def raw_peer(server):
    with zmq.asyncio.Context() as context, context.socket(zmq.DEALER) as peer:
        peer.linger = 0
        yield peer


def dial(server, *secrets, queue_while_down=True):
    return contextlib.closing(ControlClient(server.address, "me", secrets, queue_while_down=queue_while_down))


async def eventually(condition):
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


async def assert_nothing_came_and_it_serves_on(server):
    with dial(server, "right") as client:
        client.send(Welcome())
        assert (await anext(server.receive()))[1] == Welcome()


async def test_a_server_knows_a_client_by_its_name_and_hears_it_hang_up(server):
    with dial(server, "right") as client:
        client.send(RELEASE)
        assert await anext(server.receive()) == (b"me", RELEASE)
        assert server.send(b"me", Welcome()) is Delivery.QUEUED
        assert await anext(client.receive()) == Welcome()
        assert not server.peer_disconnected.is_set()
    await server.peer_disconnected.wait()
    await eventually(lambda: server.send(b"me", Welcome()) is Delivery.DISCONNECTED)


async def test_a_client_tries_each_of_its_secrets(server):
    with dial(server, "wrong", "right", queue_while_down=False) as client:
        await eventually(lambda: client.send(RELEASE) is Delivery.QUEUED)
        assert await anext(server.receive()) == (b"me", RELEASE)


async def test_a_wrong_secret_gets_nothing_through_and_both_sides_say_why(server, caplog):
    with dial(server, "wrong") as client:
        client.send(RELEASE)
        await eventually(lambda: "it has another secret" in caplog.text and "does it have another" in caplog.text)
    await assert_nothing_came_and_it_serves_on(server)


async def test_knowing_the_servers_public_key_is_not_enough(server, raw_peer, caplog):
    set_client_keys(raw_peer, "right")
    raw_peer.curve_publickey, raw_peer.curve_secretkey = zmq.curve_keypair()
    raw_peer.connect(f"tcp://{server.address}")
    await raw_peer.send(encode(RELEASE))
    await eventually(lambda: "it has another secret" in caplog.text)
    await assert_nothing_came_and_it_serves_on(server)


async def test_a_peer_without_curve_gets_nothing_through(server, raw_peer, caplog):
    raw_peer.connect(f"tcp://{server.address}")
    await raw_peer.send(encode(RELEASE))
    await eventually(lambda: "refused a control connection" in caplog.text)
    await assert_nothing_came_and_it_serves_on(server)


@pytest.mark.parametrize(
    ("data", "cause"), [(b"GET / HTTP/1.1\r\n" * 9, "does not speak ZeroMQ"), (b"\xff\0", "cut off")]
)
async def test_garbage_and_a_cut_off_handshake_are_refused_with_their_cause(server, caplog, data, cause):
    with socket.create_connection(server.address.split(":")) as connection:
        connection.sendall(data)
        if cause == "cut off":
            connection.shutdown(socket.SHUT_WR)
        await eventually(lambda: cause in caplog.text)
    await assert_nothing_came_and_it_serves_on(server)


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        (b"garbage", "not msgpack"),
        (encode(RELEASE)[:-1], "not msgpack"),
        (bytes(16 * 2**20 + 1), "the limit is 16,777,216"),
        (
            msgpack.packb({"version": 77, "type": "hello"}),
            f"version 77 was spoken to a peer that speaks {PROTOCOL_VERSION}",
        ),
    ],
    ids=["garbage", "cut off", "oversized", "another version"],
)
async def test_a_bad_frame_is_refused_with_its_cause_and_the_server_reads_on(server, raw_peer, caplog, frame, cause):
    set_client_keys(raw_peer, "right")
    raw_peer.connect(f"tcp://{server.address}")
    for each in (frame, encode(RELEASE)):
        await raw_peer.send(each)
    async with asyncio.timeout(30):
        assert (await anext(server.receive()))[1] == RELEASE
        assert cause in decode(await raw_peer.recv()).detail
    assert cause in caplog.text


async def test_a_flood_of_messages_lets_other_tasks_run(server, monkeypatch):
    monkeypatch.setattr("wire.control.READ_SLICE_S", 0)
    with dial(server, "right") as client:
        messages = server.receive()
        for _ in range(100):
            client.send(RELEASE)
        await anext(messages)
        for _ in range(99):
            others_ran = asyncio.Event()
            asyncio.get_running_loop().call_soon(others_ran.set)
            await anext(messages)
            assert others_ran.is_set()
