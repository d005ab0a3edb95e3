"""How each family writes a tool call. A reader returns False, having written nothing, if it finds none."""

import itertools
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pydantic_core

from router.text.parsers.stream import CharStream, DeltaWriter, Parsing

DSML = "\uff5cDSML\uff5c"

_SCHEMAS_READ = 32
_NOT_JSON = object()
_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}


@dataclass(frozen=True)
class ToolCallParsers:
    tape: CharStream
    out: DeltaWriter
    schemas: dict[str, dict[str, Any]]  # each function's parameters

    def hermes(self) -> Parsing[bool]:
        """<tool_call>{"name": ..., "arguments": {...}}</tool_call>"""
        found = yield from self._json_call(lambda name: True)
        yield from self.tape.take("</tool_call>")
        return found

    def bare_json(self) -> Parsing[bool]:
        """Such objects with no tags: alone, with semicolons between them as Llama 3 has, or in an array."""
        yield from self.tape.take("<|python_tag|>")
        yield from self.tape.take("[")
        found = False
        while (yield from self._json_call(self.schemas.__contains__)):
            found = True
            _ = (yield from self.tape.take(";")) or (yield from self.tape.take(",")) or (yield from self.tape.take("]"))
        return found

    def qwen3_coder(self) -> Parsing[bool]:
        """<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>, each on a line"""
        if not (yield from self.tape.take("<function=")):
            return False
        arguments = self._open((yield from self.tape.read_until(">")))
        while (yield from self.tape.take("<parameter=")):
            key = yield from self.tape.read_until(">")
            if (yield from self.tape.peek()) == "\n":
                self.tape.position += 1
            yield from arguments.read(key, "\n</parameter>", "</parameter>")
        arguments.close()
        yield from self.tape.take("</function>")
        yield from self.tape.take("</tool_call>")
        return True

    def glm47(self) -> Parsing[bool]:
        """<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>"""
        name: list[str] = []
        has_more = (yield from self.tape.pass_until(["<arg_key>", "</tool_call>"], name.append)) == "<arg_key>"
        if len("".join(name).split()) != 1:
            return False
        arguments = self._open("".join(name))
        while has_more:
            key = yield from self.tape.read_until("</arg_key>")
            yield from self.tape.take("<arg_value>")
            yield from arguments.read(key, "</arg_value>")
            has_more = yield from self.tape.take("<arg_key>")
        arguments.close()
        yield from self.tape.take("</tool_call>")
        return True

    def deepseek_v32(self) -> Parsing[bool]:
        """A block of `invoke name="NAME"` tags, which hold `parameter name="KEY" string="true"` tags."""
        found = False
        while (yield from self.tape.take(f"<{DSML}invoke", 'name="')):
            found = True
            arguments = self._open((yield from self.tape.read_until('">')))
            while (yield from self.tape.take(f"<{DSML}parameter", 'name="')):
                key = yield from self.tape.read_until('"')
                is_string = 'string="false"' not in (yield from self.tape.read_until(">"))
                yield from arguments.read(key, f"</{DSML}parameter>", types={"string"} if is_string else set())
            arguments.close()
            yield from self.tape.take(f"</{DSML}invoke>")
        yield from self.tape.take(f"</{DSML}function_calls>")
        return found

    def _open(self, name: str) -> "_Arguments":
        self.out.call(name.strip())
        return _Arguments(self.tape, self.out, self.schemas.get(name.strip(), {}))

    def _json_call(self, is_function: Callable[[str], bool]) -> Parsing[bool]:
        """Arguments stream if the name comes first. Any other object is read whole."""
        tape, start = self.tape, self.tape.position
        if (yield from tape.take("{", '"name"', ":")):
            name = yield from self._read_json()
            for key in ('"arguments"', '"parameters"') if isinstance(name, str) and is_function(name) else ():
                if (yield from tape.take(",", key, ":", "{")):
                    tape.position -= 1
                    self.out.call(name)
                    yield from tape.pass_json(self.out.arguments)
                    yield from tape.take("}")
                    return True

        tape.position = start
        whole = (yield from self._read_json()) if (yield from self._comes("{")) else None
        if not isinstance(whole, dict) or not isinstance(name := whole.get("name"), str) or not is_function(name):
            tape.position = start
            return False
        arguments = whole.get("arguments") or whole.get("parameters") or {}
        self.out.call(name)
        self.out.arguments(arguments if isinstance(arguments, str) else _dump(arguments))
        return True

    def _comes(self, character: str) -> Parsing[bool]:
        yield from self.tape.skip_space()
        return (yield from self.tape.peek()) == character

    def _read_json(self) -> Parsing[Any]:
        pieces: list[str] = []
        yield from self.tape.skip_space()
        yield from self.tape.pass_json(pieces.append)
        return _load("".join(pieces))


class _Arguments:
    """Writes a JSON object from values in plain text. Strings stream, and other values wait for their end."""

    def __init__(self, tape: CharStream, out: DeltaWriter, schema: dict[str, Any]) -> None:
        self._tape = tape
        self._write = out.arguments
        self._schema = schema
        self._separator = ""
        self._write("{")

    def read(self, key: str, *ends: str, types: set[str] | None = None) -> Parsing[None]:
        key = key.strip()
        if types is None:
            types = _types_of(_follow(self._schema, ["properties", key]), self._schema)
        self._write(f"{self._separator}{_dump(key)}: ")
        self._separator = ", "

        if types == {"string"}:
            self._write('"')
            yield from self._tape.pass_until(ends, lambda text: self._write(_dump(text)[1:-1]))
            self._write('"')
        else:
            self._write(_dump(_convert((yield from self._tape.read_until(*ends)), types)))

    def close(self) -> None:
        self._write("}")


def _types_of(schema: object, root: object) -> set[str]:
    """The JSON types that a schema names, itself or through the first of those that it refers to."""
    types: set[str] = set()
    found = [schema]
    for each in itertools.islice(found, _SCHEMAS_READ):
        if not isinstance(each, dict):
            continue
        types.update(kind for kind in _as_list(each.get("type")) if isinstance(kind, str))
        values = [each["const"]] if "const" in each else _as_list(each.get("enum", []))
        types.update(_TYPES.get(type(value), "string") for value in values)
        found += [option for keyword in ("anyOf", "oneOf", "allOf") for option in _as_list(each.get(keyword, []))]
        if isinstance(reference := each.get("$ref"), str):
            found.append(_follow(root, reference.split("/")[1:]))
    return types


def _follow(schema: object, keys: list[str]) -> object:
    for key in keys:
        schema = schema.get(key) if isinstance(schema, dict) else None
    return schema


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _convert(text: str, types: set[str]) -> Any:
    value = _load({"True": "true", "False": "false", "None": "null"}.get(text.strip(), text))
    fits = _TYPES.get(type(value)) in types or (type(value) is int and "number" in types)
    return text if value is _NOT_JSON or ("string" in types and not fits) else value


def _load(text: str) -> Any:
    try:
        value = pydantic_core.from_json(text, allow_inf_nan=False)
        _dump(value)  # 1e999 reads as infinity, which cannot be written.
    except ValueError:
        return _NOT_JSON
    return value


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)
