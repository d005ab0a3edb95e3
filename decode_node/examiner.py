"""Computes a prompt whose KV has come from another engine, and compares the two."""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import dataclass

from decode_node.likeness import DTYPES, mismatch, read_pages
from pd.core.sequence import Sequence
from pd.node.role import Parts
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
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._engine = parts.engine
        self._open: dict[AttemptId, Examination] = {}

    @property
    def is_able(self) -> bool:
        layout = self._parts.layout
        return layout.ranks == 1 and all(plane.dtype in DTYPES and plane.per == "token" for plane in layout.planes)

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
        parts, tokens = self._parts, len(examination.own.tokens)
        tables = [parts.table(sequence, 0, tokens) for sequence in (examination.received, examination.own)]
        preemptions, examination.is_comparing = self._engine.metrics().preemptions, True

        def conclude(found: str | None) -> None:
            if self._engine.metrics().preemptions != preemptions:
                examination.is_comparing = False
                self.stepped()
            elif self._open.get(examination.own.attempt) is examination:
                examination.verdict(found)

        def compare() -> str | None:
            theirs, own = (read_pages(parts.memory, parts.layout, table.pages) for table in tables)
            return mismatch(parts.layout, 0, tokens, theirs, own)

        comparing = asyncio.get_running_loop().run_in_executor(None, compare)
        comparing.add_done_callback(lambda done: conclude(done.result()))
