"""A small pool: clients that hang up, wait, or are too many."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.checkpoints import random_prompt
from tests.support.processes import fetch, open_request, paused, serve, wait_until

POOL = 1024
MAX_QUEUE = 12


@pytest.fixture(scope="module")
def small(tiny):
    with serve(tiny, kv_tokens=POOL, local_prefill_below=0, max_queue=MAX_QUEUE, queue_timeout=120) as cluster:
        yield cluster


@pytest.fixture
def cluster(small):
    yield small
    small.wait_until_idle()
    assert len(small.complete(random_prompt(40))) == 8
    small.wait_until_idle()


@contextlib.contextmanager
def full_pool(cluster, seed, **body):
    """One request holds every page, and waits for a prefill node that does not run."""
    with (
        paused(cluster.nodes("prefill")[0]["pid"]),
        open_request(cluster, prompt=random_prompt(POOL - 1, seed), max_tokens=1, **body) as connection,
    ):
        wait_until(lambda: cluster.total("pages_held", "decode") == POOL // 16)
        yield
        connection.close()
        wait_until(lambda: cluster.total("pages_held", "decode") < POOL // 16)


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_in_the_queue_or_before_the_prefill_frees_everything(cluster, stream):
    generated = cluster.total("tokens_generated")
    with full_pool(cluster, seed=stream, stream=stream):
        with open_request(cluster, prompt=[1, 2, 3], stream=stream):
            wait_until(lambda: cluster.status()["queued"] == 1)
        wait_until(lambda: cluster.status()["queued"] == 0)
    cluster.wait_until_idle()
    assert cluster.total("tokens_generated") == generated


def test_a_full_queue_gets_a_429_and_those_in_it_are_served(cluster):
    with contextlib.ExitStack() as stack:
        with full_pool(cluster, seed=2):
            waiting = [stack.enter_context(open_request(cluster, prompt=[1, 2, 3])) for _ in range(MAX_QUEUE)]
            wait_until(lambda: cluster.status()["queued"] == MAX_QUEUE)
            status, headers, reply = fetch(f"{cluster.url}/v1/completions", {"prompt": "a", "stream": True})
            assert (status, headers["Retry-After"], reply["error"]["code"]) == (429, "1", "pool_full")
        assert [connection.getresponse().status for connection in waiting] == [200] * MAX_QUEUE


def test_overload_with_max_tokens_unset_serves_everyone_to_the_pools_end(cluster):
    def ask(index):
        body = {"messages": [{"role": "user", "content": f"{index} " * 30}], "ignore_eos": True}
        status, _, reply = fetch(f"{cluster.url}/v1/chat/completions", body)
        return status, reply["usage"]["total_tokens"]

    with ThreadPoolExecutor(MAX_QUEUE) as pool:
        assert list(pool.map(ask, range(MAX_QUEUE))) == [(200, POOL)] * MAX_QUEUE
    assert cluster.total("preemptions") > 0
