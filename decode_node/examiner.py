"""Computes a prompt whose KV has come from another engine, and compares the two.

What has come cannot be preempted, so to wait for pages beside it could be to wait for ever. A check gives up instead.
"""

import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial

from decode_node.likeness import COMPARABLE_DTYPES
from pd.core.sequence import Sequence
from pd.node.role import LoadedEngine
from pd.ranks.line import RankHandler
from pd.ranks.messages import Compare, Compared, Finished
from wire.messages import AttemptId, Checked, Failed


@dataclass
class PendingValidation:
    received: Sequence  # It is never submitted, so its pages enter no cache.
    own: Sequence
    is_comparing: bool = False
    mismatches: list[str | None] = field(default_factory=list)  # of the ranks that have answered


class KVValidator:
    def __init__(
        self, parts: LoadedEngine, ranks: Collection[RankHandler], conclude: Callable[[Checked | Failed], None]
    ) -> None:
        """Whoever is told a conclusion ends that examination."""
        self._parts = parts
        self._engine = parts.engine
        self._ranks = ranks
        self._conclude = conclude
        self._open: dict[AttemptId, PendingValidation] = {}

    @property
    def is_able(self) -> bool:
        return all(plane.dtype in COMPARABLE_DTYPES and plane.per == "token" for plane in self._parts.layout.planes)

    def begin(self, received: Sequence) -> None:
        tokens = received.tokens[:-1]
        own = Sequence(received.attempt, tokens, len(tokens), sampling=None, salt=secrets.token_bytes(16))
        if self._engine.allocate(own):
            self._open[received.attempt] = PendingValidation(received, own)
            self._engine.submit(own)
        else:
            self._give_up(received.attempt)

    def end(self, attempt: AttemptId) -> None:
        if examination := self._open.pop(attempt, None):
            self._engine.abort(examination.own)

    def stepped(self) -> None:
        for attempt, examination in list(self._open.items()):
            if not examination.own.pages:
                self._give_up(attempt)
            elif not examination.own.num_uncomputed_tokens and not examination.is_comparing:
                self._compare(examination)

    def _give_up(self, attempt: AttemptId) -> None:
        self._conclude(Failed(attempt=attempt, detail="the pool is too full for a check", retry=True))

    def _compare(self, examination: PendingValidation) -> None:
        tokens, examination.is_comparing = len(examination.own.tokens), True
        theirs, own = (
            self._parts.page_table(each, 0, tokens).pages for each in (examination.received, examination.own)
        )
        for rank in self._ranks:
            rank.submit(Compare(tokens=tokens, theirs=theirs, own=own), partial(self._hear, examination))

    def _hear(self, examination: PendingValidation, answer: Compared | Finished) -> None:
        """An answer counts for nothing if the pages have gone to others meanwhile."""
        attempt, found = examination.own.attempt, examination.mismatches
        if self._open.get(attempt) is not examination or not examination.own.pages:
            return
        if isinstance(answer, Finished):
            self._conclude(Failed(attempt=attempt, detail=f"the KV could not be compared: {answer.error}", retry=True))
            return
        found.append(answer.mismatch)
        if len(found) == len(self._ranks):
            self._conclude(Checked(attempt=attempt, mismatch=min(filter(None, found), default=None)))
