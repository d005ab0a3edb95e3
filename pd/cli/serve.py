"""`pd serve` runs a router and its nodes on this host, and restarts any that exits."""

import contextlib
import json
import shlex
import signal
import time
from collections.abc import Iterator
from typing import NoReturn
from urllib.parse import urlsplit

from pd.checkpoint.files import ModelFiles
from pd.config.compatibility import check_compatibility, gpu_defaults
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
    """SIGTERM has arrived."""


class ServeConsole:
    """Prints the services' start-up and restarts, with the time since the command began."""

    def __init__(self, *, as_json: bool = False) -> None:
        self._as_json = as_json
        self._started = time.monotonic()

    def say(self, text: str) -> None:
        elapsed_s = time.monotonic() - self._started
        line = json_line("serve", "info", text) if self._as_json else f"[{elapsed_s:5.1f} s] {text}"
        with contextlib.suppress(BrokenPipeError):  # The cluster outlives whatever read its start-up.
            print(line, flush=True)

    def follow_start(self, events: Iterator[tuple[SupervisedService, StartupEvent]]) -> StartupEvent:
        """Prints events until the next service is ready, and returns that event.

        Raises StartupError if a service fails first, since a first start that fails would fail again.
        """
        for service, event in events:
            if event.kind in ("failed", "ended"):
                raise StartupError(event.text if event.kind == "failed" else f"{service.name} {event.text}")
            self.say(f"{service.name}: {event.text}")
            if event.kind == "ready":
                break
        return event

    def follow_restarts(self, events: Iterator[tuple[SupervisedService, StartupEvent]]) -> None:
        """Prints the services' exits and restarts, for ever."""
        for service, event in events:
            if event.kind == "ended":
                self.say(f"{service.name} {event.text}; starting it again in {service.backoff_s:g} s")
            elif event.kind != "progress":
                self.say(f"{service.name}: {event.text}")


def serve(settings: ServeSettings) -> None:
    """Runs `pd serve`. SIGTERM lets the router finish its requests first, and Ctrl-C ends everything at once."""
    console = ServeConsole(as_json=settings.log_format == "json")
    configure_logging("serve", settings)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell script starts its background jobs ignoring it.
    signal.signal(signal.SIGTERM, _terminate)
    check_compatibility(settings, ["decode", "prefill"] if settings.prefill else ["decode"])
    with contextlib.suppress(Terminated), cleanup_on_exit(settings), Supervisor() as supervisor:
        _run(resolve_device(settings), console, supervisor)


def _run(settings: ServeSettings, console: ServeConsole, supervisor: Supervisor) -> None:
    """Checks the settings and the model, starts the router and then the nodes, and keeps them running."""
    # The secret, the model's config and the memory plan are checked here, once, before the weights are fetched.
    supervisor.variables[SECRET_VARIABLE] = " ".join(load_secrets(settings, [settings.cluster_host]))
    console.say(f"finding {settings.model}")
    cache = cache_directory(settings.cache_dir)
    files = ModelFiles(settings.model, cache, settings.revision)
    wanted = {"prefill": settings.prefill, "decode": settings.decode}
    nodes = [(role, f"{role}-{index}") for role in wanted for index in range(wanted[role])]
    rank_counts = [RankCounts.on_one_host(settings.tp(role)) for role, _ in nodes]
    config = parse_config(files.config())
    plans = plan_nodes(settings, config, rank_counts, usable_cores(), available_bytes())
    files.tokenizer()
    layouts = {role: plan.layout for (role, _), plan in zip(nodes, plans, strict=True)}
    for role, layout in layouts.items():
        check_features(role, settings, files, config, layout, cache)

    left_to_nodes = gpu_defaults().keys() - settings.model_fields_set  # Some of these depend on the model too.
    shared = settings.model_dump(exclude=left_to_nodes) | {"cache_dir": cache, "secret_file": None}
    events = supervisor.events()
    router = supervisor.add("router", "router", as_variables(RouterSettings, shared | {"control_port": 0}))
    listening = console.follow_start(events)
    ports = {"port": urlsplit(listening.url).port, "control_port": listening.control.rpartition(":")[2]}
    router.variables = as_variables(RouterSettings, shared | ports)  # A restart must listen where the first did.

    console.say("finding the weights")
    files.weights()
    node_values = shared | {"router": listening.control, "host_nodes": len(nodes)}
    resources = "on the GPUs"
    if settings.device == "cpu":
        node_values["kv_tokens"] = plans[0].kv_tokens
        resources = _describe_nodes(plans[0], plans[-1])
    console.say(f"starting {settings.prefill} prefill and {settings.decode} decode, {resources}")
    gpu_variables = gpu_assignment_variables([counts.ranks for counts in rank_counts])
    for slot, (role, name) in enumerate(nodes):
        variables = as_variables(NodeSettings, node_values | {"node_id": name}) | gpu_variables[slot]
        supervisor.add(name, f"{role}_node", variables, slot)
    for _ in nodes:
        console.follow_start(events)

    try:
        console.say(f"watch it, or chat, at {listening.url}/")
        console.say(f"ready at {listening.url}/v1. Try:\n\n{_curl_line(listening.url, settings)}\n")
        console.follow_restarts(events)
    except Terminated:
        console.say("stopping, once the router has finished its requests")
        router.drain(settings.drain_timeout)


def _terminate(*_: object) -> NoReturn:
    raise Terminated


def _describe_nodes(prefill: MemoryPlan, decode: MemoryPlan) -> str:
    if prefill == decode:
        return f"each with {_describe_node(decode)}"
    return f"with {_describe_node(prefill)} for prefill, and {_describe_node(decode)} for decode"


def _describe_node(plan: MemoryPlan) -> str:
    ranks = f"{plan.layout.ranks} ranks of " if plan.layout.ranks > 1 else ""
    threads = "1 thread" if plan.threads == 1 else f"{plan.threads} threads"
    return f"{ranks}{threads} and up to {format_bytes(plan.pool_bytes)} of {plan.layout.planes[0].dtype} KV"


def _curl_line(url: str, settings: ServeSettings) -> str:
    """Returns a curl command that a newcomer can paste to get a first reply."""
    model, *_ = settings.served_model_name or (settings.model,)
    body = {"model": model, "messages": [{"role": "user", "content": "Why is the sky blue?"}], "max_tokens": 64}
    key = ["-H", "Authorization: Bearer YOUR_KEY"] if settings.api_key else []
    headers = ["-H", "Content-Type: application/json", *key]
    return shlex.join(["curl", f"{url}/v1/chat/completions", *headers, "-d", json.dumps(body)])
