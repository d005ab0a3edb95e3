"""Cuts a prompt into windows for the scorer, and picks its best chunks by their scores."""

from collections.abc import Generator, Sequence

import numpy as np
from numpy.typing import NDArray

CHUNK_TOKENS = 32
HEAD_TOKENS = 64
TAIL_TOKENS = 96
"""The tail starts at a chunk's border, so it may have up to 31 more."""

WINDOW_TOKENS = 1024
"""The head, a part of the body, and the tail. So the scorer's cost is linear, and its context limits no prompt."""

_PART_TOKENS = WINDOW_TOKENS - HEAD_TOKENS - TAIL_TOKENS - CHUNK_TOKENS

Scores = NDArray[np.float32]
ScoringRun = Generator[Scores | None, None, None]
"""Yields after each pass over a window: None, and at last a score for each of its tokens."""


class ChunkSelector:
    def __init__(self, tokens: Sequence[int]) -> None:
        self.tokens = tokens
        self._tail = (len(tokens) - TAIL_TOKENS) // CHUNK_TOKENS * CHUNK_TOKENS
        assert self._tail > HEAD_TOKENS
        self._starts = range(HEAD_TOKENS, self._tail, _PART_TOKENS)
        self._scores: list[Scores] = []  # for each part of the body so far

    @property
    def windows_left(self) -> int:
        return len(self._starts) - len(self._scores)

    def window(self) -> list[int]:
        """The next to be read."""
        start = self._starts[len(self._scores)]
        part = self.tokens[start : min(start + _PART_TOKENS, self._tail)]
        return [*self.tokens[:HEAD_TOKENS], *part, *self.tokens[self._tail :]]

    def add_scores(self, scores: Scores) -> None:
        """Those of the window."""
        self._scores.append(scores[HEAD_TOKENS : self._tail - len(self.tokens)])

    def runs(self, share: float) -> tuple[tuple[int, int], ...]:
        """The head, the tail, and the best chunks for which the share has room. Ties go to the earlier."""
        room = int(share * len(self.tokens)) - HEAD_TOKENS - (len(self.tokens) - self._tail)
        best = np.argsort(-self._chunk_scores(), kind="stable")[: max(0, room // CHUNK_TOKENS)]
        starts = sorted(HEAD_TOKENS + CHUNK_TOKENS * int(chunk) for chunk in best)

        runs = [(0, HEAD_TOKENS)]
        for start, end in (*((start, start + CHUNK_TOKENS) for start in starts), (self._tail, len(self.tokens))):
            runs.append((runs.pop()[0] if runs[-1][1] == start else start, end))
        return tuple(runs)

    def _chunk_scores(self) -> NDArray[np.float64]:
        """That of the best stretch whose middle is in the chunk. A sentence across a border then brings both sides."""
        padded = np.pad(np.concatenate(self._scores), CHUNK_TOKENS // 2)
        stretches = np.convolve(padded, np.ones(CHUNK_TOKENS + 1), "valid")
        return np.asarray(stretches.reshape(-1, CHUNK_TOKENS).max(axis=1))
