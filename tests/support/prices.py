"""Makes drafting and restoring free, for tests that need them to happen whatever the machine's speed.

A node drafts tokens, and restores offloaded pages, only where its clock says that this pays. `patch` is monkeypatch's
`setattr`. In a node's own process it is left out, and the change lasts.
"""

from functools import partial

from pd.kv_offload import disk, prefetch
from pd.kv_offload.bandwidth import BandwidthEstimator
from pd.node.features import spec_decode


def replace_attribute(owner, name, value):
    """Sets an attribute, and fails if it does not exist, so that a rename cannot go unnoticed."""
    assert hasattr(owner, name), f"{owner} has no {name}"
    setattr(owner, name, value)


def make_drafting_free(patch=replace_attribute):
    for timed in ("SpecDecoder", "DraftModelDrafter"):
        patch(spec_decode, timed, partial(getattr(spec_decode, timed), now=lambda: 0.0))


def make_restoring_free(patch=replace_attribute):
    patch(BandwidthEstimator, "byte_s", 0.0)
    patch(prefetch, "SHORTEST_WAIT_S", prefetch.LONGEST_WAIT_S)
    patch(disk, "STALL_S", prefetch.LONGEST_WAIT_S)
