"""A server as the command line names it: `[LABEL=]URL`."""

import base64
import re
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from pd.errors import StartupError

_PARTS = re.compile(r"(?:(?P<label>[^=/:@]+)=)?(?P<scheme>\w+://)?(?:(?P<login>.*)@)?(?P<rest>.*)", re.DOTALL)


@dataclass(frozen=True)
class ServerAddress:
    label: str
    url: str  # up to and with /v1, and without credentials
    authorization: str = field(default="", repr=False)


def parse_address(text: str, api_key: str = "") -> ServerAddress:
    parts = _PARTS.fullmatch(text)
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
    if login:
        user, _, password = map(unquote, login.partition(":"))
        return "Basic " + base64.b64encode(f"{user}:{password}".encode(errors="replace")).decode()
    if not (api_key.isascii() and api_key.isprintable()):
        raise StartupError("the API key has a character that HTTP cannot carry")
    return f"Bearer {api_key}" if api_key else ""
