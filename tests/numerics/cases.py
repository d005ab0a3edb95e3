"""Tiny models of every family, and the bits that the portable kernels compute with them.

Nothing here may depend on the processor or on a library's version, so weights and prompts come from SHAKE-128.
"""

import hashlib
import json
import math
import struct
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import torch
from safetensors.torch import save_file

from pd.checkpoint.files import ModelFiles
from pd.config.settings import NodeSettings
from pd.core.engine import Engine
from pd.core.page_pool import PagePool
from pd.core.recurrent_state import RecurrentStateCache
from pd.core.scheduler import Scheduler, TokenBudget
from pd.models.registry import parse_config
from pd.worker.memory_plan import RankCounts, plan_node
from pd.worker.model_runner import ModelRunner
from pd.worker.spec import WorkerSpec
from pd.worker.worker import Worker
from tests.support.engines import run, sequence
from tests.support.ranks import ThreadRanks

VOCABULARY = 389
FP8_BLOCK = 32

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "rope_parameters": {"rope_theta": 500.0},
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 16.0, "original_max_position_embeddings": 256}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
_HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "rope_parameters": {"rope_theta": 500.0, "partial_rotary_factor": 0.25},
}
_MLA = {
    "num_key_value_heads": 4,
    "head_dim": 16,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "n_group": 4,
    "topk_group": 2,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 1.0},
}
_SPARSE_MLA = _MLA | {"index_n_heads": 32, "index_head_dim": 32, "index_topk": 70}
_FP8_WEIGHTS = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [FP8_BLOCK, FP8_BLOCK]}}

CONFIGS = {
    "llama": {"rope_parameters": _LLAMA3_ROPE},
    "qwen2": {"rope_parameters": _YARN, "tie_word_embeddings": True},
    "qwen3": {},
    "qwen3_moe": _EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [0]},
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 48},
    "deepseek_v3": _MLA,
    "deepseek_v32": _SPARSE_MLA,
    "glm_moe_dsa": _SPARSE_MLA | {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]},
}


@dataclass(frozen=True)
class Case:
    model_type: str
    settings: dict = field(default_factory=dict)
    config: dict = field(default_factory=dict)
    ranks: int = 1


CASES = {model_type: Case(model_type) for model_type in CONFIGS} | {
    "llama float32": Case("llama", {"dtype": "float32"}),
    "llama int8": Case("llama", {"quantize": "int8"}),
    "llama fp8 KV": Case("llama", {"kv_cache_dtype": "fp8"}),
    "llama on 2 ranks": Case("llama", ranks=2),
    "qwen3_moe on 4 ranks": Case("qwen3_moe", ranks=4),  # The order of a sum shows only with three terms or more.
    "deepseek_v3 fp8 weights": Case("deepseek_v3", config=_FP8_WEIGHTS),
}

# The longer prompt crosses a chunk, two blocks of keys, and the count of keys that sparse attention keeps.
_REQUESTS = (
    (150, {"temperature": 0.0, "prompt_logprobs": True}),
    (21, {"seed": 7, "choice": 1, "temperature": 1.3}),
    (70, {"seed": 2**63 + 5, "temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.01}),
    (33, {"seed": 11, "repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.3}),
    (9, {"seed": 12, "logit_bias": ((3, 7.5), (4, 7.0), (5, 6.5)), "frequency_penalty": 0.7, "presence_penalty": 0.9}),
)


def random_words(label, count):
    return np.frombuffer(hashlib.shake_128(label.encode()).digest(2 * count), "<u2").astype(np.int32)


def random_weights(name, shape):
    """Returns multiples of a power of two, which bfloat16 holds exactly."""
    values = torch.from_numpy(random_words(name, math.prod(shape)) % 256 - 128).view(shape) / 512
    if name.endswith("A_log"):
        return values * 16 - 4  # Some heads then remember for hundreds of tokens.
    return values + 1 if "norm" in name and name.endswith("weight") else values


def save_checkpoint(case, directory):
    fields = {"model_type": case.model_type} | _COMMON | CONFIGS[case.model_type] | case.config
    (directory / "config.json").write_text(json.dumps(fields))
    tensors = {}
    for name, shape in parse_config(fields).count_weights().shapes.items():
        tensors[name] = random_weights(name, shape).to(torch.bfloat16)
        if "quantization_config" in fields and name.endswith("proj.weight"):
            tensors[name] = tensors[name].to(torch.float8_e4m3fn)
            blocks = [math.ceil(size / FP8_BLOCK) for size in shape]
            tensors[f"{name}_scale_inv"] = random_weights(f"{name} scale", blocks) + 1
    save_file(tensors, directory / "model.safetensors")


class _AllRanks:
    """An executor that runs each forward pass on every rank, and hashes all the logits."""

    def __init__(self, executors, threads):
        self._executors = executors
        self._threads = threads
        self.logits_hash = hashlib.sha256()

    def forward(self, batch, *, kv_only):
        list(self._threads.map(lambda executor: executor.forward(batch, kv_only=kv_only), self._executors))

    def logits(self, rows):
        logits, *_ = self._threads.map(lambda executor: executor.logits(rows), self._executors)
        assert logits.isfinite().all()
        self.logits_hash.update(logits.contiguous().numpy().tobytes())
        return logits


def compute(case, directory, cache):
    """Returns the sampled tokens, a hash of their logprobs and a hash of the logits."""
    save_checkpoint(case, directory)
    usual = {"dtype": "bfloat16", "kernels": "portable", "device": "cpu", "threads": 1, "kv_tokens": 1024}
    settings = NodeSettings(model=str(directory), chunk_tokens=128, **usual | case.settings)
    files = ModelFiles(settings.model, cache)
    config = parse_config(files.config())
    plan = plan_node(settings, config, 1, case.ranks, 2**40, RankCounts.on_one_host(case.ranks))

    spec = WorkerSpec(settings, files, config, cache, plan)
    workers = [Worker(spec, tp, lambda text: None) for tp in ThreadRanks.make(case.ranks)]
    with ThreadPoolExecutor(case.ranks) as threads:
        list(threads.map(Worker.allocate_cache, workers))
        executor = _AllRanks([worker.executor for worker in workers], threads)
        pool = PagePool(plan.pages, plan.layout.page_tokens)
        states = RecurrentStateCache(plan.state_slots, pool) if plan.state_slots else None
        runner = ModelRunner(executor, workers[0].device, workers[0].executor.sampled_tokens)
        engine = Engine(Scheduler(pool, TokenBudget(128, 128), states), runner)
        replies = [_reply(engine, length, sampling) for length, sampling in _REQUESTS]

    logprobs = [value for reply in replies for token in reply for value in (token.logprob, *dict(token.top).values())]
    return {
        "tokens": [" ".join(str(token.id) for token in reply) for reply in replies],
        "logprobs": hashlib.sha256(struct.pack(f"<{len(logprobs)}f", *logprobs)).hexdigest()[:32],
        "logits": executor.logits_hash.hexdigest()[:32],
    }


def _reply(engine, length, sampling):
    """Runs one request alone, so that the scheduler's choices have no bearing on the order of the logits."""
    prompt = (random_words(f"prompt {length}", length) % VOCABULARY).tolist()
    [tokens] = run(engine, [sequence(prompt, max_tokens=16, top_logprobs=5, **sampling)])
    return tokens
