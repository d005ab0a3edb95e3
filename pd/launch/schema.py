"""Reads the tables of a cluster file, and checks which keys each may have. An error says where the mistake is."""

import difflib
import tomllib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args

from pydantic import AfterValidator, BaseModel, Field, ValidationError

from pd.config.settings import SECRET_SETTINGS, NodeSettings, RouterSettings, UserPath
from pd.errors import StartupError
from pd.files import read_text
from pd.launch.messages import Role

MAX_HOSTS = 256

ModelT = TypeVar("ModelT", bound=BaseModel)


def _check_printable(text: str) -> str:
    if not text or not text.isprintable():
        raise ValueError("it should be one line of text")
    return text


PrintableLine = Annotated[str, AfterValidator(_check_printable)]


class ClusterKeys(BaseModel):
    """The keys at the top of the file that are not settings of a router or a node."""

    name: str = Field(default="cluster", pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$")
    secret_file: UserPath | None = None


class HostKeys(BaseModel):
    """The keys of a [[hosts]] table that are not settings of a router or a node."""

    ssh: PrintableLine
    roles: list[Role] = Field(min_length=1, max_length=256)
    pd: PrintableLine | None = None
    ssh_options: list[PrintableLine] = []


_FIELDS = RouterSettings.model_fields | NodeSettings.model_fields | ClusterKeys.model_fields | HostKeys.model_fields
_ONLY_AT_THE_TOP = {"name", "secret_file", "api_key", "hosts"}
_ONLY_IN_A_HOST = {"ssh", "roles", "advertise_host"}
_FORBIDDEN_KEYS = {
    "secret": "put the secret in a file that secret_file names",
    **dict.fromkeys(("router", "node_id", "prefill", "decode"), "it follows from the hosts' roles"),
    **dict.fromkeys(("leader", "local_ranks"), "pd launch starts all of a node's ranks on one host"),
}


@dataclass(frozen=True)
class TomlTable:
    """One table of a cluster file: the top of the file, or a host's table, which inherits the keys of the top."""

    file: Path
    own: dict[str, Any]
    top: "TomlTable | None" = None
    number: int = 0  # a host's place in the file, from 1

    @property
    def values(self) -> dict[str, Any]:
        """The table's own keys, over those that it inherits."""
        return (self.top.own if self.top else {}) | self.own

    def error(self, key: str, text: str, *, inherited: bool = False) -> StartupError:
        """Returns an error that names the file, the key, and the host unless the key is inherited."""
        place = f" of host {self.number}" if self.top and not inherited else ""
        return StartupError(f"{self.file}: {key}{place} {text}")

    def validate(self, kind: type[ModelT], defaults: dict[str, Any] | None = None) -> ModelT:
        """Builds a `kind` from the table's keys that are fields of it. Raises StartupError for the first bad value."""
        given = {name: value for name, value in self.values.items() if name in kind.model_fields}
        try:
            return kind(**(defaults or {}) | given)
        except ValidationError as error:
            first = error.errors()[0]
            key = str(first["loc"][0])
            if first["type"] == "missing":
                raise self.error(key, "is missing") from None

            shown = "given" if key in SECRET_SETTINGS else f"{first['input']!r:.80}"
            cause = first["msg"].removeprefix("Value error, ").replace("Input", "it")
            if first["type"] == "literal_error":
                choices = get_args(Role if key == "roles" else kind.model_fields[key].annotation)
                cause += f"; the nearest is {nearest(str(first['input']), choices)!r}"
            raise self.error(key, f"is {shown}, but {cause}", inherited=key not in self.own) from None


def nearest(word: str, choices: Collection[str]) -> str:
    """Returns the choice that a misspelt word most resembles."""
    return difflib.get_close_matches(word.lower(), choices, n=1, cutoff=0)[0]


def read_tables(file: Path) -> tuple[TomlTable, list[TomlTable]]:
    """Returns the top of the file and each host's table, with all their keys known and in their places."""
    try:
        document = tomllib.loads(read_text(file))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise StartupError(f"{file} is not valid TOML: {error}") from error

    if isinstance(document.get("host"), list | dict):  # `host` is a setting too, so it is not an unknown key.
        raise StartupError(f"{file}: host is the address that HTTP listens on; the nearest table is [[hosts]]")
    top = _normalize_keys(TomlTable(file, document))
    hosts = top.own.get("hosts")
    if not isinstance(hosts, list) or not hosts or not all(isinstance(host, dict) for host in hosts):
        raise top.error("hosts", "should be one or more [[hosts]] tables, each with ssh and roles")
    if len(hosts) > MAX_HOSTS:
        raise top.error("hosts", f"has {len(hosts):,} tables, and the most is {MAX_HOSTS}")
    return top, [_normalize_keys(TomlTable(file, host, top, number)) for number, host in enumerate(hosts, 1)]


def _normalize_keys(table: TomlTable) -> TomlTable:
    """Returns the table with underscores for dashes in its keys. Raises StartupError for a key that it may not have."""
    values: dict[str, Any] = {}
    for key, value in table.own.items():
        name = key.replace("-", "_")
        if name in values:
            raise table.error(key, "is set twice")
        if reason := _rejection_reason(name, value, in_host=table.top is not None):
            raise table.error(key, reason)
        values[name] = value
    return TomlTable(table.file, values, table.top, table.number)


def _rejection_reason(name: str, value: Any, *, in_host: bool) -> str | None:
    """Returns why a table may not have this key or value, or None if it may."""
    misplaced = _ONLY_AT_THE_TOP if in_host else _ONLY_IN_A_HOST
    valid = {*_FIELDS, "hosts"} - misplaced - _FORBIDDEN_KEYS.keys()
    if name in _FORBIDDEN_KEYS:
        return f"cannot be set: {_FORBIDDEN_KEYS[name]}"
    if name in misplaced:
        return "belongs above the first [[hosts]]" if in_host else "belongs in a [[hosts]] table"
    if name not in valid:
        return f"is an unknown key; the nearest is {nearest(name, valid)!r}"
    if isinstance(value, bool) and name in _FIELDS and _FIELDS[name].annotation is not bool:
        return f"is {str(value).lower()}, but it is not a switch"
    if any(isinstance(item, str) and "\0" in item for item in (value if isinstance(value, list) else [value])):
        return "has a NUL character"
    return None
