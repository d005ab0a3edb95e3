"""Fits residency to a node. Prompts are read with all their pages, so a prefill node has no part in it."""

from pd.models.layers.attention import AttentionConfig
from pd.node.assembly import Assembly
from pd.residency.scorer import Scorer
from pd.residency.warden import Bounds, Warden

PARKED_BYTES_A_STEP = 32 * 2**20
"""For each sequence. The copies hold up the node's event loop."""

FEWEST_PARKED_A_STEP = 8

EVENTS = ("scorings", "failures", "parked", "not_parked", "recalled", "lost")


def fit_residency(assembly: Assembly) -> None:
    tokens, config, share, parking = assembly.settings.resident_tokens, assembly.config, assembly.share, assembly.tiers
    if tokens is None or assembly.role != "decode":
        return

    layout = share.size.layout
    assert isinstance(config, AttentionConfig)
    assert parking is not None

    scorer = Scorer(config, assembly.own_passes, share.device, share.limits.rows)
    bounds = Bounds(tokens // layout.page_tokens, max(FEWEST_PARKED_A_STEP, PARKED_BYTES_A_STEP // layout.page_bytes))
    assembly.aids.append(Warden(assembly.scheduler.pool, parking, scorer, bounds, assembly.events))
    assembly.events.update({f"residency_{name}": 0 for name in EVENTS})
    assembly.additions.capabilities.add("bounded_residency")
