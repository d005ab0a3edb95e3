"""Runs several router workers behind one HTTP port, for --router-workers.

The process that the operator started becomes their supervisor, and serves nothing itself. It opens the HTTP port once,
and every worker inherits that socket and accepts from it. So no other server can share the port, as one could under
SO_REUSEPORT, and a worker that is dead, stuck or busy simply leaves new connections to the others.

Each worker is a whole router, with the next control port after the previous worker's. Each also inherits a private
socket on loopback, at which the others ask for its reports. See `router.api.worker_reports`.
"""

import contextlib
import errno
import json
import logging
import os
import secrets
import signal
import socket
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import NoReturn, Self

from pd.config.settings import LAST_PORT, RouterSettings, variable
from pd.errors import StartupError
from pd.runtime.http import cannot_listen, open_port
from pd.runtime.process import StartupEvent, StartupReporter
from pd.runtime.secret import SECRET_VARIABLE, load_secrets
from pd.runtime.supervisor import SupervisedService, Supervisor

WORKER_VARIABLE = "_PD_ROUTER_WORKER"
REPORT_HOST = "127.0.0.1"
FREE_RANGE_TRIES = 1000

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WorkerContext:
    """What a worker gets from its supervisor, besides the settings."""

    index: int
    http_descriptor: int
    report_descriptor: int
    report_ports: list[int]  # of all the workers, by index
    report_key: str = field(repr=False)

    @property
    def name(self) -> str:
        return f"router-worker-{self.index}"

    @classmethod
    def from_environment(cls) -> Self | None:
        """Returns this process's context, or None if it is no worker."""
        text = os.environ.pop(WORKER_VARIABLE, None)
        return cls(**json.loads(text)) if text else None


class _Terminated(BaseException):
    """SIGTERM has arrived."""


def supervise_workers(settings: RouterSettings, report: StartupReporter) -> None:
    """Starts the workers, and replaces any that exits. After SIGTERM it returns once all of them have drained."""
    cluster_secrets = load_secrets(settings, [settings.cluster_host])
    with contextlib.ExitStack() as stack, contextlib.suppress(_Terminated):
        http = stack.enter_context(open_port(settings.host, settings.port, "--port"))
        first_control_port = _reserve_control_ports(settings, stack)
        report_sockets = [
            stack.enter_context(socket.create_server((REPORT_HOST, 0))) for _ in range(settings.router_workers)
        ]
        report_ports = [each.getsockname()[1] for each in report_sockets]
        report_key = secrets.token_hex()

        supervisor = stack.enter_context(Supervisor())
        # A replacement must have the same secret as the others, even if the file has changed meanwhile.
        supervisor.variables = {SECRET_VARIABLE: " ".join(cluster_secrets), variable("secret_file"): ""}
        workers = []
        for index, report_socket in enumerate(report_sockets):
            context = WorkerContext(index, http.fileno(), report_socket.fileno(), report_ports, report_key)
            variables = {
                WORKER_VARIABLE: json.dumps(asdict(context)),
                variable("control_port"): str(first_control_port + index),
            }
            descriptors = (context.http_descriptor, context.report_descriptor)
            workers.append(supervisor.add(context.name, "router", variables, descriptors=descriptors))

        signal.signal(signal.SIGTERM, _terminate)
        events = supervisor.events()
        try:
            report(_wait_until_ready(workers, events))
            _log_restarts(events)
        except _Terminated:
            http.close()  # The port closes once the workers have closed their copies too.
            supervisor.drain_all(settings.drain_timeout)


def _terminate(*_: object) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise _Terminated


def _wait_until_ready(
    workers: list[SupervisedService], events: Iterator[tuple[SupervisedService, StartupEvent]]
) -> StartupEvent:
    """Returns the first worker's `ready` event once all have sent theirs. Raises StartupError if one fails first."""
    ready: dict[str, StartupEvent] = {}
    while len(ready) < len(workers):
        worker, event = next(events)
        if event.kind in ("failed", "ended"):
            raise StartupError(event.text if event.kind == "failed" else f"{worker.name} {event.text}")
        if event.kind == "ready":
            ready[worker.name] = event
    return ready[workers[0].name]


def _log_restarts(events: Iterator[tuple[SupervisedService, StartupEvent]]) -> None:
    for worker, event in events:
        if event.kind == "ended":
            log.warning("%s %s; starting it again in %g s", worker.name, event.text, worker.backoff_s)
        elif event.kind == "failed":
            log.error("%s did not start: %s", worker.name, event.text)
        elif event.kind == "ready":
            log.info("%s is back", worker.name)


def _reserve_control_ports(settings: RouterSettings, stack: contextlib.ExitStack) -> int:
    """Holds one control port for each worker until the stack closes, and returns the first of the range."""
    first = settings.control_port
    count = settings.router_workers
    flag = f"--control-port (the {count} workers take {count} ports in a row)"
    if first + count - 1 > LAST_PORT:
        raise StartupError(f"port {first} leaves too few ports after it; choose a lower one with {flag}")

    for _ in range(1 if first else FREE_RANGE_TRIES):
        with contextlib.ExitStack() as held:
            port = first
            try:
                start = _reserve_port(settings.cluster_host, port, held)
                if start + count - 1 > LAST_PORT:
                    raise OSError(errno.EADDRINUSE, "the range passes the last port")
                for port in range(start + 1, start + count):
                    _reserve_port(settings.cluster_host, port, held)
            except OSError as error:
                failure = cannot_listen(settings.cluster_host, port, error, flag)
            else:
                stack.push(held.pop_all())
                return start
    raise failure


def _reserve_port(host: str, port: int, stack: contextlib.ExitStack) -> int:
    """Binds a port without listening, and returns its number.

    Linux lets a worker listen there, and gives the port to no outgoing connection while that worker is being replaced.
    """
    holder = stack.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((host, port))
    bound: int = holder.getsockname()[1]
    return bound
