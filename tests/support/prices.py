"""A node guesses, and restores pages, only where its clock says that this pays. A test that needs either makes it free.

`patch` is monkeypatch's `setattr`, or the built-in one in a node's own process.
"""

from functools import partial

from pd.kv_offload import disk
from pd.kv_offload import prefetch as gate
from pd.kv_offload.bandwidth import BandwidthEstimator
from pd.node.features import spec_decode as fitting


def make_drafting_free(patch=setattr):
    for timed in ("Speculator", "SmallModel"):
        patch(fitting, timed, partial(getattr(fitting, timed), now=lambda: 0.0))


def make_restoring_free(patch=setattr):
    patch(BandwidthEstimator, "byte_s", 0.0)
    patch(gate, "SHORTEST_WAIT_S", gate.LONGEST_WAIT_S)
    patch(disk, "STALL_S", gate.LONGEST_WAIT_S)
