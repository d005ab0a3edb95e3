"""Has the small model read a window, and measures how much the window's last tokens attend to each of the others."""

import math

import numpy as np
import torch
from torch import Tensor

from pd.compression.selection import Scores, ScoringRun
from pd.core.engine import Work
from pd.core.page_pool import hash_pages, pages_for
from pd.models.layers.attention import AttentionConfig
from pd.worker.auxiliary_model import AuxiliaryModel

OBSERVATION_WINDOW = 32
"""How many of a prompt's last tokens are watched."""


class TokenImportanceScorer:
    """It has one reading open at a time, and keeps what it has read in a prefix cache."""

    def __init__(self, model: AuxiliaryModel, config: AttentionConfig, chunk_tokens: int) -> None:
        self._model = model
        self.config = config
        self._pool = model.scheduler.pool
        self._chunk_tokens = chunk_tokens

        shape = config.num_hidden_layers, OBSERVATION_WINDOW, config.num_attention_heads * config.head_dim
        self._queries = torch.zeros(shape, device=model.device.torch_device)
        self._watched = model.executor.with_query_hook(self._watch)

    def score(self, window: list[int], salt: bytes) -> ScoringRun:
        """Closing it gives its pages back."""
        pool, size, observed = self._pool, self._pool.page_tokens, len(window) - OBSERVATION_WINDOW
        keys = hash_pages([], window, observed, size, salt)
        acquired = pool.acquire(keys, pages_for(len(window), size))
        assert acquired is not None
        pages, published = acquired

        try:
            for start in range(published * size, observed, self._chunk_tokens):
                end = min(observed, start + self._chunk_tokens)
                self._model.executor.forward([Work(window[start:end], start, pages, {})], kv_only=True)
                for index in range(start // size, end // size):
                    pool.cache_page(pages[index], keys[index])
                yield None

            self._watched.forward([Work(window[observed:], observed, pages, {})], kv_only=False)
            yield self._scores(pages, len(window))
        finally:
            pool.release(pages)

    def warm_up(self) -> None:
        """A device records a pass for each bucket of rows when it first meets it."""
        passes = self._model.executor
        for rows in reversed(
            [rows for rows in self._model.device.graph_batch_sizes if rows <= self._model.limits.tokens]
        ):
            passes.forward([passes.padding_sequence(rows)], kv_only=True)
        list(self.score([0] * (OBSERVATION_WINDOW + 1), b""))

    def _watch(self, layer: int, queries: Tensor) -> None:
        def keep(source: Tensor, _: Tensor) -> None:
            self._queries[layer] = source[:OBSERVATION_WINDOW]

        self._model.device.ops.host_callback(keep, queries, 1)

    def _scores(self, pages: list[int], length: int) -> Scores:
        """Each observer's highest weight over heads and layers. Squares let one sharp look outweigh many idle ones."""
        table = self._model.device.upload(np.array(pages))
        positions = torch.arange(length, device=table.device)
        is_hidden = positions > positions[-OBSERVATION_WINDOW:, None]
        layers = [self._attention(layer, table, is_hidden).amax(dim=(0, 1)) for layer in self.config.layers]
        scores = torch.stack(layers).amax(dim=0).square().mean(dim=0).cpu().numpy()
        if not np.isfinite(scores).all():
            raise FloatingPointError("the scores are not numbers")
        return scores

    def _attention(self, layer: int, table: Tensor, is_hidden: Tensor) -> Tensor:
        """[KV heads, heads of each, observers, tokens]"""
        heads, size = self.config.num_key_value_heads, self.config.head_dim
        keys = self._model.executor.cache("keys", layer)[table].float().transpose(0, 1).reshape(heads, 1, -1, size)
        queries = self._queries[layer].view(OBSERVATION_WINDOW, heads, -1, size).permute(1, 2, 0, 3) / math.sqrt(size)
        logits = queries @ keys[:, :, : is_hidden.shape[1]].mT
        return logits.masked_fill_(is_hidden, -math.inf).softmax(dim=-1)
