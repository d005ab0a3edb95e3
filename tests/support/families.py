"""A tiny random checkpoint of each family, with weights large enough for a wrong mask or rotation to show."""

import copy
import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support.checkpoints import TINY_CONTEXT, TINY_VOCABULARY, save_tokenizer

INDEX_TOPK = 70

_COMMON = {
    "vocab_size": TINY_VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": TINY_CONTEXT,
    "initializer_range": 0.15,
    "bos_token_id": None,
    "eos_token_id": 0,
}
_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 16.0, "original_max_position_embeddings": 256}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 32}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
_HYBRID = _GROUPED | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "rope_parameters": {"rope_theta": 500.0, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]},
}
_MLA = {
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "n_group": 4,
    "topk_group": 2,
    "rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 1.0},
}
_SPARSE_MLA = _MLA | {"index_n_heads": 32, "index_head_dim": 32, "index_topk": INDEX_TOPK}
_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 64}

FAMILIES = {
    "qwen2": {"num_key_value_heads": 2, "rope_parameters": _YARN, "tie_word_embeddings": True},
    "qwen3": _GROUPED,
    "qwen3_moe": _GROUPED | _EXPERTS | {"num_key_value_heads": 1, "norm_topk_prob": True, "mlp_only_layers": [0]},
    "qwen3_5": _HYBRID,
    "qwen3_5_moe_text": _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 48},
    "deepseek_v3": _MLA,
    "deepseek_v32": _SPARSE_MLA,
    "glm_moe_dsa": _SPARSE_MLA
    | {
        "num_hidden_layers": 4,
        "indexer_types": ["full", "shared", "full", "shared"],
        "n_group": 1,
        "topk_group": 1,
        "rope_parameters": {"rope_theta": 500.0},
    },
}


def save_family(model_type, directory, like=None, fused=False, **changes):
    """Saves a tiny checkpoint with its maker's tensor names. A multimodal type gets a vision encoder's tensors too."""
    fields = copy.deepcopy(_COMMON | FAMILIES[like or model_type] | changes)
    auto_class = AutoModelForCausalLM
    if model_type in ("qwen3_5", "qwen3_5_moe"):
        fields = {"text_config": fields, "vision_config": dict(_VISION)}
        auto_class = AutoModelForImageTextToText

    torch.manual_seed(0)
    model = auto_class.from_config(AutoConfig.for_model(model_type, **fields))
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):
            tensor.uniform_(-7, 0)  # Some heads then remember for hundreds of tokens.
        elif tensor.dim() == 1:
            tensor += (torch.rand_like(tensor) - 0.5) * (0.4 if "correction" in name else 1)
    model.to(torch.bfloat16).save_pretrained(directory, max_shard_size="300KB", save_original_format=not fused)
    return save_tokenizer(directory)


def edit_config(directory, **changes):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def read_tensors(directory):
    return {name: each.clone() for path in directory.glob("*.safetensors") for name, each in load_file(path).items()}


def write_tensors(directory, tensors):
    for path in directory.glob("model*.safetensors*"):
        path.unlink()
    save_file({name: each.contiguous() for name, each in tensors.items()}, directory / "model.safetensors")


def to_fp8(tensors, height, width):
    """Returns the tensors as block-scaled FP8, and the float32 values that those stand for."""
    stored = dict(tensors)
    dequantized = {name: tensor.float() for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        if tensor.dim() == 1 or not any(word in name for word in ("_proj", "wq_b", "wk")):
            continue
        *stack, rows, columns = tensor.shape
        scales = (torch.rand(*stack, -(-rows // height), -(-columns // width)) + 0.5).bfloat16() / 100
        element_scales = torch.kron(scales.float(), torch.ones(height, width))[..., :rows, :columns]
        stored[name] = (tensor / element_scales).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = scales
        dequantized[name] = stored[name].float() * element_scales
    return stored, dequantized
