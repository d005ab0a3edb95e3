"""Runs a step as usual, and scores some sequences' pages for the queries of their last tokens."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from pd.backends.device import Device
from pd.engine import Work
from pd.models.layers.attention import AttentionConfig
from pd.passes import ModelPasses
from pd.residency.choice import Scores
from pd.residency.summaries import Summaries
from pd.runner import ModelRunner
from wire.messages import Token

MOST_SCORED = 16
"""Sequences in a step."""


@dataclass
class Scoring:
    piece: int  # of the step's work
    summaries: Summaries
    scores: Scores | None = None  # once the step has run, unless it raised


class Scorer:
    def __init__(self, config: AttentionConfig, passes: ModelPasses, device: Device, most_rows: int) -> None:
        layers = list(config.attention_layers)
        self._device = device
        self._keys = [passes.cache("keys", layer) for layer in layers]

        width = config.num_attention_heads * config.head_dim
        self._rows = device.upload(np.zeros(MOST_SCORED, np.int64))
        self._queries = device.upload(np.zeros((len(layers), MOST_SCORED, width), np.float32))
        watched = passes.watched(lambda layer, queries: self._keep(queries, self._queries[layers.index(layer)]))
        self._runner = ModelRunner(watched, device, passes.drawn)

        for rows in sorted({1, *(bucket for bucket in device.buckets if bucket <= most_rows)}, reverse=True):
            watched.forward([passes.filler(rows)], only_cache=False)  # A GPU captures its graphs now.
        device.wait()

    def new_summaries(self) -> Summaries:
        return Summaries(self._keys)

    def run(self, scorings: list[Scoring], work: list[Work]) -> list[Token | None]:
        ends = list(accumulate(len(piece.tokens) for piece in work))
        rows = np.zeros(MOST_SCORED, np.int64)
        rows[: len(scorings)] = [ends[scoring.piece] - 1 for scoring in scorings]
        self._device.activate()
        self._rows.copy_(self._device.upload(rows))

        tokens = self._runner(work)
        for index, scoring in enumerate(scorings):
            scoring.summaries.extend(self._unsummarized(work[scoring.piece], scoring.summaries))
            scoring.scores = scoring.summaries.score(self._queries[:, index])
        return tokens

    def _unsummarized(self, piece: Work, summaries: Summaries) -> list[int]:
        """Only summarized pages are ever left out, so these are the table's last whole ones."""
        size = self._keys[0].shape[2]
        return piece.pages[summaries.count - piece.skipped // size : (piece.start + len(piece.tokens)) // size]

    def _keep(self, queries: Tensor, kept: Tensor) -> None:
        def copy(source: Tensor, _: Tensor) -> None:
            count = min(len(source), MOST_SCORED)
            torch.index_select(source, 0, self._rows[:count], out=kept[:count])

        self._device.ops.outside(copy, queries, 1)
