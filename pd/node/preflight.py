"""Checks the settings against the models' configs and tokenizers, before any weights are downloaded or loaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pd.checkpoint.files import ModelFiles
from pd.checkpoint.tokenizer import load_tokenizer
from pd.compression.selection import WINDOW_TOKENS
from pd.config.settings import EngineSettings
from pd.errors import StartupError
from pd.kv_offload.disk import on_disk
from pd.models.base import ModelConfig
from pd.models.layers.attention import AttentionConfig
from pd.models.registry import parse_config
from wire.kv.layout import Layout


def check_features(
    role: str, settings: EngineSettings, files: ModelFiles, config: ModelConfig, layout: Layout, cache: Path
) -> None:
    """Raises StartupError if a node of this role cannot run a feature that the settings turn on."""
    if settings.offload:
        _check_offload(settings, max(layout.page_bytes, layout.state_bytes))

    if role == "decode" and settings.resident_tokens is not None and not isinstance(config, AttentionConfig):
        raise StartupError(f"--resident-tokens scores plain keys, and {config.model_type} has latent attention")

    if role == "decode" and settings.draft_model is not None:
        with blamed_on("--draft-model"):
            _check_auxiliary_model(ModelFiles(settings.draft_model, cache), files)

    if role == "prefill" and settings.compress_model is not None:
        with blamed_on("--compress-model"):
            _check_scorer(ModelFiles(settings.compress_model, cache), files)


@contextmanager
def blamed_on(flag: str) -> Iterator[None]:
    """Puts the flag's name before the text of any StartupError that the body raises."""
    try:
        yield
    except StartupError as error:
        raise StartupError(f"{flag}: {error}") from error


def _check_offload(settings: EngineSettings, largest_bytes: int) -> None:
    """Checks that the last tier can hold one page or one recurrent state, whichever is larger."""
    flag = "--offload-disk-gib" if settings.offload_disk_gib else "--offload-host-gib"
    gib = settings.offload_disk_gib or settings.offload_host_gib
    if gib * 2**30 < on_disk(largest_bytes):
        raise StartupError(f"{flag} leaves no room for a page or state of {largest_bytes:,} bytes; raise it")


def _check_scorer(scorer: ModelFiles, served: ModelFiles) -> None:
    config = _check_auxiliary_model(scorer, served)
    if not isinstance(config, AttentionConfig):
        raise StartupError(f"{scorer.model} has latent attention, and scoring by that is not built")
    if config.context < WINDOW_TOKENS:
        needs = f"a scorer needs {WINDOW_TOKENS:,}"
        raise StartupError(f"{scorer.model} has a context of {config.context} tokens, and {needs}")


def _check_auxiliary_model(second: ModelFiles, served: ModelFiles) -> ModelConfig:
    """Returns a second model's config. It must share the served model's vocabulary, and have no recurrent state."""
    config = parse_config(second.config())
    if any(plane.per == "sequence" for plane in config.planes("float32")):
        raise StartupError(f"{second.model} has recurrent state, and that is not built for a second model")

    theirs = _vocabulary(second)
    ours = _vocabulary(served)
    if theirs != ours:
        first = min(id for id in theirs.keys() | ours.keys() if theirs.get(id) != ours.get(id))
        where = f"token {first} is {theirs.get(first)!r:.40} there, and {ours.get(first)!r:.40} here"
        raise StartupError(f"{second.model} has another vocabulary than {served.model}: {where}")
    return config


def _vocabulary(files: ModelFiles) -> dict[int, str]:
    return {id: text for text, id in load_tokenizer(files).tokenizer.get_vocab().items()}
