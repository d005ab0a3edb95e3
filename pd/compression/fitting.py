"""Fits compression to a node."""

from functools import partial

from pd.compression.front import CompressingFront, Compressor
from pd.compression.scorer import OBSERVERS, Scorer
from pd.errors import StartupError
from pd.models.layers.attention import AttentionConfig
from pd.node.assembly import Assembly
from pd.node.companion import Companion

POOL_TOKENS = 16_384
"""The scorer's prefix cache."""


def fit_compression(assembly: Assembly) -> None:
    """A decode node may share these settings with prefill nodes, and has no part in it."""
    settings = assembly.settings
    above, model = settings.compress_above, settings.compress_model
    if above is None or model is None or assembly.role != "prefill":
        return

    scorer = load_scorer(assembly, model)
    compressor = Compressor(
        read=scorer.read,
        vocabulary=scorer.config.vocab_size,
        above=above,
        keep=settings.compress_keep,
        max_questions=assembly.share.limits.requests,
        cores=assembly.share.cores,
        events=assembly.events,
    )
    assembly.additions.fronts.append(partial(CompressingFront, compressor))
    assembly.additions.capabilities.add("prompt_compression")
    assembly.additions.compress_above = above


def load_scorer(assembly: Assembly, model: str) -> Scorer:
    # A pass has a row for each sequence beside its chunk, so the observers fit however small that is.
    companion = Companion(assembly, "--compress-model", model, POOL_TOKENS, sequences=OBSERVERS)
    assert isinstance(companion.config, AttentionConfig)
    scorer = Scorer(companion, companion.config, assembly.settings.chunk_tokens)
    try:
        scorer.warm_up()
    except FloatingPointError as error:
        raise StartupError(f"--compress-model: {error}; its weights are damaged") from error
    return scorer
