"""Stopping: the routers finish their requests, and then everything ends."""

from pd.config import ProcessSettings
from pd.launch.console import say
from pd.launch.fleet import Fleet, attempt, raise_all
from pd.launch.messages import Stop, StopRouters
from pd.launch.session import ANSWER_WAIT_S, Session


async def stop(fleet: Fleet) -> None:
    """A host that cannot be reached does not keep the others running."""
    sessions, failures = await fleet.open_reachable()
    await stop_sessions(sessions)
    raise_all(failures)
    if not any(session.running for session in sessions):
        say(f"{fleet.cluster.file}: nothing was running")


async def stop_sessions(sessions: list[Session]) -> None:
    async def finish(session: Session) -> None:
        await session.ask(Stop())
        if session.running:
            say(f"{session.host.name}: stopped {', '.join(session.running)}")

    await attempt(lambda session: session.ask(StopRouters(), drain_wait_s(session)), sessions)
    raise_all((await attempt(finish, sessions)).values())


def drain_wait_s(session: Session) -> float:
    return session.host.members[0].settings(ProcessSettings).drain_timeout + ANSWER_WAIT_S
