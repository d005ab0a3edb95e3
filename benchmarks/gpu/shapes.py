"""The models and the sizes that are measured: the real ones, and tiny ones that Triton's interpreter can run."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.checkpoints import save_random, save_tokenizer
from benchmarks.handoff import PromptKV
from pd.models.base import ModelConfig
from pd.models.registry import parse_config


@dataclass(frozen=True)
class Shape:
    """A model with random weights."""

    name: str
    fields: dict[str, Any]  # of its config.json
    distinct_layers: int = 1  # how many of its first layers include every kind of layer that it has

    @property
    def config(self) -> ModelConfig:
        return parse_config(self.fields)


@dataclass(frozen=True)
class Sizes:
    """Everything in which a real run differs from a tiny one."""

    shapes: tuple[Shape, ...]  # The first is the dense one.
    batch_sizes: tuple[int, ...]  # the sequences in a decode step, and a cluster's concurrent streams
    decode_context: int
    long_context: int  # for the operations of one more decode step, of one sequence
    prefill_tokens: int
    stream_tokens: int  # in the prompt of each of a cluster's streams, and again in its reply
    rounds: int  # Most figures are the median of this many timings.
    steps_in_a_round: int
    bandwidth_bytes: int
    matmul_side: int
    prompt_kv: PromptKV


@dataclass(frozen=True)
class Run:
    """What every group of one run is given."""

    sizes: Sizes
    cache_dir: Path
    checkpoints_dir: Path
    tuning_budget_s: float = 0.0

    def checkpoint(self, shape: Shape) -> Path:
        """Returns the shape's checkpoint. If that must be written first, any other is deleted to spare the disk."""
        directory = self.checkpoints_dir / shape.name
        if (directory / "config.json").exists():
            return directory

        for other in self.checkpoints_dir.iterdir():
            shutil.rmtree(other)
        directory.mkdir()
        save_tokenizer(shape.config.vocab_size, directory)
        return save_random(shape.fields, directory)


_DENSE = {  # Llama-3-8B
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
_MOE = {  # 6 layers of Qwen3-30B-A3B
    "model_type": "qwen3_moe",
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 6,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "max_position_embeddings": 8192,
}
_DELTANET = {  # 8 layers of Qwen3.5
    "model_type": "qwen3_5_text",
    "vocab_size": 248_320,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_hidden_layers": 8,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "max_position_embeddings": 8192,
}
_MLA = {  # 3 layers of DeepSeek-V3, with 32 of its 256 experts
    "model_type": "deepseek_v3",
    "vocab_size": 129_280,
    "hidden_size": 7168,
    "intermediate_size": 18_432,
    "num_hidden_layers": 3,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 1,
    "n_routed_experts": 32,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "max_position_embeddings": 8192,
}

REAL = Sizes(
    shapes=(
        Shape("dense", _DENSE),
        Shape("moe", _MOE),
        Shape("deltanet", _DELTANET, distinct_layers=4),
        Shape("mla", _MLA, distinct_layers=2),
    ),
    batch_sizes=(1, 16, 64, 256),
    decode_context=512,
    long_context=8192,
    prefill_tokens=2048,
    stream_tokens=128,
    rounds=7,
    steps_in_a_round=16,
    bandwidth_bytes=2**31,
    matmul_side=8192,
    prompt_kv=PromptKV(),
)

_TINY = {
    "vocab_size": 272,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 32,
}
_TINY_HEADS = {"num_key_value_heads": 1, "head_dim": 32}
_TINY_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_TINY_DELTANET = {
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
_TINY_MLA = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16}

TINY = Sizes(
    shapes=(
        Shape("dense", _DENSE | _TINY | _TINY_HEADS),
        Shape("moe", _MOE | _TINY | _TINY_HEADS | _TINY_EXPERTS),
        Shape("deltanet", _DELTANET | _TINY | _TINY_HEADS | _TINY_DELTANET, distinct_layers=2),
        Shape("mla", _MLA | _TINY | _TINY_MLA),
    ),
    batch_sizes=(1, 2),
    decode_context=2,
    long_context=20,
    prefill_tokens=4,
    stream_tokens=2,
    rounds=1,
    steps_in_a_round=1,
    bandwidth_bytes=2**20,
    matmul_side=64,
    prompt_kv=PromptKV(tokens=32, layers=1, heads=1, head_bytes=32),
)
