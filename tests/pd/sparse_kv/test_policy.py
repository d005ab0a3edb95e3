"""Sparse KV on the tiny model, with a budget of 8 pages."""

import numpy as np
import pytest

from pd.core.page_pool import hash_pages
from pd.kv_offload.swap import SwapSpace
from pd.sparse_kv.scoring import PageKeyBounds
from tests.pd.core.test_grammar_masks import step
from tests.support.checkpoints import logprob_errors, random_prompt
from tests.support.constraints import Scripted
from tests.support.engines import load_model, run, sequence
from tests.support.prices import make_drafting_free
from tests.support.sparse_kv import BUDGET_PAGES, PAGE, Witness

TOLERANCE = 1e-3


@pytest.fixture
def swap_spaces(monkeypatch):
    """Collects the swap space of each engine that is loaded."""
    made, make = [], SwapSpace.__init__
    monkeypatch.setattr(SwapSpace, "__init__", lambda self, *arguments: made.append(self) or make(self, *arguments))
    return made


@pytest.fixture
def witness(tiny, swap_spaces):
    yield (witness := Witness(tiny))
    witness.step()
    assert (witness.pool.held, len(swap_spaces[0])) == (0, 0)


@pytest.fixture(scope="module")
def exact(tiny):
    return load_model(tiny, dtype="float32").engine


@pytest.fixture
def wanted(monkeypatch):
    """Lists the only pages that get a score. Each outweighs all that were added before it."""
    pages = []

    def score(self, queries):
        scores = np.zeros(self.count, np.float32)
        scores[pages] = 10.0 ** np.arange(len(pages))
        return scores

    monkeypatch.setattr(PageKeyBounds, "score", score)
    return pages


def generate(witness, target, count):
    end = target.num_generated_tokens + count
    witness.until(lambda: target.num_generated_tokens >= end)


def test_a_batch_follows_transformers_with_the_same_pages_hidden(tiny, witness):
    batch = [sequence(random_prompt(length), 50, seed=length) for length in (330, 272, 110)]
    replies = witness.run(*batch)
    for each, reply in zip(batch, replies, strict=True):
        assert each.used_sparse_kv
        assert witness.error(tiny, each) < TOLERANCE
        assert max(logprob_errors(tiny, each.tokens[: each.prompt_length], reply)) > 100 * TOLERANCE
    assert witness.events["residency_recalled"]


def test_after_its_first_token_a_sequence_sees_and_holds_its_budget(witness):
    target, held = sequence(random_prompt(400), 70), []
    witness.engine.submit(target)
    generate(witness, target, 1)
    assert not target.used_sparse_kv
    while not target.finish:
        witness.step(meanwhile=lambda: held.append(witness.pool.held))
    assert set(held) == {BUDGET_PAGES}

    for position in range(400, 469):
        hidden, last = witness.hidden[target][position], position // PAGE
        assert last + 1 - len(hidden) == BUDGET_PAGES
        assert hidden.isdisjoint({0, last - 2, last - 1})


def test_a_sequence_within_the_budget_keeps_its_exact_bits_beside_a_long_one(witness, exact):
    def short():
        return sequence(random_prompt(100), BUDGET_PAGES * PAGE - 100 + 1, top_logprobs=3)

    _, reply = witness.run(sequence(random_prompt(300), 60), target := short())
    assert [reply] == run(exact, [short()])
    assert not target.used_sparse_kv


def test_no_exact_lookup_finds_a_lossy_page(witness, exact):
    witness.run(lossy := sequence(random_prompt(200), 90))
    assert set(witness.pool.known_hashes()) == set(hash_pages([], lossy.tokens, 200, PAGE))

    def follow_up():
        return sequence(lossy.tokens, 1, top_logprobs=3)

    assert witness.run(again := follow_up()) == run(exact, [follow_up()])
    assert again.num_cached_tokens == 200 // PAGE * PAGE


@pytest.mark.parametrize("page", [9, 13], ids=["exact", "lossy"])
@pytest.mark.parametrize("is_flushed", [False, True], ids=["cached", "flushed"])
def test_a_page_is_swapped_in_once_it_scores(tiny, witness, wanted, page, is_flushed):
    witness.engine.submit(target := sequence(random_prompt(200), 90))
    generate(witness, target, 75)
    assert page in witness.latest_hidden(target)
    if is_flushed:
        witness.pool.release(taken := [witness.pool.allocate() for _ in range(witness.pool.available)])
        witness.parts.memory.bytes[: witness.pool.total * witness.parts.layout.page_bytes].reshape(64, -1)[taken] = 0

    wanted.append(page)
    generate(witness, target, 5)
    assert page not in witness.latest_hidden(target)
    witness.until(lambda: target.finish)
    assert witness.error(tiny, target) < TOLERANCE


def test_a_sequence_goes_on_without_a_lost_page(tiny, wanted, monkeypatch):
    monkeypatch.setattr(SwapSpace, "swap_in", lambda *_: False)
    witness = Witness(tiny)
    witness.engine.submit(target := sequence(random_prompt(200), 95))
    generate(witness, target, 75)
    wanted.append(13)
    witness.until(lambda: target.finish)

    assert 13 in witness.latest_hidden(target)
    assert witness.events["residency_lost"] == 3, "it and its neighbours, once each"
    assert witness.error(tiny, target) < TOLERANCE
    assert witness.pool.held == 0


def test_with_no_swap_space_pages_stay_in_the_pool_and_the_answer_is_the_same(tiny, witness):
    cramped = Witness(tiny, offload_host_gib=3 * witness.parts.layout.page_bytes / 2**30)
    cramped.engine.submit(target := sequence(random_prompt(300), 40))
    generate(cramped, target, 4)
    assert cramped.pool.held >= 19 - 3
    assert cramped.events["residency_not_parked"]

    cramped.until(lambda: target.finish)
    assert [cramped.replies[target]] == witness.run(sequence(random_prompt(300), 40))
    assert cramped.pool.held == 0


def test_a_step_swaps_out_a_limited_number_of_pages(tiny, monkeypatch):
    monkeypatch.setattr("pd.node.features.sparse_kv.SWAP_OUT_BYTES_PER_STEP", 0)
    witness, held = Witness(tiny), []
    witness.engine.submit(target := sequence(random_prompt(30 * PAGE + 1), 5))
    generate(witness, target, 1)
    while not target.finish:
        witness.step(meanwhile=lambda: held.append((witness.pool.held, len(target.pages))))
    assert held == [(23, 8), (15, 8), (8, 8), (8, 8)]


def test_sequences_with_one_prompt_swap_it_out_once_and_outlive_each_other(tiny, witness, swap_spaces):
    brief, lasting = (sequence(random_prompt(325), count, seed=count) for count in (12, 60))
    witness.engine.submit(lasting)
    witness.engine.submit(brief)
    generate(witness, brief, 8)
    assert 13 <= len(swap_spaces[0]) <= 17
    witness.until(lambda: brief.finish)

    witness.pool.release([witness.pool.allocate() for _ in range(witness.pool.available)])
    recalled = witness.events["residency_recalled"]
    witness.until(lambda: lasting.finish)
    assert witness.events["residency_recalled"] > recalled
    assert witness.events["residency_lost"] == 0
    assert witness.error(tiny, lasting) < TOLERANCE


@pytest.mark.parametrize("is_in_flight", [False, True], ids=["between steps", "in a step"])
def test_an_abort_at_any_step_gives_everything_back(tiny, swap_spaces, monkeypatch, is_in_flight):
    monkeypatch.setattr("pd.node.features.sparse_kv.SWAP_OUT_BYTES_PER_STEP", 0)
    witness = Witness(tiny)
    for steps in range(8):
        witness.engine.submit(target := sequence(random_prompt(480, steps), 30))
        for _ in range(steps):
            witness.step()
        if is_in_flight:
            witness.step(meanwhile=lambda target=target: witness.engine.abort(target))
        else:
            witness.engine.abort(target)
            witness.step()
        assert (witness.pool.held, len(swap_spaces[0])) == (0, 0)
    assert witness.events["residency_parked"]


def test_a_preempted_sequence_is_prefilled_in_full_and_then_made_sparse(tiny, witness, swap_spaces):
    older, younger = sequence(random_prompt(10), 60), sequence(random_prompt(300), 60)
    witness.engine.submit(older)
    witness.step()
    witness.engine.submit(younger)
    witness.until(lambda: younger.num_dropped_tokens and len(older.tokens) == 3 * PAGE + 1)
    taken = [witness.pool.allocate() for _ in range(witness.pool.available)]
    witness.step(meanwhile=lambda: taken.extend(witness.pool.allocate() for _ in range(witness.pool.available)))
    assert (witness.engine.stats().preemptions, younger.pages) == (1, [])
    assert len(swap_spaces[0]) == 0

    witness.pool.release(taken)
    before = younger.num_generated_tokens
    witness.hidden[younger].clear()
    witness.until(lambda: younger.finish and older.finish)
    assert witness.latest_hidden(younger)
    assert witness.error(tiny, younger, first=before) < TOLERANCE


def test_a_failed_scoring_costs_no_request(tiny, witness, monkeypatch):
    score, calls = PageKeyBounds.score, iter(range(100))
    monkeypatch.setattr(PageKeyBounds, "score", lambda *arguments: score(*arguments) if next(calls) % 2 else 1 / 0)
    witness.run(target := sequence(random_prompt(300), 30))
    assert witness.events["residency_failures"] == witness.events["residency_scorings"] == 4
    assert witness.error(tiny, target) < TOLERANCE


@pytest.mark.parametrize("late_at", [0, 4])
@pytest.mark.parametrize("length", [316, 320], ids=["the second scoring fills a page", "the first does"])
def test_a_scoring_whose_step_is_discarded_for_a_late_mask_changes_nothing(tiny, length, late_at):
    [expected] = Witness(tiny).run(sequence(random_prompt(length), 30))

    engine = Witness(tiny).engine
    target = sequence(random_prompt(length), 30)
    target.constraint = Scripted(blocks_at=late_at)
    engine.submit(target)
    tokens = []
    while target.num_generated_tokens < late_at or not target.is_paused:
        tokens += [token for output in step(engine) for token in output.tokens]
    target.constraint.released.set()
    tokens += run(engine, [target])[0]

    assert engine.stats().events["residency_lost"] == 0
    assert tokens == expected


def test_more_sequences_than_a_step_scores_are_all_bounded(tiny):
    witness = Witness(tiny, kv_tokens=4096, chunk_tokens=4096, shared_chunk_tokens=4096)
    witness.run(*(batch := [sequence(random_prompt(170, seed), 12) for seed in range(20)]))
    assert all(len(witness.hidden[each][171]) == 3 for each in batch)
    assert witness.error(tiny, batch[-1]) < TOLERANCE


def test_draft_tokens_are_verified_under_the_same_pages(tiny, monkeypatch):
    make_drafting_free(monkeypatch.setattr)
    witness = Witness(tiny, speculate="ngram")
    witness.run(target := sequence([5, 6] * 150, 120, temperature=0, logit_bias=((5, 100.0),)))
    assert witness.events["speculation_accepted"]
    assert witness.latest_hidden(target)
    assert witness.error(tiny, target) < TOLERANCE
    witness.step()
    assert witness.pool.held == 0


@pytest.mark.models
@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe", "qwen3_5_moe_text"])
def test_a_family_follows_transformers(family_model, family):
    witness = Witness(model := family_model(family))
    witness.run(target := sequence(random_prompt(250), 40))
    assert witness.latest_hidden(target)
    assert witness.error(model, target) < TOLERANCE


def test_it_is_reported_and_is_not_exact(witness):
    assert witness.parts.capabilities & {"bounded_residency", "exact"} == {"bounded_residency"}
