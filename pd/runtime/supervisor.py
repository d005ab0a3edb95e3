"""The processes that `pd serve` starts, what they report, and their restarts."""

import contextlib
import json
import math
import os
import selectors
import socket
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pd.runtime.cpu_sharing import BusyFlags
from pd.runtime.process import PARENT_VARIABLE, StartupEvent
from wire.process import describe_exit, module_command

DRAIN_GRACE_S = 5.0
"""Beyond the drain timeout, for the router to end what is left."""

FIRST_BACKOFF_S = 0.25
LONGEST_BACKOFF_S = 30.0
STEADY_S = 10.0
"""A child that has been ready for this long starts again from the first backoff."""


@dataclass
class SupervisedService:
    name: str
    package: str
    variables: dict[str, str]
    slot: int | None = None  # a node's, on the board of cores
    process: subprocess.Popen[bytes] | None = None
    unread: bytes = b""
    start_at: float = 0.0
    ready_at: float = math.inf
    backoff_s: float = 0.0


class Supervisor:
    """Leaving the context ends them all."""

    def __init__(self, board: Path | None = None) -> None:
        self.variables: dict[str, str] = {}  # for every child
        self._children: list[SupervisedService] = []
        self._selector = selectors.DefaultSelector()
        self._board = BusyFlags(board)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        processes = [child.process for child in self._children if child.process is not None]
        for process in processes:
            process.kill()
        for process in processes:
            process.wait()
        for slot in (child.slot for child in self._children if child.slot is not None):
            self._board.clear(slot)
        self._selector.close()
        self._board.close()

    def add(self, name: str, package: str, variables: dict[str, str], slot: int | None = None) -> SupervisedService:
        self._children.append(SupervisedService(name, package, variables, slot))
        return self._children[-1]

    def events(self) -> Iterator[tuple[SupervisedService, StartupEvent]]:
        """Starts the children that are due, and starts again those that have ended."""
        while True:
            for child in self._children:
                if child.process is None and child.start_at <= time.monotonic():
                    self._start(child)

            due = [child.start_at - time.monotonic() for child in self._children if child.process is None]
            for key, _ in self._selector.select(min(due, default=None)):
                yield from ((key.data, report) for report in self._read(key.data, key.fd))

    def _start(self, child: SupervisedService) -> None:
        ours, theirs = socket.socketpair()
        own = {PARENT_VARIABLE: str(theirs.fileno())} | (
            {} if child.slot is None else self._board.variables(child.slot)
        )
        with theirs:
            child.process = subprocess.Popen(
                module_command(child.package),
                env=os.environ | self.variables | child.variables | own,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), self._board.descriptor],
                start_new_session=True,  # Ctrl-C reaches the parent alone.
            )
        self._selector.register(ours.detach(), selectors.EVENT_READ, child)

    def _read(self, child: SupervisedService, channel: int) -> list[StartupEvent]:
        data = os.read(channel, 65536)
        if not data:
            self._selector.unregister(channel)
            os.close(channel)
            if child.slot is not None:
                self._board.clear(child.slot)
            return [_bury(child)]

        *lines, child.unread = (child.unread + data).split(b"\n")
        reports = [StartupEvent(**json.loads(line)) for line in lines]
        if any(report.kind == "ready" for report in reports):
            child.ready_at = time.monotonic()
        return reports


def stop_gently(child: SupervisedService, wait_s: float) -> None:
    if child.process is not None:
        child.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.process.wait(wait_s)


def _bury(child: SupervisedService) -> StartupEvent:
    assert child.process is not None
    status, now = child.process.wait(), time.monotonic()
    was_steady = status == 0 or now - child.ready_at >= STEADY_S
    child.backoff_s = min(max(FIRST_BACKOFF_S, 0 if was_steady else 2 * child.backoff_s), LONGEST_BACKOFF_S)
    child.process, child.unread, child.start_at, child.ready_at = None, b"", now + child.backoff_s, math.inf
    return StartupEvent("ended", describe_exit(status))
