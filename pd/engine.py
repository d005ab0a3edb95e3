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

from pd.core.meter import Meter, Speedometer
from pd.core.sampling import Draw, History, Mask, Wanted, draw_at, score_of
from pd.core.scheduler import Chunk, Scheduler
from pd.core.sequence import NO_STATE, Sequence
from pd.errors import DeviceLost, GrammarError
from pd.masks import Masks
from wire.messages import Load, Pace, Reason, Token

NO_PARENT = -1

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Work:
    """One sequence's part of a step."""

    tokens: list[int]  # ~n stands for what the n-th draw of the step before gives
    start: int
    pages: list[int]
    draws: dict[int, Draw]  # by the index of the token whose logits each is for, in rising order
    history: History | None = None  # shapes the last token's draw
    states: tuple[int, int] = (NO_STATE, NO_STATE)  # the slots that recurrent state is read from and written to
    skipped: int = 0  # `start` counts in `pages`, and the first token's position is this much more
    parent: int = NO_PARENT  # for a branch of a tree: the earlier piece of the pass that has the token before its first
    following: int | None = None  # the token after its last, if that is known


Runner = Callable[[list[Work]], list[Token | None]]
"""Fills the cache for each piece of work. Returns a token for each draw, or None if the logits were NaN."""

Drawer = Callable[[list[Wanted]], list[Token | None]]
"""Draws from rows of a pass, given in rising order."""

Overlap = Callable[[list[Work], list[Work]], list[Token | None]]
"""From the next step's work and this step's. It starts the former before it waits for the latter's tokens."""


@dataclass(frozen=True)
class Failure:
    detail: str
    reason: Reason | None = None  # if the request itself is at fault


@dataclass(frozen=True)
class Discarded:
    """The chunk counts for nothing: its mask was late, or it was started ahead of a token that never came."""


Outcome = list[Token] | Failure | Discarded


@dataclass(frozen=True)
class Progress:
    sequence: Sequence
    tokens: tuple[Token, ...] = ()
    error: Failure | None = None


@dataclass
class Step:
    chunks: list[Chunk]
    work: list[Work]
    runner: Runner
    began_at: float
    left_out: int  # how many sequences wait for a later step
    first_try: Runner | None = None  # in place of the runner
    outcomes: list[Outcome] | None = None
    errors: list[Exception] = field(default_factory=list)

    def launch(self) -> None:
        outcomes = self._run(self.work)
        if self.errors:
            ids = ", ".join(chunk.sequence.attempt.request for chunk in self.chunks)
            log.error("a step of %s failed", ids, exc_info=self.errors[0])
            failures = [outcome for outcome in outcomes if isinstance(outcome, Failure)]
            if len(failures) == 1:  # Its later errors may be mere consequences.
                outcomes[outcomes.index(failures[0])] = _failure(self.errors[0])

        for index, piece in enumerate(self.work):
            mask = piece.history.mask if piece.history else None
            if self.chunks[index].is_blind:
                outcomes[index] = Discarded()
            elif mask is not None and not mask.wait():
                outcomes[index] = Discarded() if mask.error is None else _mask_failure(mask.error)
        self.outcomes = outcomes

    def _run(self, work: list[Work]) -> list[Outcome]:
        """After an error the halves run again, which rewrites the same KV and state, until the cause stands alone."""
        first_try = None if self.errors else self.first_try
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
        return [_outcome(list(islice(tokens, len(piece.draws)))) for piece in work]


def is_stream(chunk: Chunk) -> bool:
    return chunk.samples and chunk.end - chunk.start == 1


def _failure(error: Exception) -> Failure:
    return Failure(f"the model failed: {error!r}")


def _mask_failure(error: BaseException) -> Failure:
    if isinstance(error, GrammarError):
        return Failure(str(error), Reason.BAD_GRAMMAR)
    return Failure(f"the grammar's mask could not be computed: {error!r}")


def _outcome(tokens: list[Token | None]) -> Outcome:
    found = [token for token in tokens if token is not None]
    return found if len(found) == len(tokens) else Failure("the model's logits are not numbers")


class Aid:
    """A part that works beside the scheduler. An engine that has one starts no step ahead."""

    def prepare(self) -> None:
        """Before a step is scheduled. None is in flight."""

    def plan(self, step: Step) -> None:
        """It may give the step a first try, if no earlier aid has."""

    def settle(self, step: Step, progress: list[Progress]) -> list[Progress]:
        """After the step's commit."""
        return progress


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        now: Callable[[], float] = time.monotonic,
        overlap: Overlap | None = None,
        aids: Iterable[Aid] = (),
        events: Counter[str] | None = None,
    ) -> None:
        self.pool = scheduler.pool
        self.states = scheduler.states
        self.cached_tokens = scheduler.cached_tokens
        self.growth = scheduler.growth
        self.place = scheduler.place
        self.masks = Masks()

        self._scheduler = scheduler
        self._runner = runner
        self._aids = list(aids)
        self._overlap = None if self._aids else overlap
        self._events = Counter[str]() if events is None else events
        self._ahead: list[Chunk] = []
        self._now = now
        self._meter = Meter()
        self._speed = Speedometer()
        self._prompt_tokens_computed = 0
        self._tokens_generated = 0

    def submit(self, sequence: Sequence) -> None:
        self._scheduler.submit(sequence)
        self.masks.start(sequence)

    def abort(self, sequence: Sequence) -> None:
        self._scheduler.abort(sequence)
        self.masks.drop(sequence)

    def step(self) -> list[Progress]:
        """Runs a whole step on this thread. If only paused sequences are left, it waits for one of their masks."""
        step = self.schedule()
        if step is None:
            self.masks.wait_for_paused()
            return []
        step.launch()
        return self.commit(step)

    def schedule(self) -> Step | None:
        for aid in self._aids:
            aid.prepare()
        self.masks.begin_step()
        began_at, chunks, self._ahead = self._now(), self._ahead or self._scheduler.schedule(), []
        if not chunks:
            return None
        left_out = max(0, self._scheduler.unfinished - len(chunks))
        work = [_work(chunk, self.masks.pending(chunk.sequence)) for chunk in chunks]
        step = Step(chunks, work, self._runner, began_at, left_out)

        if self._overlap and all(is_stream(chunk) for chunk in chunks):
            for chunk in chunks:
                chunk.sequence.is_paused |= chunk.is_blind  # This chunk will be discarded, so none can build on it.
            self._ahead = self._scheduler.schedule_ahead()
            coming = {chunk.sequence: ~index for index, chunk in enumerate(chunks)}
            if ahead := [_work(chunk, None, coming.get(chunk.sequence, 0)) for chunk in self._ahead]:
                step.first_try = partial(self._overlap, ahead)
        for aid in self._aids:
            aid.plan(step)
        return step

    def commit(self, step: Step) -> list[Progress]:
        """A sequence that finishes or fails is aborted here, so its pages go back at once."""
        assert step.outcomes is not None
        self._measure(step)
        outcomes = list(zip(step.chunks, step.outcomes, strict=True))
        computed = [chunk for chunk, outcome in outcomes if isinstance(outcome, list)]
        for chunk in computed:
            self._prompt_tokens_computed += max(0, min(chunk.end, chunk.sequence.prompt_length) - chunk.start)

        abandoned = self._scheduler.commit(computed)
        progress = [self._apply(chunk, outcome) for chunk, outcome in outcomes if chunk.sequence not in abandoned]
        for aid in self._aids:
            progress = aid.settle(step, progress)
        for item in progress:
            self._tokens_generated += len(item.tokens)
            if item.sequence.constraint is None or not item.tokens:
                continue
            if item.sequence.finish is None:
                self.masks.start(item.sequence)
            else:
                self.masks.drop(item.sequence)
        return progress

    def metrics(self) -> Load:
        return Load(
            pages_held=self.pool.held,
            pages_cached=self.pool.idle,
            waiting=self._scheduler.waiting,
            preemptions=self._scheduler.preemptions,
            prompt_tokens_computed=self._prompt_tokens_computed,
            tokens_cached=self._scheduler.tokens_cached,
            tokens_generated=self._tokens_generated,
            steps=self._meter.steps,
            busy_s=self._meter.busy_s,
            waited_s=self._meter.waited_s,
            events=dict(self._events),
            pace=Pace(
                backlog_tokens=self._scheduler.backlog,
                streams=self._scheduler.sampling,
                token_s=self._speed.token_s,
                stream_step_s=self._speed.stream_step_s,
                prompt_step_s=self._speed.prompt_step_s,
            ),
        )

    def _measure(self, step: Step) -> None:
        seconds = self._now() - step.began_at
        streams = sum(is_stream(chunk) for chunk in step.chunks)
        self._meter.add_step(seconds, len(step.chunks), step.left_out)
        self._speed.add_step(seconds, streams, sum(len(work.tokens) for work in step.work) - streams)

    def _apply(self, chunk: Chunk, outcome: Outcome) -> Progress:
        sequence = chunk.sequence
        if isinstance(outcome, Failure):
            self.abort(sequence)
            return Progress(sequence, error=outcome)
        if isinstance(outcome, Discarded):
            return Progress(sequence)

        tokens = (outcome.pop(),) if chunk.samples else ()
        sequence.prompt_scores += outcome
        sequence.tokens += [token.id for token in tokens]
        if tokens and sequence.finish is not None:
            self.abort(sequence)
        return Progress(sequence, tokens)


def _work(chunk: Chunk, mask: Mask | None, stand_in: int = 0) -> Work:
    """A sequence that has ended still has its row in a step that was started ahead."""
    sequence, sampling = chunk.sequence, chunk.sequence.sampling
    draws, history = {}, None
    if sampling is not None:
        for position in range(max(chunk.start, sequence.unscored.start), min(chunk.end, sequence.unscored.stop)):
            draws[position - chunk.start] = score_of(sampling, sequence.tokens[position + 1])
        if chunk.samples:
            draws[chunk.end - 1 - chunk.start] = draw_at(sampling, chunk.end)
            history = None if chunk.is_blind or sequence.finish else sequence.history(mask)
    tokens = sequence.tokens[chunk.start : chunk.end] or [stand_in]
    following = sequence.tokens[chunk.end] if chunk.end < len(sequence.tokens) else sequence.following
    start, skipped = chunk.start - sequence.skipped, sequence.skipped
    return Work(tokens, start, list(sequence.pages), draws, history, chunk.states, skipped, following=following)
