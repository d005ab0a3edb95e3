"""`pd bench` against a real cluster, whose own counters are the check."""

import json

import pytest

from pd.bench.command import main
from tests.support.processes import serve, wait_until


@pytest.fixture(scope="module")
def cluster(tiny):
    with serve(tiny, kv_tokens=8192) as cluster:
        yield cluster


@pytest.fixture
def bench(cluster, tmp_path):
    def bench(flags):
        main([cluster.url, "--output", str(tmp_path / "out.json"), *flags.split()])
        [server] = json.loads((tmp_path / "out.json").read_text())["servers"]
        return server["trials"]

    return bench


def column(trial, name):
    return [request[name] for request in trial["requests"]]


def test_lengths_are_exact_and_no_round_finds_another_in_the_cache(bench):
    first, second = bench("--requests 4 --prompt-tokens 100 --output-tokens 20 --rate 50 --rounds 2")
    for trial in (first, second):
        assert column(trial, "status") == ["ok"] * 4
        assert column(trial, "prompt_tokens") == [100] * 4
        assert column(trial, "output_tokens") == [20] * 4
        assert column(trial, "cached_tokens") == [0] * 4


def test_a_traces_shared_blocks_are_found_in_the_cache(bench, tmp_path):
    requests = [{"timestamp": 0, "input_length": 600, "output_length": 4, "hash_ids": [0, last]} for last in (1, 2)]
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, requests)))
    [trial] = bench(f"--trace {tmp_path / 'trace.jsonl'} --concurrency 1")
    assert column(trial, "cached_tokens") == [0, 512]


def test_a_chats_second_turn_finds_the_first_in_the_cache(bench):
    [trial] = bench("--requests 2 --turns 2 --prefix-tokens 40 --prompt-tokens 20 --output-tokens 5")
    assert column(trial, "status") == ["ok", "ok"]
    assert column(trial, "cached_tokens")[1] > column(trial, "prompt_tokens")[0] / 2


def test_a_trial_that_stops_early_leaves_the_cluster_idle(bench, cluster):
    before = cluster.total("tokens_generated")
    [trial] = bench("--requests 20 --output-tokens 3000 --goodput --rate 10 --max-trials 1 --ttft-ms 0.001")
    assert (trial["outcome"], trial["aftermath"]) == ("stopped", "quiet")
    cluster.wait_until_idle()
    assert wait_until(lambda: cluster.total("tokens_generated") - before) < 20 * 3000
