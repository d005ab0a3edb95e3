"""How often each kind of guess has been right of late."""

from collections.abc import Hashable

from pd.core.sampling import GREEDY_BELOW
from pd.core.sequence import Sequence
from pd.speculation.drafter import DraftNode, DraftToken

PRIOR_TRIES = 2
MEMORY = 0.99


class AcceptanceRates:
    def __init__(self) -> None:
        self._hits_and_tries: dict[Hashable, tuple[float, float]] = {}

    def of(self, sequence: Sequence, guess: DraftToken) -> float:
        hits, tries = self._hits_and_tries.get(_kind(sequence, guess), (0, 0))
        return (hits + PRIOR_TRIES * guess.prior) / (tries + PRIOR_TRIES)

    def learn(self, root: DraftNode, drawn: list[int]) -> None:
        """Also from guesses that were not verified, so a budget of zero can rise again."""
        for node, token in root.along(drawn):
            for child in (node.children or {}).values():
                assert child.draft is not None
                kind = _kind(root.sequence, child.draft)
                hits, tries = self._hits_and_tries.get(kind, (0, 0))
                self._hits_and_tries[kind] = MEMORY * hits + (child.draft.token == token), MEMORY * tries + 1


def _kind(sequence: Sequence, guess: DraftToken) -> Hashable:
    assert sequence.sampling is not None
    return guess.bucket, sequence.sampling.temperature < GREEDY_BELOW
