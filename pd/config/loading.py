"""Reads settings from flags, PD_* variables and a TOML file, and passes them on to child processes."""

import difflib
import tomllib
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_settings import EnvSettingsSource

from pd.config.settings import ALL_FIELDS, SECRET_SETTINGS, Settings, flag, variable
from pd.errors import StartupError
from pd.files import read_text

SettingsT = TypeVar("SettingsT", bound=Settings)


def load_settings(kind: type[SettingsT], flags: dict[str, Any], file: Path | None = None) -> SettingsT:
    """Returns validated settings. A flag overrides a variable, which overrides the file.

    The error for a bad value names the flag, variable or key that it came from, and never shows a value that may hold a
    secret.
    """
    stored = {name: value for name, value in _read_file(file).items() if name in kind.model_fields}
    environment = {
        name: value for name, value in EnvSettingsSource(kind)().items() if not _is_service_link(name, value)
    }
    try:
        return kind(**stored | environment | flags)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        if name in flags:
            source = flag(name)
        elif name in environment:
            source = variable(name)
        else:
            source = f"{name} in {file}"
        cause = first["msg"].removeprefix("Value error, ").replace("Input", "it")
        shown = "given" if name in SECRET_SETTINGS else f"{first['input']!r:.80}"
        raise StartupError(f"{source} is {shown}, but {cause}") from error


def _is_service_link(name: str, value: Any) -> bool:
    """Recognizes PD_PORT=tcp://..., which Kubernetes and Docker set for a Service or a link that is named pd."""
    return name.endswith("port") and str(value).startswith(("tcp://", "udp://", "sctp://"))


def as_variables(kind: type[Settings], values: dict[str, Any]) -> dict[str, str]:
    """Returns the environment that gives a child process exactly these settings. An empty variable counts as unset."""
    return {variable(name): _format_value(values.get(name)) for name in kind.model_fields}


def _format_value(value: Any) -> str:
    if value is None:
        return ""
    return ",".join(value) if isinstance(value, tuple) else str(value)


def _read_file(file: Path | None) -> dict[str, Any]:
    """Returns the settings in a TOML file. Several commands may share one file, so any command's key is valid."""
    if file is None:
        return {}
    try:
        table = tomllib.loads(read_text(file))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise StartupError(f"{file} is not valid TOML: {error}") from error

    values: dict[str, Any] = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name == "secret":
            raise StartupError(f"{file} should not hold the secret; put that in a file that secret_file names")
        if name not in ALL_FIELDS:
            nearest = difflib.get_close_matches(name.lower(), ALL_FIELDS, n=1, cutoff=0)[0]
            raise StartupError(f"{file} has the unknown key {key!r}; the nearest is {nearest!r}")
        if name in values:
            raise StartupError(f"{file} sets {name} twice")
        if isinstance(value, bool) and ALL_FIELDS[name].annotation is not bool:
            raise StartupError(f"{name} in {file} is {value!r}, but it should be a number or a string")
        values[name] = value
    return values
