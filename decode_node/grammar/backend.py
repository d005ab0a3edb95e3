"""Says which tokens a request's grammar allows next.

llguidance's limits count the work of one mask, and that work depends on what earlier masks have left in its caches. So
each request has a matcher of its own, which computes every mask once and in order, also when it replays a reply that
began on another node or in another worker. A grammar that is too complex then fails at the same token wherever and
whenever it runs.
"""

import threading
from collections.abc import Sequence
from typing import Self

import numpy as np

from decode_node.grammar.group import GrammarGroup
from decode_node.grammar.pool import GrammarPool, GrammarWorker, GrammarWorkerLost
from decode_node.grammar.shared_worker import NO_GRAMMAR
from decode_node.grammar.worker import pack_grammar
from pd.core.grammar_masks import Evicted
from pd.core.sampling import Bitmask
from pd.errors import GrammarError
from wire.messages import Grammar

MAX_CRASHES = 2
"""A lost worker may have been killed from outside. If one call loses this many, the grammar is blamed."""

_BYTE = np.dtype(np.uint8)


class GrammarMatcher:
    """Computes one request's token masks, as a `BatchedConstraint`.

    One thread at a time may ask for them, and any thread may close it.
    """

    def __init__(self, pool: GrammarPool, grammar: Grammar) -> None:
        self.group: GrammarGroup | None = None  # None while the grammar is in its private worker
        self._id_in_group = NO_GRAMMAR
        self._pool = pool
        self._grammar = grammar
        self._worker = GrammarWorker(pool)
        self._is_closed = False
        self._lock = threading.Lock()  # keeps `close` from racing with a move to another worker
        self._consumed: list[int] = []
        self._last_mask: bytes | None = None  # after the consumed tokens; None until compiled
        self._is_reasoning = False
        self._opening_token: int | None = None  # the token that may open reasoning, while the reply is empty

    def prepare(self, generated: Sequence[int]) -> None:
        """Compiles the grammar and catches up with the reply. If that was cheap, it moves to a shared worker."""
        self.allowed(generated)
        with self._lock:
            group = self._pool.group_with_room() if self._worker.may_share and not self._is_closed else None
            if group is None:
                return
            self._worker.close()
            self._worker = GrammarWorker(self._pool)  # It starts no process unless the grammar is evicted.
            self._id_in_group = group.join()
            self.group = group
        group.add(self._id_in_group, self._packed(), self._consumed)

    def allowed(self, generated: Sequence[int]) -> Bitmask | None:
        """Returns the mask for the reply's next token, or None while its reasoning is unconstrained.

        If need be, it first compiles the grammar in a private worker and catches up with the reply, so it may block for
        long.
        """
        constrained = self._constrained_tokens(list(generated))
        bits = self._catch_up(constrained or [])
        self._is_reasoning = constrained is None
        self._opening_token = None
        if constrained is None:
            return None

        allowed = np.frombuffer(bits, _BYTE).copy()
        if self._grammar.reasoning_tokens is not None and not generated:
            self._opening_token = self._grammar.reasoning_tokens[0]
            allowed[self._opening_token // 8] |= 1 << self._opening_token % 8
        return allowed

    @classmethod
    def advance_all(
        cls, group: GrammarGroup, constraints: list[Self], tokens: list[int]
    ) -> list[Bitmask | Evicted | None]:
        """Returns each matcher's mask after one more token, from a single exchange with their shared worker."""
        advancing = [
            (matcher, token)
            for matcher, token in zip(constraints, tokens, strict=True)
            if matcher._grammar.reasoning_tokens is None or not matcher._take_reasoning(token)
        ]
        masks = group.advance([(matcher._id_in_group, token) for matcher, token in advancing])
        for (matcher, token), mask in zip(advancing, masks, strict=True):
            matcher._consumed.append(token)
            matcher._last_mask = mask
            if mask is None:
                matcher._restart()
        return [matcher._batched_result() for matcher in constraints]

    def close(self) -> None:
        """Ends the private worker at once, or leaves the shared one. `allowed` then raises GrammarWorkerLost."""
        with self._lock:
            self._is_closed = True
            self._leave_worker()

    def _packed(self) -> bytes:
        return pack_grammar(self._grammar.source, self._grammar.end_tokens)

    def _constrained_tokens(self, generated: list[int]) -> list[int] | None:
        """Returns the tokens that follow the reply's reasoning, or None while the reasoning goes on."""
        if self._grammar.reasoning_tokens is None:
            return generated
        opening, closing = self._grammar.reasoning_tokens
        if not self._grammar.starts_in_reasoning and generated[:1] != [opening]:
            return generated
        return generated[generated.index(closing) + 1 :] if closing in generated else None

    def _take_reasoning(self, token: int) -> bool:
        """Follows the reply's reasoning by one token. Returns whether the token is a part of it."""
        assert self._grammar.reasoning_tokens is not None
        is_reasoning = self._is_reasoning or token == self._opening_token
        self._is_reasoning = is_reasoning and token != self._grammar.reasoning_tokens[1]
        self._opening_token = None
        return is_reasoning

    def _batched_result(self) -> Bitmask | Evicted | None:
        if self._last_mask is None:
            return Evicted()
        return None if self._is_reasoning else np.frombuffer(self._last_mask, _BYTE)

    def _catch_up(self, tokens: list[int]) -> bytes:
        """Feeds the private worker the tokens that it has not consumed, and returns the mask after them.

        A worker that dies is replaced, and the new one replays all the tokens.
        """
        goes_back = tokens[: len(self._consumed)] != self._consumed  # A step failed after sampling, and runs again.
        if goes_back or (self.group is not None and tokens != self._consumed):
            self._restart()

        for _ in range(MAX_CRASHES):
            if self._is_closed:
                break
            try:
                if self._last_mask is None:
                    self._last_mask = self._worker.compile(self._packed())
                for token in tokens[len(self._consumed) :]:
                    self._last_mask = self._worker.advance(token)
                    self._consumed.append(token)
                return self._last_mask
            except GrammarWorkerLost:
                self._restart()
            except GrammarError:
                self._restart()
                raise
        if self._is_closed:
            raise GrammarWorkerLost("the matcher was closed")
        raise GrammarError("it is nested too deeply, or takes too much memory")

    def _restart(self) -> None:
        """Leaves the worker, so that the next call starts from the grammar's beginning in a new private one."""
        with self._lock:
            self._leave_worker()
            if not self._is_closed:
                self._worker = GrammarWorker(self._pool)
        self._consumed = []
        self._last_mask = None

    def _leave_worker(self) -> None:
        self._worker.close()
        if self.group is not None:
            self.group.leave(self._id_in_group)
            self.group = None
