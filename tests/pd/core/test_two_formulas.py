"""A model with two formulas under the real scheduler. A token's KV records which formula made it. Pages hold 4."""

import hashlib
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pd.core.engine import Engine
from pd.core.page_pool import PagePool
from pd.core.recurrent_state import RecurrentStateCache
from pd.core.scheduler import Scheduler, TokenBudget
from tests.support.engines import PAGE, run, sequence, step_until
from wire.messages import Token


def next_token(cells):
    """There are two tokens, so that one request's reply is often the end of another's prompt."""
    return hashlib.sha256(repr(cells).encode()).digest()[0] % 2


def answer(prompt, count):
    cells = [(token, "prefill") for token in prompt[:-1]] + [(prompt[-1], "decode")]
    for _ in range(count):
        cells.append((next_token(cells), "decode"))
    return [token for token, _ in cells[len(prompt) :]]


class TwoFormulaRunner:
    def __init__(self, needs_whole_blocks):
        self.cells = {}
        self.needs_whole_blocks = needs_whole_blocks

    def __call__(self, batch):
        sampled = []
        for entry in batch:
            end = entry.start + len(entry.tokens)
            if self.needs_whole_blocks:
                assert all(border % PAGE == 0 or border >= entry.prefill_end for border in (entry.start, end))
            places = [(entry.pages[position // PAGE], position % PAGE) for position in range(end)]
            for position, token in enumerate(entry.tokens, entry.start):
                self.cells[places[position]] = token, "prefill" if position < entry.prefill_end else "decode"
            if entry.samplings:
                sampled.append(Token(next_token([self.cells[place] for place in places]), 0.0))
        return sampled


def engine_of(pages=100, slots=0, chunk=8):
    pool = PagePool(pages, PAGE)
    states = RecurrentStateCache(slots, pool) if slots else None
    scheduler = Scheduler(pool, TokenBudget(chunk, chunk, fills_steps=True), states, has_two_formulas=True)
    return Engine(scheduler, TwoFormulaRunner(needs_whole_blocks=slots > 0))


@pytest.mark.parametrize("slots", [0, 12])
def test_the_next_turn_reuses_the_prompt_and_not_the_reply(slots):
    engine = engine_of(slots=slots)
    run(engine, [first := sequence([1] * 11, 12)])
    run(engine, [second := sequence([*first.tokens, 0], 8)])
    assert second.num_cached_tokens == 8
    assert second.tokens[24:] == answer(second.tokens[:24], 8)


def test_a_resumed_sequence_reuses_its_own_reply_and_not_a_prompt_with_the_same_tokens():
    prompt = [1] * 11
    reply = answer(prompt, 20)
    engine = engine_of()
    run(engine, [sequence([*prompt, *reply], 1)])
    for num_cached_tokens in (8, 20):
        resumed = sequence(prompt, 20)
        resumed.tokens += reply[:10]
        run(engine, [resumed])
        assert (resumed.num_cached_tokens, resumed.tokens[11:]) == (num_cached_tokens, reply)


def test_a_generated_token_keeps_its_formula_when_sparse_kv_leaves_pages_out():
    engine = engine_of()
    engine.submit(request := sequence([1] * 22, 9))
    step_until(engine, lambda: request.num_generated_tokens)
    request.pages = request.pages[3:]
    request.num_dropped_tokens = 3 * PAGE
    [entry] = engine.schedule().batch
    assert (entry.start, entry.prefill_end) == (22 - 12, 21 - 12)


def test_a_shared_prefix_is_computed_once_although_a_budget_has_a_remainder_that_fits_no_block():
    engine = engine_of(pages=400, slots=40, chunk=6)
    prompts = [[2] * 3, *([1] * 40 + [tail] * 4 for tail in range(3, 7))]
    run(engine, [sequence(prompt, 1) for prompt in prompts])
    assert engine.stats().prompt_tokens_computed == 3 + 40 + 4 * 4


@given(st.integers(0, 2**32))
def test_any_mix_of_chunks_cache_hits_and_preemptions_gives_the_one_answer(seed):
    rng = random.Random(seed)
    engine = engine_of(rng.randint(9, 16), rng.choice([0, rng.randint(2, 12)]), rng.randint(1, 12))
    texts = [[0] * rng.randint(1, 8)]
    for _ in range(3):
        prompts = [(text := rng.choice(texts))[: rng.randint(1, min(len(text), 20))] for _ in range(4)]
        requests = [sequence(prompt, rng.randint(1, 14)) for prompt in prompts]
        for prompt, request, reply in zip(prompts, requests, run(engine, requests), strict=True):
            assert [token.id for token in reply] == answer(prompt, request.sampling.max_tokens)
            texts.append(request.tokens)
