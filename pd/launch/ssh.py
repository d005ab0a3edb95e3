"""Builds the ssh commands that reach a host. They use the operator's own ssh, with their own config."""

import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from pd.errors import StartupError

CONNECT_WAIT_S = 10
AGENT_FLAG = "--agent"


@dataclass(frozen=True)
class SshLogin:
    """How to log in to one host, and where pd is installed there."""

    destination: str
    options: tuple[str, ...]
    pd: str | None
    directory: Path
    """Where ssh runs, so that a path in its options is relative to the cluster file."""

    def command(self) -> list[str]:
        """Returns the command that runs the host's agent.

        ssh takes the first of two values for an option, so the operator can override the timeout but not batch mode.
        -T prevents a terminal from being allocated, since a terminal would echo the secret.
        """
        options = ["-o", "BatchMode=yes", *self.options, "-o", f"ConnectTimeout={CONNECT_WAIT_S}", "-T"]
        return ["ssh", *options, "--", self.destination, f"{self._pd_for_the_shell()} launch {AGENT_FLAG}"]

    def host_name(self) -> str:
        """Returns the name that ssh would dial, after applying its config. This connects to nothing."""
        command = ["ssh", "-G", *self.options, "--", self.destination]
        try:
            result = subprocess.run(
                command, cwd=self.directory, input="", capture_output=True, errors="replace", timeout=CONNECT_WAIT_S
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise cannot_run_ssh(error) from error

        for line in result.stdout.splitlines():
            if line.startswith("hostname "):
                return line.removeprefix("hostname ")
        cause = result.stderr.strip().partition("\n")[0]
        raise StartupError(f"{self.destination}: ssh refuses this name or its ssh_options: {cause}")

    def _pd_for_the_shell(self) -> str:
        """Returns the path of pd on the host, quoted for its shell."""
        if self.pd is None:  # A login without a terminal seldom has a virtual environment on its PATH.
            return f'env PATH="$PATH":{shlex.quote(str(Path(sys.executable).parent))} pd'
        return f"~/{shlex.quote(self.pd[2:])}" if self.pd.startswith("~/") else shlex.quote(self.pd)


def cannot_run_ssh(error: Exception) -> StartupError:
    return StartupError(f"cannot run OpenSSH's ssh on this machine: {error}")
