"""A synthetic call for each of a back end's operations.

A builder takes the arguments of a traced call, and makes random ones of the same shapes and dtypes. It returns a
function that runs the operation on a batch, and gives tensors with one row for each of the batch's.

An operation that ranks numbers would turn a rounding error into another answer. Its inputs are therefore made so that
rounding cannot change the ranking.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from pd.backends.base import Batch, ExpertWeights, LinearWeight, QKNorm, TensorPair, TopKConfig, TopKOutput
from pd.backends.reference import ReferenceBackend
from pd.core.page_pool import pages_for
from pd.core.sampling import RowSampling
from pd.self_test.inputs import SEQUENCE_ROWS, InputFactory, SyntheticBatch

Run = Callable[[SyntheticBatch], Sequence[Tensor]]

_ATTENTION_END = 520
"""The last rows of a context this long lie on both sides of a border between the attention kernels' splits."""

_STORE_START = 9
_ROUTING_CANDIDATES = 256
_ROUTING_TRIALS = 32
_ROUTING_NOISE = 5e-4

_LEADERS = (0.10, 0.35, 0.05, 0.30, 0.20)
"""The probabilities of the sampler's five likely tokens, in the order of their ids."""

_TAIL_MASS = 0.003
_DRAWS = (  # Each cut-off is at least 0.02 of the probability mass away from a border between two tokens.
    RowSampling(temperature=1.0, top_k=0, top_p=0.75, uniform=0.9, top_logprobs=3),
    RowSampling(temperature=0.0, top_k=0, top_p=1.0, uniform=0.0, top_logprobs=0),
    RowSampling(temperature=1.0, top_k=2, top_p=1.0, uniform=0.75, top_logprobs=0),
    RowSampling(temperature=1.0, top_k=0, top_p=1.0, uniform=0.47, top_logprobs=0, min_p=0.2),
    RowSampling(temperature=0.5, top_k=0, top_p=1.0, uniform=0.3, top_logprobs=0),
    RowSampling(temperature=0.0, top_k=0, top_p=1.0, uniform=0.0, top_logprobs=0, target_token=0),
)


def _embed(inputs: InputFactory, tokens: Tensor, table: LinearWeight, first: int) -> Run:
    table = inputs.matrix(table)
    ids = inputs.integers(0, table.out_features - 1, SEQUENCE_ROWS)
    ids[1:4] = torch.tensor([0, table.out_features - 1, table.out_features])  # The last belongs to another rank.
    tokens = inputs.upload(first + ids)
    return lambda step: [inputs.ops.embed(step.take(tokens), table, first)]


def _rms_norm(inputs: InputFactory, source: Tensor, gain: Tensor, epsilon: float) -> Run:
    source = inputs.activations(source.shape[1], std=3)
    gain = inputs.gain(gain)
    return lambda step: [inputs.ops.rms_norm(step.take(source), gain, epsilon)]


def _layer_norm(inputs: InputFactory, source: Tensor, gain: Tensor, bias: Tensor, epsilon: float) -> Run:
    source = inputs.activations(source.shape[1], std=3) + 1
    gain = inputs.gain(gain)
    bias = inputs.gain(bias)
    return lambda step: [inputs.ops.layer_norm(step.take(source), gain, bias, epsilon)]


def _sigmoid_gate(inputs: InputFactory, source: Tensor, gate: Tensor) -> Run:
    source = inputs.activations(source.shape[1])
    gate = inputs.activations(gate.shape[1])
    return lambda step: [inputs.ops.sigmoid_gate(step.take(source), step.take(gate))]


def _silu_gate(inputs: InputFactory, source: Tensor, gate: Tensor) -> Run:
    source = inputs.activations(source.shape[1])
    gate = inputs.activations(gate.shape[1])
    return lambda step: [inputs.ops.silu_gate(step.take(source), step.take(gate))]


def _linear(inputs: InputFactory, source: Tensor, matrix: LinearWeight, residual: Tensor | None) -> Run:
    matrix = inputs.matrix(matrix)
    source = inputs.activations(matrix.in_features)
    residual = None if residual is None else inputs.activations(matrix.out_features)
    return lambda step: [inputs.ops.linear(step.take(source), matrix, step.take(residual))]


def _gated_linear(inputs: InputFactory, source: Tensor, gate: LinearWeight, up: LinearWeight) -> Run:
    gate = inputs.matrix(gate)
    up = inputs.matrix(up)
    source = inputs.activations(gate.in_features)
    return lambda step: [inputs.ops.swiglu_linear(step.take(source), gate, up)]


def _head_linear(inputs: InputFactory, source: Tensor, stack: LinearWeight) -> Run:
    stack = inputs.matrix(stack)
    source = inputs.activations(source.shape[1])
    return lambda step: [inputs.ops.batched_linear(step.take(source), stack)]


def _route(inputs: InputFactory, logits: Tensor, routing: TopKConfig, bias: Tensor | None) -> Run:
    """Uses only rows whose choices survive noise that is hundreds of times float32's rounding."""
    reference = ReferenceBackend(torch.float32)
    candidates = inputs.normal(_ROUTING_CANDIDATES, routing.num_experts)
    bias = None if bias is None else inputs.normal(routing.num_experts, std=0.05)
    chosen = reference.moe_topk(candidates, routing, bias).expert_ids
    flips = torch.zeros(_ROUTING_CANDIDATES)
    for _ in range(_ROUTING_TRIALS):
        noisy = candidates + inputs.normal(*candidates.shape, std=_ROUTING_NOISE)
        flips += (reference.moe_topk(noisy, routing, bias).expert_ids != chosen).any(1)

    logits = inputs.upload(candidates[flips.argsort(stable=True)[:SEQUENCE_ROWS]])
    bias = None if bias is None else inputs.upload(bias)
    return lambda step: inputs.ops.moe_topk(step.take(logits), routing, bias)


def _mix(
    inputs: InputFactory, source: Tensor, choices: TopKOutput, experts: ExpertWeights, residual: Tensor | None
) -> Run:
    """Expert 0, and those after the last member, belong to other ranks."""
    experts = ExpertWeights(1, inputs.experts(experts.gate), inputs.experts(experts.up), inputs.experts(experts.down))
    count = choices.expert_ids.shape[1]
    total = max(count, len(experts.up.data) + 2)
    chosen = inputs.upload(torch.stack([inputs.permutation(total)[:count] for _ in range(SEQUENCE_ROWS)]))
    weights = inputs.upload(0.5 + inputs.uniform(SEQUENCE_ROWS, count))
    source = inputs.activations(source.shape[1])
    residual = None if residual is None else inputs.activations(source.shape[1])

    def run(step: SyntheticBatch) -> list[Tensor]:
        choices = TopKOutput(step.take(chosen), step.take(weights))
        return [inputs.ops.fused_moe(step.take(source), choices, experts, step.take(residual))]

    return run


def _rotation(inputs: InputFactory, positions: Tensor, frequencies: Tensor, amplitude: float) -> Run:
    positions = inputs.upload(inputs.integers(0, inputs.context - 1, SEQUENCE_ROWS))
    frequencies = inputs.upload(torch.logspace(0, -4, len(frequencies)))
    return lambda step: [inputs.ops.rope_cos_sin(step.take(positions), frequencies, amplitude)]


def _rotate(inputs: InputFactory, heads: Tensor, rotation: Tensor, head_size: int) -> Run:
    heads = inputs.activations(heads.shape[1])
    rotation = inputs.activations(rotation.shape[1])
    return lambda step: [inputs.ops.apply_rope(step.take(heads), step.take(rotation), head_size)]


class _EmptyPages:
    """Pages of its own for each sequence of a step, in caches like the given ones."""

    def __init__(self, inputs: InputFactory, step: SyntheticBatch, *like: Tensor) -> None:
        page_tokens = like[0].shape[2]
        each = pages_for(_STORE_START + SEQUENCE_ROWS, page_tokens)
        tables = torch.arange(len(step.lengths) * each).flip(0).view(-1, each)
        self.batch = inputs.batch(step, _STORE_START, tables)
        self.caches = [inputs.upload(torch.zeros(tables.numel(), *one.shape[1:]).to(one.dtype)) for one in like]
        positions = _STORE_START + step.rows
        self._pages = tables[step.owners, positions // page_tokens]
        self._offsets = positions % page_tokens

    def read(self) -> list[Tensor]:
        """Returns what each cache holds for the step's rows."""
        return [cache.cpu()[self._pages, :, self._offsets] for cache in self.caches]


def _store(inputs: InputFactory, heads: Tensor, cache: Tensor, batch: Batch) -> Run:
    heads = inputs.activations(heads.shape[1])

    def run(step: SyntheticBatch) -> list[Tensor]:
        pages = _EmptyPages(inputs, step, cache)
        inputs.ops.store_kv(step.take(heads), pages.caches[0], pages.batch)
        return pages.read()

    return run


def _rotate_and_store(
    inputs: InputFactory,
    queries: Tensor,
    fresh: TensorPair,
    caches: TensorPair,
    norms: QKNorm | None,
    rotation: Tensor,
    batch: Batch,
) -> Run:
    queries, keys, values, rotation = (inputs.activations(like.shape[1]) for like in (queries, *fresh, rotation))
    if norms:
        norms = QKNorm(inputs.gain(norms.q_weight), inputs.gain(norms.k_weight), norms.epsilon)

    def run(step: SyntheticBatch) -> list[Tensor]:
        pages = _EmptyPages(inputs, step, *caches)
        rows = step.take(keys), step.take(values)
        targets = pages.caches[0], pages.caches[1]
        result = inputs.ops.rope_and_store_kv(
            step.take(queries), rows, targets, norms, step.take(rotation), pages.batch
        )
        return [result, *pages.read()]

    return run


def _inherit(inputs: InputFactory, cache: Tensor, batch: Batch) -> Run:
    """A tree of a trunk and one branch, which leave the trunk's page halfway. A row is one token of the two pages."""
    page_tokens = cache.shape[2]
    cache = inputs.upload(inputs.normal(2, *cache.shape[1:]).to(cache.dtype))
    tree = inputs.batch(SyntheticBatch((2, 1)), page_tokens // 2, torch.tensor([[1], [0]]))
    if batch.parents is not None:
        tree = replace(tree, parents=inputs.upload(torch.tensor([-1, 0, -1], dtype=torch.int32)))

    def run(step: SyntheticBatch) -> list[Tensor]:
        inputs.ops.copy_branch_kv(cache, tree)
        return [step.take(cache.cpu().transpose(1, 2).flatten(0, 1))]

    return run


def _attend(inputs: InputFactory, queries: Tensor, keys: Tensor, values: Tensor, batch: Batch) -> Run:
    end = min(inputs.context, _ATTENTION_END)
    table = inputs.shared_table(keys, end)
    keys, values = inputs.cache_pair((keys, values), table.numel())
    queries = inputs.activations(queries.shape[1])

    def run(step: SyntheticBatch) -> list[Tensor]:
        return [
            inputs.ops.paged_attention(step.take(queries), keys, values, inputs.batch(step, end - SEQUENCE_ROWS, table))
        ]

    return run


def _attend_latent(
    inputs: InputFactory, queries: TensorPair, caches: TensorPair, batch: Batch, scale: float, chosen: Tensor | None
) -> Run:
    end = min(inputs.context, _ATTENTION_END + (0 if chosen is None else chosen.shape[1]))
    start = end - SEQUENCE_ROWS
    table = inputs.shared_table(caches[0], end)
    caches = inputs.cache_pair(caches, table.numel())
    std = 1 / (scale * math.sqrt(caches[0].shape[3] + caches[1].shape[3]))  # The scores then have a deviation of one.
    plain, rotary = (inputs.activations(like.shape[1], std) for like in queries)
    if chosen is not None:
        positions = torch.zeros(SEQUENCE_ROWS, chosen.shape[1], dtype=torch.int32)
        for row in range(SEQUENCE_ROWS):
            some = inputs.permutation(start + row + 1)[: chosen.shape[1]]
            positions[row, : len(some)] = some.sort().values
        chosen = inputs.upload(positions)

    def run(step: SyntheticBatch) -> list[Tensor]:
        rows = step.take(plain), step.take(rotary)
        return [inputs.ops.mla_attention(rows, caches, inputs.batch(step, start, table), scale, step.take(chosen))]

    return run


def _choose(inputs: InputFactory, queries: Tensor, weights: Tensor, keys: Tensor, batch: Batch, count: int) -> Run:
    """All numbers are small integers, so every score is exact in any dtype and any order of summation."""
    end = min(inputs.context, _ATTENTION_END + count)
    start = end - SEQUENCE_ROWS
    table = inputs.shared_table(keys, end)
    keys = inputs.upload(inputs.integers(-2, 2, table.numel(), *keys.shape[1:]).float().to(keys.dtype))
    queries = inputs.upload(inputs.integers(-2, 2, SEQUENCE_ROWS, queries.shape[1]).float())
    weights = inputs.upload(inputs.integers(-1, 3, SEQUENCE_ROWS, weights.shape[1]).float())

    def run(step: SyntheticBatch) -> list[Tensor]:
        chosen = inputs.ops.indexer_topk(
            step.take(queries), step.take(weights), keys, inputs.batch(step, start, table), count
        )
        unused = torch.arange(count) > start + step.rows[:, None]
        return [chosen.cpu().masked_fill(unused, 0)]

    return run


def _continuing(
    inputs: InputFactory, states: Tensor, operation: Callable[[SyntheticBatch, Tensor, Batch], Tensor]
) -> Run:
    """Runs a short prefix into slot 0, and then the step from that slot, so that a state is both written and read."""
    prefix = SyntheticBatch((2,))

    def run(step: SyntheticBatch) -> list[Tensor]:
        slots = inputs.upload(torch.ones(1, *states.shape[1:])).repeat_interleave(1 + len(step.lengths), 0)
        operation(prefix, slots, inputs.batch(prefix, 0))
        return [operation(step, slots, inputs.batch(step, len(prefix.rows), old_slot=0))]

    return run


def _convolve(inputs: InputFactory, source: Tensor, taps: Tensor, states: Tensor, batch: Batch) -> Run:
    source = inputs.activations(source.shape[1])
    taps = inputs.upload(inputs.normal(*taps.shape, std=0.5))

    def convolve(step: SyntheticBatch, slots: Tensor, batch: Batch) -> Tensor:
        return inputs.ops.causal_conv1d(step.take(source), taps, slots, batch)

    return _continuing(inputs, states, convolve)


def _recur(inputs: InputFactory, source: Tensor, controls: Tensor, decay: Tensor, states: Tensor, batch: Batch) -> Run:
    source = inputs.activations(source.shape[1])
    controls = inputs.activations(controls.shape[1])
    decay = inputs.upload(-2 * inputs.uniform(len(decay)))

    def recur(step: SyntheticBatch, slots: Tensor, batch: Batch) -> Tensor:
        return inputs.ops.gated_delta_rule(step.take(source), step.take(controls), decay, slots, batch)

    return _continuing(inputs, states, recur)


def _sample(inputs: InputFactory, logits: Tensor, draws: list[RowSampling], scores: Tensor | None) -> Run:
    """The result is the id and the logprob of each row's token, and of the first row's likeliest tokens."""
    vocabulary = logits.shape[1]
    values = inputs.normal(len(_DRAWS), vocabulary).log_softmax(1) + math.log(_TAIL_MASS)
    values[:, torch.linspace(0, vocabulary - 1, len(_LEADERS)).long()] = torch.tensor(_LEADERS).log()
    logits = inputs.upload(values + 10)

    def run(step: SyntheticBatch) -> list[Tensor]:
        tokens = inputs.ops.sample(step.take(logits), [_DRAWS[row] for row in step.rows.tolist()])
        ids = torch.full((len(tokens), 1 + _DRAWS[0].top_logprobs), -1, dtype=torch.int32)
        logprobs = torch.zeros(ids.shape)
        for row, token in enumerate(tokens):
            for column, entry in enumerate([(token.id, token.logprob), *token.top] if token else []):
                ids[row, column], logprobs[row, column] = entry
        return [ids, logprobs]

    return run


class OperationCase(NamedTuple):
    build: Callable[..., Run]
    rounds: bool = False  # whether a back end may round intermediate results to the served dtype
    rows: int = SEQUENCE_ROWS  # of its sequence
    batched: bool = True  # whether it also runs in large batches


CASES = {
    "embed": OperationCase(_embed),
    "rms_norm": OperationCase(_rms_norm),
    "layer_norm": OperationCase(_layer_norm),
    "sigmoid_gate": OperationCase(_sigmoid_gate),
    "silu_gate": OperationCase(_silu_gate),
    "linear": OperationCase(_linear),
    "gated_linear": OperationCase(_gated_linear),
    "head_linear": OperationCase(_head_linear),
    "route": OperationCase(_route),
    "mix": OperationCase(_mix, rounds=True),
    "rotation": OperationCase(_rotation),
    "rotate": OperationCase(_rotate),
    "store": OperationCase(_store),
    "rotate_and_store": OperationCase(_rotate_and_store),
    "inherit": OperationCase(_inherit, batched=False),
    "attend": OperationCase(_attend, rounds=True),
    "attend_latent": OperationCase(_attend_latent, rounds=True),
    "choose": OperationCase(_choose),
    "convolve": OperationCase(_convolve),
    "recur": OperationCase(_recur),
    "sample": OperationCase(_sample, rows=len(_DRAWS), batched=False),  # The probe samples in a full batch.
}
"""By the name of the back end's method."""
