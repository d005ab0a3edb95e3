"""Passes of this process's share of the model, over inputs that stay in place so that a pass can be replayed."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from pd.backends.base import Batch
from pd.backends.device import Device, Replay
from pd.core.batch import NO_PARENT, ScheduledSequence
from pd.core.engine import Work
from pd.core.page_pool import pages_for
from pd.core.sequence import NO_STATE
from pd.models.base import CausalLM, QueryHook
from pd.models.parallel import TPGroup
from pd.worker.memory_plan import MemoryPlan


class Executor(Protocol):
    def forward(self, work: Sequence[Work | ScheduledSequence], *, kv_only: bool) -> None:
        """With `kv_only` it has ended when it returns. Else it ends before the logits are drawn from."""

    def predict(self, work: Sequence[Work | ScheduledSequence], sources: list[int] | None, *, kv_only: bool) -> None:
        """A pass of the multi-token-prediction layer, whose rows each take a hidden state beside their token.

        Without sources it follows a forward pass row by row, and has ended when it returns. Else a source is a row of
        the last pass, or as ~n the n-th row of the last one that had no sources.
        """

    def logits(self, rows: list[int]) -> Tensor:
        """For these rows of the last pass."""


class BatchLimits(NamedTuple):
    tokens: int
    sequences: int
    context: int
    hidden_size: int
    draft_tokens: int = 0  # of the rows and sequences, those for trees. With none, a pass can have no branch.
    with_mtp: bool = False  # whether the model has its multi-token-prediction layer

    @property
    def requests(self) -> int:
        return self.sequences - self.draft_tokens


class LocalExecutor:
    def __init__(
        self, model: CausalLM, device: Device, ranks: TPGroup, pool: Tensor, size: MemoryPlan, limits: BatchLimits
    ) -> None:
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
        sequences, pages = limits.sequences + 1, pages_for(max(limits.context, limits.tokens), layout.page_tokens)
        shapes = [*3 * [(limits.tokens,)], (sequences + 1,), (sequences, pages), (sequences, 2), (limits.tokens,)]
        shapes += [(sequences + 1,)] * (limits.draft_tokens > 0)
        self._staged = [np.zeros(shape, np.int32) for shape in shapes]
        self._inputs = [device.upload(array) for array in self._staged]
        self._model = model
        batch = self._batch = Batch(*self._inputs)

        self.sampled_tokens = device.upload(np.zeros(limits.sequences, np.int32))
        """On rank 0, the latest step's tokens, for a step that starts ahead."""

        self._hidden = torch.empty(0)
        last_rows = self._last_rows = device.upload(np.zeros((limits.sequences, limits.hidden_size), np.float32))
        self._forward = device.capture(lambda rows: model.forward(batch.first_rows(rows), self.cache), limits.tokens)
        self._logits = device.capture(lambda rows: model.compute_logits(last_rows[:rows]), limits.sequences)
        if limits.with_mtp:
            self._fill = self._forward  # That layer needs every row's hidden state.
            self._followed = self._fed = device.upload(np.zeros((limits.tokens, limits.hidden_size), np.float32))
            self._predict = {kv_only: self._record_prediction(kv_only) for kv_only in (False, True)}
        else:
            self._fill = device.capture(
                lambda rows: model.forward(batch.first_rows(rows), self.cache, kv_only=True), limits.tokens
            )

    def forward(self, work: Sequence[Work | ScheduledSequence], *, kv_only: bool) -> None:
        self._device.activate()
        rows = self._pack(self._padded(work))
        if any(piece.tokens[0] < 0 for piece in work):
            tokens = self._inputs[0][:rows]
            drawn = (
                self._ranks.all_gather(self.sampled_tokens[None])[0, 0] if self._ranks.size > 1 else self.sampled_tokens
            )
            tokens.copy_(torch.where(tokens < 0, drawn[(~tokens).clamp(min=0)], tokens))

        self._hidden = self._fill(rows) if kv_only else self._forward(rows)
        if kv_only:
            self._device.synchronize()

    def predict(self, work: Sequence[Work | ScheduledSequence], sources: list[int] | None, *, kv_only: bool) -> None:
        rows = self._pack(self._padded(work))
        if sources is None:
            self._fed[:rows] = self._hidden
        else:
            self._fed[: len(sources)] = torch.cat([self._hidden, self._followed])[
                self._device.upload(np.array(sources))
            ]

        self._hidden = self._predict[kv_only](rows)
        if sources is None:
            self._followed = self._hidden.flip(0)  # A copy, whose row ~n is the pass's n-th.
            self._device.synchronize()

    def logits(self, rows: list[int]) -> Tensor:
        count, wanted = len(rows), self._device.upload(np.array(rows))
        torch.index_select(self._hidden, 0, wanted, out=self._last_rows[:count])
        return self._logits(self._device.padded_batch_size(count, self._limits.sequences))[:count]

    def run_eagerly(self) -> Tensor:
        """Runs a row of padding through every layer without replaying anything, and returns its logits."""
        self._device.activate()
        batch = self._batch.first_rows(self._pack([self.padding_sequence(1)]))
        hidden = self._model.forward(batch, self.cache)
        if self._limits.with_mtp:
            hidden = self._model.forward_mtp(batch, self.cache, hidden)
        return self._model.compute_logits(hidden)

    def with_query_hook(self, watch: QueryHook) -> Self:
        """Passes over the same pool that show their queries. On the cpu, `watch` runs once, as they are recorded."""
        other = copy.copy(self)
        other._forward = self._device.capture(
            lambda rows: self._model.forward(self._batch.first_rows(rows), self.cache, query_hook=watch),
            self._limits.tokens,
        )
        return other

    def padding_sequence(self, rows: int) -> ScheduledSequence:
        """Rows that write only to the page and the slot that no sequence ever gets."""
        size = self._size
        return ScheduledSequence(
            [0] * rows, 0, [size.pages] * pages_for(rows, size.layout.page_tokens), (NO_STATE, size.state_slots)
        )

    def _record_prediction(self, kv_only: bool) -> Replay:
        def run(rows: int) -> Tensor:
            return self._model.forward_mtp(self._batch.first_rows(rows), self.cache, self._fed[:rows], kv_only=kv_only)

        return self._device.capture(run, self._limits.tokens)

    def _padded(self, work: Sequence[Work | ScheduledSequence]) -> Sequence[Work | ScheduledSequence]:
        rows = sum(len(piece.tokens) for piece in work)
        missing = self._device.padded_batch_size(rows, self._limits.tokens) - rows
        return [*work, self.padding_sequence(missing)] if missing else work

    def _pack(self, work: Sequence[Work | ScheduledSequence]) -> int:
        """Fills the batch, and returns its count of rows."""
        tokens, positions, owners, starts, tables, states, angles, *parents = self._staged
        ends = [0]
        for owner, piece in enumerate(work):
            rows = slice(ends[-1], ends[-1] + len(piece.tokens))
            tokens[rows] = piece.tokens
            positions[rows] = range(piece.start, piece.start + len(piece.tokens))
            angles[rows] = positions[rows] + piece.num_dropped_tokens if piece.num_dropped_tokens else positions[rows]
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
