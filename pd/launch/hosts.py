"""Holds the sessions with all of a cluster's hosts, and runs a step on all of them concurrently."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Self

from pd.errors import StartupError
from pd.launch.cluster_file import ClusterPlan
from pd.launch.console import say
from pd.launch.messages import CheckHost, Purpose, own_version
from pd.launch.session import AgentSession

LOGINS_AT_ONCE = 8
"""A jump host's sshd begins to drop logins at ten."""

START_WAIT_S = 3600.0
"""A first start may download the weights."""

HEALTH_WAIT_S = 30.0

HostStep = Callable[[AgentSession], Awaitable[object]]


class HostGroup:
    """One session for each host of a cluster. Leaving the context closes them all."""

    def __init__(self, cluster: ClusterPlan) -> None:
        self.cluster = cluster
        self.sessions = [AgentSession(host) for host in cluster.hosts]
        self._logins = asyncio.Semaphore(LOGINS_AT_ONCE)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.gather(*(session.close() for session in self.sessions))

    def session_of(self, name: str) -> AgentSession:
        """Returns the session with the host of this member."""
        return next(session for session in self.sessions if name in session.host.names())

    async def open(self, session: AgentSession) -> None:
        async with self._logins:
            await session.open(self.cluster.name)

    async def open_reachable(self) -> tuple[list[AgentSession], list[StartupError]]:
        """Opens every session that it can. Returns those, and the errors of the rest."""
        failures = await collect_failures(self.open, self.sessions)
        return [session for session in self.sessions if session not in failures], list(failures.values())

    async def check(self, session: AgentSession, purpose: Purpose) -> None:
        """Checks that the host has this version of pd and can run its members, and prints its summary."""
        if session.version != own_version():
            raise session.failure(f"has {session.version}, and this machine has {own_version()}; install the same")
        reply = await session.request(
            CheckHost(purpose=purpose, members=session.host.members, has_other_hosts=len(self.cluster.hosts) > 1)
        )
        say(f"{session.host.name}: {reply.text}")

    async def run_on_all(self, step: HostStep) -> None:
        """Runs a step to its end on every host, and then raises the errors of all that failed."""
        raise_all((await collect_failures(step, self.sessions)).values())

    async def run_until_failure(self, step: HostStep) -> None:
        """Runs a step on every host, and cancels the rest at the first failure."""

        async def run(session: AgentSession) -> None:
            await step(session)

        async with asyncio.TaskGroup() as group:
            for session in self.sessions:
                group.create_task(run(session))


async def collect_failures(step: HostStep, sessions: list[AgentSession]) -> dict[AgentSession, StartupError]:
    """Runs a step on these sessions, and returns the errors of those that failed, in the sessions' order."""
    failures = {}

    async def run(session: AgentSession) -> None:
        try:
            await step(session)
        except StartupError as error:
            failures[session] = error

    await asyncio.gather(*map(run, sessions))
    return {session: failures[session] for session in sessions if session in failures}


def raise_all(failures: Iterable[StartupError]) -> None:
    """Raises the errors as one ExceptionGroup, if there are any."""
    if errors := list(failures):
        raise ExceptionGroup("hosts failed", errors)
