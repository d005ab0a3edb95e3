"""Llama models in one process: against transformers, and against themselves under every disturbance."""

import json
import statistics

import pytest
from transformers import AutoTokenizer

from pd.backends.cpu.isa import Isa
from pd.models.registry import parse_config
from tests.support.checkpoints import LLAMA3_ROPE, SMOL, STORY, logprob_errors, random_prompt, save_tiny_llama
from tests.support.engines import load_model, run, sequence

KERNELS = {
    "portable-float32": {"kernels": "portable", "dtype": "float32"},
    "portable-bfloat16": {"kernels": "portable", "dtype": "bfloat16"},
    "avx512-bfloat16": {"kernels": "avx512bf16", "dtype": "bfloat16"},
    "int8": {"quantize": "int8"},
}


@pytest.fixture(autouse=True)
def any_host_may_run_avx512(monkeypatch):
    monkeypatch.setattr("pd.worker.worker.best_isa", lambda: Isa.AVX512_BF16)


def errors(model, prompts, **settings):
    engine = load_model(model, **settings).engine
    replies = run(engine, [sequence(prompt, 12, top_logprobs=3) for prompt in prompts])
    return [error for pair in zip(prompts, replies, strict=True) for error in logprob_errors(model, *pair)]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_sharded_llama_3_follows_transformers(tiny, backend):
    assert len(list(tiny.glob("*.safetensors"))) > 1
    prompts = [random_prompt(length) for length in (1, 17, 300, 1500)]
    assert max(errors(tiny, prompts, dtype="float32", backend=backend)) < 1e-3


def test_a_tied_model_with_plain_rope_in_one_file_follows_transformers(tmp_path):
    changes = {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "default", "rope_theta": 1000.0}}
    save_tiny_llama(tmp_path, shard_size="1GB", num_key_value_heads=6, head_dim=16, **changes)
    assert max(errors(tmp_path, [random_prompt(100)], dtype="float32")) < 1e-3


def test_the_older_spelling_of_a_config_means_the_same(tiny):
    fields = json.loads((tiny / "config.json").read_text())
    scaling = {name: value for name, value in LLAMA3_ROPE.items() if name != "rope_theta"}
    older = {name: value for name, value in fields.items() if name not in ("rope_parameters", "dtype")}
    older |= {"rope_theta": 500, "rope_scaling": scaling, "torch_dtype": "bfloat16"}
    assert parse_config(older) == parse_config(fields)


@pytest.mark.parametrize("spell", [float, str])
def test_the_head_size_follows_from_numbers_however_they_are_spelled(tiny, spell):
    fields = json.loads((tiny / "config.json").read_text()) | {"head_dim": None}
    assert parse_config(fields | {"hidden_size": spell(96), "num_attention_heads": spell(6)}).head_dim == 16


@pytest.mark.parametrize("kernels", ["portable", "avx512bf16"])
def test_smollm2_in_bfloat16_stays_near_float32(kernels):
    story = AutoTokenizer.from_pretrained(SMOL).encode(STORY)
    prompts = [story[index * 20 :][:length] for index, length in enumerate((1, 15, 16, 17, 33, 64, 257))]
    found = errors(SMOL, prompts, dtype="bfloat16", kernels=kernels, threads=2)
    assert max(found) < 0.25
    assert statistics.mean(found) < 0.025


@pytest.mark.parametrize("kernels", KERNELS.values(), ids=KERNELS)
def test_replies_are_invariant_to_batch_chunk_threads_cache_and_preemption(tiny, kernels):
    options = [{"temperature": 0}, {"top_p": 0.8}, {"temperature": 1.5, "top_k": 20}]
    lengths = (1, 2, 15, 16, 17, 63, 64, 65, 130, 259)

    def requests():
        return [
            sequence(random_prompt(length), 40, seed=length, top_logprobs=5, **options[length % 3])
            for length in lengths
        ]

    def engine(**settings):
        return load_model(tiny, **kernels, **settings).engine

    lone = engine()
    alone = [run(lone, [request])[0] for request in requests()]
    assert lone.stats().prompt_tokens_computed == sum(lengths)

    assert run(lone, requests()) == alone
    assert lone.stats().prompt_tokens_computed - sum(lengths) == sum((length - 1) % 16 + 1 for length in lengths)

    for chunk_tokens, threads in [(1, 1), (7, 2), (64, 3), (1000, 5)]:
        assert run(engine(chunk_tokens=chunk_tokens, threads=threads), requests()) == alone

    cramped = engine(kv_tokens=304)
    assert run(cramped, requests()) == alone
    assert cramped.stats().preemptions > 0

    resumed = requests()
    for request, tokens in zip(resumed, alone, strict=True):
        request.tokens += [token.id for token in tokens[:25]]
    assert run(engine(), resumed) == [tokens[25:] for tokens in alone]
