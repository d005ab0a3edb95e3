"""Nodes of one and of two ranks, in each pairing, give the answers of one process."""

import pytest

from tests.support.checkpoints import random_prompt
from tests.support.engines import load_model, run, sequence
from tests.support.processes import fetch, wait_until
from tests.support.traps import rig

pytestmark = pytest.mark.models

PROMPTS = [random_prompt(length) for length in (150, 97, 34, 2)]
REPLY = 12

# Float32 numbers, from the configs: for a token if sharded, for a token if replicated, and for a sequence.
CACHES = {
    "llama": (2 * 2 * 2 * 32, 0, 0),
    "qwen3_moe": (0, 2 * 2 * 1 * 32, 0),  # one KV head
    "deepseek_v32": (0, 2 * (32 + 16 + 32), 0),
    "qwen3_5": (1 * 2 * 2 * 32, 0, 2 * (4 * 16 * 32 + 3 * (2 * 2 * 16 + 4 * 32))),
}


def answer(cluster, prompt, salt):
    return cluster.complete(prompt, REPLY, temperature=0, salt=salt)


def assert_close(replies, expected):
    for reply, right in zip(replies, expected, strict=True):
        assert [token.id for token in reply] == [token.id for token in right]
        assert [token.logprob for token in reply] == pytest.approx([token.logprob for token in right], abs=2e-4)


def hand_over(nodes, family, prefill_tp, decode_tp):
    """Sends all prompts at once. Only their last tokens are computed on the decode node."""
    cluster = nodes.cluster
    salt = f"{prefill_tp} to {decode_tp}"
    assert [node["tp"] for node in cluster.nodes()] == [prefill_tp, decode_tp]
    assert fetch(f"{cluster.url}/capabilities")[2]["exact"] == (prefill_tp == decode_tp)
    cluster.wait_until_idle()
    received = cluster.total("kv_bytes_received")
    computed = cluster.total("prompt_tokens_computed", "decode")

    replies = [each.result() for each in [nodes.in_background(answer, cluster, prompt, salt) for prompt in PROMPTS]]

    sharded, replicated, state = CACHES[family]
    size = 4 * sum((len(prompt) - 1) * (sharded + decode_tp * replicated) + state for prompt in PROMPTS)
    wait_until(lambda: cluster.total("prompt_tokens_computed", "decode") >= computed + len(PROMPTS))
    cluster.wait_until_idle()
    assert cluster.total("prompt_tokens_computed", "decode") == computed + len(PROMPTS)
    assert cluster.total("kv_bytes_received") == received + size
    return replies


@pytest.mark.parametrize("family", CACHES)
def test_every_pairing_of_sizes_matches_one_rank(family, family_model, tiny, tmp_path):
    model = tiny if family == "llama" else family_model(family)
    engine = load_model(model, dtype="float32").engine
    expected = run(engine, [sequence(prompt, REPLY, temperature=0) for prompt in PROMPTS])

    with rig(model, tmp_path, dtype="float32") as nodes:
        nodes.start("decode-two", decode_tp=2, chunk_tokens=23)
        alone = [answer(nodes.cluster, prompt, "alone") for prompt in PROMPTS]
        assert_close(alone, expected)
        wait_until(lambda: nodes.cluster.total("tokens_generated") == REPLY * len(PROMPTS))

        nodes.start("prefill-one")
        assert_close(hand_over(nodes, family, 1, 2), expected)

        nodes.swap("prefill-one", "prefill-two", prefill_tp=2)
        assert hand_over(nodes, family, 2, 2) == alone  # in other chunks, and in a batch

        nodes.swap("decode-two", "decode-one")
        assert_close(hand_over(nodes, family, 2, 1), expected)
