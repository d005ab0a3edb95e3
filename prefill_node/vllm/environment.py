"""Finds vLLM's Python, and makes pd's packages importable in it without installing any or shadowing vLLM's own."""

import importlib
import os
import shutil
import subprocess
from pathlib import Path

from pd.config.settings import ENV_PREFIX
from pd.errors import StartupError

KNOWN_RELEASES = ("0.32",)
"""The releases of vLLM whose connector interface and layouts the connector was written for."""

RUN_WAIT_S = 120

_PACKAGES = ("wire", "pd", "prefill_node")
_VERSION = "from importlib.metadata import version; print(version('vllm'))"


class VllmEnvironment:
    """The Python and the variables that vLLM is started with."""

    def __init__(self, python: Path | None, directory: Path) -> None:
        """Raises StartupError for a vLLM that the connector does not know, or that could not import the connector."""
        self.python = _find_python(python)
        self._links = directory / "packages"
        self._links.mkdir()

        self.variables = {name: value for name, value in os.environ.items() if not name.startswith(ENV_PREFIX)}
        for name, first in (("PATH", self.python.parent), ("PYTHONPATH", self._links)):
            self.variables[name] = os.pathsep.join(filter(None, [str(first), os.environ.get(name)]))

        self.version = self._find_version()
        self._link_packages()

    def _find_version(self) -> str:
        result = self._run_python(_VERSION)
        if result.returncode or not result.stdout.split():
            raise StartupError(f"{self.python} has no vLLM; set --vllm-python to the Python of vLLM's environment")
        version = result.stdout.split()[-1]
        if ".".join(version.split(".")[:2]) not in KNOWN_RELEASES:
            raise StartupError(f"{self.python} has vLLM {version!r:.40}, and pd knows {', '.join(KNOWN_RELEASES)}")
        return version

    def _link_packages(self) -> None:
        """Links pd's packages, and xxhash if vLLM lacks it, into a directory on vLLM's import path, and tries them."""
        lacks_xxhash = self._run_python("import xxhash").returncode != 0
        packages = (*_PACKAGES, "xxhash") if lacks_xxhash else _PACKAGES
        for name in packages:
            (self._links / name).symlink_to(importlib.import_module(name).__path__[0])

        result = self._run_python("import prefill_node.transfer")
        if result.returncode:
            cause = result.stderr.strip().rpartition("\n")[2]
            advice = "; if it is another version of Python than pd's, install xxhash there" if lacks_xxhash else ""
            raise StartupError(f"{self.python} cannot load pd's connector: {cause!r:.200}{advice}")

    def _run_python(self, code: str) -> subprocess.CompletedProcess[str]:
        """Runs code in vLLM's Python, with the variables that vLLM will have."""
        try:
            return subprocess.run(
                [self.python, "-c", code],
                env=self.variables,
                cwd=self._links,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=RUN_WAIT_S,
            )
        except OSError as error:
            raise StartupError(f"vLLM's Python, {self.python}, cannot be run: {error.strerror}") from error
        except subprocess.TimeoutExpired as error:
            raise StartupError(f"vLLM's Python, {self.python}, did not answer in {RUN_WAIT_S} s") from error


def _find_python(given: Path | None) -> Path:
    """Returns the given Python, or else the one beside `vllm` on the PATH.

    A virtual environment's Python is a symbolic link, which must not be followed.
    """
    if given is not None:
        return Path(shutil.which(given) or given).absolute()
    command = shutil.which("vllm")
    if command is None:
        raise StartupError("there is no vllm on the PATH; set --vllm-python to the Python of vLLM's environment")
    beside = shutil.which("python3", path=Path(command).resolve().parent)
    return Path(beside or shutil.which("python3") or "python3").absolute()
