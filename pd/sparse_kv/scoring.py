"""Scores a sequence's pages by how much attention its last token could pay to each.

For every page and KV head it keeps the highest and the lowest key in each dimension. These bound the attention logit
that any key of the page can give a query, as in Quest (Tang and others, 2024). The bounds stay on the device when a
page is swapped out, so every page can be scored.
"""

import math
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pd.backends.device import Device
from pd.core.batch import ScheduledSequence
from pd.models.layers.attention import AttentionConfig
from pd.worker.executor import LocalExecutor
from pd.worker.model_runner import ModelRunner
from wire.messages import Token

Scores = NDArray[np.float32]

SINK_PAGES = 1
"""A sequence always attends to this many of its first pages, which are its attention sink."""

MAX_SCORED_SEQUENCES = 16
"""The most sequences that one step scores."""

SPARE_PAGES = 16
"""The tensor of bounds grows by this many pages more than it needs, so that it seldom has to be copied."""

MAX_UPCAST_ELEMENTS = {"cpu": 2**19, "cuda": 2**25}
"""How many bounds are converted to float32 at once. They should fit a CPU's cache, while a GPU wants few launches."""


class PageKeyBounds:
    """The minimum and maximum keys of one sequence's full pages, for every layer and KV head."""

    def __init__(self, keys: list[Tensor]) -> None:
        """Starts with no page. `keys` has each layer's plane of keys in the pool."""
        self.count = 0
        self._keys = keys
        _, heads, _, size = keys[0].shape
        # [layers, KV heads, pages, 2 * head size]: the maxima, followed by the minima
        self._bounds = keys[0].new_empty((len(keys), heads, 0, 2 * size), dtype=torch.bfloat16)

    def extend(self, pages: list[int]) -> None:
        """Adds the sequence's next full pages, given by their indices in the pool."""
        if not pages:
            return
        start, end = self.count, self.count + len(pages)
        if end > self._bounds.shape[2]:
            self._bounds = torch.nn.functional.pad(self._bounds[:, :, :start], (0, 0, 0, end - start + SPARE_PAGES))

        indices = torch.tensor(pages, device=self._bounds.device)
        for bounds, plane in zip(self._bounds, self._keys, strict=True):
            keys = plane.index_select(0, indices).to(torch.bfloat16)
            bounds[:, start:end] = torch.cat([keys.amax(2), keys.amin(2)], dim=2).transpose(0, 1)
        self.count = end

    def score(self, queries: Tensor) -> Scores:
        """Returns a score for each page, from one token's queries: [layers, heads * head size].

        Each head takes a softmax over the pages' bounds, and the weights are squared before they are summed. So a head
        that singles out one page counts for more than many that attend everywhere. The sink pages take no part, because
        heads rest their attention there.
        """
        bounds = self._bounds.flatten(0, 1)[:, SINK_PAGES : self.count]
        heads, pages, width = bounds.shape
        grouped = queries.reshape(heads, -1, width // 2) / math.sqrt(width // 2)
        # A query's positive parts meet the maxima and its negative parts the minima, which gives the upper bound.
        signed = torch.cat([grouped.clamp(min=0), grouped.clamp(max=0)], dim=2)

        scores = queries.new_zeros(self.count)
        heads_at_once = max(1, MAX_UPCAST_ELEMENTS[bounds.device.type] // (pages * width))
        for first in range(0, heads, heads_at_once):
            upper_bounds = signed[first : first + heads_at_once] @ bounds[first : first + heads_at_once].float().mT
            scores[SINK_PAGES:] += upper_bounds.softmax(2).square().sum((0, 1))
        return scores.cpu().numpy()


@dataclass
class PageScoringRequest:
    """A request to score one sequence's pages during a step."""

    index: int  # of the sequence in the step's batch
    key_bounds: PageKeyBounds
    scores: Scores | None = None  # once the step has run, unless it raised


class PageScorer:
    """Runs a step as usual, but captures the queries of some sequences' last tokens and scores their pages."""

    def __init__(self, config: AttentionConfig, executor: LocalExecutor, device: Device, max_tokens: int) -> None:
        layers = list(config.attention_layers)
        self._device = device
        self._keys = [executor.cache("keys", layer) for layer in layers]

        width = config.num_attention_heads * config.head_dim
        self._rows = device.upload(np.zeros(MAX_SCORED_SEQUENCES, np.int64))
        shape = len(layers), MAX_SCORED_SEQUENCES, width
        self._queries = torch.zeros(shape, dtype=device.ops.activation_dtype, device=device.torch_device)
        hooked_executor = executor.with_query_hook(
            lambda layer, queries: self._capture(queries, self._queries[layers.index(layer)])
        )
        self._runner = ModelRunner(hooked_executor, device, executor.sampled_tokens)

        sizes = {1, *(size for size in device.graph_batch_sizes if size <= max_tokens)}
        for num_tokens in sorted(sizes, reverse=True):
            # A GPU captures its graphs now, and not during a request.
            hooked_executor.forward([executor.padding_sequence(num_tokens)], kv_only=False)
        device.synchronize()

    def new_key_bounds(self) -> PageKeyBounds:
        """Returns empty bounds for a sequence that has not been scored before."""
        return PageKeyBounds(self._keys)

    def run(self, requests: list[PageScoringRequest], batch: list[ScheduledSequence]) -> list[Token | None]:
        """Runs the batch like the engine's runner, and fills in each request's scores."""
        ends = list(accumulate(len(entry.tokens) for entry in batch))
        rows = np.zeros(MAX_SCORED_SEQUENCES, np.int64)
        rows[: len(requests)] = [ends[request.index] - 1 for request in requests]
        self._device.activate()
        self._rows.copy_(self._device.upload(rows))

        tokens = self._runner(batch)
        for index, request in enumerate(requests):
            request.key_bounds.extend(self._pages_without_bounds(batch[request.index], request.key_bounds))
            request.scores = request.key_bounds.score(self._queries[:, index].float())
        return tokens

    def _pages_without_bounds(self, entry: ScheduledSequence, key_bounds: PageKeyBounds) -> list[int]:
        """Returns the full pages that have no bounds yet.

        Only pages with bounds are ever dropped, so these are the last full ones in the table.
        """
        page_tokens = self._keys[0].shape[2]
        start = key_bounds.count - entry.num_dropped_tokens // page_tokens
        end = (entry.start + len(entry.tokens)) // page_tokens
        return entry.pages[start:end]

    def _capture(self, queries: Tensor, destination: Tensor) -> None:
        """Copies the requested rows of one layer's queries during the forward pass."""

        def copy(source: Tensor, _: Tensor) -> None:
            count = min(len(source), MAX_SCORED_SEQUENCES)
            torch.index_select(source, 0, self._rows[:count], out=destination[:count])

        self._device.ops.host_callback(copy, queries, 1)
