"""Who runs what on a host. A claim is a locked file with the id of the process that holds it open.

The process that keeps one member running, and writes its log. It outlives ssh if it is released.

Its input brings the member, and later a line that releases it. If the input ends before that, so does the keeper. Its
output is one event, on how the first start went. SIGTERM lets the member drain, and SIGINT ends it at once.
"""

import contextlib
import fcntl
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn

import psutil

from pd.config.settings import EngineSettings, ProcessSettings
from pd.errors import StartupError
from pd.kv_offload.disk import cleanup_on_exit
from pd.launch.agent.logs import copy_to_log
from pd.launch.messages import AgentEvent, MemberSpec, encode
from pd.runtime.logs import configure_logging
from pd.runtime.supervisor import DRAIN_GRACE_S, Supervisor, stop_gently
from wire.process import module_command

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


LAST_LINES_S = 1.0

log = logging.getLogger("pd.launch.agent.supervisor")


class MemberSupervisor:
    """The agent's end."""

    def __init__(self, member: MemberSpec, folder: Path) -> None:
        self._name = member.name
        self.process = subprocess.Popen(
            [*module_command("pd.launch.agent.supervisor"), str(folder)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # ssh would wait for whoever shares its pipes.
            start_new_session=True,
        )
        self._tell(encode(member))

    def fileno(self) -> int:
        assert self.process.stdout is not None
        return self.process.stdout.fileno()

    def await_ready(self) -> None:
        assert self.process.stdout is not None
        line = self.process.stdout.readline()
        event = AgentEvent.model_validate_json(line) if line else AgentEvent(kind="failed", text="its keeper ended")
        if event.kind == "failed":
            raise StartupError(f"{self._name} did not start: {event.text}")

    def release(self) -> None:
        self._tell(b"\n")

    def _tell(self, line: bytes) -> None:
        assert self.process.stdin is not None
        try:
            self.process.stdin.write(line)
            self.process.stdin.flush()
        except BrokenPipeError as error:
            raise StartupError(f"the keeper of {self._name} has ended") from error


class _Drain(BaseException):
    pass


def _drain(*_: object) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise _Drain


def _interrupt(*_: object) -> NoReturn:
    for number in (signal.SIGINT, signal.SIGTERM):  # The end of the input and an agent may both send one.
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def _end_unless_released() -> None:
    if not sys.stdin.buffer.readline():
        os.kill(os.getpid(), signal.SIGINT)


def _keep(member: MemberSpec, folder: Path, outcome: int) -> AgentEvent | None:
    """Returns why the first start failed. It would only fail again."""
    settings = member.settings(ProcessSettings)
    configure_logging("keeper", settings.model_copy(update={"log_level": "info"}))
    with cleanup_on_exit(member.settings(EngineSettings)), Supervisor(folder / "cores") as children:
        package = "router" if member.role == "router" else f"{member.role}_node"
        child, reports = children.add(member.name, package, member.variables, member.slot), children.events()
        try:
            for _, report in reports:
                log.info("%s", report.text)
                if report.kind == "ready":
                    break
                if report.kind != "progress":
                    return AgentEvent(kind="failed", text=report.text)

            os.write(outcome, encode(AgentEvent(kind="done")))
            for _, report in reports:
                again = f"; starting it again in {child.backoff_s:g} s" if report.kind == "ended" else ""
                log.info("%s%s", report.text, again)
        except _Drain:
            stop_gently(child, settings.drain_timeout + DRAIN_GRACE_S)
    return None


def _capture_output(path: Path) -> threading.Thread:
    source, sink = os.pipe()
    for descriptor in (1, 2):
        os.dup2(sink, descriptor)
    os.close(sink)
    writer = threading.Thread(target=copy_to_log, args=(os.fdopen(source, "rb"), path), daemon=True)
    writer.start()
    return writer


def main(folder: Path) -> NoReturn:
    signal.signal(signal.SIGINT, _interrupt)
    signal.signal(signal.SIGTERM, _drain)
    member, outcome = MemberSpec.model_validate_json(sys.stdin.buffer.readline()), os.dup(1)
    writer = _capture_output(folder / f"{member.name}.log")

    failure: AgentEvent | None = AgentEvent(kind="failed", text="it is running already")
    try:
        threading.Thread(target=_end_unless_released, daemon=True).start()
        if PidLocks(folder).acquire(member.name):
            failure = _keep(member, folder, outcome)
    except (KeyboardInterrupt, _Drain):
        failure = None
    except Exception as error:
        log.exception("the keeper crashed")
        failure = AgentEvent(kind="failed", text=repr(error))

    os.closerange(1, 3)
    writer.join(LAST_LINES_S)
    with contextlib.suppress(BrokenPipeError):
        os.write(outcome, encode(failure) if failure else b"")
    os._exit(1 if failure else 0)  # A thread is reading the input.


if __name__ == "__main__":
    main(Path(sys.argv[1]))
