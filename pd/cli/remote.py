"""Asks a router for its status."""

import http.client
import json
import urllib.request
from dataclasses import dataclass
from typing import Any

from pd.errors import StartupError

WAIT_S = 5.0
MAX_REPLY_BYTES = 16 * 2**20


@dataclass(frozen=True)
class PoolStatus:
    url: str
    model: str
    control: str
    queued: int
    nodes: list[dict[str, Any]]


def fetch_status(url: str) -> PoolStatus:
    url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    if not url.startswith(("http://", "https://")):
        raise StartupError(f"{url} is not an HTTP URL")

    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # A web proxy cannot see into a cluster.
    try:
        with direct.open(f"{url}/pool_status", timeout=WAIT_S) as response:
            status = json.loads(response.read(MAX_REPLY_BYTES))
        return PoolStatus(url, status["model"], status["control"], status["queued"], status["nodes"])
    except (OSError, http.client.HTTPException) as error:
        raise StartupError(f"no router answers at {url}: {getattr(error, 'reason', error)}") from error
    except (ValueError, LookupError, TypeError) as error:
        raise StartupError(f"what answers at {url} is not a pd router") from error
