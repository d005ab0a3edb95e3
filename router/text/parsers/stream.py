"""What parsers write to.

What parsers read from. A parser is a generator that yields when it has run out of text.

It sees one character at a time and cannot tell where a token ended, so every split of a reply parses alike.
"""

from collections.abc import Callable, Generator, Sequence
from typing import Literal, NamedTuple, TypeVar

from router.text.parsers.markers import MarkerMatcher

Kind = Literal["content", "reasoning", "call", "arguments"]


class TextDelta(NamedTuple):
    """A call's text is its function's name, and the arguments that follow are its own."""

    kind: Kind
    text: str


class DeltaWriter:
    """Drops the white space that only sets reasoning and calls off from the content."""

    def __init__(self, max_calls: int | None) -> None:
        self.num_calls = 0
        self._max_calls = max_calls
        self._ready: list[tuple[Kind, list[str]]] = []
        self._space = ""
        self._last: Kind | None = None

    def content(self, text: str) -> None:
        self._add_prose("content", text)

    def reasoning(self, text: str) -> None:
        self._add_prose("reasoning", text)

    def call(self, name: str) -> None:
        self.num_calls += 1
        self.mark_boundary()
        self._add_to_call("call", name)

    def arguments(self, text: str) -> None:
        self._add_to_call("arguments", text)

    def mark_boundary(self) -> None:
        """Drops the white space on both sides of this point."""
        self._space, self._last = "", "call"

    def finish(self) -> None:
        if self._last in (None, "content"):
            self._add("content", self._space)

    def take(self) -> list[TextDelta]:
        ready, self._ready = self._ready, []
        return [TextDelta(kind, "".join(pieces)) for kind, pieces in ready]

    def _add_prose(self, kind: Kind, text: str) -> None:
        for character in text:
            if not character.isspace():
                self._add(kind, (self._space if self._last in (None, kind) else "") + character)
                self._space, self._last = "", kind
            else:
                self._space += character

    def _add_to_call(self, kind: Kind, text: str) -> None:
        if self._max_calls is None or self.num_calls <= self._max_calls:
            self._add(kind, text)

    def _add(self, kind: Kind, text: str) -> None:
        if kind != "call" and self._ready and self._ready[-1][0] == kind:
            self._ready[-1][1].append(text)
        elif text or kind == "call":
            self._ready.append((kind, [text]))


T = TypeVar("T")
Parsing = Generator[None, None, T]
Sink = Callable[[str], None]


class EndOfText(Exception):
    """The reply has no more text."""


class CharStream:
    def __init__(self) -> None:
        self.characters: list[str] = []
        self.position = 0  # A parser may set it back.
        self.is_complete = False

    def peek(self) -> Parsing[str]:
        """Empty at the end."""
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
        """Reads these words, with any white space before each, or else reads nothing."""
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
        """Passes text on as far as the first marker, and returns that."""
        scanner = MarkerMatcher(markers)
        while (yield from self.peek()):
            released, marker = scanner.step((yield from self.next()))
            sink(released)
            if marker is not None:
                return marker
        sink(scanner.held)
        raise EndOfText

    def read_until(self, *markers: str) -> Parsing[str]:
        pieces: list[str] = []
        yield from self.pass_until(markers, pieces.append)
        return "".join(pieces)

    def pass_json(self, sink: Sink) -> Parsing[None]:
        """Passes on one object, array or string, as far as its brackets or quotes tell."""
        depth, in_string, escaped = 0, False, False
        while True:
            character = yield from self.next()
            sink(character)
            if in_string:
                in_string, escaped = escaped or character != '"', character == "\\" and not escaped
            else:
                in_string = character == '"'
                depth += (character in "{[") - (character in "]}")
            if depth <= 0 and not in_string:
                return
