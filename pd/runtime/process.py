"""The life of a service's process, by itself or as a child of `pd serve`.

A child holds one end of a socket. It reports its start-up there, and exits when the other end closes, which
the kernel sees to even if the parent is killed.
"""

import asyncio
import contextlib
import faulthandler
import json
import logging
import os
import resource
import signal
import socket
import sys
import threading
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass
from typing import Literal, NoReturn, TypeVar

from pd.config.loading import load_settings
from pd.config.settings import ProcessSettings, variable
from pd.errors import StartupError
from pd.runtime.logs import configure_logging, json_line

PARENT_VARIABLE = "_PD_PARENT_SOCKET"
OPEN_FILES = 65_536
"""A service raises its soft limit on open files to this, or as far as the hard limit allows."""

Kind = TypeVar("Kind", bound=ProcessSettings)


@dataclass(frozen=True)
class StartupEvent:
    kind: Literal["progress", "ready", "failed", "ended"]
    text: str
    url: str = ""
    control: str = ""


StartupReporter = Callable[[StartupEvent], None]


def run_service(name: str, kind: type[Kind], main: Callable[[Kind, StartupReporter], Awaitable[None]]) -> NoReturn:
    # A signal may end a service at any point. It leaves at most its offloaded pages, which others sweep away.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    faulthandler.enable()
    _raise_file_limit()
    report = _reporter(name)

    async def run() -> NoReturn:
        status = 1
        try:
            settings = load_settings(kind, {})
            configure_logging(getattr(settings, "node_id", None) or name, settings)
            await main(settings, report)
            status = 0
        except* StartupError as errors:
            report(StartupEvent("failed", str(first_error(errors))))
        except* Exception:
            logging.exception("the %s process crashed", name)
        sys.stderr.flush()
        os._exit(status)  # A thread may be deep in a kernel or a download.

    asyncio.run(run())


def print_error(text: str) -> None:
    print(f"pd: error: {' '.join(text.split())}", file=sys.stderr, flush=True)


def first_error(error: BaseException) -> BaseException:
    """Each task group that an error leaves wraps it once more."""
    return first_error(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def _raise_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, OPEN_FILES)), hard))


def _reporter(name: str) -> StartupReporter:
    def to_terminal(report: StartupEvent) -> None:
        if os.environ.get(variable("log_format")) == "json":
            level, process = "error" if report.kind == "failed" else "info", os.environ.get(variable("node_id")) or name
            print(json_line(process, level, report.text), file=sys.stderr, flush=True)
        elif report.kind == "failed":
            print_error(report.text)
        else:
            print(f"{name}: {report.text}", file=sys.stderr, flush=True)

    if PARENT_VARIABLE not in os.environ:
        return to_terminal
    parent = socket.socket(fileno=int(os.environ.pop(PARENT_VARIABLE)))

    def exit_with_parent() -> None:
        with contextlib.suppress(OSError):
            parent.recv(1)
        os._exit(0)

    def to_parent(report: StartupEvent) -> None:
        with contextlib.suppress(OSError):
            parent.sendall(json.dumps(asdict(report)).encode() + b"\n")

    threading.Thread(target=exit_with_parent, name="parent", daemon=True).start()
    return to_parent
