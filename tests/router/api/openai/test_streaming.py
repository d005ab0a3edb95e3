"""A reply's events over real HTTP, from a decode node that the test plays."""

import asyncio
import http.client
import io
import json
import re
import ssl
from types import SimpleNamespace

import pytest
import trustme
from aiohttp import web

from pd.runtime import connections
from router.api import sse
from router.api.openai.requests import CompletionBody
from router.errors import RequestError, stopping
from tests.support.api import api, until
from wire.messages import CompressPrompt, PromptCompressed, Token
from wire.token_outputs import TokenOutput, pack_outputs


@pytest.fixture
async def rig(tiny, cache):
    async with api(tiny, cache) as rig:
        yield rig


async def test_tokens_that_pile_up_each_get_their_event_and_come_before_an_error(rig):
    text = 'a "quoted" \\ line\n\0 with 字 ' * 8
    tokens = rig.model.encode(text, add_special_tokens=False)
    response, attempt = await rig.begin()
    for index, token in enumerate(tokens):
        rig.story.generate("decode", attempt, index, token)
    rig.story.cluster.dispatcher.fail_all(stopping())

    *lines, done = (await response.text()).strip().split("\n\n")
    opening, *chunks, error = (json.loads(line.removeprefix("data: ")) for line in lines)
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == text
    assert {(chunk["id"], *chunk, *chunk["choices"][0]) for chunk in chunks} == {
        (opening["id"], *opening, "index", "logprobs", "finish_reason", "stop_reason", "delta")
    }
    assert (len(chunks), list(error), done) == (len(tokens), ["error"], "data: [DONE]")


async def next_event(response):
    return json.loads((await response.content.readuntil(b"\n\n")).removeprefix(b"data: "))


async def test_a_token_is_written_in_the_next_turn_of_the_loop_and_wakes_no_task(rig, monkeypatch):
    response, attempt = await rig.begin()
    await next_event(response)
    writes = []
    [transport] = rig.transports
    monkeypatch.setattr(transport, "write", writes.append)
    monkeypatch.setattr(web.StreamResponse, "write", None)  # The handler's task would fail on it.

    for index, text in enumerate("abc"):
        [token] = rig.model.encode(text, add_special_tokens=False)
        rig.story.generate("decode", attempt, index, token)
        if text != "b":  # The router is behind, and reads two steps at once.
            await asyncio.sleep(0)
    assert [re.findall(rb'"content":"(.)"', data) for data in writes] == [[b"a"], [b"b", b"c"]]
    monkeypatch.undo()


@pytest.mark.parametrize("version", ["1.0", "1.1"])
async def test_tokens_that_come_one_by_one_are_framed_for_the_clients_http(rig, version):
    text = 'a "quoted" \\ line\r\n with 字 🙂'
    body = json.dumps({"prompt": "Hi", "stream": True, "max_tokens": 100})
    head = f"POST /v1/completions HTTP/{version}\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(body)}"
    reader, _ = await rig.connect(f"{head}\r\n\r\n{body}".encode())
    [reserve] = await until(rig.story.reserves)
    rig.story.grant("decode", reserve)
    received = await reader.readuntil(b"\r\n\r\n")

    tokens = rig.model.encode(text, add_special_tokens=False)
    for index, token in enumerate(tokens):
        rig.story.generate("decode", reserve.attempt, index, token, "length" if index == len(tokens) - 1 else None)
        received += await reader.readuntil(b"}\n\n")
    received += await reader.read()

    response = http.client.HTTPResponse(SimpleNamespace(makefile=lambda mode: io.BytesIO(received)))
    response.begin()
    *events, done = response.read().decode().strip().split("\n\n")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    assert ("".join(chunk["choices"][0]["text"] for chunk in chunks), done) == (text, "data: [DONE]")


async def test_a_client_that_stops_reading_loses_its_lease_and_then_gets_every_token(tiny, cache, monkeypatch):
    monkeypatch.setattr("router.cluster.dispatcher.MAX_UNREAD_TOKENS", 16)
    async with api(tiny, cache, served_model_name="m" * 10_000) as rig:  # Large events soon fill the sockets.
        response, attempt = await rig.begin()
        response.connection.transport.pause_reading()
        [token] = rig.model.encode("a", add_special_tokens=False)
        num_sent = 0
        while not rig.story.mail("decode"):  # The only command that can come is the release.
            assert num_sent < 200
            rig.story.generate("decode", attempt, num_sent, token)
            num_sent += 1
            await asyncio.sleep(0)

        response.connection.transport.resume_reading()
        text = asyncio.ensure_future(response.text())
        await until(lambda: rig.story.cluster.dispatcher.queued)
        rig.story.heartbeat("decode")
        [reserve] = rig.story.reserves()
        rig.story.grant("decode", reserve)
        rig.story.generate("decode", reserve.attempt, num_sent, token, "length")
        assert (await text).count('"content":"a"') == num_sent + 1


async def test_an_exception_over_one_replys_token_ends_that_reply_alone_with_an_error_event(rig, monkeypatch):
    broken, first = await rig.begin()
    healthy, second = await rig.begin()
    for response in broken, healthy:
        await next_event(response)
    token_bytes = rig.model.vocabulary.token_bytes
    monkeypatch.setattr(rig.model.vocabulary, "token_bytes", lambda token: token_bytes(token) if token != 51 else 1 / 0)

    rig.story.generate("decode", first, 0, 51)
    rig.story.generate("decode", second, 0, 50, "length")
    assert (await next_event(healthy))["choices"][0]["finish_reason"] == "length"
    assert (await next_event(broken))["error"]["type"] == "server_error"
    assert await broken.text() == "data: [DONE]\n\n"
    await until(lambda: rig.story.cluster.dispatcher.is_idle)


async def test_continuous_usage_stats_puts_the_counts_so_far_in_each_chunk(rig):
    response, attempt = await rig.begin({"stream_options": {"include_usage": True, "continuous_usage_stats": True}})
    await next_event(response)
    for index in range(3):
        rig.story.generate("decode", attempt, index, 50)
        assert (await next_event(response))["usage"]["completion_tokens"] == index + 1


@pytest.mark.parametrize(("field", "expected"), [("request_id", "chatcmpl-mine"), ("rid", "mine")])
async def test_a_client_may_name_its_reply(rig, field, expected):
    response, _ = await rig.begin({field: "mine"})
    assert (await next_event(response))["id"] == expected


async def test_a_model_that_cannot_think_refuses_the_field_that_asked(rig):
    body = {"messages": [{"role": "user", "content": "Hi"}], "thinking": {"type": "enabled"}}
    response = await rig.client.post("/v1/chat/completions", json=body)
    assert (response.status, (await response.json())["error"]["param"]) == (501, "thinking")


async def test_a_silent_stream_gets_comments_again_and_again(rig, monkeypatch):
    monkeypatch.setattr(sse, "KEEP_ALIVE_S", 0.01)
    response, _ = await rig.begin()
    events = [await response.content.readuntil(b"\n\n") for _ in range(4)]
    assert events[1:] == [b": keep-alive\n\n"] * 3


async def test_a_client_that_reads_nothing_is_dropped(rig, monkeypatch):
    monkeypatch.setattr(connections, "UNREAD_TIMEOUT_S", 0.2)
    response, attempt = await rig.begin()
    response.connection.transport.pause_reading()
    entry = rig.story.cluster.dispatcher._entries[attempt.request]

    def send_more():
        for _ in range(100):
            rig.story.generate("decode", attempt, len(entry.request.generated), 50)
        return rig.story.cluster.dispatcher.is_idle

    await until(send_more)
    assert entry.request.trace.outcome == "cancelled"


async def test_a_long_stream_over_tls_comes_to_its_end(tiny, cache):
    authority = trustme.CA()
    ours, theirs = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), ssl.create_default_context()
    authority.issue_cert("127.0.0.1").configure_cert(ours)
    authority.configure_trust(theirs)

    # Each event has the model's name, so each is large enough to make the server wait for the transport.
    async with api(tiny, cache, tls=ours, served_model_name="m" * 70_000) as rig, asyncio.timeout(30):
        response, attempt = await rig.begin(ssl=theirs)
        await response.content.readuntil(b"\n\n")
        for index in range(4):
            rig.story.generate("decode", attempt, index, 50, "stop" if index == 3 else None)
            await response.content.readuntil(b"\n\n")
        assert await response.content.read() == b"data: [DONE]\n\n"


def partial_token(attempt, index, finish=None):
    output = TokenOutput(attempt=attempt, first_index=index, tokens=(Token(id=50, logprob=0),), finish=finish)
    return pack_outputs([output._replace(used_sparse_kv=True)])


async def test_chunks_name_sparse_kv_from_when_it_is_known(rig):
    async def mark():
        return json.loads((await response.content.readuntil(b"\n\n")).removeprefix(b"data: ")).get("lossy", "absent")

    response, attempt = await rig.begin()
    rig.story.generate("decode", attempt, 0, 50)
    assert [await mark(), await mark()] == ["absent", "absent"]
    rig.story.say("decode", partial_token(attempt, 1))
    rig.story.generate("decode", attempt, 2, 50, "length")
    assert [await mark(), await mark()] == [["bounded_residency"]] * 2


async def test_a_whole_reply_names_both_lossy_modes_and_counts_every_prompt_whole(rig):
    rig.story.join("prefill", compress_above=20)
    body = {"prompt": [list(range(30)), [1, 2]], "max_tokens": 1}
    response = asyncio.ensure_future(rig.client.post("/v1/completions", json=body))
    [command] = await until(lambda: rig.story.mail("prefill"))
    assert not rig.story.reserves()

    rig.story.say("prefill", PromptCompressed(request=command.request, kept=((0, 2), (28, 30))))
    long, short = await until(rig.story.reserves)
    assert (long.prompt, short.prompt, short.salt) == ((0, 1, 28, 29), (1, 2), b"")
    assert long.salt
    for reserve in long, short:
        rig.story.grant("decode", reserve)
        rig.story.say("decode", partial_token(reserve.attempt, 0, "length"))

    reply = await (await response).json()
    assert (reply["lossy"], reply["usage"]["prompt_tokens"]) == (["prompt_compression", "bounded_residency"], 32)


@pytest.mark.parametrize("kept", [(), ((0, 30),)], ids=["no answer", "all of it"])
async def test_a_prompt_that_is_prefilled_whole_after_all_has_no_mark(rig, kept):
    rig.story.join("prefill", compress_above=20)
    response = asyncio.ensure_future(rig.client.post("/v1/completions", json={"prompt": list(range(30))}))
    [command] = await until(lambda: rig.story.mail("prefill"))
    rig.story.say("prefill", PromptCompressed(request=command.request, kept=kept))

    [reserve] = await until(rig.story.reserves)
    rig.story.grant("decode", reserve)
    rig.story.generate("decode", reserve.attempt, 0, 50, "stop")
    assert (len(reserve.prompt), reserve.salt) == (30, b"")
    assert "lossy" not in await (await response).json()


async def scoring(rig):
    """A request's task, and the command that it waits on."""

    async def generate():
        query = CompletionBody(prompt=list(range(30))).to_query()
        async with rig.generator.generate("id", query, lambda: asyncio.to_thread(rig.input_processor.process, query)):
            pytest.fail("it got a lease")

    rig.story.join("prefill", compress_above=20)
    task = asyncio.ensure_future(generate())
    return task, *await until(lambda: rig.story.mail("prefill"))


async def test_a_client_that_leaves_cancels_its_compression_job(rig):
    task, command = await scoring(rig)
    task.cancel()
    assert await until(lambda: rig.story.mail("prefill")) == [CompressPrompt(request=command.request)]


async def test_a_router_that_stops_tells_those_who_wait_for_a_scorer(rig):
    task, _ = await scoring(rig)
    rig.story.cluster.compression.fail_all(stopping())
    with pytest.raises(RequestError, match="stopping"):
        await task
