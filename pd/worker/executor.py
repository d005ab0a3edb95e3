"""Runs forward passes of this process's shard of the model.

The model reads its inputs from buffers that never move, so a pass can be captured once and then replayed: as a CUDA
graph on a GPU, and as a list of kernel calls on the CPU. A forward pass pads the batch to a captured size, packs it
into those buffers, and replays. A "row" is a token's index in the packed batch.
"""

import copy
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from pd.backends.base import Batch
from pd.backends.device import Device, Replay
from pd.core.batch import NO_PARENT, ScheduledSequence
from pd.core.page_pool import pages_for
from pd.core.sequence import NO_STATE
from pd.models.base import CausalLM, QueryHook
from pd.models.parallel import TPGroup
from pd.worker.memory_plan import MemoryPlan, state_area_offset
from pd.worker.page_tables import PageTables
from wire.kv.layout import Layout, Plane


class Executor(Protocol):
    """Runs the model for a ModelRunner, on one rank or on all of them."""

    def forward(self, batch: Sequence[ScheduledSequence], *, kv_only: bool) -> None:
        """Runs a forward pass, which writes the batch's KV and keeps its hidden states for `logits`.

        With `kv_only` no logits may be asked for. On a GPU the pass may still be running when the call returns. It has
        ended once a token from its logits has been read, or after `wait`.
        """

    def forward_mtp(self, batch: Sequence[ScheduledSequence], sources: list[int] | None, *, kv_only: bool) -> None:
        """Runs the multi-token-prediction (MTP) layer, which takes a hidden state beside each token.

        Without `sources`, each row takes the same row of the last forward pass, and `wait` counts the two passes as
        one. Otherwise a source n is row n of the last pass, and ~n is row n of the last MTP pass without sources.
        """

    def wait(self, *, skip_latest: bool = False) -> None:
        """Waits until the latest forward pass has ended, or with `skip_latest` the one before it."""

    def logits(self, rows: list[int]) -> Tensor:
        """Returns the logits of these rows of the last pass."""


class BatchLimits(NamedTuple):
    """The largest batch that an executor's buffers hold."""

    tokens: int
    sequences: int
    context: int  # the most tokens in one sequence
    hidden_size: int
    draft_tokens: int = 0  # how many of the tokens and sequences are for draft trees. With 0, no batch has a branch.
    with_mtp: bool = False  # whether the model has its MTP layer

    @property
    def requests(self) -> int:
        return self.sequences - self.draft_tokens


class LocalExecutor:
    """The Executor of one rank. It owns the input buffers, the captured passes and the views of the KV cache."""

    def __init__(
        self, model: CausalLM, device: Device, tp: TPGroup, pool: Tensor, plan: MemoryPlan, limits: BatchLimits
    ) -> None:
        self._model = model
        self._device = device
        self._tp = tp
        self._plan = plan
        self._limits = limits

        layout = plan.layout
        states_start = state_area_offset(layout, plan.pages)
        areas = {  # by Plane.per
            "token": pool[:states_start].view(-1, layout.page_bytes),
            "sequence": pool[states_start:].view(-1, layout.state_bytes or 1),
        }
        self._caches = {
            (plane.name, layer): _layer_view(areas[plane.per], layout, plane, layer)
            for plane in layout.planes
            for layer in plane.layers
        }

        self._host_inputs = {name: np.zeros(shape, np.int32) for name, shape in _input_shapes(limits).items()}
        self._device_inputs = {name: device.upload(array) for name, array in self._host_inputs.items()}
        table_shape = limits.sequences + 1, pages_for(max(limits.context, limits.tokens), layout.page_tokens)
        page_table = device.upload(np.zeros(table_shape, np.int32))
        inputs = self._batch = Batch(page_table=page_table, **self._device_inputs)
        self._page_tables = PageTables(device, page_table)

        self.sampled_tokens = device.upload(np.zeros(limits.sequences, np.int32))
        """On rank 0, the tokens of the latest step, from which an overlapped step's placeholders are filled."""

        self._pass_ends = deque[Callable[[], None]](maxlen=2)  # Each waits for one of the latest forward passes.
        self._hidden = torch.empty(0)  # the result of the last pass
        head_input = self._head_input = self._new_hidden_states(limits.sequences)
        self._forward = device.capture(lambda rows: model.forward(inputs.first_rows(rows), self.cache), limits.tokens)
        self._logits = device.capture(lambda rows: model.compute_logits(head_input[:rows]), limits.sequences)
        if limits.with_mtp:
            self._forward_kv_only = self._forward  # The MTP layer needs the hidden state of every token.
            self._mtp_input = self._new_hidden_states(limits.tokens)
            self._mtp_roots = self._mtp_input  # the result of the last MTP pass without sources, in reverse order
            self._forward_mtp = {kv_only: self._capture_mtp(kv_only) for kv_only in (False, True)}
        else:
            self._forward_kv_only = device.capture(
                lambda rows: model.forward(inputs.first_rows(rows), self.cache, kv_only=True), limits.tokens
            )

    def forward(self, batch: Sequence[ScheduledSequence], *, kv_only: bool) -> None:
        self._device.activate()
        rows = self._pack(self._padded(batch))
        self._hidden = self._forward_kv_only(rows) if kv_only else self._forward(rows)
        self._pass_ends.append(self._device.record_event())

    def forward_mtp(self, batch: Sequence[ScheduledSequence], sources: list[int] | None, *, kv_only: bool) -> None:
        rows = self._pack(self._padded(batch))
        if sources is None:
            self._mtp_input[:rows] = self._hidden
        else:
            candidates = torch.cat([self._hidden, self._mtp_roots])
            self._mtp_input[: len(sources)] = candidates[self._device.upload(np.array(sources))]

        self._hidden = self._forward_mtp[kv_only](rows)
        if sources is None:
            self._mtp_roots = self._hidden.flip(0)  # A copy, whose row ~n is row n of this pass.
            self._pass_ends[-1] = self._device.record_event()

    def wait(self, *, skip_latest: bool = False) -> None:
        wait_for_end = self._pass_ends[-2 if skip_latest else -1]
        wait_for_end()

    def logits(self, rows: list[int]) -> Tensor:
        count = len(rows)
        torch.index_select(self._hidden, 0, self._device.upload(np.array(rows)), out=self._head_input[:count])
        return self._logits(self._device.padded_batch_size(count, self._limits.sequences))[:count]

    def run_eagerly(self) -> Tensor:
        """Runs one padding token through every layer without replaying anything, and returns its logits."""
        self._device.activate()
        inputs = self._batch.first_rows(self._pack([self.padding_sequence(1)]))
        hidden = self._model.forward(inputs, self.cache)
        if self._limits.with_mtp:
            hidden = self._model.forward_mtp(inputs, self.cache, hidden)
        return self._model.compute_logits(hidden)

    def with_query_hook(self, hook: QueryHook) -> Self:
        """Returns an executor over the same pool and buffers, whose forward passes show their queries to the hook.

        A replayed pass does not call the hook again, so the hook does its work through the backend's `host_callback`.
        """
        other = copy.copy(self)
        other._forward = self._device.capture(
            lambda rows: self._model.forward(self._batch.first_rows(rows), self.cache, query_hook=hook),
            self._limits.tokens,
        )
        return other

    def padding_sequence(self, num_tokens: int) -> ScheduledSequence:
        """Returns a sequence that writes only to the spare page and the spare state slot, which no request gets."""
        plan = self._plan
        pages = [plan.pages] * pages_for(num_tokens, plan.layout.page_tokens)
        return ScheduledSequence([0] * num_tokens, 0, pages, (NO_STATE, plan.state_slots), prefill_end=num_tokens)

    def cache(self, name: str, layer: int) -> Tensor:
        """Returns a view of one layer of a plane: [pages, heads, page_tokens, width], or [slots, heads, width]."""
        return self._caches[name, layer]

    def _new_hidden_states(self, rows: int) -> Tensor:
        device = self._device
        return torch.zeros(
            rows, self._limits.hidden_size, dtype=device.ops.activation_dtype, device=device.torch_device
        )

    def _capture_mtp(self, kv_only: bool) -> Replay:
        def run(rows: int) -> Tensor:
            inputs = self._batch.first_rows(rows)
            return self._model.forward_mtp(inputs, self.cache, self._mtp_input[:rows], kv_only=kv_only)

        return self._device.capture(run, self._limits.tokens)

    def _fill_placeholders(self, rows: int) -> None:
        """Replaces each input token ~n with the n-th token that rank 0 has just sampled, all on the device."""
        tokens = self._batch.tokens[:rows]
        sampled = self.sampled_tokens
        if self._tp.size > 1:
            sampled = self._tp.all_gather(sampled[None])[0, 0]
        tokens.copy_(torch.where(tokens < 0, sampled[(~tokens).clamp(min=0)], tokens))

    def _padded(self, batch: Sequence[ScheduledSequence]) -> Sequence[ScheduledSequence]:
        rows = sum([len(sequence.tokens) for sequence in batch])
        missing = self._device.padded_batch_size(rows, self._limits.tokens) - rows
        return [*batch, self.padding_sequence(missing)] if missing else batch

    def _pack(self, batch: Sequence[ScheduledSequence]) -> int:
        """Writes the batch into the input buffers, and returns its number of tokens."""
        lengths = np.array([len(sequence.tokens) for sequence in batch])
        query_start_loc = np.concatenate([[0], lengths.cumsum()])
        starts = np.array([sequence.start for sequence in batch])
        positions = np.arange(query_start_loc[-1]) + (starts - query_start_loc[:-1]).repeat(lengths)
        dropped = np.array([sequence.num_dropped_tokens for sequence in batch])
        inputs = {
            "tokens": np.array([token for sequence in batch for token in sequence.tokens]),
            "positions": positions,
            "seq_ids": np.arange(len(batch)).repeat(lengths),
            "query_start_loc": query_start_loc,
            "rope_positions": positions + dropped.repeat(lengths),
            "prefill_ends": np.array([sequence.prefill_end for sequence in batch]),
        }
        if self._plan.layout.state_bytes:
            inputs["state_slots"] = np.array([slot for sequence in batch for slot in sequence.states]).reshape(-1, 2)
        if "parents" in self._host_inputs:
            inputs["parents"] = np.array([*[sequence.parent for sequence in batch], NO_PARENT])

        for name, values in inputs.items():
            used = self._host_inputs[name][: len(values)]
            used[:] = values
            if self._device.is_asynchronous:  # Otherwise the device's inputs are the host's arrays themselves.
                self._device_inputs[name][: len(values)] = self._device.upload(used)
        self._page_tables.fill([sequence.pages for sequence in batch])
        if inputs["tokens"].min() < 0:
            self._fill_placeholders(len(positions))
        return len(positions)


def _layer_view(area: Tensor, layout: Layout, plane: Plane, layer: int) -> Tensor:
    """Returns one layer of a plane, from the bytes of the pool's pages or of its state slots."""
    start = layout.plane_offset(plane) + plane.layers.index(layer) * layout.layer_stride(plane)
    values = area[:, start : start + layout.layer_stride(plane)].view(getattr(torch, plane.dtype))
    heads = len(plane.heads_on(0, layout.ranks))
    return torch.unflatten(values, 1, (heads, layout.page_tokens, -1) if plane.per == "token" else (heads, -1))


def _input_shapes(limits: BatchLimits) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each input buffer but the page table, by its name in Batch."""
    sequences = limits.sequences + 1  # One more sequence pads a batch to its captured size.
    shapes: dict[str, tuple[int, ...]] = {
        "tokens": (limits.tokens,),
        "positions": (limits.tokens,),
        "seq_ids": (limits.tokens,),
        "query_start_loc": (sequences + 1,),
        "state_slots": (sequences, 2),
        "rope_positions": (limits.tokens,),
        "prefill_ends": (sequences,),
    }
    if limits.draft_tokens > 0:
        shapes["parents"] = (sequences + 1,)
    return shapes
