"""Finds out what a server takes, warms it up, and tells when it is quiet."""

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

ASK_WAIT_S = 30.0
MAX_ANSWER_BYTES = 16 * 2**20
QUIET_WAIT_S = 300.0
QUIET_PAUSE_S = 0.5
WARM_UP_TOKENS = (32, 64, 128, 256)
PROBE_TOKENS = 16
PROBE_OUTPUT_TOKENS = 8

_VERSION_ROUTES = {"/version": ("version",), "/props": ("build_info",), "/openapi.json": ("info", "version")}
_NOT_ABOUT_THE_REQUEST = (None, 401, 403, 429, 502, 503, 504)


@dataclass(frozen=True)
class ProbedServer:
    """A server that is ready to be measured."""

    label: str
    server: ServerProfile
    form: PromptFormat
    software: str
    context_tokens: int | None
    idle_probe_s: float


async def probe_server(
    http: aiohttp.ClientSession, address: ServerAddress, model: str = "", *, chat: bool = False, timeout_s: float = 600
) -> ProbedServer:
    server = ServerProfile(address.url, model, address.authorization, timeout_s=timeout_s)
    card = await _model_card(http, server)
    server, form = await _negotiate(http, replace(server, model=str(card["id"])), chat)

    await asyncio.gather(*(_probe(http, server, form, tokens) for tokens in WARM_UP_TOKENS))
    idle_probe_s = sorted([_duration_s(await _probe(http, server, form)) for _ in range(3)])[1]

    software = f"{card.get('owned_by') or ''} {await _version(http, server)}".strip()
    context = card.get("max_model_len")
    return ProbedServer(
        address.label, server, form, software, context if isinstance(context, int) else None, idle_probe_s
    )


async def wait_idle(http: aiohttp.ClientSession, subject: ProbedServer) -> Literal["quiet", "busy", "gone"]:
    """Waits until a small request is about as quick as it was on the idle server, twice in a row."""
    quick = unanswered = 0
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(QUIET_WAIT_S):
            while True:
                reply = await _probe(http, subject.server, subject.form)
                is_quick = reply.error is None and _duration_s(reply) <= subject.idle_probe_s * 1.5 + 0.05
                quick = quick + 1 if is_quick else 0
                unanswered = unanswered + 1 if reply.http_status is None else 0
                if quick == 2 or unanswered == 3:
                    return "quiet" if quick else "gone"
                await asyncio.sleep(0 if is_quick else QUIET_PAUSE_S)
    return "busy"


async def _model_card(http: aiohttp.ClientSession, server: ServerProfile) -> dict[str, Any]:
    try:
        status, answer = await _ask(http, server, f"{server.url}/models")
    except (aiohttp.ClientError, OSError) as error:
        raise StartupError(f"no server answers at {server.url}: {describe(error, server)}") from error
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN) and not server.model:
        raise StartupError(f"{server.url} answered {status}; give its key with --api-key or PD_API_KEY")

    listed = _dig(answer, "data")
    cards = [card for card in listed if _dig(card, "id")] if isinstance(listed, list) else []
    if server.model:
        return next((card for card in cards if card["id"] == server.model), {"id": server.model})
    if not cards:
        raise StartupError(f"{server.url}/models answered {status} and lists no model; name one with --model")
    return dict(cards[0])


async def _negotiate(
    http: aiohttp.ClientSession, server: ServerProfile, chat: bool
) -> tuple[ServerProfile, PromptFormat]:
    """The most exact kind of request that the server answers."""
    forms: tuple[PromptFormat, ...] = ("chat",) if chat else get_args(PromptFormat)
    errors = []
    for form, (ignore_eos, options) in itertools.product(forms, ((True, True), (False, True), (False, False))):
        candidate = replace(server, takes_ignore_eos=ignore_eos, takes_stream_options=options)
        reply = await _probe(http, candidate, form)
        is_misread = form in TOKEN_IDS and abs((reply.prompt_tokens or PROBE_TOKENS) - PROBE_TOKENS) > 2
        if reply.error is None and not is_misread:
            return candidate, form
        errors.append(reply.error)
        if reply.http_status in _NOT_ABOUT_THE_REQUEST:
            break
    raise StartupError(f"{server.url} answers no request for the model {server.model!r}: {errors[-1]!r}")


async def _probe(
    http: aiohttp.ClientSession, server: ServerProfile, form: PromptFormat, tokens: int = PROBE_TOKENS
) -> TimedReply:
    prompt: Prompt = PromptGenerator().text([PromptBlock("probe", tokens)])
    if form in TOKEN_IDS:
        # The highest id shows whether the vocabulary has them all.
        prompt = [*PromptGenerator().token_ids([PromptBlock("probe", tokens - 1)], form), TOKEN_IDS[form][-1]]
    elif form == "chat":
        prompt = (PromptMessage("user", str(prompt)),)
    return await send(http, server, prompt, PROBE_OUTPUT_TOKENS)


def _duration_s(reply: TimedReply) -> float:
    return (reply.ended_at or time.monotonic()) - reply.due_at


async def _version(http: aiohttp.ClientSession, server: ServerProfile) -> str:
    for route, keys in _VERSION_ROUTES.items():
        with contextlib.suppress(aiohttp.ClientError, OSError):
            _, answer = await _ask(http, server, server.url.removesuffix("/v1") + route)
            if version := _dig(answer, *keys):
                return f"{version!s:.80}"
    return ""


async def _ask(http: aiohttp.ClientSession, server: ServerProfile, url: str) -> tuple[int, Any]:
    body = bytearray()
    async with asyncio.timeout(ASK_WAIT_S), http.get(url, headers=server.headers, allow_redirects=False) as response:
        while len(body) < MAX_ANSWER_BYTES and (data := await response.content.readany()):
            body += data
    try:
        return response.status, json.loads(body)
    except (ValueError, RecursionError):
        return response.status, None


def _dig(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
