"""The shapes of published models, and weights of any size that take no memory."""

from collections import namedtuple

import torch

Published = namedtuple("Published", "fields parameters token_bytes state_bytes")
"""Parameters are those of the text model. The cache is in bfloat16."""


def _shape(model_type, vocabulary, hidden, layers, heads, **more):
    sizes = {"vocab_size": vocabulary, "hidden_size": hidden, "num_hidden_layers": layers, "num_attention_heads": heads}
    return {"model_type": model_type} | sizes | more


def _qwen(model_type, vocabulary, hidden, layers, heads, kv_heads, head_size, **more):
    return _shape(
        model_type, vocabulary, hidden, layers, heads, num_key_value_heads=kv_heads, head_dim=head_size, **more
    )


_FP8 = {"quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}}
_MLA = _FP8 | {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "n_routed_experts": 256, "moe_intermediate_size": 2048}
_DEEPSEEK = _shape("deepseek_v3", 129_280, 7168, 61, 128, **_MLA, intermediate_size=18_432, q_lora_rank=1536)
_DEEPSEEK |= {"qk_nope_head_dim": 128, "v_head_dim": 128, "max_position_embeddings": 163_840}
_GLM = _shape("glm_moe_dsa", 154_880, 6144, 78, 64, **_MLA, intermediate_size=12_288, q_lora_rank=2048)
_GLM |= {"qk_nope_head_dim": 192, "v_head_dim": 256, "index_n_heads": 32, "index_head_dim": 128}
_QWEN3_MOE = {"intermediate_size": 6144, "num_experts": 128, "moe_intermediate_size": 768, "norm_topk_prob": True}
_QWEN35_MOE = {"num_experts": 256, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
_TIED = {"tie_word_embeddings": True}


def _deltanet_bytes(layers, value_heads):
    return 4 * layers * (value_heads * 128 * 128 + 3 * (2 * 16 + value_heads) * 128)


# DeepSeek's and GLM's counts are the Hub's totals, less the MTP layer and the FP8 scales.
PUBLISHED = {
    "Llama-3-8B": Published(
        _qwen("llama", 128_256, 4096, 32, 32, 8, 128, intermediate_size=14_336), 8_030_261_248, 32 * 8 * 512, 0
    ),
    "Qwen2.5-7B": Published(
        _qwen("qwen2", 152_064, 3584, 28, 28, 4, 128, intermediate_size=18_944), 7_615_616_512, 28 * 4 * 512, 0
    ),
    "Qwen3-0.6B": Published(
        _qwen("qwen3", 151_936, 1024, 28, 16, 8, 128, intermediate_size=3072, **_TIED), 596_049_920, 28 * 8 * 512, 0
    ),
    "Qwen3-30B-A3B": Published(
        _qwen("qwen3_moe", 151_936, 2048, 48, 32, 4, 128, **_QWEN3_MOE), 30_532_122_624, 48 * 4 * 512, 0
    ),
    "Qwen3.5-0.8B": Published(
        _qwen("qwen3_5_text", 248_320, 1024, 24, 8, 2, 256, intermediate_size=3584, linear_num_value_heads=16, **_TIED),
        752_393_024,
        6 * 2 * 1024,
        _deltanet_bytes(18, 16),
    ),
    "Qwen3.5-35B-A3B": Published(
        _qwen("qwen3_5_moe_text", 248_320, 2048, 40, 16, 2, 256, **_QWEN35_MOE),
        34_660_610_688,
        10 * 2 * 1024,
        _deltanet_bytes(30, 32),
    ),
    "DeepSeek-V3": Published(_DEEPSEEK, 671_026_419_200, 61 * 1152, 0),
    "DeepSeek-V3.2": Published(
        _DEEPSEEK | {"model_type": "deepseek_v32", "index_n_heads": 64, "index_head_dim": 128},
        685_355_329_792 - 13_477_385_728,
        61 * (1152 + 256),
        0,
    ),
    "GLM-5": Published(_GLM, 753_864_139_008 - 9_952_920_576, 78 * (1152 + 256), 0),
    "GLM-5.2": Published(
        _GLM | {"index_topk_freq": 4, "index_skip_topk_offset": 3, "max_position_embeddings": 1_048_576},
        753_329_940_480 - 9_952_920_576,
        78 * 1152 + 21 * 256,
        0,
    ),
}


class MetaWeights:
    """Stands in for a CheckpointReader that has whatever a model asks for, on the meta device."""

    def has(self, name):
        return False

    def check(self, *slices):
        pass

    def read(self, *slices):
        first = slices[0]
        rest = first.shape[1 if first.stack_index is None else 2 :]
        if first.columns is not None:
            rest = [len(first.columns)]
        return torch.empty(sum(len(part.rows) for part in slices), *rest, dtype=torch.bfloat16, device="meta")
