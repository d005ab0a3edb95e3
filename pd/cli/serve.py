"""`pd serve`: a router and its nodes on this host."""

import json
import shlex
import signal
import sys
import time
from collections.abc import Iterator

from pd.checkpoint.files import ModelFiles
from pd.cli.children import Children
from pd.config import NodeSettings, RouterSettings, ServeSettings, as_variables
from pd.folders import cache_folder
from pd.models.families import parse_config
from pd.node.resources import available_bytes, usable_cores
from pd.node.sizing import Size, readable, size_node
from pd.process import Report, configure_logging


def serve(settings: ServeSettings) -> None:
    started = time.monotonic()
    configure_logging("serve", settings.log_level)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))

    def say(text: str) -> None:
        print(f"[{time.monotonic() - started:5.1f} s] {text}", flush=True)

    def follow(reports: Iterator[tuple[str, Report]]) -> Report:
        """Shows progress until the next child is ready."""
        for name, report in reports:
            say(f"{name}: {report.text}")
            if report.kind == "ready":
                break
        return report

    # What can fail is tried here, once, and before the weights are fetched.
    say(f"finding {settings.model}")
    cache = cache_folder(settings.cache_dir)
    files = ModelFiles(settings.model, cache)
    count = settings.prefill + settings.decode
    size = size_node(settings, parse_config(files.config()), count, usable_cores(), available_bytes())
    files.tokenizer()
    shared = settings.model_dump() | {"cache_dir": cache}

    with Children() as children:
        reports = children.reports()
        children.start("router", "router", as_variables(RouterSettings, shared | {"control_port": 0}))
        router = follow(reports)

        say("finding the weights")
        files.weights()
        say(f"starting {settings.prefill} prefill and {settings.decode} decode, {_describe(size)}")
        node = shared | {"router": router.control, "port": 0, "kv_tokens": size.kv_tokens, "threads": size.threads}
        for role, wanted in (("prefill", settings.prefill), ("decode", settings.decode)):
            for name in (f"{role}-{index}" for index in range(wanted)):
                children.start(name, f"{role}_node", as_variables(NodeSettings, node | {"node_id": name}))
        for _ in range(count):
            follow(reports)

        say(f"ready at {router.url}/v1. Try:\n\n{_curl_line(router.url, settings.model)}\n")
        follow(reports)  # Nothing more is reported, so this waits for a child's end or a signal.


def _describe(size: Size) -> str:
    threads = "1 thread" if size.threads == 1 else f"{size.threads} threads"
    return f"each with {threads} and up to {readable(size.pool_bytes)} of {size.dtype} KV"


def _curl_line(url: str, model: str) -> str:
    body = {"model": model, "messages": [{"role": "user", "content": "Why is the sky blue?"}], "max_tokens": 64}
    return shlex.join(
        ["curl", f"{url}/v1/chat/completions", "-H", "Content-Type: application/json", "-d", json.dumps(body)]
    )
