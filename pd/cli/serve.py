"""`pd serve`: a router and its nodes on this host."""

import contextlib
import json
import shlex
import signal
import time
from collections.abc import Iterator
from typing import NoReturn
from urllib.parse import urlsplit

from pd.checkpoint.files import ModelFiles
from pd.config.compatibility import check_compatibility
from pd.config.loading import as_variables
from pd.config.settings import NodeSettings, RouterSettings, ServeSettings
from pd.errors import StartupError
from pd.files import cache_directory
from pd.kv_offload.disk import cleanup_on_exit
from pd.models.registry import parse_config
from pd.node.preflight import check_features
from pd.runtime.gpus import gpu_assignment_variables, resolve_device
from pd.runtime.logs import configure_logging, json_line
from pd.runtime.process import StartupEvent
from pd.runtime.resources import available_bytes, usable_cores
from pd.runtime.secret import SECRET_VARIABLE, load_secrets
from pd.runtime.supervisor import SupervisedService, Supervisor
from pd.worker.memory_plan import MemoryPlan, RankCounts, format_bytes, plan_nodes


class Terminated(BaseException):
    pass


class ServeConsole:
    def __init__(self, *, as_json: bool = False) -> None:
        self._as_json = as_json
        self._started = time.monotonic()

    def say(self, text: str) -> None:
        line = (
            json_line("serve", "info", text) if self._as_json else f"[{time.monotonic() - self._started:5.1f} s] {text}"
        )
        with contextlib.suppress(BrokenPipeError):  # The cluster outlives whatever read its start-up.
            print(line, flush=True)

    def follow_start(self, reports: Iterator[tuple[SupervisedService, StartupEvent]]) -> StartupEvent:
        """Shows progress until the next child is ready. A first start that fails would fail again."""
        for child, report in reports:
            if report.kind in ("failed", "ended"):
                raise StartupError(report.text if report.kind == "failed" else f"{child.name} {report.text}")
            self.say(f"{child.name}: {report.text}")
            if report.kind == "ready":
                break
        return report

    def follow_restarts(self, reports: Iterator[tuple[SupervisedService, StartupEvent]]) -> None:
        for child, report in reports:
            if report.kind == "ended":
                self.say(f"{child.name} {report.text}; starting it again in {child.backoff_s:g} s")
            elif report.kind != "progress":
                self.say(f"{child.name}: {report.text}")


def serve(settings: ServeSettings) -> None:
    console = ServeConsole(as_json=settings.log_format == "json")
    configure_logging("serve", settings)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell script starts its background jobs ignoring it.
    signal.signal(signal.SIGTERM, _terminate)
    check_compatibility(settings, ["decode", "prefill"] if settings.prefill else ["decode"])
    with contextlib.suppress(Terminated), cleanup_on_exit(settings), Supervisor() as children:
        _run(resolve_device(settings), console, children)


def _run(settings: ServeSettings, console: ServeConsole, children: Supervisor) -> None:
    # What can fail is tried here, once, and before the weights are fetched.
    children.variables[SECRET_VARIABLE] = " ".join(load_secrets(settings, [settings.cluster_host]))
    console.say(f"finding {settings.model}")
    cache = cache_directory(settings.cache_dir)
    files = ModelFiles(settings.model, cache, settings.revision)
    wanted = {"prefill": settings.prefill, "decode": settings.decode}
    names = [(role, f"{role}-{index}") for role in wanted for index in range(wanted[role])]
    shapes = [RankCounts.on_one_host(settings.tp(role)) for role, _ in names]
    config = parse_config(files.config())
    sizes = plan_nodes(settings, config, shapes, usable_cores(), available_bytes())
    files.tokenizer()
    for role, layout in {role: size.layout for (role, _), size in zip(names, sizes, strict=True)}.items():
        check_features(role, settings, files, config, layout, cache)

    shared = settings.model_dump() | {"cache_dir": cache, "secret_file": None}
    reports = children.events()
    router = children.add("router", "router", as_variables(RouterSettings, shared | {"control_port": 0}))
    listening = console.follow_start(reports)
    ports = {"port": urlsplit(listening.url).port, "control_port": listening.control.rpartition(":")[2]}
    router.variables = as_variables(RouterSettings, shared | ports)

    console.say("finding the weights")
    files.weights()
    node, resources = shared | {"router": listening.control, "host_nodes": len(names)}, "on the GPUs"
    if settings.device == "cpu":
        node["kv_tokens"], resources = sizes[0].kv_tokens, _describe(sizes[0], sizes[-1])
    console.say(f"starting {settings.prefill} prefill and {settings.decode} decode, {resources}")
    seats = gpu_assignment_variables([shape.ranks for shape in shapes])
    for slot, (role, name) in enumerate(names):
        children.add(name, f"{role}_node", as_variables(NodeSettings, node | {"node_id": name}) | seats[slot], slot)
    for _ in names:
        console.follow_start(reports)

    try:
        console.say(f"watch it, or chat, at {listening.url}/")
        console.say(f"ready at {listening.url}/v1. Try:\n\n{_curl_line(listening.url, settings)}\n")
        console.follow_restarts(reports)
    except Terminated:
        console.say("stopping, once the router has finished its requests")
        router.drain(settings.drain_timeout)


def _terminate(*_: object) -> NoReturn:
    raise Terminated


def _describe(prefill: MemoryPlan, decode: MemoryPlan) -> str:
    if prefill == decode:
        return f"each with {_resources(decode)}"
    return f"with {_resources(prefill)} for prefill, and {_resources(decode)} for decode"


def _resources(size: MemoryPlan) -> str:
    ranks = f"{size.layout.ranks} ranks of " if size.layout.ranks > 1 else ""
    threads = "1 thread" if size.threads == 1 else f"{size.threads} threads"
    return f"{ranks}{threads} and up to {format_bytes(size.pool_bytes)} of {size.layout.planes[0].dtype} KV"


def _curl_line(url: str, settings: ServeSettings) -> str:
    model, *_ = settings.served_model_name or (settings.model,)
    body = {"model": model, "messages": [{"role": "user", "content": "Why is the sky blue?"}], "max_tokens": 64}
    key = ["-H", "Authorization: Bearer YOUR_KEY"] if settings.api_key else []
    headers = ["-H", "Content-Type: application/json", *key]
    return shlex.join(["curl", f"{url}/v1/chat/completions", *headers, "-d", json.dumps(body)])
