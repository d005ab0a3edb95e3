"""Recurrent state under the real scheduler, with a model whose state is all the tokens so far. Pages hold 4."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pd.core.engine import Engine
from pd.core.page_pool import PagePool
from pd.core.recurrent_state import RecurrentStateCache
from pd.core.scheduler import Scheduler, TokenBudget
from tests.support.engines import PAGE, CheapRunner, RecurrentRunner, cheap_answer, run, sequence, step_until

PROMPT = list(range(100, 122))


def recurrent_engine(slots=12, pages=400, chunk=8, runner=None):
    pool = PagePool(pages, PAGE)
    return Engine(
        Scheduler(pool, TokenBudget(chunk, chunk), RecurrentStateCache(slots, pool)), runner or RecurrentRunner()
    )


def computed_for(engine, prompt, max_tokens=1):
    before, request = engine.stats().prompt_tokens_computed, sequence(prompt, max_tokens)
    assert [token.id for token in run(engine, [request])[0]] == cheap_answer(prompt, max_tokens)
    return engine.stats().prompt_tokens_computed - before


def test_a_prompt_and_a_reply_each_leave_a_snapshot_at_their_last_page_boundary():
    engine = recurrent_engine()
    assert computed_for(engine, PROMPT, 14) == 22
    assert len(engine.states.slots.cached) == 2
    assert computed_for(engine, [*PROMPT, 1, 2]) == 24 - 20
    assert computed_for(engine, [*PROMPT, *cheap_answer(PROMPT, 14), 1]) == 37 - 32


def test_where_two_prompts_diverge_a_third_resumes():
    engine = recurrent_engine()
    assert [computed_for(engine, PROMPT[:13] + 9 * [ending]) for ending in range(3)] == [22, 22, 22 - 12]


def test_a_prefix_that_is_computed_again_stays_cached_as_if_it_had_been_used():
    engine, rng, costs = recurrent_engine(pages=200, chunk=512, runner=CheapRunner()), random.Random(0), []
    system = rng.choices(range(256), k=400)
    for _ in range(4):
        costs.append(computed_for(engine, system + rng.choices(range(256), k=20)))
        computed_for(engine, rng.choices(range(256), k=300))
    assert costs[2:] == [20, 20]


def test_a_long_prompt_leaves_snapshots_on_its_way():
    engine, prompt = recurrent_engine(chunk=300), random.Random(0).choices(range(256), k=1300)
    computed_for(engine, prompt)
    assert computed_for(engine, [*prompt[:1100], 1]) == 1101 - 1024


def test_a_transfer_leaves_out_pages_that_have_no_snapshot_but_keeps_a_token_for_the_state():
    engine = recurrent_engine()
    computed_for(engine, PROMPT)
    for length, unsent in [(15, 12), (13, 8)]:
        receiver = sequence(PROMPT[:length])
        assert engine.cached_tokens(receiver) == 0
        assert engine.allocate(receiver, for_transfer=True)
        assert receiver.num_computed_tokens == unsent
        assert receiver.state_slot not in engine.states.slots.cached.values()


def test_a_sequence_waits_until_it_can_have_two_slots():
    engine, requests = recurrent_engine(slots=5), [sequence([number], 9) for number in range(3)]
    for request in requests:
        engine.submit(request)
    engine.step()
    assert engine.stats().waiting == 1
    step_until(engine, lambda: all(request.finish for request in requests))
    assert engine.states.slots.held == 0


@pytest.mark.parametrize("culprit", range(3))
def test_a_step_that_runs_again_after_an_error_takes_its_tokens_once(culprit):
    class Allergic(RecurrentRunner):
        def __call__(self, batch):
            tokens = super().__call__(batch)
            if any(entry.start == 3 and self.slots[entry.states[1]][0] == culprit for entry in batch):
                raise ZeroDivisionError
            return tokens

    engine, requests = recurrent_engine(runner=Allergic()), [sequence([number], 9) for number in range(3)]
    for request in requests:
        engine.submit(request)
    engine.step()
    step_until(engine, lambda: engine.pool.held == 0)
    del requests[culprit]
    assert [each.tokens[1:] for each in requests] == [cheap_answer(each.tokens[:1], 9) for each in requests]
    assert engine.states.slots.held == 0


@given(st.integers(0, 2**32))
def test_any_mix_of_arrivals_and_aborts_gives_the_right_tokens(seed):
    rng = random.Random(seed)
    engine = recurrent_engine(slots=rng.randint(2, 12), pages=rng.randint(8, 20), chunk=rng.randint(1, 12))
    prompts = [[rng.randint(0, 1)] * rng.randint(1, 14) + [rng.randint(0, 1)] * rng.randint(0, 4) for _ in range(10)]
    arriving, live = [sequence(prompt, rng.randint(1, 14)) for prompt in prompts], []

    while arriving or live:
        if arriving and rng.random() < 0.3:
            live.append(arriving.pop())
            engine.submit(live[-1])
        step = engine.schedule()
        assert step or not live, "a live sequence should always have work"
        if live and rng.random() < 0.03:
            engine.abort(live.pop(rng.randrange(len(live))))
        if step:
            assert not {entry.states[1] for entry in step.batch} & set(engine.states.slots.cached.values())
            step.execute()
            assert not any(output.error for output in engine.commit(step))
        for done in [each for each in live if each.finish]:
            prompt = done.tokens[: done.prompt_length]
            assert done.tokens[len(prompt) :] == cheap_answer(prompt, done.sampling.max_tokens)
            live.remove(done)
    assert (engine.pool.held, engine.states.slots.held) == (0, 0)
