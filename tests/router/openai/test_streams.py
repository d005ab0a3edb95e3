"""A reply's events over real HTTP, from a decode node that the test plays."""

import asyncio
import json
import socket
from types import SimpleNamespace

import pytest
from aiohttp.test_utils import TestClient, TestServer

from pd.checkpoint.files import ModelFiles
from pd.config import RoutingSettings
from router.defaults import load_defaults
from router.errors import stopping
from router.gate import Gate
from router.generation import Generator
from router.monitor.monitor import Monitor
from router.openai import streams
from router.openai.envelope import make_app
from router.openai.routes import OpenAiRoutes
from router.text.model import TextModel
from tests.support.routers import Story


async def until(condition):
    async with asyncio.timeout(30):
        while not (result := condition()):  # noqa: ASYNC110
            await asyncio.sleep(0.005)
    return result


@pytest.fixture
async def rig(tiny, cache):
    settings, files, story = RoutingSettings(), ModelFiles(str(tiny), cache), Story()
    model, monitor = TextModel(files, settings), Monitor(story.cluster, 0)
    gate = Gate(model, load_defaults(settings, files))
    generator = Generator(gate, model.vocabulary, story.cluster.dispatcher, monitor, asyncio.Event())
    story.join("decode")

    async def shrink_buffer(request, response):
        request.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)

    app = make_app(settings, monitor.rejected)
    app.add_routes(OpenAiRoutes(settings, model, gate, generator).table())
    app.on_response_prepare.append(shrink_buffer)
    async with TestClient(TestServer(app)) as client:

        async def begin():
            body = {"messages": [{"role": "user", "content": "Hi"}], "stream": True}
            response = asyncio.ensure_future(client.post("/v1/chat/completions", json=body))
            [reserve] = await until(story.reserves)
            story.grant("decode", reserve)
            return await response, reserve.attempt

        yield SimpleNamespace(story=story, model=model, begin=begin)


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


async def test_a_silent_stream_gets_comments_again_and_again(rig, monkeypatch):
    monkeypatch.setattr(streams, "KEEP_ALIVE_S", 0.01)
    response, _ = await rig.begin()
    events = [await response.content.readuntil(b"\n\n") for _ in range(4)]
    assert events[1:] == [b": keep-alive\n\n"] * 3


async def test_a_client_that_reads_nothing_is_dropped(rig, monkeypatch):
    monkeypatch.setattr(streams, "KEEP_ALIVE_S", 0.05)
    monkeypatch.setattr(streams, "READER_WAIT_S", 0.2)
    response, attempt = await rig.begin()
    response.connection.transport.pause_reading()
    entry = rig.story.cluster.dispatcher._entries[attempt.request]

    def send_more():
        for _ in range(100):
            rig.story.generate("decode", attempt, len(entry.request.generated), 50)
        return rig.story.cluster.dispatcher.is_idle

    await until(send_more)
    assert entry.request.trace.outcome == "cancelled"
