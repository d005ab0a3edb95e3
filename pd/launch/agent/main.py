"""What ssh runs on each host. It takes orders on standard input, and lives only as long as that is open."""

import contextlib
import os
import queue
import select
import signal
import socket
import sys
import threading
import time
from typing import NoReturn
from urllib.parse import quote

import psutil
from pydantic import ValidationError

from pd.config.settings import ProcessSettings
from pd.errors import StartupError
from pd.files import cache_directory
from pd.launch.agent import checks
from pd.launch.agent.events import EventWriter
from pd.launch.agent.supervisor import END_WAIT_S, MemberSupervisor, PidLocks, end_processes
from pd.launch.cluster_file import drop_variables
from pd.launch.messages import (
    ORDERS,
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

MEMBERS = "*-*"
"""The claims of keepers. An agent's claim is named for its purpose."""

DRAIN_WAIT_S = 86400.0
"""A keeper bounds the drain itself, by the timeout that it was started with."""

HEALTH_POLL_S = 0.1


class Agent:
    def __init__(self, opening: OpenSession, voice: EventWriter) -> None:
        # Hosts may share a home, so each has a folder of its own.
        folder = cache_directory() / "launch" / opening.cluster / f"on-{quote(opening.host, safe='@')}"
        self.claims = PidLocks(cache_directory(folder))
        self._cluster = opening.cluster
        self._voice = voice
        self._members: dict[str, MemberSpec] = {}
        self._keepers: dict[str, MemberSupervisor] = {}
        self._listeners: dict[str, list[socket.socket]] = {}
        self._owns_cluster = False
        self._replacing = threading.Lock()

    def obey(self, order: AgentCommand) -> str | None:
        match order:
            case CheckHost():
                return self._check(order)
            case DialTargets():
                checks.dial_all(order.targets)
            case StartMembers():
                self._start([name for name in order.names if name not in self._keepers])
            case ReplaceMember():
                self._replace(order.name)
            case AwaitHealth():
                self._await_health(order)
            case DetachMembers():
                self._detach()
            case FollowLogs():
                self._voice.follow(self.claims.folder, order.past_bytes)
            case StopRouters():
                end_processes(self.claims.holders("router-*").values(), signal.SIGTERM, DRAIN_WAIT_S)
            case StopMembers():
                self._stop()
        return None

    def leave(self) -> None:
        with self._replacing:
            if self._owns_cluster:
                self._stop()

    def _check(self, order: CheckHost) -> str:
        self._members = {member.name: member for member in order.members}
        is_taken, running = not self.claims.acquire(order.purpose), self.claims.holders(MEMBERS)
        if order.purpose == "launch" and running:
            advice = "use --restart or --stop, or give another cluster its own `name`"
            raise StartupError(f"already runs {', '.join(running)} of {self._cluster!r}; {advice}")
        if is_taken:
            raise StartupError(f"another {order.purpose} of {self._cluster!r} is under way")
        self._owns_cluster = order.purpose == "launch"

        for name, keeper in running.items():
            if name not in self._members:
                raise StartupError(f"runs {name}, which the file no longer puts there; use --stop, and launch again")
            checks.check_credentials(keeper, self._members[name])
        checks.check_addresses(order.members, has_other_hosts=order.has_other_hosts)
        for member in (member for member in order.members if member.name not in running):
            self._listeners[member.name] = [checks.listen(member, port) for port in member.ports]
        return f"{own_version()}; {checks.check_host(order.members, is_idle=not running)}"

    def _start(self, names: list[str]) -> None:
        for name in names:
            for listener in self._listeners.pop(name, []):
                listener.close()
            self._keepers[name] = MemberSupervisor(self._members[name], self.claims.folder)

        starting = [self._keepers[name] for name in names]
        while starting:
            for keeper in select.select(starting, [], [])[0]:
                keeper.await_ready()
                starting.remove(keeper)

    def _replace(self, name: str) -> None:
        with self._replacing:
            wait_s = self._members[name].settings(ProcessSettings).drain_timeout + END_WAIT_S
            end_processes(self.claims.holders(name).values(), signal.SIGTERM, wait_s)
            self._start([name])
            self._detach()

    def _await_health(self, order: AwaitHealth) -> None:
        deadline = time.monotonic() + order.wait_s
        for name in order.names:
            while not checks.is_healthy(self._members[name]):
                if time.monotonic() >= deadline:
                    raise StartupError(f"{name} is not healthy after {order.wait_s:g} s")
                time.sleep(HEALTH_POLL_S)

    def _detach(self) -> None:
        while self._keepers:
            self._keepers.popitem()[1].release()
        self._owns_cluster = False

    def _stop(self) -> None:
        """Other agents go first, as they could start more. A keeper that has only just begun has no claim yet."""
        agents = self.claims.holders("restart") | self.claims.holders("launch")
        end_processes(agents.values(), signal.SIGTERM)

        young = [keeper.process for keeper in list(self._keepers.values()) if keeper.process.poll() is None]
        keepers = {*self.claims.holders(MEMBERS).values(), *(psutil.Process(process.pid) for process in young)}
        end_processes(keepers, signal.SIGINT)


def run_agent() -> NoReturn:
    drop_variables()
    voice = EventWriter()
    signal.signal(signal.SIGTERM, lambda *_: voice.exit_stopped())
    voice.answer(AgentEvent(kind="done", text=own_version()))

    try:
        opening = _parse(sys.stdin.buffer.readline())
        assert isinstance(opening, OpenSession)
        agent = Agent(opening, voice)
    except StartupError as error:
        voice.answer(AgentEvent(kind="failed", text=str(error)))
        os._exit(1)
    voice.answer(AgentEvent(kind="done", names=tuple(agent.claims.holders(MEMBERS))))

    # Orders are carried out on another thread, so that the end of the input is seen in the middle of one.
    lines: queue.Queue[bytes] = queue.Queue(maxsize=1)
    threading.Thread(target=_work, args=(agent, lines, voice), daemon=True).start()
    with contextlib.suppress(OSError, queue.Full):
        for line in sys.stdin.buffer:
            lines.put_nowait(line)
    agent.leave()
    os._exit(0)


def _work(agent: Agent, lines: queue.Queue[bytes], voice: EventWriter) -> NoReturn:
    while True:
        try:
            answer = AgentEvent(kind="done", text=agent.obey(_parse(lines.get())) or "")
        except Exception as error:
            answer = AgentEvent(
                kind="failed", text=str(error) if isinstance(error, StartupError | OSError) else repr(error)
            )
        voice.answer(answer)


def _parse(line: bytes) -> AgentCommand:
    try:
        return ORDERS.validate_json(line)
    except ValidationError:  # Its text could show the secret.
        raise StartupError(f"has {own_version()}, which does not understand this launcher") from None
