"""Settings that mean something only beside another. Alone they would be ignored in silence, so they are refused."""

from collections.abc import Iterator
from typing import NamedTuple

from pd.config import EngineSettings, flag
from pd.errors import StartupError


class Setting(NamedTuple):
    name: str
    value: str | None = None  # None: any but the default

    def is_in(self, settings: EngineSettings) -> bool:
        if (field := type(settings).model_fields.get(self.name)) is None:
            return False
        value = getattr(settings, self.name)
        return bool(value != field.default if self.value is None else value == self.value)

    @property
    def as_flag(self) -> str:
        return f"{flag(self.name)} {self.value}" if self.value else flag(self.name)

    @property
    def as_key(self) -> str:
        return f'{self.name} = "{self.value}"' if self.value else self.name


_NEEDS = {
    Setting("draft_model"): Setting("speculate", "draft"),
    Setting("speculate", "draft"): Setting("draft_model"),
    Setting("offload_host_gib"): Setting("offload"),
    Setting("offload_disk_gib"): Setting("offload"),
    Setting("offload_dir"): Setting("offload"),
    Setting("resident_tokens"): Setting("offload"),
    Setting("compress_keep"): Setting("compress_above"),
    Setting("compress_model"): Setting("compress_above"),
    Setting("compress_above"): Setting("compress_model"),
    Setting("vllm_python"): Setting("engine", "vllm"),
    Setting("vllm_flags"): Setting("engine", "vllm"),
}


def strays(settings: EngineSettings) -> Iterator[tuple[Setting, Setting]]:
    """Each with the setting that it lacks."""
    return ((given, needed) for given, needed in _NEEDS.items() if given.is_in(settings) and not needed.is_in(settings))


def refuse_strays(settings: EngineSettings) -> None:
    for given, needed in strays(settings):
        raise StartupError(f"{given.as_flag} needs {needed.as_flag}")
