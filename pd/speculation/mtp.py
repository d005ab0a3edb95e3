"""Guesses with the checkpoint's own multi-token-prediction layer.

Its entry at a position is made from the model's hidden state there and the next token, and its result guesses the token
after that. Both roles write these entries in every step, so a page has them before it is published or sent.
"""

from collections import defaultdict
from itertools import accumulate

from torch import Tensor

from pd.backends.device import Device
from pd.core.sampling import Wanted
from pd.core.sequence import NO_STATE, Sequence
from pd.engine import NO_PARENT, Work
from pd.passes import Passes
from pd.ranks.messages import Piece
from pd.runner import ModelRunner
from pd.speculation.drafter import Drafter, Guess, Node
from pd.speculation.likeliest import draw_after, guesses_of
from wire.messages import Token


class PredictingRunner(ModelRunner):
    """The layer follows each pass of the model."""

    def __init__(self, passes: Passes, device: Device, drawn: Tensor, page_tokens: int) -> None:
        super().__init__(passes, device, drawn)
        self.page_tokens = page_tokens
        self._rows: dict[tuple[int, int], int] = {}  # those of the latest pass that drew a token, by page and position

    def __call__(self, work: list[Work]) -> list[Token | None]:
        tokens = super().__call__(work)
        rows = [start + index for piece, start in _with_starts(work) for index in piece.draws]
        self.follow(work, {row: token.id for row, token in zip(rows, tokens, strict=True) if token is not None})
        return tokens

    def follow(self, work: list[Work], drawn: dict[int, int]) -> None:
        """`drawn` has the tokens that rows of the last pass gave. A row that none follows is never read."""
        pieces, self._rows = [], {}
        for piece, start in _with_starts(work):
            following = [*piece.tokens[1:], piece.following or 0]
            for row in drawn.keys() & range(start, start + len(following)):
                following[row - start] = drawn[row]
                self._rows[self._cell(piece.pages, piece.start + row - start)] = row
            pieces.append(Piece(following, piece.start, piece.pages, piece.states, piece.skipped, piece.parent))

        with self._quiet_on_error():
            self._passes.predict(pieces, None, only_cache=not drawn)

    def row_before(self, stream: Sequence) -> int | None:
        """The row that gave its latest token, if that was in the latest pass."""
        return self._rows.get(self._cell(stream.pages, stream.computed - 1)) if stream.computed else None

    def predict(self, pieces: list[Piece], sources: list[int]) -> None:
        with self._quiet_on_error():
            self._passes.predict(pieces, sources, only_cache=False)

    def draw(self, wanted: list[Wanted]) -> list[Token | None]:
        with self._quiet_on_error():
            return self._draw(self._passes.logits([each.row for each in wanted]), wanted).read()

    def _cell(self, pages: list[int], position: int) -> tuple[int, int]:
        return pages[position // self.page_tokens], position


def _with_starts(work: list[Work]) -> list[tuple[Work, int]]:
    return list(zip(work, accumulate((len(piece.tokens) for piece in work), initial=0), strict=False))


class OwnLayer(Drafter):
    """A root's guesses come from the step before. For deeper ones the layer takes its own results as hidden states.

    A branch inherits only from pieces of its own pass, so each pass takes all the nodes that the step has asked about.
    """

    def __init__(self, runner: PredictingRunner) -> None:
        self._runner = runner
        self._pages: list[int] = []
        self._trees: defaultdict[Sequence, list[Node]] = defaultdict(list)  # parents first, and without the roots
        self._sources: dict[Node | None, int] = {}  # where each node's result lies, for `Passes.predict`

    def borrow(self, pages: list[int], spare_s: float) -> None:
        self._pages = pages

    def follow(self, work: list[Work], drawn: dict[int, int]) -> None:
        self._trees.clear()
        self._sources.clear()
        self._runner.follow(work, drawn)

    def guess(self, nodes: list[Node]) -> list[list[Guess]]:
        rows = self._begin(nodes) if nodes[0].guess is None else self._grow(nodes)
        wanted = [Wanted(row, draw_after(node), None) for node, row in rows.items()]
        tokens = dict(zip(rows, self._runner.draw(wanted) if wanted else (), strict=True))
        return [guesses_of(tokens.get(node), None) for node in nodes]

    def _begin(self, roots: list[Node]) -> dict[Node, int]:
        rows = {root: row for root in roots if (row := self._runner.row_before(root.sequence)) is not None}
        self._trees.clear()
        self._sources = {root: ~row for root, row in rows.items()}
        return rows

    def _grow(self, nodes: list[Node]) -> dict[Node, int]:
        """For as many as there are pages left."""
        nodes = nodes[: len(self._pages) - sum(map(len, self._trees.values()))]
        if not nodes:
            return {}
        for node in nodes:
            self._trees[node.sequence].append(node)

        rows = {node: row for row, node in enumerate(node for tree in self._trees.values() for node in tree)}
        self._runner.predict(self._lay_out(rows), [self._sources[node.parent] for node in rows])
        self._sources.update(rows.items())
        return {node: rows[node] for node in nodes}

    def _lay_out(self, rows: dict[Node, int]) -> list[Piece]:
        """A piece for each node. A tree's first is its trunk, which its siblings inherit the stream's past from."""
        pieces: list[Piece] = []
        for node, page in zip(rows, self._pages, strict=False):
            trunk, start = self._trees[node.sequence][0], node.position - 1
            if node is trunk:
                parent, pages = NO_PARENT, node.sequence.pages
            else:
                parent = rows[node.parent if node.parent in rows else trunk]
                pages = [*pieces[parent].pages[: start // self._runner.page_tokens], page]
            pieces.append(Piece([node.path[-1]], start, pages, (NO_STATE, NO_STATE), parent=parent))
        return pieces
