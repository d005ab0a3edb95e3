"""Whole models through the cuda backend: under Triton's interpreter, or on a GPU."""

from pathlib import Path

import pytest

from tests.support.checkpoints import logprob_errors, random_prompt
from tests.support.engines import load_model, run, sequence
from tests.support.families import FAMILIES, INDEX_TOPK
from tests.support.processes import fetch, serve

pytestmark = [pytest.mark.triton, pytest.mark.gpu]

SMALL = {"device": "cuda", "dtype": "float32", "kv_tokens": 512, "max_sequences": 4, "chunk_tokens": 64}
SMALL |= {"tuning_budget": 10}
SMALLEST = SMALL | {"kv_tokens": 64, "max_sequences": 2, "chunk_tokens": 10, "prefill_queue": 2}
"""The self-test keeps within a node's limits, so these make it short."""


@pytest.mark.parametrize("family", ["llama", *FAMILIES])
def test_a_family_follows_transformers(tiny, family_model, family):
    model = tiny if family == "llama" else family_model(family)
    prompts = [random_prompt(length) for length in (1, 2, INDEX_TOPK + 5)]
    replies = run(load_model(model, **SMALL).engine, [sequence(prompt, 4, top_logprobs=2) for prompt in prompts])
    assert max(max(logprob_errors(model, *pair)) for pair in zip(prompts, replies, strict=True)) < 1e-3


def test_in_bfloat16_a_reply_is_the_same_alone_and_in_a_batch_of_chunks(family_model):
    def engine(chunk_tokens):
        return load_model(
            family_model("qwen3_moe"), **SMALL | {"dtype": "bfloat16", "chunk_tokens": chunk_tokens}
        ).engine

    def requests():
        return [sequence(random_prompt(length), 2, top_logprobs=2) for length in (2, 19)]

    lone = engine(chunk_tokens=32)
    assert run(engine(chunk_tokens=12), requests()) == [run(lone, [request])[0] for request in requests()]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_cluster_transfers_kv_and_warns_that_the_backend_is_untested(family_model, gpus, ranks, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("hooks")))
    if gpus < ranks:
        pytest.skip(f"it needs {ranks} GPUs")
    model = family_model("qwen3_5")
    prompt = random_prompt(20)
    with serve(model, local_prefill_below=0, decode_tp=ranks, **SMALLEST) as cluster:
        assert max(logprob_errors(model, prompt, cluster.complete(prompt, 4))) < 1e-3
        cluster.wait_until_idle()
        assert cluster.total("prompt_tokens_computed", "decode") == 1
        assert "has never run on a GPU" in cluster.process.log
        assert "self-test:" not in cluster.process.log
        claims = fetch(f"{cluster.url}/capabilities")[2]["capabilities"]
        assert (claims["exact"], claims["vendor_matmul"]) == (ranks == 1, False)
