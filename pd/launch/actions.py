"""The actions of `pd launch`: start, stop, rolling restart, following the logs, and the dry run."""

import asyncio
import contextlib
import shlex
import signal

from pd.config.loading import as_variables
from pd.config.settings import ANY_ADDRESS, SECRET_SETTINGS, ProcessSettings, RouterSettings, flag, variable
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
from pd.launch.session import REPLY_WAIT_S, AgentSession
from wire.transports.sockets import is_loopback

PAST_LOG_BYTES = 8192
"""`--logs` begins this far before the end of each log."""

_DIALLED_BY = {"port": "clients", "control_port": "nodes", "status_port": "monitoring", "kv_port": "prefill nodes"}


async def start(hosts: HostGroup, *, detach: bool) -> None:
    """Checks every host, starts the routers and then the nodes, and either detaches or follows the logs."""

    async def check(session: AgentSession) -> None:
        await hosts.open(session)
        await hosts.check(session, "launch")

    async def dial(session: AgentSession) -> None:
        await session.request(DialTargets(targets=_dial_targets(hosts.cluster, session.host)))

    async def follow_logs(session: AgentSession) -> None:
        await session.request(FollowLogs())

    async def start_routers(session: AgentSession) -> None:
        await session.request(StartMembers(names=session.host.names("router")), START_WAIT_S)

    async def start_the_rest(session: AgentSession) -> None:
        await session.request(StartMembers(names=session.host.names()), START_WAIT_S)

    async def await_health(session: AgentSession) -> None:
        await session.request(AwaitHealth(names=session.host.names(), wait_s=HEALTH_WAIT_S))

    for step in (check, dial):
        await hosts.run_on_all(step)
    for step in (follow_logs, start_routers, start_the_rest, await_health):
        await hosts.run_until_failure(step)

    if detach:
        await _detach(hosts)
    else:
        await _stay_attached(hosts)


def _dial_targets(cluster: ClusterPlan, host: HostPlan) -> tuple[DialTarget, ...]:
    """Returns the ports that this host's nodes will dial."""
    keys = set()
    if host.names("prefill", "decode"):
        keys.add("control_port")
    if host.names("prefill"):
        keys.add("kv_port")
    return tuple(
        DialTarget(name=f"{port.key} of {member.name}", address=other.address, port=port.number)
        for other in cluster.hosts
        for member, port in other.ports()
        if port.key in keys
    )


async def _detach(hosts: HostGroup) -> None:
    """Leaves the cluster running. If any host fails to detach, all are stopped."""
    try:
        await hosts.run_on_all(lambda session: session.request(DetachMembers()))
    except* Exception:
        await collect_failures(lambda session: session.request(StopMembers()), hosts.sessions)
        raise
    _announce(hosts.cluster)
    say(f"detached; stop it with: {shlex.join(['pd', 'launch', str(hosts.cluster.file), '--stop'])}")


async def _stay_attached(hosts: HostGroup) -> None:
    """Follows the logs. SIGTERM stops the cluster once its requests have finished, and Ctrl-C stops it at once."""
    terminated = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
    _announce(hosts.cluster)
    say("following the logs; Ctrl-C stops the cluster")

    if left := await watch(hosts.sessions, terminated):
        say("stopping, once the routers have finished their requests")
        await stop_sessions(left)


def _announce(cluster: ClusterPlan) -> None:
    for host, member in cluster.members("router"):
        say(ready_line(host, member.settings(RouterSettings)))


def ready_line(host: HostPlan, settings: RouterSettings) -> str:
    """Returns the line that says where a router's API is, and who can reach it."""
    shown = host.address if settings.host in (ANY_ADDRESS, "::") else settings.host
    if ":" in shown:
        shown = f"[{shown}]"
    scheme = "https" if settings.ssl_certfile else "http"
    line = f"ready at {scheme}://{shown}:{settings.port}/v1"
    if is_loopback(settings.host):
        keys = f'host = "{ANY_ADDRESS}"' + ("" if settings.api_key else " and an api_key")
        return f"{line} on {host.name}, for that host alone; to let others in, put {keys} at the top of the file"
    return line if settings.api_key else f"{line}, for anyone who can reach it, as there is no api_key"


async def stop(hosts: HostGroup) -> None:
    """Stops the cluster on every host that can be reached, and then reports those that cannot."""
    sessions, failures = await hosts.open_reachable()
    await stop_sessions(sessions)
    raise_all(failures)
    if not any(session.running for session in sessions):
        say(f"{hosts.cluster.file}: nothing was running")


async def stop_sessions(sessions: list[AgentSession]) -> None:
    """Lets the routers on these hosts finish their requests, and then ends everything there."""

    async def finish(session: AgentSession) -> None:
        await session.request(StopMembers())
        if session.running:
            say(f"{session.host.name}: stopped {', '.join(session.running)}")

    await collect_failures(lambda session: session.request(StopRouters(), drain_wait_s(session)), sessions)
    raise_all((await collect_failures(finish, sessions)).values())


def drain_wait_s(session: AgentSession) -> float:
    """Returns the timeout for a command that drains a member on this host."""
    return session.host.members[0].settings(ProcessSettings).drain_timeout + REPLY_WAIT_S


async def restart(hosts: HostGroup, named: list[str]) -> None:
    """Restarts members one at a time. Each drains, and its successor is healthy before the next begins.

    Members that are not running are started first. With no names, only those whose work others take over are restarted.
    """
    cluster = hosts.cluster
    everyone = cluster.names("router") + cluster.names("prefill", "decode")
    for name in named:
        if name not in everyone:
            raise StartupError(f"{cluster.file} has no process {name!r}; the nearest is {nearest(name, everyone)!r}")
    running = await _check_for_restart(hosts, named or everyone)

    missing = [name for name in everyone if name not in running and name in (named or everyone)]
    chosen = dict.fromkeys(missing + (named or _restartable_without_downtime(cluster)))
    for name in chosen:
        if name in running and not named:
            await _require_other_decode_node(hosts, name)
        await _replace(hosts, name, is_running=name in running)

    for name in named or everyone:
        if name not in chosen:
            say(f"left {name} running, since clients would notice its restart; `--restart {name}` does it anyway")


def _restartable_without_downtime(cluster: ClusterPlan) -> list[str]:
    """Returns the members whose work others take over: the prefill nodes, and the decode nodes if there are several."""
    return cluster.names("prefill", "decode") if len(cluster.names("decode")) > 1 else cluster.names("prefill")


async def _check_for_restart(hosts: HostGroup, names: list[str]) -> set[str]:
    """Checks the hosts of these members, and returns the names of the members that run on any reachable host."""
    needed = list(dict.fromkeys(map(hosts.session_of, names)))
    sessions, failures = await hosts.open_reachable()
    if not set(needed) <= set(sessions):
        raise_all(failures)

    running = {name for session in sessions for name in session.running}
    if not running:
        raise StartupError(f"{hosts.cluster.file}: nothing is running, so there is nothing to restart")
    raise_all((await collect_failures(lambda session: hosts.check(session, "restart"), needed)).values())
    return running


async def _require_other_decode_node(hosts: HostGroup, name: str) -> None:
    """Raises StartupError if this member is a decode node, and no other is healthy."""
    decode_nodes = hosts.cluster.names("decode")
    if name not in decode_nodes:
        return
    decode_nodes.remove(name)
    for other in decode_nodes:
        with contextlib.suppress(StartupError):
            await hosts.session_of(other).request(AwaitHealth(names=(other,), wait_s=0))
            return
    raise StartupError(f"no other decode node is healthy, so {name} was left; `--restart {name}` restarts it anyway")


async def _replace(hosts: HostGroup, name: str, *, is_running: bool) -> None:
    """Drains and restarts one member, or starts it if it is not running. A failure ends the rolling restart."""
    session = hosts.session_of(name)
    say(f"{'restarting' if is_running else 'starting'} {name} on {session.host.name}")
    await session.request(FollowLogs())
    try:
        await session.request(ReplaceMember(name=name), drain_wait_s(session) + START_WAIT_S)
        if is_running:
            await session.request(AwaitHealth(names=(name,), wait_s=HEALTH_WAIT_S))
    except StartupError as error:
        raise StartupError(f"{error}; the restart ends here, and the rest of the cluster runs on") from error
    say(f"{name} is ready")


async def show_logs(hosts: HostGroup) -> None:
    """Prints what runs on each host, and follows the logs from a little way back."""
    sessions, failures = await hosts.open_reachable()
    if not sessions:
        raise_all(failures)
    for failure in failures:
        say(str(failure))

    for session in sessions:
        say(f"{session.host.name}: runs {', '.join(session.running) or 'nothing'}")
        await session.request(FollowLogs(past_bytes=PAST_LOG_BYTES))
    if any(session.running for session in sessions):
        await watch(sessions, asyncio.Event())


async def watch(sessions: list[AgentSession], stop_watching: asyncio.Event) -> list[AgentSession]:
    """Waits until the event is set or every session has ended, and returns the sessions that are left.

    The cluster can do without a host, so losing one ends nothing else. Losing all of them raises StartupError.
    """
    left = {asyncio.create_task(session.wait_for_end()): session for session in sessions}
    interruption = asyncio.create_task(stop_watching.wait())
    while left and not stop_watching.is_set():
        await asyncio.wait([*left, interruption], return_when=asyncio.FIRST_COMPLETED)
        for ending in [ending for ending in left if ending.done()]:
            say(f"{left.pop(ending).host.name}: {ending.result()}")

    if not left and not any(session.was_stopped for session in sessions):
        raise StartupError("lost the connection to every host")
    return list(left.values())


def dry_run(cluster: ClusterPlan) -> None:
    """Prints each host's commands, and the ports for a firewall. It connects to no host."""
    say("# Each host's agent gets its settings, the secret and any API key on standard input.")
    for host in cluster.hosts:
        say()
        say(shlex.join(host.login.command()))
        for member in host.members:
            say(f"#   {member.name}: {shlex.join(_equivalent_command(member))}")

    rows = [("host", "address", "TCP port", "bound to", "of", "dialled by")]
    for host in cluster.hosts:
        for member, port in host.ports():
            rows.append((host.name, host.address, str(port.number), port.bind, member.name, _DIALLED_BY[port.key]))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    say()
    for row in rows:
        say(f"# {'  '.join(map(str.ljust, row, widths))}".rstrip())


def _equivalent_command(member: MemberSpec) -> list[str]:
    """Returns the command that would start the same member by hand, without its API key and vLLM's flags."""
    settings_type = SETTINGS[member.role]
    defaults = as_variables(settings_type, {name: field.default for name, field in settings_type.model_fields.items()})
    words = ["pd", member.role]
    for name, field in settings_type.model_fields.items():
        text = member.variables[variable(name)]
        is_set = text not in ("", defaults[variable(name)])
        if is_set and name not in SECRET_SETTINGS:
            words += [flag(name)] if field.annotation is bool else [flag(name), text]
    return words
