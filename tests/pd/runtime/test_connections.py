"""The HTTP server's deadlines and its cap on connections, over real sockets."""

import asyncio
import contextlib
import ssl
from types import SimpleNamespace

import pytest
import trustme
from aiohttp import web

from pd.runtime import connections
from tests.support.api import is_closed, post_head, read_reply, serving, until

LIVE = b"GET /live HTTP/1.1\r\nHost: localhost\r\n\r\n"


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(connections, "SWEEP_INTERVAL_S", 0.02)
    monkeypatch.setattr(connections, "GRACE_S", 0.1)


@contextlib.asynccontextmanager
async def server(**options):
    """/hold answers once `release` is set, and /endless writes until its client is dropped."""
    rig = SimpleNamespace(release=asyncio.Event(), held=0, dropped=0)

    async def hold(request):
        await request.read()
        rig.held += 1
        await rig.release.wait()
        return web.json_response("done")

    async def endless(request):
        response = web.StreamResponse()
        await response.prepare(request)
        try:
            while True:
                await response.write(bytes(2**16))
        finally:
            rig.dropped += 1

    app = web.Application()
    app.add_routes([web.post("/hold", hold), web.post("/endless", endless)])
    async with serving(app, **options) as (_, rig.connect):
        yield rig


def tls():
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
    return context


@pytest.mark.parametrize(
    ("sent", "is_tls"), [(b"", False), (b"GET /live HT", False), (b"", True), (b"\x16\x03\x01", True)]
)
async def test_a_connection_that_sends_no_whole_request_is_closed(monkeypatch, sent, is_tls):
    monkeypatch.setattr(connections, "HEADERS_TIMEOUT_S", 0.05)
    async with server(tls=tls() if is_tls else None) as rig:
        reader, _ = await rig.connect(sent)
        assert await is_closed(reader)


async def test_headers_that_trickle_do_not_extend_their_deadline(monkeypatch):
    async with server() as rig:
        reader, writer = await rig.connect(LIVE)
        await read_reply(reader)
        monkeypatch.setattr(connections, "HEADERS_TIMEOUT_S", 0.1)
        writer.write(b"GET /live HTTP/1.1\r\nSlow: ")
        closed = asyncio.ensure_future(is_closed(reader))
        await until(lambda: closed.done() or writer.write(b"a"))
        assert await closed


async def test_huge_unfinished_headers_do_not_get_their_whole_time(monkeypatch):
    monkeypatch.setattr(connections, "HEADERS_TIMEOUT_S", 3600)
    async with server() as rig:
        lines = [b"Filler-%d: %s\r\n" % (number, b"a" * 8000) for number in range(20)]
        reader, _ = await rig.connect(b"GET /live HTTP/1.1\r\n" + b"".join(lines))
        assert await is_closed(reader)


async def test_a_kept_connection_is_closed_when_idle_but_a_slow_reply_has_no_deadline(monkeypatch):
    monkeypatch.setattr(connections, "KEEP_ALIVE_TIMEOUT_S", 0.05)
    async with server() as rig:
        busy, writer = await rig.connect(LIVE + post_head("/hold", 2) + b"{")
        await read_reply(busy)
        writer.write(b"}")
        await until(lambda: rig.held)

        idle, _ = await rig.connect(LIVE)
        assert (await read_reply(idle))[0] == 200
        assert await is_closed(idle)
        rig.release.set()
        assert await read_reply(busy) == (200, "done")


async def test_a_pipelined_request_that_begins_before_the_last_is_counted_out_has_no_deadline(monkeypatch):
    """From Python 3.12 on, aiohttp starts handlers eagerly, and this is the order after one that never waited."""
    monkeypatch.setattr(connections, "KEEP_ALIVE_TIMEOUT_S", 0.05)
    async with server() as rig:
        late_ends = []
        with monkeypatch.context() as patch:
            patch.setattr(connections.HttpConnection, "end_request", lambda connection: late_ends.append(connection))
            busy, _ = await rig.connect(LIVE + post_head("/hold", 0))
            await read_reply(busy)
            await until(lambda: rig.held)
        [connection] = late_ends
        connection.end_request()

        idle, _ = await rig.connect(LIVE)
        assert await is_closed(idle)
        rig.release.set()
        assert await read_reply(busy) == (200, "done")


async def test_a_client_that_reads_nothing_is_dropped(monkeypatch):
    monkeypatch.setattr(connections, "UNREAD_TIMEOUT_S", 0.05)
    async with server() as rig:
        await rig.connect(post_head("/endless", 0))
        await until(lambda: rig.dropped)


@pytest.mark.parametrize(
    "sent",
    [b"", b"GET /li", LIVE, post_head("/hold", 10), post_head("/endless", 0)],
    ids=["silent", "half-sent", "kept alive", "stalled upload", "unread reply"],
)
async def test_at_the_cap_waiting_connections_yield_and_busy_ones_stay(monkeypatch, caplog, sent):
    monkeypatch.setattr(connections, "HEADERS_TIMEOUT_S", 3600)
    async with server(max_connections=8) as rig:
        busy, _ = await rig.connect(post_head("/hold", 0))
        await until(lambda: rig.held)
        flood = [await rig.connect(sent) for _ in range(24)]

        reader, _ = await rig.connect(LIVE)
        assert await read_reply(reader) == (200, {"status": "live"})
        assert await is_closed(flood[0][0])
        rig.release.set()
        assert await read_reply(busy) == (200, "done")
    assert len(caplog.records) <= 1


async def test_malformed_http_gets_a_400_and_no_traceback(caplog):
    async with server() as rig:
        reader, _ = await rig.connect(b"GET /live HTTP/1.1\r\nbad header\r\n\r\n")
        assert b" 400 " in await reader.readline()
    assert not caplog.records
