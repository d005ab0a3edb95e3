"""Runs the agent on one host. It takes commands on standard input, and lives only as long as that is open."""

import contextlib
import os
import queue
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from typing import NoReturn
from urllib.parse import quote

import psutil

from pd.config.settings import ProcessSettings
from pd.errors import StartupError
from pd.files import cache_directory
from pd.launch.agent import checks
from pd.launch.agent.events import EventWriter
from pd.launch.agent.pid_locks import END_WAIT_S, PidLocks, end_processes
from pd.launch.agent.supervisor import MemberSupervisor
from pd.launch.cluster_file import drop_variables
from pd.launch.messages import (
    AGENT_COMMANDS,
    AGENT_EVENTS,
    AgentCommand,
    AgentEvent,
    AwaitHealth,
    CheckHost,
    DetachMembers,
    DialTargets,
    FollowLogs,
    MemberSpec,
    OpenSession,
    ReplaceMember,
    StartMembers,
    StopMembers,
    StopRouters,
    own_version,
)
from wire.channel import BadMessage, Channel

MEMBER_LOCKS = "*-*"
"""Matches the supervisors' locks, which are named for their members. An agent's lock is named for its purpose."""

DRAIN_WAIT_S = 86400.0
"""A supervisor bounds the drain itself, by the timeout that it was started with."""

HEALTH_POLL_S = 0.1


class Agent:
    """Executes the launcher's commands for one cluster on this host."""

    def __init__(self, session: OpenSession, events: EventWriter) -> None:
        # Hosts may share a home, so each has a directory of its own.
        directory = cache_directory() / "launch" / session.cluster / f"on-{quote(session.host, safe='@')}"
        self.locks = PidLocks(cache_directory(directory))
        self._cluster = session.cluster
        self._events = events
        self._members: dict[str, MemberSpec] = {}
        self._supervisors: dict[str, MemberSupervisor] = {}
        self._listeners: dict[str, list[socket.socket]] = {}
        self._owns_cluster = False
        self._replacing = threading.Lock()

    def execute(self, command: AgentCommand) -> str | None:
        """Executes one command, and returns any text for its reply. Raises StartupError if it fails."""
        match command:
            case CheckHost():
                return self._check(command)
            case DialTargets():
                checks.dial_all(command.targets)
            case StartMembers():
                self._start([name for name in command.names if name not in self._supervisors])
            case ReplaceMember():
                self._replace(command.name)
            case AwaitHealth():
                self._await_health(command)
            case DetachMembers():
                self._detach()
            case FollowLogs():
                self._events.follow_logs(self.locks.directory, command.past_bytes)
            case StopRouters():
                end_processes(self.locks.holders("router-*").values(), signal.SIGTERM, DRAIN_WAIT_S)
            case StopMembers():
                self._stop()
        return None

    def on_disconnect(self) -> None:
        """Finishes any replacement in progress, and stops the members that this agent launched and has not detached."""
        with self._replacing:
            if self._owns_cluster:
                self._stop()

    def _check(self, command: CheckHost) -> str:
        """Locks the host, checks it, and binds the ports of the members that are not running. Returns a summary."""
        self._members = {member.name: member for member in command.members}
        is_taken = not self.locks.acquire(command.purpose)
        running = self.locks.holders(MEMBER_LOCKS)
        if command.purpose == "launch" and running:
            advice = "use --restart or --stop, or give another cluster its own `name`"
            raise StartupError(f"already runs {', '.join(running)} of {self._cluster!r}; {advice}")
        if is_taken:
            raise StartupError(f"another {command.purpose} of {self._cluster!r} is under way")
        self._owns_cluster = command.purpose == "launch"

        for name, supervisor in running.items():
            if name not in self._members:
                raise StartupError(f"runs {name}, which the file no longer puts there; use --stop, and launch again")
            checks.check_credentials(supervisor, self._members[name])
        checks.check_addresses(command.members, has_other_hosts=command.has_other_hosts)
        for member in command.members:
            if member.name not in running:
                self._listeners[member.name] = [checks.listen(member, port) for port in member.ports]
        return f"{own_version()}; {checks.check_host(command.members, is_idle=not running)}"

    def _start(self, names: list[str]) -> None:
        """Starts a supervisor for each of these members, and waits until all are ready."""
        for name in names:
            for listener in self._listeners.pop(name, []):
                listener.close()
            self._supervisors[name] = MemberSupervisor(self._members[name], self.locks.directory)

        starting = [self._supervisors[name] for name in names]
        while starting:
            for supervisor in select.select(starting, [], [])[0]:
                supervisor.wait_until_ready()
                starting.remove(supervisor)

    def _replace(self, name: str) -> None:
        """Drains a member if it is running, and starts its successor, detached."""
        with self._replacing:
            wait_s = self._members[name].settings(ProcessSettings).drain_timeout + END_WAIT_S
            end_processes(self.locks.holders(name).values(), signal.SIGTERM, wait_s)
            self._start([name])
            self._detach()

    def _await_health(self, command: AwaitHealth) -> None:
        deadline = time.monotonic() + command.wait_s
        for name in command.names:
            while not checks.is_healthy(self._members[name]):
                if time.monotonic() >= deadline:
                    raise StartupError(f"{name} is not healthy after {command.wait_s:g} s")
                time.sleep(HEALTH_POLL_S)

    def _detach(self) -> None:
        while self._supervisors:
            _, supervisor = self._supervisors.popitem()
            supervisor.detach()
        self._owns_cluster = False

    def _stop(self) -> None:
        """Ends all of the cluster's processes on this host. Other agents go first, as they could start more."""
        agents = self.locks.holders("restart") | self.locks.holders("launch")
        end_processes(agents.values(), signal.SIGTERM)

        supervisors = set(self.locks.holders(MEMBER_LOCKS).values())
        for own in list(self._supervisors.values()):  # One that has only just started holds no lock yet.
            if own.process.poll() is None:
                supervisors.add(psutil.Process(own.process.pid))
        end_processes(supervisors, signal.SIGINT)


def run_agent() -> NoReturn:
    """Greets the launcher, executes its commands until it disconnects, and exits the process."""
    drop_variables()
    launcher = Channel(AGENT_COMMANDS, AGENT_EVENTS, sys.stdin, sys.stdout)
    events = EventWriter(launcher)
    signal.signal(signal.SIGTERM, lambda *_: events.exit_stopped())
    events.reply(AgentEvent(kind="done", text=own_version()))

    received = _receive_all(launcher)
    try:
        first = next(received, None)
        if not isinstance(first, OpenSession):
            raise _not_understood()
        agent = Agent(first, events)
    except StartupError as error:
        events.reply(AgentEvent(kind="failed", text=str(error)))
        os._exit(1)
    events.reply(AgentEvent(kind="done", names=tuple(agent.locks.holders(MEMBER_LOCKS))))

    # Commands are executed on another thread, so that the end of the input is seen in the middle of one.
    pending: queue.Queue[AgentCommand | BadMessage] = queue.Queue(maxsize=1)
    threading.Thread(target=_execute_commands, args=(agent, pending, events), daemon=True).start()
    with contextlib.suppress(OSError, queue.Full):
        for command in received:
            pending.put_nowait(command)
    agent.on_disconnect()
    os._exit(0)


def _receive_all(launcher: Channel[AgentCommand, AgentEvent]) -> Iterator[AgentCommand | BadMessage]:
    """Yields each command, or the error for a line that is none, until the launcher disconnects."""
    while True:
        try:
            command = launcher.receive()
        except BadMessage as error:
            yield error
            continue
        if command is None:
            return
        yield command


def _execute_commands(agent: Agent, pending: queue.Queue[AgentCommand | BadMessage], events: EventWriter) -> NoReturn:
    """Executes the queued commands one by one, and replies to each."""
    while True:
        command = pending.get()
        try:
            if isinstance(command, BadMessage):
                raise _not_understood()
            reply = AgentEvent(kind="done", text=agent.execute(command) or "")
        except (StartupError, OSError) as error:
            reply = AgentEvent(kind="failed", text=str(error))
        except Exception as error:
            reply = AgentEvent(kind="failed", text=repr(error))
        events.reply(reply)


def _not_understood() -> StartupError:
    return StartupError(f"has {own_version()}, which does not understand this launcher")
