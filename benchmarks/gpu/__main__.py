"""Measures operations, steps and a cluster on one GPU, and saves the results as JSON."""

import argparse
import math
import re
import signal
import sys
import tempfile
from pathlib import Path

import torch
import triton

from benchmarks.gpu.groups import DENSE_STEPS, VENDOR_STEPS, list_groups
from benchmarks.gpu.results import Report
from benchmarks.gpu.runner import run_groups
from benchmarks.gpu.shapes import REAL, TINY, Run
from benchmarks.gpu.steps import compare_with_vendor
from benchmarks.gpu.timing import IS_INTERPRETED
from pd.errors import StartupError
from pd.files import cache_directory
from pd.runtime.resources import usable_cores

BUDGET_S = 450.0
"""This leaves half a minute of eight for the imports before the run, and for deleting a checkpoint after it."""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("bench-gpu.json"), help="default: %(default)s")
    parser.add_argument("--budget", type=float, default=BUDGET_S, metavar="SECONDS", help="default: %(default)g")
    parser.add_argument("--only", default="", metavar="REGEX", help="run only the groups whose names match")
    parser.add_argument("--tuning-budget", type=float, default=0, metavar="SECONDS", help="for each node; default: 0")
    parser.add_argument("--tiny", action="store_true", help="use tiny sizes, whose figures mean nothing")
    parser.add_argument("--cache-dir", type=Path, help="for compiled kernels; default: pd's cache directory")
    arguments = parser.parse_args()

    if not 0 < arguments.budget < math.inf:
        parser.error(f"--budget is {arguments.budget:g}, and must be a positive number of seconds")
    if not 0 <= arguments.tuning_budget < arguments.budget:
        parser.error(f"--tuning-budget is {arguments.tuning_budget:g}, and must be from 0 to less than --budget")
    if IS_INTERPRETED and not arguments.tiny:
        parser.error("Triton's interpreter is too slow for the real sizes; add --tiny, or unset TRITON_INTERPRET")
    try:
        arguments.only = re.compile(arguments.only)
        arguments.cache_dir = cache_directory(arguments.cache_dir)
    except re.error as error:
        parser.error(f"--only is no regular expression: {error}")
    except StartupError as error:
        parser.error(str(error))
    return arguments


def describe_machine() -> dict[str, object]:
    if not IS_INTERPRETED and not torch.cuda.is_available():
        raise SystemExit(f"this benchmark needs a GPU, and torch {torch.__version__} sees none")
    device = "Triton's interpreter" if IS_INTERPRETED else torch.cuda.get_device_name(0)
    return {"device": device, "torch": torch.__version__, "triton": triton.__version__, "cores": usable_cores()}


def main() -> int:
    """Returns 1 if a case failed or found no time. A missed target is no failure."""
    arguments = parse_arguments()
    machine = describe_machine()
    sizes = TINY if arguments.tiny else REAL
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The running group and the checkpoint must not stay.

    with tempfile.TemporaryDirectory(prefix="pd-bench-gpu-") as directory:
        run = Run(sizes, arguments.cache_dir, Path(directory), arguments.tuning_budget)
        groups = list_groups(run, arguments.only)
        if not groups:
            names = "; ".join(group.name for group in list_groups(run, re.compile(""))[1:])
            raise SystemExit(f"--only matches none of the groups, which are: {names}")

        print(f"{machine['device']}; random weights in bfloat16; a budget of {arguments.budget:g} s", flush=True)
        shapes = {shape.name: shape.fields for shape in sizes.shapes}
        budgets = {"budget_s": arguments.budget, "tuning_budget_s": arguments.tuning_budget}
        report = Report(arguments.output, {"machine": machine, **budgets, "shapes": shapes})
        run_groups(groups, report, arguments.budget)

    compare_with_vendor(report, DENSE_STEPS, VENDOR_STEPS)
    report.finish()
    return 1 if report.failures else 0


if __name__ == "__main__":
    sys.exit(main())
