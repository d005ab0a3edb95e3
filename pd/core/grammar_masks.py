"""Computes grammar masks beside the step, so that a slow grammar delays only its own sequence.

A mask is started as soon as the token before it is known, on a thread that belongs to its sequence. The sequence is
scheduled as usual, so the mask is computed during the forward pass. Before it samples, a step waits for masks for at
most MAX_WAIT_S in all. A sequence whose mask is still missing loses that step, and is paused until the mask is ready.
The step that it lost is computed again, so lateness never changes a token.
"""

import time
from collections.abc import Callable, Iterable
from concurrent import futures
from dataclasses import dataclass

from pd.core.sampling import Bitmask, Constraint
from pd.core.sequence import Sequence

MAX_WAIT_S = 0.01

MaskFuture = futures.Future[Bitmask | None]


@dataclass
class WaitBudget:
    """The time that one step may still wait for masks, over all its sequences."""

    left_s: float

    def wait(self, future: MaskFuture) -> None:
        began_at = time.monotonic()
        futures.wait([future], timeout=max(0.0, self.left_s))
        self.left_s -= time.monotonic() - began_at


class _MaskThread:
    """Computes one sequence's masks in order."""

    def __init__(self, constraint: Constraint, generated: list[int], on_ready: Callable[[], None]) -> None:
        self._constraint = constraint
        self._on_ready = on_ready
        self._executor = futures.ThreadPoolExecutor(1, thread_name_prefix="mask")
        self._latency_s = 0.0
        self._is_slow = False  # Steps do not wait for a sequence whose last mask took longer than they would wait.
        self._submit(generated)

    def start(self, generated: list[int]) -> None:
        """Starts the mask that follows these tokens, unless it is the latest one."""
        if generated != self.generated:
            self._is_slow = self.is_late and self._latency_s > MAX_WAIT_S
            self._submit(generated)

    def wait(self, future: MaskFuture, budget: WaitBudget) -> bool:
        """Returns whether the mask is done."""
        if not future.done() and not self._is_slow:
            budget.wait(future)
        if future.done():
            return True
        self.is_late = True
        future.add_done_callback(lambda _: self._on_ready())
        return False

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)

    def _submit(self, generated: list[int]) -> None:
        self.generated = generated
        self.is_late = False  # True once a step has gone on without the latest mask.
        self.future: MaskFuture = self._executor.submit(self._compute, generated, time.monotonic())

    def _compute(self, generated: list[int], asked_at: float) -> Bitmask | None:
        allowed = self._constraint.allowed(generated)
        self._latency_s = time.monotonic() - asked_at
        return allowed


class PendingMask:
    """The mask for one sampled token, which implements `GrammarMask`. Only the step's thread uses it."""

    def __init__(self, thread: _MaskThread, budget: WaitBudget) -> None:
        self.allowed: Bitmask | None = None
        self.error: BaseException | None = None
        self._thread = thread
        self._budget = budget
        self._generated = thread.generated
        self._future = thread.future
        self._is_usable: bool | None = None

    def wait(self) -> bool:
        """Returns whether the mask came in time and without an error. Every later call gives the same answer."""
        if self._is_usable is None:
            self._is_usable = False
            if self._thread.wait(self._future, self._budget):
                self.error = self._future.exception()
                if self.error is None:
                    self.allowed = self._future.result()
                    self._is_usable = True
        return self._is_usable

    def after(self, tokens: Iterable[int]) -> "PendingMask":
        """Starts the mask for a later token of the same step, which follows these accepted draft tokens."""
        self._thread.start([*self._generated, *tokens])
        return PendingMask(self._thread, self._budget)


class GrammarMasks:
    """Computes the masks of an engine's constrained sequences.

    Each such sequence has one thread, so the node's limit on sequences also bounds the threads.
    """

    def __init__(self) -> None:
        self.on_ready: Callable[[], object] = lambda: None
        """Called from any thread when a paused sequence can run again."""

        self._threads: dict[Sequence, _MaskThread] = {}
        self._dropped: list[_MaskThread] = []  # A step in flight may still use these.
        self._late: list[MaskFuture] = []
        self._budget = WaitBudget(MAX_WAIT_S)

    def start(self, sequence: Sequence) -> None:
        """Starts the mask for the sequence's next token, if it has a constraint."""
        if sequence.constraint is None:
            return
        generated = sequence.tokens[sequence.prompt_length :]
        if sequence in self._threads:
            self._threads[sequence].start(generated)
        else:
            self._threads[sequence] = _MaskThread(sequence.constraint, generated, self._notify)

    def drop(self, sequence: Sequence) -> None:
        """Forgets a sequence that has ended. A mask in flight touches no page, so nothing waits for it."""
        if sequence in self._threads:
            self._dropped.append(self._threads.pop(sequence))

    def begin_step(self) -> None:
        """Pauses the sequences whose masks are late, resumes the others, and renews the budget for waiting."""
        while self._dropped:
            self._dropped.pop().close()
        self._budget = WaitBudget(MAX_WAIT_S)
        self._late = []
        for sequence, thread in self._threads.items():
            sequence.is_paused = thread.is_late and not thread.future.done()
            if sequence.is_paused:
                self._late.append(thread.future)

    def pending(self, sequence: Sequence) -> PendingMask | None:
        """Returns the mask for the token that the sequence samples in this step, or None if it has no constraint."""
        thread = self._threads.get(sequence)
        return None if thread is None else PendingMask(thread, self._budget)

    def wait_for_paused(self) -> None:
        """Blocks until one of the paused sequences, if there are any, can run again."""
        futures.wait(self._late, return_when=futures.FIRST_COMPLETED)

    def _notify(self) -> None:
        self.on_ready()
