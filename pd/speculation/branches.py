"""Lays trees out as the pieces of one pass.

A tree is cut into chains. Each has its own pages from the one that holds its first token, and the pass copies into that
page what comes before. So each guess sees its own path at its true positions, as a plain step would, and the table of
the chain in which the accepted path ends is the sequence's new table.
"""

from dataclasses import dataclass, field, replace

from pd.core.pool import pages_for
from pd.engine import Work
from pd.speculation.drafter import DraftNode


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
