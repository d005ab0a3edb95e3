"""Starts child processes that do not outlive their parent.

A child's standard input is one end of a socket pair, and the parent holds the other. The kernel closes an end however
its process dies, SIGKILL included, so each side learns of the other's death by reading to the end of the stream. The
child is expected to exit then. The same socket carries whatever the two have to say, usually as a `wire.channel`.

This module uses only the standard library, because the UCX receiver process and the grammar workers import it.
"""

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

_PR_SET_PDEATHSIG = 1


class ChildProcess:
    """The parent's handle on one child process, and its end of the socket between them."""

    def __init__(
        self,
        command: Sequence[str | Path],
        *,
        env: Mapping[str, str] | None = None,
        pass_fds: Sequence[int] = (),
        stdout: int | IO[Any] | None = None,
        stderr: int | IO[Any] | None = None,
        start_new_session: bool = False,
        process_group: int | None = None,
    ) -> None:
        """Starts the child. The keyword arguments mean what they do for `subprocess.Popen`."""
        self.socket, child_end = socket.socketpair()
        with child_end:
            try:
                self._popen = subprocess.Popen(
                    command,
                    env=env,
                    pass_fds=pass_fds,
                    stdin=child_end.fileno(),
                    stdout=stdout,
                    stderr=stderr,
                    start_new_session=start_new_session,
                    process_group=process_group,
                )
            except BaseException:
                self.socket.close()
                raise
        self.pid = self._popen.pid

    def poll(self) -> int | None:
        """Returns the child's exit status, or None while it runs. A negative status is the signal that ended it."""
        return self._popen.poll()

    def wait(self) -> int:
        """Waits until the child has exited, and returns its status."""
        return self._popen.wait()

    def terminate(self, wait_s: float) -> None:
        """Sends SIGTERM, and waits up to `wait_s` for the child to exit. It may still be running afterwards."""
        self._popen.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._popen.wait(wait_s)

    def kill(self) -> None:
        """Sends SIGKILL. The child can still touch shared memory until `wait` has returned."""
        self._popen.kill()

    def disconnect(self) -> None:
        """Closes the parent's end of the socket, which looks to the child like its parent's death."""
        self.socket.close()


def take_parent_socket() -> socket.socket:
    """Returns a child's end of the socket to its parent. Call it once, before starting any other process.

    Standard input becomes /dev/null. A grandchild that inherited the socket would hide this process's death.
    """
    parent = socket.socket(fileno=os.dup(0))
    with Path(os.devnull).open("rb") as null:
        os.dup2(null.fileno(), 0)
    return parent


def die_with_parent() -> None:
    """Has Linux kill this process when its parent dies, even if it is stopped and so cannot read its socket."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def module_command(module: str) -> list[str]:
    """Returns the command that runs a module in this Python.

    -P keeps the working directory, which may well have a `router` of its own, off the import path.
    """
    return [sys.executable, "-P", "-m", module]


def describe_exit(status: int) -> str:
    """Puts an exit status into words that can follow a process's name."""
    if status == -signal.SIGKILL:
        return "was killed, by someone or for want of memory"
    return f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
