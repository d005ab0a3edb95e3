"""Launching: check every host, start the routers and then the nodes, and follow the logs or leave."""

import asyncio
import shlex
import signal

from pd.config import ANY_ADDRESS, RouterSettings
from pd.launch.cluster import ClusterPlan, HostPlan
from pd.launch.console import say
from pd.launch.fleet import HEALTH_WAIT_S, START_WAIT_S, HostGroup, collect_failures
from pd.launch.messages import (
    AwaitHealth,
    DetachMembers,
    DialTarget,
    DialTargets,
    FollowLogs,
    StartMembers,
    StopMembers,
)
from pd.launch.session import AgentSession
from pd.launch.stop import stop_sessions
from pd.launch.watch import watch
from wire.transports.streams import is_loopback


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
