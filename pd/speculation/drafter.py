"""What a drafter is asked, and the trees that its answers make. A wrong guess costs time, and nothing else."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pd.core.sequence import Sequence
from pd.engine import Work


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
