"""What parsers write to."""

from typing import Literal, NamedTuple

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
