"""An OpenAI-compatible server that does what a test tells it to."""

import asyncio
import contextlib
import json
import threading

from aiohttp import web

DONE = "data: [DONE]\n\n"


def event(**fields):
    return f"data: {json.dumps(fields)}\n\n"


def token(text="a", finish=None):
    return event(choices=[{"text": text, "finish_reason": finish}])


def delta(finish=None, **fields):
    return event(choices=[{"delta": fields, "finish_reason": finish}])


def usage(output_tokens, prompt_tokens=None):
    return event(choices=[], usage={"completion_tokens": output_tokens, "prompt_tokens": prompt_tokens})


def whole(body):
    """The reply of a server that does as it is asked."""
    count = body["max_tokens"]
    chunk = (lambda finish: delta(finish, content=" a")) if "messages" in body else (lambda finish: token("a", finish))
    return [*[chunk(None)] * (count - 1), chunk("length"), usage(count), DONE]


def is_probe(body):
    return body["max_tokens"] == 8


async def obey(body):
    for chunk in whole(body):
        yield chunk


def saying(*chunks):
    async def script(_):
        for chunk in chunks:
            yield chunk

    return script


async def forever():
    await asyncio.Event().wait()


class Scripted:
    """`script` yields the chunks of a stream, or a whole response. Warm-ups and probes go to `probes`."""

    def __init__(self, script=obey, probes=obey, key=None):
        self.script, self.probes, self.key = script, probes, key
        self.bodies = []
        self.open = self.most_open = 0

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._thread.start()
        self._call(self._start())
        return self

    def __exit__(self, *_):
        self._call(self._runner.cleanup())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def stop_listening(self):
        await self._site.stop()

    def _call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _start(self):
        app = web.Application()
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/version", self._version)
        app.router.add_post("/v1/completions", self._complete)
        app.router.add_post("/v1/chat/completions", self._complete)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1, access_log=None)
        await self._runner.setup()
        self._site = web.TCPSite(self._runner, "127.0.0.1", 0, backlog=1024)
        await self._site.start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"

    async def _models(self, request):
        if self.key and request.headers.get("Authorization") != self.key:
            raise web.HTTPUnauthorized
        return web.json_response({"data": [{"id": "scripted", "owned_by": "tests", "max_model_len": 1000}]})

    async def _version(self, _):
        return web.json_response({"version": "1.2"})

    async def _complete(self, request):
        body = await request.json()
        if is_probe(body):
            return await self._stream(request, self.probes(body))
        self.bodies.append(body)
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        try:
            return await self._stream(request, self.script(body))
        finally:
            self.open -= 1

    async def _stream(self, request, chunks):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        with contextlib.suppress(ConnectionError):
            async for chunk in chunks:
                if isinstance(chunk, web.Response):
                    return chunk
                await response.prepare(request)
                if chunk is None:
                    request.transport.abort()
                else:
                    await response.write(chunk.encode())
        return response
