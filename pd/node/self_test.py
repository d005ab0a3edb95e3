"""Runs the self-test while a GPU node starts, and reports what it finds."""

import logging
from collections.abc import Callable

import torch

from pd.models.parallel import TPGroup
from pd.self_test.operations import check_operations
from pd.self_test.probe import BatchInvarianceProbe
from pd.worker.executor import Executor, LocalExecutor
from pd.worker.worker import Worker

NOT_EXACT = "self-test: %s. Seeded replies may depend on the batch, so this node reports exact: false"

log = logging.getLogger(__name__)


def check_rank(share: Worker, passes: LocalExecutor, ranks: TPGroup, report: Callable[[str], None]) -> bool:
    """Checks this rank's operations on its own device, and returns whether they are exact on every rank.

    All ranks call it at once. It raises StartupError for a wrong result.
    """
    report("running the self-test")
    device = share.device
    differences = check_operations(device, passes, getattr(torch, share.plan.dtype), share.limits)
    for difference in differences:
        log.warning(NOT_EXACT, f"on {device.torch_device}, {difference}")
    if ranks.size == 1:
        return not differences

    with device.startup_errors():
        counts = ranks.all_gather(torch.tensor([[len(differences)]], device=device.torch_device)).flatten().tolist()
    for rank, count in enumerate(counts):
        if count and ranks.rank == 0 and rank != 0:
            log.warning(NOT_EXACT, f"the bits of {count} operations depend on the batch on rank {rank}; see its log")
    return not any(counts)


def check_model(share: Worker, passes: Executor, vocabulary: int) -> bool:
    """Runs the probe from rank 0 on all ranks, and returns whether its bits were the same each time."""
    with share.device.startup_errors():
        differences = BatchInvarianceProbe(passes, share.device, share.plan, share.limits, vocabulary).differences()
    for difference in differences:
        log.warning(NOT_EXACT, difference)
    return not differences
