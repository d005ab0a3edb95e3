"""Counts the least memory traffic and arithmetic of an operation and of a whole step, which give their rooflines.

Every byte counts once, in the dtype that it has. Only products that a matmul could compute count as arithmetic.
"""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from benchmarks.gpu.forward import Workload
from benchmarks.gpu.timing import DTYPE, Cost
from pd.backends.base import ExpertWeights, LinearWeight, MLAWeights, TensorPair, TopKOutput
from pd.models.base import ModelConfig
from pd.models.layers.attention import AttentionConfig
from pd.models.layers.mla import MLAConfig
from pd.self_test.tracing import TracedCall


def operation_cost(call: TracedCall, result: object, workload: Workload) -> Cost:
    """Returns the cost of a call that gave this result. An operation without a rule reads all its arguments."""
    rule = _RULES.get(call.operation, _elementwise)
    cost = rule(workload, **call.arguments)
    return Cost(cost.num_bytes + _size(result), cost.flop)


def weight_bytes(config: ModelConfig, rows: int) -> float:
    """Returns the bytes of the weights that a step of this many tokens reads, if they choose experts at random."""
    return DTYPE.itemsize * (_layer_parameters(config, rows) + config.vocab_size * config.hidden_size)


def step_cost(config: ModelConfig, workload: Workload) -> Cost:
    """Returns the cost of a step's weights, KV and recurrent states. Its activations are left out."""
    cache_bytes = 0
    for plane in config.planes("bfloat16"):
        passes = workload.context if plane.per == "token" else 2  # A state is read and written.
        cache_bytes += workload.sequences * passes * len(plane.layers) * plane.heads * plane.head_bytes

    layers = workload.rows * _layer_parameters(config, 1)
    attention = workload.attention_pairs * _products_per_pair(config)
    lm_head = workload.sequences * config.vocab_size * config.hidden_size
    return Cost(weight_bytes(config, workload.rows) + cache_bytes, 2 * (layers + attention + lm_head))


def _layer_parameters(config: ModelConfig, rows: int) -> float:
    """Returns how many parameters outside the embedding and the LM head this many tokens are expected to use."""
    shapes = config.count_weights().shapes
    sizes = {name: math.prod(shape) for name, shape in shapes.items() if not name.endswith(_VOCABULARY_TABLES)}
    routed = {name: size for name, size in sizes.items() if ".experts." in name}
    if not routed:
        return sum(sizes.values())

    num_experts = len({name.partition(".experts.")[2].partition(".")[0] for name in routed})
    top_k: int = config.model_dump()["num_experts_per_tok"]
    unused_share = (1 - top_k / num_experts) ** rows
    return sum(sizes.values()) - unused_share * sum(routed.values())


def _products_per_pair(config: ModelConfig) -> int:
    """Returns the multiply-adds of one query and one key in all layers. MLA counts in its cheaper, expanded form."""
    if isinstance(config, MLAConfig):
        head = config.qk_nope_head_dim + config.qk_rope_head_dim + config.v_head_dim
        return config.num_hidden_layers * config.num_attention_heads * head
    assert isinstance(config, AttentionConfig)
    return len(config.attention_layers) * config.num_attention_heads * 2 * config.head_dim


def _size(value: object) -> int:
    """Returns the bytes of the tensors and weights in a value."""
    match value:
        case Tensor():
            return value.nbytes
        case LinearWeight():
            return value.data.nbytes
        case tuple() | list():
            return sum(map(_size, value))
    return 0


def _token_bytes(*caches: Tensor) -> int:
    """Returns the bytes that one token takes in these KV caches."""
    return sum(cache[0, :, 0].nbytes for cache in caches)


def _elementwise(workload: Workload, **arguments: object) -> Cost:
    return Cost(_size(list(arguments.values())))


def _embed(workload: Workload, tokens: Tensor, table: LinearWeight, **_: object) -> Cost:
    return Cost(len(tokens) * table.in_features * table.data.itemsize)


def _matmul(workload: Workload, x: Tensor, **others: object) -> Cost:
    parameters = sum(weight.data.numel() for weight in others.values() if isinstance(weight, LinearWeight))
    return Cost(_size([x, *others.values()]), 2 * len(x) * parameters)


def _fused_moe(workload: Workload, x: Tensor, topk: TopKOutput, experts: ExpertWeights, **others: object) -> Cost:
    """Counts the weights of only those experts that a token has selected."""
    one_expert = [stack.data[0] for stack in (experts.gate, experts.up, experts.down)]
    num_selected = len(set(topk.expert_ids.flatten().tolist()))
    flop = 2 * topk.expert_ids.numel() * sum(matrix.numel() for matrix in one_expert)
    return Cost(_size([x, topk, *others.values()]) + num_selected * _size(one_expert), flop)


def _store_kv(workload: Workload, x: Tensor, cache: Tensor, **_: object) -> Cost:
    return Cost(x.nbytes + workload.rows * _token_bytes(cache))


def _rope_and_store_kv(workload: Workload, caches: TensorPair, **others: object) -> Cost:
    return Cost(_size(list(others.values())) + workload.rows * _token_bytes(*caches))


def _paged_attention(workload: Workload, queries: Tensor, keys: Tensor, values: Tensor, **_: object) -> Cost:
    kv_bytes = workload.sequences * workload.context * _token_bytes(keys, values)
    return Cost(queries.nbytes + kv_bytes, 4 * workload.attention_pairs * queries.shape[1])


def _dense_mla_attention(
    workload: Workload, queries: TensorPair, caches: TensorPair, weights: MLAWeights, **_: object
) -> Cost:
    """Counts the expanded form for prompts, which multiplies each key by the weights, and else the absorbed form."""
    num_heads, value_size, latent_size = weights.w_uv.data.shape
    nope_width, rope_width = (part.shape[1] for part in queries)
    num_keys = workload.sequences * workload.context
    parameters = weights.w_k.data.numel() + weights.w_uv.data.numel()
    if workload.is_prefill:
        products = num_keys * parameters + workload.attention_pairs * (nope_width + rope_width + num_heads * value_size)
    else:
        products = workload.rows * parameters + workload.attention_pairs * (2 * num_heads * latent_size + rope_width)
    return Cost(_size([queries, weights.w_k, weights.w_uv]) + num_keys * _token_bytes(*caches), 2 * products)


def _recurrent(workload: Workload, states: Tensor, **others: object) -> Cost:
    """Counts a write of each sequence's state, and a read unless the sequence starts here."""
    passes = 1 if workload.is_prefill else 2
    return Cost(_size(list(others.values())) + passes * workload.sequences * states[0].nbytes)


def _gated_delta_rule(workload: Workload, states: Tensor, **others: Any) -> Cost:
    """Counts three products with the state for each token: with its key, with its update and with its query."""
    return Cost(_recurrent(workload, states, **others).num_bytes, 6 * workload.rows * states[0].numel())


_VOCABULARY_TABLES = ("embed_tokens.weight", "lm_head.weight")
_RULES: dict[str, Callable[..., Cost]] = {
    "embed": _embed,
    "linear": _matmul,
    "swiglu_linear": _matmul,
    "fused_moe": _fused_moe,
    "store_kv": _store_kv,
    "rope_and_store_kv": _rope_and_store_kv,
    "paged_attention": _paged_attention,
    "dense_mla_attention": _dense_mla_attention,
    "causal_conv1d": _recurrent,
    "gated_delta_rule": _gated_delta_rule,
}
"""The cost of each operation's inputs, from its arguments under the names that `Backend` gives them."""
