"""The order in which prompts are prefilled. Pages hold 4 tokens, and a step prefills 8."""

import itertools
import sys

import pytest

from pd.core.sequence import Sequence
from tests.support.engines import cheap_engine, run, sequence
from wire.messages import AttemptId, Token

_numbers = itertools.count()


def submit(engine, length):
    """Submits a prompt that shares no prefix, as on a prefill node."""
    number = next(_numbers)
    prompt = Sequence(AttemptId("fill", number), [number] * length, length, sampling=None)
    engine.submit(prompt)
    return prompt


def prefill_step(engine):
    """Runs a step, and returns its sequences. Those that are fully prefilled leave."""
    stepped = [output.sequence for output in engine.step()]
    for each in stepped:
        if not each.num_uncomputed_tokens:
            engine.abort(each)
    return stepped


def test_short_prompts_overtake_a_long_one_at_the_next_chunk_and_do_not_wait_for_a_part_of_it():
    engine = cheap_engine(pages=100)
    long = submit(engine, 100)
    prefill_step(engine)
    middling, short, shortest = (submit(engine, length) for length in (12, 3, 2))
    assert [prefill_step(engine) for _ in range(4)] == [[shortest, short], [middling], [middling], [long]]


@pytest.mark.parametrize("head_start", [0, 2])
def test_prompts_that_share_a_prefix_compute_it_once(head_start):
    engine = cheap_engine(pages=200)
    prompts = [Sequence(AttemptId("shared", tail), [0] * 100 + [tail] * tail, 100 + tail, None) for tail in (40, 9, 2)]
    for prompt in prompts:
        engine.submit(prompt)
        for _ in range(head_start):
            prefill_step(engine)
    while prefill_step(engine):
        pass
    assert engine.stats().prompt_tokens_computed == 100 + 40 + 9 + 2


def test_a_cached_prefix_does_not_count_as_work():
    engine = cheap_engine(pages=100)
    run(engine, [sequence(range(60), 1)])
    submit(engine, 20)
    engine.submit(turn := sequence(range(64), 1))
    assert engine.stats().step_times.backlog_tokens == 20 + 4
    assert prefill_step(engine) == [turn]


def test_a_long_prompt_gets_every_sixteenth_step_however_many_short_ones_come():
    engine = cheap_engine(pages=100)
    long = submit(engine, 40)
    turns = []
    for step in range(64):
        submit(engine, 8)
        turns += [step] if long in prefill_step(engine) else []
    assert turns == [15, 31, 47, 63]


def test_a_short_prompt_passes_one_that_waits_for_pages_but_cannot_keep_them_from_it():
    engine = cheap_engine(pages=12)
    submit(engine, 16)
    prefill_step(engine)
    long, short = submit(engine, 48), submit(engine, 4)
    assert prefill_step(engine) == [short]

    unsent = []  # A prompt keeps its pages until its KV has gone, so the pool is never empty by chance.
    for _ in range(80):
        submit(engine, 8)
        for each in unsent:
            engine.abort(each)
        unsent = [output.sequence for output in engine.step() if not output.sequence.num_uncomputed_tokens]
    assert long.num_cached_tokens is not None, "it was never allocated"


@pytest.mark.parametrize("spare_pages", [1, 0], ids=["roomy", "half are preempted"])
def test_the_lines_run_for_a_step_grow_no_faster_than_the_batch(spare_pages):
    def lines_run(batch_size):
        def runner(batch):
            return [Token(id=0, logprob=0.0)] * len(batch)

        engine = cheap_engine(batch_size * (1 + spare_pages), chunk=4 * batch_size, runner=runner)
        for index in range(batch_size):
            engine.submit(sequence([index] * 4, 2))
        engine.step()

        lines = itertools.count()

        def trace(*_):
            next(lines)
            return trace

        earlier = sys.gettrace()
        sys.settrace(trace)
        try:
            engine.step()
        finally:
            sys.settrace(earlier)
        return next(lines)

    assert lines_run(512) <= 16.5 * lines_run(32)
