"""Prints each result as it comes, and keeps all of them in a JSON file."""

import json
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from benchmarks.report import print_result

Status = Literal["ok", "failed", "skipped"]


@dataclass(frozen=True)
class KernelTime:
    """One kernel's part of a step."""

    name: str
    calls: float
    time_us: float


@dataclass(frozen=True)
class Target:
    """What a measurement should reach, and whether it did."""

    text: str
    met: bool


@dataclass(frozen=True)
class Outcome:
    """What came of a case. The text states the figures for a reader, or says why there are none."""

    text: str
    figures: dict[str, float] = field(default_factory=dict)  # A name ends with its unit.
    targets: tuple[Target, ...] = ()
    kernels: tuple[KernelTime, ...] = ()
    status: Status = "ok"
    traceback: str = ""


class Report:
    """The outcomes of one run. Its file is replaced after each of them, so a run that is killed loses none."""

    def __init__(self, path: Path, header: dict[str, object]) -> None:
        self.outcomes: dict[tuple[str, str], Outcome] = {}  # by group and case
        self._path = path
        self._header = header
        self._rows: dict[tuple[str, str], dict[str, object]] = {}
        self._printed_group = ""
        self._started = time.monotonic()
        path.parent.mkdir(parents=True, exist_ok=True)
        self._save(finished=False)

    def add(self, group: str, case: str, outcome: Outcome) -> None:
        """Saves and prints an outcome. It replaces an earlier one of the same case."""
        self.outcomes[group, case] = outcome
        self._rows[group, case] = {"group": group, "case": case, "ended_at_s": self._elapsed_s(), **asdict(outcome)}
        self._save(finished=False)
        self._print(group, case, outcome)

    def finish(self) -> None:
        """Marks the file as finished, and prints the failures once more."""
        self._save(finished=True)
        print(f"\n{len(self.outcomes)} results in {self._elapsed_s():.0f} s, saved in {self._path}")
        for group, case in self.failures:
            print(f"FAILED: {group}: {case}: {self.outcomes[group, case].text}")

    @property
    def failures(self) -> list[tuple[str, str]]:
        return [key for key, outcome in self.outcomes.items() if outcome.status == "failed"]

    def _elapsed_s(self) -> float:
        return round(time.monotonic() - self._started, 2)

    def _save(self, *, finished: bool) -> None:
        document = self._header | {"finished": finished, "results": list(self._rows.values())}
        temporary = self._path.with_name(f"{self._path.name}.partial")
        temporary.write_text(json.dumps(document))
        temporary.replace(self._path)

    def _print(self, group: str, case: str, outcome: Outcome) -> None:
        if group != self._printed_group:
            print(f"\n{group}")
            self._printed_group = group

        prefix = "" if outcome.status == "ok" else f"{outcome.status.upper()}: "
        verdicts = "".join(f"  [target {each.text}: {'met' if each.met else 'MISSED'}]" for each in outcome.targets)
        print_result(f"  {case}  ", prefix + outcome.text + verdicts)
        for kernel in outcome.kernels:
            print(f"    {kernel.time_us:10,.1f} us in {kernel.calls:5.4g} calls  {kernel.name[:80]}", flush=True)
