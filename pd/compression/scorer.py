"""Scores the tokens of a window by how much the window's last tokens attend to them in a small model."""

import math

import numpy as np
import torch
from torch import Tensor

from pd.compression.selection import Scores, ScoringRun
from pd.core.batch import ScheduledSequence
from pd.core.page_pool import hash_pages, pages_for
from pd.models.layers.attention import AttentionConfig
from pd.worker.auxiliary_model import AuxiliaryModel

OBSERVATION_WINDOW = 32
"""The attention of this many last tokens of a prompt decides which of the others matter."""


class TokenImportanceScorer:
    """Runs the small model over one window at a time. Its own prefix cache keeps what it has prefilled."""

    def __init__(self, model: AuxiliaryModel, config: AttentionConfig, chunk_tokens: int) -> None:
        self._model = model
        self.config = config
        self._pool = model.scheduler.pool
        self._chunk_tokens = chunk_tokens

        shape = config.num_hidden_layers, OBSERVATION_WINDOW, config.num_attention_heads * config.head_dim
        self._queries = torch.zeros(shape, device=model.device.torch_device)
        self._hooked_executor = model.executor.with_query_hook(self._capture_queries)

    def score(self, window: list[int], salt: bytes) -> ScoringRun:
        """Scores a window, one forward pass for each iteration. Closing the generator releases its pages."""
        pool = self._pool
        page_tokens = pool.page_tokens
        observed_start = len(window) - OBSERVATION_WINDOW
        hashes = hash_pages([], window, observed_start, page_tokens, salt)
        acquired = pool.acquire(hashes, pages_for(len(window), page_tokens))
        assert acquired is not None
        pages, num_cached_pages = acquired

        try:
            for start in range(num_cached_pages * page_tokens, observed_start, self._chunk_tokens):
                end = min(observed_start, start + self._chunk_tokens)
                self._model.executor.forward([ScheduledSequence(window[start:end], start, pages)], kv_only=True)
                self._model.executor.wait()  # Or the next chunks would queue up before the node's own steps.
                for index in range(start // page_tokens, end // page_tokens):
                    pool.cache_page(pages[index], hashes[index])
                yield None

            observed = ScheduledSequence(window[observed_start:], observed_start, pages)
            self._hooked_executor.forward([observed], kv_only=False)
            yield self._scores(pages, len(window))
        finally:
            pool.release(pages)

    def warm_up(self) -> None:
        """Runs every batch size once, because a device captures a graph for each when it first meets it."""
        executor = self._model.executor
        sizes = [size for size in self._model.device.graph_batch_sizes if size <= self._model.limits.tokens]
        for num_tokens in reversed(sizes):
            executor.forward([executor.padding_sequence(num_tokens)], kv_only=True)
        list(self.score([0] * (OBSERVATION_WINDOW + 1), b""))

    def _capture_queries(self, layer: int, queries: Tensor) -> None:
        """Copies one layer's queries for the observation window during the forward pass."""

        def keep(source: Tensor, _: Tensor) -> None:
            self._queries[layer] = source[:OBSERVATION_WINDOW]

        self._model.device.ops.host_callback(keep, queries, 1)

    def _scores(self, pages: list[int], length: int) -> Scores:
        """Returns each token's score, from the highest weight that each observing token gives it in any head or layer.

        The weights are squared before they are averaged, so one sharp peak outweighs much diffuse attention.
        """
        table = self._model.device.upload(np.array(pages))
        positions = torch.arange(length, device=table.device)
        is_future = positions > positions[-OBSERVATION_WINDOW:, None]
        layers = [self._attention(layer, table, is_future).amax(dim=(0, 1)) for layer in self.config.layers]
        scores = torch.stack(layers).amax(dim=0).square().mean(dim=0).cpu().numpy()
        if not np.isfinite(scores).all():
            raise FloatingPointError("the scores are not numbers")
        return scores

    def _attention(self, layer: int, table: Tensor, is_future: Tensor) -> Tensor:
        """Returns one layer's attention weights: [KV heads, query heads of each, observing tokens, tokens]."""
        heads = self.config.num_key_value_heads
        size = self.config.head_dim
        keys = self._model.executor.cache("keys", layer)[table].float().transpose(0, 1).reshape(heads, 1, -1, size)
        queries = self._queries[layer].view(OBSERVATION_WINDOW, heads, -1, size).permute(1, 2, 0, 3) / math.sqrt(size)
        logits = queries @ keys[:, :, : is_future.shape[1]].mT
        return logits.masked_fill_(is_future, -math.inf).softmax(dim=-1)
