"""Fits compression to a node."""

from functools import partial

from pd.compression.front import CompressingRole, CompressionConfig
from pd.compression.scorer import OBSERVATION_WINDOW, TokenImportanceScorer
from pd.errors import StartupError
from pd.models.layers.attention import AttentionConfig
from pd.node.assembly import EngineBuilder
from pd.node.companion import AuxiliaryModel

POOL_TOKENS = 16_384
"""The scorer's prefix cache."""


def install_compression(assembly: EngineBuilder) -> None:
    """A decode node may share these settings with prefill nodes, and has no part in it."""
    settings = assembly.settings
    above, model = settings.compress_above, settings.compress_model
    if above is None or model is None or assembly.role != "prefill":
        return

    scorer = load_scorer(assembly, model)
    compressor = CompressionConfig(
        read=scorer.score,
        vocabulary=scorer.config.vocab_size,
        above=above,
        keep=settings.compress_keep,
        max_questions=assembly.worker.limits.requests,
        cores=assembly.worker.cores,
        events=assembly.events,
    )
    assembly.additions.fronts.append(partial(CompressingRole, compressor))
    assembly.additions.capabilities.add("prompt_compression")
    assembly.additions.compress_above = above


def load_scorer(assembly: EngineBuilder, model: str) -> TokenImportanceScorer:
    # A pass has a row for each sequence beside its chunk, so the observers fit however small that is.
    companion = AuxiliaryModel(assembly, "--compress-model", model, POOL_TOKENS, sequences=OBSERVATION_WINDOW)
    assert isinstance(companion.config, AttentionConfig)
    scorer = TokenImportanceScorer(companion, companion.config, assembly.settings.chunk_tokens)
    try:
        scorer.warm_up()
    except FloatingPointError as error:
        raise StartupError(f"--compress-model: {error}; its weights are damaged") from error
    return scorer
