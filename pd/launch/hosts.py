"""The sessions with all of a cluster's hosts, and steps that they take together."""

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

Step = Callable[[AgentSession], Awaitable[object]]


class HostGroup:
    """Leaving the context ends every session."""

    def __init__(self, cluster: ClusterPlan) -> None:
        self.cluster = cluster
        self.sessions = [AgentSession(host) for host in cluster.hosts]
        self._logins = asyncio.Semaphore(LOGINS_AT_ONCE)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.gather(*(session.close() for session in self.sessions))

    def session_of(self, name: str) -> AgentSession:
        return next(session for session in self.sessions if name in session.host.names())

    async def open(self, session: AgentSession) -> None:
        async with self._logins:
            await session.open(self.cluster.name)

    async def open_reachable(self) -> tuple[list[AgentSession], list[StartupError]]:
        failures = await collect_failures(self.open, self.sessions)
        return [session for session in self.sessions if session not in failures], list(failures.values())

    async def check(self, session: AgentSession, purpose: Purpose) -> None:
        if session.version != own_version():
            raise session.failure(f"has {session.version}, and this machine has {own_version()}; install the same")
        answer = await session.ask(
            CheckHost(purpose=purpose, members=session.host.members, has_other_hosts=len(self.cluster.hosts) > 1)
        )
        say(f"{session.host.name}: {answer.text}")

    async def each(self, step: Step) -> None:
        """Goes on to the end, so that every host that fails is named."""
        raise_all((await collect_failures(step, self.sessions)).values())

    async def together(self, step: Step) -> None:
        """Ends at the first failure."""

        async def take(session: AgentSession) -> None:
            await step(session)

        async with asyncio.TaskGroup() as group:
            for session in self.sessions:
                group.create_task(take(session))


async def collect_failures(step: Step, sessions: list[AgentSession]) -> dict[AgentSession, StartupError]:
    failures = {}

    async def take(session: AgentSession) -> None:
        try:
            await step(session)
        except StartupError as error:
            failures[session] = error

    await asyncio.gather(*map(take, sessions))
    return {session: failures[session] for session in sessions if session in failures}


def raise_all(failures: Iterable[StartupError]) -> None:
    if errors := list(failures):
        raise ExceptionGroup("hosts failed", errors)
