"""The software and hardware of the machine that sends the requests.

The saved results. Every later release must open them: add only fields with defaults, and change none.

Files to write: checked before the run, and never left half written.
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

from pd.bench.search import RateSearch
from pd.bench.slo import SLO, Miss
from pd.errors import StartupError


def versions() -> dict[str, str]:
    return {"pd": version("pd-serve"), "python": platform.python_version(), "aiohttp": version("aiohttp")}


def hardware() -> dict[str, str | int]:
    processors = _values(Path("/proc/cpuinfo"), "model name")
    gpus = [name for path in Path("/proc/driver/nvidia/gpus").glob("*/information") for name in _values(path, "Model")]
    return {
        "system": platform.platform(),
        "processor": processors[0] if processors else platform.machine(),
        "logical_cpus": psutil.cpu_count() or 0,
        "memory_bytes": psutil.virtual_memory().total,
        "gpus": ", ".join(gpus),
    }


def _values(path: Path, name: str) -> list[str]:
    with contextlib.suppress(OSError):
        return re.findall(rf"^{name}\s*:\s*(.+)", path.read_text(), re.MULTILINE)
    return []


FORMAT = "pd-bench"
VERSION = 1
MAX_RESULTS_BYTES = 16 * 2**30

Status = Literal["ok", "short", "error", "cancelled"]


@dataclass(frozen=True)
class RequestRecord:
    """One request. `due_s` counts from the trial's start, and the other times from `due_s`."""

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
    """With neither, a trace's requests arrive at its own times."""

    rate: float | None = None
    concurrency: int | None = None

    def __str__(self) -> str:
        if self.concurrency:
            return f"concurrency {self.concurrency}"
        return f"{self.rate:.4g} requests/s" if self.rate else "the trace's times"


@dataclass
class Trial:
    load: OfferedLoad
    round: int
    planned: int
    outcome: Literal["passed", "failed", "stopped", "interrupted"] = "interrupted"
    duration_s: float = 0
    requests: list[RequestRecord] = field(default_factory=list)
    aftermath: Literal["quiet", "busy", "gone"] = "quiet"


@dataclass
class ServerResults:
    label: str
    url: str
    model: str
    software: str
    prompts: str
    ignore_eos: bool
    trials: list[Trial] = field(default_factory=list)

    @property
    def is_gone(self) -> bool:
        return any(trial.aftermath == "gone" for trial in self.trials)

    def rate_search(self, number: int) -> RateSearch:
        """Where this round's search stands."""
        ended = (trial for trial in self.trials if trial.round == number and trial.outcome != "interrupted")
        return RateSearch.of((trial.load.rate, trial.outcome == "passed") for trial in ended if trial.load.rate)

    def rate_searches(self) -> list[RateSearch]:
        return [self.rate_search(number) for number in sorted({trial.round for trial in self.trials})]


@dataclass
class BenchResults:
    command: list[str]
    started: str
    versions: dict[str, str]
    hardware: dict[str, str | int]
    workload: dict[str, str | int]
    targets: SLO
    is_search: bool
    is_complete: bool = False
    servers: list[ServerResults] = field(default_factory=list)


_ADAPTER = TypeAdapter(BenchResults)


def encode(results: BenchResults) -> bytes:
    document = {"format": FORMAT, "version": VERSION} | _ADAPTER.dump_python(results)
    return json.dumps(document, separators=(",", ":")).encode() + b"\n"


def read_results(path: Path) -> BenchResults:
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
    """Runs of one workload, as if they had been one run."""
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
    """A long run's results outgrow the bound on files that people edit."""
    try:
        if not stat.S_ISREG((found := path.stat()).st_mode) or found.st_size > MAX_RESULTS_BYTES:
            raise StartupError(f"{path} is not a plain file of at most {MAX_RESULTS_BYTES >> 30} GiB")
        return json.loads(path.read_bytes())
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from error


def check_output(path: Path, *, overwrite: bool) -> None:
    try:
        if path.exists() and not path.is_file():
            raise StartupError(f"{path} is not a plain file; give a file's name")
        if path.exists() and not overwrite:
            raise StartupError(f"{path} exists; choose another name, or add --overwrite")
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise StartupError(f"cannot write {path}: {error.strerror}") from error


class OutputFile:
    """If the file cannot be written after all, one in the temporary folder takes its place."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.trouble = ""

    def write(self, data: bytes) -> None:
        try:
            _replace(self.path.resolve(), data)
        except OSError as error:
            self.trouble = f"cannot write {self.path}: {error.strerror}"
            try:
                with tempfile.NamedTemporaryFile(prefix="pd-bench-", suffix=self.path.suffix, delete=False) as spare:
                    spare.write(data)
            except OSError as second:
                raise StartupError(f"{self.trouble}, nor a temporary file: {second.strerror}") from second
            self.path = Path(spare.name)


def _replace(path: Path, data: bytes) -> None:
    draft = path.with_name(f".pd-bench-{os.getpid()}")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
