"""The rolling restart: one process at a time drains, and its successor is healthy before the next begins."""

import contextlib

from pd.errors import StartupError
from pd.launch.cluster import ClusterPlan
from pd.launch.console import say
from pd.launch.fleet import HEALTH_WAIT_S, START_WAIT_S, HostGroup, collect_failures, raise_all
from pd.launch.messages import AwaitHealth, FollowLogs, ReplaceMember
from pd.launch.stop import drain_wait_s
from pd.launch.tables import nearest


async def restart(fleet: HostGroup, named: list[str]) -> None:
    cluster = fleet.cluster
    everyone = cluster.names("router") + cluster.names("prefill", "decode")
    for name in named:
        if name not in everyone:
            raise StartupError(f"{cluster.file} has no process {name!r}; the nearest is {nearest(name, everyone)!r}")
    running = await _prepare(fleet, named or everyone)

    missing = [name for name in everyone if name not in running and name in (named or everyone)]
    chosen = dict.fromkeys(missing + (named or _unnoticed(cluster)))
    for name in chosen:
        if name in running and not named:
            await _require_stand_in(fleet, name)
        await _replace(fleet, name, is_running=name in running)

    for name in named or everyone:
        if name not in chosen:
            say(f"left {name} running, since clients would notice its restart; `--restart {name}` does it anyway")


def _unnoticed(cluster: ClusterPlan) -> list[str]:
    """The processes whose work others take over."""
    return cluster.names("prefill", "decode") if len(cluster.names("decode")) > 1 else cluster.names("prefill")


async def _prepare(fleet: HostGroup, names: list[str]) -> set[str]:
    """Checks the hosts of these processes, and returns all that run anywhere."""
    needed = list(dict.fromkeys(map(fleet.session_of, names)))
    sessions, failures = await fleet.open_reachable()
    if not set(needed) <= set(sessions):
        raise_all(failures)

    running = {name for session in sessions for name in session.running}
    if not running:
        raise StartupError(f"{fleet.cluster.file}: nothing is running, so there is nothing to restart")
    raise_all((await collect_failures(lambda session: fleet.check(session, "restart"), needed)).values())
    return running


async def _require_stand_in(fleet: HostGroup, name: str) -> None:
    decoders = fleet.cluster.names("decode")
    if name not in decoders:
        return
    for other in (other for other in decoders if other != name):
        with contextlib.suppress(StartupError):
            await fleet.session_of(other).ask(AwaitHealth(names=(other,), wait_s=0))
            return
    raise StartupError(f"no other decode node is healthy, so {name} was left; `--restart {name}` restarts it anyway")


async def _replace(fleet: HostGroup, name: str, *, is_running: bool) -> None:
    session = fleet.session_of(name)
    say(f"{'restarting' if is_running else 'starting'} {name} on {session.host.name}")
    await session.ask(FollowLogs())
    try:
        await session.ask(ReplaceMember(name=name), drain_wait_s(session) + START_WAIT_S)
        if is_running:
            await session.ask(AwaitHealth(names=(name,), wait_s=HEALTH_WAIT_S))
    except StartupError as error:
        raise StartupError(f"{error}; the restart ends here, and the rest of the cluster runs on") from error
    say(f"{name} is ready")
