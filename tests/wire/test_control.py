import asyncio
import contextlib
import re
from pathlib import Path
from typing import get_args

import msgpack
import pytest
import zmq
import zmq.asyncio
from hypothesis import given
from hypothesis import strategies as st

from wire.codec import BadFrame, decode, encode
from wire.control import ControlClient, ControlServer, Delivery
from wire.messages import PROTOCOL_VERSION, AttemptId, Message, Refused, Release, Welcome

RELEASE = Release(attempt=AttemptId("abc", 2))


def test_a_message_is_a_msgpack_map_with_a_version_and_a_type():
    fields = {"version": 1, "type": "release", "attempt": ["abc", 2]}
    assert msgpack.unpackb(encode(RELEASE)) == fields
    assert decode(msgpack.packb(fields)) == RELEASE


def test_a_refusal_is_read_whatever_its_version():
    assert decode(msgpack.packb({"version": 99, "type": "refused", "detail": "no"})) == Refused(detail="no")


@given(st.binary(max_size=64), st.integers(0, len(encode(RELEASE)) - 1))
def test_garbage_and_cut_frames_are_bad_frames(garbage, cut):
    for frame in (garbage, encode(RELEASE)[:cut], msgpack.packb({"version": 1, "type": "release", "attempt": garbage})):
        with pytest.raises(BadFrame):
            decode(frame)


@pytest.mark.parametrize("kind", get_args(Message))
def test_the_protocol_page_names_every_message_and_field(kind):
    page = Path(__file__).parents[2].joinpath("docs/protocol.md").read_text()
    row = re.search(rf"^\| `{kind.model_fields['type'].default}` \|(.*?)\|", page, re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", row[1])) == set(kind.model_fields) - {"type"}


@pytest.fixture
async def server():
    with contextlib.closing(ControlServer("127.0.0.1", 0)) as server:
        yield server


async def test_a_server_knows_a_client_by_its_name(server):
    with contextlib.closing(ControlClient(server.address, "me", queue_while_down=True)) as client:
        client.send(RELEASE)
        assert await anext(server.receive()) == (b"me", RELEASE)
        assert server.send(b"me", Welcome()) is Delivery.QUEUED
        assert await anext(client.receive()) == Welcome()
    assert server.send(b"nobody", Welcome()) is Delivery.DISCONNECTED


async def test_another_version_is_refused_with_both_numbers_and_the_server_reads_on(server):
    with zmq.asyncio.Context.instance().socket(zmq.DEALER) as peer:
        peer.connect(f"tcp://{server.address}")
        for frame in (b"garbage", msgpack.packb({"version": 77, "type": "hello"}), encode(RELEASE)):
            await peer.send(frame)
        async with asyncio.timeout(30):
            assert (await anext(server.receive()))[1] == RELEASE
            refusal = decode(await peer.recv())
    assert re.findall(r"\d+", refusal.detail) == ["77", str(PROTOCOL_VERSION)]
