"""How a host is reached: the operator's own ssh, with their own config."""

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
    destination: str
    options: tuple[str, ...]
    pd: str | None
    folder: Path
    """Where ssh runs, so that a path in its options is relative to the cluster file."""

    def command(self) -> list[str]:
        """Of two values for an option ssh takes the first. A terminal would echo the secret."""
        options = ["-o", "BatchMode=yes", *self.options, "-o", f"ConnectTimeout={CONNECT_WAIT_S}", "-T"]
        return ["ssh", *options, "--", self.destination, f"{self._pd_for_the_shell()} launch {AGENT_FLAG}"]

    def host_name(self) -> str:
        """What ssh would dial, once its config has had its say. This connects to nothing."""
        command = ["ssh", "-G", *self.options, "--", self.destination]
        try:
            result = subprocess.run(
                command, cwd=self.folder, input="", capture_output=True, errors="replace", timeout=CONNECT_WAIT_S
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise cannot_run_ssh(error) from error

        for line in result.stdout.splitlines():
            if line.startswith("hostname "):
                return line.removeprefix("hostname ")
        cause = result.stderr.strip().partition("\n")[0]
        raise StartupError(f"{self.destination}: ssh refuses this name or its ssh_options: {cause}")

    def _pd_for_the_shell(self) -> str:
        if self.pd is None:  # A login without a terminal seldom has a virtual environment on its PATH.
            return f'env PATH="$PATH":{shlex.quote(str(Path(sys.executable).parent))} pd'
        return f"~/{shlex.quote(self.pd[2:])}" if self.pd.startswith("~/") else shlex.quote(self.pd)


def cannot_run_ssh(error: Exception) -> StartupError:
    return StartupError(f"cannot run OpenSSH's ssh on this machine: {error}")
