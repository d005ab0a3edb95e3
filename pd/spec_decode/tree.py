"""Grows the streams' trees best first, for as long as more guesses promise more tokens a second.

Lays trees out as the pieces of one pass.

A tree is cut into chains. Each has its own pages from the one that holds its first token, and the pass copies into that
page what comes before. So each guess sees its own path at its true positions, as a plain step would, and the table of
the chain in which the accepted path ends is the sequence's new table.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import accumulate

from pd.core.engine import Work
from pd.core.page_pool import pages_for
from pd.spec_decode.budget import AcceptanceRates
from pd.spec_decode.drafters.base import Drafter, DraftNode, DraftToken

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


@dataclass(frozen=True)
class DraftAllocation:
    """Each guess needs at most one page, and with recurrent state one slot."""

    pages: list[int] = field(default_factory=list)
    slots: list[int] | None = None

    def __len__(self) -> int:
        return len(self.pages) if self.slots is None else min(len(self.pages), len(self.slots))


class TreeBatch:
    def __init__(
        self, trunks: dict[DraftNode, Work], guesses: list[DraftNode], loan: DraftAllocation, page_tokens: int
    ) -> None:
        """`guesses` has parents before their children, and likelier siblings first."""
        self.pieces: list[Work] = []
        self.rows: dict[DraftNode, int] = {}
        self.piece_of: dict[DraftNode, Work] = {}

        self._page_tokens = page_tokens
        self._pages = iter(loan.pages)
        self._slots = None if loan.slots is None else iter(loan.slots)
        self._children: dict[DraftNode | None, list[DraftNode]] = {node: [] for node in (*trunks, *guesses)}
        for node in guesses:
            self._children[node.parent].append(node)
        for root, work in trunks.items():
            self._add_chain(root, replace(work, samplings={}, logits_context=None))

    def _add_chain(self, first: DraftNode, piece: Work) -> None:
        """A state is kept only at the end of a piece, so where there is one a chain has a single node."""
        chain, forks = [first], []
        while (children := self._children[chain[-1]]) and self._slots is None:
            chain.append(children[0])
            forks += children[1:]
        forks += children

        missing = pages_for(piece.start + len(chain), self._page_tokens) - len(piece.pages)
        pages = piece.pages + [next(self._pages) for _ in range(missing)]
        piece = replace(piece, tokens=piece.tokens + [node.path[-1] for node in chain[1:]], pages=pages)
        number = len(self.pieces)
        self.pieces.append(piece)
        for node in chain:
            self.rows[node], self.piece_of[node] = len(self.rows), piece

        for fork in forks:
            start = piece.start + len(fork.path) - len(first.path)
            states = piece.states if self._slots is None else (piece.states[1], next(self._slots))
            shared = pages[: start // self._page_tokens]
            self._add_chain(
                fork, Work([fork.path[-1]], start, shared, {}, None, states, piece.num_dropped_tokens, number)
            )
