"""Fits residency to a node. Prompts are read with all their pages, so a prefill node has no part in it."""

from pd.models.layers.attention import AttentionConfig
from pd.node.builder import EngineBuilder
from pd.sparse_kv.policy import SparseKVLimits, SparseKVPolicy
from pd.sparse_kv.scoring import PageScorer

SWAP_OUT_BYTES_PER_STEP = 32 * 2**20
"""For each sequence. The copies hold up the node's event loop."""

FEWEST_PARKED_A_STEP = 8

EVENTS = ("scorings", "failures", "parked", "not_parked", "recalled", "lost")


def install_sparse_kv(assembly: EngineBuilder) -> None:
    tokens, config, share, parking = (
        assembly.settings.resident_tokens,
        assembly.config,
        assembly.worker,
        assembly.swap_space,
    )
    if tokens is None or assembly.role != "decode":
        return

    layout = share.plan.layout
    assert isinstance(config, AttentionConfig)
    assert parking is not None

    scorer = PageScorer(config, assembly.local_executor, share.device, share.limits.tokens)
    bounds = SparseKVLimits(
        tokens // layout.page_tokens, max(FEWEST_PARKED_A_STEP, SWAP_OUT_BYTES_PER_STEP // layout.page_bytes)
    )
    assembly.hooks.append(SparseKVPolicy(assembly.scheduler.pool, parking, scorer, bounds, assembly.events))
    assembly.events.update({f"residency_{name}": 0 for name in EVENTS})
    assembly.additions.capabilities.add("bounded_residency")
