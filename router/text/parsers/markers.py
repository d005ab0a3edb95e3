"""Finds markers, such as tags and stop strings, in text that arrives in pieces."""

from collections.abc import Sequence


class MarkerMatcher:
    """Matches a set of markers one character at a time, so the result does not depend on how the text is split."""

    def __init__(self, markers: Sequence[str]) -> None:
        self.held = ""
        """The text that is held back because it may be the start of a marker."""

        self._markers = sorted(markers, key=len, reverse=True)
        self._first_characters = {marker[0] for marker in markers}

    def count_unmarked(self, characters: Sequence[str], start: int) -> int:
        """Counts the characters from `start` on that `step` would only pass through, so that a caller can skip it."""
        end = start
        while not self.held and end < len(characters) and characters[end] not in self._first_characters:
            end += 1
        return end - start

    def step(self, character: str) -> tuple[str, str | None]:
        """Consumes one character. Returns the text that is now known to be no marker, and the marker that ends here.

        If several markers end here, the longest is returned.
        """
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
        """Does `step` for each character of the text, up to the first marker. What follows that marker is dropped."""
        num_unmarked = self.count_unmarked(text, 0)
        passed = [text[:num_unmarked]]
        for character in text[num_unmarked:]:
            released, marker = self.step(character)
            passed.append(released)
            if marker is not None:
                return "".join(passed), marker
        return "".join(passed), None
