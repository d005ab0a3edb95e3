"""The processes that `pd serve` starts, and what they report."""

import json
import os
import selectors
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from pd.errors import StartupError
from pd.process import PARENT_VARIABLE, Report

STOP_WAIT_S = 5.0


def command_for(package: str) -> list[str]:
    """-P keeps the working folder, which may well have a `router` of its own, off the import path."""
    return [sys.executable, "-P", "-m", package]


@dataclass
class Child:
    name: str
    process: subprocess.Popen[bytes]
    channel: socket.socket
    unread: bytes = b""


class Children:
    """Leaving the context ends them all."""

    def __init__(self) -> None:
        self._children: list[Child] = []
        self._selector = selectors.DefaultSelector()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for child in self._children:
            child.process.terminate()
        for child in self._children:
            try:
                child.process.wait(STOP_WAIT_S)
            except subprocess.TimeoutExpired:
                child.process.kill()
                child.process.wait()
            child.channel.close()
        self._selector.close()

    def start(self, name: str, package: str, variables: dict[str, str]) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                command_for(package),
                env=os.environ | variables | {PARENT_VARIABLE: str(theirs.fileno())},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C reaches the parent alone, which ends them in order.
            )
        self._children.append(Child(name, process, ours))
        self._selector.register(ours, selectors.EVENT_READ, self._children[-1])

    def reports(self) -> Iterator[tuple[str, Report]]:
        """Each child's name and report. Raises when a child fails or exits."""
        while True:
            for key, _ in self._selector.select():
                child: Child = key.data
                data = child.channel.recv(65536)
                if not data:
                    raise StartupError(f"{child.name} {_fate(child.process.wait())}")

                *lines, child.unread = (child.unread + data).split(b"\n")
                for report in (Report(**json.loads(line)) for line in lines):
                    if report.kind == "failed":
                        raise StartupError(report.text)
                    yield child.name, report


def _fate(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed, by someone or for want of memory"
    return f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
