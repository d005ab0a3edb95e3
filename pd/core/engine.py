"""The engine that both roles run. A step is schedule, launch, commit.

One thread calls everything here. Only a step's `launch` may run on another. It changes neither the pool nor the
scheduler, but it does use the step's live sequences: penalties read their tokens and fill their shaping caches, and
speculation reads their tokens and pages. That is safe because only `schedule` and `commit` change the tokens and pages
of a sequence in flight. One that is aborted keeps its pages until the commit.

On a device, a step of streams also starts the next, so the device computes while the host commits and schedules.
"""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from pd.core.batch import NO_PARENT
from pd.core.grammar_masks import GrammarMasks
from pd.core.sampling import GrammarMask, LogitsContext, RowSampling, SampleRequest, prompt_logprob_of, sampling_at
from pd.core.scheduler import Chunk, Scheduler
from pd.core.sequence import NO_STATE, Sequence
from pd.core.stats import StepStats, StepTimeEstimator
from pd.errors import DeviceLost, GrammarError
from wire.fault_points import fault_point
from wire.messages import NodeStats, Reason, StepTimes, Token

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Work:
    """One sequence's part of a step."""

    tokens: list[int]  # ~n stands for what the n-th draw of the step before gives
    start: int
    pages: list[int]
    samplings: dict[int, RowSampling]  # by the index of the token whose logits each is for, in rising order
    logits_context: LogitsContext | None = None  # shapes the last token's draw
    states: tuple[int, int] = (NO_STATE, NO_STATE)  # the slots that recurrent state is read from and written to
    num_dropped_tokens: int = 0  # `start` counts in `pages`, and the first token's position is this much more
    parent: int = NO_PARENT  # for a branch of a tree: the earlier piece of the pass that has the token before its first
    next_token: int | None = None  # the token after its last, if that is known


Runner = Callable[[list[Work]], list[Token | None]]
"""Fills the cache for each piece of work. Returns a token for each draw, or None if the logits were NaN."""

SampleFn = Callable[[list[SampleRequest]], list[Token | None]]
"""Draws from rows of a pass, given in rising order."""

OverlapFn = Callable[[list[Work], list[Work]], list[Token | None]]
"""From the next step's work and this step's. It starts the former before it waits for the latter's tokens."""


@dataclass(frozen=True)
class SequenceError:
    detail: str
    reason: Reason | None = None  # if the request itself is at fault


@dataclass(frozen=True)
class Discarded:
    """The chunk counts for nothing: its mask was late, or it was started ahead of a token that never came."""


SampleResult = list[Token] | SequenceError | Discarded


@dataclass(frozen=True)
class SequenceOutput:
    sequence: Sequence
    tokens: tuple[Token, ...] = ()
    error: SequenceError | None = None


@dataclass
class Step:
    chunks: list[Chunk]
    batch: list[Work]
    runner: Runner
    began_at: float
    num_waiting: int  # how many sequences wait for a later step
    runner_override: Runner | None = None  # in place of the runner
    results: list[SampleResult] | None = None
    errors: list[Exception] = field(default_factory=list)

    def launch(self) -> None:
        fault_point("step.launch", self)
        outcomes = self._run(self.batch)
        if self.errors:
            ids = ", ".join(chunk.sequence.attempt.request for chunk in self.chunks)
            log.error("a step of %s failed", ids, exc_info=self.errors[0])
            failures = [outcome for outcome in outcomes if isinstance(outcome, SequenceError)]
            if len(failures) == 1:  # Its later errors may be mere consequences.
                outcomes[outcomes.index(failures[0])] = _failure(self.errors[0])

        for index, piece in enumerate(self.batch):
            mask = piece.logits_context.mask if piece.logits_context else None
            if self.chunks[index].has_placeholder_token:
                outcomes[index] = Discarded()
            elif mask is not None and not mask.wait():
                outcomes[index] = Discarded() if mask.error is None else _mask_failure(mask.error)
        self.results = outcomes

    def _run(self, work: list[Work]) -> list[SampleResult]:
        """After an error the halves run again, which rewrites the same KV and state, until the cause stands alone."""
        first_try = None if self.errors else self.runner_override
        try:
            tokens = iter((first_try or self.runner)(work))
        except DeviceLost:
            raise
        except Exception as error:
            self.errors.append(error)
            if first_try:
                return self._run(work)
            half = len(work) // 2
            return self._run(work[:half]) + self._run(work[half:]) if half else [_failure(error)]
        return [_outcome(list(islice(tokens, len(piece.samplings)))) for piece in work]


def is_decode(chunk: Chunk) -> bool:
    return chunk.samples and chunk.end - chunk.start == 1


def _failure(error: Exception) -> SequenceError:
    return SequenceError(f"the model failed: {error!r}")


def _mask_failure(error: BaseException) -> SequenceError:
    if isinstance(error, GrammarError):
        return SequenceError(str(error), Reason.BAD_GRAMMAR)
    return SequenceError(f"the grammar's mask could not be computed: {error!r}")


def _outcome(tokens: list[Token | None]) -> SampleResult:
    found = [token for token in tokens if token is not None]
    return found if len(found) == len(tokens) else SequenceError("the model's logits are not numbers")


class StepHook:
    """A part that works beside the scheduler. An engine that has one starts no step ahead."""

    def before_schedule(self) -> None:
        """Before a step is scheduled. None is in flight."""

    def after_schedule(self, step: Step) -> None:
        """It may give the step a first try, if no earlier aid has."""

    def after_commit(self, step: Step, progress: list[SequenceOutput]) -> list[SequenceOutput]:
        """After the step's commit."""
        return progress


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        now: Callable[[], float] = time.monotonic,
        overlap: OverlapFn | None = None,
        hooks: Iterable[StepHook] = (),
        events: Counter[str] | None = None,
    ) -> None:
        self.pool = scheduler.pool
        self.states = scheduler.states
        self.cached_tokens = scheduler.cached_tokens
        self.pages_needed_for = scheduler.pages_needed_for
        self.allocate = scheduler.allocate
        self.masks = GrammarMasks()

        self._scheduler = scheduler
        self._runner = runner
        self._aids = list(hooks)
        self._overlap = None if self._aids else overlap
        self._events = Counter[str]() if events is None else events
        self._ahead: list[Chunk] = []
        self._now = now
        self._meter = StepStats()
        self._speed = StepTimeEstimator()
        self._prompt_tokens_computed = 0
        self._tokens_generated = 0

    def submit(self, sequence: Sequence) -> None:
        self._scheduler.submit(sequence)
        self.masks.start(sequence)

    def abort(self, sequence: Sequence) -> None:
        self._scheduler.abort(sequence)
        self.masks.drop(sequence)

    def step(self) -> list[SequenceOutput]:
        """Runs a whole step on this thread. If only paused sequences are left, it waits for one of their masks."""
        step = self.schedule()
        if step is None:
            self.masks.wait_for_paused()
            return []
        step.launch()
        return self.commit(step)

    def schedule(self) -> Step | None:
        for aid in self._aids:
            aid.before_schedule()
        self.masks.begin_step()
        began_at, chunks, self._ahead = self._now(), self._ahead or self._scheduler.schedule(), []
        if not chunks:
            return None
        left_out = max(0, self._scheduler.num_runnable - len(chunks))
        work = [_work(chunk, self.masks.pending(chunk.sequence)) for chunk in chunks]
        step = Step(chunks, work, self._runner, began_at, left_out)

        if self._overlap and all(is_decode(chunk) for chunk in chunks):
            for chunk in chunks:
                chunk.sequence.is_paused |= (
                    chunk.has_placeholder_token
                )  # This chunk will be discarded, so none can build on it.
            self._ahead = self._scheduler.schedule_ahead()
            coming = {chunk.sequence: ~index for index, chunk in enumerate(chunks)}
            if ahead := [_work(chunk, None, coming.get(chunk.sequence, 0)) for chunk in self._ahead]:
                step.runner_override = partial(self._overlap, ahead)
        for aid in self._aids:
            aid.after_schedule(step)
        return step

    def commit(self, step: Step) -> list[SequenceOutput]:
        """A sequence that finishes or fails is aborted here, so its pages go back at once."""
        assert step.results is not None
        self._measure(step)
        outcomes = list(zip(step.chunks, step.results, strict=True))
        computed = [chunk for chunk, outcome in outcomes if isinstance(outcome, list)]
        for chunk in computed:
            self._prompt_tokens_computed += max(0, min(chunk.end, chunk.sequence.prompt_length) - chunk.start)

        abandoned = self._scheduler.commit(computed)
        progress = [self._apply(chunk, outcome) for chunk, outcome in outcomes if chunk.sequence not in abandoned]
        for aid in self._aids:
            progress = aid.after_commit(step, progress)
        for item in progress:
            self._tokens_generated += len(item.tokens)
            if item.sequence.constraint is None or not item.tokens:
                continue
            if item.sequence.finish is None:
                self.masks.start(item.sequence)
            else:
                self.masks.drop(item.sequence)
        return progress

    def metrics(self) -> NodeStats:
        return NodeStats(
            pages_held=self.pool.held,
            pages_cached=self.pool.evictable,
            waiting=self._scheduler.num_waiting,
            preemptions=self._scheduler.preemptions,
            prompt_tokens_computed=self._prompt_tokens_computed,
            tokens_cached=self._scheduler.tokens_cached,
            tokens_generated=self._tokens_generated,
            steps=self._meter.steps,
            busy_s=self._meter.busy_s,
            waited_s=self._meter.waited_s,
            events=dict(self._events),
            step_times=StepTimes(
                backlog_tokens=self._scheduler.num_backlog_tokens,
                num_decoding=self._scheduler.num_decoding,
                prefill_token_s=self._speed.token_s,
                decode_step_s=self._speed.decode_step_s,
                prefill_step_s=self._speed.prefill_step_s,
            ),
        )

    def _measure(self, step: Step) -> None:
        seconds = self._now() - step.began_at
        streams = sum(is_decode(chunk) for chunk in step.chunks)
        self._meter.add_step(seconds, len(step.chunks), step.num_waiting)
        self._speed.add_step(seconds, streams, sum(len(work.tokens) for work in step.batch) - streams)

    def _apply(self, chunk: Chunk, outcome: SampleResult) -> SequenceOutput:
        sequence = chunk.sequence
        if isinstance(outcome, SequenceError):
            self.abort(sequence)
            return SequenceOutput(sequence, error=outcome)
        if isinstance(outcome, Discarded):
            return SequenceOutput(sequence)

        tokens = (outcome.pop(),) if chunk.samples else ()
        sequence.prompt_logprobs += outcome
        sequence.tokens += [token.id for token in tokens]
        if tokens and sequence.finish is not None:
            self.abort(sequence)
        return SequenceOutput(sequence, tokens)


def _work(chunk: Chunk, mask: GrammarMask | None, stand_in: int = 0) -> Work:
    """A sequence that has ended still has its row in a step that was started ahead."""
    sequence, sampling = chunk.sequence, chunk.sequence.sampling
    draws, history = {}, None
    if sampling is not None:
        for position in range(
            max(chunk.start, sequence.pending_prompt_logprobs.start),
            min(chunk.end, sequence.pending_prompt_logprobs.stop),
        ):
            draws[position - chunk.start] = prompt_logprob_of(sampling, sequence.tokens[position + 1])
        if chunk.samples:
            draws[chunk.end - 1 - chunk.start] = sampling_at(sampling, chunk.end)
            history = None if chunk.has_placeholder_token or sequence.finish else sequence.logits_context(mask)
    tokens = sequence.tokens[chunk.start : chunk.end] or [stand_in]
    following = sequence.tokens[chunk.end] if chunk.end < len(sequence.tokens) else sequence.next_token
    start, skipped = chunk.start - sequence.num_dropped_tokens, sequence.num_dropped_tokens
    return Work(tokens, start, list(sequence.pages), draws, history, chunk.state_slots, skipped, next_token=following)
