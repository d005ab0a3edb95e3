"""Batch invariance across a cluster: the same tokens and logprobs, bit for bit, whichever way a request goes."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.checkpoints import random_prompt
from tests.support.processes import paused, serve, wait_until

LENGTHS = (1, 2, 15, 16, 17, 18, 32, 33, 130, 256, 257, 258, 300)
OPTIONS = ({"temperature": 0}, {"top_p": 0.8}, {"temperature": 1.5, "top_k": 20})
KV_BYTES_PER_TOKEN = 2 * 2 * 2 * 32 * 2  # layers, K and V, heads, head size, bfloat16
HANDED_OVER = sum(length - 1 for length in LENGTHS)


def answers(cluster, clients):
    def ask(length):
        return cluster.complete(random_prompt(length), 80, seed=length, **OPTIONS[length % 3])

    with ThreadPoolExecutor(clients) as pool:
        found = list(pool.map(ask, LENGTHS))
    cluster.wait_until_idle()
    return found


def counters(cluster):
    """Returns how many tokens the prefill nodes computed, and for how many the KV arrived."""
    return cluster.total("prompt_tokens_computed", "prefill"), cluster.total("kv_bytes_received") / KV_BYTES_PER_TOKEN


@pytest.fixture(scope="module")
def alone(tiny):
    with serve(tiny, prefill=0, threads=1) as cluster:
        found = answers(cluster, clients=1)
        assert cluster.total("prompt_tokens_computed", "decode") == sum(LENGTHS)
        assert [len(tokens) for tokens in found] == [80] * len(LENGTHS)
        return found


@pytest.mark.parametrize(("transport", "chunk_tokens", "threads"), [("shm", 256, 1), ("tcp", 7, 3)])
def test_concurrent_requests_prefilled_remotely_and_then_cached(tiny, alone, transport, chunk_tokens, threads):
    with serve(tiny, transport=transport, chunk_tokens=chunk_tokens, threads=threads, local_prefill_below=0) as cluster:
        assert answers(cluster, clients=16) == alone
        assert counters(cluster) == (HANDED_OVER, HANDED_OVER)
        assert f"over {transport}" in cluster.process.log

        # Whole pages are neither computed nor sent again.
        assert answers(cluster, clients=16) == alone
        again = sum((length - 1) % 16 for length in LENGTHS)
        assert counters(cluster) == (HANDED_OVER + again, HANDED_OVER + again)


def test_two_nodes_in_each_pool_with_too_few_pages(tiny, alone):
    with (
        serve(tiny, prefill=2, decode=2, kv_tokens=384, local_prefill_below=0) as cluster,
        ThreadPoolExecutor() as pool,
    ):
        # The pools fill with leases before anything can finish.
        first, second = (node["pid"] for node in cluster.nodes("prefill"))
        with paused(first), paused(second):
            found = pool.submit(answers, cluster, clients=16)
            wait_until(lambda: cluster.status()["queued"] + cluster.total("requests", "decode") >= len(LENGTHS) - 1)

        assert found.result() == alone
        assert cluster.total("preemptions") > 0
        assert all(node["prompt_tokens_computed"] for node in cluster.nodes("prefill"))
        assert all(node["kv_bytes_received"] for node in cluster.nodes("decode"))
