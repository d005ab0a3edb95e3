"""Speculation on the cheap model, whose next token depends on every cell that its table shows."""

import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

from pd.core.batch import NO_PARENT
from pd.core.engine import Engine
from pd.core.page_pool import PagePool
from pd.core.recurrent_state import RecurrentStateCache
from pd.core.scheduler import Scheduler, TokenBudget
from pd.spec_decode.decoder import SpecDecoder
from pd.spec_decode.drafters.base import Drafter, DraftToken
from pd.spec_decode.drafters.draft_model import DraftModelDrafter
from tests.support.constraints import Scripted
from tests.support.engines import PAGE, CheapRunner, cheap_answer, run, sequence, step_until
from wire.messages import Token


class TreeRunner(CheapRunner):
    """A pass takes a second, and `row_s` more for each row. With states, it checks them against the pages."""

    def __init__(self, row_s=0.0, has_states=False):
        super().__init__()
        self.row_s, self.clock, self.fails = row_s, 0.0, lambda: False
        self.slots = {} if has_states else None

    def __call__(self, batch):
        sample = self.verify(batch, may_fail=False)
        ends = [sum(len(entry.tokens) for entry in batch[: count + 1]) for count in range(len(batch))]
        return sample([(end - 1,) for entry, end in zip(batch, ends, strict=True) if entry.samplings])

    def verify(self, batch, may_fail=True):
        seen = []
        for entry in batch:
            for within in range(entry.start % PAGE if entry.parent != NO_PARENT else 0):
                index = entry.start // PAGE
                self.cells[entry.pages[index], within] = self.cells[batch[entry.parent].pages[index], within]
            for position, token in enumerate(entry.tokens, entry.start):
                self.cells[entry.pages[position // PAGE], position % PAGE] = (position, token)
        for entry in batch:
            tokens = [token for _, token in self._read(entry)]
            seen += [tokens[: position + 1] for position in range(entry.start, len(tokens))]
            if self.slots is not None:
                old, new = entry.states
                self.slots[new] = (self.slots[old] if old >= 0 else []) + entry.tokens
                assert self.slots[new] == tokens
        if may_fail and self.fails():
            raise RuntimeError("a pass failed")
        self.clock += 1 + self.row_s * len(seen)
        return lambda wanted: [Token(id=cheap_answer(seen[row], 1)[0], logprob=0.0) for row, *_ in wanted]


class RandomDrafter(Drafter):
    """Proposes `width` tokens at each node. With probability `right`, a random one of them is correct."""

    def __init__(self, seed, right=0.8, width=3, runner=None, round_s=0.0):
        self.path_prob, self.right, self.width, self.runner, self.round_s = (
            random.Random(seed),
            right,
            width,
            runner,
            round_s,
        )

    def propose(self, nodes):
        if self.runner:
            self.runner.clock += self.round_s
        return [self._drafts(node) for node in nodes]

    def _drafts(self, node):
        [true] = cheap_answer([*node.sequence.tokens, *node.path], 1)
        shift = self.path_prob.randrange(self.width) if self.path_prob.random() < self.right else self.width
        return [DraftToken((true + rank - shift) % 256, rank, 0.9 / self.width) for rank in range(self.width)]


class OverlappingRunner:
    """Stands in for a GPU around a TreeRunner. A pass that was not started ahead costs `launch_s` more."""

    def __init__(self, model, launch_s=0.0):
        self.model, self.launch_s = model, launch_s
        self.started = None  # the tokens of the step that was started ahead
        self.num_started_ahead = 0
        self.num_samplings = []  # how often each verified batch was sampled from

    def __call__(self, batch):
        started, self.started = self.started, None
        if started is None:
            self.model.clock += self.launch_s
            return self.model(batch)
        tokens, seconds = started
        self.model.clock += seconds
        return tokens

    def overlap(self, ahead, batch):
        tokens, clock = self(batch), self.model.clock
        fed = [replace(each, tokens=[tokens[~id].id if id < 0 else id for id in each.tokens]) for each in ahead]
        self.started = self.model(fed), self.model.clock - clock
        self.model.clock = clock
        self.num_started_ahead += 1
        return tokens

    def verify(self, batch):
        assert self.started is None
        self.model.clock += self.launch_s
        sample = self.model.verify(batch)
        self.num_samplings.append(0)

        def counted(requests):
            self.num_samplings[-1] += 1
            return sample(requests)

        return counted


def speculating(drafter, runner, pages=400, slots=0, gpu=None):
    pool, events = PagePool(pages, PAGE), Counter()
    scheduler = Scheduler(pool, TokenBudget(8, 8), RecurrentStateCache(slots, pool) if slots else None)
    verify = (gpu or runner).verify
    hook = SpecDecoder(scheduler, verify, drafter, 22, events, lambda: runner.clock, samples_trees_at_once=bool(gpu))
    return Engine(scheduler, gpu or runner, overlap=gpu and gpu.overlap, hooks=[hook], events=events)


def ids(tokens):
    return [token.id for token in tokens]


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("slots", [0, 24])
def test_answers_and_pages_survive_aborts_preemption_and_failed_passes(slots, overlaps):
    totals = Counter()
    for seed in range(25):
        chance, runner = random.Random(seed), TreeRunner(has_states=slots > 0)
        runner.fails = lambda chance=chance: chance.random() < 0.01
        drafter, gpu = RandomDrafter(seed, width=chance.randint(1, 3)), OverlappingRunner(runner) if overlaps else None
        engine = speculating(drafter, runner, chance.choice([24, 60]), slots, gpu)
        prompts = [[1] * chance.randrange(9) + [chance.randrange(3)] for _ in range(6)]
        requests = [sequence(prompt, chance.randint(1, 50), stop_tokens=(7, 8)) for prompt in prompts]
        got, due, alive = {each: [] for each in requests}, list(requests), set()

        while due or alive:
            if due and chance.random() < 0.3:
                alive.add(due[-1])
                engine.submit(due.pop())
            step = engine.schedule()
            if alive and chance.random() < 0.02:
                alive.remove(victim := min(alive, key=requests.index))
                engine.abort(victim)
            if step:
                step.execute()
            for output in engine.commit(step) if step else ():
                assert output.error is None
                got[output.sequence] += ids(output.tokens)
            alive = {each for each in alive if not each.finish}

        engine.step()  # It may have been started ahead, for sequences that have ended since.
        engine.schedule()
        for each, prompt in zip(requests, prompts, strict=True):
            whole = cheap_answer(prompt, each.sampling.max_tokens)
            whole = whole[: next((count for count, id in enumerate(whole, 1) if id in (7, 8)), len(whole))]
            assert got[each] == (whole if each.finish else whole[: len(got[each])])
        assert engine.pool.held == 0
        assert not slots or engine.states.slots.held == 0
        totals += Counter(engine.stats().events, preemptions=engine.stats().preemptions)
    assert min(totals[name] for name in ("speculation_accepted", "speculation_failures", "preemptions")) > 0


def test_pages_that_drafts_filled_serve_the_next_turn():
    engine = speculating(RandomDrafter(0), TreeRunner())
    run(engine, [first := sequence([1, 2, 3], 61)])
    [reply] = run(engine, [second := sequence([*first.tokens, 9], 10)])
    assert second.num_cached_tokens == 60
    assert ids(reply) == cheap_answer([*first.tokens, 9], 10)
    assert engine.pool.held == 0
    assert engine.stats().tokens_generated == 71


def seconds(right, row_s, batch_size=1, round_s=0.0, tokens=300):
    """Returns the time with speculation as a fraction of the time without, and the events."""
    runner = TreeRunner(row_s)
    engine = speculating(RandomDrafter(0, right, 1, runner, round_s), runner, pages=2000)
    run(engine, [sequence([number], tokens) for number in range(batch_size)])
    return runner.clock / (tokens * (1 + row_s * batch_size)), engine.stats().events


def test_good_drafts_fill_the_budget_where_rows_are_cheap():
    fraction, events = seconds(right=1.0, row_s=0.02)
    assert fraction < 0.12
    assert events["speculation_guesses"] > 15 * events["speculation_steps"]


@pytest.mark.parametrize(("right", "row_s", "batch_size"), [(0.0, 0.1, 1), (0.5, 5.0, 1), (0.6, 0.3, 16)])
def test_the_budget_falls_to_zero_where_drafts_do_not_pay(right, row_s, batch_size):
    fraction, events = seconds(right, row_s, batch_size, tokens=150)
    assert fraction < 1.03
    assert events["speculation_steps"] < 30


def test_a_slow_drafter_that_is_always_wrong_is_asked_only_at_the_exploration_rate():
    fraction, _ = seconds(right=0.0, row_s=0.1, round_s=0.5, tokens=600)
    assert 1 < fraction < 1 + 0.01 + 21 / 600


def test_a_large_batch_does_not_spend_on_a_slow_drafter_what_a_lone_sequence_saved():
    runner = TreeRunner(row_s=0.1)
    engine = speculating(
        drafter := RandomDrafter(0, right=1.0, width=1, runner=runner, round_s=0.1), runner, pages=2000
    )
    run(engine, [sequence([99], 300)])
    assert runner.clock < 150

    drafter.right, drafter.round_s, runner.clock = 0.0, 1.0, 0.0
    run(engine, [sequence([number], 200) for number in range(16)])
    assert runner.clock < 1.03 * 200 * (1 + 0.1 * 16)


def on_a_gpu(drafter, launch_s=0.0, **sampling):
    """Returns the runner after a reply of 400 tokens, and the engine's events."""
    gpu = OverlappingRunner(TreeRunner(row_s=0.01), launch_s)
    engine = speculating(drafter, gpu.model, pages=2000, gpu=gpu)
    [reply] = run(engine, [sequence([1], 400, **sampling)])
    assert ids(reply) == cheap_answer([1], 400)
    return gpu, engine.stats().events


def test_a_gpu_samples_a_whole_tree_at_once_unless_it_has_logits_processors():
    gpu, events = on_a_gpu(RandomDrafter(0, right=1.0, width=1))
    assert events["speculation_accepted"] > 300
    assert set(gpu.num_samplings) == {1}
    gpu, _ = on_a_gpu(RandomDrafter(0, right=1.0, width=1), presence_penalty=1)
    assert max(gpu.num_samplings) > 5


def test_a_step_waits_for_its_pass_even_if_no_mask_lets_it_sample():
    gpu = OverlappingRunner(TreeRunner(row_s=0.01))
    engine = speculating(RandomDrafter(0, right=0.0, width=1), gpu.model, gpu=gpu)
    request = sequence([1], 50)
    request.constraint = Scripted(fails_at=9)
    engine.submit(request)
    step_until(engine, lambda: request.num_generated_tokens and not request.pages)
    assert len(gpu.num_samplings) > 1 and all(gpu.num_samplings)


def test_a_gpu_goes_back_to_overlapping_when_the_drafter_finds_nothing():
    gpu, _ = on_a_gpu(RandomDrafter(0, right=0.0, width=0), launch_s=1.0)
    assert gpu.num_started_ahead > 350
    assert gpu.model.clock < 1.01 * 400 * 1.1


def test_the_budget_rises_again_when_drafts_are_accepted():
    drafter = RandomDrafter(0, right=0.0, width=1)
    engine = speculating(drafter, TreeRunner(row_s=0.1))
    engine.submit(running := sequence([1], 400))
    step_until(engine, lambda: running.num_generated_tokens >= 100)
    drafter.right = 1.0
    step_until(engine, lambda: running.finish, max_steps=150)


@pytest.mark.parametrize("has_cooldown", [False, True], ids=["its grammar fails", "the pass fails"])
def test_a_requests_own_fault_does_not_stop_speculation_for_others(has_cooldown):
    runner = TreeRunner(row_s=0.02)
    engine = speculating(RandomDrafter(0, right=1.0, width=1), runner)
    run(engine, [sequence([1], 100)])

    runner.fails, request = lambda: has_cooldown, sequence([2], 3)
    request.constraint = None if has_cooldown else Scripted(fails_at=1)
    engine.submit(request)
    step_until(engine, lambda: request.num_generated_tokens and not request.pages)
    assert request.num_generated_tokens == (3 if has_cooldown else 1)
    runner.fails, before = lambda: False, engine.stats().steps
    run(engine, [sequence([3], 100)])
    assert (engine.stats().steps - before == 100) is has_cooldown


def drafting_fives(pauses_s=()):
    """A step takes a second, and each draft is right. The draft model's first passes pause for `pauses_s`."""

    class Constant(TreeRunner):
        def verify(self, batch, may_fail=True):
            self.clock += 1
            return lambda wanted: [Token(id=5, logprob=0.0) for _ in wanted]

    def small(batch):
        runner.clock += next(pauses, 0) + 0.1 + 0.01 * sum(len(entry.tokens) for entry in batch)
        return [Token(id=5, logprob=-0.01) for entry in batch for _ in entry.samplings]

    runner, limits, pauses = Constant(), SimpleNamespace(tokens=278, sequences=22, context=8192), iter(pauses_s)
    scheduler = Scheduler(PagePool(2000, PAGE), TokenBudget(256, 256))
    model = SimpleNamespace(scheduler=scheduler, runner=small, limits=limits, pages=[0] * 2000)
    return speculating(DraftModelDrafter(model, lambda: runner.clock), runner, pages=2000)


def accepted_after(engine, prompt):
    """Returns how many draft tokens are accepted in a reply of 300 tokens."""
    before = engine.stats().events.get("speculation_accepted", 0)
    run(engine, [sequence(prompt, 300)])
    return engine.stats().events.get("speculation_accepted", 0) - before


def test_a_prompt_that_the_draft_model_cannot_afford_to_prefill_leaves_time_for_the_next():
    engine = drafting_fives()
    assert accepted_after(engine, [3] * 4000) == 0
    assert accepted_after(engine, [2] * 100) > 250


def test_one_paused_pass_does_not_disable_the_draft_model_for_ever():
    engine = drafting_fives(pauses_s=[1000])
    accepted = [accepted_after(engine, [number] * 200) for number in range(6)]
    assert accepted[0] == 0
    assert accepted[-1] > 250
