"""The results of a benchmark, and the JSON file in which they are saved.

Every later release must open a saved file, whose keys are these fields' names. So rename no field, and give each new
one a default.
"""

import contextlib
import json
import os
import platform
import re
import stat
import tempfile
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

import psutil
from pydantic import TypeAdapter, ValidationError

from pd.bench.slo import SLO, Miss, RateSearch
from pd.errors import StartupError

FORMAT = "pd-bench"
VERSION = 1
MAX_RESULTS_BYTES = 16 * 2**30

Status = Literal["ok", "short", "error", "cancelled"]


@dataclass(frozen=True)
class RequestRecord:
    """The measurements of one request. `due_s` counts from the trial's start, and the other times from `due_s`."""

    conversation: int
    turn: int
    status: Status
    miss: Miss | None
    error: str | None
    due_s: float
    sent_s: float
    ended_s: float
    token_times_s: list[float]
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int | None
    has_usage: bool


@dataclass(frozen=True)
class OfferedLoad:
    """A request rate, or a number of concurrent clients. With neither, a trace's requests arrive at its own times."""

    rate: float | None = None
    concurrency: int | None = None

    def __str__(self) -> str:
        if self.concurrency:
            return f"concurrency {self.concurrency}"
        return f"{self.rate:.4g} requests/s" if self.rate else "the trace's times"


@dataclass
class Trial:
    """One run of the whole workload against one server, at one load."""

    load: OfferedLoad
    round: int
    planned: int  # the number of requests that it was to send
    outcome: Literal["passed", "failed", "stopped", "interrupted"] = "interrupted"  # "stopped": it failed early
    duration_s: float = 0
    requests: list[RequestRecord] = field(default_factory=list)
    aftermath: Literal["quiet", "busy", "gone"] = "quiet"  # whether the server became idle afterwards


@dataclass
class ServerResults:
    """One server's description, and all its trials."""

    label: str
    url: str
    model: str
    software: str  # as the server reports it
    prompts: str  # the PromptFormat that it accepted
    ignore_eos: bool
    trials: list[Trial] = field(default_factory=list)

    @property
    def is_gone(self) -> bool:
        return any(trial.aftermath == "gone" for trial in self.trials)

    def rate_search(self, round_index: int) -> RateSearch:
        """Returns the state of the search for goodput in one round."""
        ended = (trial for trial in self.trials if trial.round == round_index and trial.outcome != "interrupted")
        return RateSearch.of((trial.load.rate, trial.outcome == "passed") for trial in ended if trial.load.rate)

    def rate_searches(self) -> list[RateSearch]:
        return [self.rate_search(round_index) for round_index in sorted({trial.round for trial in self.trials})]


@dataclass
class BenchResults:
    """Everything that one run of `pd bench` saves."""

    command: list[str]
    started: str
    versions: dict[str, str]
    hardware: dict[str, str | int]
    workload: dict[str, str | int]
    targets: SLO
    is_search: bool  # whether --goodput was given
    is_complete: bool = False
    servers: list[ServerResults] = field(default_factory=list)


_ADAPTER = TypeAdapter(BenchResults)


def encode(results: BenchResults) -> bytes:
    document = {"format": FORMAT, "version": VERSION} | _ADAPTER.dump_python(results)
    return json.dumps(document, separators=(",", ":")).encode() + b"\n"


def read_results(path: Path) -> BenchResults:
    """Loads and validates a saved file. Raises StartupError with the cause if it cannot."""
    document = _read_document(path)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise StartupError(f"{path} holds no results of pd bench")
    if document.get("version") != VERSION:
        version = f"{document.get('version')!r:.20}"
        raise StartupError(f"{path} has version {version} of the format, and this pd reads {VERSION}; upgrade pd")
    try:
        return _ADAPTER.validate_python(document)
    except ValidationError as error:
        first = error.errors()[0]
        raise StartupError(f"{path} is damaged at {'.'.join(map(str, first['loc']))}: {first['msg']}") from error


def read_together(paths: list[Path]) -> BenchResults:
    """Loads several runs of one workload, and merges them as if they had been one run."""
    runs = [read_results(path) for path in paths]
    for path, run in zip(paths, runs, strict=True):
        for name, what in (("workload", "workload"), ("targets", "set of targets"), ("is_search", "kind of load")):
            if getattr(run, name) != getattr(runs[0], name):
                raise StartupError(f"{path} has another {what} than {paths[0]}; show them one at a time")

    labels = [server.label for run in runs for server in run.servers]
    servers = [
        replace(server, label=f"{server.label} ({path.stem})") if labels.count(server.label) > 1 else server
        for path, run in zip(paths, runs, strict=True)
        for server in run.servers
    ]
    return replace(runs[0], servers=servers, is_complete=all(run.is_complete for run in runs))


def _read_document(path: Path) -> Any:
    """Parses a JSON file. It does not use `pd.files`, since a long run's results exceed that module's size limit."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_RESULTS_BYTES:
            raise StartupError(f"{path} is not a plain file of at most {MAX_RESULTS_BYTES >> 30} GiB")
        return json.loads(path.read_bytes())
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from error


def client_versions() -> dict[str, str]:
    """Returns the versions of the software that sends the requests."""
    return {"pd": version("pd-serve"), "python": platform.python_version(), "aiohttp": version("aiohttp")}


def client_hardware() -> dict[str, str | int]:
    """Describes the machine that sends the requests, which need not be a server's."""
    processors = _proc_values(Path("/proc/cpuinfo"), "model name")
    gpu_files = Path("/proc/driver/nvidia/gpus").glob("*/information")
    gpus = [name for path in gpu_files for name in _proc_values(path, "Model")]
    return {
        "system": platform.platform(),
        "processor": processors[0] if processors else platform.machine(),
        "logical_cpus": psutil.cpu_count() or 0,
        "memory_bytes": psutil.virtual_memory().total,
        "gpus": ", ".join(gpus),
    }


def _proc_values(path: Path, name: str) -> list[str]:
    """Returns the value of each line `name: value` in a file, or nothing if the file cannot be read."""
    with contextlib.suppress(OSError):
        return re.findall(rf"^{name}\s*:\s*(.+)", path.read_text(), re.MULTILINE)
    return []


def check_output(path: Path, *, overwrite: bool) -> None:
    """Raises StartupError if a file cannot or may not be written, so that the user learns of it before the run."""
    try:
        if path.exists() and not path.is_file():
            raise StartupError(f"{path} is not a plain file; give a file's name")
        if path.exists() and not overwrite:
            raise StartupError(f"{path} exists; choose another name, or add --overwrite")
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise StartupError(f"cannot write {path}: {error.strerror}") from error


class OutputFile:
    """A file that is replaced atomically, so it is never left half written.

    If a write fails, the data go to a new file in the temporary directory, and `path` names that file from then on.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.write_error = ""

    def write(self, data: bytes) -> None:
        try:
            _write_atomically(self.path.resolve(), data)
        except OSError as error:
            self.write_error = f"cannot write {self.path}: {error.strerror}"
            try:
                with tempfile.NamedTemporaryFile(prefix="pd-bench-", suffix=self.path.suffix, delete=False) as spare:
                    spare.write(data)
            except OSError as second:
                raise StartupError(f"{self.write_error}, nor a temporary file: {second.strerror}") from second
            self.path = Path(spare.name)


def _write_atomically(path: Path, data: bytes) -> None:
    temporary = path.with_name(f".pd-bench-{os.getpid()}")
    try:
        temporary.write_bytes(data)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
