"""Checks settings against each other, before anything is downloaded or loaded.

A setting that would have no effect is refused, and so is a pair that does not work together.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from pd.config.settings import Settings, flag
from pd.errors import StartupError


class Condition(NamedTuple):
    """A condition on one setting."""

    name: str
    values: tuple[str | int, ...] = ()
    """The values that meet the condition. With none, any value but the default does."""

    def holds(self, settings: Settings) -> bool:
        if (field := type(settings).model_fields.get(self.name)) is None:
            return False
        value = getattr(settings, self.name)
        return bool(value in self.values if self.values else value != field.default)

    @property
    def as_flag(self) -> str:
        return f"{flag(self.name)} {' or '.join(map(str, self.values))}".rstrip()

    @property
    def as_key(self) -> str:
        values = " or ".join(f'"{value}"' if isinstance(value, str) else str(value) for value in self.values)
        return f"{self.name} = {values}" if values else self.name


class Conflict(NamedTuple):
    """Reads as a sentence, in this order."""

    given: Condition
    relation: str
    other: Condition


def _is(name: str, *values: str | int) -> Condition:
    return Condition(name, values)


_NEEDS = (
    (_is("draft_model"), _is("speculate", "draft")),
    (_is("speculate", "draft"), _is("draft_model")),
    (_is("draft_tokens"), _is("speculate")),
    (_is("offload_host_gib"), _is("offload")),
    (_is("offload_disk_gib"), _is("offload")),
    (_is("offload_dir"), _is("offload")),
    (_is("resident_tokens"), _is("offload")),
    (_is("compress_keep"), _is("compress_above")),
    (_is("compress_model"), _is("compress_above")),
    (_is("compress_above"), _is("compress_model")),
    (_is("vllm_python"), _is("engine", "vllm")),
    (_is("vllm_flags"), _is("engine", "vllm")),
    (_is("nic"), _is("transport", "auto", "ucx")),
    (_is("libucp"), _is("transport", "auto", "ucx")),
    (_is("ssl_keyfile"), _is("ssl_certfile")),
)
_IGNORED_WITH = (
    (_is("offload_dir"), _is("offload_disk_gib", 0)),
    (_is("kernels"), _is("backend", "reference")),
    (_is("compress_above"), _is("prefill", 0)),
    (_is("prefill_tp"), _is("prefill", 0)),
    (_is("prefill_queue"), _is("prefill", 0)),
)
_NOT_BUILT_WITH = ((_is("speculate", "mtp"), _is("resident_tokens")),)

OF_OWN_ENGINE = ("backend", "chunk_tokens", "device", "gpu_memory", "kernels", "kv_tokens", "matmul", "threads")
"""The flags that `pd prefill --engine vllm` refuses. A file or a variable may set them, for other nodes to use."""


def find_conflicts(settings: Settings, roles: Collection[str] = ()) -> Iterator[Conflict]:
    """Yields what is wrong with the settings. `roles` are those of the nodes that will run with them."""
    for given, needed in _NEEDS:
        if given.holds(settings) and not needed.holds(settings):
            yield Conflict(given, "needs", needed)

    for given, other in _IGNORED_WITH:
        if given.holds(settings) and other.holds(settings):
            yield Conflict(given, "has no effect with", other)

    for given, other in _NOT_BUILT_WITH:
        if given.holds(settings) and other.holds(settings):
            yield Conflict(given, "is not built to work with", other)

    for role in roles:
        if _is("offload").holds(settings) and _is(f"{role}_tp").holds(settings):
            yield Conflict(_is("offload"), "is not built for a node of several ranks; use", _is(f"{role}_tp", 1))


def check_compatibility(settings: Settings, roles: Collection[str] = ()) -> None:
    for given, relation, other in find_conflicts(settings, roles):
        raise StartupError(f"{given.as_flag} {relation} {other.as_flag}")
