"""Finds out which requests a server accepts, warms it up, and waits for it to become idle after a trial."""

import asyncio
import contextlib
import itertools
import json
import time
from dataclasses import dataclass, replace
from http import HTTPStatus
from typing import Any, Literal, get_args

import aiohttp

from pd.bench.client import Prompt, PromptMessage, ServerProfile, TimedReply, describe, send
from pd.bench.options import ServerAddress
from pd.bench.workloads import TOKEN_IDS, PromptBlock, PromptFormat, PromptGenerator
from pd.errors import StartupError

GET_TIMEOUT_S = 30.0
MAX_BODY_BYTES = 16 * 2**20
IDLE_TIMEOUT_S = 300.0
IDLE_POLL_S = 0.5
WARM_UP_TOKENS = (32, 64, 128, 256)
PROBE_TOKENS = 16
PROBE_OUTPUT_TOKENS = 8

_VERSION_ROUTES = {"/version": ("version",), "/props": ("build_info",), "/openapi.json": ("info", "version")}
_UNRELATED_STATUSES = (None, 401, 403, 429, 502, 503, 504)
"""The HTTP statuses that say nothing about a request's format, so that trying another is of no use."""


@dataclass(frozen=True)
class ProbedServer:
    """A server that is ready to be measured."""

    label: str
    server: ServerProfile
    prompt_format: PromptFormat
    software: str
    context_tokens: int | None
    idle_probe_s: float  # how long a small request took while the server was idle


async def probe_server(
    http: aiohttp.ClientSession, address: ServerAddress, model: str = "", *, chat: bool = False, timeout_s: float = 600
) -> ProbedServer:
    """Finds a server's model and the best request format that it accepts, warms it up, and times it while idle."""
    server = ServerProfile(address.url, model, address.authorization, timeout_s=timeout_s)
    card = await _model_card(http, server)
    server, prompt_format = await _negotiate(http, replace(server, model=str(card["id"])), chat)

    await asyncio.gather(*(_probe(http, server, prompt_format, tokens) for tokens in WARM_UP_TOKENS))
    idle_probe_s = sorted([_duration_s(await _probe(http, server, prompt_format)) for _ in range(3)])[1]  # the median

    software = f"{card.get('owned_by') or ''} {await _version(http, server)}".strip()
    max_model_len = card.get("max_model_len")
    context_tokens = max_model_len if isinstance(max_model_len, int) else None
    return ProbedServer(address.label, server, prompt_format, software, context_tokens, idle_probe_s)


async def wait_idle(http: aiohttp.ClientSession, probed: ProbedServer) -> Literal["quiet", "busy", "gone"]:
    """Waits until a small request is twice in a row about as quick as it was on the idle server.

    It returns "gone" after three requests in a row without a response, and "busy" after IDLE_TIMEOUT_S.
    """
    quick = 0
    unanswered = 0
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(IDLE_TIMEOUT_S):
            while True:
                reply = await _probe(http, probed.server, probed.prompt_format)
                is_quick = reply.error is None and _duration_s(reply) <= probed.idle_probe_s * 1.5 + 0.05
                quick = quick + 1 if is_quick else 0
                unanswered = unanswered + 1 if reply.http_status is None else 0
                if quick == 2:
                    return "quiet"
                if unanswered == 3:
                    return "gone"
                await asyncio.sleep(0 if is_quick else IDLE_POLL_S)
    return "busy"


async def _model_card(http: aiohttp.ClientSession, server: ServerProfile) -> dict[str, Any]:
    """Returns the entry of /v1/models for the chosen model, or the first entry if none was chosen."""
    try:
        status, answer = await _get_json(http, server, f"{server.url}/models")
    except (aiohttp.ClientError, OSError) as error:
        raise StartupError(f"no server answers at {server.url}: {describe(error, server)}") from error
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN) and not server.model:
        raise StartupError(f"{server.url} answered {status}; give its key with --api-key or PD_API_KEY")

    listed = _lookup(answer, "data")
    cards = [card for card in listed if _lookup(card, "id")] if isinstance(listed, list) else []
    if server.model:
        return next((card for card in cards if card["id"] == server.model), {"id": server.model})
    if not cards:
        raise StartupError(f"{server.url}/models answered {status} and lists no model; name one with --model")
    return dict(cards[0])


async def _negotiate(
    http: aiohttp.ClientSession, server: ServerProfile, chat: bool
) -> tuple[ServerProfile, PromptFormat]:
    """Returns the most exact prompt format, and the most optional fields, with which the server answers a request."""
    formats: tuple[PromptFormat, ...] = ("chat",) if chat else get_args(PromptFormat)
    errors = []
    optional_fields = (True, True), (False, True), (False, False)
    for prompt_format, (ignore_eos, stream_options) in itertools.product(formats, optional_fields):
        candidate = replace(server, takes_ignore_eos=ignore_eos, takes_stream_options=stream_options)
        reply = await _probe(http, candidate, prompt_format)
        # Some servers tokenize a list of token ids as text.
        is_misread = prompt_format in TOKEN_IDS and abs((reply.prompt_tokens or PROBE_TOKENS) - PROBE_TOKENS) > 2
        if reply.error is None and not is_misread:
            return candidate, prompt_format
        errors.append(reply.error)
        if reply.http_status in _UNRELATED_STATUSES:
            break
    raise StartupError(f"{server.url} answers no request for the model {server.model!r}: {errors[-1]!r}")


async def _probe(
    http: aiohttp.ClientSession, server: ServerProfile, prompt_format: PromptFormat, tokens: int = PROBE_TOKENS
) -> TimedReply:
    """Sends one small request with a new prompt."""
    prompt: Prompt = PromptGenerator().text([PromptBlock("probe", tokens)])
    if prompt_format in TOKEN_IDS:
        ids = PromptGenerator().token_ids([PromptBlock("probe", tokens - 1)], prompt_format)
        prompt = [*ids, TOKEN_IDS[prompt_format][-1]]  # The highest id shows whether the vocabulary has them all.
    elif prompt_format == "chat":
        prompt = (PromptMessage("user", str(prompt)),)
    return await send(http, server, prompt, PROBE_OUTPUT_TOKENS)


def _duration_s(reply: TimedReply) -> float:
    return (reply.ended_at or time.monotonic()) - reply.due_at


async def _version(http: aiohttp.ClientSession, server: ServerProfile) -> str:
    """Returns the server's version from the first route that gives one, or an empty string."""
    for route, keys in _VERSION_ROUTES.items():
        with contextlib.suppress(aiohttp.ClientError, OSError):
            _, answer = await _get_json(http, server, server.url.removesuffix("/v1") + route)
            if version := _lookup(answer, *keys):
                return f"{version!s:.80}"
    return ""


async def _get_json(http: aiohttp.ClientSession, server: ServerProfile, url: str) -> tuple[int, Any]:
    """Returns the status of a GET request and its parsed body, which is None if it is not JSON."""
    body = bytearray()
    async with asyncio.timeout(GET_TIMEOUT_S), http.get(url, headers=server.headers, allow_redirects=False) as response:
        while len(body) < MAX_BODY_BYTES and (data := await response.content.readany()):
            body += data
    try:
        return response.status, json.loads(body)
    except (ValueError, RecursionError):
        return response.status, None


def _lookup(value: Any, *keys: str) -> Any:
    """Follows keys through nested JSON objects, and returns None if one is missing."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
