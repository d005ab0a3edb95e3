"""Splits a reply into reasoning, content and tool calls while it streams.

A parser is a Python generator. It reads characters from a `CharStream`, writes to a `DeltaWriter`, and yields when it
has run out of text. So it reads like a parser of a complete string, and gives the same result however the reply was
split into tokens.

- `markers` finds tags and stop strings in text that arrives in pieces.
- `stream` has the input and the output of a parser.
- `tool_calls` has one parser for each model family's tool-call format.
- `reply` has the table of those formats, and `ReplyParser`, which drives the parsing of one choice.

To add a format, write a method on `ToolCallParsers` and add a line to `TOOL_FORMATS`.
"""
