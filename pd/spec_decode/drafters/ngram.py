"""Drafts by n-gram lookup: it proposes what followed the sequence's latest tokens where they occurred before."""

from array import array
from weakref import WeakKeyDictionary

import numpy as np

from pd.core.sequence import Sequence
from pd.spec_decode.drafters.base import Drafter, DraftNode, DraftToken

MAX_MATCH_TOKENS = 32
MATCHES_PER_LENGTH = 4
NUM_CANDIDATES = 3

Matches = dict[int, int]
"""Earlier occurrences of the sequence's last tokens: the length of each, by the position of its last token."""


class NgramDrafter(Drafter):
    """Searches the sequence's own tokens. A draft token's state is the matches that it extends."""

    def __init__(self) -> None:
        self._texts: WeakKeyDictionary[Sequence, array[int]] = WeakKeyDictionary()

    def propose(self, nodes: list[DraftNode]) -> list[list[DraftToken]]:
        return [_proposals(node, node.draft.state if node.draft else self._search(node.sequence)) for node in nodes]

    def _search(self, sequence: Sequence) -> Matches:
        """Finds earlier occurrences of the sequence's last tokens, and keeps the latest few of each length."""
        packed = self._texts.setdefault(sequence, array("i"))
        packed.extend(sequence.tokens[len(packed) :])
        text = np.array(packed)

        matches: Matches = {}
        ends = np.flatnonzero(text[:-1] == text[-1])
        for length in range(1, min(MAX_MATCH_TOKENS + 1, len(text))):
            if not len(ends):
                break
            matches |= dict.fromkeys(ends[-MATCHES_PER_LENGTH:].tolist(), length)
            ends = ends[(ends >= length) & (text[ends - length] == text[-1 - length])]
        return matches


def _proposals(node: DraftNode, matches: Matches) -> list[DraftToken]:
    """Proposes the tokens that follow the matches: the longest match first, and among equals the latest.

    A match may run on into the node's own path. The prior rises with the match's length, and falls with the number of
    rivals: other tokens whose match is over half as long.
    """
    tokens = node.sequence.tokens
    followers: dict[int, Matches] = {}
    for end in sorted(matches, key=lambda end: (matches[end], end), reverse=True):
        token = tokens[end + 1] if end + 1 < len(tokens) else node.path[end + 1 - len(tokens)]
        followers.setdefault(token, {})[end + 1] = matches[end] + 1

    lengths = [min(max(longer.values()) - 1, MAX_MATCH_TOKENS) for longer in followers.values()]
    drafts = []
    for rank, (token, longer) in enumerate(list(followers.items())[:NUM_CANDIDATES]):
        rivals = sum(2 * other > lengths[rank] for other in lengths) - 1
        bucket = lengths[rank].bit_length(), min(rank, 1), min(rivals, 2)
        drafts.append(DraftToken(token, bucket, lengths[rank] / (lengths[rank] + 3) / (1 + rivals), longer))
    return drafts
