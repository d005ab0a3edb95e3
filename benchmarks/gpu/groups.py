"""Lists the groups of a run, most important first, so that a slow machine loses the least important ones.

A weight is a guess at the group's seconds. The groups that read one checkpoint are adjacent, since only one is kept.
"""

import re
from functools import partial

from benchmarks.gpu.operations import compilation_cases, operation_cases
from benchmarks.gpu.runner import Group
from benchmarks.gpu.serving import cluster_cases
from benchmarks.gpu.shapes import Run
from benchmarks.gpu.steps import step_cases
from benchmarks.gpu.transfer import transfer_cases

DENSE_STEPS = "dense steps"
VENDOR_STEPS = "dense steps, vendor matmul"


def list_groups(run: Run, only: re.Pattern[str]) -> list[Group]:
    """Returns the groups whose names match. If they use several shapes, a group that compiles for all comes first."""
    dense, *others = run.sizes.shapes
    groups = [
        Group(DENSE_STEPS, partial(step_cases, run, dense, "exact"), 80),
        *(Group(f"{shape.name} operations", partial(operation_cases, run, shape), 20) for shape in run.sizes.shapes),
        Group(VENDOR_STEPS, partial(step_cases, run, dense, "vendor"), 45),
        Group("dense cluster", partial(cluster_cases, run, dense), 65),
        Group("transfer", partial(transfer_cases, run), 15),
        *(Group(f"{shape.name} steps", partial(step_cases, run, shape, "exact"), 40) for shape in others),
    ]
    groups = [group for group in groups if only.search(group.name)]
    shapes = [shape for shape in run.sizes.shapes if any(group.name.startswith(shape.name) for group in groups)]
    if len(shapes) > 1:
        groups.insert(0, Group("compilation", partial(compilation_cases, run, shapes), 55))
    return groups
