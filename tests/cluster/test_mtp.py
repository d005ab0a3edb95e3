"""The multi-token-prediction layer through real processes."""

import json
import os
from pathlib import Path

import pytest

from tests.support import drafts
from tests.support.checkpoints import random_prompt
from tests.support.engines import load_model, run, sequence
from tests.support.families import INDEX_TOPK
from tests.support.mtp import MTPOracle, save_with_mtp
from tests.support.processes import node, router, wait_until

pytestmark = pytest.mark.models

PROMPT, REPLY, SEED = random_prompt(INDEX_TOPK + 5), 24, 3


@pytest.mark.parametrize(("family", "ranks"), [("glm_moe_dsa", 1), ("qwen3_5_moe_text", 2)])
def test_a_decode_node_drafts_from_the_mtp_kv_that_a_prefill_node_made(tmp_path, family, ranks):
    model, drafts_file = save_with_mtp(family, tmp_path / "model"), tmp_path / "drafts"
    [plain] = run(load_model(model, dtype="float32").engine, [sequence(PROMPT, REPLY, SEED)])

    paths = Path(drafts.__file__).parent, Path(__file__).parents[2]
    variables = os.environ | {"DRAFTS_FILE": str(drafts_file), "PYTHONPATH": os.pathsep.join(map(str, paths))}
    settings = {"speculate": "mtp", "draft_tokens": 8, "dtype": "float32", "chunk_tokens": 32}
    settings |= {"prefill_tp": ranks, "decode_tp": ranks}
    with (
        router(model, local_prefill_below=0) as cluster,
        node("prefill", model, cluster.control, **settings),
        node("decode", model, cluster.control, variables, **settings),
    ):
        wait_until(lambda: len(cluster.nodes()) == 2, 240)
        reply = cluster.complete(PROMPT, REPLY, seed=SEED)
        cluster.wait_until_idle()
        wait_until(lambda: cluster.total("tokens_generated") == REPLY)
        assert cluster.total("prompt_tokens_computed", "decode") == 1

    assert [token.id for token in reply] == [token.id for token in plain]
    expected = [token.logprob for token in plain]
    assert [token.logprob for token in reply] == (expected if ranks == 1 else pytest.approx(expected, abs=2e-4))

    oracle, answers = MTPOracle(family, model), [json.loads(line) for line in drafts_file.read_text().splitlines()]
    for answer in answers:
        oracle.check(*answer)
    assert {len(path) for _, path, _ in answers} >= {0, 1, 2}
    assert sum(not path for _, path, _ in answers) < REPLY - 4  # So some steps gave several tokens.


def test_a_node_without_the_layer_cannot_join_one_that_has_it(tmp_path):
    model = save_with_mtp("deepseek_v3", tmp_path)
    with router(model) as cluster, node("decode", model, cluster.control, speculate="mtp"):
        wait_until(cluster.nodes, 240)
        with node("prefill", model, cluster.control) as other:
            other.expect(r"its cache is latents in \w+ and rotary keys in \w+, and .* and mtp latents in")
