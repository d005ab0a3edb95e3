"""The GPU benchmark's processes and its budget, with cases that measure nothing."""

import json
import time
from functools import partial

import psutil
import pytest

from benchmarks.gpu.results import Report
from benchmarks.gpu.runner import Group, run_groups
from tests.benchmarks import planted

pytestmark = pytest.mark.triton


def group(name, *measures, weight=1):
    return Group(name, partial(planted.cases_of, *measures), weight)


@pytest.fixture
def run(tmp_path):
    """Runs groups, and returns their rows from the saved file, which was never marked as finished."""
    path = tmp_path / "results.json"

    def run(*groups, budget_s=200):
        run_groups(groups, Report(path, {}), budget_s)
        saved = json.loads(path.read_text())
        assert saved["finished"] is False
        return saved["results"]

    run(group("the first process waits for the imports"))
    return run


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def statuses(rows):
    return [(row["group"], row["case"], row["status"]) for row in rows]


def test_the_case_after_an_error_runs_in_the_same_process(run):
    before, failed, after = run(group("a", planted.tell_process, planted.raise_error, planted.tell_process))
    assert (failed["status"], failed["text"]) == ("failed", "ValueError: planted")
    assert "in raise_error" in failed["traceback"]
    assert before["figures"]["pid"] == after["figures"]["pid"]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (planted.crash, "its process was ended by signal 15"),
        (planted.hang, "it gave no result in 3 s"),
        (planted.break_context, "RuntimeError: CUDA error: an illegal memory access was encountered"),
    ],
)
def test_the_case_after_a_fatal_one_runs_in_a_new_process(run, fault, reason):
    before, failed, after = run(group("a", planted.tell_process, fault, planted.tell_process), budget_s=30)
    assert (failed["case"], failed["status"], failed["text"]) == ("1", "failed", reason)
    assert before["figures"]["pid"] != after["figures"]["pid"]
    assert not psutil.pid_exists(before["figures"]["pid"])


@pytest.mark.parametrize("fault", [planted.raise_error, planted.crash])
def test_a_failed_set_up_ends_only_its_group(run, fault):
    rows = run(Group("a", partial(planted.failing_set_up, fault), 1), group("b", planted.tell_process))
    assert statuses(rows) == [("a", "set-up", "failed"), ("b", "0", "ok")]


@pytest.mark.parametrize(("preparation", "completed"), [(planted.tell_process, 1), (planted.crash, 0)])
def test_a_new_process_repeats_a_preparation_unless_it_failed(run, preparation, completed):
    rows = run(Group("a", partial(planted.prepared_cases, preparation), 1))
    assert [row["case"] for row in rows] == ["prepare", "crash", "use"]
    assert rows[-1]["figures"] == {"completed": completed}


def test_a_group_that_hangs_leaves_time_for_the_next(run):
    hanging = Group("a", partial(planted.failing_set_up, planted.hang), 1)
    rows = run(hanging, group("b", planted.tell_process, weight=19), budget_s=20)
    assert statuses(rows) == [("a", "set-up", "failed"), ("b", "0", "ok")]
    assert rows[0]["text"].startswith("the group's time ran out")


def test_a_run_ends_with_its_budget_and_names_the_groups_that_it_left_out(run):
    hanging = Group("a", partial(planted.failing_set_up, planted.hang), 1)
    started = time.monotonic()
    rows = run(hanging, group("b", planted.tell_process), budget_s=2)
    assert 2 <= time.monotonic() - started < 10
    assert statuses(rows) == [("a", "set-up", "failed"), ("b", "set-up", "failed")]
    assert rows[1]["text"] == "the budget of 2 s was spent"


def test_what_a_crashed_group_has_started_is_killed(run):
    started, _ = run(group("a", planted.start_child, planted.crash))
    deadline = time.monotonic() + 10
    while is_running(started["figures"]["pid"]):
        assert time.monotonic() < deadline
        time.sleep(0.01)
