"""The process that keeps one member running and writes its log, and the agent's handle on that process.

The agent sends the supervisor its member, and later may detach it. If the agent goes away before that, the supervisor
exits too; once detached, it outlives ssh. It sends one event back, on how the member's first start went. SIGTERM lets
the member drain, and SIGINT ends it at once.
"""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import NoReturn

from pd.config.settings import EngineSettings, ProcessSettings
from pd.errors import StartupError
from pd.kv_offload.disk import cleanup_on_exit
from pd.launch.agent.logs import copy_to_log
from pd.launch.agent.pid_locks import PidLocks
from pd.launch.messages import AgentEvent, DetachMembers, MemberSpec
from pd.runtime.logs import configure_logging
from pd.runtime.supervisor import Supervisor
from wire.channel import Channel, LineFormat
from wire.process import ChildProcess, module_command, take_parent_socket

LOG_FLUSH_S = 1.0

_MODULE = "pd.launch.agent.supervisor"  # In the supervisor's own process, `__name__` is "__main__".
_COMMANDS: LineFormat[MemberSpec | DetachMembers] = LineFormat(MemberSpec | DetachMembers)
_EVENTS: LineFormat[AgentEvent] = LineFormat(AgentEvent)

_ChannelToAgent = Channel[MemberSpec | DetachMembers, AgentEvent]

log = logging.getLogger(_MODULE)


class MemberSupervisor:
    """The agent's handle on one member's supervisor process, which it starts."""

    def __init__(self, member: MemberSpec, directory: Path) -> None:
        self._name = member.name
        self.process = ChildProcess(
            [*module_command(_MODULE), directory],
            stdout=subprocess.DEVNULL,  # ssh would wait for whoever shares its pipes.
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._channel = Channel(_EVENTS, _COMMANDS, self.process.socket)
        self._send(member)

    def fileno(self) -> int:
        """Returns a descriptor that becomes readable when `wait_until_ready` has its result."""
        return self._channel.fileno()

    def wait_until_ready(self) -> None:
        """Waits for the member's first start. Raises StartupError if it fails."""
        event = self._channel.receive() or AgentEvent(kind="failed", text="its supervisor ended")
        if event.kind == "failed":
            raise StartupError(f"{self._name} did not start: {event.text}")

    def detach(self) -> None:
        """Lets the supervisor and its member outlive this process."""
        self._send(DetachMembers())
        self.process.disconnect()

    def _send(self, command: MemberSpec | DetachMembers) -> None:
        try:
            self._channel.send(command)
        except ConnectionError as error:
            raise StartupError(f"the supervisor of {self._name} has ended") from error


class _DrainRequested(BaseException):
    """SIGTERM has arrived."""


def _on_sigterm(*_: object) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise _DrainRequested


def _on_sigint(*_: object) -> NoReturn:
    for number in (signal.SIGINT, signal.SIGTERM):  # The end of the channel and an agent may both send one.
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def _exit_with_agent_unless_detached(agent: _ChannelToAgent) -> None:
    if agent.receive() is None:
        os.kill(os.getpid(), signal.SIGINT)


def _supervise(member: MemberSpec, directory: Path, agent: _ChannelToAgent) -> AgentEvent | None:
    """Keeps the member running until SIGTERM, and then drains it.

    If its first start fails, this returns the failure instead, since a restart would only fail again.
    """
    settings = member.settings(ProcessSettings)
    configure_logging("supervisor", settings.model_copy(update={"log_level": "info"}))
    with cleanup_on_exit(member.settings(EngineSettings)), Supervisor(directory / "cores") as supervisor:
        package = "router" if member.role == "router" else f"{member.role}_node"
        service = supervisor.add(member.name, package, member.variables, member.slot)
        events = supervisor.events()
        try:
            for _, event in events:
                log.info("%s", event.text)
                if event.kind == "ready":
                    break
                if event.kind != "progress":
                    return AgentEvent(kind="failed", text=event.text)

            agent.send(AgentEvent(kind="done"))
            for _, event in events:
                again = f"; starting it again in {service.backoff_s:g} s" if event.kind == "ended" else ""
                log.info("%s%s", event.text, again)
        except _DrainRequested:
            service.drain(settings.drain_timeout)
    return None


def _capture_output(path: Path) -> threading.Thread:
    """Sends the output of this process and its children to a log file. Returns the thread that writes it."""
    source, sink = os.pipe()
    for descriptor in (1, 2):
        os.dup2(sink, descriptor)
    os.close(sink)
    writer = threading.Thread(target=copy_to_log, args=(os.fdopen(source, "rb"), path), daemon=True)
    writer.start()
    return writer


def main(directory: Path) -> NoReturn:
    """Runs the supervisor process. `directory` holds the cluster's locks and logs on this host."""
    signal.signal(signal.SIGINT, _on_sigint)
    signal.signal(signal.SIGTERM, _on_sigterm)
    agent = Channel(_COMMANDS, _EVENTS, take_parent_socket())
    member = agent.receive()
    if not isinstance(member, MemberSpec):  # The agent has died already.
        sys.exit(1)
    log_writer = _capture_output(directory / f"{member.name}.log")

    failure: AgentEvent | None = AgentEvent(kind="failed", text="it is running already")
    try:
        threading.Thread(target=_exit_with_agent_unless_detached, args=[agent], daemon=True).start()
        if PidLocks(directory).acquire(member.name):
            failure = _supervise(member, directory, agent)
    except (KeyboardInterrupt, _DrainRequested):
        failure = None
    except Exception as error:
        log.exception("the supervisor crashed")
        failure = AgentEvent(kind="failed", text=repr(error))

    os.closerange(1, 3)
    log_writer.join(LOG_FLUSH_S)
    if failure:
        with contextlib.suppress(ConnectionError):
            agent.send(failure)
    os._exit(1 if failure else 0)  # A thread may be reading the channel.


if __name__ == "__main__":
    main(Path(sys.argv[1]))
