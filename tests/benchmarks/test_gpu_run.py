"""One whole run of the GPU benchmark at tiny sizes under Triton's interpreter, with two failing cases planted in it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.benchmarks.planted import PLANTED_GROUP

pytestmark = [pytest.mark.triton, pytest.mark.timeout(1300)]

HERE = Path(__file__).parent
STEP_CASES = ("prefill of 4", "decode of 1", "decode of 2")
MIXERS = {"dense": "paged_attention", "moe": "fused_moe", "deltanet": "gated_delta_rule", "mla": "dense_mla_attention"}


class Run:
    def __init__(self, directory, cache):
        output = directory / "results.json"
        self.temporary = directory / "tmp"
        self.temporary.mkdir()
        command = [sys.executable, "-m", "tests.benchmarks.planted", "--tiny", "--budget", "1200"]
        command += ["--output", output, "--cache-dir", cache]
        variables = {"TRITON_INTERPRET": "1", "PYTHONPATH": str(HERE / "hooks"), "TMPDIR": str(self.temporary)}
        self.process = subprocess.run(
            command, cwd=HERE.parents[1], env=os.environ | variables, stdout=subprocess.PIPE, text=True, check=False
        )
        self.saved = json.loads(output.read_text())

    def rows(self, group):
        return {row["case"]: row for row in self.saved["results"] if row["group"] == group}

    def figures(self, group, prefix):
        return next(row["figures"] for case, row in self.rows(group).items() if case.startswith(prefix))


@pytest.fixture(scope="module")
def run(tmp_path_factory, cache):
    return Run(tmp_path_factory.mktemp("bench"), cache)


def test_only_the_planted_cases_fail_and_the_run_finishes(run):
    others = [(row["group"], row["case"], row["status"]) for row in run.saved["results"] if row["status"] != "ok"]
    assert others == [
        (PLANTED_GROUP, "planted error", "failed"),
        (PLANTED_GROUP, "planted crash", "failed"),
        ("transfer", "ipc, 0.00195 MiB in 2 scattered pages", "skipped"),
    ]
    assert (run.saved["finished"], run.process.returncode) == (True, 1)
    assert run.saved["machine"]["device"] == "Triton's interpreter"
    assert f"FAILED: {PLANTED_GROUP}: planted error: ValueError: planted" in run.process.stdout
    assert not list(run.temporary.glob("pd-bench-gpu-*"))


def test_every_result_is_printed_and_has_positive_figures(run):
    for row in run.saved["results"]:
        assert row["text"] in run.process.stdout
        may_be_zero = ("exact",) if "linear(" in row["case"] else ("exact", "flop")  # A norm has no matmul arithmetic.
        assert all(value > 0 for name, value in row["figures"].items() if name not in may_be_zero), row


@pytest.mark.parametrize("shape", MIXERS)
@pytest.mark.parametrize("workload", ["decode 1x2", "decode 2x2", "decode 1x20", "prefill 1x4"])
def test_operations_stand_beside_their_roofline_and_torch(run, shape, workload):
    group = f"{shape} operations"
    mixer = run.figures(group, f"{workload}: {MIXERS[shape]}(")
    assert {"time_us", "roofline_us"} <= set(mixer)
    assert ("torch_us" in mixer) == MIXERS[shape].endswith("attention")
    assert "torch_us" in run.figures(group, f"{workload}: linear(")
    assert "time_us" in run.figures(group, "sample 2x272, top-p")


def test_a_roofline_comes_from_the_limits_that_its_group_measured(run):
    mixer = run.figures("dense operations", "prefill 1x4: paged_attention(")
    limits = run.figures("dense operations", "limits")
    bounds_us = mixer["bytes"] / limits["gb_per_s"] / 1e3, mixer["flop"] / limits["tflop_per_s"] / 1e6
    assert mixer["roofline_us"] == pytest.approx(max(bounds_us))


@pytest.mark.parametrize("group", [*(f"{shape} steps" for shape in MIXERS), "dense steps, vendor matmul"])
def test_each_step_has_a_rate_and_its_top_kernels(run, group):
    rows = run.rows(group)
    assert rows["self-test"]["figures"]["exact"] == ("vendor" not in group)
    for case, tokens in zip(STEP_CASES, (4, 1, 2), strict=True):
        figures = rows[case]["figures"]
        assert figures["tokens_per_s"] == pytest.approx(1e3 * tokens / figures["step_ms"])
        times_us = [kernel["time_us"] for kernel in rows[f"{case}, top kernels"]["kernels"]]
        assert len(times_us) == 8
        assert times_us == sorted(times_us, reverse=True)


def test_the_dense_steps_are_compared_with_the_vendors(run):
    for case in STEP_CASES:
        exact, vendor = (run.figures(group, case)["step_ms"] for group in ("dense steps", "dense steps, vendor matmul"))
        assert run.figures("dense steps against vendor", case) == {"ratio": pytest.approx(exact / vendor)}


def test_a_cluster_and_the_kv_copy_are_measured(run):
    assert "ttft_ms" in run.figures("dense cluster", "TTFT of 4 tokens")
    assert {"tokens_per_s", "ttft_ms", "tpot_ms"} <= set(run.figures("dense cluster", "2 at once"))
    assert set(run.figures("transfer", "one process")) == {"time_ms", "plain_copy_ms"}
