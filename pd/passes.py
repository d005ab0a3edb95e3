"""Passes of this process's share of the model, over inputs that stay in place so that a pass can be replayed."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from pd.backends.base import Batch
from pd.backends.device import Device, Replay
from pd.core.pool import pages_for
from pd.core.sequence import NO_STATE
from pd.engine import NO_PARENT, Work
from pd.models.base import Model, Watch
from pd.models.ranks import Ranks
from pd.node.sizing import Size
from pd.ranks.messages import Piece


class Passes(Protocol):
    def forward(self, work: Sequence[Work | Piece], *, only_cache: bool) -> None:
        """With `only_cache` it has ended when it returns. Else it ends before the logits are drawn from."""

    def predict(self, work: Sequence[Work | Piece], sources: list[int] | None, *, only_cache: bool) -> None:
        """A pass of the multi-token-prediction layer, whose rows each take a hidden state beside their token.

        Without sources it follows a forward pass row by row, and has ended when it returns. Else a source is a row of
        the last pass, or as ~n the n-th row of the last one that had no sources.
        """

    def logits(self, rows: list[int]) -> Tensor:
        """For these rows of the last pass."""


class Limits(NamedTuple):
    rows: int
    sequences: int
    context: int
    hidden_size: int
    guesses: int = 0  # of the rows and sequences, those for trees. With none, a pass can have no branch.
    predicts: bool = False  # whether the model has its multi-token-prediction layer

    @property
    def requests(self) -> int:
        return self.sequences - self.guesses


class ModelPasses:
    def __init__(self, model: Model, device: Device, ranks: Ranks, pool: Tensor, size: Size, limits: Limits) -> None:
        self._device = device
        self._ranks = ranks
        self._size = size
        self._limits = limits
        layout, border = size.layout, (size.pages + 1) * size.layout.page_bytes
        self._areas = {
            "token": pool[:border].view(-1, layout.page_bytes),
            "sequence": pool[border:].view(-1, layout.state_bytes or 1),
        }

        # One more sequence fills a batch up to its bucket.
        sequences, pages = limits.sequences + 1, pages_for(max(limits.context, limits.rows), layout.page_tokens)
        shapes = [*3 * [(limits.rows,)], (sequences + 1,), (sequences, pages), (sequences, 2), (limits.rows,)]
        shapes += [(sequences + 1,)] * (limits.guesses > 0)
        self._staged = [np.zeros(shape, np.int32) for shape in shapes]
        self._inputs = [device.upload(array) for array in self._staged]
        self._model = model
        batch = self._batch = Batch(*self._inputs)

        self.drawn = device.upload(np.zeros(limits.sequences, np.int32))
        """On rank 0, the latest step's tokens, for a step that starts ahead."""

        self._hidden = torch.empty(0)
        last_rows = self._last_rows = device.upload(np.zeros((limits.sequences, limits.hidden_size), np.float32))
        self._forward = device.record(lambda rows: model.forward(batch.first(rows), self.cache), limits.rows)
        self._logits = device.record(lambda rows: model.logits(last_rows[:rows]), limits.sequences)
        if limits.predicts:
            self._fill = self._forward  # That layer needs every row's hidden state.
            self._followed = self._fed = device.upload(np.zeros((limits.rows, limits.hidden_size), np.float32))
            self._predict = {only_cache: self._record_prediction(only_cache) for only_cache in (False, True)}
        else:
            self._fill = device.record(
                lambda rows: model.forward(batch.first(rows), self.cache, only_cache=True), limits.rows
            )

    def forward(self, work: Sequence[Work | Piece], *, only_cache: bool) -> None:
        self._device.activate()
        rows = self._pack(self._padded(work))
        if any(piece.tokens[0] < 0 for piece in work):
            tokens = self._inputs[0][:rows]
            drawn = self._ranks.gather(self.drawn[None])[0, 0] if self._ranks.count > 1 else self.drawn
            tokens.copy_(torch.where(tokens < 0, drawn[(~tokens).clamp(min=0)], tokens))

        self._hidden = self._fill(rows) if only_cache else self._forward(rows)
        if only_cache:
            self._device.wait()

    def predict(self, work: Sequence[Work | Piece], sources: list[int] | None, *, only_cache: bool) -> None:
        rows = self._pack(self._padded(work))
        if sources is None:
            self._fed[:rows] = self._hidden
        else:
            self._fed[: len(sources)] = torch.cat([self._hidden, self._followed])[
                self._device.upload(np.array(sources))
            ]

        self._hidden = self._predict[only_cache](rows)
        if sources is None:
            self._followed = self._hidden.flip(0)  # A copy, whose row ~n is the pass's n-th.
            self._device.wait()

    def logits(self, rows: list[int]) -> Tensor:
        count, wanted = len(rows), self._device.upload(np.array(rows))
        torch.index_select(self._hidden, 0, wanted, out=self._last_rows[:count])
        return self._logits(self._device.padded(count, self._limits.sequences))[:count]

    def run_eagerly(self) -> Tensor:
        """Runs a row of padding through every layer without replaying anything, and returns its logits."""
        self._device.activate()
        batch = self._batch.first(self._pack([self.filler(1)]))
        hidden = self._model.forward(batch, self.cache)
        if self._limits.predicts:
            hidden = self._model.predict(batch, self.cache, hidden)
        return self._model.logits(hidden)

    def watched(self, watch: Watch) -> Self:
        """Passes over the same pool that show their queries. On the cpu, `watch` runs once, as they are recorded."""
        other = copy.copy(self)
        other._forward = self._device.record(
            lambda rows: self._model.forward(self._batch.first(rows), self.cache, watch=watch), self._limits.rows
        )
        return other

    def filler(self, rows: int) -> Piece:
        """Rows that write only to the page and the slot that no sequence ever gets."""
        size = self._size
        return Piece(
            [0] * rows, 0, [size.pages] * pages_for(rows, size.layout.page_tokens), (NO_STATE, size.state_slots)
        )

    def _record_prediction(self, only_cache: bool) -> Replay:
        def run(rows: int) -> Tensor:
            return self._model.predict(self._batch.first(rows), self.cache, self._fed[:rows], only_cache=only_cache)

        return self._device.record(run, self._limits.rows)

    def _padded(self, work: Sequence[Work | Piece]) -> Sequence[Work | Piece]:
        rows = sum(len(piece.tokens) for piece in work)
        missing = self._device.padded(rows, self._limits.rows) - rows
        return [*work, self.filler(missing)] if missing else work

    def _pack(self, work: Sequence[Work | Piece]) -> int:
        """Fills the batch, and returns its count of rows."""
        tokens, positions, owners, starts, tables, states, angles, *parents = self._staged
        ends = [0]
        for owner, piece in enumerate(work):
            rows = slice(ends[-1], ends[-1] + len(piece.tokens))
            tokens[rows] = piece.tokens
            positions[rows] = range(piece.start, piece.start + len(piece.tokens))
            angles[rows] = positions[rows] + piece.skipped if piece.skipped else positions[rows]
            owners[rows] = owner
            tables[owner, : len(piece.pages)] = piece.pages
            states[owner] = piece.states
            ends.append(rows.stop)
        starts[: len(ends)] = ends
        if parents:
            parents[0][: len(ends)] = [*(piece.parent for piece in work), NO_PARENT]
        else:
            assert all(piece.parent == NO_PARENT for piece in work)

        if self._device.is_asynchronous:  # Else the inputs are these very arrays.
            table = np.s_[: len(work), : max(len(piece.pages) for piece in work)]
            by_row, by_border = np.s_[: ends[-1]], np.s_[: len(ends)]
            used: list[Any] = [*3 * [by_row], by_border, table, np.s_[: len(work)], by_row, by_border]
            for array, tensor, part in zip(self._staged, self._inputs, used, strict=False):
                tensor[part] = self._device.upload(np.ascontiguousarray(array[part]))
        return ends[-1]

    def cache(self, name: str, layer: int) -> Tensor:
        layout = self._size.layout
        plane = next(plane for plane in layout.planes if plane.name == name)
        start = layout.plane_offset(plane) + plane.layers.index(layer) * layout.layer_stride(plane)
        area, heads = self._areas[plane.per], len(plane.heads_on(0, layout.ranks))
        numbers = area[:, start : start + layout.layer_stride(plane)].view(getattr(torch, plane.dtype))
        return torch.unflatten(numbers, 1, (heads, layout.page_tokens, -1) if plane.per == "token" else (heads, -1))
