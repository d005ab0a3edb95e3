"""Writes the llguidance grammar for structured output or a required tool call. Decode nodes compile and enforce it."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from llguidance import LLMatcher, StructTag, grammar_from

from router.errors import invalid
from router.query import Chat, OutputConstraint, Tool

MAX_DEPTH = 64
MAX_SUBSCHEMAS = 1_000
MAX_ENUM_VALUES = 10_000
MAX_SOURCE_CHARACTERS = 2**20

_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}
"""Fixes the JSON's white space. Otherwise a model could generate only white space until it reached its token limit."""

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_KEYWORDS_WITH_NAMED_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_KEYWORDS_WITH_DATA = ("enum", "const", "default", "examples")


def write_grammar(
    constraint: OutputConstraint | None, chat: Chat | None, is_token: Callable[[str], bool]
) -> tuple[str, str] | None:
    """Returns the grammar's source and the field that asked for it, or None if the reply is unconstrained.

    `is_token` says whether a text is a single token of the model.
    """
    if chat is not None and chat.must_call:
        param = "tools"
        source = f"start: calls\n{_tool_calls_rules(chat)}"
    elif constraint is None:
        return None
    elif chat is not None and chat.callable_tools:
        if constraint.kind != "json":
            raise invalid(
                constraint.param, f"`{constraint.param}` goes with tools only as JSON, or with tool_choice none"
            )
        reply = _json_rule(constraint.value, constraint.param)
        param = constraint.param
        source = f"start: reply | calls\nreply: {reply}\n{_tool_calls_rules(chat)}"
    else:
        param = constraint.param
        source = _constraint_grammar(constraint, is_token)

    if len(source) > MAX_SOURCE_CHARACTERS:
        raise invalid(
            param, f"`{param}` makes a grammar of {len(source):,} characters; the limit is {MAX_SOURCE_CHARACTERS:,}"
        )
    return source, param


def _constraint_grammar(constraint: OutputConstraint, is_token: Callable[[str], bool]) -> str:
    param = constraint.param
    value = constraint.value
    try:
        match constraint.kind:
            case "json":
                return f"start: {_json_rule(value, param)}"
            case "regex":
                return LLMatcher.grammar_from_regex(value)
            case "choice":
                _check_limit(param, "choices", len(value), MAX_ENUM_VALUES)
                return f"start: {' | '.join(map(_literal, value))}"
            case "ebnf":
                _check_limit(param, "characters", len(value), MAX_SOURCE_CHARACTERS)
                return grammar_from("ebnf", value)
            case "structural_tag":
                return _structural_tag_grammar(value, param, is_token)
    except ValueError as error:
        raise invalid(param, f"`{param}` is no valid grammar: {error!s:.300}") from error


def _structural_tag_grammar(value: dict[str, Any], param: str, is_token: Callable[[str], bool]) -> str:
    tags = []
    triggers = [trigger for trigger in value["triggers"] if trigger]
    for each in value["structures"]:
        trigger = next((trigger for trigger in triggers if each["begin"].startswith(trigger)), None)
        if trigger is None:
            raise ValueError(f"no trigger starts {each['begin']!r:.80}")
        tags.append(
            StructTag(
                trigger=trigger, begin=each["begin"], grammar=_checked_schema(each["schema"], param), end=each["end"]
            )
        )
    return StructTag.to_grammar(
        tags, assume_special=all(is_token(tag.trigger) for tag in tags if tag.trigger.endswith(">"))
    )


def _tool_calls_rules(chat: Chat) -> str:
    """Returns the rule `calls`, which matches a JSON array of tool calls, and the rules that it uses."""
    more = "" if chat.max_calls == 1 else '(", " call)*'
    names = [f"call_{index}" for index in range(len(chat.callable_tools))]
    rules = [f'calls: "[" call {more} "]"', f"call: {' | '.join(names)}"]
    return "\n".join([*rules, *map(_tool_call_rule, names, chat.callable_tools)])


def _tool_call_rule(rule: str, tool: Tool) -> str:
    head = _literal(f'{{"name": {_literal(tool.name)}, "arguments": ')
    schema: dict[str, Any] = {"type": "object"} | tool.parameters if tool.parameters else _NO_PARAMETERS
    if schema["type"] != "object":
        raise invalid("tools", f"the parameters of `{tool.name}` in `tools` should have the type object")
    if "properties" in schema:  # Unlisted arguments are forbidden, unless the schema sets `additionalProperties`.
        schema = _NO_PARAMETERS | schema
    return f'{rule}: {head} {rule}_arguments "}}"\n{rule}_arguments: {_json_rule(schema, "tools")}'


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _json_rule(schema: dict[str, Any], param: str) -> str:
    return f"%json {json.dumps(_checked_schema(schema, param))}"


def _checked_schema(schema: dict[str, Any], param: str) -> dict[str, Any]:
    """Checks a JSON schema against the limits on its size, and returns it with the fixed white space."""
    level = [schema]
    subschemas = 0
    enum_values = 0
    for _ in range(MAX_DEPTH):
        subschemas += len(level)
        enum_values += sum(len(each["enum"]) for each in level if isinstance(each.get("enum"), list))
        _check_limit(param, "subschemas", subschemas, MAX_SUBSCHEMAS)
        _check_limit(param, "enum values", enum_values, MAX_ENUM_VALUES)
        level = [child for each in level for child in _subschemas(each) if isinstance(child, dict)]
    if level:
        raise invalid(param, f"`{param}` nests schemas deeper than {MAX_DEPTH}")
    return schema | {"x-guidance": _JSON_STYLE}


def _subschemas(schema: dict[str, Any]) -> Sequence[object]:
    found: list[object] = []
    for keyword, value in schema.items():
        if keyword in _KEYWORDS_WITH_NAMED_SCHEMAS and isinstance(value, dict):
            found += value.values()
        elif keyword not in _KEYWORDS_WITH_DATA:
            found += value if isinstance(value, list) else [value]
    return found


def _check_limit(param: str, what: str, count: int, limit: int) -> None:
    if count > limit:
        raise invalid(param, f"`{param}` has more than {limit:,} {what}")
