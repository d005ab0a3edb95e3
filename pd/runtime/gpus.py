"""Whether to run on GPUs, and which of a host's GPUs each rank takes. This needs no torch."""

import logging
import os
import subprocess
import sys
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple, TypeVar

from pd.config.compatibility import Condition
from pd.config.settings import EngineSettings
from pd.errors import StartupError

HOST_RANKS_VARIABLE = "_PD_SEATS"
"""How many of the host's ranks belong to the nodes before this one, and how many it has in all."""

GPU_DEFAULTS = {"chunk_tokens": 2048, "shared_chunk_tokens": 128, "max_sequences": 256, "draft_tokens": 128}
UNTESTED_CUDA_WARNING = "the cuda back end has never run on a GPU; `make test-gpu` checks it on yours"
PROBE_WAIT_S = 120

_FOR_GPUS = (Condition("matmul", ("vendor",)), Condition("gpu_memory"), Condition("transport", ("ipc",)))
_FOR_THE_CPU = (Condition("backend", ("reference",)), Condition("quantize", ("int8",)), Condition("kernels"))
_DRIVERS = (Path("/dev/nvidiactl"), Path("/dev/kfd"), Path("/dev/dxg"))

Kind = TypeVar("Kind", bound=EngineSettings)

log = logging.getLogger(__name__)


class GpuAssignment(NamedTuple):
    gpu: int
    ranks_on_gpu: int  # the ranks on that GPU


def resolve_device(settings: Kind) -> Kind:
    """The settings with a device chosen, and with that device's defaults. Another device's settings are refused."""
    device = settings.device
    if device == "auto":
        device = "cuda" if _has_gpus() else "cpu"
    if device == "cpu":
        for setting in _FOR_GPUS:
            if setting.holds(settings):
                raise StartupError(f"{setting.as_flag} is for GPUs, and this runs on the cpu")
        return settings.model_copy(update={"device": "cpu"})

    for setting in _FOR_THE_CPU:
        if setting.holds(settings) and settings.device == "auto":
            advice = "leave it out, or add --device cpu to leave them unused"
            raise StartupError(f"{setting.as_flag} is for the cpu, and this host has GPUs; {advice}")
        if setting.holds(settings):
            raise StartupError(f"{setting.as_flag} is not built for --device cuda")
    unset = {name: value for name, value in GPU_DEFAULTS.items() if name not in settings.model_fields_set}
    if settings.speculate == "none":
        unset.pop("draft_tokens", None)  # `pd serve` passes these to its nodes, which refuse it without --speculate.
    return settings.model_copy(update={"device": "cuda"} | unset)


def gpu_assignment_variables(ranks: Sequence[int]) -> list[dict[str, str]]:
    """For a host's nodes, which have this many ranks each, the variable that tells each its place."""
    return [{HOST_RANKS_VARIABLE: f"{before} {sum(ranks)}"} for before in accumulate(ranks[:-1], initial=0)]


def assign_gpu(gpus: int, rank: int, local_ranks: int, host_nodes: int) -> GpuAssignment:
    """The host's ranks go round its GPUs. Nodes that were started by hand all begin at the first."""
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
    """torch takes seconds to import, so it is asked only where there is a driver, and in another process."""
    if not any(driver.exists() for driver in _DRIVERS):
        return False
    command = [sys.executable, "-P", "-c", "import torch; print(torch.cuda.device_count())"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=PROBE_WAIT_S, check=True)
    except subprocess.SubprocessError as error:
        raise StartupError("torch could not count this host's GPUs; mend that, or use --device cpu") from error

    if (count := answer.stdout.split()[-1]) == "0":
        log.warning("this host has a GPU driver, but torch sees no GPU, so pd runs on the cpu")
    return count != "0"
