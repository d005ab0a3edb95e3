"""Each family in one process: against transformers, and against itself under every disturbance."""

import shutil

import pytest
import torch

from pd.errors import StartupError
from tests.support.checkpoints import logprob_errors, random_prompt
from tests.support.engines import load_model, run, sequence
from tests.support.families import FAMILIES, INDEX_TOPK, edit_config, read_tensors, save_family, to_fp8, write_tensors

pytestmark = pytest.mark.models

VARIANTS = {
    "MLA without a query rank": ("deepseek_v3", {"q_lora_rank": None, "n_shared_experts": 2}),
    "a narrow rotary key in halves": ("deepseek_v3", {"qk_rope_head_dim": 8, "rope_interleave": False}),
    "weights of experts as they are": ("qwen3_moe", {"norm_topk_prob": False, "decoder_sparse_step": 2}),
    "indexers by frequency": ("glm_moe_dsa", {"indexer_types": None, "index_topk_freq": 2}),
    "fused experts beside vision": ("qwen3_5_moe", {"like": "qwen3_5_moe_text", "fused": True}),
    "tied text alone": ("qwen3_5_text", {"like": "qwen3_5", "tie_word_embeddings": True}),
}


def largest_error(model, lengths, oracle=None, **settings):
    prompts = [random_prompt(length) for length in lengths]
    replies = run(
        load_model(model, dtype="float32", **settings).engine, [sequence(p, 8, top_logprobs=3) for p in prompts]
    )
    return max(max(logprob_errors(oracle or model, *pair)) for pair in zip(prompts, replies, strict=True))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_follows_transformers(family_model, family, backend):
    assert largest_error(family_model(family), (1, 17, INDEX_TOPK - 3, 300), backend=backend, chunk_tokens=100) < 1e-3


@pytest.mark.parametrize(("model_type", "changes"), VARIANTS.values(), ids=VARIANTS)
def test_a_variant_follows_transformers(tmp_path, model_type, changes):
    assert largest_error(save_family(model_type, tmp_path, **changes), [130]) < 1e-3


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("deepseek_v32", {"index_topk": INDEX_TOPK + 1}),
        ("deepseek_v32", {"indexer_rope_interleave": True}),
        ("glm_moe_dsa", {"indexer_rope_interleave": False}),
        ("deepseek_v3", {"rope_interleave": False}),
        ("deepseek_v3", {"topk_group": 3}),
        ("qwen2", {"rope_parameters": {"rope_theta": 500.0}}),
    ],
    ids=str,
)
def test_a_wrong_mask_rotation_or_routing_would_show(family_model, tmp_path, family, changes):
    wrong = shutil.copytree(family_model(family), tmp_path / "wrong")
    edit_config(wrong, **changes)
    assert largest_error(wrong, [300], oracle=family_model(family)) > 1e-2


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in FAMILIES),
        *((family, {"kv_cache_dtype": "fp8", "quantize": "int8"}) for family in ("qwen3_5", "glm_moe_dsa")),
    ],
    ids=str,
)
def test_replies_are_invariant_to_batch_chunk_threads_cache_and_preemption(family_model, family, settings):
    lengths = (1, 2, 16, 17, 65, 130, 200)

    def requests():
        return [sequence(random_prompt(length), 40, seed=length, top_logprobs=3) for length in lengths]

    def engine(**more):
        return load_model(family_model(family), **settings | {"kv_tokens": 32_768} | more).engine

    lone = engine()
    alone = [run(lone, [request])[0] for request in requests()]
    assert run(lone, requests()) == alone
    assert lone.stats().prompt_tokens_computed - sum(lengths) == sum((length - 1) % 16 + 1 for length in lengths)

    for chunk_tokens, threads in [(1, 1), (7, 3)]:
        assert run(engine(chunk_tokens=chunk_tokens, threads=threads), requests()) == alone

    cramped = engine(kv_tokens=256)
    assert run(cramped, requests()) == alone
    assert cramped.stats().preemptions > 0

    resumed = requests()
    for request, tokens in zip(resumed, alone, strict=True):
        request.tokens += [token.id for token in tokens[:25]]
    assert run(engine(), resumed) == [tokens[25:] for tokens in alone]


@pytest.mark.parametrize(("family", "fused"), [("deepseek_v32", False), ("qwen3_5_moe_text", True)])
def test_block_scaled_fp8_weights_mean_their_values_times_their_scales(tmp_path, family, fused):
    plain = save_family(family, tmp_path / "plain", fused=fused)
    scaled = shutil.copytree(plain, tmp_path / "scaled")
    for directory, tensors in zip((scaled, plain), to_fp8(read_tensors(plain), 24, 40), strict=True):
        write_tensors(directory, tensors)

    with pytest.raises(StartupError, match=r"is F8_E4M3, and config.json has no quantization_config"):
        load_model(scaled)
    edit_config(scaled, quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})
    with pytest.raises(StartupError, match=r"_scale_inv is \[.*and config.json implies"):
        load_model(scaled)
    edit_config(scaled, quantization_config={"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [24, 40]})
    assert largest_error(scaled, [100], oracle=plain) < 1e-3


def test_a_distinct_lm_head_is_used_although_the_config_ties_it(family_model, tmp_path):
    model = shutil.copytree(family_model("qwen3"), tmp_path / "model")
    edit_config(model, tie_word_embeddings=True)
    assert largest_error(model, [20]) < 1e-3


def test_yarns_original_context_counts_outside_the_rope_parameters_too(family_model, tmp_path):
    model = shutil.copytree(family_model("qwen2"), tmp_path / "model")
    edit_config(model, original_max_position_embeddings=64)
    assert largest_error(model, [100]) < 1e-3 < largest_error(model, [100], oracle=family_model("qwen2"))


def test_mtp_layers_are_ignored_if_the_config_names_them(family_model, tmp_path):
    model = shutil.copytree(family_model("deepseek_v32"), tmp_path / "model")
    write_tensors(
        model, read_tensors(model) | {"model.layers.2.eh_proj.weight": torch.ones(4), "mtp.fc": torch.ones(4)}
    )
    with pytest.raises(StartupError, match=r"has the tensor model.layers.2.eh_proj.weight"):
        load_model(model)
    edit_config(model, num_nextn_predict_layers=1)
    assert largest_error(model, [20], oracle=family_model("deepseek_v32")) < 1e-3


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        (
            "glm_moe_dsa",
            {"indexer_types": ["full", *3 * ["shared"]]},
            "has the tensor model.layers.2.self_attn.indexer",
        ),
        ("glm_moe_dsa", {"indexer_types": 4 * ["full"]}, "no tensor model.layers.1.self_attn.indexer"),
        ("glm_moe_dsa", {"indexer_types": 4 * ["shared"]}, "the first layer shares an indexer"),
        ("glm_moe_dsa", {"indexer_types": ["full"]}, "indexer_types has 1 entries for 4 layers"),
        ("deepseek_v32", {"model_type": "deepseek_v3"}, "has the tensor model.layers.0.self_attn.indexer"),
        ("deepseek_v32", {"rope_interleave": False}, "rope_interleave = False is not supported"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func = 'softmax' is not supported"),
        ("deepseek_v3", {"topk_method": "greedy"}, "topk_method = 'greedy' is not supported"),
        ("deepseek_v3", {"n_group": 5}, "12 experts do not make 5 groups"),
        ("deepseek_v3", {"num_experts_per_tok": 7}, "cannot pick 7 experts from 2 of 4 groups of 3"),
        ("qwen2", {"model_type": "llama"}, "has the tensor model.layers.0.self_attn.k_proj.bias"),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window = True is not supported"),
        ("qwen2", {"layer_types": 2 * ["sliding_attention"]}, "layer_types.0 = 'sliding_attention' is not supported"),
        ("qwen3", {"rope_scaling": {"type": "yarn", "factor": 4}}, "yarn RoPE scaling lacks original_max"),
        ("qwen3", {"rope_scaling": {"attn_factor": 0.9}}, "attn_factor = 0.9 is not supported"),
        ("qwen3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5 is not supported"),
        ("qwen3", {"quantization_config": {"quant_method": "fp8"}}, "lacks quantization_config.weight_block_size"),
        ("qwen3_5_moe_text", {"attn_output_gate": False}, "attn_output_gate = False is not supported"),
        ("qwen3_5_moe_text", {"layer_types": 3 * ["linear_attention"]}, "no layer has full attention"),
        ("qwen3_5_moe_text", {"linear_conv_kernel_dim": 3}, r"conv1d.weight is \[192, 1, 4\]"),
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused_by_name(family_model, tmp_path, family, changes, message):
    model = shutil.copytree(family_model(family), tmp_path / "model")
    edit_config(model, **changes)
    with pytest.raises(StartupError, match=message):
        load_model(model)
