"""Sparse KV through real processes, with speculation, offloading and compression."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.checkpoints import logprob_errors, random_prompt
from tests.support.processes import fetch, open_request, serve, wait_until

pytestmark = pytest.mark.features


@pytest.fixture(scope="module")
def cluster(tiny, tmp_path_factory):
    offload = {"offload_dir": tmp_path_factory.mktemp("offload"), "offload_host_gib": 0.1, "offload_disk_gib": 0.1}
    small = {"threads": 1, "kv_tokens": 1024, "dtype": "float32", "local_prefill_below": 0, "speculate": "ngram"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PD_OFFLOAD", "true")
        compression = {"compress_above": 700, "compress_model": tiny}
        with serve(tiny, resident_tokens=128, **compression, **offload, **small) as cluster:
            yield cluster


def decode_node(cluster):
    [node] = cluster.nodes("decode")
    return node


def test_the_cluster_and_each_touched_reply_say_so(cluster):
    claims = fetch(f"{cluster.url}/capabilities")[2]["capabilities"]
    assert (claims["bounded_residency"], claims["exact"]) == (True, False)

    def reply(length):
        body = {"prompt": random_prompt(length), "max_tokens": 8, "ignore_eos": True}
        return fetch(f"{cluster.url}/v1/completions", body)[2]

    assert reply(300)["lossy"] == ["bounded_residency"]
    assert "lossy" not in reply(100)


def test_sequences_that_the_pool_could_not_hold_whole_all_end(cluster):
    options = {"logit_bias": {"5": 30, "6": 30}, "temperature": 0}
    with ThreadPoolExecutor(6) as clients:
        replies = clients.map(lambda seed: cluster.complete(random_prompt(120 + 80 * seed), 400, **options), range(6))
        assert [len(reply) for reply in replies] == 6 * [400]
    cluster.wait_until_idle()

    events = decode_node(cluster)["events"]
    assert events["residency_parked"] and events["residency_recalled"]
    assert events["residency_lost"] == events["residency_failures"] == 0


def test_prompts_too_long_for_the_pool_are_compressed_and_then_bounded(cluster):
    def reply(seed):
        body = {"prompt": random_prompt(1400, seed), "max_tokens": 200, "ignore_eos": True, "temperature": 0}
        return fetch(f"{cluster.url}/v1/completions", body | {"logit_bias": {"5": 30, "6": 30}})[2]

    with ThreadPoolExecutor(4) as clients:
        for each in clients.map(reply, "abcd"):
            assert sorted(each["lossy"]) == ["bounded_residency", "prompt_compression"]
            assert (each["usage"]["prompt_tokens"], each["usage"]["completion_tokens"]) == (1400, 200)
    cluster.wait_until_idle()
    assert "speculation_failures" not in decode_node(cluster)["events"]


def test_a_client_that_hangs_up_leaves_no_page_held(cluster):
    cluster.wait_until_idle()
    before = decode_node(cluster)["events"]["residency_parked"]
    with open_request(cluster, prompt=random_prompt(200), max_tokens=800, stream=True) as connection:
        assert connection.getresponse().readline()
        wait_until(lambda: decode_node(cluster)["events"]["residency_parked"] > before)
    cluster.wait_until_idle()


def test_a_prompt_that_repeats_a_lossy_reply_is_prefilled_exactly(tiny, cluster):
    prompt = random_prompt(400)
    prompt += [token.id for token in cluster.complete(prompt, 200)]
    assert max(logprob_errors(tiny, prompt, cluster.complete(prompt, 1))) < 1e-3
