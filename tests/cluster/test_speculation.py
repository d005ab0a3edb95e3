"""Speculation through real processes, against a cluster without it."""

import itertools
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.checkpoints import random_prompt
from tests.support.processes import fetch, paused, scrape, serve, tokens_of, wait_until

pytestmark = pytest.mark.features

FEW_TOKENS = {"logit_bias": {"5": 30, "6": 30}, "temperature": 0}
FLAT = {"temperature": 1.5, "frequency_penalty": 0.01}


def events(cluster, name):
    return sum(node["events"].get(name, 0) for node in cluster.nodes("decode"))


@pytest.fixture(scope="module")
def plain(tiny):
    with serve(tiny, prefill=0, threads=1, kv_tokens=4096) as cluster:
        return [cluster.complete(random_prompt(40), 2500, **options) for options in (FEW_TOKENS, FLAT)]


@pytest.mark.parametrize("speculate", ["ngram", "draft"])
def test_a_reply_that_outlives_its_decode_node_is_the_plain_one(tiny, plain, speculate):
    drafter = {"speculate": speculate} | ({"draft_model": tiny} if speculate == "draft" else {})
    with serve(tiny, decode=2, threads=1, kv_tokens=4096, local_prefill_below=0, **drafter) as cluster:
        claims = fetch(f"{cluster.url}/capabilities")[2]["capabilities"]
        assert claims["speculation"] and claims["exact"]

        with ThreadPoolExecutor(2) as clients:
            replies = clients.map(lambda more: cluster.complete(random_prompt(40), 300, **more), (FEW_TOKENS, FLAT))
            assert list(replies) == [tokens[:300] for tokens in plain]
        wait_until(lambda: events(cluster, "speculation_accepted"))
        cluster.wait_until_idle()

        one, other = (node["pid"] for node in cluster.nodes("decode"))
        chunks = cluster.stream(random_prompt(40), 2500, **FEW_TOKENS)
        first = list(itertools.islice(chunks, 3))
        with paused(one), paused(other):
            [busy] = wait_until(lambda: [node for node in cluster.nodes("decode") if node["requests"]])
            os.kill(busy["pid"], signal.SIGKILL)
        assert tokens_of([*first, *chunks]) == plain[0]
        assert scrape(cluster.url)["pd_failovers_total",] == 1
        cluster.wait_until_idle()
