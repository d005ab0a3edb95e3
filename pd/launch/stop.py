"""Stopping: the routers finish their requests, and then everything ends."""

from pd.config import ProcessSettings
from pd.launch.console import say
from pd.launch.fleet import HostGroup, collect_failures, raise_all
from pd.launch.messages import StopMembers, StopRouters
from pd.launch.session import ANSWER_WAIT_S, AgentSession


async def stop(fleet: HostGroup) -> None:
    """A host that cannot be reached does not keep the others running."""
    sessions, failures = await fleet.open_reachable()
    await stop_sessions(sessions)
    raise_all(failures)
    if not any(session.running for session in sessions):
        say(f"{fleet.cluster.file}: nothing was running")


async def stop_sessions(sessions: list[AgentSession]) -> None:
    async def finish(session: AgentSession) -> None:
        await session.ask(StopMembers())
        if session.running:
            say(f"{session.host.name}: stopped {', '.join(session.running)}")

    await collect_failures(lambda session: session.ask(StopRouters(), drain_wait_s(session)), sessions)
    raise_all((await collect_failures(finish, sessions)).values())


def drain_wait_s(session: AgentSession) -> float:
    return session.host.members[0].settings(ProcessSettings).drain_timeout + ANSWER_WAIT_S
