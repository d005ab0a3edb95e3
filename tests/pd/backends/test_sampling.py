import itertools
import math
from collections import Counter

import pytest
import torch

from pd.backends.reference import ReferenceBackend
from pd.core.sampling import RowSampling, sampling_at
from tests.pd.backends.variants import CPU, GPU, INTERPRETER, ONE_OF_EACH, Variant, on
from wire.messages import SamplingParams

PROBS = [0.1, 0.4, 0.05, 0.25, 0.2]

EVERY_SAMPLER = on([*ONE_OF_EACH, pytest.param(Variant(torch.float32, torch.float32), id="reference")])


def frequencies(ops, logits, count, temperature=1.0, top_k=0, top_p=1.0):
    """Returns how often each token is sampled. The noise is evenly spread, so each frequency is exact to one sample."""
    params = [RowSampling(temperature, top_k, top_p, (index + 0.5) / count, 0) for index in range(count)]
    counts = Counter(token.id for token in ops.sample(torch.tensor([logits]).repeat(count, 1), params))
    return [counts[token] / count for token in range(len(logits))]


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, PROBS),
        ({"temperature": 0.5}, [prob**2 for prob in PROBS]),
        ({"temperature": 0.0}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 0.4, 0, 0.25, 0]),
        ({"top_k": 99}, PROBS),
        ({"top_p": 0.7}, [0, 0.4, 0, 0.25, 0.2]),
        ({"top_p": 1e-9}, [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.7}, [0, 0.4, 0, 0.25, 0]),  # 0.65 of the 0.85 that top-k leaves
        ({"temperature": 0.5, "top_p": 0.7}, [0, 0.4**2, 0, 0.25**2, 0]),
    ],
)
@EVERY_SAMPLER
def test_tokens_are_sampled_in_proportion(ops, variant, options, weights):
    count = variant.afford(1000, interpreted=20)
    observed = frequencies(ops, [math.log(prob) + 7 for prob in PROBS], count, **options)
    assert observed == pytest.approx([weight / sum(weights) for weight in weights], abs=1.1 / count)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"temperature": 0.0}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 0.5, 0.5, 0, 0]),
        ({"top_p": 0.45}, [0, 0.5, 0.5, 0, 0]),
    ],
)
@EVERY_SAMPLER
def test_ties_go_to_the_lower_id(ops, variant, options, expected):
    assert frequencies(ops, [-math.inf, 0.0, 0.0, 0.0, 0.0], variant.afford(1000, interpreted=4), **options) == expected


@EVERY_SAMPLER
def test_logprobs_are_the_models_own_and_the_best_come_first(ops):
    [token] = ops.sample(torch.tensor([PROBS]).log(), [RowSampling(0.3, 2, 0.9, 0.0, 20)])
    assert (token.id, token.logprob) == (1, pytest.approx(math.log(0.4)))
    assert token.top == tuple((other, pytest.approx(math.log(PROBS[other]))) for other in (1, 3, 4, 0, 2))


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@EVERY_SAMPLER
def test_logits_that_are_not_numbers_fail_their_row_alone(ops, poison):
    tokens = ops.sample(torch.tensor([[0.0, poison, 1.0], [0.0, 2.0, 1.0]]), 2 * [RowSampling(0.0, 0, 1.0, 0.5, 2)])
    assert (tokens[0], tokens[1].id) == (None, 1)


@on([*CPU, INTERPRETER[0], GPU[0]])
def test_the_kernel_follows_the_reference_on_a_large_vocabulary(ops, variant):
    cases = itertools.product((0.0, 0.7, 2.0), (0, 1, 50), (1.0, 0.9, 0.3), (0.01, 0.6))
    params = [RowSampling(*case, 20) for case in cases][:: variant.afford(1, interpreted=5)]
    logits = torch.randn(len(params), 5003) * 4
    for ours, theirs in zip(
        *(ops.sample(logits, params) for ops in (ops, ReferenceBackend(torch.float32))), strict=True
    ):
        assert (ours.id, ours.logprob) == (theirs.id, pytest.approx(theirs.logprob, abs=1e-5))
        assert ours.top == tuple((token, pytest.approx(logprob, abs=1e-5)) for token, logprob in theirs.top)


def awkward_rows(vocab_size):
    """Returns logits whose filters stop among ties, in a flat stretch, among few allowed tokens, or far down."""
    peaked = torch.randn(vocab_size) * 4
    allowed = peaked.where(torch.rand(vocab_size) < 8 / vocab_size, -math.inf)
    allowed[-1] = 0
    outlier = torch.cat([torch.tensor([-3e38, 60]), peaked[2:]])
    return [peaked, peaked.round(), torch.zeros(vocab_size), peaked / 200, allowed, outlier]


@on([INTERPRETER[0], GPU[0]])
@pytest.mark.parametrize(
    "row",
    [
        RowSampling(0.0, 0, 1.0, 0.0, 12),
        RowSampling(1.3, 0, 1.0, 0.83, 0),
        RowSampling(1.0, 0, 1.0, 0.0, 0, min_p=0.05),
        RowSampling(30.0, 0, 0.87, 0.61, 0),
        RowSampling(0.8, 0, 0.93, 1 - 2**-53, 0, min_p=0.001),
        RowSampling(25.0, 70, 1.0, 0.993, 0),
        RowSampling(20.0, 90, 0.805, 0.97, 0),
    ],
)
def test_rows_of_several_slices_follow_the_reference(ops, monkeypatch, row):
    monkeypatch.setattr("pd.backends.cuda.sampling.SLICE_TOKENS", 64)
    logits = torch.stack(awkward_rows(151))
    params = len(logits) * [row]
    for ours, theirs in zip(
        *(ops.sample(logits, params) for ops in (ops, ReferenceBackend(torch.float32))), strict=True
    ):
        assert (ours.id, ours.logprob) == (theirs.id, pytest.approx(theirs.logprob, abs=1e-5))
        assert ours.top == tuple((token, pytest.approx(logprob, abs=1e-5)) for token, logprob in theirs.top)


@on([INTERPRETER[0], GPU[0]])
def test_a_row_gets_the_same_bits_whatever_the_other_rows_ask_for(ops):
    params = [RowSampling(0.0, 0, 1.0, 0.0, 2), RowSampling(1.0, 0, 1.0, 0.9, 0), RowSampling(1.0, 0, 0.9, 0.9, 0)]
    logits = torch.randn(3, 9001) * 3
    alone = [ops.sample(logits[row : row + 1], params[row : row + 1])[0] for row in range(3)]
    assert ops.sample(logits, params) == alone


def test_noise_is_uniform_and_follows_seed_choice_and_position():
    cases = itertools.product(range(20), range(5), range(100))
    noise = [
        sampling_at(SamplingParams(seed=seed, choice=choice, max_tokens=1), at).uniform for seed, choice, at in cases
    ]
    assert len(set(noise)) == 10_000
    tenths = Counter(int(value * 10) for value in noise)
    assert sum((tenths[tenth] - 1000) ** 2 / 1000 for tenth in range(10)) < 27.9  # chi-squared, 9 degrees, p = 0.001
