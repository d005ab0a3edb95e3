"""Parses the flags of `pd bench`, and its servers' addresses, which have the form `[LABEL=]URL`."""

import argparse
import base64
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from pd.bench.traces import BLOCK_TOKENS, MAX_TOKENS
from pd.errors import StartupError
from pd.runtime.arguments import CommandParser

MAX_REQUESTS = 1_000_000

DEFAULTS = {
    "prompt_tokens": 512,
    "output_tokens": 128,
    "prefix_tokens": 0,
    "turns": 1,
    "shrink": 1,
    "seed": 0,
    "rounds": 1,
    "timeout": 600,
    "ttft_ms": 0,
    "ttft_ms_per_token": 0,
    "gap_ms": 0,
    "percent": 90,
    "precision": 10,
    "max_trials": 8,
}
_SYNTHETIC = ("prompt_tokens", "output_tokens", "prefix_tokens", "turns")
_LATENCY_TARGETS = ("ttft_ms", "ttft_ms_per_token", "gap_ms")
_ADDRESS = re.compile(r"(?:(?P<label>[^=/:@]+)=)?(?P<scheme>\w+://)?(?:(?P<login>.*)@)?(?P<rest>.*)", re.DOTALL)


def parse_options(arguments: list[str]) -> argparse.Namespace:
    """Parses and checks the flags, and fills in the defaults. A mistake ends the process with a one-line message."""
    parser = _build_parser()
    options, unknown = parser.parse_known_intermixed_args(arguments)
    if unknown:
        parser.error(f"unknown argument: {unknown[0].partition('=')[0]}")  # What follows may be a secret.
    if mistake := _find_mistake(options):  # The defaults come afterwards, so that this sees what was given.
        parser.error(mistake)

    for name, default in DEFAULTS.items():
        if getattr(options, name) is None:
            setattr(options, name, default)
    return options


def _build_parser() -> CommandParser:
    parser = CommandParser(
        prog="pd bench",
        usage="pd bench [LABEL=]URL... [options]\n       pd bench --show FILE... [--plot FILE]",
        description="Measure OpenAI-compatible servers, one at a time and with the same requests.",
        allow_abbrev=False,
    )
    parser.add_argument("urls", nargs="*", metavar="[LABEL=]URL", help="Such as pd=http://127.0.0.1:8000.")
    tokens = _number(int, 1, MAX_TOKENS)
    time_ms = _number(float, 0.001, 1e9)
    client_counts = _comma_separated(_number(int, 1, 100_000))
    rates = _comma_separated(_number(float, 1e-5, 1e6))

    add = _group(parser, "servers")
    add("--model", "NAME", "Give it once, or once for each URL. Unset, the first in /v1/models.", action="append")
    add("--api-key", "KEY", "Give it once, or once for each URL. [PD_API_KEY]", action="append")
    add("--timeout", "SECONDS", "A request fails after this long without a token.", type=_number(float, 0.001, 86400))

    add = _group(parser, "workload")
    add("--requests", "N", "Requests in each trial. Unset, 100 or the whole trace.", type=_number(int, 1, MAX_REQUESTS))
    add("--prompt-tokens", "N", "The length of each prompt, or of each user message of a chat.", type=tokens)
    add("--output-tokens", "N", "The length of each reply.", type=tokens)
    add("--prefix-tokens", "N", "The length of an extra prefix that all share.", type=_number(int, 0, MAX_TOKENS))
    add("--turns", "N", "Send the requests as chats of this many turns.", type=_number(int, 1, 1000))
    add("--trace", "FILE", "Replay a trace in Azure's or Mooncake's format.", type=Path)
    add("--shrink", "N", "Divide the trace's lengths by this.", type=_number(int, 1, BLOCK_TOKENS))
    add("--seed", "N", "The seed of the prompts and the arrivals.", type=_number(int, 0, 2**63 - 1))

    add = _group(parser, "load (unset: a trace's own times, or else one client)")
    add("--concurrency", "N,...", "Closed loop: clients that each wait for a reply.", type=client_counts)
    add("--rate", "R,...", "Open loop: requests a second, which wait for no reply.", type=rates)
    add("--rounds", "N", "Repeat all trials this many times.", type=_number(int, 1, 100))

    add = _group(parser, "targets and goodput")
    add("--ttft-ms", "MS", "A request's time to first token (TTFT) must be within this,", type=time_ms)
    add("--ttft-ms-per-token", "MS", "plus this for each prompt token.", type=time_ms)
    add("--gap-ms", "MS", "A request's own p99 inter-token latency (ITL) must be under this.", type=time_ms)
    add("--percent", "P", "The share of requests that must meet the targets.", type=_number(float, 2, 100))
    add("--allow-short", "", "Do not count a reply that ends early as a miss.")
    add("--goodput", "", "Search for the highest rate that passes, from --rate or 1.")
    add("--precision", "PERCENT", "Stop once a pass and a failure are this close.", type=_number(float, 0.1, 100))
    add("--max-trials", "N", "The most trials in each server's search.", type=_number(int, 1, 30))

    add = _group(parser, "results")
    add("--output", "FILE", "Where to save them. Unset, bench-DATE-TIME.json.", type=Path)
    add("--plot", "FILE", "Plot them in a .png, .svg or .pdf file.", type=Path)
    add("--overwrite", "", "Replace these files if they exist.")
    add("--show", "FILE", "Print saved results, and measure nothing.", type=Path, nargs="+")
    return parser


def _group(parser: CommandParser, title: str) -> Callable[..., None]:
    """Adds a group of flags to the help, and returns a function that adds a flag to it.

    A flag whose metavar is empty takes no value.
    """
    group = parser.add_argument_group(title)

    def add(flag: str, metavar: str, summary: str, **options: Any) -> None:
        default = DEFAULTS.get(flag.removeprefix("--").replace("-", "_"))
        options |= {"metavar": metavar} if metavar else {"action": "store_true"}
        group.add_argument(flag, help=f"{summary} [default: {default}]" if default else summary, **options)

    return add


def _number(kind: type[int] | type[float], lowest: float, highest: float) -> Callable[[str], float]:
    """Returns an argparse type for a number within these bounds."""

    def read(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not lowest <= value <= highest:
            noun = "a whole number" if kind is int else "a number"
            raise argparse.ArgumentTypeError(f"{text!r:.40} is not {noun} from {lowest:,} to {highest:,}")
        return value

    return read


def _comma_separated(read: Callable[[str], float]) -> Callable[[str], list[float]]:
    """Returns an argparse type for a list of numbers, from which repeats are dropped."""
    return lambda text: list(dict.fromkeys(map(read, text.split(","))))


def _find_mistake(options: argparse.Namespace) -> str | None:
    """Returns a message if flags are missing or do not go together."""
    given = {name for name, value in vars(options).items() if value is not None and value is not False and value != []}

    def any_of(*names: str) -> str:
        return next((f"--{name.replace('_', '-')}" for name in names if name in given), "")

    if options.show:
        return "--show goes only with --plot and --overwrite" if given - {"show", "plot", "overwrite"} else None
    if not options.urls:
        return "give a server's URL, or saved results with --show"
    for name in ("model", "api_key"):
        if name in given and len(getattr(options, name)) not in (1, len(options.urls)):
            return f"give {any_of(name)} once, or once for each URL"

    if options.trace and (flag := any_of(*_SYNTHETIC)):
        return f"{flag} does not go with --trace, which gives the lengths"
    if options.shrink and not options.trace:
        return "--shrink needs --trace"
    if options.concurrency and (flag := any_of("rate", "goodput")):
        return f"--concurrency does not go with {flag}"
    if not options.goodput and (flag := any_of("precision", "max_trials")):
        return f"{flag} needs --goodput"
    if options.goodput and not any_of(*_LATENCY_TARGETS):
        return "--goodput needs a target: --ttft-ms, --ttft-ms-per-token or --gap-ms"
    if options.goodput and len(options.rate or ()) > 1:
        return "--goodput starts from a single --rate"
    return None


@dataclass(frozen=True)
class ServerAddress:
    """A server as the command line names it."""

    label: str
    url: str  # the base URL, including /v1, and without credentials
    authorization: str = field(default="", repr=False)


def parse_address(text: str, api_key: str = "") -> ServerAddress:
    """Parses `[LABEL=][SCHEME://][USER:PASSWORD@]HOST[:PORT][/PATH]`. An error never quotes the password or a query."""
    parts = _ADDRESS.fullmatch(text)
    assert parts, "the pattern fits any text"
    rest, has_query = re.subn(r"[?#].*", "", parts["rest"], flags=re.DOTALL)
    url = (parts["scheme"] or "http://").lower() + rest.rstrip("/")
    if has_query or not _is_http(url):
        raise StartupError(f"{url!r} is not an HTTP URL without a query, such as http://127.0.0.1:8000")

    url = re.sub(r"(/chat)?/completions$", "", url)
    if not re.search(r"/v\d\w*(/|$)", urlsplit(url).path):
        url += "/v1"
    label = parts["label"] or url.partition("://")[2].removesuffix("/v1")
    return ServerAddress(label, url, _authorization(parts["login"], api_key))


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_host = bool((parts.hostname or "").encode("idna")) and parts.port != 0
    except ValueError:
        return False
    return has_host and parts.scheme in ("http", "https") and url.isprintable() and " " not in url


def _authorization(login: str | None, api_key: str) -> str:
    """Returns the value of the Authorization header. A login in the URL takes precedence over the API key."""
    if login:
        user, _, password = map(unquote, login.partition(":"))
        return "Basic " + base64.b64encode(f"{user}:{password}".encode(errors="replace")).decode()
    if not (api_key.isascii() and api_key.isprintable()):
        raise StartupError("the API key has a character that HTTP cannot carry")
    return f"Bearer {api_key}" if api_key else ""
