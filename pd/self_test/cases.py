"""Builds a synthetic call for each of a backend's operations.

A builder takes the arguments of a traced call, under the names that `Backend` gives them, and makes random ones of the
same shapes. It returns a function that runs the operation on one synthetic batch, and returns tensors with one row for
each token of that batch. Activations are built in float32, and `with_traced_dtypes` gives them the model's dtypes.

An operation that ranks numbers would turn a rounding error into a different answer. Its inputs are therefore made so
that rounding cannot change the ranking.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from pd.backends.base import (
    GENERATED_COUNT,
    Batch,
    ExpertWeights,
    LinearWeight,
    QKNorm,
    TensorPair,
    TopKConfig,
    TopKOutput,
)
from pd.backends.reference import ReferenceBackend
from pd.core.page_pool import pages_for
from pd.core.sampling import RowSampling
from pd.self_test import mixer_cases
from pd.self_test.inputs import SEQUENCE_TOKENS, InputFactory, Run, SyntheticBatch

_STORE_START = 9
_ROUTING_CANDIDATES = 256
_ROUTING_TRIALS = 32
_ROUTING_NOISE = 5e-4

_LIKELY_PROBS = (0.10, 0.35, 0.05, 0.30, 0.20)
"""The probabilities of the sampler's five likely tokens, in the order of their ids."""

_TAIL_PROB = 0.003
# Each cut-off and `uniform` lies at least 0.003 of the probability mass from a boundary between two likely tokens.
_SAMPLING_PARAMS = (
    RowSampling(temperature=1.0, top_k=0, top_p=0.75, uniform=0.9, top_logprobs=3),
    RowSampling(temperature=0.0, top_k=0, top_p=1.0, uniform=0.0, top_logprobs=0),
    RowSampling(temperature=1.0, top_k=2, top_p=1.0, uniform=0.75, top_logprobs=0),
    RowSampling(temperature=1.0, top_k=0, top_p=1.0, uniform=0.47, top_logprobs=0, min_p=0.2),
    RowSampling(temperature=0.5, top_k=0, top_p=1.0, uniform=0.3, top_logprobs=0),
    RowSampling(temperature=0.0, top_k=0, top_p=1.0, uniform=0.0, top_logprobs=0, target_token=0),
)


def _embed(inputs: InputFactory, tokens: Tensor, table: LinearWeight, first_token: int) -> Run:
    table = inputs.matrix(table)
    ids = inputs.integers(0, table.out_features - 1, SEQUENCE_TOKENS)
    ids[1:4] = torch.tensor([0, table.out_features - 1, table.out_features])  # The last belongs to another rank.
    tokens = inputs.upload(first_token + ids)
    return lambda step: [inputs.ops.embed(step.take(tokens), table, first_token)]


def _rms_norm(inputs: InputFactory, x: Tensor, weight: Tensor, epsilon: float) -> Run:
    x = inputs.activations(x.shape[1], std=3)
    weight = inputs.norm_weight(weight)
    return lambda step: [inputs.ops.rms_norm(step.take(x), weight, epsilon)]


def _add_rms_norm(inputs: InputFactory, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> Run:
    x = inputs.activations(x.shape[1])
    residual = inputs.activations(x.shape[1], std=3)
    weight = inputs.norm_weight(weight)

    def run(step: SyntheticBatch) -> list[Tensor]:
        sums = step.take(residual)
        return [inputs.ops.add_rms_norm(step.take(x), sums, weight, epsilon), sums]

    return run


def _layer_norm(inputs: InputFactory, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Run:
    x = inputs.activations(x.shape[1], std=3, mean=1)
    weight = inputs.norm_weight(weight)
    bias = inputs.norm_weight(bias)
    return lambda step: [inputs.ops.layer_norm(step.take(x), weight, bias, epsilon)]


def _sigmoid_gate(inputs: InputFactory, x: Tensor, gate: Tensor) -> Run:
    x = inputs.activations(x.shape[1])
    gate = inputs.activations(gate.shape[1])
    return lambda step: [inputs.ops.sigmoid_gate(step.take(x), step.take(gate))]


def _silu_gate(inputs: InputFactory, x: Tensor, gate: Tensor) -> Run:
    x = inputs.activations(x.shape[1])
    gate = inputs.activations(gate.shape[1])
    return lambda step: [inputs.ops.silu_gate(step.take(x), step.take(gate))]


def _rounded_and_unrounded(inputs: InputFactory, x: Tensor, like: LinearWeight) -> list[LinearWeight]:
    """Returns random weights, and if the matmul's result is rounded to 16 bits, the same ones with a float32 result.

    The rounding hides nearly every difference between two orders of summation.
    """
    weight = inputs.matrix(like)
    if like.fp32_output or torch.float32 in (x.dtype, like.data.dtype):
        return [weight]
    return [weight, replace(weight, fp32_output=True)]


def _linear(inputs: InputFactory, x: Tensor, weight: LinearWeight, residual: Tensor | None) -> Run:
    weights = _rounded_and_unrounded(inputs, x, weight)
    x = inputs.activations(weight.in_features)
    residual = None if residual is None else inputs.activations(weights[0].out_features)
    return lambda step: [inputs.ops.linear(step.take(x), weight, step.take(residual)) for weight in weights]


def _swiglu_linear(inputs: InputFactory, x: Tensor, gate: LinearWeight, up: LinearWeight) -> Run:
    gates = _rounded_and_unrounded(inputs, x, gate)
    up = inputs.matrix(up)
    x = inputs.activations(gate.in_features)
    return lambda step: [inputs.ops.swiglu_linear(step.take(x), gate, up) for gate in gates]


def _batched_linear(inputs: InputFactory, x: Tensor, weight: LinearWeight) -> Run:
    weights = _rounded_and_unrounded(inputs, x, weight)
    x = inputs.activations(x.shape[1])
    return lambda step: [inputs.ops.batched_linear(step.take(x), weight) for weight in weights]


def _moe_topk(inputs: InputFactory, logits: Tensor, config: TopKConfig, bias: Tensor | None) -> Run:
    """Uses only logits whose top-k survives noise that is hundreds of times float32's rounding error."""
    reference = ReferenceBackend(torch.float32)
    candidates = inputs.normal(_ROUTING_CANDIDATES, config.num_experts)
    bias = None if bias is None else inputs.normal(config.num_experts, std=0.05)
    expert_ids = reference.moe_topk(candidates, config, bias).expert_ids
    flips = torch.zeros(_ROUTING_CANDIDATES)
    for _ in range(_ROUTING_TRIALS):
        noisy = candidates + inputs.normal(*candidates.shape, std=_ROUTING_NOISE)
        flips += (reference.moe_topk(noisy, config, bias).expert_ids != expert_ids).any(1)

    logits = inputs.upload(candidates[flips.argsort(stable=True)[:SEQUENCE_TOKENS]])
    bias = None if bias is None else inputs.upload(bias)
    return lambda step: inputs.ops.moe_topk(step.take(logits), config, bias)


def _fused_moe(
    inputs: InputFactory, x: Tensor, topk: TopKOutput, experts: ExpertWeights, residual: Tensor | None
) -> Run:
    """Builds a few local experts. Expert 0, and those after the local ones, belong to other ranks."""
    experts = ExpertWeights(1, inputs.experts(experts.gate), inputs.experts(experts.up), inputs.experts(experts.down))
    top_k = topk.expert_ids.shape[1]
    num_experts = max(top_k, len(experts.up.data) + 2)
    expert_ids = inputs.upload(torch.stack([inputs.permutation(num_experts)[:top_k] for _ in range(SEQUENCE_TOKENS)]))
    weights = inputs.upload(0.5 + inputs.uniform(SEQUENCE_TOKENS, top_k))
    x = inputs.activations(x.shape[1])
    residual = None if residual is None else inputs.activations(x.shape[1])

    def run(step: SyntheticBatch) -> list[Tensor]:
        topk = TopKOutput(step.take(expert_ids), step.take(weights))
        return [inputs.ops.fused_moe(step.take(x), topk, experts, step.take(residual))]

    return run


def _rope_cos_sin(inputs: InputFactory, positions: Tensor, frequencies: Tensor, scale: float) -> Run:
    positions = inputs.upload(inputs.integers(0, inputs.context - 1, SEQUENCE_TOKENS))
    frequencies = inputs.upload(torch.logspace(0, -4, len(frequencies)))
    return lambda step: [inputs.ops.rope_cos_sin(step.take(positions), frequencies, scale)]


def _apply_rope(inputs: InputFactory, x: Tensor, cos_sin: Tensor, head_size: int) -> Run:
    x = inputs.activations(x.shape[1])
    cos_sin = inputs.activations(cos_sin.shape[1])
    return lambda step: [inputs.ops.apply_rope(step.take(x), step.take(cos_sin), head_size)]


class _EmptyPages:
    """Zeroed KV caches, shaped like the given ones, in which each sequence of a synthetic batch has its own pages."""

    def __init__(self, inputs: InputFactory, step: SyntheticBatch, *like: Tensor) -> None:
        page_tokens = like[0].shape[2]
        pages_per_sequence = pages_for(_STORE_START + SEQUENCE_TOKENS, page_tokens)
        page_table = torch.arange(len(step.lengths) * pages_per_sequence).flip(0).view(-1, pages_per_sequence)
        self.batch = inputs.batch(step, _STORE_START, page_table)
        self.caches = [
            inputs.upload(torch.zeros(page_table.numel(), *cache.shape[1:]).to(cache.dtype)) for cache in like
        ]
        positions = _STORE_START + step.rows
        self._pages = page_table[step.seq_ids, positions // page_tokens]
        self._offsets = positions % page_tokens

    def read(self) -> list[Tensor]:
        """Returns what each cache holds for the batch's tokens."""
        return [cache.cpu()[self._pages, :, self._offsets] for cache in self.caches]


def _store_kv(inputs: InputFactory, x: Tensor, cache: Tensor, batch: Batch) -> Run:
    x = inputs.activations(x.shape[1])

    def run(step: SyntheticBatch) -> list[Tensor]:
        pages = _EmptyPages(inputs, step, cache)
        inputs.ops.store_kv(step.take(x), pages.caches[0], pages.batch)
        return pages.read()

    return run


def _rope_and_store_kv(
    inputs: InputFactory,
    queries: Tensor,
    new_kv: TensorPair,
    caches: TensorPair,
    qk_norm: QKNorm | None,
    cos_sin: Tensor,
    batch: Batch,
) -> Run:
    queries, keys, values, cos_sin = (inputs.activations(like.shape[1]) for like in (queries, *new_kv, cos_sin))
    if qk_norm:
        qk_norm = QKNorm(inputs.norm_weight(qk_norm.q_weight), inputs.norm_weight(qk_norm.k_weight), qk_norm.epsilon)

    def run(step: SyntheticBatch) -> list[Tensor]:
        pages = _EmptyPages(inputs, step, *caches)
        step_kv = step.take(keys), step.take(values)
        empty_caches = pages.caches[0], pages.caches[1]
        result = inputs.ops.rope_and_store_kv(
            step.take(queries), step_kv, empty_caches, qk_norm, step.take(cos_sin), pages.batch
        )
        return [result, *pages.read()]

    return run


def _copy_branch_kv(inputs: InputFactory, cache: Tensor, batch: Batch) -> Run:
    """Builds a draft tree with one branch, which starts halfway through a page. A result's row is one slot of KV."""
    page_tokens = cache.shape[2]
    cache = inputs.upload(inputs.normal(2, *cache.shape[1:]).to(cache.dtype))
    tree = inputs.batch(SyntheticBatch((2, 1)), page_tokens // 2, torch.tensor([[1], [0]]))
    if batch.parents is not None:
        tree = replace(tree, parents=inputs.upload(torch.tensor([-1, 0, -1], dtype=torch.int32)))

    def run(step: SyntheticBatch) -> list[Tensor]:
        inputs.ops.copy_branch_kv(cache, tree)
        return [step.take(cache.cpu().transpose(1, 2).flatten(0, 1))]

    return run


def _apply_penalties(inputs: InputFactory, logits: Tensor) -> Run:
    """Builds a row of token counts for each token of the sequence, and lists the batch's rows in reverse order."""
    counts = inputs.upload(inputs.integers(0, 3 * GENERATED_COUNT, SEQUENCE_TOKENS, logits.shape[1]))
    logits = inputs.activations(logits.shape[1], std=3)
    amounts = 0.5 + inputs.uniform(SEQUENCE_TOKENS, 3).double()

    def run(step: SyntheticBatch) -> list[Tensor]:
        values = step.take(logits)
        penalties = torch.column_stack([torch.arange(len(values)), step.rows, step.take(amounts)])
        inputs.ops.apply_penalties(values, counts, inputs.upload(penalties.flip(0)))
        return [values]

    return run


def _apply_token_bitmask(inputs: InputFactory, logits: Tensor) -> Run:
    """Builds a random bitmask for each row. The results are the allowed tokens' logits, and which tokens are banned."""
    bitmasks = inputs.upload(inputs.integers(0, 255, SEQUENCE_TOKENS, -(-logits.shape[1] // 8)).to(torch.uint8))
    logits = inputs.activations(logits.shape[1], std=3)

    def run(step: SyntheticBatch) -> list[Tensor]:
        values = step.take(logits)
        rows = inputs.upload(torch.arange(len(values), dtype=torch.int32).flip(0))
        inputs.ops.apply_token_bitmask(values, rows, step.take(bitmasks).flip(0))
        is_banned = values == -math.inf
        return [values.masked_fill(is_banned, 0), is_banned]

    return run


def _sample(inputs: InputFactory, logits: Tensor, params: list[RowSampling], processed_logits: Tensor | None) -> Run:
    """Builds logits with five likely tokens, and samples each row with different parameters.

    The results are the ids and the logprobs of each row's token, and of the first row's most likely tokens.
    """
    vocab_size = logits.shape[1]
    values = inputs.normal(len(_SAMPLING_PARAMS), vocab_size).log_softmax(1) + math.log(_TAIL_PROB)
    values[:, torch.linspace(0, vocab_size - 1, len(_LIKELY_PROBS)).long()] = torch.tensor(_LIKELY_PROBS).log()
    logits = inputs.upload(values + 10)

    def run(step: SyntheticBatch) -> list[Tensor]:
        tokens = inputs.ops.sample(step.take(logits), [_SAMPLING_PARAMS[row] for row in step.rows.tolist()])
        ids = torch.full((len(tokens), 1 + _SAMPLING_PARAMS[0].top_logprobs), -1, dtype=torch.int32)
        logprobs = torch.zeros(ids.shape)
        for row, token in enumerate(tokens):
            if token is None:
                continue
            for column, (token_id, logprob) in enumerate([(token.id, token.logprob), *token.top]):
                ids[row, column] = token_id
                logprobs[row, column] = logprob
        return [ids, logprobs]

    return run


class OperationCase(NamedTuple):
    """How one operation is tested."""

    build: Callable[..., Run]
    rounds_to_dtype: bool = False  # whether a backend may round intermediate results to the served dtype
    num_tokens: int = SEQUENCE_TOKENS  # the length of its sequence
    batched: bool = True  # whether it also runs in large batches


CASES = {
    "embed": OperationCase(_embed),
    "rms_norm": OperationCase(_rms_norm),
    "add_rms_norm": OperationCase(_add_rms_norm),
    "layer_norm": OperationCase(_layer_norm),
    "sigmoid_gate": OperationCase(_sigmoid_gate),
    "silu_gate": OperationCase(_silu_gate),
    "linear": OperationCase(_linear),
    "swiglu_linear": OperationCase(_swiglu_linear),
    "batched_linear": OperationCase(_batched_linear),
    "moe_topk": OperationCase(_moe_topk),
    "fused_moe": OperationCase(_fused_moe, rounds_to_dtype=True),
    "rope_cos_sin": OperationCase(_rope_cos_sin),
    "apply_rope": OperationCase(_apply_rope),
    "store_kv": OperationCase(_store_kv),
    "rope_and_store_kv": OperationCase(_rope_and_store_kv),
    "copy_branch_kv": OperationCase(_copy_branch_kv, batched=False),
    "paged_attention": OperationCase(mixer_cases.paged_attention, rounds_to_dtype=True),
    "mla_attention": OperationCase(mixer_cases.mla_attention, rounds_to_dtype=True),
    "dense_mla_attention": OperationCase(mixer_cases.dense_mla_attention, rounds_to_dtype=True),
    "indexer_topk": OperationCase(mixer_cases.indexer_topk),
    "causal_conv1d": OperationCase(mixer_cases.causal_conv1d),
    "gated_delta_rule": OperationCase(mixer_cases.gated_delta_rule, rounds_to_dtype=True),
    "apply_penalties": OperationCase(_apply_penalties, batched=False),
    "apply_token_bitmask": OperationCase(_apply_token_bitmask, batched=False),
    "sample": OperationCase(_sample, num_tokens=len(_SAMPLING_PARAMS), batched=False),  # The probe batches it.
}
"""The case of each operation, by the name of its method in `Backend`."""
