"""The engine that both roles run. Each step has three parts:

1. `Engine.schedule` asks the scheduler for chunks, and describes them as a batch of `ScheduledSequence`s.
2. `Step.execute` gives the batch to the runner, which does one forward pass and samples. If that raises, the batch is
   bisected and run again, so only the request at fault fails.
3. `Engine.commit` appends the sampled tokens, caches the pages that were filled, and frees the sequences that ended.

Overlap scheduling: on a GPU, a step also schedules the next one, with placeholders for the tokens that it has yet to
sample. The runner starts that next step before it waits for this one to end, so the device computes while the host
commits and schedules. If a sequence turns out to have ended, its row in the next step is discarded.

Threads: one thread calls everything here, except that `execute` may run on another. `execute` changes neither the pool
nor the scheduler, but it does use the step's live sequences: the logits processors read their tokens and fill their
`LogitsCache`, and speculative decoding reads their tokens and pages. That is safe because only `schedule` and `commit`
change the tokens and pages of a sequence in flight. One that is aborted keeps its pages until the commit.
"""

import logging
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from typing import cast

from pd.core.batch import NO_PARENT, ScheduledSequence
from pd.core.grammar_masks import GrammarMasks
from pd.core.sampling import GrammarMask, SampleRequest, prompt_logprob_of, sampling_at
from pd.core.scheduler import Chunk, Scheduler
from pd.core.sequence import Sequence
from pd.core.stats import StepStats, StepTimeEstimator
from pd.errors import DeviceLost, GrammarError
from wire.fault_points import fault_point
from wire.messages import NodeStats, Reason, StepTimes, Token

log = logging.getLogger(__name__)

Runner = Callable[[list[ScheduledSequence]], list[Token | None]]
"""Computes a batch's KV, and returns a token for each of its samplings, or None where the logits were NaN."""

SampleFn = Callable[[list[SampleRequest]], list[Token | None]]
"""Samples from the logits of a forward pass that has run. The requests' rows must be in rising order.

It returns only once the pass has ended, even if there are no requests.
"""

OverlapFn = Callable[[list[ScheduledSequence], list[ScheduledSequence]], list[Token | None]]
"""A runner that takes the next step's batch and this step's. It starts the former before it waits for the latter."""


@dataclass(frozen=True)
class SequenceError:
    """Says why a sequence has failed. It is a result, and is never raised."""

    detail: str
    reason: Reason | None = None  # set if the request itself is at fault


@dataclass(frozen=True)
class Discarded:
    """The result of a chunk that does not count: its grammar mask was late, or it was stale."""


SampleResult = list[Token] | SequenceError | Discarded
"""What a step made of one chunk. The list has any prompt logprobs, and then the sampled token if there is one."""


@dataclass(slots=True)
class SequenceOutput:
    """What a committed step gives one sequence: new tokens, an error, or neither, as after a prefill chunk."""

    sequence: Sequence
    tokens: tuple[Token, ...] = ()
    error: SequenceError | None = None


@dataclass
class Step:
    """One scheduled forward pass. `chunks`, `batch` and `results` have one entry for each sequence, in one order."""

    chunks: list[Chunk]
    batch: list[ScheduledSequence]
    runner: Runner
    began_at: float
    num_waiting: int  # the runnable sequences that are not in this step
    is_started: bool = False  # whether the previous step has started this one's forward pass
    may_overlap: bool = False  # whether this step may start the next one's forward pass
    stale: list[int] = field(default_factory=list)  # the chunks that were scheduled on a result that did not come
    masks: dict[int, GrammarMask] = field(default_factory=dict)  # by chunk
    runner_override: Runner | None = None  # runs in place of `runner`, which takes over if it raises
    results: list[SampleResult] | None = None  # set by `execute`
    errors: list[Exception] = field(default_factory=list)

    @property
    def num_decodes(self) -> int:
        """How many chunks compute one token and sample the next."""
        return sum([chunk.does_sample and chunk.end - chunk.start == 1 for chunk in self.chunks])

    def execute(self) -> None:
        """Runs the model, and sets `results`. An error becomes a sequence's result, unless the device is lost."""
        fault_point("step.execute", self)
        results = self._run(self.batch)
        if self.errors:
            ids = ", ".join(chunk.sequence.attempt.request for chunk in self.chunks)
            log.error("a step of %s failed", ids, exc_info=self.errors[0])
            failures = [result for result in results if isinstance(result, SequenceError)]
            if len(failures) == 1:  # It gets the first error, since the later ones may be mere consequences.
                results[results.index(failures[0])] = _model_error(self.errors[0])

        for index in self.stale:
            results[index] = Discarded()
        for index, mask in self.masks.items():
            if not mask.wait():
                results[index] = Discarded() if mask.error is None else _mask_error(mask.error)
        self.results = results

    def _run(self, batch: list[ScheduledSequence]) -> list[SampleResult]:
        """Runs the batch. After an error it runs each half, until the sequence at fault stands alone.

        Running a sequence again is harmless, since it writes the same KV and the same state.
        """
        override = None if self.errors else self.runner_override
        try:
            tokens = (override or self.runner)(batch)
        except DeviceLost:
            raise
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # They hold the failed pass's tensors.
            self.errors.append(error)
            if override:
                return self._run(batch)
            half = len(batch) // 2
            if not half:
                return [_model_error(error)]
            return self._run(batch[:half]) + self._run(batch[half:])
        bounds = accumulate([len(entry.samplings) for entry in batch], initial=0)
        by_entry = [tokens[start:end] for start, end in pairwise(bounds)]
        if all(tokens):
            return cast(list[SampleResult], by_entry)
        return [_result_of(own) for own in by_entry]


class StepHook:
    """The base of features that act around each step."""

    def before_schedule(self) -> None:
        """Runs before the scheduler, while no step is in flight, so it may move pages.

        It does not run for a step that the previous one has started.
        """

    def after_schedule(self, step: Step) -> None:
        """Runs before the step executes.

        It may clear the step's `may_overlap`, so that the next step is not started early. It may also set the step's
        `runner_override`, unless the step `is_started` or an earlier hook has set one.
        """

    def after_commit(self, step: Step, outputs: list[SequenceOutput]) -> list[SequenceOutput]:
        """Runs after the commit, and returns the step's outputs, which it may change."""
        return outputs


class Engine:
    """Runs steps over a scheduler and a runner. It knows neither the model nor the node's role."""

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
        self._hooks = list(hooks)
        self._overlap = overlap
        self._events = Counter[str]() if events is None else events
        self._started: tuple[list[Chunk], list[ScheduledSequence]] | None = None  # the step that was scheduled ahead
        self._now = now
        self._stats = StepStats()
        self._step_times = StepTimeEstimator()
        self._prompt_tokens_computed = 0
        self._tokens_generated = 0

    def submit(self, sequence: Sequence) -> None:
        """Queues a sequence, and starts its first grammar mask."""
        self._scheduler.submit(sequence)
        self.masks.start(sequence)

    def abort(self, sequence: Sequence) -> None:
        """Removes a sequence. Its pages are freed as soon as no step can touch them.

        It ends a finished sequence too, and not only a cancelled one.
        """
        self._scheduler.abort(sequence)
        self.masks.drop(sequence)

    def step(self) -> list[SequenceOutput]:
        """Runs a whole step on this thread. If only paused sequences are left, it waits for one of their masks."""
        step = self.schedule()
        if step is None:
            self.masks.wait_for_paused()
            return []
        step.execute()
        return self.commit(step)

    def schedule(self) -> Step | None:
        """Returns the next step, or None if nothing can run now."""
        started, self._started = self._started, None
        if started is None:
            for hook in self._hooks:
                hook.before_schedule()
        self.masks.begin_step()
        began_at = self._now()
        chunks, batch = started or self._schedule_batch({})
        if not chunks:
            return None

        num_waiting = max(0, self._scheduler.num_runnable - len(chunks))
        step = Step(chunks, batch, self._runner, began_at, num_waiting)
        step.is_started = started is not None
        step.may_overlap = self._overlap is not None
        self._complete_batch(step)
        for hook in self._hooks:
            hook.after_schedule(step)
        if step.may_overlap and not step.runner_override:
            self._schedule_ahead(step)
        return step

    def commit(self, step: Step) -> list[SequenceOutput]:
        """Applies an executed step's results, and returns an output for each sequence that was not aborted meanwhile.

        A sequence that finishes or fails is aborted here. Its pages are freed at once, or after the next step if that
        step was scheduled ahead with the sequence in it.
        """
        assert step.results is not None
        self._measure(step)
        computed = [chunk for chunk, result in zip(step.chunks, step.results, strict=True) if isinstance(result, list)]
        for chunk in computed:
            if chunk.start < chunk.sequence.prompt_length:
                self._prompt_tokens_computed += min(chunk.end, chunk.sequence.prompt_length) - chunk.start

        aborted = self._scheduler.commit(computed)
        results = zip(step.chunks, step.results, strict=True)
        outputs = [self._apply(chunk, result) for chunk, result in results if chunk.sequence not in aborted]
        for hook in self._hooks:
            outputs = hook.after_commit(step, outputs)
        for output in outputs:
            self._tokens_generated += len(output.tokens)
            if output.sequence.constraint is None or not output.tokens:
                continue
            if output.sequence.finish is None:
                self.masks.start(output.sequence)
            else:
                self.masks.drop(output.sequence)
        return outputs

    def stats(self) -> NodeStats:
        """Returns the engine's part of the statistics that the node sends with its heartbeats."""
        return NodeStats(
            pages_held=self.pool.held,
            pages_cached=self.pool.evictable,
            waiting=self._scheduler.num_waiting,
            preemptions=self._scheduler.preemptions,
            prompt_tokens_computed=self._prompt_tokens_computed,
            tokens_cached=self._scheduler.tokens_cached,
            tokens_generated=self._tokens_generated,
            steps=self._stats.steps,
            busy_s=self._stats.busy_s,
            waited_s=self._stats.waited_s,
            events=dict(self._events),
            step_times=StepTimes(
                backlog_tokens=self._scheduler.num_backlog_tokens,
                num_decoding=self._scheduler.num_decoding,
                prefill_token_s=self._step_times.token_s,
                decode_step_s=self._step_times.decode_step_s,
                prefill_step_s=self._step_times.prefill_step_s,
            ),
        )

    def _schedule_batch(self, placeholders: dict[Sequence, int]) -> tuple[list[Chunk], list[ScheduledSequence]]:
        """Schedules a step. A sequence whose latest token is not sampled yet has a placeholder for it."""
        chunks = self._scheduler.schedule()
        return chunks, [_batch_entry(chunk, placeholders) for chunk in chunks]

    def _complete_batch(self, step: Step) -> None:
        """Adds what is known only once the previous step is committed: the latest tokens, and the logits contexts.

        A sequence that has ended keeps its row in a step that was started ahead, but gets no logits processors.
        """
        for index, (chunk, entry) in enumerate(zip(step.chunks, step.batch, strict=True)):
            sequence = chunk.sequence
            if step.is_started:
                if entry.tokens[0] < 0:
                    entry.tokens = sequence.tokens[chunk.start : chunk.end] or [0]
                if chunk.is_stale or sequence.finish:
                    step.stale.append(index)
                    continue
            if not chunk.does_sample:
                continue
            mask = None if sequence.constraint is None else self.masks.pending(sequence)
            entry.logits_context = sequence.logits_context(mask)
            if mask is not None:
                step.masks[index] = mask

    def _schedule_ahead(self, step: Step) -> None:
        """Schedules the step that follows this one, and has this one start it.

        This step must have no prompt logprobs, whose rows would come between the tokens that the placeholders count.
        """
        assert self._overlap is not None
        sampled = [chunk.sequence for chunk in step.chunks if chunk.does_sample]
        if len(sampled) != sum([len(entry.samplings) for entry in step.batch]):
            return
        # The token id ~n stands for the n-th token that this step samples.
        chunks, batch = self._schedule_batch({sequence: ~index for index, sequence in enumerate(sampled)})
        if chunks:
            self._started = chunks, batch
            step.runner_override = partial(self._overlap, batch)

    def _measure(self, step: Step) -> None:
        seconds = self._now() - step.began_at
        num_decodes = step.num_decodes
        num_tokens = sum([len(entry.tokens) for entry in step.batch])
        self._stats.add_step(seconds, len(step.chunks), step.num_waiting)
        self._step_times.add_step(seconds, num_decodes, num_tokens - num_decodes)

    def _apply(self, chunk: Chunk, result: SampleResult) -> SequenceOutput:
        """Adds a chunk's result to its sequence, and aborts the sequence if that ends it."""
        sequence = chunk.sequence
        if not isinstance(result, list):
            if isinstance(result, Discarded):
                return SequenceOutput(sequence)
            self.abort(sequence)
            return SequenceOutput(sequence, error=result)

        if not chunk.does_sample:
            sequence.prompt_logprobs += result
            return SequenceOutput(sequence)

        token = result.pop()
        sequence.prompt_logprobs += result
        sequence.tokens.append(token.id)
        if sequence.finish is not None:
            self.abort(sequence)
        return SequenceOutput(sequence, (token,))


def _batch_entry(chunk: Chunk, placeholders: dict[Sequence, int]) -> ScheduledSequence:
    """Describes a chunk for the runner, with all that is to be sampled from it."""
    sequence = chunk.sequence
    start = chunk.start
    end = chunk.end
    sampling = sequence.sampling
    samplings = {}
    if sampling is not None:
        if start < sequence.prefill_end and sampling.prompt_logprobs:
            pending = sequence.pending_prompt_logprobs
            for position in range(max(start, pending.start), min(end, pending.stop)):
                samplings[position - start] = prompt_logprob_of(sampling, sequence.tokens[position + 1])
        if chunk.does_sample:
            samplings[end - 1 - start] = sampling_at(sampling, end)

    tokens = sequence.tokens[start:end] or [placeholders[sequence]]
    dropped = sequence.num_dropped_tokens
    prefill_end = max(0, sequence.prefill_end - dropped) if dropped else sequence.prefill_end
    entry = ScheduledSequence(
        tokens, start - dropped, sequence.pages, chunk.state_slots, dropped, prefill_end, NO_PARENT, samplings
    )
    if not chunk.does_sample:
        entry.next_token = sequence.tokens[end] if end < len(sequence.tokens) else sequence.next_token
    return entry


def _result_of(tokens: list[Token | None]) -> SampleResult:
    return SequenceError("the model's logits are not numbers") if None in tokens else cast(list[Token], tokens)


def _model_error(error: Exception) -> SequenceError:
    return SequenceError(f"the model failed: {error!r}")


def _mask_error(error: BaseException) -> SequenceError:
    if isinstance(error, GrammarError):
        return SequenceError(str(error), Reason.BAD_GRAMMAR)
    return SequenceError(f"the grammar's mask could not be computed: {error!r}")
