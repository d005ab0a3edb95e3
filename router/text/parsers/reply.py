"""The table of tool-call formats, and the parser that splits one reply into reasoning, content and tool calls."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from router.text.parsers.stream import CharStream, DeltaWriter, EndOfText, Parsing, TextDelta
from router.text.parsers.tool_calls import DSML, ToolCallParsers

THINK = "<think>"
END_THINK = "</think>"


@dataclass(frozen=True)
class ToolFormat:
    """How one model family writes tool calls."""

    parse: Callable[[ToolCallParsers], Parsing[bool]]
    opening: str | None  # the tag that opens a call, or None if calls stand at the start of the reply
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
"""The formats by their names in --tool-call-parser. With `auto`, a template gets the first whose markers it
contains."""

GRAMMAR_TOOL_FORMAT = TOOL_FORMATS["llama3_json"]
"""The format of the tool calls that a grammar enforces, whatever the model's own format is."""


@dataclass(frozen=True)
class ParserConfig:
    """What a reply may contain besides plain content. `schemas` has the parameters of each callable tool."""

    may_think: bool = False
    is_thinking: bool = False  # The prompt ends inside an open reasoning block.
    tool_format: ToolFormat | None = None
    schemas: dict[str, dict[str, Any]] = field(default_factory=dict)
    only_calls: bool = False  # A tool call is required, so any content is dropped.
    max_calls: int | None = None

    @property
    def markup(self) -> tuple[str, ...]:
        """The tags that the parser must see, even if they are special tokens."""
        tool_tags = (self.tool_format.opening or "", *self.tool_format.tags) if self.tool_format else ()
        return (*tool_tags, *((THINK, END_THINK) if self.may_think else ()))


class ReplyParser:
    """Parses one choice's text while it streams."""

    def __init__(self, config: ParserConfig) -> None:
        self._config = config
        self._is_plain = not config.markup
        self._stream = CharStream()
        self._out = DeltaWriter(config.max_calls)
        self._tool_call_parsers = ToolCallParsers(self._stream, self._out, config.schemas)
        self._ended_in_a_call = False
        self._parser = self._parse()

    @property
    def has_complete_tool_calls(self) -> bool:
        """True if the reply has tool calls, and was not cut off inside one."""
        return self._out.num_calls > 0 and not self._ended_in_a_call

    def feed(self, text: str, *, last: bool) -> list[TextDelta]:
        """Takes the next text, and returns the deltas that are now certain. `last` says that the reply ends here."""
        if self._is_plain:
            return [TextDelta("content", text)] if text else []
        self._stream.characters += text
        self._stream.is_complete = last
        next(self._parser, None)
        return self._out.take()

    def _parse(self) -> Parsing[None]:
        with contextlib.suppress(EndOfText):
            yield from self._parse_reasoning()
            yield from self._parse_answer()
        self._out.finish()

    def _parse_reasoning(self) -> Parsing[None]:
        if self._config.may_think and ((yield from self._stream.take(THINK)) or self._config.is_thinking):
            self._out.mark_boundary()
            yield from self._stream.pass_until([END_THINK], self._out.reasoning)

    def _parse_answer(self) -> Parsing[None]:
        """Parses the content and the tool calls that follow the reasoning, until EndOfText is raised."""
        tool_format = self._config.tool_format
        if tool_format is not None and tool_format.opening is None:
            yield from self._try_tool_calls(tool_format)

        openings = [tool_format.opening] if tool_format and tool_format.opening else []
        content = (lambda text: None) if self._config.only_calls else self._out.content
        while True:
            opening = yield from self._stream.pass_until(openings, content)
            assert tool_format is not None
            if not (yield from self._try_tool_calls(tool_format)):
                content(opening)

    def _try_tool_calls(self, tool_format: ToolFormat) -> Parsing[bool]:
        """Parses tool calls, and returns True if it found any.

        Otherwise it backtracks, so that the text becomes content.
        """
        start = self._stream.position
        num_calls = self._out.num_calls
        try:
            if (yield from tool_format.parse(self._tool_call_parsers)):
                return True
        except EndOfText:
            if self._out.num_calls > num_calls:
                self._ended_in_a_call = True
                raise
        self._stream.position = start
        return False
