"""Prompt compression through real processes. The last test kills them."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.checkpoints import random_prompt
from tests.support.processes import fetch, tokens_of, wait_until
from tests.support.scorers import scorer_of, shorten
from tests.support.traps import rig

pytestmark = pytest.mark.features

ABOVE, LONG, KEEP = 400, 1200, 0.25
MARK = ["prompt_compression"]


@pytest.fixture(scope="module")
def shortened(tiny):
    scorer = scorer_of(tiny, tiny)
    return lambda prompt: shorten(scorer, prompt, KEEP)


@pytest.fixture(scope="module")
def nodes(tiny, tmp_path_factory, shortened):
    settings = {"compress_above": ABOVE, "compress_keep": KEEP, "compress_model": tiny}
    with rig(tiny, tmp_path_factory.mktemp("traps"), "prefill-0", "prefill-1", "decode", **settings) as made:
        yield made


def complete(cluster, prompt, **fields):
    body = {"prompt": prompt, "max_tokens": 4, "seed": 1, "ignore_eos": True, "logprobs": 0} | fields
    return fetch(f"{cluster.url}/v1/completions", body)[2]


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def scored(cluster):
    return {node["id"]: node["events"].get("compression_prompts", 0) for node in cluster.nodes("prefill")}


def claims(cluster):
    capabilities = fetch(f"{cluster.url}/capabilities")[2]["capabilities"]
    return capabilities["prompt_compression"], capabilities["exact"]


def test_a_reply_is_that_of_the_shortened_prompt_and_shares_no_page_with_it(nodes, shortened):
    cluster, prompt = nodes.cluster, random_prompt(LONG)
    lossy, plain, again = (complete(cluster, each, n=2) for each in (prompt, shortened(prompt), prompt))

    assert lossy["choices"] == plain["choices"] == again["choices"]
    assert (lossy["lossy"], lossy["usage"]["prompt_tokens"], "lossy" in plain) == (MARK, LONG, False)
    assert [cached(lossy), cached(plain), cached(again)] == [0, 0, 256]  # 272 are kept, and the last is computed.
    assert cached(complete(cluster, prompt, cache_salt="another")) == 0
    wait_until(lambda: sum(scored(cluster).values()) == 3)
    assert claims(cluster) == (True, False)


def test_many_streams_at_once_are_each_marked_and_right(nodes, shortened):
    prompts = [random_prompt(ABOVE + 1 + 10 * number, "crowd") for number in range(20)]
    with ThreadPoolExecutor(len(prompts)) as clients:
        streams = list(clients.map(lambda prompt: list(nodes.cluster.stream(prompt, 3)), prompts))

    for prompt, chunks in zip(prompts, streams, strict=True):
        assert [chunk.lossy for chunk in chunks] == [MARK] * 3
        assert tokens_of(chunks) == nodes.cluster.complete(shortened(prompt), 3)


def test_short_and_echoed_prompts_are_not_compressed_and_the_context_counts_every_token(nodes):
    short = complete(nodes.cluster, random_prompt(ABOVE))
    echoed = complete(nodes.cluster, random_prompt(ABOVE + 1), echo=True)
    assert (short["usage"]["prompt_tokens"], len(echoed["choices"][0]["logprobs"]["tokens"])) == (ABOVE, ABOVE + 5)
    assert "lossy" not in short | echoed
    assert complete(nodes.cluster, random_prompt(4093))["error"]["code"] == "context_length_exceeded"


def test_replies_outlive_the_node_that_scores_and_the_node_that_prefills(nodes, shortened):
    cluster, prompts = nodes.cluster, [random_prompt(LONG, seed) for seed in "abcd"]
    expected = [complete(cluster, shortened(prompt))["choices"][0]["logprobs"] for prompt in prompts[:3]]

    trap = nodes.trap("step at 0")  # It holds the thread that would score.
    bystander = nodes.ask()
    victim = nodes.name_of(trap.wait())
    before = sum(scored(cluster).values())
    pair = nodes.in_background(complete, cluster, prompts[:2])
    wait_until(lambda: sum(scored(cluster).values()) == before + 1)
    nodes.kill(victim)
    trap.release()
    bystander.result()

    assert ([choice["logprobs"] for choice in pair.result()["choices"]], pair.result()["lossy"]) == (expected[:2], MARK)

    trap = nodes.trap("step at 128")
    third = nodes.in_background(complete, cluster, prompts[2])
    nodes.kill(nodes.name_of(trap.wait()))
    assert (third.result()["choices"][0]["logprobs"], third.result()["lossy"]) == (expected[2], MARK)

    whole = complete(cluster, prompts[3])
    assert ("lossy" in whole, whole["usage"]["prompt_tokens"], claims(cluster)) == (False, LONG, (False, True))
    cluster.wait_until_idle()
