"""Computes grammar masks beside the step, so that a slow grammar delays only its own sequence.

A mask is started once the token before it is known. The masks of cheap grammars are gathered into one batch for each
group of constraints, which runs on the group's thread when the step begins. Any other mask is a batch of its own, on a
thread that belongs to its sequence.

The sequence is scheduled as usual, so the mask is computed during the forward pass. Before it samples, a step waits for
masks for at most MAX_WAIT_S in all. A sequence whose mask is still missing loses that step, and is paused until the
mask is ready. The step that it lost is computed again, so lateness never changes a token.
"""

import threading
import time
from collections.abc import Callable, Hashable, Iterable
from concurrent import futures
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, Self, runtime_checkable

from pd.core.sampling import Bitmask, Constraint
from pd.core.sequence import Sequence

MAX_WAIT_S = 0.01


class Evicted:
    """A batch's result for a constraint that has left its group. Its mask must come from `allowed`."""


MaskResult = Bitmask | Evicted | Exception | None
ComputeFn = Callable[[], Iterable[MaskResult]]


@runtime_checkable
class BatchedConstraint(Constraint, Protocol):
    """A constraint whose masks can be computed in one call with those of the others in its group."""

    @property
    def group(self) -> Hashable | None:
        """The constraint's group, or None if it has none at present. There are only a few groups."""

    @classmethod
    def advance_all(cls, group: Any, constraints: list[Self], tokens: list[int]) -> list[Bitmask | Evicted | None]:
        """Returns each constraint's mask after one token more than its last mask had. It blocks only briefly."""


class _Batch:
    """One call that computes masks. It does not refer to them, so a mask that is kept holds no other in memory."""

    future: futures.Future[None]  # set when the batch is submitted

    def __init__(self, group: Hashable | None) -> None:
        self.group = group
        self.latency_s = 0.0
        self.has_callback = False

    def submit(self, executor: futures.Executor, compute: ComputeFn, masks: list["_Mask"]) -> None:
        self.future = executor.submit(self._run, compute, masks, time.monotonic())

    def _run(self, compute: ComputeFn, masks: list["_Mask"], submitted_at: float) -> None:
        results: Iterable[MaskResult]
        try:
            results = compute()
        except Exception as error:
            results = [error] * len(masks)
        self.latency_s = time.monotonic() - submitted_at
        for mask, result in zip(masks, results, strict=True):
            mask.result = result
            mask.is_done = True


@dataclass(slots=True)
class _Mask:
    """A mask that has been started. Reading `is_done` takes no lock, unlike asking the batch's future."""

    batch: _Batch
    result: MaskResult = None
    is_done: bool = False


@dataclass
class _GatheringBatch:
    """A batch that has not been submitted. The lists have one entry for each of its masks."""

    batch: _Batch
    constraints: list[BatchedConstraint] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    masks: list[_Mask] = field(default_factory=list)


class _Batcher:
    """Gathers a batch for each group, and runs it on that group's thread."""

    def __init__(self) -> None:
        self._gathering: dict[Hashable, _GatheringBatch] = {}
        self._executors: dict[Hashable, futures.Executor] = {}
        self._lock = threading.Lock()

    def add(self, group: Hashable, constraint: BatchedConstraint, token: int) -> _Mask:
        """Adds the constraint's mask after this token to its group's next batch."""
        with self._lock:
            gathering = self._gathering.get(group)
            if gathering is None:
                gathering = self._gathering[group] = _GatheringBatch(_Batch(group))
            mask = _Mask(gathering.batch)
            gathering.constraints.append(constraint)
            gathering.tokens.append(token)
            gathering.masks.append(mask)
            return mask

    def flush(self) -> None:
        """Submits the batches that have gathered."""
        with self._lock:
            while self._gathering:
                group, gathered = self._gathering.popitem()
                if group not in self._executors:
                    self._executors[group] = futures.ThreadPoolExecutor(1, thread_name_prefix="masks")
                compute = partial(gathered.constraints[0].advance_all, group, gathered.constraints, gathered.tokens)
                gathered.batch.submit(self._executors[group], compute, gathered.masks)


@dataclass
class WaitBudget:
    """The time that one step may still wait for masks, over all its sequences."""

    left_s: float

    def wait(self, future: futures.Future[None]) -> None:
        if self.left_s > 0:
            began_at = time.monotonic()
            futures.wait([future], timeout=self.left_s)
            self.left_s -= time.monotonic() - began_at


class _SequenceMasks:
    """Starts one sequence's masks in order."""

    latest: _Mask

    def __init__(
        self, constraint: Constraint, generated: list[int], batcher: _Batcher, on_ready: Callable[[], None]
    ) -> None:
        self.generated = generated  # what the latest mask follows, which may end in draft tokens
        self.num_committed = len(generated)
        self.is_late = False  # True once a step has gone on without the latest mask.
        self._is_slow = False  # Steps do not wait for a sequence whose last mask took longer than they would wait.
        self._constraint = constraint
        self._batched = constraint if isinstance(constraint, BatchedConstraint) else None
        self._batcher = batcher
        self._on_ready = on_ready
        self._executor: futures.Executor | None = None
        self._submit_alone()

    def start(self, num_kept: int, tokens: list[int]) -> None:
        """Starts the mask after the first `num_kept` generated tokens and then these, unless it is the latest one."""
        replaced = self.generated[num_kept:]
        if tokens == replaced:
            return
        self.generated[num_kept:] = tokens
        self._is_slow = self.is_late and self.latest.batch.latency_s > MAX_WAIT_S
        self.is_late = False

        batched = self._batched
        group = None if batched is None else batched.group
        follows_latest = self.latest.is_done and tokens[:-1] == replaced
        if batched is not None and group is not None and follows_latest:
            self.latest = self._batcher.add(group, batched, tokens[-1])
            self.close()
        elif self.latest.batch.group is not None:
            self._batcher.flush()
            self._submit_alone(after=[self.latest.batch.future])
        else:
            self._submit_alone()

    def is_done(self) -> bool:
        """Returns whether the latest mask is done. If its constraint was evicted, it starts that mask again alone."""
        if not self.latest.is_done:
            return False
        if isinstance(self.latest.result, Evicted):
            self._is_slow = True
            self._submit_alone()
            return False
        return True

    def wait(self, budget: WaitBudget) -> bool:
        """Returns whether the latest mask is done. If it is not, the mask is late."""
        if not self.latest.is_done:
            self._batcher.flush()
            if not self._is_slow:
                budget.wait(self.latest.batch.future)
        if self.is_done():
            return True
        self.is_late = True
        self.notify_when_done()
        return False

    def notify_when_done(self) -> None:
        if not self.latest.batch.has_callback:
            self.latest.batch.has_callback = True
            on_ready = self._on_ready
            self.latest.batch.future.add_done_callback(lambda _: on_ready())

    def close(self) -> None:
        """Ends the sequence's own thread, if it has one."""
        if self._executor is not None:
            self._executor.shutdown(wait=False, cancel_futures=True)
            self._executor = None

    def _submit_alone(self, after: Iterable[futures.Future[None]] = ()) -> None:
        """Starts the latest mask on the sequence's own thread, once these batches are done with its constraint."""
        generated = list(self.generated)
        constraint = self._constraint

        def compute() -> list[MaskResult]:
            futures.wait(after)
            return [constraint.allowed(generated)]

        if self._executor is None:
            self._executor = futures.ThreadPoolExecutor(1, thread_name_prefix="mask")
        self.latest = _Mask(_Batch(group=None))
        self.latest.batch.submit(self._executor, compute, [self.latest])


class PendingMask:
    """The mask for one sampled token, which implements `GrammarMask`. Only the step's thread uses it."""

    def __init__(self, masks: _SequenceMasks, budget: WaitBudget) -> None:
        self.allowed: Bitmask | None = None
        self.error: BaseException | None = None
        self._masks = masks
        self._budget = budget
        self._num_generated = len(masks.generated)
        self._mask = masks.latest
        self._is_usable: bool | None = None

    def wait(self) -> bool:
        """Returns whether the mask came in time and without an error. Every later call gives the same answer."""
        if self._is_usable is None:
            self._is_usable = False
            mask = self._mask
            is_done = self._masks.wait(self._budget) if mask is self._masks.latest else mask.is_done
            if is_done and isinstance(mask.result, Exception):
                self.error = mask.result
            elif is_done and not isinstance(mask.result, (Evicted, Exception)):
                self.allowed = mask.result
                self._is_usable = True
        return self._is_usable

    def after(self, tokens: Iterable[int]) -> "PendingMask":
        """Starts the mask for a later token of the same step, which follows these accepted draft tokens."""
        self._masks.start(self._num_generated, list(tokens))
        return PendingMask(self._masks, self._budget)


class GrammarMasks:
    """Computes the masks of an engine's constrained sequences.

    Each such sequence has at most one thread, so the node's limit on sequences also bounds the threads.
    """

    def __init__(self) -> None:
        self.on_ready: Callable[[], object] = lambda: None
        """Called from any thread when a paused sequence can run again."""

        self._sequences: dict[Sequence, _SequenceMasks] = {}
        self._dropped: list[_SequenceMasks] = []  # A step in flight may still use these.
        self._late: set[futures.Future[None]] = set()
        self._batcher = _Batcher()
        self._budget = WaitBudget(MAX_WAIT_S)

    def start(self, sequence: Sequence) -> None:
        """Starts the mask for the sequence's next token, if it has a constraint. Its earlier tokens must not change."""
        masks = self._sequences.get(sequence)
        if masks is not None:
            tokens = sequence.tokens[sequence.prompt_length + masks.num_committed :]
            masks.start(masks.num_committed, tokens)
            masks.num_committed += len(tokens)
        elif sequence.constraint is not None:
            generated = sequence.tokens[sequence.prompt_length :]
            self._sequences[sequence] = _SequenceMasks(sequence.constraint, generated, self._batcher, self._notify)

    def drop(self, sequence: Sequence) -> None:
        """Forgets a sequence that has ended. A mask in flight touches no page, so nothing waits for it."""
        if sequence in self._sequences:
            self._dropped.append(self._sequences.pop(sequence))

    def begin_step(self) -> None:
        """Submits the batches, pauses the sequences whose masks are late, resumes the others, and renews the budget."""
        self._batcher.flush()
        while self._dropped:
            self._dropped.pop().close()
        self._budget = WaitBudget(MAX_WAIT_S)
        self._late = set()
        for sequence, masks in self._sequences.items():
            sequence.is_paused = masks.is_late and not masks.is_done()
            if sequence.is_paused:
                masks.notify_when_done()
                self._late.add(masks.latest.batch.future)

    def pending(self, sequence: Sequence) -> PendingMask | None:
        """Returns the mask for the token that the sequence samples in this step, or None if it has no constraint."""
        masks = self._sequences.get(sequence)
        return None if masks is None else PendingMask(masks, self._budget)

    def wait_for_paused(self) -> None:
        """Blocks until one of the paused sequences, if there are any, can run again."""
        futures.wait(self._late, return_when=futures.FIRST_COMPLETED)

    def _notify(self) -> None:
        self.on_ready()
