"""How a host's cores and memory are divided among its nodes."""

import pytest

from pd.config.settings import NodeSettings
from pd.errors import StartupError
from pd.models.registry import parse_config
from pd.worker.memory_plan import RankCounts, plan_node, plan_nodes, plan_this_node

MIB, GIB = 2**20, 2**30
SMOLLM2_135M = parse_config(
    {
        "model_type": "llama",
        "vocab_size": 49_152,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
    }
)
TOKEN_BYTES = 30 * 2 * 3 * 64 * 2
WEIGHT_BYTES = 134_515_008 * 2
PADDING_TOKENS = 16  # the spare page


def test_nodes_share_the_cores_and_half_of_the_spare_memory():
    plan = plan_node(NodeSettings(), SMOLLM2_135M, nodes=4, cores=9, memory=8 * GIB)
    spare = 8 * GIB - WEIGHT_BYTES - 4 * 500 * MIB
    assert plan.threads == 2
    assert plan.kv_tokens == pytest.approx(spare / 2 / 4 / TOKEN_BYTES - PADDING_TOKENS, abs=16)


def test_a_nodes_ranks_split_its_cores_and_its_pool_and_each_is_a_process():
    whole, third = plan_nodes(NodeSettings(), SMOLLM2_135M, [RankCounts(), RankCounts(3, 3)], cores=12, memory=8 * GIB)
    spare = 8 * GIB - 2 * WEIGHT_BYTES - 4 * 500 * MIB
    assert (whole.threads, third.threads) == (6, 2)
    assert whole.kv_tokens == third.kv_tokens == pytest.approx(spare / 2 / 2 / TOKEN_BYTES - PADDING_TOKENS, abs=16)
    assert 3 * third.pool_bytes == whole.pool_bytes


def test_a_host_needs_memory_only_for_its_own_ranks():
    plan = plan_this_node(NodeSettings(), SMOLLM2_135M, cores=4, memory=2 * GIB, counts=RankCounts(3, 1))
    spare = 2 * GIB - WEIGHT_BYTES / 3 - 500 * MIB
    assert plan.threads == 4
    assert plan.kv_tokens == pytest.approx(spare / 2 / (TOKEN_BYTES / 3), abs=32)


def test_a_pool_is_no_larger_than_its_sequences_can_fill():
    assert plan_node(NodeSettings(max_sequences=2), SMOLLM2_135M, 1, 1, memory=1000 * GIB).kv_tokens == 2 * 8192


@pytest.mark.parametrize(
    ("settings", "remedy"), [({}, "smaller model or fewer nodes"), ({"kv_tokens": 10**6}, "lower --kv-tokens")]
)
def test_too_little_memory_is_named_with_its_remedy(settings, remedy):
    with pytest.raises(StartupError, match=f"too little memory: .* GiB is free.*{remedy}"):
        plan_node(NodeSettings(**settings), SMOLLM2_135M, 2, 2, memory=(2 if settings else 1) * GIB)


def test_each_nodes_host_tier_must_fit_beside_the_pools():
    settings = NodeSettings(kv_tokens=1024, offload=True, offload_host_gib=3)
    assert plan_node(settings, SMOLLM2_135M, 2, 2, memory=8 * GIB).kv_tokens == 1024
    with pytest.raises(StartupError, match=r"--offload takes 6\.00 GiB; lower --offload-host-gib"):
        plan_node(settings, SMOLLM2_135M, 2, 2, memory=7 * GIB)


def test_a_node_can_start_again_beside_siblings_whose_pools_are_full():
    plan = plan_this_node(NodeSettings(kv_tokens=40_000, host_nodes=4), SMOLLM2_135M, cores=8, memory=2 * GIB)
    assert (plan.kv_tokens, plan.threads) == (40_000, 2)
