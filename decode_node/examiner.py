"""Computes a prompt whose KV has come from another engine, and compares the two."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass

from decode_node.likeness import DTYPES
from pd.core.sequence import Sequence
from pd.node.role import Parts, Shell
from pd.ranks.messages import Compare, Compared
from wire.messages import AttemptId

Verdict = Callable[[str | None], None]
"""It is told of a mismatch, or of none."""


@dataclass
class Examination:
    received: Sequence  # It is never submitted, so its pages enter no cache.
    own: Sequence
    verdict: Verdict
    is_comparing: bool = False


class Examiner:
    def __init__(self, parts: Parts, shell: Shell) -> None:
        self._ranks = shell.ranks
        self._parts = parts
        self._engine = parts.engine
        self._open: dict[AttemptId, Examination] = {}

    @property
    def is_able(self) -> bool:
        return all(plane.dtype in DTYPES and plane.per == "token" for plane in self._parts.layout.planes)

    def begin(self, received: Sequence, verdict: Verdict) -> None:
        tokens = received.tokens[:-1]
        own = Sequence(received.attempt, tokens, len(tokens), sampling=None, salt=secrets.token_bytes(16))
        self._open[received.attempt] = Examination(received, own, verdict)
        self._engine.submit(own)

    def end(self, attempt: AttemptId) -> None:
        if examination := self._open.pop(attempt, None):
            self._engine.abort(examination.own)

    def stepped(self) -> None:
        for examination in self._open.values():
            if not examination.own.uncomputed and not examination.is_comparing:
                self._compare(examination)

    def _compare(self, examination: Examination) -> None:
        """A stream may take the pages meanwhile. Then they are computed and compared again."""
        tokens = len(examination.own.tokens)
        theirs, own = (self._parts.table(each, 0, tokens).pages for each in (examination.received, examination.own))
        preemptions, examination.is_comparing = self._engine.metrics().preemptions, True
        found: list[str | None] = []

        def take(answer: Compared) -> None:
            found.append(answer.mismatch)
            if len(found) < len(self._ranks):
                return
            if self._engine.metrics().preemptions != preemptions:
                examination.is_comparing = False
                self.stepped()
            elif self._open.get(examination.own.attempt) is examination:
                examination.verdict(min(filter(None, found), default=None))

        for rank in self._ranks:
            rank.ask(Compare(tokens=tokens, theirs=theirs, own=own), take)
