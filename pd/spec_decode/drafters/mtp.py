"""Guesses with the checkpoint's own multi-token-prediction layer.

Its entry at a position is made from the model's hidden state there and the next token, and its result guesses the token
after that. Both roles write these entries in every step, so a page has them before it is published or sent.
"""

from collections import defaultdict
from itertools import accumulate

from torch import Tensor

from pd.backends.device import Device
from pd.core.batch import NO_PARENT, ScheduledSequence
from pd.core.engine import Work
from pd.core.sampling import SampleRequest
from pd.core.sequence import NO_STATE, Sequence
from pd.spec_decode.drafters.base import Drafter, DraftNode, DraftToken, sampling_after, top_candidates
from pd.worker.executor import Executor
from pd.worker.model_runner import ModelRunner
from wire.messages import Token


class MTPRunner(ModelRunner):
    """The layer follows each pass of the model."""

    def __init__(self, passes: Executor, device: Device, drawn: Tensor, page_tokens: int) -> None:
        super().__init__(passes, device, drawn)
        self.page_tokens = page_tokens
        self._rows: dict[tuple[int, int], int] = {}  # those of the latest pass that drew a token, by page and position

    def __call__(self, work: list[Work]) -> list[Token | None]:
        tokens = super().__call__(work)
        rows = [start + index for piece, start in _with_starts(work) for index in piece.samplings]
        self.follow(work, {row: token.id for row, token in zip(rows, tokens, strict=True) if token is not None})
        return tokens

    def follow(self, work: list[Work], drawn: dict[int, int]) -> None:
        """`drawn` has the tokens that rows of the last pass gave. A row that none follows is never read."""
        pieces, self._rows = [], {}
        for piece, start in _with_starts(work):
            following = [*piece.tokens[1:], piece.next_token or 0]
            for row in drawn.keys() & range(start, start + len(following)):
                following[row - start] = drawn[row]
                self._rows[self._cell(piece.pages, piece.start + row - start)] = row
            pieces.append(
                ScheduledSequence(
                    following, piece.start, piece.pages, piece.states, piece.num_dropped_tokens, piece.parent
                )
            )

        with self._quiet_on_error():
            self._passes.predict(pieces, None, kv_only=not drawn)

    def row_before(self, stream: Sequence) -> int | None:
        """The row that gave its latest token, if that was in the latest pass."""
        return (
            self._rows.get(self._cell(stream.pages, stream.num_computed_tokens - 1))
            if stream.num_computed_tokens
            else None
        )

    def predict(self, pieces: list[ScheduledSequence], sources: list[int]) -> None:
        with self._quiet_on_error():
            self._passes.predict(pieces, sources, kv_only=False)

    def draw(self, wanted: list[SampleRequest]) -> list[Token | None]:
        with self._quiet_on_error():
            return self._draw(self._passes.logits([each.row for each in wanted]), wanted).read()

    def _cell(self, pages: list[int], position: int) -> tuple[int, int]:
        return pages[position // self.page_tokens], position


def _with_starts(work: list[Work]) -> list[tuple[Work, int]]:
    return list(zip(work, accumulate((len(piece.tokens) for piece in work), initial=0), strict=False))


class MTPDrafter(Drafter):
    """A root's guesses come from the step before. For deeper ones the layer takes its own results as hidden states.

    A branch inherits only from pieces of its own pass, so each pass takes all the nodes that the step has asked about.
    """

    def __init__(self, runner: MTPRunner) -> None:
        self._runner = runner
        self._pages: list[int] = []
        self._trees: defaultdict[Sequence, list[DraftNode]] = defaultdict(list)  # parents first, and without the roots
        self._sources: dict[DraftNode | None, int] = {}  # where each node's result lies, for `Executor.predict`

    def begin_step(self, pages: list[int], spare_s: float) -> None:
        self._pages = pages

    def on_verified(self, work: list[Work], drawn: dict[int, int]) -> None:
        self._trees.clear()
        self._sources.clear()
        self._runner.follow(work, drawn)

    def propose(self, nodes: list[DraftNode]) -> list[list[DraftToken]]:
        rows = self._begin(nodes) if nodes[0].draft is None else self._grow(nodes)
        wanted = [SampleRequest(row, sampling_after(node), None) for node, row in rows.items()]
        tokens = dict(zip(rows, self._runner.draw(wanted) if wanted else (), strict=True))
        return [top_candidates(tokens.get(node), None) for node in nodes]

    def _begin(self, roots: list[DraftNode]) -> dict[DraftNode, int]:
        rows = {root: row for root in roots if (row := self._runner.row_before(root.sequence)) is not None}
        self._trees.clear()
        self._sources = {root: ~row for root, row in rows.items()}
        return rows

    def _grow(self, nodes: list[DraftNode]) -> dict[DraftNode, int]:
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

    def _lay_out(self, rows: dict[DraftNode, int]) -> list[ScheduledSequence]:
        """A piece for each node. A tree's first is its trunk, which its siblings inherit the stream's past from."""
        pieces: list[ScheduledSequence] = []
        for node, page in zip(rows, self._pages, strict=False):
            trunk, start = self._trees[node.sequence][0], node.position - 1
            if node is trunk:
                parent, pages = NO_PARENT, node.sequence.pages
            else:
                parent = rows[node.parent if node.parent in rows else trunk]
                pages = [*pieces[parent].pages[: start // self._runner.page_tokens], page]
            pieces.append(ScheduledSequence([node.path[-1]], start, pages, (NO_STATE, NO_STATE), parent=parent))
        return pieces
