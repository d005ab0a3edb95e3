"""Who runs what on a host. A claim is a locked file with the id of the process that holds it open."""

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
    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()

    def acquire(self, name: str) -> bool:
        """It is held until this process ends, however it ends."""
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
        """An id that has since gone to another process does not count, because that one lacks the file."""
        found = {}
        for path in sorted(self.folder.glob(self._path(pattern).name)):
            with contextlib.suppress(OSError, ValueError, psutil.Error):
                process = psutil.Process(int(path.read_text()))
                if process.pid != os.getpid() and any(file.path == str(path) for file in process.open_files()):
                    found[path.stem] = process
        return found

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.pid"


def end_processes(processes: Iterable[psutil.Process], number: signal.Signals, wait_s: float = END_WAIT_S) -> None:
    """Returns once they and their descendants are gone. What outlasts the wait is killed."""
    parents, descendants = list(processes), []
    for process in parents:
        with contextlib.suppress(psutil.NoSuchProcess):
            descendants += process.children(recursive=True)
            process.send_signal(number)
    _await_end(parents, wait_s)

    for process in parents + descendants:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    _await_end(parents + descendants, END_WAIT_S)


def _await_end(processes: list[psutil.Process], wait_s: float) -> None:
    deadline = time.monotonic() + wait_s
    while any(map(_is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(_POLL_S)


def _is_alive(process: psutil.Process) -> bool:
    """A zombie holds no port or lock, and a container's first process may never bury it."""
    try:
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.NoSuchProcess:
        return False
