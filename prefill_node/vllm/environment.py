"""Finds vLLM's Python, and lends it pd's packages without installing or hiding anything."""

import importlib
import os
import shutil
import subprocess
from pathlib import Path

from pd.config.settings import ENV_PREFIX
from pd.errors import StartupError

KNOWN_RELEASES = ("0.32",)
"""Those whose connector interface and layouts the connector was written for."""

ANSWER_WAIT_S = 120

_PACKAGES = ("wire", "pd", "prefill_node")
_VERSION = "from importlib.metadata import version; print(version('vllm'))"


class VllmEnvironment:
    """Making one refuses a vLLM that the connector does not know, or could not be loaded by."""

    def __init__(self, python: Path | None, folder: Path) -> None:
        self.python = _find_python(python)
        self._lent = folder / "lent"
        self._lent.mkdir()

        self.variables = {name: value for name, value in os.environ.items() if not name.startswith(ENV_PREFIX)}
        for name, first in (("PATH", self.python.parent), ("PYTHONPATH", self._lent)):
            self.variables[name] = os.pathsep.join(filter(None, [str(first), os.environ.get(name)]))

        self.version = self._find_version()
        self._lend_packages()

    def _find_version(self) -> str:
        answer = self._ask(_VERSION)
        if answer.returncode or not answer.stdout.split():
            raise StartupError(f"{self.python} has no vLLM; set --vllm-python to the Python of vLLM's environment")
        version = answer.stdout.split()[-1]
        if ".".join(version.split(".")[:2]) not in KNOWN_RELEASES:
            raise StartupError(f"{self.python} has vLLM {version!r:.40}, and pd knows {', '.join(KNOWN_RELEASES)}")
        return version

    def _lend_packages(self) -> None:
        lacks_xxhash = self._ask("import xxhash").returncode != 0
        for name in (*_PACKAGES, "xxhash") if lacks_xxhash else _PACKAGES:
            (self._lent / name).symlink_to(importlib.import_module(name).__path__[0])

        answer = self._ask("import prefill_node.transfer")
        if answer.returncode:
            cause = answer.stderr.strip().rpartition("\n")[2]
            advice = "; if it is another version of Python than pd's, install xxhash there" * lacks_xxhash
            raise StartupError(f"{self.python} cannot load pd's connector: {cause!r:.200}{advice}")

    def _ask(self, code: str) -> subprocess.CompletedProcess[str]:
        try:
            return subprocess.run(
                [self.python, "-c", code],
                env=self.variables,
                cwd=self._lent,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=ANSWER_WAIT_S,
            )
        except OSError as error:
            raise StartupError(f"vLLM's Python, {self.python}, cannot be run: {error.strerror}") from error
        except subprocess.TimeoutExpired as error:
            raise StartupError(f"vLLM's Python, {self.python}, did not answer in {ANSWER_WAIT_S} s") from error


def _find_python(given: Path | None) -> Path:
    """A virtual environment's Python is a link, which must not be followed."""
    if given is not None:
        return Path(shutil.which(given) or given).absolute()
    if (command := shutil.which("vllm")) is None:
        raise StartupError("there is no vllm on the PATH; set --vllm-python to the Python of vLLM's environment")
    beside = shutil.which("python3", path=Path(command).resolve().parent)
    return Path(beside or shutil.which("python3") or "python3").absolute()
