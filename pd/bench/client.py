"""Sends one streaming request to an OpenAI-compatible server, and records when each chunk arrives."""

import asyncio
import json
import time
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, NamedTuple

import aiohttp

MAX_LINE_BYTES = 2**20
MAX_ERROR_CHARACTERS = 200
MAX_EXTRA_CHUNKS = 10_000
"""How many chunks a stream may have beyond one for each token."""

_TEXT_FIELDS = ("content", "reasoning_content", "reasoning", "refusal", "tool_calls")


@dataclass(frozen=True)
class ServerProfile:
    """How to send requests to one server, and which optional fields it accepts."""

    url: str  # the base URL, including /v1
    model: str
    authorization: str = field(default="", repr=False)
    takes_ignore_eos: bool = True
    takes_stream_options: bool = True
    timeout_s: float = 600.0  # the longest wait for the next chunk

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": self.authorization} if self.authorization else {}


@dataclass(frozen=True)
class PromptMessage:
    """One message of a chat."""

    role: str
    content: str


Prompt = list[int] | str | tuple[PromptMessage, ...]


class TimedChunk(NamedTuple):
    """The text of one streamed chunk, and the time of its arrival."""

    at: float
    text: str


@dataclass
class TimedReply:
    """The reply to one request, which `send` fills in as it streams. All times are from `time.monotonic`."""

    due_at: float = field(default_factory=time.monotonic)
    sent_at: float | None = None
    ended_at: float | None = None
    http_status: int | None = None
    chunks: list[TimedChunk] = field(default_factory=list)  # only those that may hold a token
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    error: str | None = None

    @property
    def text(self) -> str:
        return "".join(chunk.text for chunk in self.chunks)

    @property
    def token_times_s(self) -> list[float]:
        """The arrival time of each chunk with tokens, counted from when the request was due.

        A chunk without text may be a special token, a part of a character, or mere padding, which servers put first or
        last. Such chunks count only as far as the usage reports enough tokens for them, and those at the ends are
        dropped first. An empty first chunk is also dropped if some chunks must hold several tokens, since the usage
        then says nothing about it.
        """
        chunks = len(self.chunks)
        tokens = self.output_tokens or 0
        blanks = [index for index, chunk in enumerate(self.chunks) if not chunk.text]
        blanks.sort(key=lambda index: 0 < index < chunks - 1)  # The first and the last chunk come first.
        padding = set(blanks[: max(0, chunks - tokens)])
        if 0 in blanks and 1 < chunks < tokens:
            padding.add(0)
        return [chunk.at - self.due_at for index, chunk in enumerate(self.chunks) if index not in padding]


class _BadStream(Exception):
    """The server's response is an error, or is not a whole stream in OpenAI's format."""


def connect() -> aiohttp.ClientSession:
    """Returns an HTTP session that opens a new connection for each request.

    No request then waits for another's connection, or meets one that the server has just closed.
    """
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(total=None),
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"Accept-Encoding": "identity"},  # A compressor holds tokens back.
    )


async def send(
    http: aiohttp.ClientSession, server: ServerProfile, prompt: Prompt, max_tokens: int, reply: TimedReply | None = None
) -> TimedReply:
    """Sends one request, and returns its reply. A failure is recorded in the reply, and not raised.

    Pass a `reply` to watch it fill, or to say when the request was due.
    """
    reply = reply or TimedReply()
    route, body = _request(server, prompt, max_tokens)
    reply.sent_at = time.monotonic()
    try:
        async with (
            asyncio.timeout(server.timeout_s) as deadline,
            http.post(server.url + route, json=body, headers=server.headers, allow_redirects=False) as response,
        ):
            reply.http_status = response.status
            await _check_status(response)
            await _read_stream(response, reply, max_tokens, deadline, server.timeout_s)
    except TimeoutError:
        reply.error = f"no token for {server.timeout_s:g} s"
    except aiohttp.ClientPayloadError:
        reply.error = "the stream was cut short"
    except (_BadStream, aiohttp.ClientError, OSError) as error:
        reply.error = describe(error, server)
    finally:
        reply.ended_at = time.monotonic()
    return reply


def describe(error: Exception, server: ServerProfile) -> str:
    """Returns an error as one short line. The API key is removed from it, since a server may quote the key."""
    text = str(error) or type(error).__name__
    if isinstance(error, aiohttp.ClientResponseError):
        text = "the answer is not HTTP"
    elif isinstance(error, aiohttp.ClientConnectorError):
        is_refused = isinstance(error.os_error, ConnectionRefusedError)
        text = "the connection was refused" if is_refused else f"cannot connect: {error.os_error}"

    if key := server.authorization.partition(" ")[2]:
        text = text.replace(key, "***")
    return " ".join(text.encode(errors="replace").decode().split())[:MAX_ERROR_CHARACTERS]


def _request(server: ServerProfile, prompt: Prompt, max_tokens: int) -> tuple[str, dict[str, Any]]:
    """Returns the route and the body of a request."""
    # Greedy, since servers differ in their default sampling and in what it costs.
    body: dict[str, Any] = {"model": server.model, "max_tokens": max_tokens, "temperature": 0, "stream": True}
    if server.takes_ignore_eos:
        body["ignore_eos"] = True
    if server.takes_stream_options:
        body["stream_options"] = {"include_usage": True}

    if isinstance(prompt, tuple):
        return "/chat/completions", body | {"messages": [vars(message) for message in prompt]}
    return "/completions", body | {"prompt": prompt}


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status != HTTPStatus.OK:
        text = (await response.content.read(MAX_LINE_BYTES)).decode(errors="replace")
        try:
            text = _error_message(json.loads(text))
        except (ValueError, RecursionError):
            text = response.reason or ""
        raise _BadStream(f"HTTP {response.status}: {text}")
    if response.content_type == "application/json":
        raise _BadStream("the reply was not streamed")


async def _read_stream(
    response: aiohttp.ClientResponse, reply: TimedReply, max_tokens: int, deadline: asyncio.Timeout, timeout_s: float
) -> None:
    """Reads server-sent events into the reply, and moves the deadline on with each new chunk."""
    rest = b""
    async for data in response.content.iter_any():
        now = time.monotonic()
        chunks_before = len(reply.chunks)
        *lines, rest = (rest + data).split(b"\n")
        if any(_read_line(line, reply, now) for line in lines):
            break
        if len(rest) > MAX_LINE_BYTES or len(reply.chunks) > max_tokens + MAX_EXTRA_CHUNKS:
            raise _BadStream("the stream is far longer than was asked for")
        if len(reply.chunks) > chunks_before:
            deadline.reschedule(asyncio.get_running_loop().time() + timeout_s)

    if reply.finish_reason in ("abort", "error"):
        raise _BadStream(f"the server ended the reply with {reply.finish_reason}")
    if reply.finish_reason is None and (reply.output_tokens or 0) < max_tokens:
        raise _BadStream("the stream was cut short")


def _read_line(line: bytes, reply: TimedReply, now: float) -> bool:
    """Records one line of the event stream in the reply, and returns whether the stream is over."""
    name, _, value = line.decode(errors="replace").partition(":")
    value = value.strip()
    if name not in ("data", "error") or not value:
        return False
    if value == "[DONE]":
        return True

    try:
        event = json.loads(value)
        if name == "error" or event.get("error") or event.get("object") == "error":
            raise _BadStream(f"error in the stream: {_error_message(event)}")
        for choice in event.get("choices") or ():
            _read_choice(choice, reply, now)
        if event.get("usage"):
            _read_usage(event["usage"], reply)
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise _BadStream("the stream has an event that is not OpenAI's") from error
    return False


def _read_choice(choice: dict[str, Any], reply: TimedReply, now: float) -> None:
    delta = choice.get("delta") or {}
    text = str(choice.get("text") or next(filter(None, map(delta.get, _TEXT_FIELDS)), ""))
    reply.finish_reason = choice.get("finish_reason") or reply.finish_reason
    if text or not delta.get("role") or reply.chunks:  # A chat's opening chunk has only the role, and no token.
        reply.chunks.append(TimedChunk(now, text))


def _read_usage(usage: dict[str, Any], reply: TimedReply) -> None:
    def count(value: Any) -> int | None:
        return value if isinstance(value, int) and 0 <= value < 2**24 else None

    reply.prompt_tokens = count(usage.get("prompt_tokens"))
    reply.output_tokens = count(usage.get("completion_tokens"))
    reply.cached_tokens = count((usage.get("prompt_tokens_details") or {}).get("cached_tokens"))


def _error_message(body: Any) -> str:
    """Finds the message in the shapes of error body that common servers send."""
    for name in ("error", "detail", "message"):
        if isinstance(body, dict) and name in body:
            body = body[name]
    return str(body)
