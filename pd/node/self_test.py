"""Runs the self-test while a GPU node starts, and reports what it finds."""

import logging
from collections.abc import Callable

import torch

from pd.models.ranks import Ranks
from pd.node.share import Share
from pd.passes import ModelPasses, Passes
from pd.self_test.operations import check_operations
from pd.self_test.probe import Probe

NOT_EXACT = "self-test: %s. Seeded replies may depend on the batch, so this node reports exact: false"

log = logging.getLogger(__name__)


def check_rank(share: Share, passes: ModelPasses, ranks: Ranks, report: Callable[[str], None]) -> bool:
    """Checks this rank's operations on its own device, and returns whether they are exact on every rank.

    All ranks call it at once. It raises StartupError for a wrong result.
    """
    report("running the self-test")
    device = share.device
    differences = check_operations(device, passes, getattr(torch, share.size.dtype), share.limits)
    for difference in differences:
        log.warning(NOT_EXACT, f"on {device.place}, {difference}")
    if ranks.count == 1:
        return not differences

    with device.starting():
        counts = ranks.gather(torch.tensor([[len(differences)]], device=device.place)).flatten().tolist()
    for rank, count in enumerate(counts):
        if count and ranks.rank == 0 and rank != 0:
            log.warning(NOT_EXACT, f"the bits of {count} operations depend on the batch on rank {rank}; see its log")
    return not any(counts)


def check_model(share: Share, passes: Passes, vocabulary: int) -> bool:
    """Runs the probe from rank 0 on all ranks, and returns whether its bits were the same each time."""
    with share.device.starting():
        differences = Probe(passes, share.device, share.size, share.limits, vocabulary).differences()
    for difference in differences:
        log.warning(NOT_EXACT, difference)
    return not differences
