"""Penalties and filters, against transformers' processors and OpenAI's formula."""

import math
import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from pd.backends.device import Device
from pd.backends.reference import ReferenceBackend
from pd.core.sampling import LogitsContext
from pd.worker.logits_processors import LogitsProcessors
from tests.support.checkpoints import oracle_logprobs, random_prompt
from tests.support.engines import load_model, run, sequence
from wire.messages import SamplingParams

PROMPT, GENERATED = [1, 2, 2, 3], [3, 4, 4, 4, 5]


def context_of(allowed=None, prompt=PROMPT, generated=GENERATED, **fields):
    bitmask = allowed and np.packbits(np.isin(range(8), allowed), bitorder="little")
    mask = allowed and SimpleNamespace(wait=lambda: True, allowed=bitmask)
    return LogitsContext(SamplingParams(seed=0, max_tokens=99, **fields), prompt + generated, len(prompt), mask)


def make_processors(rows=1, on="cpu"):
    device = Device(ReferenceBackend(torch.float32))
    device.torch_device = torch.device(on)
    return LogitsProcessors(device, rows)


def processed(logits, allowed=None, **fields):
    return make_processors(on=logits.device).apply(logits[None], {0: context_of(allowed, **fields)})[0]


@pytest.fixture
def logits():
    return torch.randn(8, generator=torch.Generator().manual_seed(0)) * 3


@pytest.mark.parametrize(
    ("fields", "processor"),
    [
        ({"repetition_penalty": 1.7}, transformers.RepetitionPenaltyLogitsProcessor(1.7)),
        ({"logit_bias": ((6, -2.5),)}, transformers.SequenceBiasLogitsProcessor([[[6], -2.5]])),
        ({"min_tokens": 6, "stop_tokens": (7,)}, transformers.MinNewTokensLengthLogitsProcessor(len(PROMPT), 6, 7)),
        ({"min_tokens": 5, "stop_tokens": (7,)}, transformers.MinNewTokensLengthLogitsProcessor(len(PROMPT), 5, 7)),
    ],
)
def test_processed_logits_match_transformers(logits, fields, processor):
    assert torch.equal(processed(logits, **fields), processor(torch.tensor([PROMPT + GENERATED]), logits[None])[0])


def test_frequency_and_presence_count_generated_tokens_only(logits):
    costs = torch.tensor([0, 0, 0, 0.5 + 0.25, 3 * 0.5 + 0.25, 0.5 + 0.25, 0, 0])
    assert torch.equal(processed(logits, frequency_penalty=0.5, presence_penalty=0.25), logits - costs)


@pytest.mark.parametrize(("allowed", "left"), [([2, 6], [2]), ([6], [6]), ([6, 7], [6, 7])])
def test_an_early_stop_is_banned_unless_the_grammar_leaves_nothing_else(logits, allowed, left):
    expected = [logit if token in left else -math.inf for token, logit in enumerate(logits.tolist())]
    assert processed(logits, allowed, min_tokens=6, stop_tokens=(6, 7, 6)).tolist() == expected


def test_the_processors_read_nothing_back_from_the_device_and_upload_without_waiting(logits):
    """The meta device holds no values, so any read from it raises."""
    penalties = {"repetition_penalty": 2, "presence_penalty": 1, "logit_bias": ((6, 1.0),)}
    scores, waits = logits.to("meta"), []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), named=None):
            if function is torch.Tensor.to:
                waits.append(not (named or {}).get("non_blocking"))
            elif any(getattr(each, "is_meta", False) for each in arguments):
                waits.extend(each.is_cpu for each in arguments if isinstance(each, torch.Tensor))
            return function(*arguments, **(named or {}))

    with Watch():
        processed(scores, [2, 6], min_tokens=6, stop_tokens=(7,), **penalties)
    assert waits and not any(waits)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_sampled_frequencies_fit_the_distribution_that_transformers_gives(tiny, backend):
    prompt, num_samples = random_prompt(12), 2000
    fields = {"temperature": 0.8, "min_p": 0.08, "top_k": 14, "top_p": 0.9, "logit_bias": ((5, 4.0),)}
    processors = [
        transformers.SequenceBiasLogitsProcessor([[[5], 4.0]]),
        transformers.TemperatureLogitsWarper(0.8),
        transformers.MinPLogitsWarper(0.08),
        transformers.TopKLogitsWarper(14),
        transformers.TopPLogitsWarper(0.9),
    ]
    scores = transformers.LogitsProcessorList(processors)(torch.tensor([prompt]), oracle_logprobs(tiny, prompt, [0]))
    expected = {token: num_samples * share for token, share in enumerate(scores[0].softmax(-1).tolist()) if share}

    engine, seen = load_model(tiny, dtype="float32", backend=backend).engine, Counter()
    for first in range(0, num_samples, 50):
        replies = run(engine, [sequence(prompt, 1, seed, **fields) for seed in range(first, first + 50)])
        seen.update(token.id for [token] in replies)

    assert seen.keys() == expected.keys()
    freedom = len(expected) - 1
    chi_squared = sum((seen[token] - count) ** 2 / count for token, count in expected.items())
    assert freedom >= 3
    assert chi_squared < freedom + 4.5 * math.sqrt(2 * freedom)


@pytest.mark.parametrize("settings", [{}, {"chunk_tokens": 7}, {"max_sequences": 2}, {"kv_tokens": 112}])
def test_a_prompts_own_logprobs_follow_transformers_even_when_it_is_cached(tiny, settings):
    engine, prompt = load_model(tiny, dtype="float32", **settings).engine, random_prompt(90)
    run(engine, [sequence(prompt, 1)])
    scored = sequence(prompt, 3, prompt_logprobs=True, top_logprobs=2, repetition_penalty=2)
    run(engine, [sequence([1, 2, 3], 60), scored])

    expected = oracle_logprobs(tiny, prompt[:1], prompt[1:])
    assert [token.id for token in scored.prompt_logprobs] == prompt[1:]
    for row, token in zip(expected, scored.prompt_logprobs, strict=True):
        assert token.logprob == pytest.approx(float(row[token.id]), abs=1e-3)
        assert token.top[0][1] == pytest.approx(float(row.max()), abs=1e-3)


def test_draft_tokens_count_as_generated_ones_and_are_not_remembered(logits):
    fields = {"repetition_penalty": 1.7, "frequency_penalty": 0.5, "min_tokens": 5, "stop_tokens": (7,)}
    request = sequence(PROMPT, 99, **fields)
    request.tokens += GENERATED[:2]
    processors = make_processors()
    for drafts in ((6, 0), tuple(GENERATED[2:])):
        [scores] = processors.apply(logits[None], {0: replace(request.logits_context(None), draft_tokens=drafts)})
    assert torch.equal(scores, processed(logits, **fields))


def test_a_step_converts_only_the_new_tokens_and_not_the_biases(logits):
    reads = Counter()

    class Counted(int):
        def __hash__(self):
            reads["biases"] += 1
            return int(self)

    class Token:
        def __index__(self):
            reads["tokens"] += 1
            return 1

        __int__ = __index__

    request = sequence([Token()] * 1000, 99, repetition_penalty=2, presence_penalty=1)
    request = replace(request, sampling=request.sampling.model_copy(update={"logit_bias": ((Counted(6), 1.0),)}))
    processors = make_processors()
    processors.apply(logits[None], {0: request.logits_context(None)})
    assert reads.pop("tokens") >= 1000 and reads.pop("biases")

    request.tokens.append(2)
    processors.apply(logits[None], {0: request.logits_context(None)})
    assert not reads


def by_formula(logits, context):
    """Applies a bias, transformers' repetition penalty and OpenAI's formula, with no state kept."""
    sampling, scores = context.sampling, logits.clone()
    for token, bias in sampling.logit_bias:
        scores[token] += bias
    repetition = transformers.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)
    [scores] = repetition(torch.tensor([context.tokens]), scores[None])
    for token, count in Counter(context.tokens[context.prompt_length :]).items():
        scores[token] -= count * sampling.frequency_penalty + sampling.presence_penalty
    return scores


def test_sequences_that_come_go_and_change_rows_keep_their_own_counts():
    rng, processors = random.Random(0), make_processors(rows=4)
    options = [{"repetition_penalty": 1.5}, {"frequency_penalty": 0.5}, {"logit_bias": ((2, 1.0), (5, -3.0))}]
    options += [{"presence_penalty": 0.25, "repetition_penalty": 0.5}]
    contexts = [context_of(prompt=rng.choices(range(8), k=3), generated=[], **options[n % 4]) for n in range(10)]
    for step in range(60):
        logits = torch.randn(4, 8, generator=torch.Generator().manual_seed(step))
        batch = dict(zip(sorted(rng.sample(range(4), 3)), rng.sample(contexts, 3), strict=True))
        expected = [by_formula(row, batch[index]) if index in batch else row for index, row in enumerate(logits)]
        assert torch.equal(processors.apply(logits, batch), torch.stack(expected))
        for context in batch.values():
            context.tokens += rng.choices(range(8), k=rng.randint(0, 2))


def test_each_row_of_a_batch_gets_its_own_mask_and_ban(logits):
    contexts = {
        0: context_of([6], min_tokens=6, stop_tokens=(6,)),
        2: context_of([1, 7], min_tokens=6, stop_tokens=(7,)),
    }
    scores = make_processors(rows=3).apply(logits.expand(3, -1), contexts)
    assert [row.isfinite().nonzero().flatten().tolist() for row in scores] == [[6], list(range(8)), [1]]
