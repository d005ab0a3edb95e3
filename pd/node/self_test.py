"""Runs the self-test while a GPU node starts, and reports what it finds."""

import logging
from collections.abc import Callable

import torch

from pd.self_test.operations import check_operations
from pd.self_test.probe import BatchInvarianceProbe
from pd.worker.executor import Executor
from pd.worker.worker import Worker

NOT_EXACT = "self-test: %s. Seeded replies may depend on the batch, so this node reports exact: false"

log = logging.getLogger(__name__)


def check_rank(worker: Worker, report: Callable[[str], None]) -> bool:
    """Checks this rank's operations on its own device, and returns whether they are batch-invariant on every rank.

    All ranks call it at once. It raises StartupError for a wrong result.
    """
    report("running the self-test")
    device = worker.device
    tp = worker.tp
    differences = check_operations(device, worker.executor, getattr(torch, worker.plan.dtype), worker.limits)
    for difference in differences:
        log.warning(NOT_EXACT, f"on {device.torch_device}, {difference}")
    if tp.size == 1:
        return not differences

    with device.startup_errors():
        counts = tp.all_gather(torch.tensor([[len(differences)]], device=device.torch_device)).flatten().tolist()
    for rank, count in enumerate(counts):
        if count and tp.rank == 0 and rank != 0:
            log.warning(NOT_EXACT, f"the bits of {count} operations depend on the batch on rank {rank}; see its log")
    return not any(counts)


def check_model(worker: Worker, executor: Executor) -> bool:
    """Runs one prompt through the whole model in several batches, and returns whether its bits were always the same.

    Only rank 0 calls it, with the executor that runs a pass on all ranks.
    """
    with worker.device.startup_errors():
        probe = BatchInvarianceProbe(executor, worker.device, worker.plan, worker.limits, worker.config.vocab_size)
        differences = probe.differences()
    for difference in differences:
        log.warning(NOT_EXACT, difference)
    return not differences
