"""What a back end needs to pick one token, with the randomness already drawn."""

import hashlib
import struct
from dataclasses import dataclass

from wire.messages import Sampling

GREEDY_BELOW = 1e-5
"""A lower temperature counts as zero: dividing by it would overflow."""


@dataclass(frozen=True)
class Draw:
    """Top-k is applied first and top-p to what is left. Among equal logits the lower id wins."""

    temperature: float  # 0: take the likeliest token
    top_k: int  # 0: no limit
    top_p: float
    uniform: float  # in [0, 1): where in the kept tokens' mass, laid out by id, the pick falls
    top_logprobs: int


def draw_at(sampling: Sampling, position: int) -> Draw:
    """The noise depends on seed, choice and position alone, so any node can resume any sequence."""
    counter = struct.pack("<QQQ", sampling.seed, sampling.choice, position)
    bits = int.from_bytes(hashlib.sha256(counter).digest()[:8], "little")
    return Draw(
        temperature=sampling.temperature if sampling.temperature >= GREEDY_BELOW else 0.0,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        uniform=(bits >> 11) / 2**53,
        top_logprobs=sampling.top_logprobs,
    )
