"""The interface of a drafter, and the trees that its proposals form. A wrong proposal costs time, and nothing else."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pd.core.batch import ScheduledSequence
from pd.core.sampling import RowSampling, sampling_at
from pd.core.sequence import Sequence
from wire.messages import Token

NUM_CANDIDATES = 3
"""A drafter that has logits proposes this many of its most probable tokens, beside the one that it sampled."""

NUM_PROB_BUCKETS = 8


class DraftToken(NamedTuple):
    """A token that a drafter proposes."""

    token: int
    bucket: Hashable  # one of a few classes, within each of which draft tokens are accepted about equally often
    prior: float  # the drafter's estimate of the acceptance rate, which counts until the bucket's is measured
    state: Any = None  # whatever the drafter needs when it is asked what follows this token


@dataclass(eq=False)
class DraftNode:
    """A node of a draft tree. A root stands for its sequence's latest token, and any other node for a draft token."""

    sequence: Sequence
    parent: DraftNode | None = None
    draft: DraftToken | None = None
    path: tuple[int, ...] = ()  # the draft tokens from the root down to this node
    accept_prob: float = 1.0  # the probability that it is accepted, if its parent is
    path_prob: float = 1.0  # the probability that its whole path is accepted
    children: dict[int, DraftNode] | None = field(default=None, repr=False)  # by token; None until it is expanded

    @property
    def position(self) -> int:
        """The index of the node's token in the sequence."""
        return len(self.sequence.tokens) - 1 + len(self.path)

    def along(self, tokens: list[int]) -> Iterator[tuple[DraftNode, int]]:
        """Follows these tokens down the tree, and yields each node on the way with the token that comes after it."""
        node: DraftNode | None = self
        for token in tokens:
            if node is None:
                return
            yield node, token
            node = (node.children or {}).get(token)


class Drafter(ABC):
    """A source of draft tokens. Only the step's thread calls it."""

    def begin_step(self, pages: list[int], spare_s: float) -> None:  # noqa: B027
        """Prepares for a step's first `propose`. The drafter may write to `pages` until the trees are verified.

        `spare_s` is the time credit in seconds. If a drafter uses it up without getting tokens accepted, drafting stops
        until the credit has recovered.
        """

    def on_verified(self, batch: list[ScheduledSequence], sampled: dict[int, int]) -> None:  # noqa: B027
        """Receives the verified batch, before the commit. `sampled` maps each accepted row to its sampled token."""

    @abstractmethod
    def propose(self, nodes: list[DraftNode]) -> list[list[DraftToken]]:
        """Returns the tokens that may follow each node.

        A step asks first about all its roots, and then in further calls about tokens that were proposed.
        """


def sampling_after(node: DraftNode) -> RowSampling:
    """Returns the sampling parameters for a drafter's logits after this node.

    They have the random number that verification will use, so similar logits give the same token.
    """
    assert node.sequence.sampling is not None
    return sampling_at(node.sequence.sampling, node.position + 1)._replace(top_logprobs=NUM_CANDIDATES)


def top_candidates(token: Token | None, state: Any) -> list[DraftToken]:
    """Returns the proposals of a drafter that has logits: the token that it sampled, and its most probable ones."""
    if token is None:
        return []
    probs = {id: math.exp(logprob) for id, logprob in ((token.id, token.logprob), *token.top)}
    return [
        DraftToken(id, (id == token.id, int(NUM_PROB_BUCKETS * prob)), min(prob, 1.0), state)
        for id, prob in probs.items()
    ]
