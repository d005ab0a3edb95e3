"""Runs a service's process, by itself or as the child of a supervisor or of another rank.

A child reports its start-up over the socket to its parent, and exits when that socket closes. A service that was
started by hand reports to the terminal.
"""

import asyncio
import contextlib
import faulthandler
import gc
import logging
import os
import resource
import signal
import sys
import threading
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NoReturn, TypeVar

from pd.config.loading import load_settings
from pd.config.settings import ProcessSettings, variable
from pd.errors import StartupError
from pd.runtime.logs import configure_logging, json_line
from wire.channel import Channel, LineFormat
from wire.process import ChildProcess, module_command, take_parent_socket

HAS_PARENT_VARIABLE = "_PD_HAS_PARENT"
"""Tells a service that its standard input is the socket to its parent."""

OPEN_FILES = 65_536
"""A service raises its soft limit on open files to this, or as far as the hard limit allows."""

SettingsT = TypeVar("SettingsT", bound=ProcessSettings)

GC_THRESHOLD = 50_000
"""The garbage collector's first threshold. Tokens in flight make many short-lived objects, which a lower one would
promote to an older generation."""


@dataclass(frozen=True)
class StartupEvent:
    """One step of a service's start-up. Only a supervisor makes the kind `ended`, when the process has exited."""

    kind: Literal["progress", "ready", "failed", "ended"]
    text: str
    url: str = ""  # of the service's HTTP server
    control: str = ""  # a router's address for nodes to join


STARTUP_EVENTS: LineFormat[StartupEvent] = LineFormat(StartupEvent)

StartupReporter = Callable[[StartupEvent], None]


def start_service(
    package: str, variables: dict[str, str], pass_fds: Sequence[int], *, start_new_session: bool = False
) -> ChildProcess:
    """Starts a service as a child, with these variables added to the environment. It sends STARTUP_EVENTS."""
    return ChildProcess(
        module_command(package),
        env=os.environ | variables | {HAS_PARENT_VARIABLE: "1"},
        pass_fds=pass_fds,
        start_new_session=start_new_session,
    )


def run_service(
    name: str, settings_type: type[SettingsT], main: Callable[[SettingsT, StartupReporter], Awaitable[None]]
) -> NoReturn:
    """Loads a service's settings from the environment, runs its `main`, and exits the process."""
    # A signal may end a service at any point. It leaves at most its offloaded pages, which other processes delete.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    faulthandler.enable()
    _raise_file_limit()
    report = _attach_to_parent() if os.environ.pop(HAS_PARENT_VARIABLE, None) else partial(_print_event, name)

    async def run() -> NoReturn:
        status = 1
        try:
            settings = load_settings(settings_type, {})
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
    """Prints an error for the user, as one line on standard error."""
    print(f"pd: error: {' '.join(text.split())}", file=sys.stderr, flush=True)


def first_error(error: BaseException) -> BaseException:
    """Returns the first error inside nested exception groups. Each task group that an error leaves adds a layer."""
    return first_error(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def _raise_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, OPEN_FILES)), hard))


def _print_event(name: str, event: StartupEvent) -> None:
    """Reports to the terminal. It reads the environment itself, since the settings may have failed to load."""
    if os.environ.get(variable("log_format")) == "json":
        level = "error" if event.kind == "failed" else "info"
        process = os.environ.get(variable("node_id")) or name
        print(json_line(process, level, event.text), file=sys.stderr, flush=True)
    elif event.kind == "failed":
        print_error(event.text)
    else:
        print(f"{name}: {event.text}", file=sys.stderr, flush=True)


def _attach_to_parent() -> StartupReporter:
    """Makes this process exit with its parent, and returns the function that reports to the parent."""
    parent = take_parent_socket()
    channel = Channel(STARTUP_EVENTS, STARTUP_EVENTS, parent)

    def exit_with_parent() -> None:
        with contextlib.suppress(OSError):
            parent.recv(1)
        os._exit(0)

    def report(event: StartupEvent) -> None:
        text = event.text.encode(errors="backslashreplace").decode()  # It may name a path that is not UTF-8.
        with contextlib.suppress(OSError):
            channel.send(replace(event, text=text))

    threading.Thread(target=exit_with_parent, name="parent", daemon=True).start()
    return report


def tune_gc() -> None:
    """Readies the garbage collector for serving. It never again scans the objects that exist by now."""
    gc.freeze()
    gc.set_threshold(GC_THRESHOLD)
