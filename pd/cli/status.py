"""`pd status`: a router's view of its nodes."""

import http.client
import json
import urllib.request
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from pd.config import StatusSettings
from pd.errors import StartupError

WAIT_S = 5.0
MAX_REPLY_BYTES = 16 * 2**20

_COLUMNS = ("node", "role", "state", "pid", "requests", "pages held", "prefilled", "generated", "KV received")


def show_status(settings: StatusSettings) -> None:
    url = settings.url if "://" in settings.url else f"http://{settings.url}"
    url = url.rstrip("/").removesuffix("/v1")
    if not url.startswith(("http://", "https://")):
        raise StartupError(f"{url} is not an HTTP URL")

    try:
        with urllib.request.urlopen(f"{url}/pool_status", timeout=WAIT_S) as response:
            status = json.loads(response.read(MAX_REPLY_BYTES))
        rows = [_row(node) for node in status["nodes"]]
        summary = f"{status['model']} at {url}: {status['queued']} queued"
    except (OSError, http.client.HTTPException) as error:
        raise StartupError(f"no router answers at {url}: {getattr(error, 'reason', error)}") from error
    except (ValueError, LookupError, TypeError) as error:
        raise StartupError(f"what answers at {url} is not a pd router") from error

    table = Table(*_COLUMNS, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(Text, row))
    console = Console(width=1000)  # A narrow terminal wraps the lines, and no figure is cut short.
    console.print(Text(summary))
    console.print(table if rows else "No node has joined.")


def _row(node: dict[str, Any]) -> list[str]:
    return [
        node["id"],
        node["role"],
        f"lost: {node['lost_because']}" if node["lost_because"] else node["state"],
        str(node["pid"]),
        str(node["requests"]),
        f"{node['pages_held']:,} of {node['pages_total']:,}",
        f"{node['prompt_tokens_computed']:,}",
        f"{node['tokens_generated']:,}",
        f"{node['kv_bytes_received'] / 2**20:,.1f} MiB",
    ]
