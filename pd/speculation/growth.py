"""Grows the streams' trees best first, for as long as more guesses promise more tokens a second."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

from pd.speculation.drafter import Drafter, DraftNode, DraftToken
from pd.speculation.odds import AcceptanceRates

MIN_PATH_PROB = 0.15
"""The drafter is not asked what follows a less likely node."""


@dataclass(frozen=True)
class TreeBuilder:
    drafter: Drafter
    odds: AcceptanceRates
    now: Callable[[], float]

    def grow(self, roots: list[DraftNode], prices: list[float], plain_s: float) -> list[DraftNode]:
        """The guesses to verify, likeliest first, and so parents before their children."""
        guesses: list[DraftNode] = []
        chosen: list[DraftNode] = []
        asked, began_at = roots, self.now()
        while asked:
            asked_at = self.now()
            for node, answers in zip(asked, self.drafter.propose(asked), strict=True):
                guesses += self._attach(node, answers)
            guesses.sort(key=lambda node: -node.path_prob)

            spent, round_price = (self.now() - began_at) / plain_s, (self.now() - asked_at) / plain_s
            tokens = accumulate((node.path_prob for node in guesses), initial=float(len(roots)))
            rates = [expected / (spent + price) for expected, price in zip(tokens, prices, strict=False)]
            chosen = guesses[: rates.index(max(rates))]

            asked = [node for node in chosen if node.children is None and node.path_prob >= MIN_PATH_PROB]
            if sum(node.path_prob * node.accept_prob for node in asked) < max(rates) * round_price:
                break
        return chosen

    def _attach(self, node: DraftNode, guesses: list[DraftToken]) -> list[DraftNode]:
        """Nothing is drawn after a sequence's last token, so there is no use in guessing that one."""
        sequence, node.children = node.sequence, {}
        assert sequence.sampling is not None
        for guess in guesses if node.position + 2 < sequence.max_length else ():
            if guess.token not in sequence.sampling.stop_tokens:
                odds = self.odds.of(sequence, guess)
                path = (*node.path, guess.token)
                node.children[guess.token] = DraftNode(sequence, node, guess, path, odds, node.path_prob * odds)
        return list(node.children.values())
