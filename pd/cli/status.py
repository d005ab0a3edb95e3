"""`pd status`: a router's view of its nodes."""

from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from pd.cli.remote import RouterHttpClient
from pd.config import StatusSettings

_COLUMNS = (
    "node",
    "role",
    "state",
    "host",
    "pid",
    "busy",
    "requests",
    "pages held",
    "prefilled",
    "generated",
    "KV received",
    "",
)


def show_status(settings: StatusSettings) -> None:
    status = RouterHttpClient(settings).pool_status()
    table = Table(*_COLUMNS, box=None, pad_edge=False)
    for node in status.nodes:
        table.add_row(*map(Text, _row(node)))

    console = Console(width=1000)  # A narrow terminal wraps the lines, and no figure is cut short.
    console.print(Text(f"{status.model} at {status.url}: {status.queued} queued"))
    console.print(table if status.nodes else "No node has joined.")
    console.print(Text(status.bottleneck))


def _row(node: dict[str, Any]) -> list[str]:
    earlier = f"back after a loss: {node['earlier_loss']}" if node["earlier_loss"] else ""
    return [
        node["id"],
        node["role"],
        node["state"],
        node["host"],
        str(node["pid"]),
        f"{node['busy']:.0%}",
        str(node["requests"]),
        f"{node['pages_held']:,} of {node['pages_total']:,}",
        f"{node['prompt_tokens_computed']:,}",
        f"{node['tokens_generated']:,}",
        f"{node['kv_bytes_received'] / 2**20:,.1f} MiB",
        node["lost_because"] or earlier,
    ]
