"""From the model's logits to the scores that a token is drawn from: bias, penalties, bans and the grammar.

All of it follows from the sequence's tokens, so a sequence that resumes elsewhere needs no other state.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pd.backends.device import upload
from pd.core.sampling import LogitsContext
from wire.messages import SamplingParams


def apply_logits_processors(scores: Tensor, history: LogitsContext) -> None:
    """Changes one row in place, on its device. The host reads nothing back, so it need not wait for the logits."""
    sampling = history.sampling
    if sampling.logit_bias:
        _add(scores, *history.biases())
    if sampling.is_penalized:
        tokens = history.token_array()
        _penalize(scores, sampling, tokens, tokens[history.prompt_length :])

    mask = history.mask
    if mask is not None and mask.wait() and mask.allowed is not None:
        scores.masked_fill_(upload(~mask.allowed, scores.device), -math.inf)

    if history.num_generated_tokens < sampling.min_tokens:
        _ban_unless_last(scores, upload(np.array(sampling.stop_tokens, np.int64), scores.device))


def _add(scores: Tensor, ids: NDArray[np.int64], amounts: NDArray[np.float32]) -> None:
    """No id comes twice, so the order of the additions cannot matter."""
    scores.index_add_(0, upload(ids, scores.device), upload(amounts, scores.device))


def _penalize(scores: Tensor, sampling: SamplingParams, tokens: NDArray[np.intc], generated: NDArray[np.intc]) -> None:
    if (penalty := sampling.repetition_penalty) != 1:
        seen = upload(_count(tokens)[0], scores.device)
        values = scores.index_select(0, seen)
        scores.index_copy_(0, seen, torch.where(values > 0, values / penalty, values * penalty))

    if sampling.frequency_penalty or sampling.presence_penalty:
        ids, counts = _count(generated)
        costs = counts * sampling.frequency_penalty + sampling.presence_penalty
        _add(scores, ids, -costs.astype(np.float32))


def _count(tokens: NDArray[np.intc]) -> tuple[NDArray[np.int64], NDArray[np.intp]]:
    """Returns the distinct ids and their counts. Asked for counts, numpy sorts, which is faster than its hashing."""
    ids, counts = np.unique(tokens, return_counts=True)
    return ids.astype(np.int64), counts


def _ban_unless_last(scores: Tensor, stops: Tensor) -> None:
    """Once a grammar has ended, only a stop is left."""
    before = scores.index_select(0, stops)
    others_remain = scores.index_fill_(0, stops, -math.inf).max() != -math.inf
    scores.index_copy_(0, stops, before.masked_fill_(others_remain, -math.inf))
