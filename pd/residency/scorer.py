"""Runs a step as usual, and scores some sequences' pages for the queries of their last tokens."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from pd.backends.device import Device
from pd.engine import Work
from pd.models.layers.attention import AttentionConfig
from pd.passes import LocalExecutor
from pd.residency.choice import Scores
from pd.residency.summaries import PageKeyBounds
from pd.runner import ModelRunner
from wire.messages import Token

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
