"""Cuts a prompt into windows for the scorer, and selects the chunks with the best scores."""

from collections.abc import Generator, Sequence

import numpy as np
from numpy.typing import NDArray

CHUNK_TOKENS = 32
"""Tokens are kept or dropped in chunks of this size, which have nothing to do with the scheduler's chunks."""

HEAD_TOKENS = 64
TAIL_TOKENS = 96
"""The head and the tail are always kept. The tail starts at a chunk boundary, so it may have up to 31 tokens more."""

WINDOW_TOKENS = 1024
"""The most tokens in a window: the head, one part of the body, and the tail.

So the scorer's cost is linear in the prompt's length, and its context length limits no prompt.
"""

_PART_TOKENS = WINDOW_TOKENS - HEAD_TOKENS - TAIL_TOKENS - CHUNK_TOKENS

Scores = NDArray[np.float32]
ScoringRun = Generator[Scores | None, None, None]
"""The scoring of one window. It yields after each forward pass: None, and at the end a score for each token."""


class ChunkSelector:
    """Collects the scores of one prompt, window by window, and then selects what to keep."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self.tokens = tokens
        self._tail_start = (len(tokens) - TAIL_TOKENS) // CHUNK_TOKENS * CHUNK_TOKENS
        assert self._tail_start > HEAD_TOKENS
        self._part_starts = range(HEAD_TOKENS, self._tail_start, _PART_TOKENS)
        self._scores: list[Scores] = []  # for each part of the body so far

    @property
    def windows_left(self) -> int:
        return len(self._part_starts) - len(self._scores)

    def window(self) -> list[int]:
        """Returns the tokens of the next window to score."""
        start = self._part_starts[len(self._scores)]
        part = self.tokens[start : min(start + _PART_TOKENS, self._tail_start)]
        return [*self.tokens[:HEAD_TOKENS], *part, *self.tokens[self._tail_start :]]

    def add_scores(self, scores: Scores) -> None:
        """Records the scores of the current window, and moves on to the next."""
        self._scores.append(scores[HEAD_TOKENS : self._tail_start - len(self.tokens)])

    def runs(self, fraction: float) -> tuple[tuple[int, int], ...]:
        """Returns the token ranges to keep: the head, the tail, and the best chunks within `fraction` of the prompt.

        Of chunks with equal scores, the earlier is kept. Ranges that touch are merged.
        """
        room = int(fraction * len(self.tokens)) - HEAD_TOKENS - (len(self.tokens) - self._tail_start)
        best = np.argsort(-self._chunk_scores(), kind="stable")[: max(0, room // CHUNK_TOKENS)]
        starts = sorted(HEAD_TOKENS + CHUNK_TOKENS * int(chunk) for chunk in best)

        ranges = [(start, start + CHUNK_TOKENS) for start in starts]
        ranges.append((self._tail_start, len(self.tokens)))
        runs = [(0, HEAD_TOKENS)]
        for start, end in ranges:
            last_start, last_end = runs[-1]
            if last_end == start:
                runs[-1] = (last_start, end)
            else:
                runs.append((start, end))
        return tuple(runs)

    def _chunk_scores(self) -> NDArray[np.float64]:
        """Scores each chunk by the best chunk-long stretch whose middle lies in it.

        So an important sentence that crosses a chunk boundary raises the scores of both chunks.
        """
        padded = np.pad(np.concatenate(self._scores), CHUNK_TOKENS // 2)
        stretches = np.convolve(padded, np.ones(CHUNK_TOKENS + 1), "valid")
        return np.asarray(stretches.reshape(-1, CHUNK_TOKENS).max(axis=1))
