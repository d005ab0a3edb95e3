"""A mask that is late delays its own sequence, and changes no token."""

import asyncio
import random
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pd.core.recurrent_state import RecurrentStateCache
from pd.node.service import EngineLoop
from pd.runtime.cpu_sharing import CoreAllocation
from tests.pd.core.test_overlap import is_right, overlapping
from tests.pd.spec_decode.test_decoder import RandomDrafter, TreeRunner, speculating
from tests.support.checkpoints import TINY_VOCABULARY, random_prompt
from tests.support.constraints import Scripted
from tests.support.engines import cheap_engine, load_model, run, sequence, step_until
from tests.support.mtp import save_with_mtp
from tests.support.prices import make_drafting_free
from tests.support.processes import wait_until
from tests.support.queued import QueuedDevice
from wire.messages import Reason

ENGINES = {
    "plain": lambda pages, slots: cheap_engine(pages),
    "overlapping": lambda pages, slots: overlapping(pages, slots)[0],
    "speculating": lambda pages, slots: speculating(RandomDrafter(0), TreeRunner(has_states=slots > 0), pages, slots),
}


def constrained(constraint, prompt=(1, 2, 3), max_tokens=12, **sampling):
    request = sequence(prompt, max_tokens, **sampling)
    request.constraint = constraint
    return request


def step(engine):
    """Unlike Engine.step, it never waits for a paused sequence."""
    if (scheduled := engine.schedule()) is None:
        return []
    scheduled.execute()
    return engine.commit(scheduled)


@pytest.mark.parametrize("kind", ENGINES)
def test_others_finish_while_many_masks_block(kind):
    engine = ENGINES[kind](400, 0)
    blocked = [constrained(Scripted(blocks_at=3), [number]) for number in range(20)]
    others = [sequence([7], 30), constrained(Scripted(), max_tokens=30)]
    for request in blocked:
        engine.submit(request)
    step_until(engine, lambda: all(request.num_generated_tokens == 3 for request in blocked))

    run(engine, others)
    assert [request.num_generated_tokens for request in blocked] == [3] * 20
    assert all(request.pages for request in blocked)

    for request in blocked:
        request.constraint.released.set()
    step_until(engine, lambda: all(request.finish for request in blocked))
    assert all(map(is_right, blocked + others))


@pytest.mark.parametrize("settings", [{}, {"speculate": "ngram"}])
def test_a_delayed_request_gets_the_same_tokens_and_logprobs(tiny, monkeypatch, settings):
    make_drafting_free(monkeypatch.setattr)
    fields = {"prompt": random_prompt(20), "max_tokens": 40, "logit_bias": tuple((id, 30.0) for id in range(6))}
    [expected] = run(load_model(tiny).engine, [constrained(Scripted(vocabulary=TINY_VOCABULARY), **fields)])
    assert [token.id % 3 for token in expected] == [count % 3 for count in range(40)]

    engine = load_model(tiny, **settings).engine
    engine.submit(delayed := constrained(Scripted(blocks_at=25, vocabulary=TINY_VOCABULARY), **fields))
    tokens = []
    while delayed.num_generated_tokens < 25:
        tokens += [token for output in engine.step() for token in output.tokens]
    run(engine, [sequence(random_prompt(5), 10)])
    assert delayed.num_generated_tokens == 25

    delayed.constraint.released.set()
    assert tokens + run(engine, [delayed])[0] == expected
    assert delayed.constraint.asked == [[token.id for token in expected[:count]] for count in range(40)]


@pytest.mark.parametrize("kind", ["plain", "overlapping"])
def test_masks_that_come_in_time_cost_no_step(kind, monkeypatch):
    monkeypatch.setattr("pd.core.grammar_masks.MAX_WAIT_S", 60)
    engine = ENGINES[kind](40, 0)
    run(engine, [constrained(Scripted(), [number], 20) for number in range(4)])
    assert engine.stats().steps == 20


def test_a_paused_sequence_that_is_preempted_keeps_no_newcomer_out():
    engine = cheap_engine(6)
    older, paused = sequence([1], 20), constrained(Scripted(blocks_at=5))
    engine.submit(older)
    engine.submit(paused)
    step_until(engine, lambda: older.finish)
    assert engine.stats().preemptions == 1

    run(engine, [sequence([9], 4)])
    assert (engine.stats().waiting, paused.num_generated_tokens) == (0, 5)
    paused.constraint.released.set()
    step_until(engine, lambda: paused.finish)
    assert is_right(paused)


def test_an_abort_frees_the_pages_at_once_and_the_thread_when_its_mask_ends():
    before = set(threading.enumerate())
    engine = cheap_engine(10)
    engine.submit(request := constrained(Scripted(blocks_at=2)))
    step_until(
        engine, lambda: len(request.constraint.asked) == 3 and request.num_generated_tokens == 2 and not step(engine)
    )
    [thread] = set(threading.enumerate()) - before

    engine.abort(request)
    assert (engine.pool.held, engine.schedule()) == (0, None)
    request.constraint.released.set()
    wait_until(lambda: not thread.is_alive())


@pytest.mark.parametrize("kind", ENGINES)
def test_a_grammar_fails_at_its_own_token_and_no_pass_is_run_again(kind, monkeypatch):
    monkeypatch.setattr("pd.core.grammar_masks.MAX_WAIT_S", 60)
    engine = ENGINES[kind](40, 0)
    failing, other = constrained(Scripted(fails_at=7)), sequence([5], 30)
    engine.submit(failing)
    engine.submit(other)
    failures = []
    while scheduled := engine.schedule():
        scheduled.execute()
        assert not scheduled.errors
        failures += [(each.sequence, each.error.reason) for each in engine.commit(scheduled) if each.error]
    assert (failures, failing.num_generated_tokens) == ([(failing, Reason.BAD_GRAMMAR)], 7)
    assert other.finish and is_right(other)


def test_an_idle_node_sleeps_until_the_mask_is_ready_and_is_not_taken_for_stalled():
    engine = cheap_engine(10)
    engine.submit(request := constrained(Scripted(blocks_at=2)))
    calls = []

    async def until(condition):
        await asyncio.to_thread(wait_until, condition)

    async def story(worker):
        engine_loop = EngineLoop(SimpleNamespace(engine=engine, cores=CoreAllocation(1), output=lambda: 0), worker)
        driving = asyncio.create_task(engine_loop.drive(SimpleNamespace(on_step=calls.append), lambda: None))
        await until(lambda: request.num_generated_tokens == 2 and request.is_paused)
        count = len(calls)
        for _ in range(50):
            await asyncio.sleep(0)
            assert not engine_loop.progress_check.poll_stalled()
        assert len(calls) <= count + 1  # An earlier mask may have been late, and wake it once more.

        request.constraint.released.set()
        await until(lambda: request.finish)
        driving.cancel()

    with ThreadPoolExecutor(1) as worker:
        asyncio.run(story(worker))
    assert is_right(request)


class Jobs:
    """Stands in for the mask threads, and finishes each job at once or when it is drafts_file to."""

    def __init__(self, rng):
        self.rng, self.open = rng, []

    def submit(self, function, *arguments):
        self.open.append((future := Future(), function, arguments))
        if self.rng.random() < 0.6:
            self.finish(-1)
        return future

    def finish(self, index):
        future, function, arguments = self.open.pop(index)
        future.set_result(function(*arguments))

    def shutdown(self, **options):
        pass


@pytest.mark.parametrize("kind", ENGINES)
@given(seed=st.integers(0, 2**32))
def test_any_mix_of_late_masks_aborts_and_preemptions_gives_the_right_tokens(kind, seed):
    rng = random.Random(seed)
    engine, jobs = ENGINES[kind](rng.randint(8, 20), rng.choice([0, rng.randint(2, 12)])), Jobs(rng)
    requests = [
        constrained(rng.choice([None, Scripted()]), [rng.randint(0, 1)] * rng.randint(1, 9), rng.randint(1, 20))
        for _ in range(8)
    ]
    arriving, live = list(requests), []

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pd.core.grammar_masks.MAX_WAIT_S", 0)
        patch.setattr("pd.core.grammar_masks.futures.ThreadPoolExecutor", lambda *_, **__: jobs)
        while (scheduled := engine.schedule()) or arriving or live:
            assert scheduled or jobs.open or not live, "only a late mask may leave the engine idle"
            if live and rng.random() < 0.02:
                engine.abort(live.pop(rng.randrange(len(live))))
            if arriving and rng.random() < 0.2:
                live.append(arriving.pop())
                engine.submit(live[-1])
            if scheduled:
                scheduled.execute()
                assert not scheduled.errors
                assert not any(output.error for output in engine.commit(scheduled))
            if jobs.open and rng.random() < 0.5:
                jobs.finish(rng.randrange(len(jobs.open)))
            live = [each for each in live if not each.finish]

    assert all(map(is_right, requests))
    assert engine.pool.held == 0
    assert not isinstance(engine.states, RecurrentStateCache) or engine.states.slots.held == 0


@pytest.mark.models
@pytest.mark.parametrize("way", ["overlapping", "mtp"])
def test_late_masks_change_no_bit_with_recurrent_state(tmp_path, monkeypatch, way):
    model, jobs = save_with_mtp("qwen3_5", tmp_path), Jobs(random.Random(0))

    def requests():
        masks = (Scripted(vocabulary=TINY_VOCABULARY) for _ in range(3))
        return [constrained(mask, random_prompt(9 + 7 * seed), 40, seed=seed) for seed, mask in enumerate(masks)]

    monkeypatch.setattr("pd.core.grammar_masks.MAX_WAIT_S", 60)
    expected = run(load_model(model).engine, requests())

    make_drafting_free(monkeypatch.setattr)
    if way == "overlapping":
        monkeypatch.setattr("pd.worker.worker.Device", QueuedDevice)
    engine = load_model(model, speculate="mtp" if way == "mtp" else "none").engine
    monkeypatch.setattr("pd.core.grammar_masks.MAX_WAIT_S", 0)
    monkeypatch.setattr("pd.core.grammar_masks.futures.ThreadPoolExecutor", lambda *_, **__: jobs)
    tokens = {request: [] for request in requests()}
    for request in tokens:
        engine.submit(request)

    discarded = 0
    while not all(request.finish for request in tokens):
        for output in step(engine):
            assert output.error is None
            tokens[output.sequence] += output.tokens
            discarded += output.sequence.num_generated_tokens > 0 and not output.tokens
        if jobs.open:
            jobs.finish(0)
    assert list(tokens.values()) == expected
    assert discarded > 10
