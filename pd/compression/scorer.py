"""Has the small model read a window, and measures how much the window's last tokens attend to each of the others."""

import math

import numpy as np
import torch
from torch import Tensor

from pd.compression.selection import Reading, Scores
from pd.core.pool import pages_for
from pd.core.prefix import extend_keys
from pd.engine import Work
from pd.models.layers.attention import AttentionConfig
from pd.node.companion import Companion

OBSERVERS = 32
"""How many of a prompt's last tokens are watched."""


class Scorer:
    """It has one reading open at a time, and keeps what it has read in a prefix cache."""

    def __init__(self, model: Companion, config: AttentionConfig, chunk_tokens: int) -> None:
        self._model = model
        self.config = config
        self._pool = model.scheduler.pool
        self._chunk_tokens = chunk_tokens

        shape = config.num_hidden_layers, OBSERVERS, config.num_attention_heads * config.head_dim
        self._queries = torch.zeros(shape, device=model.device.place)
        self._watched = model.passes.watched(self._watch)

    def read(self, window: list[int], salt: bytes) -> Reading:
        """Closing it gives its pages back."""
        pool, size, observed = self._pool, self._pool.page_tokens, len(window) - OBSERVERS
        keys = extend_keys([], window, observed, size, salt)
        acquired = pool.acquire(keys, pages_for(len(window), size))
        assert acquired is not None
        pages, published = acquired

        try:
            for start in range(published * size, observed, self._chunk_tokens):
                end = min(observed, start + self._chunk_tokens)
                self._model.passes.forward([Work(window[start:end], start, pages, {})], only_cache=True)
                for index in range(start // size, end // size):
                    pool.publish(pages[index], keys[index])
                yield None

            self._watched.forward([Work(window[observed:], observed, pages, {})], only_cache=False)
            yield self._scores(pages, len(window))
        finally:
            pool.release(pages)

    def warm_up(self) -> None:
        """A device records a pass for each bucket of rows when it first meets it."""
        passes = self._model.passes
        for rows in reversed([rows for rows in self._model.device.buckets if rows <= self._model.limits.rows]):
            passes.forward([passes.filler(rows)], only_cache=True)
        list(self.read([0] * (OBSERVERS + 1), b""))

    def _watch(self, layer: int, queries: Tensor) -> None:
        def keep(source: Tensor, _: Tensor) -> None:
            self._queries[layer] = source[:OBSERVERS]

        self._model.device.ops.outside(keep, queries, 1)

    def _scores(self, pages: list[int], length: int) -> Scores:
        """Each observer's highest weight over heads and layers. Squares let one sharp look outweigh many idle ones."""
        table = self._model.device.upload(np.array(pages))
        positions = torch.arange(length, device=table.device)
        is_hidden = positions > positions[-OBSERVERS:, None]
        layers = [self._attention(layer, table, is_hidden).amax(dim=(0, 1)) for layer in self.config.layers]
        scores = torch.stack(layers).amax(dim=0).square().mean(dim=0).cpu().numpy()
        if not np.isfinite(scores).all():
            raise FloatingPointError("the scores are not numbers")
        return scores

    def _attention(self, layer: int, table: Tensor, is_hidden: Tensor) -> Tensor:
        """[KV heads, heads of each, observers, tokens]"""
        heads, size = self.config.num_key_value_heads, self.config.head_dim
        keys = self._model.passes.cache("keys", layer)[table].float().transpose(0, 1).reshape(heads, 1, -1, size)
        queries = self._queries[layer].view(OBSERVERS, heads, -1, size).permute(1, 2, 0, 3) / math.sqrt(size)
        logits = queries @ keys[:, :, : is_hidden.shape[1]].mT
        return logits.masked_fill_(is_hidden, -math.inf).softmax(dim=-1)
