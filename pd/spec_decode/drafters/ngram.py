"""Guesses that a sequence goes on as it did where its latest tokens stood before."""

from array import array
from weakref import WeakKeyDictionary

import numpy as np

from pd.core.sequence import Sequence
from pd.spec_decode.drafters.base import Drafter, DraftNode, DraftToken

LONGEST_MATCH = 32
MATCHES_A_LENGTH = 4
GUESSES = 3

Matches = dict[int, int]
"""From the position of an earlier run's last token to the run's length."""


class NgramDrafter(Drafter):
    def __init__(self) -> None:
        self._texts: WeakKeyDictionary[Sequence, array[int]] = WeakKeyDictionary()

    def propose(self, nodes: list[DraftNode]) -> list[list[DraftToken]]:
        return [_guesses(node, node.draft.state if node.draft else self._search(node.sequence)) for node in nodes]

    def _search(self, sequence: Sequence) -> Matches:
        packed = self._texts.setdefault(sequence, array("i"))
        packed.extend(sequence.tokens[len(packed) :])
        text = np.array(packed)

        matches: Matches = {}
        ends = np.flatnonzero(text[:-1] == text[-1])
        for length in range(1, min(LONGEST_MATCH + 1, len(text))):
            if not len(ends):
                break
            matches |= dict.fromkeys(ends[-MATCHES_A_LENGTH:].tolist(), length)
            ends = ends[(ends >= length) & (text[ends - length] == text[-1 - length])]
        return matches


def _guesses(node: DraftNode, matches: Matches) -> list[DraftToken]:
    """The longest match goes first, and among equals the latest. One may run on into the node's own path."""
    tokens = node.sequence.tokens
    followers: dict[int, Matches] = {}
    for end in sorted(matches, key=lambda end: (matches[end], end), reverse=True):
        token = tokens[end + 1] if end + 1 < len(tokens) else node.path[end + 1 - len(tokens)]
        followers.setdefault(token, {})[end + 1] = matches[end] + 1

    lengths = [min(max(longer.values()) - 1, LONGEST_MATCH) for longer in followers.values()]
    guesses = []
    for rank, (token, longer) in enumerate(list(followers.items())[:GUESSES]):
        rivals = sum(2 * other > lengths[rank] for other in lengths) - 1
        kind = lengths[rank].bit_length(), min(rank, 1), min(rivals, 2)
        guesses.append(DraftToken(token, kind, lengths[rank] / (lengths[rank] + 3) / (1 + rivals), longer))
    return guesses
