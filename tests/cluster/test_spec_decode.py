"""Speculation through real processes, against a cluster without it."""

import functools
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.checkpoints import random_prompt
from tests.support.mtp import save_with_mtp
from tests.support.processes import fetch, scrape, serve
from tests.support.traps import Trap, trap_environment

pytestmark = pytest.mark.features

PROMPT, REPLY = random_prompt(40), 400
SAMPLINGS = {
    "greedy": {"temperature": 0},
    "two tokens": {"temperature": 0, "logit_bias": {"5": 30, "6": 30}},
    "flat": {"temperature": 1.5, "frequency_penalty": 0.01},
}
PREDICTABLE = {"ngram": "two tokens", "draft": "greedy", "mtp": "greedy"}
"""N-gram lookup needs a reply that repeats itself, and a model needs one without a logit bias."""


def ask(cluster, sampling):
    return cluster.complete(PROMPT, REPLY, **SAMPLINGS[sampling])


def accepted(node):
    return scrape(node["url"]).get(("pd_node_events_total", "speculation_accepted", "decode"), 0)


@functools.cache
def plain_replies(model):
    with serve(model, prefill=0, threads=1, kv_tokens=4096) as cluster:
        return {sampling: ask(cluster, sampling) for sampling in SAMPLINGS}


@pytest.mark.parametrize(
    ("family", "speculate"), [("llama", "ngram"), ("llama", "draft"), ("qwen3_5", "mtp"), ("glm_moe_dsa", "mtp")]
)
def test_a_reply_that_outlives_its_decode_node_is_the_non_speculative_one(tiny, tmp_path, family, speculate):
    model = save_with_mtp(family, tmp_path / "model") if speculate == "mtp" else tiny
    plain = plain_replies(model)

    settings = {"decode": 2, "threads": 1, "kv_tokens": 4096, "local_prefill_below": 0, "speculate": speculate}
    settings |= {"draft_model": tiny} if speculate == "draft" else {}
    (tmp_path / "free drafting").touch()
    with (
        serve(model, options={"env": trap_environment(tmp_path)}, **settings) as cluster,
        ThreadPoolExecutor(3) as clients,
    ):
        claims = fetch(f"{cluster.url}/capabilities")[2]["capabilities"]
        assert claims["speculation"] and claims["exact"]

        assert list(clients.map(functools.partial(ask, cluster), plain)) == list(plain.values())
        cluster.wait_until_idle()
        assert scrape(cluster.url)["pd_token_gap_seconds_count",] == len(plain) * (REPLY - 1)

        nodes = {node["pid"]: node for node in cluster.nodes("decode")}
        before = {pid: accepted(node) for pid, node in nodes.items()}
        assert sum(before.values()) > 0

        trap = Trap(tmp_path, "step in the 200s")
        reply = clients.submit(ask, cluster, PREDICTABLE[speculate])
        victim = trap.wait()
        assert accepted(nodes.pop(victim)) > before[victim]
        os.kill(victim, signal.SIGKILL)

        assert reply.result() == plain[PREDICTABLE[speculate]]
        assert scrape(cluster.url)["pd_failovers_total",] == 1
        [heir] = nodes
        assert accepted(nodes[heir]) > before[heir]
        cluster.wait_until_idle()
