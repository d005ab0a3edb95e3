"""Guesses from a drafter that has logits: what the stream's own sampler would pick of them, and their likeliest."""

import math
from dataclasses import replace
from typing import Any

from pd.core.sampling import RowSampling, sampling_at
from pd.speculation.drafter import DraftNode, DraftToken
from wire.messages import Token

GUESSES = 3
GRADES = 8


def sampling_after(node: DraftNode) -> RowSampling:
    """With the noise that the real draw will have, so that like logits give the same token."""
    assert node.sequence.sampling is not None
    return replace(sampling_at(node.sequence.sampling, node.position + 1), top_logprobs=GUESSES)


def top_candidates(token: Token | None, note: Any) -> list[DraftToken]:
    if token is None:
        return []
    shares = {id: math.exp(logprob) for id, logprob in ((token.id, token.logprob), *token.top)}
    return [
        DraftToken(id, (id == token.id, int(GRADES * share)), min(share, 1.0), note) for id, share in shares.items()
    ]
