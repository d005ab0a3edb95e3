"""Parses the command line, and runs the subcommand. The flags are made from the settings' own declarations."""

import argparse
import importlib
import os
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

from pd.cli.admin import drain, show_status
from pd.cli.probe import probe
from pd.cli.serve import serve
from pd.config.compatibility import names_with
from pd.config.loading import as_variables, load_settings
from pd.config.rules import IgnoredByVllm
from pd.config.settings import (
    DrainSettings,
    NodeSettings,
    RouterSettings,
    ServeSettings,
    Settings,
    StatusSettings,
    flag,
    variable,
)
from pd.errors import StartupError
from pd.runtime.arguments import CommandParser
from pd.runtime.process import print_error
from wire.process import module_command


@dataclass(frozen=True)
class Subcommand:
    """A subcommand whose flags are the fields of a settings class."""

    summary: str
    settings: type[Settings]
    positional: str  # the setting that can also be given without its flag
    run: Callable[[Any], None]


def exec_service(package: str, settings: Settings) -> NoReturn:
    """Replaces this process with a service, so that signals and the process id are the service's own."""
    environment = os.environ | as_variables(type(settings), settings.model_dump(exclude_unset=True))
    os.execve(sys.executable, module_command(package), environment)


COMMANDS = {
    "serve": Subcommand("Run a router with its prefill and decode nodes on this host.", ServeSettings, "model", serve),
    "router": Subcommand(
        "Run a router, which serves the OpenAI-compatible API.",
        RouterSettings,
        "model",
        partial(exec_service, "router"),
    ),
    "prefill": Subcommand("Run a prefill node.", NodeSettings, "model", partial(exec_service, "prefill_node")),
    "decode": Subcommand("Run a decode node.", NodeSettings, "model", partial(exec_service, "decode_node")),
    "status": Subcommand("Show a cluster's nodes and their load.", StatusSettings, "url", show_status),
    "probe": Subcommand(
        "Test each capability that a router reports, with real requests.", StatusSettings, "url", probe
    ),
    "drain": Subcommand("Migrate a node's requests to other nodes, and let it exit.", DrainSettings, "node_id", drain),
}


TOOLS = {
    "launch": ("Start, stop or restart a cluster on many hosts, over ssh.", "pd.launch.command"),
    "bench": ("Benchmark the latency and throughput of any OpenAI-compatible server.", "pd.bench.command"),
}
"""The subcommands whose flags do not come from a settings class. Each module's `main` parses its own arguments."""


def build_parser() -> CommandParser:
    """Builds the parser, with one flag for each setting of each subcommand."""
    parser = CommandParser(prog="pd", description="Serve a language model with disaggregated prefill and decode.")
    parser.add_argument("--version", action="version", version=f"pd {version('pd-serve')}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")

    for name, command in COMMANDS.items():
        sub = subparsers.add_parser(name, help=command.summary, description=command.summary, allow_abbrev=False)
        positional = command.positional
        sub.add_argument("positional", nargs="?", metavar=positional.upper(), help=f"Short for {flag(positional)}.")
        sub.add_argument("--config", metavar="FILE", help=f"A TOML file of settings. [{variable('config')}]")
        for setting, field in command.settings.model_fields.items():
            default = "" if field.default in (None, ()) else f"default: {field.default}; "
            explanation = f"{field.description} [{default}{variable(setting)}]"
            sub.add_argument(flag(setting), help=explanation, **_argument_options(setting, field.annotation))
    for name, (summary, _) in TOOLS.items():
        subparsers.add_parser(name, help=summary)
    return parser


def _argument_options(setting: str, annotation: Any) -> dict[str, Any]:
    """Returns the options of `add_argument` for a setting of this type."""
    if annotation is bool:
        return {"action": argparse.BooleanOptionalAction}
    choices = get_args(annotation) if get_origin(annotation) is Literal else ()
    options: dict[str, Any] = {"metavar": "|".join(choices) or setting.rpartition("_")[2].upper()}
    if get_origin(annotation) is tuple:
        options |= {"action": "extend", "nargs": "+"}
    return options


def parse_command(arguments: list[str]) -> tuple[Subcommand, Settings]:
    """Returns the subcommand and its settings, from the flags, the environment and any settings file."""
    parser = build_parser()
    if arguments[:1] == ["prefill"] and "--" in arguments:
        separator = arguments.index("--")
        arguments = [*arguments[:separator], f"--vllm-flags={shlex.join(arguments[separator + 1 :])}"]
    known, unknown = parser.parse_known_args(arguments)
    given = {name: value for name, value in vars(known).items() if value is not None}
    if given.get("command") not in COMMANDS:
        parser.print_help()
        sys.exit(2)

    parser.prog += f" {given['command']}"
    if unknown:
        parser.error(f"unknown argument: {unknown[0].partition('=')[0]}")  # What follows may be a secret.
    if given["command"] == "decode" and given.get("engine") == "vllm":
        parser.error("only a prefill node can have --engine vllm")
    if given.get("engine") == "vllm":
        for name in sorted(given.keys() & names_with(IgnoredByVllm)):
            parser.error(f"{flag(name)} has no effect with --engine vllm; give vLLM its own flags, after --")
    command = COMMANDS[given.pop("command")]
    if "positional" in given:
        if command.positional in given:
            parser.error(f"the {command.positional} is given twice")
        given[command.positional] = given.pop("positional")
    file = given.pop("config", None) or os.environ.get(variable("config"))
    return command, load_settings(command.settings, given, Path(file) if file else None)


def main() -> None:
    """Runs the `pd` command. A StartupError becomes one line on standard error, and exit status 1."""
    arguments = sys.argv[1:]
    try:
        if arguments and arguments[0] in TOOLS:
            importlib.import_module(TOOLS[arguments[0]][1]).main(arguments[1:])
        else:
            command, settings = parse_command(arguments)
            command.run(settings)
    except StartupError as error:
        print_error(str(error))
        sys.exit(1)
