"""Grows the streams' trees best first, for as long as more guesses promise more tokens a second."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

from pd.speculation.drafter import Drafter, Guess, Node
from pd.speculation.odds import Odds

LEAST_CHANCE = 0.15
"""The drafter is not asked what follows a less likely node."""


@dataclass(frozen=True)
class Grower:
    drafter: Drafter
    odds: Odds
    now: Callable[[], float]

    def grow(self, roots: list[Node], prices: list[float], plain_s: float) -> list[Node]:
        """The guesses to verify, likeliest first, and so parents before their children."""
        guesses: list[Node] = []
        chosen: list[Node] = []
        asked, began_at = roots, self.now()
        while asked:
            asked_at = self.now()
            for node, answers in zip(asked, self.drafter.guess(asked), strict=True):
                guesses += self._attach(node, answers)
            guesses.sort(key=lambda node: -node.chance)

            spent, round_price = (self.now() - began_at) / plain_s, (self.now() - asked_at) / plain_s
            tokens = accumulate((node.chance for node in guesses), initial=float(len(roots)))
            rates = [expected / (spent + price) for expected, price in zip(tokens, prices, strict=False)]
            chosen = guesses[: rates.index(max(rates))]

            asked = [node for node in chosen if node.children is None and node.chance >= LEAST_CHANCE]
            if sum(node.chance * node.odds for node in asked) < max(rates) * round_price:
                break
        return chosen

    def _attach(self, node: Node, guesses: list[Guess]) -> list[Node]:
        """Nothing is drawn after a sequence's last token, so there is no use in guessing that one."""
        sequence, node.children = node.sequence, {}
        assert sequence.sampling is not None
        for guess in guesses if node.position + 2 < sequence.longest else ():
            if guess.token not in sequence.sampling.stop_tokens:
                odds = self.odds.of(sequence, guess)
                path = (*node.path, guess.token)
                node.children[guess.token] = Node(sequence, node, guess, path, odds, node.chance * odds)
        return list(node.children.values())
