"""Says which tokens a request's grammar allows next.

llguidance's limits count the work of one mask, and that work depends on what earlier masks have left in its caches. So
each request has a matcher of its own, which computes every mask once and in order, also when it replays a reply that
began on another node. A grammar that is too complex then fails at the same token wherever and whenever it runs.
"""

import threading
from collections.abc import Sequence

import numpy as np

from decode_node.grammar.pool import GrammarPool, GrammarWorker, GrammarWorkerLost
from decode_node.grammar.worker import MaskStatus
from pd.core.sampling import Bitmask
from pd.errors import GrammarError
from wire.messages import Grammar

MAX_CRASHES = 2
"""A lost worker may have been killed from outside. If one call loses this many, the grammar is blamed."""


class GrammarMatcher:
    """Computes one request's token masks. One thread at a time may ask for them, and any thread may close it."""

    def __init__(self, pool: GrammarPool, grammar: Grammar) -> None:
        self._pool = pool
        self._grammar = grammar
        self._worker = GrammarWorker(pool)
        self._is_closed = False
        self._lock = threading.Lock()  # keeps `close` from racing with the replacement of the worker
        self._consumed: list[int] = []
        self._last_mask: tuple[MaskStatus, bytes] | None = None  # after the consumed tokens; None until compiled

    def allowed(self, generated: Sequence[int]) -> Bitmask | None:
        """Returns the mask for the reply's next token, or None while its reasoning is unconstrained.

        It first compiles the grammar if need be, and catches up with the reply, so it may block for long.
        """
        constrained = self._constrained_tokens(list(generated))
        status, bits = self._catch_up(constrained or [])
        if constrained is None:
            return None

        also_allowed = list(self._grammar.end_tokens) if status is MaskStatus.ACCEPTING else []
        if self._grammar.reasoning_tokens is not None and not generated:
            also_allowed.append(self._grammar.reasoning_tokens[0])
        allowed = np.frombuffer(bits, np.uint8, count=-(-self._pool.vocabulary // 8)).copy()
        for token in also_allowed:
            allowed[token // 8] |= 1 << token % 8
        return allowed

    def close(self) -> None:
        """Ends the worker at once. A call in progress raises GrammarWorkerLost."""
        with self._lock:
            self._is_closed = True
            self._worker.close()

    def _constrained_tokens(self, generated: list[int]) -> list[int] | None:
        """Returns the tokens that follow the reply's reasoning, or None while the reasoning goes on."""
        if self._grammar.reasoning_tokens is None:
            return generated
        opening, closing = self._grammar.reasoning_tokens
        if not self._grammar.starts_in_reasoning and generated[:1] != [opening]:
            return generated
        return generated[generated.index(closing) + 1 :] if closing in generated else None

    def _catch_up(self, tokens: list[int]) -> tuple[MaskStatus, bytes]:
        """Feeds the worker the tokens that it has not consumed, and returns the mask after them.

        A worker that dies is replaced, and the new one replays all the tokens.
        """
        if tokens[: len(self._consumed)] != self._consumed:  # A step failed after sampling, and now runs again.
            self._replace_worker()

        for _ in range(MAX_CRASHES):
            try:
                if self._last_mask is None:
                    self._last_mask = self._worker.compile(self._grammar.source)
                for token in tokens[len(self._consumed) :]:
                    self._last_mask = self._worker.advance(token)
                    self._consumed.append(token)
                return self._last_mask
            except GrammarWorkerLost:
                self._replace_worker()
            except GrammarError:
                self._replace_worker()
                raise
        raise GrammarError("it is nested too deeply, or takes too much memory")

    def _replace_worker(self) -> None:
        """Kills the worker, so that the next call starts from the grammar's beginning."""
        with self._lock:
            self._worker.close()
            if self._is_closed:
                raise GrammarWorkerLost("the matcher was closed")
            self._worker = GrammarWorker(self._pool)
        self._consumed = []
        self._last_mask = None
