"""Speculation on and off give the same bits, with real kernels."""

import pytest
from safetensors.torch import load_file, save_file

from decode_node.grammar.backend import GrammarMatcher
from decode_node.grammar.pool import GrammarPool
from pd.errors import StartupError
from tests.support.checkpoints import TINY_VOCABULARY, random_prompt, save_tiny_llama
from tests.support.engines import load_model, run, sequence, step_until
from tests.support.families import FAMILIES
from tests.support.prices import make_drafting_free
from wire.messages import Grammar

FEW_TOKENS = tuple((token, 30.0) for token in (5, 6, 7))
SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 0, "logit_bias": FEW_TOKENS, "frequency_penalty": 0.3, "repetition_penalty": 1.1},
    {"temperature": 2, "logit_bias": FEW_TOKENS, "min_tokens": 20, "stop_tokens": (9,)},
    {"temperature": 0.7, "top_p": 0.9, "prompt_logprobs": True},
    {"temperature": 200},  # So flat that any two models pick alike.
]
LENGTHS = (1, 15, 50, 60, 120)


@pytest.fixture(autouse=True)
def drafting_is_free(monkeypatch):
    make_drafting_free(monkeypatch.setattr)


def requests():
    pairs = zip(LENGTHS, SAMPLINGS, strict=True)
    return [sequence(random_prompt(length), 70, seed=length, top_logprobs=3, **more) for length, more in pairs]


def check_same_bits(model, drafter, **settings):
    plain = run(load_model(model, **settings).engine, requests())

    engine = load_model(model, **settings | drafter).engine
    assert [run(engine, [request])[0] for request in requests()] == plain
    events = engine.stats().events
    assert events["speculation_guesses"] > events["speculation_accepted"] > 20
    assert "speculation_failures" not in events

    cramped = load_model(model, kv_tokens=320, threads=2, **settings | drafter).engine
    cramped.submit(dropped := requests()[2])
    step_until(cramped, lambda: dropped.num_generated_tokens > 20)
    cramped.abort(dropped)
    assert run(cramped, requests()) == plain
    assert cramped.stats().preemptions > 0
    assert cramped.pool.held == 0


@pytest.mark.parametrize("speculate", ["ngram", "draft"])
def test_llama_gives_the_same_bits(tiny, speculate):
    check_same_bits(tiny, {"speculate": speculate} | ({"draft_model": str(tiny)} if speculate == "draft" else {}))


@pytest.mark.models
@pytest.mark.parametrize("speculate", ["ngram", "draft"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_the_same_bits(family_model, tiny, family, speculate):
    drafter = {"speculate": speculate} | ({"draft_model": str(tiny)} if speculate == "draft" else {})
    check_same_bits(family_model(family), drafter)


@pytest.mark.models
def test_an_8_bit_cache_gives_the_same_bits(family_model):
    check_same_bits(family_model("glm_moe_dsa"), {"speculate": "ngram"}, kv_cache_dtype="fp8", quantize="int8")


def test_a_model_that_drafts_for_itself_is_right_at_every_depth(tiny):
    engine = load_model(tiny, speculate="draft", draft_model=str(tiny)).engine
    run(engine, [sequence(random_prompt(300), 600, temperature=0)])
    assert engine.stats().steps < 600 / 8


def test_a_grammar_holds_also_when_a_step_is_run_again(tiny, monkeypatch, request):
    monkeypatch.setattr("pd.core.grammar_masks.MAX_WAIT_S", 60)
    pool = GrammarPool(tiny / "tokenizer.json", TINY_VOCABULARY, cores=1)
    request.addfinalizer(pool.close)
    grammar = Grammar(source="start: /(xyz[01]){30}/", end_tokens=(0,))

    def constrained():
        running = sequence(random_prompt(5), 200, grammar=grammar, stop_tokens=(0,))
        running.constraint = GrammarMatcher(pool, grammar)
        return running

    [plain] = run(load_model(tiny).engine, [constrained()])
    engine = load_model(tiny, speculate="ngram").engine
    assert run(engine, [constrained()]) == [plain]
    assert engine.stats().events["speculation_accepted"] > 30

    def fail_after_a_long_path(self, root, sampled):
        assert len(sampled) < 3

    monkeypatch.setattr("pd.spec_decode.budget.AcceptanceRates.update", fail_after_a_long_path)
    assert run(engine, [constrained()]) == [plain]
    assert engine.stats().events["speculation_failures"] == 1


def test_a_draft_model_with_damaged_weights_is_refused(tiny, tmp_path):
    for path in save_tiny_llama(tmp_path).glob("*.safetensors"):
        save_file({name: tensor * float("nan") for name, tensor in load_file(path).items()}, path)
    with pytest.raises(StartupError, match=r"--draft-model: .* its weights are damaged"):
        load_model(tiny, speculate="draft", draft_model=str(tmp_path))
