"""Following the hosts' logs until they end."""

import asyncio

from pd.errors import StartupError
from pd.launch.console import say
from pd.launch.fleet import HostGroup, raise_all
from pd.launch.messages import FollowLogs
from pd.launch.session import AgentSession

PAST_BYTES = 8192


async def show_logs(fleet: HostGroup) -> None:
    sessions, failures = await fleet.open_reachable()
    if not sessions:
        raise_all(failures)
    for failure in failures:
        say(str(failure))

    for session in sessions:
        say(f"{session.host.name}: runs {', '.join(session.running) or 'nothing'}")
        await session.ask(FollowLogs(past_bytes=PAST_BYTES))
    if any(session.running for session in sessions):
        await watch(sessions, asyncio.Event())


async def watch(sessions: list[AgentSession], enough: asyncio.Event) -> list[AgentSession]:
    """Returns the sessions that are left. The cluster can do without a host, so losing one ends nothing else."""
    left = {asyncio.create_task(session.ended()): session for session in sessions}
    interruption = asyncio.create_task(enough.wait())
    while left and not enough.is_set():
        await asyncio.wait([*left, interruption], return_when=asyncio.FIRST_COMPLETED)
        for ending in [ending for ending in left if ending.done()]:
            say(f"{left.pop(ending).host.name}: {ending.result()}")

    if not left and not any(session.was_stopped for session in sessions):
        raise StartupError("lost the connection to every host")
    return list(left.values())
