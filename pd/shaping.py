"""From the model's logits to the scores that a token is drawn from: bias, penalties, bans and the grammar.

All of it follows from the sequence's tokens, so a sequence that resumes elsewhere needs no other state.
"""

import math

import numpy as np
import torch
from torch import Tensor

from pd.core.sampling import History
from wire.messages import Sampling


def shape(scores: Tensor, history: History) -> None:
    """Changes one row in place."""
    sampling = history.sampling
    if sampling.logit_bias:
        ids, biases = zip(*sampling.logit_bias, strict=True)
        scores[list(ids)] += torch.tensor(biases)
    if sampling.is_penalized:
        tokens = np.array(history.tokens, np.int64)
        _penalize(scores, sampling, tokens, tokens[history.prompt_length :])

    if history.constraint is not None:
        allowed = history.constraint.allowed(history.tokens[history.prompt_length :])
        if allowed is not None:
            scores.masked_fill_(torch.from_numpy(~allowed), -math.inf)

    if len(history.tokens) - history.prompt_length < sampling.min_tokens:
        stops = list(sampling.stop_tokens)
        before = scores[stops]
        scores[stops] = -math.inf
        if scores.max() == -math.inf:  # The grammar has ended, and only a stop is left.
            scores[stops] = before


def _penalize(scores: Tensor, sampling: Sampling, tokens: np.ndarray, generated: np.ndarray) -> None:
    if sampling.repetition_penalty != 1:
        seen = torch.from_numpy(np.unique(tokens))
        values = scores[seen]
        scores[seen] = torch.where(
            values > 0, values / sampling.repetition_penalty, values * sampling.repetition_penalty
        )

    if sampling.frequency_penalty or sampling.presence_penalty:
        ids, counts = np.unique(generated, return_counts=True)
        costs = counts * sampling.frequency_penalty + sampling.presence_penalty
        scores[torch.from_numpy(ids)] -= torch.from_numpy(costs.astype(np.float32))
