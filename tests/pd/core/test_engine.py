"""Stories that step the engine by hand. Pages hold 4 tokens."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pd.core.sequence import Sequence
from tests.support.engines import PAGE, CheapRunner, cheap_answer, cheap_engine, run, sequence, step_until
from wire.messages import AttemptId

PROMPT = list(range(100, 122))  # chunks of 8, 8 and 6, of which the last gives the first token
STAGES = {"first chunk": 0, "last chunk": 16, "first decode step": 22, "middle": 26, "last decode step": 30}


def ids(tokens):
    return [token.id for token in tokens]


def is_about_to_compute(step, target, position):
    return any(chunk.sequence is target and chunk.start <= position < chunk.end for chunk in step.chunks)


def take_every_free_page(engine):
    """Holds all available pages, as a tenancy does while it waits for its KV."""
    return [engine.pool.allocate() for _ in range(engine.pool.available)]


@pytest.mark.parametrize("position", STAGES.values(), ids=STAGES)
@pytest.mark.parametrize("moment", ["before the step", "in the step"])
@pytest.mark.parametrize("exhausted", [False, True], ids=["roomy", "exhausted"])
def test_an_abort_at_any_stage_gives_every_page_back(position, moment, exhausted):
    engine = cheap_engine(pages=40)
    neighbour, target, latecomer = sequence([1, 2, 3], 40), sequence(PROMPT, 10), sequence(range(7), 5)
    engine.submit(neighbour)
    engine.step()
    engine.submit(target)
    assert engine.allocate(target)
    step_until(engine, lambda: target.num_computed_tokens == position)

    step = engine.schedule() if moment == "in the step" else None
    taken = take_every_free_page(engine) if exhausted else []
    held, own = engine.pool.held, len(target.pages)
    engine.abort(target)
    if step:
        assert is_about_to_compute(step, target, position)
        assert engine.pool.held == held, "the kernels still write to these pages"
        step.execute()
        assert target not in [output.sequence for output in engine.commit(step)]
    assert engine.pool.held == held - own

    assert ids(run(engine, [latecomer])[0]) == cheap_answer(range(7), 5)
    engine.pool.release(taken)
    step_until(engine, lambda: neighbour.finish)
    assert neighbour.tokens[3:] == cheap_answer([1, 2, 3], 40)
    assert engine.pool.held == 0
    assert engine.schedule() is None


def test_a_preempted_sequence_can_be_aborted():
    engine = cheap_engine(pages=4, chunk=16, shared_chunk=16)
    older, younger = sequence(range(8), 8), sequence(range(50, 57), 8)
    engine.submit(older)
    engine.submit(younger)
    step_until(engine, lambda: engine.stats().preemptions)
    assert (younger.pages, engine.stats().waiting) == ([], 1)

    engine.abort(younger)
    step_until(engine, lambda: older.finish)
    assert (engine.pool.held, engine.stats().waiting, engine.schedule()) == (0, 0, None)


def test_a_sequence_waits_for_pages_that_cannot_be_preempted():
    engine = cheap_engine(pages=4)
    running = sequence(range(4), 6)
    engine.submit(running)
    engine.step()
    taken = take_every_free_page(engine)
    assert engine.schedule() is None

    engine.pool.release(taken)
    step_until(engine, lambda: running.finish)
    assert running.tokens[4:] == cheap_answer(range(4), 6)


def test_overload_with_no_limit_but_the_pool_makes_steady_progress():
    engine = cheap_engine(pages=16)
    prompts = [[index] * (3 + index) for index in range(12)]
    sequences = [sequence(prompt, 16 * PAGE - len(prompt)) for prompt in prompts]
    for each in sequences:
        engine.submit(each)

    barren = 0
    while not all(each.finish for each in sequences):
        barren = 0 if any(output.tokens for output in engine.step()) else barren + 1
        assert barren <= 16 * PAGE // 8, "no longer without a token than it takes to refill the pool"
        assert [bool(each.finish) for each in sequences] == sorted((bool(e.finish) for e in sequences), reverse=True)

    assert engine.stats().preemptions > 0
    assert engine.pool.held == 0
    for prompt, each in zip(prompts, sequences, strict=True):
        assert each.tokens[len(prompt) :] == cheap_answer(prompt, 16 * PAGE - len(prompt))


@pytest.mark.parametrize(("length", "computed_again"), [(22, 2), (21, 1), (20, 4)])
def test_a_known_prefix_is_not_computed_again(length, computed_again):
    engine = cheap_engine(pages=20)
    first, second = (run(engine, [sequence(PROMPT[:length])]) for _ in range(2))
    assert first == second
    assert engine.stats().prompt_tokens_computed == length + computed_again


def test_generated_tokens_are_a_prefix_for_the_next_turn():
    engine = cheap_engine(pages=20)
    first = sequence(PROMPT, 11)
    run(engine, [first])
    turn = [*first.tokens, 7]
    assert ids(run(engine, [sequence(turn, 3)])[0]) == cheap_answer(turn, 3)
    assert engine.stats().prompt_tokens_computed == len(PROMPT) + 2


def test_a_step_mixes_decodes_with_a_smaller_budget_of_prefill_tokens():
    engine = cheap_engine(pages=40, chunk=8, shared_chunk=3)
    for each in (sequence(range(5)), sequence(PROMPT)):
        engine.submit(each)

    sizes = []
    for _ in range(2):
        step = engine.schedule()
        sizes.append([len(entry.tokens) for entry in step.batch])
        step.execute()
        engine.commit(step)
    assert sizes == [[5], [1, 3]]


def test_a_sequence_that_does_not_sample_keeps_its_pages_until_aborted():
    engine = cheap_engine(pages=10)
    filled = Sequence(AttemptId("fill", 0), PROMPT, len(PROMPT), sampling=None)
    engine.submit(filled)
    assert [[output.tokens for output in engine.step()] for _ in range(4)] == [[()], [()], [()], []]
    assert (filled.num_computed_tokens, engine.pool.held) == (22, 6)
    engine.abort(filled)
    assert engine.pool.held == 0


def test_a_stop_token_ends_a_sequence():
    expected = cheap_answer(PROMPT, 4)
    stopping = sequence(PROMPT, 50, stop_tokens=(expected[-1],))
    assert ids(run(cheap_engine(pages=40), [stopping])[0]) == expected
    assert stopping.finish == "stop"


def test_a_failed_step_frees_its_pages_and_caches_none():
    class Failing(CheapRunner):
        def __call__(self, batch):
            raise ZeroDivisionError("planted")

    engine = cheap_engine(pages=10, runner=Failing())
    engine.submit(sequence(PROMPT))
    assert ["planted" in output.error.detail for output in engine.step()] == [True]
    assert (engine.pool.held, engine.pool.cached) == (0, {})


@pytest.mark.parametrize("culprit", range(4))
def test_the_request_that_makes_a_step_raise_fails_alone_with_the_first_error(culprit):
    class Allergic(CheapRunner):
        calls = 0

        def __call__(self, batch):
            tokens = super().__call__(batch)
            self.calls += 1
            if any(entry.tokens == [culprit] * 2 for entry in batch):
                raise ZeroDivisionError(f"in call {self.calls}")
            return tokens

    engine = cheap_engine(pages=20, runner=Allergic())
    sequences = [sequence([index] * 2, 5) for index in range(4)]
    for each in sequences:
        engine.submit(each)
    [failure] = [output for output in engine.step() if output.error]
    assert (failure.sequence, "in call 1" in failure.error.detail) == (sequences.pop(culprit), True)

    step_until(engine, lambda: engine.pool.held == 0)
    assert [each.tokens[2:] for each in sequences] == [cheap_answer(each.tokens[:2], 5) for each in sequences]


@given(st.integers(0, 2**32))
def test_any_mix_of_arrivals_and_aborts_gives_the_right_tokens(seed):
    rng = random.Random(seed)
    engine = cheap_engine(pages=rng.randint(8, 20), chunk=rng.randint(1, 12), shared_chunk=rng.randint(1, 12))
    prompts = [[rng.randint(0, 1)] * rng.randint(1, 14) + [rng.randint(0, 1)] * rng.randint(0, 4) for _ in range(10)]
    arriving, live = [sequence(prompt, rng.randint(1, 14)) for prompt in prompts], []

    for _ in range(3000):
        if arriving and rng.random() < 0.3:
            live.append(arriving.pop())
            engine.submit(live[-1])
        step = engine.schedule()
        assert step or not live, "a live sequence should always have work"
        if live and rng.random() < 0.03:
            engine.abort(live.pop(rng.randrange(len(live))))
        if step:
            step.execute()
            engine.commit(step)
        for done in [each for each in live if each.finish]:
            prompt = done.tokens[: done.prompt_length]
            assert done.tokens[len(prompt) :] == cheap_answer(prompt, done.sampling.max_tokens)
            live.remove(done)
        if not arriving and not live:
            break
    assert (arriving, live, engine.pool.held) == ([], [], 0)
