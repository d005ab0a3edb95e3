"""The engine that both roles run. A step is schedule, launch, commit.

One thread calls everything here. Only a step's `launch` may run on another, and it touches no shared state.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from pd.core.sampling import Draw, draw_at
from pd.core.scheduler import Chunk, Scheduler
from pd.core.sequence import Sequence
from wire.messages import Load, Token

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Work:
    """One sequence's part of a step."""

    tokens: list[int]
    start: int
    pages: list[int]
    draw: Draw | None


Runner = Callable[[list[Work]], list[Token | None]]
"""Fills the cache for each piece of work. Returns a token for each draw, or None if the logits were NaN."""


@dataclass(frozen=True)
class Failure:
    detail: str


Outcome = Token | Failure | None


@dataclass(frozen=True)
class Progress:
    sequence: Sequence
    token: Token | None = None
    error: str | None = None


@dataclass
class Step:
    chunks: list[Chunk]
    work: list[Work]
    runner: Runner
    outcomes: list[Outcome] | None = None

    def launch(self) -> None:
        self.outcomes = self._run(self.work)

    def _run(self, work: list[Work], first_error: Exception | None = None) -> list[Outcome]:
        """After an error the halves run again, which rewrites the same KV, until the cause stands alone."""
        try:
            tokens = iter(self.runner(work))
        except Exception as error:
            if first_error is None:
                log.exception("a step failed")
            first_error, half = first_error or error, len(work) // 2
            if half == 0:
                return [Failure(f"the model failed: {first_error!r}")]
            return self._run(work[:half], first_error) + self._run(work[half:], first_error)
        return [(next(tokens) or Failure("the model's logits are not numbers")) if each.draw else None for each in work]


class Engine:
    def __init__(self, scheduler: Scheduler, runner: Runner) -> None:
        self.pool = scheduler.pool
        self.cached_tokens = scheduler.cached_tokens
        self.growth = scheduler.growth
        self.place = scheduler.place
        self.submit = scheduler.submit
        self.abort = scheduler.abort

        self._scheduler = scheduler
        self._runner = runner
        self._prompt_tokens_computed = 0
        self._tokens_generated = 0

    def step(self) -> list[Progress]:
        """A whole step on this thread."""
        step = self.schedule()
        if step is None:
            return []
        step.launch()
        return self.commit(step)

    def schedule(self) -> Step | None:
        chunks = self._scheduler.schedule()
        return Step(chunks, [_work(chunk) for chunk in chunks], self._runner) if chunks else None

    def commit(self, step: Step) -> list[Progress]:
        """A sequence that finishes or fails is aborted here, so its pages go back at once."""
        assert step.outcomes is not None
        outcomes = {chunk.sequence: outcome for chunk, outcome in zip(step.chunks, step.outcomes, strict=True)}
        computed = [chunk for chunk in step.chunks if not isinstance(outcomes[chunk.sequence], Failure)]
        for chunk in computed:
            self._prompt_tokens_computed += max(0, min(chunk.end, chunk.sequence.prompt_length) - chunk.start)

        abandoned = self._scheduler.commit(computed)
        return [self._apply(sequence, outcome) for sequence, outcome in outcomes.items() if sequence not in abandoned]

    def metrics(self) -> Load:
        return Load(
            pages_held=self.pool.held,
            waiting=self._scheduler.waiting,
            preemptions=self._scheduler.preemptions,
            prompt_tokens_computed=self._prompt_tokens_computed,
            tokens_generated=self._tokens_generated,
        )

    def _apply(self, sequence: Sequence, outcome: Outcome) -> Progress:
        if isinstance(outcome, Failure):
            self.abort(sequence)
            return Progress(sequence, error=outcome.detail)

        if outcome is not None:
            sequence.tokens.append(outcome.id)
            self._tokens_generated += 1
            if sequence.finish is not None:
                self.abort(sequence)
        return Progress(sequence, outcome)


def _work(chunk: Chunk) -> Work:
    sequence = chunk.sequence
    draw = draw_at(sequence.sampling, chunk.end) if sequence.sampling and chunk.samples else None
    return Work(sequence.tokens[chunk.start : chunk.end], chunk.start, list(sequence.pages), draw)
