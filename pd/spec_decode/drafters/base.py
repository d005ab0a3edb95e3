"""What a drafter is asked, and the trees that its answers make. A wrong guess costs time, and nothing else.

Guesses from a drafter that has logits: what the stream's own sampler would pick of them, and their likeliest.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from pd.core.engine import Work
from pd.core.sampling import RowSampling, sampling_at
from pd.core.sequence import Sequence
from wire.messages import Token


class DraftToken(NamedTuple):
    token: int
    bucket: Hashable  # Guesses of one kind are right about equally often. There are few kinds.
    prior: float  # how often, until that has been measured
    state: Any = None  # for the drafter, when it is asked what follows this guess


@dataclass(eq=False)
class DraftNode:
    """A root stands for its stream's latest token, and any other node for a guess."""

    sequence: Sequence
    parent: DraftNode | None = None
    draft: DraftToken | None = None
    path: tuple[int, ...] = ()  # the guessed tokens, down to its own
    accept_prob: float = 1.0  # that it is right, if its parent is
    path_prob: float = 1.0  # that its whole path is
    children: dict[int, DraftNode] | None = field(default=None, repr=False)  # by token; None: the drafter was not asked

    @property
    def position(self) -> int:
        return len(self.sequence.tokens) - 1 + len(self.path)

    def along(self, tokens: list[int]) -> Iterator[tuple[DraftNode, int]]:
        """Each node that these tokens reach from here, with the one that follows it."""
        node: DraftNode | None = self
        for token in tokens:
            if node is None:
                return
            yield node, token
            node = (node.children or {}).get(token)


class Drafter(ABC):
    """Only the step's thread calls it."""

    def begin_step(self, pages: list[int], spare_s: float) -> None:  # noqa: B027
        """Before a step's first question. It may write to these pages until the trees are verified.

        Once it has spent the spare time with nothing to show for it, it is hardly asked any more.
        """

    def on_verified(self, work: list[Work], drawn: dict[int, int]) -> None:  # noqa: B027
        """After they were, and before the commit. `drawn` has the token that each accepted row of that pass gave."""

    @abstractmethod
    def propose(self, nodes: list[DraftNode]) -> list[list[DraftToken]]:
        """What may follow each node. A step asks first about all its roots, and then about earlier answers."""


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
