"""What stays behind of each page: for each head, the highest and the lowest of its keys in each dimension.

They bound what any key of the page can give a query, as in Quest (Tang and others, 2024).

Runs a step as usual, and scores some sequences' pages for the queries of their last tokens.
"""

import math
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pd.backends.device import Device
from pd.core.engine import Work
from pd.models.layers.attention import AttentionConfig
from pd.worker.executor import LocalExecutor
from pd.worker.model_runner import ModelRunner
from wire.messages import Token

Scores = NDArray[np.float32]

SINK_PAGES = 1


SPARE_PAGES = 16
WIDENED_AT_ONCE = {"cpu": 2**19, "cuda": 2**25}
"""Numbers in float32. A processor should find them in its cache, and a GPU wants few launches."""


class PageKeyBounds:
    def __init__(self, keys: list[Tensor]) -> None:
        """`keys` has each layer's plane of the pool."""
        self.count = 0
        self._keys = keys
        _, heads, _, size = keys[0].shape
        self._bounds = keys[0].new_empty((len(keys), heads, 0, 2 * size), dtype=torch.bfloat16)

    def extend(self, pages: list[int]) -> None:
        """By the sequence's next whole pages, which lie at these places in the pool."""
        if not pages:
            return
        start, end = self.count, self.count + len(pages)
        if end > self._bounds.shape[2]:
            self._bounds = torch.nn.functional.pad(self._bounds[:, :, :start], (0, 0, 0, end - start + SPARE_PAGES))

        places = torch.tensor(pages, device=self._bounds.device)
        for bounds, plane in zip(self._bounds, self._keys, strict=True):
            keys = plane.index_select(0, places).to(torch.bfloat16)
            bounds[:, start:end] = torch.cat([keys.amax(2), keys.amin(2)], dim=2).transpose(0, 1)
        self.count = end

    def score(self, queries: Tensor) -> Scores:
        """For one token's queries, [layers, heads * head size].

        Each head deals its attention out by the bounds, and the shares are squared before they are added. So a head
        that singles a page out counts for more than many that look everywhere. The first pages take no part: heads rest
        their attention there.
        """
        bounds = self._bounds.flatten(0, 1)[:, SINK_PAGES : self.count]
        heads, pages, width = bounds.shape
        grouped = queries.reshape(heads, -1, width // 2) / math.sqrt(width // 2)
        signed = torch.cat([grouped.clamp(min=0), grouped.clamp(max=0)], dim=2)

        scores = queries.new_zeros(self.count)
        at_once = max(1, WIDENED_AT_ONCE[bounds.device.type] // (pages * width))
        for first in range(0, heads, at_once):
            most = signed[first : first + at_once] @ bounds[first : first + at_once].float().mT
            scores[SINK_PAGES:] += most.softmax(2).square().sum((0, 1))
        return scores.cpu().numpy()


MAX_SCORED_SEQUENCES = 16
"""Sequences in a step."""


@dataclass
class PageScoringRequest:
    piece: int  # of the step's work
    summaries: PageKeyBounds
    scores: Scores | None = None  # once the step has run, unless it raised


class PageScorer:
    def __init__(self, config: AttentionConfig, passes: LocalExecutor, device: Device, most_rows: int) -> None:
        layers = list(config.attention_layers)
        self._device = device
        self._keys = [passes.cache("keys", layer) for layer in layers]

        width = config.num_attention_heads * config.head_dim
        self._rows = device.upload(np.zeros(MAX_SCORED_SEQUENCES, np.int64))
        self._queries = device.upload(np.zeros((len(layers), MAX_SCORED_SEQUENCES, width), np.float32))
        watched = passes.with_query_hook(lambda layer, queries: self._keep(queries, self._queries[layers.index(layer)]))
        self._runner = ModelRunner(watched, device, passes.sampled_tokens)

        for rows in sorted({1, *(bucket for bucket in device.graph_batch_sizes if bucket <= most_rows)}, reverse=True):
            watched.forward([passes.padding_sequence(rows)], kv_only=False)  # A GPU captures its graphs now.
        device.synchronize()

    def new_summaries(self) -> PageKeyBounds:
        return PageKeyBounds(self._keys)

    def run(self, scorings: list[PageScoringRequest], work: list[Work]) -> list[Token | None]:
        ends = list(accumulate(len(piece.tokens) for piece in work))
        rows = np.zeros(MAX_SCORED_SEQUENCES, np.int64)
        rows[: len(scorings)] = [ends[scoring.piece] - 1 for scoring in scorings]
        self._device.activate()
        self._rows.copy_(self._device.upload(rows))

        tokens = self._runner(work)
        for index, scoring in enumerate(scorings):
            scoring.summaries.extend(self._unsummarized(work[scoring.piece], scoring.summaries))
            scoring.scores = scoring.summaries.score(self._queries[:, index])
        return tokens

    def _unsummarized(self, piece: Work, summaries: PageKeyBounds) -> list[int]:
        """Only summarized pages are ever left out, so these are the table's last whole ones."""
        size = self._keys[0].shape[2]
        return piece.pages[
            summaries.count - piece.num_dropped_tokens // size : (piece.start + len(piece.tokens)) // size
        ]

    def _keep(self, queries: Tensor, kept: Tensor) -> None:
        def copy(source: Tensor, _: Tensor) -> None:
            count = min(len(source), MAX_SCORED_SEQUENCES)
            torch.index_select(source, 0, self._rows[:count], out=kept[:count])

        self._device.ops.host_callback(copy, queries, 1)
