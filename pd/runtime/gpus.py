"""Decides whether to run on GPUs, and which of a host's GPUs each rank takes. It imports no torch."""

import logging
import os
import subprocess
import sys
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple, TypeVar

from pd.config.compatibility import conditions_of, gpu_defaults
from pd.config.rules import CpuOnly, GpuOnly
from pd.config.settings import EngineSettings
from pd.errors import StartupError

HOST_RANKS_VARIABLE = "_PD_HOST_RANKS"
"""Holds two numbers: how many of the host's ranks belong to the nodes before this one, and the host's total."""

UNTESTED_CUDA_WARNING = "the cuda backend has never run on a GPU; `make test-gpu` checks it on yours"
PROBE_WAIT_S = 120

_DRIVERS = (Path("/dev/nvidiactl"), Path("/dev/kfd"), Path("/dev/dxg"))

SettingsT = TypeVar("SettingsT", bound=EngineSettings)

log = logging.getLogger(__name__)


class GpuAssignment(NamedTuple):
    """The GPU that a rank runs on."""

    gpu: int
    ranks_on_gpu: int  # including this one


def resolve_device(settings: SettingsT) -> SettingsT:
    """Returns the settings with `--device auto` decided, and with that device's defaults.

    Raises StartupError for a setting that only the other device has.
    """
    device = settings.device
    if device == "auto":
        device = "cuda" if _has_gpus() else "cpu"
    if device == "cpu":
        for condition in conditions_of(GpuOnly):
            if condition.holds(settings):
                raise StartupError(f"{condition.as_flag} is for GPUs, and this runs on the cpu")
        return settings.model_copy(update={"device": "cpu"})

    for condition in conditions_of(CpuOnly):
        if condition.holds(settings) and settings.device == "auto":
            advice = "leave it out, or add --device cpu to leave them unused"
            raise StartupError(f"{condition.as_flag} is for the cpu, and this host has GPUs; {advice}")
        if condition.holds(settings):
            raise StartupError(f"{condition.as_flag} is not built for --device cuda")
    defaults = {name: value for name, value in gpu_defaults().items() if name not in settings.model_fields_set}
    if settings.speculate == "none":
        defaults.pop("draft_tokens", None)  # `pd serve` passes these to its nodes, which refuse it without --speculate.
    return settings.model_copy(update={"device": "cuda"} | defaults)


def gpu_assignment_variables(ranks: Sequence[int]) -> list[dict[str, str]]:
    """Returns the variables from which each of a host's nodes finds its GPUs, given each node's number of ranks."""
    return [{HOST_RANKS_VARIABLE: f"{before} {sum(ranks)}"} for before in accumulate(ranks[:-1], initial=0)]


def assign_gpu(gpus: int, rank: int, local_ranks: int, host_nodes: int) -> GpuAssignment:
    """Picks a rank's GPU, round-robin over all of the host's ranks.

    Nodes that were started by hand know nothing of each other, so each begins at GPU 0.
    """
    if local_ranks > gpus:
        raise StartupError(
            f"a node has {local_ranks} ranks on this host, each needs a GPU of its own, and it sees {gpus}"
        )
    if HOST_RANKS_VARIABLE not in os.environ:
        return GpuAssignment(rank % local_ranks, host_nodes)
    before, total = map(int, os.environ[HOST_RANKS_VARIABLE].split())
    gpu = (before + rank % local_ranks) % gpus
    return GpuAssignment(gpu, len(range(gpu, total, gpus)))


def _has_gpus() -> bool:
    """True if torch sees a GPU.

    torch takes seconds to import, so it is asked only where there is a driver, and in another process.
    """
    if not any(driver.exists() for driver in _DRIVERS):
        return False
    command = [sys.executable, "-P", "-c", "import torch; print(torch.cuda.device_count())"]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=PROBE_WAIT_S, check=True)
    except subprocess.SubprocessError as error:
        raise StartupError("torch could not count this host's GPUs; fix that, or use --device cpu") from error

    count = result.stdout.split()[-1]
    if count == "0":
        log.warning("this host has a GPU driver, but torch sees no GPU, so pd runs on the cpu")
    return count != "0"
