"""Speculation through real processes, against a cluster without it."""

import functools
import itertools
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.checkpoints import random_prompt
from tests.support.predictors import save_with_predictor
from tests.support.processes import fetch, paused, scrape, serve, tokens_of, wait_until

pytestmark = pytest.mark.features

LONG = 2500
FEW_TOKENS = {"logit_bias": {"5": 30, "6": 30}, "temperature": 0}
FLAT = {"temperature": 1.5, "frequency_penalty": 0.01}


def events(cluster, name):
    return sum(node["events"].get(name, 0) for node in cluster.nodes("decode"))


@functools.cache
def plain_replies(model):
    with serve(model, prefill=0, threads=1, kv_tokens=4096) as cluster:
        lengths = ((LONG, FEW_TOKENS), (300, FLAT))
        return [cluster.complete(random_prompt(40), length, **options) for length, options in lengths]


@pytest.mark.parametrize(
    ("family", "speculate"), [("llama", "ngram"), ("llama", "draft"), ("qwen3_5", "mtp"), ("glm_moe_dsa", "mtp")]
)
def test_a_reply_that_outlives_its_decode_node_is_the_plain_one(tiny, tmp_path, family, speculate):
    model = save_with_predictor(family, tmp_path) if speculate == "mtp" else tiny
    plain, drafter = plain_replies(model), {"speculate": speculate}
    drafter |= {"draft_model": tiny} if speculate == "draft" else {}
    with serve(model, decode=2, threads=1, kv_tokens=4096, local_prefill_below=0, **drafter) as cluster:
        claims = fetch(f"{cluster.url}/capabilities")[2]["capabilities"]
        assert claims["speculation"] and claims["exact"]

        with ThreadPoolExecutor(2) as clients:
            replies = clients.map(lambda more: cluster.complete(random_prompt(40), 300, **more), (FEW_TOKENS, FLAT))
            assert list(replies) == [tokens[:300] for tokens in plain]
        wait_until(lambda: events(cluster, "speculation_accepted"))
        cluster.wait_until_idle()
        assert scrape(cluster.url)["pd_token_gap_seconds_count",] == 2 * 299

        one, other = (node["pid"] for node in cluster.nodes("decode"))
        chunks = cluster.stream(random_prompt(40), LONG, **FEW_TOKENS)
        first = list(itertools.islice(chunks, 3))
        with paused(one), paused(other):
            [busy] = wait_until(lambda: [node for node in cluster.nodes("decode") if node["requests"]])
            os.kill(busy["pid"], signal.SIGKILL)
        assert tokens_of([*first, *chunks]) == plain[0]
        assert scrape(cluster.url)["pd_failovers_total",] == 1
        cluster.wait_until_idle()
