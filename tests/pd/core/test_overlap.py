"""Overlap scheduling: a step starts before the one in flight has given its tokens. Pages hold 4 tokens."""

import random
import weakref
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
    """Stands in for a GPU: it computes the next step's KV at once, on the tokens just sampled, and samples it later."""

    def __init__(self, model):
        self.model = model
        self.started_ahead = 0
        self.touching = set()  # the pages of the step that was started ahead

    def __call__(self, batch):
        was_started, self.touching = bool(self.touching), set()
        return self.model.sample(batch) if was_started else self.model(batch)

    def overlap(self, ahead, batch):
        tokens = self(batch)
        fed = [
            replace(entry, tokens=[tokens[~each].id if each < 0 else each for each in entry.tokens]) for entry in ahead
        ]
        self.model(fed)
        self.touching = {page for entry in ahead for page in entry.pages}
        self.started_ahead += 1
        return tokens


def overlapping(pages, slots=0, chunk=8, model=None, fills_steps=False):
    pool, device = PagePool(pages, PAGE), Device(model or (RecurrentRunner() if slots else CheapRunner()))
    budget = TokenBudget(chunk, chunk, fills_steps)
    scheduler = Scheduler(pool, budget, RecurrentStateCache(slots, pool) if slots else None)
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


@pytest.mark.parametrize("slots", [0, 16])
def test_steps_still_start_ahead_while_a_prompt_is_prefilled_beside_a_decode(slots):
    (engine, device), decoding = overlapping(30, slots), sequence([1], 20)
    engine.submit(decoding)
    step_until(engine, lambda: decoding.num_generated_tokens == 3)
    engine.submit(arriving := sequence(range(2, 42), 4))
    step_until(engine, lambda: decoding.finish)
    assert arriving.finish and is_right(arriving) and is_right(decoding)
    assert (engine.stats().steps, device.started_ahead) == (20, 19)


def test_a_prompt_waits_for_the_step_in_flight_that_computes_its_prefix():
    engine, _ = overlapping(30, chunk=16)
    first, second = sequence([5] * 13, 3), sequence([5] * 12 + [6], 3)
    run(engine, [first, second])
    assert is_right(first) and is_right(second)
    assert second.num_cached_tokens == 12


def test_a_chunk_that_was_scheduled_on_a_failed_one_never_enters_the_prefix_cache():
    class FailsFirstChunk(CheapRunner):
        def __call__(self, batch):
            if any(entry.start == 0 and entry.tokens[0] == 7 for entry in batch):
                raise ArithmeticError("planted")
            return super().__call__(batch)

    (engine, _), decoding = overlapping(30, model=FailsFirstChunk()), sequence([1], 3)
    engine.submit(decoding)
    engine.submit(sequence([7] * 30, 1))
    engine.submit(sequence([2], 3))
    errors = [output.error for _ in range(5) for output in engine.step() if output.error]
    assert len(errors) == 1 and is_right(decoding)
    assert engine.cached_tokens(sequence([7] * 30, 1)) == 0
    assert engine.pool.held == 0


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
    # Seven steps start ahead before the pool is full. The step that preempts does not, but it starts the next.
    assert (device.started_ahead, requests[1].num_generated_tokens) == (7 + 1, 8)
    step_until(engine, lambda: requests[1].finish)
    assert all(map(is_right, requests))


@pytest.mark.parametrize(("fills_steps", "expected"), [(False, [11] * 8), (True, [20, 20, 20, 20, 8])])
def test_a_gpus_prefill_steps_are_filled_to_their_budget(fills_steps, expected):
    engine, _ = overlapping(40, chunk=20, fills_steps=fills_steps)
    for number in range(8):
        engine.submit(replace(sequence([number] * 11), sampling=None))
    sizes = []
    while step := engine.schedule():
        sizes.append(sum(len(entry.tokens) for entry in step.batch))
        step.execute()
        engine.commit(step)
    assert sizes == expected


def test_a_failed_pass_holds_no_memory_while_the_step_runs_again():
    activations, held = weakref.WeakSet(), []

    def fail(batch):
        held.append(len(activations))
        activation = CheapRunner()
        activations.add(activation)
        raise MemoryError

    engine = Engine(Scheduler(PagePool(4, PAGE), TokenBudget(8, 8)), fail)
    engine.submit(sequence([1]))
    engine.submit(sequence([2]))
    assert all(output.error for output in engine.step())
    assert (held, len(activations)) == ([0, 0, 0], 0)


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
    slots = rng.choice([0, rng.randint(2, 12), rng.randint(13, 40)])
    engine, device = overlapping(rng.randint(8, 16), slots, rng.randint(1, 12), fills_steps=rng.random() < 0.5)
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
