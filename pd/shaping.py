"""From the model's logits to the scores that a token is drawn from: bias, penalties, bans and the grammar.

All of it follows from the sequence's tokens, so a sequence that resumes elsewhere needs no other state.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pd.backends.device import upload
from pd.core.sampling import History
from wire.messages import Sampling


def shape(scores: Tensor, history: History) -> None:
    """Changes one row in place, on its device. The host reads nothing back, so it need not wait for the logits."""
    sampling = history.sampling
    if sampling.logit_bias:
        biases = dict(sampling.logit_bias)
        _add(scores, np.array(list(biases), np.int64), torch.tensor(list(biases.values())))
    if sampling.is_penalized:
        tokens = np.array(history.tokens, np.int64)
        _penalize(scores, sampling, tokens, tokens[history.prompt_length :])

    mask = history.mask
    if mask is not None and mask.wait() and mask.allowed is not None:
        scores.masked_fill_(upload(~mask.allowed, scores.device), -math.inf)

    if len(history.tokens) - history.prompt_length < sampling.min_tokens:
        _ban_unless_last(scores, upload(np.array(sampling.stop_tokens, np.int64), scores.device))


def _add(scores: Tensor, ids: NDArray[np.int64], amounts: Tensor) -> None:
    """No id comes twice, so the order of the additions cannot matter."""
    scores.index_add_(0, upload(ids, scores.device), upload(amounts, scores.device))


def _penalize(scores: Tensor, sampling: Sampling, tokens: NDArray[np.int64], generated: NDArray[np.int64]) -> None:
    if (penalty := sampling.repetition_penalty) != 1:
        seen = upload(np.unique(tokens), scores.device)
        values = scores.index_select(0, seen)
        scores.index_copy_(0, seen, torch.where(values > 0, values / penalty, values * penalty))

    if sampling.frequency_penalty or sampling.presence_penalty:
        ids, counts = np.unique(generated, return_counts=True)
        costs = counts * sampling.frequency_penalty + sampling.presence_penalty
        _add(scores, ids, torch.from_numpy(-costs.astype(np.float32)))


def _ban_unless_last(scores: Tensor, stops: Tensor) -> None:
    """Once a grammar has ended, only a stop is left."""
    before = scores.index_select(0, stops)
    others_remain = scores.index_fill_(0, stops, -math.inf).max() != -math.inf
    scores.index_copy_(0, stops, before.masked_fill_(others_remain, -math.inf))
