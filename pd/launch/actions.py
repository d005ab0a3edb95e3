"""Launching: check every host, start the routers and then the nodes, and follow the logs or leave.

Stopping: the routers finish their requests, and then everything ends.

The rolling restart: one process at a time drains, and its successor is healthy before the next begins.

Following the hosts' logs until they end.

`--dry-run`: the commands, and the ports for a firewall. It connects to no host.
"""

import asyncio
import contextlib
import shlex
import signal

from pd.config.loading import as_variables
from pd.config.settings import ANY_ADDRESS, ProcessSettings, RouterSettings, flag, variable
from pd.errors import StartupError
from pd.launch.cluster_file import ClusterPlan, HostPlan
from pd.launch.console import say
from pd.launch.hosts import HEALTH_WAIT_S, START_WAIT_S, HostGroup, collect_failures, raise_all
from pd.launch.messages import (
    SETTINGS,
    AwaitHealth,
    DetachMembers,
    DialTarget,
    DialTargets,
    FollowLogs,
    MemberSpec,
    ReplaceMember,
    StartMembers,
    StopMembers,
    StopRouters,
)
from pd.launch.schema import nearest
from pd.launch.session import ANSWER_WAIT_S, AgentSession
from wire.transports.sockets import is_loopback


async def start(fleet: HostGroup, *, detach: bool) -> None:
    async def check(session: AgentSession) -> None:
        await fleet.open(session)
        await fleet.check(session, "launch")

    await fleet.each(check)
    await fleet.each(lambda session: session.ask(DialTargets(targets=_targets(fleet.cluster, session.host))))

    await fleet.together(lambda session: session.ask(FollowLogs()))
    await fleet.together(lambda session: session.ask(StartMembers(names=session.host.names("router")), START_WAIT_S))
    await fleet.together(lambda session: session.ask(StartMembers(names=session.host.names()), START_WAIT_S))
    await fleet.together(lambda session: session.ask(AwaitHealth(names=session.host.names(), wait_s=HEALTH_WAIT_S)))

    await (_detach(fleet) if detach else _stay(fleet))


def _targets(cluster: ClusterPlan, host: HostPlan) -> tuple[DialTarget, ...]:
    """The ports that this host's nodes will dial."""
    keys = {"control_port"} if host.names("prefill", "decode") else set()
    keys |= {"kv_port"} if host.names("prefill") else set()
    return tuple(
        DialTarget(name=f"{port.key} of {member.name}", address=other.address, port=port.number)
        for other in cluster.hosts
        for member, port in other.ports()
        if port.key in keys
    )


async def _detach(fleet: HostGroup) -> None:
    try:
        await fleet.each(lambda session: session.ask(DetachMembers()))
    except* Exception:
        await collect_failures(lambda session: session.ask(StopMembers()), fleet.sessions)
        raise
    _announce(fleet.cluster)
    say(f"detached; stop it with: {shlex.join(['pd', 'launch', str(fleet.cluster.file), '--stop'])}")


async def _stay(fleet: HostGroup) -> None:
    terminated = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
    _announce(fleet.cluster)
    say("following the logs; Ctrl-C stops the cluster")

    if left := await watch(fleet.sessions, terminated):
        say("stopping, once the routers have finished their requests")
        await stop_sessions(left)


def _announce(cluster: ClusterPlan) -> None:
    for host, member in cluster.members("router"):
        say(ready_line(host, member.settings(RouterSettings)))


def ready_line(host: HostPlan, settings: RouterSettings) -> str:
    shown = host.address if settings.host in (ANY_ADDRESS, "::") else settings.host
    scheme = "https" if settings.ssl_certfile else "http"
    line = f"ready at {scheme}://{f'[{shown}]' if ':' in shown else shown}:{settings.port}/v1"
    if is_loopback(settings.host):
        keys = f'host = "{ANY_ADDRESS}"' + ("" if settings.api_key else " and an api_key")
        return f"{line} on {host.name}, for that host alone; to let others in, put {keys} at the top of the file"
    return line if settings.api_key else f"{line}, for anyone who can reach it, as there is no api_key"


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


_CALLERS = {"port": "clients", "control_port": "nodes", "status_port": "monitoring", "kv_port": "prefill nodes"}


def dry_run(cluster: ClusterPlan) -> None:
    say("# Each host's agent gets its settings, the secret and any API key on standard input.")
    for host in cluster.hosts:
        say()
        say(shlex.join(host.login.command()))
        for member in host.members:
            say(f"#   {member.name}: {shlex.join(_equivalent(member))}")

    rows = [("host", "address", "TCP port", "bound to", "of", "dialled by")]
    for host in cluster.hosts:
        for member, port in host.ports():
            rows.append((host.name, host.address, str(port.number), port.bind, member.name, _CALLERS[port.key]))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    say()
    for row in rows:
        say(f"# {'  '.join(map(str.ljust, row, widths))}".rstrip())


def _equivalent(member: MemberSpec) -> list[str]:
    """The command that would start the same process by hand."""
    kind = SETTINGS[member.role]
    defaults = as_variables(kind, {name: field.default for name, field in kind.model_fields.items()})
    words = ["pd", member.role]
    for name, field in kind.model_fields.items():
        text = member.variables[variable(name)]
        if name != "api_key" and text != defaults[variable(name)]:
            words += [flag(name)] if field.annotation is bool else [flag(name), text]
    return words
