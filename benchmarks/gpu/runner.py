"""Runs each group of cases in a process of its own, within a time budget.

The process announces each case before it starts it, and then sends the outcome. So this side knows which case is to
blame if the process dies or hangs, and starts a new process for the cases after it. A case that raises an error costs
no new process, unless the error has left the CUDA context unusable.
"""

import contextlib
import faulthandler
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

import torch

from benchmarks.gpu.results import Outcome, Report
from wire.process import describe_exit

SET_UP = "set-up"
"""The name under which a failure outside any case is reported."""

CASE_TIMEOUT_SHARE = 0.1
"""A case counts as hung after this share of the whole budget."""

OVERRUN = 2
"""A group may take this multiple of its share of the time that is left, since the shares are only estimates."""

_EXIT_WAIT_S = 5.0


@dataclass(frozen=True)
class Case:
    """One measurement. Its name is unique in its group."""

    name: str
    measure: Callable[[], Outcome]
    is_preparation: bool = False  # True if later cases need its effects. A new process repeats it, unless it failed.
    has_timeout: bool = True  # False if only the group's deadline applies, as for a case that compiles kernels.


@dataclass(frozen=True)
class Group:
    """Cases that share a process. `cases` sets them up and yields them there, so it must be picklable."""

    name: str
    cases: Callable[[], Iterator[Case]]
    weight: float  # its share of the budget, relative to the other groups


@dataclass(frozen=True)
class _Started:
    """The message that precedes a case's outcome."""

    name: str
    is_preparation: bool = False
    has_timeout: bool = False


@dataclass(frozen=True)
class _Finished:
    """The message that no case is left."""


def run_groups(groups: Sequence[Group], report: Report, budget_s: float) -> None:
    """Runs the groups in order, and returns within the budget. The time that a group leaves goes to the later ones."""
    end = time.monotonic() + budget_s
    for index, group in enumerate(groups):
        now = time.monotonic()
        if now >= end:
            report.add(group.name, SET_UP, Outcome(f"the budget of {budget_s:g} s was spent", status="failed"))
            continue

        share = group.weight / sum(later.weight for later in groups[index:])
        deadline = now + (end - now) * min(1, OVERRUN * share)
        _GroupRunner(group, report, deadline, CASE_TIMEOUT_SHARE * budget_s).run()


class _GroupRunner:
    """Starts processes for one group, until its cases are done or its deadline has passed."""

    def __init__(self, group: Group, report: Report, deadline: float, case_timeout_s: float) -> None:
        self._group = group
        self._report = report
        self._deadline = deadline
        self._case_timeout_s = case_timeout_s
        self._done: set[str] = set()  # the cases that a new process leaves out

    def run(self) -> None:
        is_over = False
        while not is_over:
            with _group_process(self._group, frozenset(self._done)) as (process, pipe):
                is_over = self._follow(process, pipe)

    def _follow(self, process: BaseProcess, pipe: Connection) -> bool:
        """Records what one process sends. Returns False if a new process should take over the remaining cases."""
        num_done_before = len(self._done)
        running = _Started(SET_UP)
        while True:
            left_s = self._deadline - time.monotonic()
            timeout_s = min(left_s, self._case_timeout_s) if running.has_timeout else left_s
            if left_s <= 0 or not wait([pipe, process.sentinel], timeout_s):
                is_out_of_time = timeout_s == left_s
                hung = f"it gave no result in {timeout_s:.3g} s"
                self._fail(running, "the group's time ran out, so no later case ran" if is_out_of_time else hung)
                return is_out_of_time

            match _receive(pipe):
                case _Started() as started:
                    running = started
                case Outcome() as outcome:
                    self._record(running, outcome)
                    running = _Started(SET_UP)
                case _Finished():
                    return True
                case None if running.name == SET_UP and len(self._done) > num_done_before:
                    return False  # It has left after a case that broke its CUDA context.
                case None:
                    process.join(_EXIT_WAIT_S)
                    self._fail(running, f"its process {describe_exit(process.exitcode or 0)}")
                    return running.name == SET_UP

    def _fail(self, case: _Started, reason: str) -> None:
        self._record(case, Outcome(reason, status="failed"))

    def _record(self, case: _Started, outcome: Outcome) -> None:
        self._report.add(self._group.name, case.name, outcome)
        if outcome.status == "failed" or not case.is_preparation:
            self._done.add(case.name)


def _receive(pipe: Connection) -> _Started | Outcome | _Finished | None:
    """Returns the next message, or None if the process has ended."""
    try:
        return pipe.recv() if pipe.poll() else None
    except (EOFError, OSError):
        return None


@contextlib.contextmanager
def _group_process(group: Group, done: frozenset[str]) -> Iterator[tuple[BaseProcess, Connection]]:
    """Starts a process for the group's other cases. When the context ends, it is killed with all that it started."""
    # The fork server imports torch once for all groups, and never opens the GPU.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.gpu.groups"])
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_run_cases, args=(group, done, theirs))
    process.start()
    assert process.pid is not None
    try:
        theirs.close()
        yield process, ours
    finally:
        process.kill()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join(_EXIT_WAIT_S)
        ours.close()


def _run_cases(group: Group, done: frozenset[str], pipe: Connection) -> None:
    """Runs in the group's process, and sends the outcome of each case that is not done yet."""
    os.setsid()
    faulthandler.enable()
    try:
        for case in group.cases():
            if case.name in done:
                continue
            pipe.send(_Started(case.name, case.is_preparation, case.has_timeout))
            try:
                outcome = case.measure()
            except Exception as error:
                outcome = _failure(error)
            context_error = _cuda_context_error()
            pipe.send(_failure(context_error) if context_error and outcome.status != "failed" else outcome)
            if context_error:
                os._exit(1)
    except Exception as error:
        pipe.send(_failure(error))
    pipe.send(_Finished())


def _cuda_context_error() -> RuntimeError | None:
    """Waits for the GPU, and returns the error with which later cases in this process would fail."""
    try:
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda.synchronize()
            torch.rand(1, device="cuda")  # A graph capture that failed can leave the generator unusable.
    except RuntimeError as error:
        return error
    return None


def _failure(error: Exception) -> Outcome:
    first_line = str(error).strip().partition("\n")[0]
    details = "".join(traceback.format_exception(error))
    return Outcome(f"{type(error).__name__}: {first_line}", status="failed", traceback=details)
