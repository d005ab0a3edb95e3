"""A router's HTTP server in the test's own process, in front of nodes that the test plays."""

import asyncio
import contextlib
import json
import socket
from types import SimpleNamespace

import aiohttp
from yarl import URL

from pd.checkpoint.files import ModelFiles
from pd.config.settings import RoutingSettings
from pd.runtime.http import HttpServer
from router.api.middleware import make_app
from router.api.openai.routes import OpenAiRoutes
from router.generation.generation import GenerationService, PromptCompressor
from router.generation.input_processor import InputProcessor, load_defaults
from router.monitor.monitor import Monitor
from router.text.model import ModelTokenizer
from tests.support.routers import RouterHarness


async def until(condition):
    """Waits until the condition is true, and returns its value."""
    async with asyncio.timeout(30):
        while not (result := condition()):  # noqa: ASYNC110
            await asyncio.sleep(0.005)
    return result


@contextlib.asynccontextmanager
async def serving(app, max_connections=100, host="127.0.0.1", tls=None):
    """Serves an application. Yields the server, and `connect`, which opens a raw connection and sends some bytes."""
    server, writers = HttpServer(app, max_connections), []
    await server.listen(host, 0, "--port", tls)

    async def connect(data=b"", **options):
        client = socket.socket()
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.connect(("127.0.0.1", URL(server.url).port))
        reader, writer = await asyncio.open_connection(sock=client, **options)
        writers.append(writer)
        writer.write(data)
        return reader, writer

    try:
        yield server, connect
    finally:
        for writer in writers:
            writer.transport.abort()
        await server.stop(5)


def post_head(path, length):
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode()


async def read_reply(reader):
    """Returns the status and the JSON of the next reply on a raw connection."""
    async with asyncio.timeout(30):
        first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().splitlines()
        [length] = [int(line.split()[1]) for line in lines if line.startswith("Content-Length")]
        return int(first.split()[1]), json.loads(await reader.readexactly(length))


async def is_closed(reader):
    """Reads to the end of a raw connection."""
    async with asyncio.timeout(30):
        with contextlib.suppress(ConnectionError):
            await reader.read()
    return True


@contextlib.asynccontextmanager
async def api(directory, cache, max_connections=100, tls=None, **settings):
    """Serves the OpenAI routes in front of a `RouterHarness` with one decode node. `begin` starts a chat."""
    settings, files, story = RoutingSettings(**settings), ModelFiles(str(directory), cache), RouterHarness()
    model, monitor = ModelTokenizer(files, settings), Monitor(story.cluster, 0)
    input_processor = InputProcessor(model, load_defaults(settings, files))
    compression = PromptCompressor(story.cluster.compression, settings.queue_timeout)
    generator = GenerationService(compression, model.vocabulary, story.cluster.dispatcher, monitor, asyncio.Event())
    story.join("decode", capabilities={"seed": True, "exact": True, "cache_salt": True})

    transports = []  # the server's, of each response

    async def shrink_buffer(request, response):
        transports.append(request.transport)
        request.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)

    app = make_app(settings, monitor.on_rejection)
    app.add_routes(OpenAiRoutes(settings, model, input_processor, generator).route_table())
    app.on_response_prepare.append(shrink_buffer)
    async with (
        serving(app, max_connections, settings.host, tls) as (server, connect),
        aiohttp.ClientSession(server.url) as client,
    ):

        async def begin(fields=None, **options):
            body = {"messages": [{"role": "user", "content": "Hi"}], "stream": True} | (fields or {})
            response = asyncio.ensure_future(client.post("/v1/chat/completions", json=body, **options))
            [reserve] = await until(story.reserves)
            story.grant("decode", reserve)
            return await response, reserve.attempt

        yield SimpleNamespace(
            story=story,
            model=model,
            input_processor=input_processor,
            monitor=monitor,
            generator=generator,
            client=client,
            begin=begin,
            connect=connect,
            transports=transports,
            url=server.url,
        )
