"""The parsers of each model family's tool-call format."""

import itertools
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pydantic_core

from router.text.parsers.stream import CharStream, DeltaWriter, Parsing

DSML = "\uff5cDSML\uff5c"

_MAX_SCHEMAS_VISITED = 32
_NOT_JSON = object()
_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}


@dataclass(frozen=True)
class ToolCallParsers:
    """The parsers, as one method for each format.

    A parser starts after its format's opening tag, and writes the calls to `out`. If it finds no call, it returns False
    and has written nothing.
    """

    stream: CharStream
    out: DeltaWriter
    schemas: dict[str, dict[str, Any]]  # each function's parameters

    def hermes(self) -> Parsing[bool]:
        """Parses `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`."""
        found = yield from self._json_call(lambda name: True)
        yield from self.stream.take("</tool_call>")
        return found

    def bare_json(self) -> Parsing[bool]:
        """Parses JSON calls without tags: one alone, several with semicolons as Llama 3 writes them, or an array."""
        yield from self.stream.take("<|python_tag|>")
        yield from self.stream.take("[")
        found = False
        while (yield from self._json_call(self.schemas.__contains__)):
            found = True
            for separator in ";,]":
                if (yield from self.stream.take(separator)):
                    break
        return found

    def qwen3_coder(self) -> Parsing[bool]:
        """Parses `<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`.

        The model writes each tag on its own line, so one newline is dropped at each end of a value.
        """
        if not (yield from self.stream.take("<function=")):
            return False
        arguments = self._begin_call((yield from self.stream.read_until(">")))
        while (yield from self.stream.take("<parameter=")):
            key = yield from self.stream.read_until(">")
            if (yield from self.stream.peek()) == "\n":
                self.stream.position += 1
            yield from arguments.read(key, "\n</parameter>", "</parameter>")
        arguments.close()
        yield from self.stream.take("</function>")
        yield from self.stream.take("</tool_call>")
        return True

    def glm47(self) -> Parsing[bool]:
        """Parses `<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>`."""
        name: list[str] = []
        has_more = (yield from self.stream.pass_until(["<arg_key>", "</tool_call>"], name.append)) == "<arg_key>"
        if len("".join(name).split()) != 1:
            return False
        arguments = self._begin_call("".join(name))
        while has_more:
            key = yield from self.stream.read_until("</arg_key>")
            yield from self.stream.take("<arg_value>")
            yield from arguments.read(key, "</arg_value>")
            has_more = yield from self.stream.take("<arg_key>")
        arguments.close()
        yield from self.stream.take("</tool_call>")
        return True

    def deepseek_v32(self) -> Parsing[bool]:
        """Parses a block of `invoke name="NAME"` tags, which hold `parameter name="KEY" string="true"` tags."""
        found = False
        while (yield from self.stream.take(f"<{DSML}invoke", 'name="')):
            found = True
            arguments = self._begin_call((yield from self.stream.read_until('">')))
            while (yield from self.stream.take(f"<{DSML}parameter", 'name="')):
                key = yield from self.stream.read_until('"')
                is_string = 'string="false"' not in (yield from self.stream.read_until(">"))
                yield from arguments.read(key, f"</{DSML}parameter>", types={"string"} if is_string else set())
            arguments.close()
            yield from self.stream.take(f"</{DSML}invoke>")
        yield from self.stream.take(f"</{DSML}function_calls>")
        return found

    def _begin_call(self, name: str) -> "_ArgumentsWriter":
        self.out.call(name.strip())
        return _ArgumentsWriter(self.stream, self.out, self.schemas.get(name.strip(), {}))

    def _json_call(self, is_function: Callable[[str], bool]) -> Parsing[bool]:
        """Parses one call that is a JSON object.

        Its arguments stream if the name comes first, and otherwise come at its end.
        """
        stream = self.stream
        start = stream.position
        if (yield from stream.take("{", '"name"', ":")):
            name = yield from self._read_json()
            is_call = isinstance(name, str) and is_function(name)
            for key in ('"arguments"', '"parameters"'):
                if is_call and (yield from stream.take(",", key, ":", "{")):
                    stream.position -= 1  # The brace belongs to the arguments.
                    self.out.call(name)
                    yield from stream.pass_json(self.out.arguments)
                    yield from stream.take("}")
                    return True

        stream.position = start
        whole = (yield from self._read_json()) if (yield from self._next_is("{")) else None
        name = whole.get("name") if isinstance(whole, dict) else None
        if whole is None or not isinstance(name, str) or not is_function(name):
            stream.position = start
            return False
        arguments = whole.get("arguments") or whole.get("parameters") or {}
        self.out.call(name)
        self.out.arguments(arguments if isinstance(arguments, str) else _dump(arguments))
        return True

    def _next_is(self, character: str) -> Parsing[bool]:
        yield from self.stream.skip_space()
        return (yield from self.stream.peek()) == character

    def _read_json(self) -> Parsing[Any]:
        pieces: list[str] = []
        yield from self.stream.skip_space()
        yield from self.stream.pass_json(pieces.append)
        return _load("".join(pieces))


class _ArgumentsWriter:
    """Builds a call's JSON arguments from values in plain text.

    Strings stream, and other values are written at their end.
    """

    def __init__(self, stream: CharStream, out: DeltaWriter, schema: dict[str, Any]) -> None:
        self._stream = stream
        self._write = out.arguments
        self._schema = schema
        self._separator = ""
        self._write("{")

    def read(self, key: str, *ends: str, types: set[str] | None = None) -> Parsing[None]:
        """Reads one value up to one of `ends`, and writes it under `key`.

        Without `types`, the tool's schema gives its type.
        """
        key = key.strip()
        if types is None:
            types = _types_of(_follow(self._schema, ["properties", key]), self._schema)
        self._write(f"{self._separator}{_dump(key)}: ")
        self._separator = ", "

        if types == {"string"}:
            self._write('"')
            yield from self._stream.pass_until(ends, lambda text: self._write(_dump(text)[1:-1]))
            self._write('"')
        else:
            self._write(_dump(_convert((yield from self._stream.read_until(*ends)), types)))

    def close(self) -> None:
        self._write("}")


def _types_of(schema: object, root: object) -> set[str]:
    """Returns the JSON types that a schema allows, itself or through the first few schemas that it refers to."""
    types: set[str] = set()
    found = [schema]
    for each in itertools.islice(found, _MAX_SCHEMAS_VISITED):
        if not isinstance(each, dict):
            continue
        types.update(kind for kind in _as_list(each.get("type")) if isinstance(kind, str))
        values = [each["const"]] if "const" in each else _as_list(each.get("enum", []))
        types.update(_TYPES.get(type(value), "string") for value in values)
        found += [option for keyword in ("anyOf", "oneOf", "allOf") for option in _as_list(each.get(keyword, []))]
        reference = each.get("$ref")
        if isinstance(reference, str):
            found.append(_follow(root, reference.split("/")[1:]))
    return types


def _follow(schema: object, keys: list[str]) -> object:
    """Returns the part of a schema at a path of keys, or None."""
    for key in keys:
        schema = schema.get(key) if isinstance(schema, dict) else None
    return schema


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _convert(text: str, types: set[str]) -> Any:
    """Converts a value's text to a JSON value.

    It stays a string if it is not JSON, or if `types` allows a string but not the parsed value.
    """
    value = _load({"True": "true", "False": "false", "None": "null"}.get(text.strip(), text))
    fits = _TYPES.get(type(value)) in types or (type(value) is int and "number" in types)
    return text if value is _NOT_JSON or ("string" in types and not fits) else value


def _load(text: str) -> Any:
    """Parses JSON, or returns _NOT_JSON."""
    try:
        value = pydantic_core.from_json(text, allow_inf_nan=False)
        _dump(value)  # 1e999 reads as infinity, which cannot be written.
    except ValueError:
        return _NOT_JSON
    return value


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)
