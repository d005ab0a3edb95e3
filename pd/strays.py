"""Settings that mean something only beside another. Alone they would be ignored in silence, so they are refused."""

from collections.abc import Callable

from pd.config import EngineSettings, flag
from pd.errors import StartupError

_NEEDS: dict[str, tuple[Callable[[EngineSettings], bool], tuple[str, ...]]] = {
    "--speculate draft": (lambda settings: settings.speculate == "draft", ("draft_model",)),
    "--offload": (
        lambda settings: settings.offload,
        ("offload_host_gib", "offload_disk_gib", "offload_dir", "resident_tokens"),
    ),
    "--compress-above": (lambda settings: settings.compress_above is not None, ("compress_keep", "compress_model")),
}


def refuse_strays(settings: EngineSettings) -> None:
    for needed, (is_given, names) in _NEEDS.items():
        for name in names:
            if getattr(settings, name) != EngineSettings.model_fields[name].default and not is_given(settings):
                raise StartupError(f"{flag(name)} needs {needed}")
    if settings.speculate == "draft" and settings.draft_model is None:
        raise StartupError("--speculate draft needs --draft-model")
    if settings.compress_above is not None and settings.compress_model is None:
        raise StartupError("--compress-above needs --compress-model")
