"""TODO."""

import ctypes
import signal
import sys


def module_command(package: str) -> list[str]:
    """-P keeps the working folder, which may well have a `router` of its own, off the import path."""
    return [sys.executable, "-P", "-m", package]


def describe_exit(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed, by someone or for want of memory"
    return f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"


_PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    """A process that is stopped cannot notice the end of its parent's socket, and would keep its links."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
