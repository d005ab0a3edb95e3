"""The checkpoint's MTP layer as the drafter."""

import functools
import shutil

import pytest

from pd.config.loading import load_settings
from pd.config.settings import EngineSettings
from pd.errors import StartupError
from pd.models.registry import parse_config
from pd.spec_decode.drafters.mtp import MTPDrafter
from pd.worker.memory_plan import plan_node
from tests.pd.node.features.test_kv_offload import reply
from tests.pd.spec_decode.test_families import check_same_bits, drafting_is_free  # noqa: F401
from tests.support.checkpoints import random_prompt
from tests.support.drafts import recording
from tests.support.engines import load_model, run, sequence
from tests.support.families import INDEX_TOPK, edit_config
from tests.support.mtp import DONORS, MTPOracle, save_with_mtp
from tests.support.prices import make_restoring_free
from tests.support.published import PUBLISHED
from tests.support.queued import QueuedDevice

pytestmark = pytest.mark.models


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return functools.cache(lambda family: save_with_mtp(family, tmp_path_factory.mktemp(family)))


@pytest.fixture
def answers(monkeypatch):
    """Collects all that the drafter proposes, and has it expand unlikely nodes too."""
    said = []
    monkeypatch.setattr(MTPDrafter, "propose", recording(said.append))
    monkeypatch.setattr("pd.spec_decode.tree.MIN_PATH_PROB", 0)
    return said


@pytest.mark.parametrize("family", DONORS)
def test_each_family_gives_the_same_bits(model_of, family):
    check_same_bits(model_of(family), {"speculate": "mtp"})


@pytest.mark.parametrize(
    ("family", "way"), [*((family, "cpu") for family in DONORS), ("qwen3_5", "reference"), ("glm_moe_dsa", "padded")]
)
def test_the_drafts_at_every_node_are_the_oracles(model_of, answers, monkeypatch, family, way):
    """Later steps read what earlier ones left in the layer's cache: chunks of prompts, and accepted branches."""
    if way == "padded":
        monkeypatch.setattr("pd.worker.worker.Device", QueuedDevice)
    settings = {"backend": "reference" if way == "reference" else "cpu", "chunk_tokens": 30, "shared_chunk_tokens": 30}
    engine = load_model(model_of(family), speculate="mtp", dtype="float32", draft_tokens=12, **settings).engine
    scored = sequence(random_prompt(6), 18, temperature=0, prompt_logprobs=True)
    run(engine, [scored, sequence(random_prompt(INDEX_TOPK), 14, temperature=200)])

    oracle = MTPOracle(family, model_of(family))
    for answer in answers:
        oracle.check(*answer)
    assert {len(path) for _, path, _ in answers} >= {0, 1, 2}
    assert engine.stats().events["speculation_accepted"] > 3
    assert "speculation_failures" not in engine.stats().events


def test_a_prefix_that_was_offloaded_brings_the_layers_kv_along(model_of, answers, monkeypatch):
    make_restoring_free(monkeypatch.setattr)
    offload = {"kv_tokens": 256, "offload": True, "offload_host_gib": 0.1, "offload_disk_gib": 0}
    parts = load_model(model_of("deepseek_v3"), speculate="mtp", dtype="float32", **offload)
    for seed in range(8):
        reply(parts, random_prompt(50, seed))
    answers.clear()
    _, computed = reply(parts, [*random_prompt(50), 7, 8])

    assert computed == 52 - 48 and parts.engine.stats().events["offload_restored_host"] == 3 and answers
    oracle = MTPOracle("deepseek_v3", model_of("deepseek_v3"))
    for answer in answers:
        oracle.check(*answer)


@pytest.mark.parametrize(
    ("name", "parameters", "token_bytes"),
    [
        ("Qwen3.5-0.8B", 20_452_864, 2 * 1024),
        ("Qwen3.5-35B-A3B", 844_640_768, 2 * 1024),
        ("GLM-5.2", 9_952_920_576, 1408),
    ],
)
def test_sizing_counts_the_layer_as_large_as_it_is_published(name, parameters, token_bytes):
    config = parse_config(PUBLISHED[name].fields | {"num_nextn_predict_layers": 1})
    without_mtp = config.count_weights().parameters
    assert config.count_weights(with_mtp=True).parameters - without_mtp == parameters

    def size(speculate, memory):
        settings = load_settings(EngineSettings, {"model": name, "speculate": speculate, "kv_tokens": 256})
        return plan_node(settings, config, nodes=1, cores=1, memory=memory)

    assert size("mtp", 2**50).layout.page_bytes - size("none", 2**50).layout.page_bytes == 16 * token_bytes
    with pytest.raises(StartupError, match=f"weights {2 * (without_mtp + parameters) / 2**30:,.2f} GiB"):
        size("mtp", 0)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen3", {}, "needs a checkpoint with a multi-token-prediction layer, and pd knows of none for qwen3"),
        ("deepseek_v3", {"num_nextn_predict_layers": 0}, "config.json counts none"),
        ("deepseek_v3", {"num_nextn_predict_layers": 1}, "layer, and this one has no tensor model.layers.2.eh_proj"),
        ("qwen3_5", {}, "layer, and this one has no tensor mtp.fc.weight"),
        ("qwen3_5", {"mtp_use_dedicated_embeddings": True}, "mtp_use_dedicated_embeddings, which is not built"),
    ],
)
def test_a_checkpoint_without_the_layer_is_refused(family_model, tmp_path, family, changes, message):
    edit_config(model := shutil.copytree(family_model(family), tmp_path / "model"), **changes)
    with pytest.raises(StartupError, match=message):
        load_model(model, speculate="mtp")
