"""Reasoning and tool calls are parsed alike, however a reply is split."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from router.text.parsers.reply import GRAMMAR_TOOL_FORMAT, TOOL_FORMATS, ParserConfig, ReplyParser

D = "\uff5cDSML\uff5c"
PROPERTIES = {
    "city": {"type": "string"},
    "days": {"type": "integer"},
    "zip": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "hours": {"type": "array"},
}
SCHEMAS = {"weather": {"type": "object", "properties": PROPERTIES}, "now": {}}
CITY = '東京 "🌧" }\\\n<b>'
ARGUMENTS = {"city": CITY, "days": 3, "zip": "12345", "hours": [1, {"a": "]"}]}
CALLS = [("weather", ARGUMENTS), ("now", {})]

AS_JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
AS_TEXT = {"city": CITY, "days": "3", "zip": "12345", "hours": '[1, {"a": "]"}]'}
REPLIES = {
    "hermes": f'<tool_call>\n{{"name": "weather", "arguments": {AS_JSON}}}\n</tool_call>\n'
    '<tool_call>{"name": "now"}</tool_call>',
    "llama3_json": f'<|python_tag|>{{"name": "weather", "parameters": {AS_JSON}}}; '
    '{"parameters": {}, "name": "now"}',
    "qwen3_coder": "<tool_call>\n<function=weather>\n"
    + "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in AS_TEXT.items())
    + "</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
    "glm47": "<tool_call>weather"
    + "".join(f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>" for key, value in AS_TEXT.items())
    + "</tool_call><tool_call>now</tool_call>",
    "deepseek_v32": f'<{D}function_calls>\n<{D}invoke name="weather">\n'
    + "".join(
        f'<{D}parameter name="{key}" string="{json.dumps(isinstance(ARGUMENTS[key], str))}">{value}</{D}parameter>\n'
        for key, value in AS_TEXT.items()
    )
    + f'</{D}invoke>\n<{D}invoke name="now">\n</{D}invoke>\n</{D}function_calls>',
}


def parse(pieces, form=None, last=True, **expected):
    """The reasoning, the content, and each call's name and arguments."""
    parser = ReplyParser(
        ParserConfig(tool_format=TOOL_FORMATS.get(form, form), **{"schemas": SCHEMAS, "may_think": True} | expected)
    )
    deltas = [delta for piece in pieces for delta in parser.feed(piece, last=False)] + parser.feed("", last=last)
    calls = []
    for kind, text in deltas:
        if kind == "call":
            calls.append([text, ""])
        elif kind == "arguments":
            calls[-1][1] += text
    prose = ("".join(text for kind, text in deltas if kind == wanted) for wanted in ("reasoning", "content"))
    return *prose, calls


def split(text, cuts):
    return [text[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), len(text)])]


def loaded(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]


@pytest.mark.parametrize("form", TOOL_FORMATS)
@given(cuts=st.lists(st.integers(0, 700)))
def test_each_format_reads_the_same_however_it_is_split(form, cuts):
    preamble = "" if form == "llama3_json" else "Let me look, 好。"
    reasoning, content, calls = parse(
        split(f"<think>\n雨? 🤔\n</think>\n\n{preamble}\n\n{REPLIES[form]}\n", cuts), form
    )
    assert (reasoning, content, loaded(calls)) == ("雨? 🤔", preamble, CALLS)


FRAGMENTS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<", " ", "\n", "字", "🙂", '"', "{", "}", "[", "\\"]
FRAGMENTS += [piece for reply in REPLIES.values() for piece in split(reply, range(0, len(reply), 45)) if piece]


@pytest.mark.parametrize("form", TOOL_FORMATS)
@given(fragments=st.lists(st.sampled_from(FRAGMENTS), max_size=10), is_thinking=st.booleans())
def test_any_text_reads_the_same_whole_and_by_characters(form, fragments, is_thinking):
    text = "".join(fragments)
    assert parse([text], form, is_thinking=is_thinking) == parse(text, form, is_thinking=is_thinking)


@pytest.mark.parametrize("form", TOOL_FORMATS)
def test_arguments_stream_and_a_cut_off_call_keeps_what_it_has(form):
    start = REPLIES[form].partition("東京")[0] + "東京"
    assert parse([start], form, last=False) == parse([start], form) == ("", "", [["weather", '{"city": "東京']])


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (None, "  No <think> here, nor a <tool_call>. \n"),
        ("hermes", "Write <tool_call> to call, then </tool_call>."),
        ("hermes", 'Cut off: <tool_call>\n{"na'),
        ("hermes", '<tool_call>{"name": 5}</tool_call>'),
        ("glm47", "Use the <tool_call> tag like so, and close it with </tool_call>."),
        ("qwen3_coder", "a <tool_call> b <tool_c"),
        ("llama3_json", '{"name": "Ada", "parameters": {}}'),
        ("llama3_json", "[1, 2] and {braces}"),
    ],
)
def test_what_is_no_call_stays_content(form, text):
    assert parse(text, form) == ("", text, [])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/code"}, "1", "1"),
        ({"$ref": "#/properties/a"}, "1", 1),
        ({"oneOf": [{"const": "1"}, {"type": "null"}]}, "null", None),
        ({"type": "boolean"}, "True", True),
        ({"type": "number"}, "1e999", "1e999"),
    ],
)
def test_a_plain_value_takes_its_type_from_the_schema(schema, text, value):
    schemas = {"f": {"properties": {"a": schema}, "$defs": {"code": {"type": "string"}}}}
    reply = f"<tool_call>f<arg_key>a</arg_key><arg_value>{text}</arg_value></tool_call>"
    assert parse(reply, "glm47", schemas=schemas)[2] == [["f", json.dumps({"a": value})]]


def test_reasoning_may_be_opened_by_the_prompt_or_never_closed():
    assert parse("Hm.</think>Yes", is_thinking=True) == ("Hm.", "Yes", [])
    assert parse("<think>Hm.</thi") == ("Hm.</thi", "", [])
    assert parse("<think>Hm.</think>", may_think=False) == ("", "<think>Hm.</think>", [])


def test_enforced_calls_show_no_content_and_calls_can_be_limited():
    text = f'[{{"name": "weather", "arguments": {AS_JSON}}}, {{"name": "now", "arguments": {{}}}}]'
    assert loaded(parse(text, GRAMMAR_TOOL_FORMAT, only_calls=True)[2]) == CALLS
    assert loaded(parse(text, GRAMMAR_TOOL_FORMAT, only_calls=True, max_calls=1)[2]) == CALLS[:1]
    assert parse(text[:12], GRAMMAR_TOOL_FORMAT, only_calls=True) == ("", "", [])
