"""Changes a token's logits before sampling: logit bias, penalties, the grammar's mask, and min_tokens, in that order.

All of it follows from the sequence's tokens, so a sequence that resumes on another node needs no other state.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pd.backends.device import upload
from pd.core.sampling import LogitsContext
from wire.messages import SamplingParams


def apply_logits_processors(logits: Tensor, context: LogitsContext) -> None:
    """Changes one token's logits in place, on their device. It may wait for a grammar mask, but reads nothing back."""
    sampling = context.sampling
    if sampling.logit_bias:
        _add(logits, *context.biases())
    if sampling.is_penalized:
        tokens = context.token_array()
        _penalize(logits, sampling, tokens, tokens[context.prompt_length :])

    mask = context.mask
    if mask is not None and mask.wait() and mask.allowed is not None:
        logits.masked_fill_(upload(~mask.allowed, logits.device), -math.inf)

    if context.num_generated_tokens < sampling.min_tokens:
        _ban_stop_tokens(logits, upload(np.array(sampling.stop_tokens, np.int64), logits.device))


def _add(logits: Tensor, ids: NDArray[np.int64], amounts: NDArray[np.float32]) -> None:
    """Adds an amount to the logit of each id. No id comes twice, so the order of the additions cannot matter."""
    logits.index_add_(0, upload(ids, logits.device), upload(amounts, logits.device))


def _penalize(logits: Tensor, sampling: SamplingParams, tokens: NDArray[np.intc], generated: NDArray[np.intc]) -> None:
    """Applies the repetition penalty to prompt and generated tokens, and the other two to generated ones only."""
    penalty = sampling.repetition_penalty
    if penalty != 1:
        seen = upload(_count(tokens)[0], logits.device)
        values = logits.index_select(0, seen)
        logits.index_copy_(0, seen, torch.where(values > 0, values / penalty, values * penalty))

    if sampling.frequency_penalty or sampling.presence_penalty:
        ids, counts = _count(generated)
        costs = counts * sampling.frequency_penalty + sampling.presence_penalty
        _add(logits, ids, -costs.astype(np.float32))


def _count(tokens: NDArray[np.intc]) -> tuple[NDArray[np.int64], NDArray[np.intp]]:
    """Returns the distinct ids and their counts. `return_counts` makes numpy sort, which is faster than its hashing."""
    ids, counts = np.unique(tokens, return_counts=True)
    return ids.astype(np.int64), counts


def _ban_stop_tokens(logits: Tensor, stops: Tensor) -> None:
    """Bans the stop tokens, unless no other token is allowed, as when a grammar has ended."""
    before = logits.index_select(0, stops)
    others_remain = logits.index_fill_(0, stops, -math.inf).max() != -math.inf
    logits.index_copy_(0, stops, before.masked_fill_(others_remain, -math.inf))
