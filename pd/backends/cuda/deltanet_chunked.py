"""The prefill formula of the gated delta rule, which takes a block of DELTA_BLOCK_TOKENS tokens at once.

Let S be the state before a block, and let the rows of Q, K and V belong to its tokens, with Q and K normalized. Let
D[i, j] be the decay after token j up to and including token i, d[i] that from the block's start, and e the last row of
D. Then the block's updates U, its results O and the next state are

    U = T (V - d K S)    where T = inverse(I + beta (D * K K^T, below the diagonal)) beta
    O = d Q S + P U      where P = D * Q K^T, on and below the diagonal
    S = d[-1] S + K^T (e U)

T, P and the factors do not depend on S, so one kernel computes them for all blocks in parallel. A second one carries
the state through each sequence's blocks. It holds the state transposed, so that the left operand of every product has
the 64 rows that Hopper's instruction needs, and is already in registers. Q and K enter the products as they are stored,
and their norms are part of the factors. The other operands are rounded to the dtype of Q and K.

Blocks lie at absolute positions, and the state is float32 between blocks as it is between steps. So the boundaries
between chunks change no bit.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pd.backends.base import DELTA_BLOCK_TOKENS, L2_NORM_EPSILON, Batch
from pd.backends.cuda.dtypes import TRITON_DTYPES, dot, load_as, store_rounded
from pd.backends.cuda.formulas import (
    BatchIndex,
    batch_index,
    count_sequences,
    max_sequences,
    sequence_rows,
    takes_prefill_formula,
)
from pd.backends.cuda.launcher import StridedRows, TritonLauncher, ceil_div, next_power_of_2, strided_rows

_BLOCK = tl.constexpr(DELTA_BLOCK_TOKENS)
_EPSILON = tl.constexpr(L2_NORM_EPSILON)
_SEARCH_SEQUENCES = tl.constexpr(128)  # how many sequences a program looks at in one go

_MAX_LANES = 16
_TOKENS_PER_LANE = 64
"""A lane is a set of programs that covers one state, and takes sequences in turn. A larger batch gets more lanes."""


class _DeltaShape(NamedTuple):
    """The compile-time constants of both kernels."""

    NUM_HEADS: tl.constexpr  # value heads
    GROUP_SIZE: tl.constexpr  # value heads for each key head
    KEY_DIM: tl.constexpr
    VALUE_DIM: tl.constexpr
    BLOCK_K: tl.constexpr  # KEY_DIM, padded
    BLOCK_V: tl.constexpr  # the columns of a state that one program carries
    DTYPE: tl.constexpr


class _BlockTerms(NamedTuple):
    """What a block needs apart from the state. Each token has its own row of the matrices, and its own factors."""

    update_weights: Tensor  # [tokens, heads, DELTA_BLOCK_TOKENS]: T
    output_weights: Tensor  # the same: P
    key_factors: Tensor  # [tokens, heads]: d over the key's norm
    query_factors: Tensor  # the same: d over the query's norm
    update_factors: Tensor  # the same: e over the key's norm
    decays: Tensor  # the same: d


def chunked_delta_rule(
    ops: TritonLauncher, qkv: Tensor, ab: Tensor, decay: Tensor, states: Tensor, batch: Batch, out: Tensor
) -> None:
    """Writes the prefill tokens' rows of `out`, and the state after each sequence's last block to its new slot."""
    num_tokens = len(qkv)
    _, num_heads, key_dim, value_dim = states.shape
    is_float32 = qkv.dtype is torch.float32
    block_v = 16 if is_float32 else 64
    shape = _DeltaShape(
        NUM_HEADS=tl.constexpr(num_heads),
        GROUP_SIZE=tl.constexpr(num_heads * 2 * key_dim // (qkv.shape[1] - num_heads * value_dim)),
        KEY_DIM=tl.constexpr(key_dim),
        VALUE_DIM=tl.constexpr(value_dim),
        BLOCK_K=tl.constexpr(max(16, next_power_of_2(key_dim))),
        BLOCK_V=tl.constexpr(block_v),
        DTYPE=tl.constexpr(TRITON_DTYPES[qkv.dtype]),
    )
    matrices = (ops.empty(num_tokens, num_heads, DELTA_BLOCK_TOKENS, dtype=qkv.dtype) for _ in range(2))
    factors = (ops.empty(num_tokens, num_heads, dtype=torch.float32) for _ in range(4))
    terms = _BlockTerms(*matrices, *factors)

    ops.launch(
        _block_terms_kernel,
        (ceil_div(num_tokens, DELTA_BLOCK_TOKENS), num_heads),
        *(strided_rows(qkv), strided_rows(ab), decay, terms, batch_index(batch), num_tokens, shape),
        num_warps=4 if is_float32 else 1,
    )
    num_lanes = min(max_sequences(batch), ceil_div(num_tokens, _TOKENS_PER_LANE), _MAX_LANES)
    ops.launch(
        _chunked_delta_rule_kernel,
        (ceil_div(value_dim, block_v), num_heads, num_lanes),
        *(strided_rows(qkv), terms, out, states, states.stride(0), batch.state_slots),
        *(batch_index(batch), num_tokens, shape),
        STAGES=1 if ops.is_amd else 4,
        num_warps=4,
    )


@triton.jit
def log_decay(a: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor) -> tl.tensor:
    """Returns `-exp(a_log) * softplus(a + dt_bias)`, the logarithm of the factor by which a token decays the state.

    A series replaces the softplus's logarithm where `exp(-abs(x))` is small. Adding it to one would round away digits
    that a head with a slow decay needs.
    """
    x = a + dt_bias
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return -tl.exp(a_log) * (tl.maximum(x, 0.0) + tl.where(small < 1 / 32, series, tl.log(1 + small)))


@triton.jit(do_not_specialize=["num_tokens"])
def _block_terms_kernel(
    qkv: StridedRows,  # [num_tokens, key heads, 2 * KEY_DIM + GROUP_SIZE * VALUE_DIM]
    ab: StridedRows,  # [num_tokens, 2, NUM_HEADS]
    decay_ptr: tl.tensor,  # [2, NUM_HEADS]: A_log and dt_bias
    terms: _BlockTerms,
    batch: BatchIndex,
    num_tokens: tl.tensor,
    shape: _DeltaShape,
) -> None:
    """Computes one head's terms of the blocks that begin in a run of _BLOCK rows. That is seldom more than one."""
    row = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    position = tl.load(batch.positions + row, row < num_tokens, other=0)
    begins_block = takes_prefill_formula(batch, row, num_tokens) & (position % _BLOCK == 0)
    first = tl.min(tl.where(begins_block, row, num_tokens), 0)
    while first < num_tokens:
        _, prefill_stop, _ = sequence_rows(batch, tl.load(batch.seq_ids + first), num_tokens)
        _store_block_terms(qkv, ab, decay_ptr, terms, tl.program_id(1), first, prefill_stop, shape)
        first = tl.min(tl.where(begins_block & (row > first), row, num_tokens), 0)


@triton.jit
def _store_block_terms(
    qkv: StridedRows,
    ab: StridedRows,
    decay_ptr: tl.tensor,
    terms: _BlockTerms,
    head: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    shape: _DeltaShape,
) -> None:
    """Computes the terms of the block that begins at row `first`. Rows from `stop` on neither decay nor update."""
    index = tl.arange(0, _BLOCK)
    i = index[:, None]
    j = index[None, :]
    token = first.to(tl.int64) + index
    mask = token < stop
    q, k = _load_queries_and_keys(qkv, head, token, mask, shape)
    key_products = dot(k, tl.trans(k), None, shape.DTYPE)
    q_scale = tl.rsqrt((_diagonal(dot(q, tl.trans(q), None, shape.DTYPE)) + _EPSILON) * shape.KEY_DIM)
    k_scale = tl.rsqrt(_diagonal(key_products) + _EPSILON)

    a_ptrs = ab.ptr + token * ab.stride + head
    beta = tl.sigmoid(tl.load(a_ptrs + shape.NUM_HEADS, mask, other=0.0))
    a = tl.load(a_ptrs, mask, other=0.0)
    gate = tl.where(mask, log_decay(a, tl.load(decay_ptr + head), tl.load(decay_ptr + shape.NUM_HEADS + head)), 0.0)
    # Each span is summed by itself. A difference of two running sums would lose its digits after one strong decay.
    decay_between = tl.exp(tl.cumsum(tl.where(i > j, gate[:, None], 0.0), 0))
    decay_before = tl.exp(tl.sum(tl.where(j <= i, gate[None, :], 0.0), 1))
    decay_after = tl.exp(tl.sum(tl.where(j > i, gate[None, :], 0.0), 1))

    pair_factors = decay_between * k_scale[None, :]
    update_weights = _invert_unit_lower(key_products * pair_factors * (beta * k_scale)[:, None]) * beta[None, :]
    output_weights = tl.where(j <= i, dot(q, tl.trans(k), None, shape.DTYPE) * pair_factors * q_scale[:, None], 0.0)

    entry = token * shape.NUM_HEADS + head
    store_rounded(terms.update_weights + entry[:, None] * _BLOCK + j, update_weights, mask[:, None])
    store_rounded(terms.output_weights + entry[:, None] * _BLOCK + j, output_weights, mask[:, None])
    tl.store(terms.key_factors + entry, decay_before * k_scale, mask)
    tl.store(terms.query_factors + entry, decay_before * q_scale, mask)
    tl.store(terms.update_factors + entry, decay_after * k_scale, mask)
    tl.store(terms.decays + entry, decay_before, mask)


@triton.jit
def _load_queries_and_keys(
    qkv: StridedRows, head: tl.tensor, token: tl.tensor, mask: tl.tensor, shape: _DeltaShape
) -> tuple[tl.tensor, ...]:
    """Returns a block's queries and keys, each as [_BLOCK, BLOCK_K]."""
    offs_k = tl.arange(0, shape.BLOCK_K)[None, :]
    q_ptrs = _key_head_ptrs(qkv, head, token, shape)[:, None] + offs_k
    tile_mask = mask[:, None] & (offs_k < shape.KEY_DIM)
    return load_as(q_ptrs, tile_mask, shape.DTYPE), load_as(q_ptrs + shape.KEY_DIM, tile_mask, shape.DTYPE)


@triton.jit
def _key_head_ptrs(qkv: StridedRows, head: tl.tensor, token: tl.tensor, shape: _DeltaShape) -> tl.tensor:
    """Returns, for each token, where the query, the key and the values of a value head's key head begin."""
    key_head = head // shape.GROUP_SIZE
    return qkv.ptr + token * qkv.stride + key_head * (2 * shape.KEY_DIM + shape.GROUP_SIZE * shape.VALUE_DIM)


@triton.jit
def _diagonal(matrix: tl.tensor) -> tl.tensor:
    index = tl.arange(0, _BLOCK)
    return tl.sum(tl.where(index[:, None] == index[None, :], matrix, 0.0), 1)


@triton.jit
def _invert_unit_lower(matrix: tl.tensor) -> tl.tensor:
    """Returns the inverse of the identity plus the part of a matrix that lies below the diagonal.

    It inverts the diagonal blocks of size 2, and doubles their size in each step: the inverse of [[A, 0], [C, B]] has
    `-inverse(B) C inverse(A)` in its corner. A power series would cancel badly when a block repeats a key.
    """
    i = tl.arange(0, _BLOCK)[:, None]
    j = tl.arange(0, _BLOCK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i > j) & (i // 2 == j // 2), -matrix, 0.0))
    size = 2
    while size < _BLOCK:
        corners = tl.where((i > j) & ((i ^ j) >= size) & ((i ^ j) < 2 * size), matrix, 0.0)
        inverse -= dot(dot(inverse, corners, None, tl.float32), inverse, None, tl.float32)
        size *= 2
    return inverse


@triton.jit(do_not_specialize=["num_tokens"])
def _chunked_delta_rule_kernel(
    qkv: StridedRows,
    terms: _BlockTerms,
    out_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, VALUE_DIM]
    states_ptr: tl.tensor,  # [slots, NUM_HEADS, KEY_DIM, VALUE_DIM]
    slot_stride: tl.tensor,
    state_slots_ptr: tl.tensor,  # [sequences, 2]: the slot to read, and the slot to write
    batch: BatchIndex,
    num_tokens: tl.tensor,
    shape: _DeltaShape,
    STAGES: tl.constexpr,
) -> None:
    """Carries BLOCK_V columns of one head's state through the blocks of each sequence of one lane."""
    head = tl.program_id(1)
    offs_v = tl.program_id(0) * shape.BLOCK_V + tl.arange(0, shape.BLOCK_V)
    offs_k = tl.arange(0, shape.BLOCK_K)[None, :]
    state_offsets = (head * shape.KEY_DIM + offs_k) * shape.VALUE_DIM + offs_v[:, None]  # [BLOCK_V, BLOCK_K]
    state_mask = (offs_k < shape.KEY_DIM) & (offs_v[:, None] < shape.VALUE_DIM)

    num_seqs = count_sequences(batch, num_tokens)
    seq = _next_prefill_sequence(batch, tl.program_id(2), tl.num_programs(2), num_seqs, num_tokens)
    while seq < num_seqs:
        start, stop, _ = sequence_rows(batch, seq, num_tokens)
        old_slot = tl.load(state_slots_ptr + 2 * seq).to(tl.int64)
        state = tl.zeros((shape.BLOCK_V, shape.BLOCK_K), tl.float32)
        if old_slot >= 0:
            state = tl.load(states_ptr + old_slot * slot_stride + state_offsets, state_mask, other=0.0)
        for first in tl.range(start, stop, _BLOCK, num_stages=STAGES):
            state = _run_block(state, qkv, terms, out_ptr, head, offs_v, first, stop, shape)
        new_slot = tl.load(state_slots_ptr + 2 * seq + 1).to(tl.int64)
        tl.store(states_ptr + new_slot * slot_stride + state_offsets, state, state_mask)
        seq = _next_prefill_sequence(batch, seq + tl.num_programs(2), tl.num_programs(2), num_seqs, num_tokens)


@triton.jit
def _next_prefill_sequence(
    batch: BatchIndex, first: tl.tensor, step: tl.tensor, num_seqs: tl.tensor, num_tokens: tl.tensor
) -> tl.tensor:
    """Returns the first of `first`, `first + step` and so on that has prefill tokens, or `num_seqs` if none has."""
    found = num_seqs
    while (first < num_seqs) & (found == num_seqs):
        seq = first + step * tl.arange(0, _SEARCH_SEQUENCES)
        start, stop, _ = sequence_rows(batch, tl.minimum(seq, num_seqs - 1), num_tokens)
        found = tl.min(tl.where((stop > start) & (seq < num_seqs), seq, num_seqs), 0)
        first += step * _SEARCH_SEQUENCES
    return found


@triton.jit
def _run_block(
    state: tl.tensor,  # [BLOCK_V, BLOCK_K]
    qkv: StridedRows,
    terms: _BlockTerms,
    out_ptr: tl.tensor,
    head: tl.tensor,
    offs_v: tl.tensor,  # [BLOCK_V]
    first: tl.tensor,
    stop: tl.tensor,
    shape: _DeltaShape,
) -> tl.tensor:
    """Stores the results of the block that begins at row `first`, and returns the state after it."""
    token = tl.cast(first, tl.int64) + tl.arange(0, _BLOCK)
    mask = token < stop
    q, k = _load_queries_and_keys(qkv, head, token, mask, shape)
    v_ptrs = _key_head_ptrs(qkv, head, token, shape) + 2 * shape.KEY_DIM + head % shape.GROUP_SIZE * shape.VALUE_DIM
    v_mask = mask[:, None] & (offs_v[None, :] < shape.VALUE_DIM)
    v = load_as(v_ptrs[:, None] + offs_v[None, :], v_mask, shape.DTYPE)  # [_BLOCK, BLOCK_V]

    entry = token * shape.NUM_HEADS + head
    weight_offsets = entry[:, None] * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    update_weights = load_as(terms.update_weights + weight_offsets, mask[:, None], shape.DTYPE)
    output_weights = load_as(terms.output_weights + weight_offsets, mask[:, None], shape.DTYPE)
    key_factors = tl.load(terms.key_factors + entry, mask, other=0.0)[None, :]
    query_factors = tl.load(terms.query_factors + entry, mask, other=0.0)[None, :]
    update_factors = tl.load(terms.update_factors + entry, mask, other=0.0)[None, :]
    last = tl.minimum(first + _BLOCK, stop).to(tl.int64) - 1
    block_decay = tl.load(terms.decays + last * shape.NUM_HEADS + head)

    # The values have a product of their own, since Triton prefetches 16-bit tiles only if they are its operands.
    updates = dot(tl.trans(v), tl.trans(update_weights), None, shape.DTYPE)  # [BLOCK_V, _BLOCK]
    predictions = dot(state, tl.trans(k), None, shape.DTYPE) * key_factors
    results = dot(state, tl.trans(q), None, shape.DTYPE) * query_factors
    updates = dot(-predictions, tl.trans(update_weights), updates, shape.DTYPE)
    results = dot(updates, tl.trans(output_weights), results, shape.DTYPE)
    store_rounded(out_ptr + entry[:, None] * shape.VALUE_DIM + offs_v[None, :], tl.trans(results), v_mask)
    return dot(updates * update_factors, k, state * block_decay, shape.DTYPE)
