"""Typed channels over real sockets."""

import asyncio
import socket
import time
from dataclasses import dataclass

import pytest

from wire.channel import AsyncChannel, BadMessage, Channel, LineFormat


@dataclass(frozen=True)
class Greeting:
    text: str


PLAIN = LineFormat(Greeting)
PREFIXED = LineFormat(Greeting, prefix=b"ours: ")


@pytest.fixture
def sockets():
    near, far = socket.socketpair()
    with near, far:
        yield near, far


def test_messages_arrive_in_order_and_a_line_that_is_cut_short_is_dropped(sockets):
    near, far = (Channel(PLAIN, PLAIN, end) for end in sockets)
    far.send(Greeting("two\nlines"))
    far.send(Greeting("é"))
    sockets[1].sendall(b'{"text": "cut')
    sockets[1].close()
    assert [near.receive() for _ in range(3)] == [Greeting("two\nlines"), Greeting("é"), None]


def test_a_peer_that_dies_with_unread_messages_ends_the_stream(sockets):
    channel = Channel(PLAIN, PLAIN, sockets[0])
    channel.send(Greeting("never read"))
    sockets[1].close()
    assert channel.receive() is None
    with pytest.raises(BrokenPipeError):
        channel.send(Greeting("too late"))


def test_half_a_message_neither_blocks_a_selectors_read_nor_extends_a_deadline(sockets):
    channel = Channel(PLAIN, PLAIN, sockets[0])
    sockets[1].sendall(b'{"text": ')
    assert channel.receive_ready() == []
    with pytest.raises(TimeoutError):
        channel.receive(time.monotonic() + 0.01)
    sockets[1].sendall(b'"a"}\n{"text": "b"}\n')
    assert channel.receive_ready() == [Greeting("a"), Greeting("b")]
    sockets[1].close()
    assert channel.receive_ready() is None


def test_a_bad_line_is_not_quoted_and_the_next_is_still_read(sockets):
    channel = Channel(PLAIN, PLAIN, sockets[0])
    sockets[1].sendall(b'{"text": ["hunter2"]}\n{"text": "next"}\n')
    with pytest.raises(BadMessage) as caught:
        channel.receive()
    assert "hunter2" not in str(caught.value)
    assert channel.receive() == Greeting("next")


async def read_all(line_format, sockets, sent):
    reader, writer = await asyncio.open_connection(sock=sockets[0], limit=100)
    sockets[1].sendall(sent)
    sockets[1].close()
    try:
        return [message async for message in AsyncChannel(line_format, PLAIN, reader, writer).messages()]
    finally:
        writer.close()


async def test_a_format_with_a_prefix_skips_the_output_of_other_programs(sockets):
    noise = b'welcome\n{"text": "no prefix"}\n' + b"x" * 500 + b"\nno newline"
    assert await read_all(PREFIXED, sockets, noise + b'ours: {"text": "a"}\n') == [Greeting("a")]


async def test_a_format_without_a_prefix_takes_no_other_output(sockets):
    with pytest.raises(BadMessage):
        await read_all(PLAIN, sockets, b"welcome\n")
