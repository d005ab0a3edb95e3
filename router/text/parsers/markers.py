"""Finds markers in text that comes in pieces. It goes by characters, so how the text is split cannot matter."""

from collections.abc import Sequence


class MarkerMatcher:
    def __init__(self, markers: Sequence[str]) -> None:
        self.held = ""
        """Text that a marker may start with."""

        self._markers = sorted(markers, key=len, reverse=True)

    def step(self, character: str) -> tuple[str, str | None]:
        """The text that is now known to be no marker, and the marker that ends here: the longest, if several do."""
        text = self.held + character
        for marker in self._markers:
            if text.endswith(marker):
                self.held = ""
                return text.removesuffix(marker), marker

        start = 0
        while start < len(text) and not any(marker.startswith(text[start:]) for marker in self._markers):
            start += 1
        self.held = text[start:]
        return text[:start], None

    def scan(self, text: str) -> tuple[str, str | None]:
        """The same for many characters. What follows a marker is dropped."""
        passed = []
        for character in text:
            released, marker = self.step(character)
            passed.append(released)
            if marker is not None:
                return "".join(passed), marker
        return "".join(passed), None
