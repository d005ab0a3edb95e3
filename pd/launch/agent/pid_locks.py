"""Finds and ends the processes that `pd launch` runs on a host, by the lock files that they hold."""

import contextlib
import fcntl
import os
import signal
import time
from collections.abc import Iterable
from pathlib import Path

import psutil

END_WAIT_S = 10.0
_POLL_S = 0.02


class PidLocks:
    """A directory of named locks. Each is a file with the id of the process that holds it open."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory.resolve()

    def acquire(self, name: str) -> bool:
        """Takes a lock, or returns False if it is taken. It is held until this process ends, however it ends."""
        descriptor = os.open(self._path(name), os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            return False
        os.ftruncate(descriptor, 0)
        os.write(descriptor, b"%d\n" % os.getpid())
        return True

    def holders(self, pattern: str) -> dict[str, psutil.Process]:
        """Returns the other processes that hold locks whose names match a glob pattern, by name.

        An id that has since gone to another process does not count, because that process lacks the file.
        """
        found = {}
        for path in sorted(self.directory.glob(self._path(pattern).name)):
            with contextlib.suppress(OSError, ValueError, psutil.Error):
                process = psutil.Process(int(path.read_text()))
                if process.pid != os.getpid() and any(file.path == str(path) for file in process.open_files()):
                    found[path.stem] = process
        return found

    def _path(self, name: str) -> Path:
        return self.directory / f"{name}.pid"


def end_processes(processes: Iterable[psutil.Process], first: signal.Signals, wait_s: float = END_WAIT_S) -> None:
    """Signals the processes, waits up to `wait_s` for them to exit, and then kills what is left of them.

    Their descendants are killed too. It then waits up to END_WAIT_S for all of them to be gone.
    """
    parents = list(processes)
    descendants = []
    for process in parents:
        with contextlib.suppress(psutil.NoSuchProcess):
            descendants += process.children(recursive=True)
            process.send_signal(first)
    _wait_for_exit(parents, wait_s)

    for process in parents + descendants:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    _wait_for_exit(parents + descendants, END_WAIT_S)


def _wait_for_exit(processes: list[psutil.Process], wait_s: float) -> None:
    deadline = time.monotonic() + wait_s
    while any(map(_is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(_POLL_S)


def _is_alive(process: psutil.Process) -> bool:
    """True unless the process has exited.

    A zombie counts as exited once its other threads have ended, since it then holds no port or lock, and a container's
    init may never reap it.
    """
    try:
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.NoSuchProcess:
        return False
