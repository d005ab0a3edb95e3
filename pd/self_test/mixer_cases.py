"""Builds the synthetic calls of the operations through which a token sees earlier tokens, as `cases` describes."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from pd.backends.base import DELTA_BLOCK_TOKENS, Batch, MLAWeights, TensorPair
from pd.self_test.inputs import SEQUENCE_TOKENS, InputFactory, Run, SyntheticBatch

_ATTENTION_END = 520
"""The last tokens of a context this long lie on both sides of a boundary between the attention kernels' KV splits."""

_EXPANSION_END = _ATTENTION_END + 4096
"""Expanded MLA has scratch memory for the keys of one context this long, but not for those of a large batch of them."""


def paged_attention(inputs: InputFactory, queries: Tensor, keys: Tensor, values: Tensor, batch: Batch) -> Run:
    end = min(inputs.context, _ATTENTION_END)
    table = inputs.shared_table(keys, end)
    keys, values = inputs.cache_pair((keys, values), table.numel())
    queries = inputs.activations(queries.shape[1])

    def run(step: SyntheticBatch) -> list[Tensor]:
        batch = inputs.batch(step, end - SEQUENCE_TOKENS, table)
        return [inputs.ops.paged_attention(step.take(queries), keys, values, batch)]

    return run


def mla_attention(
    inputs: InputFactory,
    queries: TensorPair,
    caches: TensorPair,
    batch: Batch,
    scale: float,
    topk_indices: Tensor | None,
) -> Run:
    end = min(inputs.context, _ATTENTION_END + (0 if topk_indices is None else topk_indices.shape[1]))
    start = end - SEQUENCE_TOKENS
    table = inputs.shared_table(caches[0], end)
    caches = inputs.cache_pair(caches, table.numel())
    std = 1 / (scale * math.sqrt(caches[0].shape[3] + caches[1].shape[3]))  # The scores then have a deviation of one.
    q_nope, q_rope = (inputs.activations(like.shape[1], std) for like in queries)
    if topk_indices is not None:
        positions = torch.zeros(SEQUENCE_TOKENS, topk_indices.shape[1], dtype=torch.int32)
        for row in range(SEQUENCE_TOKENS):
            visible = inputs.permutation(start + row + 1)[: topk_indices.shape[1]]
            positions[row, : len(visible)] = visible.sort().values
        topk_indices = inputs.upload(positions)

    def run(step: SyntheticBatch) -> list[Tensor]:
        queries = step.take(q_nope), step.take(q_rope)
        batch = inputs.batch(step, start, table)
        return [inputs.ops.mla_attention(queries, caches, batch, scale, step.take(topk_indices))]

    return run


def dense_mla_attention(
    inputs: InputFactory, queries: TensorPair, caches: TensorPair, weights: MLAWeights, batch: Batch, scale: float
) -> Run:
    """Gives the first half of the sequence the prefill formula."""
    end = min(inputs.context, _EXPANSION_END)
    table = inputs.shared_table(caches[0], end)
    caches = inputs.cache_pair(caches, table.numel())
    w_k, w_uk = inputs.stack_and_transpose(weights.w_k)
    w_uv, _ = inputs.stack_and_transpose(weights.w_uv)
    std = 1 / (scale * math.sqrt(w_k.out_features + caches[1].shape[3]))  # The scores then have a deviation of one.
    q_nope, q_rope = (inputs.activations(like.shape[1], std) for like in queries)

    def run(step: SyntheticBatch) -> list[Tensor]:
        queries = step.take(q_nope), step.take(q_rope)
        batch = inputs.batch(step, end - SEQUENCE_TOKENS, table, prefill_end=end - SEQUENCE_TOKENS // 2)
        return [inputs.ops.dense_mla_attention(queries, caches, MLAWeights(w_uk, w_k, w_uv), batch, scale)]

    return run


def indexer_topk(inputs: InputFactory, queries: Tensor, weights: Tensor, keys: Tensor, batch: Batch, top_k: int) -> Run:
    """Uses only small integers, so that every score is exact in any dtype and in any order of summation."""
    end = min(inputs.context, _ATTENTION_END + top_k)
    start = end - SEQUENCE_TOKENS
    table = inputs.shared_table(keys, end)
    keys = inputs.upload(inputs.integers(-2, 2, table.numel(), *keys.shape[1:]).float().to(keys.dtype))
    queries = inputs.upload(inputs.integers(-2, 2, SEQUENCE_TOKENS, queries.shape[1]).float())
    weights = inputs.upload(inputs.integers(-1, 3, SEQUENCE_TOKENS, weights.shape[1]).float())

    def run(step: SyntheticBatch) -> list[Tensor]:
        batch = inputs.batch(step, start, table)
        indices = inputs.ops.indexer_topk(step.take(queries), step.take(weights), keys, batch, top_k)
        unused = torch.arange(top_k) > start + step.rows[:, None]
        return [indices.cpu().masked_fill(unused, 0)]

    return run


def _with_prefix(
    inputs: InputFactory,
    states: Tensor,
    operation: Callable[[SyntheticBatch, Tensor, Batch], Tensor],
    prefix_tokens: int = 2,
    prefill_end: int = 0,
) -> Run:
    """Runs a short prefix into state slot 0, and then the batch from that slot, so that a state is written and read."""
    prefix = SyntheticBatch((prefix_tokens,))

    def run(step: SyntheticBatch) -> list[Tensor]:
        slots = inputs.upload(torch.ones(1, *states.shape[1:])).repeat_interleave(1 + len(step.lengths), 0)
        operation(prefix, slots, inputs.batch(prefix, 0, prefill_end=prefill_end))
        return [operation(step, slots, inputs.batch(step, prefix_tokens, old_slot=0, prefill_end=prefill_end))]

    return run


def causal_conv1d(inputs: InputFactory, x: Tensor, weight: Tensor, states: Tensor, batch: Batch) -> Run:
    x = inputs.activations(x.shape[1])
    weight = inputs.upload(inputs.normal(*weight.shape, std=0.5))

    def operation(step: SyntheticBatch, slots: Tensor, batch: Batch) -> Tensor:
        return inputs.ops.causal_conv1d(step.take(x), weight, slots, batch)

    return _with_prefix(inputs, states, operation)


def gated_delta_rule(inputs: InputFactory, qkv: Tensor, ab: Tensor, decay: Tensor, states: Tensor, batch: Batch) -> Run:
    """Runs the decode formula alone, and then a sequence that changes from the prefill formula to it."""
    qkv = inputs.activations(qkv.shape[1])
    ab = inputs.activations(ab.shape[1])
    decay = inputs.upload(-2 * inputs.uniform(len(decay)))

    def operation(step: SyntheticBatch, slots: Tensor, batch: Batch) -> Tensor:
        rows = (step.rows % SEQUENCE_TOKENS).to(qkv.device)
        return inputs.ops.gated_delta_rule(qkv[rows], ab[rows], decay, slots, batch)

    decode = _with_prefix(inputs, states, operation)
    prefix_tokens = 2 * DELTA_BLOCK_TOKENS
    prefill = _with_prefix(inputs, states, operation, prefix_tokens, prefill_end=prefix_tokens + SEQUENCE_TOKENS // 2)

    def run(step: SyntheticBatch) -> list[Tensor]:
        # A batch may not cut a block, so each sequence runs to the end of its own, and the extra rows are dropped.
        whole_blocks = SyntheticBatch(tuple(max(length, SEQUENCE_TOKENS // 2) for length in step.lengths))
        is_wanted = whole_blocks.rows < torch.tensor(step.lengths)[whole_blocks.seq_ids]
        return [*decode(step), *(result.cpu()[is_wanted] for result in prefill(whole_blocks))]

    return run
