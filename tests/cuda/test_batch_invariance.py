"""Batch invariance on a real GPU, in bfloat16: across graphs and eager steps, chunks, prefix caching and preemption."""

import pytest

from tests.support.checkpoints import logprob_errors, random_prompt
from tests.support.engines import load_model, run, sequence
from tests.support.families import FAMILIES
from tests.support.processes import fetch, serve

pytestmark = pytest.mark.gpu

GPU = {"device": "cuda", "tuning_budget": 10}


def requests():
    options = [{"temperature": 0}, {"top_p": 0.8, "frequency_penalty": 1}, {"top_k": 20}]
    lengths = (1, 2, 16, 17, 65, 130, 700, 2500)
    return [sequence(random_prompt(length), 40, length, top_logprobs=3, **options[length % 3]) for length in lengths]


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_reply_is_the_same_alone_in_a_batch_and_after_preemption(family_model, family, kv_cache_dtype):
    def engine(**settings):
        return load_model(family_model(family), kv_cache_dtype=kv_cache_dtype, **GPU, **settings).engine

    lone = engine(chunk_tokens=2048)
    alone = [run(lone, [request])[0] for request in requests()]
    assert run(lone, requests()) == alone
    assert run(engine(chunk_tokens=7, kv_tokens=2560), requests()) == alone


def test_a_pool_sizes_itself_and_the_vendors_matmul_is_reported(tiny):
    with serve(tiny, dtype="float32", matmul="vendor", local_prefill_below=0, **GPU) as cluster:
        prompt = random_prompt(300)
        assert max(logprob_errors(tiny, prompt, cluster.complete(prompt))) < 1e-3
        claims = fetch(f"{cluster.url}/capabilities")[2]["capabilities"]
        assert (claims["exact"], claims["vendor_matmul"]) == (False, True)
        assert "over ipc" in cluster.process.log
