"""Parses and validates request bodies.

A field that could change the reply is honoured, refused by name, or reported as unknown, but never ignored silently.
"""

import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, TypeVar

import pydantic_core
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from router.errors import invalid, unavailable
from router.limits.memory import check_json_texts

_TYPE_NAMES = {
    bool: "a boolean",
    int: "a number",
    float: "a number",
    str: "a string",
    list: "a list",
    dict: "an object",
}


class UnsupportedField(NamedTuple):
    """A field that pd knows and cannot honour. `capability` is the name that its 501 gives."""

    capability: str
    neutral: tuple[Any, ...] = ()
    """The values, besides null, that ask for nothing."""

    def check(self, value: Any, path: str) -> None:
        """Raises a 501 unless the value is neutral, or a 400 if it has the wrong type."""
        expected = {_TYPE_NAMES[type(each)] for each in self.neutral}
        if expected and _TYPE_NAMES[type(value)] not in expected:
            wanted = " or ".join(sorted(expected))
            raise invalid(path, f"`{path}` is {_TYPE_NAMES[type(value)]}, but it should be {wanted}")
        if value not in self.neutral:
            raise unavailable(path, self.capability)


class ApiModel(BaseModel):
    """The base of every JSON object in a body. Types are strict, and null means that a field is unset.

    A subclass sets `unsupported` to its API's table of the fields that pd knows and cannot honour.
    """

    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)
    unsupported: ClassVar[Mapping[str, UnsupportedField]] = {}

    @model_validator(mode="before")
    @classmethod
    def _null_means_unset(cls, value: Any) -> Any:
        return {name: item for name, item in value.items() if item is not None} if isinstance(value, dict) else value

    def unknown_fields(self, path: str = "") -> Iterator[str]:
        """Yields the paths of the fields that pd does not know, at any depth. Raises for an unsupported field."""
        for name, value in (self.model_extra or {}).items():
            if name in self.unsupported:
                self.unsupported[name].check(value, path + name)
            else:
                yield path + name
        for name in sorted(self.model_fields_set):
            value = self.__dict__.get(name)
            if isinstance(value, ApiModel):
                yield from value.unknown_fields(f"{path}{name}.")
            elif isinstance(value, list) and value and isinstance(value[0], ApiModel):
                for index, item in enumerate(value):
                    yield from item.unknown_fields(f"{path}{name}[{index}].")


Model = TypeVar("Model", bound=ApiModel)
Value = TypeVar("Value")


def resolve_synonyms(synonyms: Mapping[str, Value | None]) -> Value | None:
    """Returns the value of a field that has several names. Two different values are an error."""
    given = [(name, value) for name, value in synonyms.items() if value is not None]
    for name, value in given[1:]:
        if value != given[0][1]:
            raise invalid(name, f"`{given[0][0]}` and `{name}` mean the same, but have different values; give one")
    return given[0][1] if given else None


def load_json(raw: bytes | str, param: str | None = None) -> dict[str, Any]:
    """Parses a JSON object, from the body or from the field `param`.

    Deep nesting, invalid UTF-8 and lone surrogates get a 400.
    """
    what = "the body" if param is None else f"`{param}`"
    if param is not None and isinstance(raw, str):
        check_json_texts([raw], param)
    try:
        fields = pydantic_core.from_json(
            raw.removeprefix(b"\xef\xbb\xbf") if isinstance(raw, bytes) else raw, allow_inf_nan=False
        )
    except ValueError as error:
        raise invalid(param, f"{what} is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        raise invalid(param, f"{what} should be a JSON object")
    return fields


def validate(model: type[Model], fields: dict[str, Any], within: str = "") -> Model:
    """Validates the fields against a model, and raises a 400 that names the first wrong one.

    `within` is the object's path.
    """
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        steps = (f"[{step}]" if isinstance(step, int) else f".{step:.80}" for step in first["loc"])
        path = (within + "".join(steps)).lstrip(".")
        if first["type"] == "missing":
            raise invalid(path, f"`{path}` is required") from error
        cause = "Input should be an object" if first["type"] == "model_type" else first["msg"]
        cause = cause.removeprefix("Value error, ").replace("Input", "it")
        raise invalid(path, f"`{path}` is {_preview(first['input'])}, but {cause}") from error


def _preview(value: Any) -> str:
    """Returns the start of a value as JSON. The rest is never encoded, since it may be megabytes long."""
    return "".join(itertools.islice(json.JSONEncoder(check_circular=False).iterencode(value), 60))[:60]
