"""The table of tool-call formats, and the parser of a whole reply."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from router.text.parsers.stream import CharStream, DeltaWriter, EndOfText, Parsing, TextDelta
from router.text.parsers.tool_calls import DSML, ToolCallParsers

THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True)
class ToolFormat:
    parse: Callable[[ToolCallParsers], Parsing[bool]]
    opening: str | None  # None: calls stand at the start of the reply
    template_markers: tuple[str, ...]  # what a chat template for this format contains
    tags: tuple[str, ...] = ()  # its other markup, which a tokenizer may count as special


TOOL_FORMATS = {
    "deepseek_v32": ToolFormat(ToolCallParsers.deepseek_v32, f"<{DSML}function_calls>", (DSML,)),
    "glm47": ToolFormat(
        ToolCallParsers.glm47,
        "<tool_call>",
        ("<arg_key>",),
        ("</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    ),
    "qwen3_coder": ToolFormat(
        ToolCallParsers.qwen3_coder, "<tool_call>", ("<function=", "<parameter="), ("</tool_call>",)
    ),
    "hermes": ToolFormat(ToolCallParsers.hermes, "<tool_call>", ("<tool_call>",), ("</tool_call>",)),
    "llama3_json": ToolFormat(
        ToolCallParsers.bare_json, None, ("<|start_header_id|>", '"parameters"'), ("<|python_tag|>",)
    ),
}
"""The first whose signs a template has is its format."""

GRAMMAR_TOOL_FORMAT = TOOL_FORMATS["llama3_json"]
"""What calls look like when a grammar makes them."""


@dataclass(frozen=True)
class ParserConfig:
    """What a reply may hold."""

    may_think: bool = False
    is_thinking: bool = False  # The prompt has opened a thought.
    tool_format: ToolFormat | None = None
    schemas: dict[str, dict[str, Any]] = field(default_factory=dict)
    only_calls: bool = False
    max_calls: int | None = None

    @property
    def markup(self) -> tuple[str, ...]:
        of_calls = (self.tool_format.opening or "", *self.tool_format.tags) if self.tool_format else ()
        return (*of_calls, *((THINK, END_THINK) if self.may_think else ()))


class ReplyParser:
    def __init__(self, expected: ParserConfig) -> None:
        self._expected = expected
        self._is_plain = not expected.markup
        self._tape = CharStream()
        self._out = DeltaWriter(expected.max_calls)
        self._calls = ToolCallParsers(self._tape, self._out, expected.schemas)
        self._ended_in_a_call = False
        self._reading = self._read()

    @property
    def has_complete_tool_calls(self) -> bool:
        return self._out.num_calls > 0 and not self._ended_in_a_call

    def feed(self, text: str, *, last: bool) -> list[TextDelta]:
        if self._is_plain:
            return [TextDelta("content", text)] if text else []
        self._tape.characters += text
        self._tape.is_complete = last
        next(self._reading, None)
        return self._out.take()

    def _read(self) -> Parsing[None]:
        with contextlib.suppress(EndOfText):
            yield from self._read_thought()
            yield from self._read_answer()
        self._out.finish()

    def _read_thought(self) -> Parsing[None]:
        if self._expected.may_think and ((yield from self._tape.take(THINK)) or self._expected.is_thinking):
            self._out.mark_boundary()
            yield from self._tape.pass_until([END_THINK], self._out.reasoning)

    def _read_answer(self) -> Parsing[None]:
        form = self._expected.tool_format
        if form is not None and form.opening is None:
            yield from self._try_calls(form)

        openings = [form.opening] if form and form.opening else []
        content = (lambda text: None) if self._expected.only_calls else self._out.content
        while True:
            opening = yield from self._tape.pass_until(openings, content)
            assert form is not None
            if not (yield from self._try_calls(form)):
                content(opening)

    def _try_calls(self, form: ToolFormat) -> Parsing[bool]:
        """What turns out to be no call is read again as content."""
        start, calls = self._tape.position, self._out.num_calls
        try:
            if (yield from form.parse(self._calls)):
                return True
        except EndOfText:
            if self._out.num_calls > calls:
                self._ended_in_a_call = True
                raise
        self._tape.position = start
        return False
