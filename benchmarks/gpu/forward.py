"""Runs a model's forward pass with no checkpoint and no engine, to find its calls of the backend.

The calls are traced as the self-test traces them. Unlike the self-test's cases, which shrink large matrices and share
pages between sequences, they keep their full-sized arguments, and so can be timed as they are.
"""

import functools
from typing import NamedTuple, cast

import torch
from torch import Tensor

from benchmarks.gpu.shapes import Shape
from pd.backends.base import Backend, Batch
from pd.checkpoint.slices import WeightSlice
from pd.checkpoint.weights import CheckpointReader
from pd.core.page_pool import pages_for
from pd.core.sequence import NO_STATE
from pd.models.loader import WeightLoader
from pd.models.parallel import TPGroup
from pd.models.registry import parse_config
from pd.self_test.cases import CASES
from pd.self_test.tracing import TracedCall, trace_calls
from pd.worker.memory_plan import PAGE_TOKENS

_OPERATIONS = CASES.keys() - {"copy_branch_kv"}  # That one launches nothing without a draft tree.


class Workload(NamedTuple):
    """A batch of equal sequences, which either decode one token each or prefill their whole context."""

    sequences: int
    context: int  # each sequence's tokens, including the new ones
    is_prefill: bool = False

    def __str__(self) -> str:
        return f"{'prefill' if self.is_prefill else 'decode'} {self.sequences}x{self.context}"

    @property
    def new_tokens(self) -> int:
        return self.context if self.is_prefill else 1

    @property
    def rows(self) -> int:
        return self.sequences * self.new_tokens

    @property
    def attention_pairs(self) -> int:
        """How many pairs of a query and a key causal attention scores."""
        return self.sequences * (self.context * (self.context + 1) // 2 if self.is_prefill else self.context)


class TracedModel:
    """A shape's distinct layers, with random weights that are made on the device."""

    def __init__(self, shape: Shape, ops: Backend, device: torch.device) -> None:
        self._config = parse_config(shape.fields | {"num_hidden_layers": shape.distinct_layers})
        self._ops = ops
        self._device = device
        torch.manual_seed(0)
        self._model = self._config.build(WeightLoader(cast(CheckpointReader, _RandomReader(device)), ops, TPGroup()))

    def calls(self, workload: Workload) -> list[TracedCall]:
        """Runs one step of the workload, and returns a call for each operation and shape in it."""
        batch = self._batch(workload)
        cache = functools.cache(lambda name, layer: self._cache(name, workload))

        def step() -> None:
            hidden_states = self._model.forward(batch, cache)
            self._model.compute_logits(hidden_states[: workload.sequences])

        return trace_calls(self._ops, _OPERATIONS, step)

    def _batch(self, workload: Workload) -> Batch:
        """Gives each sequence its own scattered pages, in a table as wide as a node's.

        A sequence writes another state slot than it reads, so a call gives the same result each time.
        """
        sequences = torch.arange(workload.sequences)
        pages = pages_for(workload.context, PAGE_TOKENS)
        page_table = torch.zeros(workload.sequences, pages_for(self._config.context, PAGE_TOKENS), dtype=torch.int64)
        page_table[:, :pages] = torch.randperm(workload.sequences * pages).view(-1, pages)
        positions = torch.arange(workload.context - workload.new_tokens, workload.context).repeat(workload.sequences)
        read_slots = torch.full_like(sequences, NO_STATE) if workload.is_prefill else workload.sequences + sequences

        def upload(values: Tensor) -> Tensor:
            return values.to(self._device, torch.int32)

        return Batch(
            tokens=upload(torch.randint(self._config.vocab_size, (workload.rows,))),
            positions=upload(positions),
            seq_ids=upload(sequences.repeat_interleave(workload.new_tokens)),
            query_start_loc=upload(torch.arange(workload.sequences + 1) * workload.new_tokens),
            page_table=upload(page_table),
            state_slots=upload(torch.stack([read_slots, sequences], dim=1)),
            rope_positions=upload(positions),
            prefill_ends=upload(torch.full_like(sequences, workload.context if workload.is_prefill else 0)),
        )

    def _cache(self, name: str, workload: Workload) -> Tensor:
        """Returns one layer of a plane: random KV, or recurrent states of zeros."""
        plane = next(plane for plane in self._config.planes("bfloat16") if plane.name == name)
        dtype = getattr(torch, plane.dtype)
        width = plane.head_bytes // dtype.itemsize
        if plane.per == "sequence":
            return torch.zeros(2 * workload.sequences, plane.heads, width, dtype=dtype, device=self._device)
        pages = workload.sequences * pages_for(workload.context, PAGE_TOKENS)
        return torch.randn(pages, plane.heads, PAGE_TOKENS, width, dtype=dtype, device=self._device)


class _RandomReader:
    """Stands in for a CheckpointReader. Vectors are all ones, and matrices are random."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def has(self, name: str) -> bool:
        return False

    def check(self, *slices: WeightSlice) -> None:
        """Accepts any slice."""

    def read_fp8(self, part: WeightSlice) -> None:
        """Returns None, since no tensor is in FP8."""

    def read(self, *slices: WeightSlice) -> Tensor:
        rows = sum(len(part.rows) for part in slices)
        columns = slices[0].shape[1:]  # A single rank takes all of them.
        if not columns:
            return torch.ones(rows, device=self._device)
        return torch.randn(rows, *columns, dtype=torch.bfloat16, device=self._device).mul_(columns[-1] ** -0.5)
