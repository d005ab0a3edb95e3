"""The bounds on bodies, on the work that they cause, and on replies. Deadlines and budgets are made small."""

import asyncio
import gc
import gzip
import json
import threading
import traceback
import weakref
import zlib

import pytest

from router.api import body_io
from router.errors import stopping
from router.limits import memory
from tests.support.api import api, is_closed, post_head, read_reply, until
from tests.support.checkpoints import STORY

KIB = 2**10


@pytest.fixture
async def rig(tiny, cache):
    async with api(tiny, cache) as rig:
        yield rig


def padded(size, **fields):
    return json.dumps({"prompt": "a", "user": "u" * size} | fields).encode()


async def post(rig, path, data, **options):
    response = await rig.client.post(path, data=data, **options)
    return response.status, await response.json()


async def test_an_upload_that_stalls_gets_a_408(rig, monkeypatch):
    monkeypatch.setattr(body_io, "UPLOAD_SILENCE_S", 0.2)
    reader, _ = await rig.connect(post_head("/v1/completions", 100) + b"{")
    status, reply = await read_reply(reader)
    assert (status, "after 1 bytes" in reply["error"]["message"]) == (408, True)


async def test_an_upload_that_trickles_gets_a_408(rig, monkeypatch):
    monkeypatch.setattr(body_io, "UPLOAD_TIMEOUT_S", 0.1)
    monkeypatch.setattr(body_io, "UPLOAD_SILENCE_S", 3600)
    reader, writer = await rig.connect(post_head("/v1/completions", 10**6))
    reply = asyncio.ensure_future(read_reply(reader))
    await until(lambda: reply.done() or writer.write(b" "))
    assert (await reply)[0] == 408


async def test_stalled_uploads_are_bounded_together_and_yield_to_new_ones(tiny, cache, monkeypatch, caplog):
    monkeypatch.setattr(body_io, "MAX_UPLOADS_BYTES", 1000 * KIB)
    async with api(tiny, cache) as rig:
        small, small_writer = await rig.connect(post_head("/tokenize", 15) + b'{"prompt"')
        stalled = [await rig.connect(post_head("/tokenize", 10**6) + b" " * 300 * KIB) for _ in range(10)]
        replies = [asyncio.ensure_future(read_reply(reader)) for reader, _ in stalled]
        await until(lambda: sum(reply.done() for reply in replies) == 7)

        assert (await post(rig, "/tokenize", padded(900 * KIB)))[0] == 200
        small_writer.write(b': "a"}')
        assert (await read_reply(small))[0] == 200
        assert {(status, reply["error"]["code"]) for status, reply in await asyncio.gather(*replies[:7])} == {
            (429, "router_full")
        }
        for reply in replies:
            reply.cancel()
    assert not caplog.records


@pytest.mark.parametrize(("encoding", "pack"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
async def test_a_compressed_body_is_bounded_by_what_it_becomes(rig, encoding, pack):
    async def status(data):
        return (await post(rig, "/tokenize", data, headers={"Content-Encoding": encoding}))[0]

    assert await status(pack(padded(7 * 2**20))) == 200
    assert await status(pack(padded(8 * 2**20))) == 413
    assert [await status(data) for data in (pack(padded(9))[:-1], padded(9))] == [400, 400]


async def test_an_unknown_encoding_is_named(rig):
    status, reply = await post(rig, "/tokenize", b"{}", headers={"Content-Encoding": "br"})
    assert (status, "'br'" in reply["error"]["message"]) == (415, True)


async def test_json_of_too_many_parts_is_refused_but_text_that_looks_like_it_is_not(rig):
    parts = [{}] * 250_000
    status, reply = await post(rig, "/tokenize", json.dumps({"prompt": "a", "more": parts}))
    assert (status, "250,005 objects" in reply["error"]["message"]) == (400, True)
    assert (await post(rig, "/tokenize", padded(0, user='\\"' + json.dumps(parts) + "\\")))[0] == 200

    call = {"function": {"name": "f", "arguments": json.dumps(parts)}}
    status, reply = await post(
        rig, "/tokenize", json.dumps({"messages": [{"role": "assistant", "tool_calls": [call]}]})
    )
    assert (status, "250,001 objects" in reply["error"]["message"]) == (400, True)


async def test_a_schema_inside_a_string_has_the_same_limit_on_parts(rig):
    schema = json.dumps({"default": [{}] * 250_000})
    status, reply = await post(rig, "/v1/completions", padded(0, structured_outputs={"json": schema}))
    assert (status, "250,003 objects" in reply["error"]["message"]) == (400, True)


async def test_detokenized_text_is_bounded(rig):
    longest = max(range(380), key=lambda token: len(rig.model.decode([token]).encode()))
    rig.model.vocabulary._bytes[longest] = b"-" * 128
    status, reply = await post(rig, "/detokenize", json.dumps({"tokens": [longest] * 70_000}))
    assert (status, "8,960,000 bytes" in reply["error"]["message"]) == (400, True)


@pytest.fixture
def blocked(rig, monkeypatch):
    """Tokenizing a text of over 300 KiB waits for `release`. `started` has the lengths of those texts."""
    encode, release, started = rig.model.encode, threading.Event(), []

    def wait(text, *arguments):
        if len(text) < 300 * KIB:
            return encode(text, *arguments)
        started.append(len(text))
        release.wait(60)
        return [1]

    monkeypatch.setattr(rig.model, "encode", wait)
    yield started, release
    release.set()


@pytest.mark.parametrize("path", ["/tokenize", "/v1/completions"])
async def test_large_texts_are_tokenized_one_at_a_time_while_smaller_requests_pass(rig, blocked, path):
    started, release = blocked
    body = json.dumps({"prompt": "a" * 400 * KIB, "max_tokens": 10**6})
    large = [asyncio.ensure_future(post(rig, path, body)) for _ in range(40)]
    await until(lambda: started)
    async with asyncio.timeout(30):
        assert (await post(rig, "/tokenize", json.dumps({"prompt": STORY * 2})))[0] == 200
        assert (await post(rig, "/tokenize", padded(100 * KIB)))[0] == 200
        assert (await rig.begin())[0].status == 200
    assert len(started) == 1

    release.set()
    await asyncio.gather(*large)
    assert len(started) == 40


async def test_large_requests_share_a_budget_until_they_end_and_smaller_ones_do_not(tiny, cache, monkeypatch):
    monkeypatch.setattr(memory, "LARGE_BUDGET_BYTES", 1000 * KIB)
    async with api(tiny, cache) as rig:
        first = asyncio.ensure_future(post(rig, "/v1/completions", padded(600 * KIB)))
        [reserve] = await until(rig.story.reserves)
        rig.story.grant("decode", reserve)

        status, reply = await post(rig, "/tokenize", padded(600 * KIB))
        assert (status, reply["error"]["code"]) == (429, "router_full")
        assert (await post(rig, "/tokenize", json.dumps({"prompt": "a", "more": [{}] * 5000})))[0] == 429
        assert [(await post(rig, "/tokenize", padded(size)))[0] for size in (10, 200 * KIB)] == [200, 200]

        rig.story.generate("decode", reserve.attempt, 0, 50, "stop")
        assert (await first)[0] == 200
        assert (await post(rig, "/tokenize", padded(2000 * KIB)))[0] == 200


@pytest.mark.parametrize("ending", ["refused", "failed", "finished"])
async def test_a_request_that_has_ended_is_freed_without_the_garbage_collector(rig, monkeypatch, ending):
    process, queries = rig.input_processor.process, []
    monkeypatch.setattr(
        rig.input_processor, "process", lambda query: queries.append(weakref.ref(query)) or process(query)
    )
    gc.disable()
    try:
        body = padded(50 * KIB, max_tokens=10**6 if ending == "refused" else 1)
        reply = asyncio.ensure_future(post(rig, "/v1/completions", body))
        if ending != "refused":
            [reserve] = await until(rig.story.reserves)
            rig.story.grant("decode", reserve)
        if ending == "failed":
            rig.story.cluster.dispatcher.fail_all(stopping())
        if ending == "finished":
            rig.story.generate("decode", reserve.attempt, 0, 50, "length")
        assert (await reply)[0] == {"refused": 400, "failed": 503, "finished": 200}[ending]
        await until(lambda: queries[0]() is None)
    finally:
        gc.enable()


async def test_requests_that_a_shutdown_fails_do_not_clear_each_others_frames(rig, monkeypatch):
    cleared = []
    monkeypatch.setattr(traceback, "clear_frames", lambda trace: cleared.append(dict(traceback.walk_tb(trace)).keys()))
    replies = []
    for _ in range(2):
        replies.append(asyncio.ensure_future(post(rig, "/v1/completions", padded(1))))
        await until(rig.story.reserves)

    rig.story.cluster.dispatcher.fail_all(stopping())
    assert [status for status, _ in await asyncio.gather(*replies)] == [503, 503]
    first, second = cleared
    assert first.isdisjoint(second)


async def test_unread_replies_are_bounded_together(tiny, cache, monkeypatch):
    monkeypatch.setattr(body_io, "MAX_UNREAD_BYTES", 500 * KIB)
    monkeypatch.setattr(body_io, "REPLY_GRACE_S", 0)
    async with api(tiny, cache) as rig:
        tokens = rig.model.encode("字") * 60_000
        body = json.dumps({"tokens": tokens}).encode()
        reader, _ = await rig.connect(post_head("/detokenize", len(body)) + body, limit=KIB)
        await reader.readline()

        assert await post(rig, "/detokenize", body) == (200, {"prompt": "字" * 60_000})
        assert await is_closed(reader)


async def test_when_requests_hold_nearly_all_connections_more_get_a_429_and_health_checks_pass(tiny, cache):
    async with api(tiny, cache, max_connections=8) as rig:
        body = padded(1)
        for _ in range(7):
            await rig.connect(post_head("/v1/completions", len(body)) + body)
            await until(rig.story.reserves)

        for _ in range(3):
            status, reply = await post(rig, "/v1/completions", body)
            assert (status, reply["error"]["code"]) == (429, "router_full")
        assert (await rig.client.get("/live")).status == 200
