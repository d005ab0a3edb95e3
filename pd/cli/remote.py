"""Talks to a router over HTTP."""

import http.client
import json
import urllib.error
import urllib.request
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from pd.config import StatusSettings
from pd.errors import StartupError

WAIT_S = 5.0
GENERATION_WAIT_S = 300.0
MAX_REPLY_BYTES = 16 * 2**20


@dataclass(frozen=True)
class PoolStatus:
    url: str
    model: str
    control: str
    queued: int
    bottleneck: str
    nodes: list[dict[str, Any]]


class RouterErrorResponse(StartupError):
    """The router answered with an error."""


class RouterHttpClient:
    def __init__(self, settings: StatusSettings) -> None:
        url = settings.url if "://" in settings.url else f"http://{settings.url}"
        self.url = url.rstrip("/").removesuffix("/v1")
        if not self.url.startswith(("http://", "https://")):
            raise StartupError(f"{url} is not an HTTP URL")
        self._headers = {"Authorization": f"Bearer {settings.api_key[0]}"} if settings.api_key else {}

    def request(self, path: str, body: dict[str, Any] | None = None) -> Any:
        data, wait_s = (None, WAIT_S) if body is None else (json.dumps(body).encode(), GENERATION_WAIT_S)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # A web proxy cannot see into a cluster.
        try:
            with direct.open(urllib.request.Request(self.url + path, data, self._headers), timeout=wait_s) as response:
                return json.loads(response.read(MAX_REPLY_BYTES))
        except urllib.error.HTTPError as error:
            if error.code == HTTPStatus.UNAUTHORIZED:
                raise StartupError(f"{self.url} wants a key; give it with --api-key or PD_API_KEY") from error
            raise RouterErrorResponse(f"{self.url}{path} answered {error.code} {error.reason}") from error
        except (OSError, http.client.HTTPException) as error:
            raise StartupError(f"no router answers at {self.url}: {getattr(error, 'reason', error)}") from error
        except ValueError as error:
            raise self.not_a_router_error() from error

    def pool_status(self) -> PoolStatus:
        try:
            status = self.request("/pool_status")
            sentence = status["bottleneck"]["sentence"]
            return PoolStatus(self.url, status["model"], status["control"], status["queued"], sentence, status["nodes"])
        except (RouterErrorResponse, LookupError, TypeError) as error:
            raise self.not_a_router_error() from error

    def not_a_router_error(self) -> StartupError:
        return StartupError(f"what answers at {self.url} is not a pd router")
