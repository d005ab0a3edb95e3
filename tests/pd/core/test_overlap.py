"""Overlap scheduling: a step starts before the one in flight has given its tokens. Pages hold 4 tokens."""

import random
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pd.core.engine import Engine
from pd.core.page_pool import PagePool
from pd.core.recurrent_state import RecurrentStateCache
from pd.core.scheduler import Scheduler, TokenBudget
from pd.errors import DeviceLost
from tests.support.engines import PAGE, CheapRunner, RecurrentRunner, cheap_answer, run, sequence, step_until


class Device:
    """Stands in for a GPU: it runs the next step at once, on the tokens just sampled, and keeps the results."""

    def __init__(self, model):
        self.model = model
        self.started_ahead = 0
        self.touching = set()  # the pages of the step that was started ahead
        self._ready = None

    def __call__(self, batch):
        ready, self._ready, self.touching = self._ready, None, set()
        return self.model(batch) if ready is None else ready

    def overlap(self, ahead, batch):
        tokens = self(batch)
        fed = [
            replace(entry, tokens=[tokens[~each].id if each < 0 else each for each in entry.tokens]) for entry in ahead
        ]
        self._ready, self.touching = self.model(fed), {page for entry in ahead for page in entry.pages}
        self.started_ahead += 1
        return tokens


def overlapping(pages, slots=0, chunk=8):
    pool, device = PagePool(pages, PAGE), Device(RecurrentRunner() if slots else CheapRunner())
    scheduler = Scheduler(pool, TokenBudget(chunk, chunk), RecurrentStateCache(slots, pool) if slots else None)
    return Engine(scheduler, device, overlap=device.overlap), device


def is_right(request):
    prompt, generated = request.tokens[: request.prompt_length], request.tokens[request.prompt_length :]
    return generated == cheap_answer(prompt, len(generated))


@pytest.mark.parametrize("slots", [0, 6])
def test_each_decode_step_is_started_ahead_and_none_past_the_last_token(slots):
    (engine, device), requests = overlapping(20, slots), [sequence([1], 10), sequence([2], 6)]
    run(engine, requests)
    assert all(map(is_right, requests))
    assert (engine.stats().steps, device.started_ahead, engine.pool.held) == (10, 9, 0)


@pytest.mark.parametrize("ending", ["abort", "stop token"])
def test_a_sequence_that_ends_keeps_its_pages_until_the_step_ahead_has_ended(ending):
    engine, _ = overlapping(20)
    stops = (cheap_answer([1], 6)[-1],) if ending == "stop token" else ()
    engine.submit(request := sequence([1], 50, stop_tokens=stops))
    step_until(engine, lambda: request.num_generated_tokens == 5)

    step = engine.schedule()
    if ending == "abort":
        engine.abort(request)
    step.execute()
    engine.commit(step)
    assert engine.pool.held == 2
    assert (engine.step(), engine.pool.held, engine.schedule()) == ([], 0, None)
    assert request.num_generated_tokens == (5 if ending == "abort" else 6)


def test_a_preemption_that_falls_due_in_flight_waits_for_that_step():
    (engine, device), requests = overlapping(4), [sequence([1], 15), sequence([2], 15)]
    for request in requests:
        engine.submit(request)
    step_until(engine, lambda: engine.stats().preemptions)
    assert (device.started_ahead, requests[1].num_generated_tokens) == (7, 8)
    step_until(engine, lambda: requests[1].finish)
    assert all(map(is_right, requests))


def test_a_lost_device_fails_no_request_but_ends_the_node():
    def fail(*batch):
        raise DeviceLost("planted")

    engine = Engine(Scheduler(PagePool(4, PAGE), TokenBudget(8, 8)), fail, overlap=fail)
    engine.submit(sequence([1]))
    with pytest.raises(DeviceLost):
        engine.step()


@given(st.integers(0, 2**32))
def test_any_mix_of_arrivals_aborts_stops_and_preemptions_gives_the_right_tokens(seed):
    rng = random.Random(seed)
    engine, device = overlapping(rng.randint(8, 16), rng.choice([0, rng.randint(2, 12)]), rng.randint(1, 12))
    prompts = [[rng.randint(0, 1)] * rng.randint(1, 9) for _ in range(10)]
    requests = [sequence(prompt, rng.randint(1, 20), stop_tokens=tuple(range(8))) for prompt in prompts]
    arriving, live = list(requests), []

    while (step := engine.schedule()) or arriving or live:
        assert step or not live, "a live sequence should always have work"
        if live and rng.random() < 0.03:
            engine.abort(live.pop(rng.randrange(len(live))))
        if arriving and rng.random() < 0.2:
            live.append(arriving.pop())
            engine.submit(live[-1])
        if step:
            step.execute()
            assert not any(output.error for output in engine.commit(step))
            assert all(engine.pool._ref_counts[page] for page in device.touching)
        live = [each for each in live if not each.finish]

    assert all(map(is_right, requests))
    assert engine.pool.held == 0
    assert not isinstance(engine.states, RecurrentStateCache) or engine.states.slots.held == 0
