"""Parses the command line of `pd launch`, and runs the action that it names."""

import argparse
import asyncio
import signal
import sys
from pathlib import Path

from pd.errors import StartupError
from pd.launch.actions import dry_run, restart, show_logs, start, stop
from pd.launch.agent.main import run_agent
from pd.launch.cluster_file import ClusterPlan, load_cluster, with_credentials
from pd.launch.console import printable
from pd.launch.hosts import HostGroup
from pd.launch.ssh import AGENT_FLAG
from pd.runtime.arguments import CommandParser
from pd.runtime.process import print_error


def build_parser() -> CommandParser:
    summary = "Check the hosts of a cluster file, start the cluster over ssh, and follow its logs."
    parser = CommandParser(prog="pd launch", description=summary, allow_abbrev=False)
    parser.add_argument("file", type=Path, metavar="FILE", help="A TOML file with the model and the hosts.")

    action = parser.add_mutually_exclusive_group()
    action.add_argument("--dry-run", action="store_true", help="Print the commands and the ports, and start nothing.")
    action.add_argument("--detach", action="store_true", help="Return once the cluster is ready, and leave it running.")
    action.add_argument("--logs", action="store_true", help="Show what runs where, and follow its logs.")
    action.add_argument("--stop", action="store_true", help="Stop the cluster, once its requests have finished.")
    restart_help = "Do a rolling restart of these processes. With no name: of all that can restart without downtime."
    action.add_argument("--restart", nargs="*", metavar="NAME", help=restart_help)
    return parser


def main(arguments: list[str]) -> None:
    """Runs `pd launch`, or a host's agent. Each host that fails gets an error line of its own."""
    if arguments == [AGENT_FLAG]:
        run_agent()

    flags = build_parser().parse_args(arguments)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell script starts its background jobs ignoring it.
    try:
        _run(flags)
        return
    except* StartupError as failures:
        for failure in failures.exceptions:
            print_error(printable(" ".join(str(failure).split())))
    sys.exit(1)


def _run(flags: argparse.Namespace) -> None:
    cluster = load_cluster(flags.file)
    if flags.dry_run:
        dry_run(cluster)
    elif flags.stop or flags.logs:
        asyncio.run(_run_action(cluster, flags))
    else:
        asyncio.run(_run_action(with_credentials(cluster), flags))


async def _run_action(cluster: ClusterPlan, flags: argparse.Namespace) -> None:
    async with HostGroup(cluster) as hosts:
        if flags.stop:
            await stop(hosts)
        elif flags.logs:
            await show_logs(hosts)
        elif flags.restart is not None:
            await restart(hosts, flags.restart)
        else:
            await start(hosts, detach=flags.detach)
