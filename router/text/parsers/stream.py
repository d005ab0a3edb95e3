"""The input and the output of a parser: it reads a `CharStream` and writes to a `DeltaWriter`.

A parser is a generator that yields when it has run out of text. It sees one character at a time and cannot tell where a
token ended, so every split of a reply parses alike.
"""

from collections.abc import Callable, Generator, Sequence
from typing import Literal, NamedTuple, TypeVar

from router.text.parsers.markers import MarkerMatcher

Kind = Literal["content", "reasoning", "call", "arguments"]

T = TypeVar("T")
Parsing = Generator[None, None, T]
Sink = Callable[[str], None]


class EndOfText(Exception):
    """Raised when a parser needs more text and the reply has ended."""


class CharStream:
    """A reply's text so far, and a parser's position in it. Call its methods with `yield from`."""

    def __init__(self) -> None:
        self.characters: list[str] = []
        self.position = 0  # A parser may move it back, to backtrack.
        self.is_complete = False

    def peek(self) -> Parsing[str]:
        """Returns the next character without consuming it, or an empty string at the end of the reply."""
        while self.position == len(self.characters) and not self.is_complete:
            yield
        return self.characters[self.position] if self.position < len(self.characters) else ""

    def next(self) -> Parsing[str]:
        character = yield from self.peek()
        if not character:
            raise EndOfText
        self.position += 1
        return character

    def skip_space(self) -> Parsing[None]:
        while (yield from self.peek()).isspace():
            self.position += 1

    def take(self, *words: str) -> Parsing[bool]:
        """Consumes these words, with any white space before each, and returns True.

        If they do not follow, it consumes nothing.
        """
        start = self.position
        for word in words:
            yield from self.skip_space()
            for wanted in word:
                if (yield from self.peek()) != wanted:
                    self.position = start
                    return False
                self.position += 1
        return True

    def pass_until(self, markers: Sequence[str], sink: Sink) -> Parsing[str]:
        """Passes text to `sink` up to the first of the markers. Consumes that marker and returns it.

        If the reply ends before any marker, it passes all the text and raises EndOfText.
        """
        matcher = MarkerMatcher(markers)
        while (yield from self.peek()):
            if num_unmarked := matcher.count_unmarked(self.characters, self.position):
                sink("".join(self.characters[self.position : self.position + num_unmarked]))
                self.position += num_unmarked
                continue
            released, marker = matcher.step((yield from self.next()))
            sink(released)
            if marker is not None:
                return marker
        sink(matcher.held)
        raise EndOfText

    def read_until(self, *markers: str) -> Parsing[str]:
        """Returns the text up to the first of the markers, and consumes that marker."""
        pieces: list[str] = []
        yield from self.pass_until(markers, pieces.append)
        return "".join(pieces)

    def pass_json(self, sink: Sink) -> Parsing[None]:
        """Passes one JSON object, array or string to `sink`.

        Only brackets and quotes are tracked, and nothing is validated.
        """
        depth = 0
        in_string = False
        escaped = False
        while True:
            character = yield from self.next()
            sink(character)
            if in_string:
                in_string = escaped or character != '"'
                escaped = character == "\\" and not escaped
            else:
                in_string = character == '"'
                depth += (character in "{[") - (character in "]}")
            if depth <= 0 and not in_string:
                return


class TextDelta(NamedTuple):
    """A piece of parsed output.

    For the kind `call`, the text is the function's name, and `arguments` deltas follow it.
    """

    kind: Kind
    text: str


class DeltaWriter:
    """Collects a parser's output. It drops the white space that only separates reasoning and tool calls from content.

    Tool calls beyond `max_calls` are dropped too.
    """

    def __init__(self, max_calls: int | None) -> None:
        self.num_calls = 0
        self._max_calls = max_calls
        self._ready: list[tuple[Kind, list[str]]] = []
        self._held_space = ""
        self._last_kind: Kind | None = None

    def content(self, text: str) -> None:
        self._add_text("content", text)

    def reasoning(self, text: str) -> None:
        self._add_text("reasoning", text)

    def call(self, name: str) -> None:
        self.num_calls += 1
        self.mark_boundary()
        self._add_to_call("call", name)

    def arguments(self, text: str) -> None:
        self._add_to_call("arguments", text)

    def mark_boundary(self) -> None:
        """Drops the white space on both sides of this point."""
        self._held_space = ""
        self._last_kind = "call"

    def finish(self) -> None:
        """Writes the trailing white space of the content, once the reply has ended."""
        if self._last_kind in (None, "content"):
            self._add("content", self._held_space)

    def take(self) -> list[TextDelta]:
        """Returns the deltas that were written since the last call."""
        ready, self._ready = self._ready, []
        return [TextDelta(kind, "".join(pieces)) for kind, pieces in ready]

    def _add_text(self, kind: Kind, text: str) -> None:
        """Adds the text, and holds back the white space at its end until more text of the same kind follows."""
        body = text.rstrip()
        if body:
            self._add(kind, self._held_space + body if self._last_kind in (None, kind) else body.lstrip())
            self._held_space = ""
            self._last_kind = kind
        self._held_space += text[len(body) :]

    def _add_to_call(self, kind: Kind, text: str) -> None:
        if self._max_calls is None or self.num_calls <= self._max_calls:
            self._add(kind, text)

    def _add(self, kind: Kind, text: str) -> None:
        if kind != "call" and self._ready and self._ready[-1][0] == kind:
            self._ready[-1][1].append(text)
        elif text or kind == "call":
            self._ready.append((kind, [text]))
