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
class Progress:
    sequence: Sequence
    token: Token | None = None
    error: str | None = None


@dataclass
class Step:
    chunks: list[Chunk]
    work: list[Work]
    runner: Runner
    outcome: list[Token | None] | Exception | None = None

    def launch(self) -> None:
        try:
            self.outcome = self.runner(self.work)
        except Exception as error:
            log.exception("a step failed")
            self.outcome = error


class Engine:
    def __init__(self, scheduler: Scheduler, runner: Runner) -> None:
        self.pool = scheduler.pool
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
        assert step.outcome is not None
        if isinstance(step.outcome, Exception):
            wanted = self._scheduler.commit(step.chunks, computed=False)
            return [self._fail(chunk.sequence, f"the model failed: {step.outcome!r}") for chunk in wanted]

        sampling = [chunk.sequence for chunk in step.chunks if chunk.samples]
        tokens = dict(zip(sampling, step.outcome, strict=True))
        for chunk in step.chunks:
            self._prompt_tokens_computed += max(0, min(chunk.end, chunk.sequence.prompt_length) - chunk.start)

        sequences = [chunk.sequence for chunk in self._scheduler.commit(step.chunks, computed=True)]
        return [self._append(each, tokens[each]) if each in tokens else Progress(each) for each in sequences]

    def metrics(self) -> Load:
        return Load(
            pages_held=self.pool.held,
            waiting=self._scheduler.waiting,
            preemptions=self._scheduler.preemptions,
            prompt_tokens_computed=self._prompt_tokens_computed,
            tokens_generated=self._tokens_generated,
        )

    def _append(self, sequence: Sequence, token: Token | None) -> Progress:
        if token is None:
            return self._fail(sequence, "the model's logits are not numbers")
        sequence.tokens.append(token.id)
        self._tokens_generated += 1
        if sequence.finish is not None:
            self.abort(sequence)
        return Progress(sequence, token)

    def _fail(self, sequence: Sequence, error: str) -> Progress:
        self.abort(sequence)
        return Progress(sequence, error=error)


def _work(chunk: Chunk) -> Work:
    sequence = chunk.sequence
    draw = draw_at(sequence.sampling, chunk.end) if sequence.sampling and chunk.samples else None
    return Work(sequence.tokens[chunk.start : chunk.end], chunk.start, list(sequence.pages), draw)
