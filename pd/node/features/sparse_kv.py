"""Installs sparse KV (--resident-tokens). Prefill always attends to every page, so only a decode node has it."""

from pd.config.capabilities import SPARSE_KV
from pd.models.layers.attention import AttentionConfig
from pd.node.builder import EngineBuilder
from pd.sparse_kv.policy import SparseKVLimits, SparseKVPolicy
from pd.sparse_kv.scoring import PageScorer

SWAP_OUT_BYTES_PER_STEP = 32 * 2**20
"""The most that one sequence swaps out in a step, unless the minimum below is more. The copies block the event loop."""

MIN_SWAP_OUT_PAGES_PER_STEP = 8

EVENTS = ("scorings", "failures", "parked", "not_parked", "recalled", "lost")


def install_sparse_kv(builder: EngineBuilder) -> None:
    """Adds the step hook that keeps only each sequence's most important pages in the pool, and swaps out the rest."""
    resident_tokens = builder.settings.resident_tokens
    if resident_tokens is None or builder.role != "decode":
        return

    worker = builder.worker
    assert isinstance(worker.config, AttentionConfig)
    assert builder.swap_space is not None

    layout = worker.plan.layout
    swap_out_pages = max(MIN_SWAP_OUT_PAGES_PER_STEP, SWAP_OUT_BYTES_PER_STEP // layout.page_bytes)
    limits = SparseKVLimits(resident_tokens // layout.page_tokens, swap_out_pages)
    scorer = PageScorer(worker.config, worker.executor, worker.device, worker.limits.tokens)
    builder.hooks.append(SparseKVPolicy(builder.scheduler.pool, builder.swap_space, scorer, limits, builder.events))
    builder.events.update({f"residency_{name}": 0 for name in EVENTS})
    builder.capabilities.add(SPARSE_KV)
