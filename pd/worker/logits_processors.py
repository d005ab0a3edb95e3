"""Changes a batch's logits before sampling: logit bias, penalties, the grammar's mask, and min_tokens, in that order.

Each processor handles all its rows in one call. All that it does follows from the sequence's tokens, so a sequence that
resumes on another node needs no other state.
"""

import math

import numpy as np
import torch
from torch import Tensor

from pd.backends.device import Device
from pd.core.sampling import LogitsContext
from pd.worker.token_counts import TokenCounts


class LogitsProcessors:
    """Processes the logits of batches of up to `max_rows`, in which no sequence has two rows with a context."""

    def __init__(self, device: Device, max_rows: int) -> None:
        self._device = device
        self._max_rows = max_rows
        self._counts: TokenCounts | None = None  # allocated for the first penalty

    def apply(self, logits: Tensor, contexts: dict[int, LogitsContext]) -> Tensor:
        """Returns the logits with these rows processed, and leaves the given ones as they are.

        It may wait for a grammar mask, but reads nothing back from the device.
        """
        if not contexts:
            return logits
        logits = logits.clone(memory_format=torch.contiguous_format)
        self._add_biases(logits, contexts)
        self._penalize(logits, contexts)
        self._mask(logits, contexts)
        self._ban_stop_tokens(logits, contexts)
        return logits

    def _add_biases(self, logits: Tensor, contexts: dict[int, LogitsContext]) -> None:
        """Adds the logit biases. No logit gets two, so the order of the additions cannot matter."""
        biases = {row: context.biases() for row, context in contexts.items() if context.is_biased}
        if biases:
            indices = np.concatenate([row * logits.shape[1] + ids for row, (ids, _) in biases.items()])
            amounts = np.concatenate([amounts for _, amounts in biases.values()])
            logits.view(-1).index_add_(0, self._device.upload(indices), self._device.upload(amounts))

    def _penalize(self, logits: Tensor, contexts: dict[int, LogitsContext]) -> None:
        penalized = {row: context for row, context in contexts.items() if context.is_penalized}
        if not penalized:
            return
        if self._counts is None:
            self._counts = TokenCounts(self._device, self._max_rows, logits.shape[1])
        slots = np.array(self._counts.update(list(penalized.values())))
        penalties = np.column_stack([np.array(list(penalized)), slots, self._counts.penalties[slots]])
        self._device.ops.apply_penalties(logits, self._counts.table, self._device.upload(penalties))

    def _mask(self, logits: Tensor, contexts: dict[int, LogitsContext]) -> None:
        masks = {row: context.mask for row, context in contexts.items() if context.mask is not None}
        bitmasks = {row: mask.allowed for row, mask in masks.items() if mask.wait() and mask.allowed is not None}
        if bitmasks:
            rows = self._device.upload(np.array(list(bitmasks), np.int32))
            self._device.ops.apply_token_bitmask(logits, rows, self._device.upload(np.array(list(bitmasks.values()))))

    def _ban_stop_tokens(self, logits: Tensor, contexts: dict[int, LogitsContext]) -> None:
        """Bans the stop tokens before `min_tokens`, unless no other token is allowed, as when a grammar has ended."""
        vocab_size = logits.shape[1]
        indices = [
            row * vocab_size + token
            for row, context in contexts.items()
            if len(context.tokens) + len(context.draft_tokens) < context.min_length
            for token in context.sampling.stop_tokens
        ]
        if not indices:
            return
        stops = self._device.upload(np.array(indices, np.int64))
        values = logits.view(-1)
        before = values.index_select(0, stops)
        values.index_fill_(0, stops, -math.inf)
        others_remain = (logits.amax(1) != -math.inf).index_select(0, stops // vocab_size)
        values.index_copy_(0, stops, before.masked_fill_(others_remain, -math.inf))


def warm_up_logits_processors(device: Device, vocab_size: int) -> None:
    """Runs the processors' kernels once, so that no step has to compile them."""
    logits = device.upload(np.zeros((1, vocab_size), np.float32))
    counts = device.upload(np.zeros((1, vocab_size), np.int32))
    device.ops.apply_penalties(logits, counts, device.upload(np.array([[0, 0, 1, 0, 0]], np.float64)))
    bitmasks = device.upload(np.zeros((1, -(-vocab_size // 8)), np.uint8))
    device.ops.apply_token_bitmask(logits, device.upload(np.zeros(1, np.int32)), bitmasks)
