"""Gated DeltaNet's causal convolution, and the decode formula of its recurrence.

Both go token by token, so the boundaries between chunks change no bit. They fuse a product with a sum only through an
explicit `tl.fma`, since the compiler could decide differently in each copy of an unrolled loop.

A sequence may read its state from the slot that it writes it to. In a tree of draft tokens a branch reads the state
that its parent writes, so one program takes the root chain and then all its branches, which follow it in the batch.
A branch has no tokens of the prefill formula, which `deltanet_chunked` has computed before the recurrence goes on.
"""

import triton
import triton.language as tl
from torch import Tensor

from pd.backends.base import L2_NORM_EPSILON, Batch
from pd.backends.cuda.deltanet_chunked import chunked_delta_rule, log_decay
from pd.backends.cuda.dtypes import load_as, store_rounded
from pd.backends.cuda.formulas import BatchIndex, batch_index, count_sequences, max_sequences, sequence_rows
from pd.backends.cuda.launcher import TritonLauncher, ceil_div, next_power_of_2

_BLOCK_CHANNELS = 512
_BLOCK_V = 16  # the columns of a state that one warp keeps in its registers


def causal_conv1d(ops: TritonLauncher, x: Tensor, weight: Tensor, states: Tensor, batch: Batch) -> Tensor:
    num_tokens, num_channels = x.shape
    out = x.new_empty(num_tokens, num_channels)
    _causal_conv1d_kernel[num_tokens, ceil_div(num_channels, _BLOCK_CHANNELS)](
        *(x, x.stride(0), out, weight, states, states.stride(0)),
        *(batch.seq_ids, batch.query_start_loc, *_state_arguments(batch)),
        NUM_CHANNELS=num_channels,
        HEAD_CHANNELS=num_channels // states.shape[1],
        WINDOW=len(weight),
        BLOCK=_BLOCK_CHANNELS,
        enable_fp_fusion=False,
    )
    return out


def _state_arguments(batch: Batch) -> tuple[Tensor, Tensor, int]:
    """Returns the arguments that tell both kernels where each sequence's state comes from.

    A batch without parents passes a stand-in and a flag instead of None. One compiled kernel then serves both kinds of
    batch, so its sums have the same order in both.
    """
    if batch.parents is None:
        return batch.state_slots, batch.query_start_loc, 0
    return batch.state_slots, batch.parents, 1


@triton.jit(do_not_specialize=["has_parents"])
def _causal_conv1d_kernel(
    x_ptr: tl.tensor,  # [tokens, NUM_CHANNELS]
    x_stride: tl.tensor,
    out_ptr: tl.tensor,  # [tokens, NUM_CHANNELS]
    weight_ptr: tl.tensor,  # [WINDOW, NUM_CHANNELS]
    states_ptr: tl.tensor,  # [slots, heads, WINDOW - 1, HEAD_CHANNELS]
    slot_stride: tl.tensor,
    seq_ids_ptr: tl.tensor,  # [tokens]
    query_start_loc_ptr: tl.tensor,  # [sequences + 1]
    state_slots_ptr: tl.tensor,  # [sequences, 2]: the slot to read, and the slot to write
    parents_ptr: tl.tensor,  # [sequences + 1]
    has_parents: tl.tensor,
    NUM_CHANNELS: tl.constexpr,
    HEAD_CHANNELS: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Convolves BLOCK channels of one token.

    The program of a root sequence's first token does more, since the old state must be read before it is overwritten.
    It takes every token that reads that state, writes the new state, and goes on through the sequence's branches.
    """
    token = tl.program_id(0)
    seq = tl.load(seq_ids_ptr + token)
    root_start = tl.load(query_start_loc_ptr + seq)
    if _is_branch(parents_ptr, has_parents, seq) or (token > root_start and token < root_start + WINDOW - 1):
        return

    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = channel < NUM_CHANNELS
    state_offsets = channel // HEAD_CHANNELS * (WINDOW - 1) * HEAD_CHANNELS + channel % HEAD_CHANNELS

    root = seq
    while (seq == root) | ((token == root_start) & _is_branch(parents_ptr, has_parents, seq)):
        start = tl.load(query_start_loc_ptr + seq)
        end = tl.minimum(tl.load(query_start_loc_ptr + seq + 1), tl.num_programs(0))
        old_slot = tl.load(state_slots_ptr + 2 * seq).to(tl.int64)
        new_slot = tl.load(state_slots_ptr + 2 * seq + 1).to(tl.int64)
        x_ptrs = x_ptr + start.to(tl.int64) * x_stride + channel
        old_end_ptrs = states_ptr + old_slot * slot_stride + state_offsets + (WINDOW - 1) * HEAD_CHANNELS

        stop = tl.where(seq == root, tl.minimum(tl.maximum(token + 1, start + WINDOW - 1), end), end)
        for current in range(tl.maximum(token, start), stop):
            acc = tl.zeros([BLOCK], tl.float32)
            for tap in tl.static_range(WINDOW):
                index = current - start + 1 - WINDOW + tap
                x = _load_input(index, x_ptrs, x_stride, old_end_ptrs, HEAD_CHANNELS, old_slot, mask)
                acc = tl.fma(tl.load(weight_ptr + tap * NUM_CHANNELS + channel, mask), x, acc)
            store_rounded(out_ptr + tl.cast(current, tl.int64) * NUM_CHANNELS + channel, acc * tl.sigmoid(acc), mask)

        if token == root_start:
            for tap in tl.static_range(WINDOW - 1):
                kept_index = end - start + 1 - WINDOW + tap
                kept = _load_input(kept_index, x_ptrs, x_stride, old_end_ptrs, HEAD_CHANNELS, old_slot, mask)
                tl.debug_barrier()
                tl.store(states_ptr + new_slot * slot_stride + state_offsets + tap * HEAD_CHANNELS, kept, mask)
            tl.debug_barrier()
        seq += 1


@triton.jit
def _is_branch(parents_ptr: tl.tensor, has_parents: tl.tensor, seq: tl.tensor) -> tl.tensor:
    return tl.load(parents_ptr + seq, has_parents != 0, other=-1) >= 0


@triton.jit
def _load_input(
    index: tl.tensor,
    x_ptrs: tl.tensor,
    x_stride: tl.tensor,
    old_end_ptrs: tl.tensor,
    HEAD_CHANNELS: tl.constexpr,
    old_slot: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    """Loads the input at an index into the sequence's query. A negative index counts back from the old state's end."""
    index += tl.zeros(mask.shape, tl.int64)
    new = load_as(x_ptrs + index * x_stride, mask & (index >= 0))
    return tl.where(index >= 0, new, _load_state(old_end_ptrs + index * HEAD_CHANNELS, old_slot, mask & (index < 0)))


@triton.jit
def _load_state(ptrs: tl.tensor, slot: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Loads from a state slot, or returns zeros if the slot is negative.

    The slot is broadcast before the comparison, since Triton's interpreter cannot broadcast a boolean scalar.
    """
    return tl.load(ptrs, mask & (tl.broadcast_to(slot, mask.shape) >= 0), other=0.0)


def gated_delta_rule(
    ops: TritonLauncher, qkv: Tensor, ab: Tensor, decay: Tensor, states: Tensor, batch: Batch
) -> Tensor:
    num_tokens = len(qkv)
    _, num_heads, key_dim, value_dim = states.shape
    out = qkv.new_empty(num_tokens, num_heads * value_dim)
    chunked_delta_rule(ops, qkv, ab, decay, states, batch, out)
    _delta_rule_kernel[ceil_div(value_dim, _BLOCK_V), num_heads, max_sequences(batch)](
        *(qkv, qkv.stride(0), ab, ab.stride(0), decay, out, states, states.stride(0)),
        *(batch_index(batch), *_state_arguments(batch), num_tokens),
        NUM_HEADS=num_heads,
        GROUP_SIZE=num_heads * 2 * key_dim // (qkv.shape[1] - num_heads * value_dim),
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        BLOCK_K=next_power_of_2(key_dim),
        BLOCK_V=_BLOCK_V,
        EPSILON=L2_NORM_EPSILON,
        num_warps=1,
        enable_fp_fusion=False,
    )
    return out


@triton.jit(do_not_specialize=["has_parents", "num_tokens"])
def _delta_rule_kernel(
    qkv_ptr: tl.tensor,  # [num_tokens, key heads, 2 * KEY_DIM + GROUP_SIZE * VALUE_DIM]
    qkv_stride: tl.tensor,
    ab_ptr: tl.tensor,  # [num_tokens, 2, NUM_HEADS]: the inputs of the decay gate (a) and of beta (b)
    ab_stride: tl.tensor,
    decay_ptr: tl.tensor,  # [2, NUM_HEADS]: A_log and dt_bias
    out_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, VALUE_DIM]
    states_ptr: tl.tensor,  # [slots, NUM_HEADS, KEY_DIM, VALUE_DIM]
    slot_stride: tl.tensor,
    batch: BatchIndex,
    state_slots_ptr: tl.tensor,
    parents_ptr: tl.tensor,
    has_parents: tl.tensor,
    num_tokens: tl.tensor,
    NUM_HEADS: tl.constexpr,  # value heads
    GROUP_SIZE: tl.constexpr,  # value heads for each key head
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    EPSILON: tl.constexpr,
) -> None:
    """Carries BLOCK_V columns of one head's state through a root sequence's decode tokens, and then its branches."""
    head = tl.program_id(1)
    root = tl.program_id(2)
    if (root >= count_sequences(batch, num_tokens)) | _is_branch(parents_ptr, has_parents, root):
        return

    offs_k = tl.arange(0, BLOCK_K)
    offs_v = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)
    k_mask = offs_k < KEY_DIM
    v_mask = offs_v < VALUE_DIM
    state_ptrs = states_ptr + (head * KEY_DIM + offs_k[:, None]) * VALUE_DIM + offs_v[None, :]  # as if in slot 0
    state_mask = k_mask[:, None] & v_mask[None, :]
    qkv_ptr += head // GROUP_SIZE * (2 * KEY_DIM + GROUP_SIZE * VALUE_DIM)
    a_log = tl.load(decay_ptr + head)
    dt_bias = tl.load(decay_ptr + NUM_HEADS + head)

    seq = root
    while (seq == root) | _is_branch(parents_ptr, has_parents, seq):
        old_slot = tl.load(state_slots_ptr + 2 * seq).to(tl.int64)
        new_slot = tl.load(state_slots_ptr + 2 * seq + 1).to(tl.int64)
        start, decode_start, end = sequence_rows(batch, seq, num_tokens)
        slot = tl.where(decode_start > start, new_slot, old_slot)  # The prefill formula has written the new slot.
        state = _load_state(state_ptrs + slot * slot_stride, slot, state_mask)  # [BLOCK_K, BLOCK_V]
        for index in tl.range(decode_start, end, num_stages=3):
            token = tl.cast(index, tl.int64)
            token_ptr = qkv_ptr + token * qkv_stride
            a_ptr = ab_ptr + token * ab_stride + head
            q = load_as(token_ptr + offs_k, k_mask)
            k = load_as(token_ptr + KEY_DIM + offs_k, k_mask)
            v = load_as(token_ptr + 2 * KEY_DIM + head % GROUP_SIZE * VALUE_DIM + offs_v, v_mask)
            q_scale = tl.rsqrt((tl.sum(q * q) + EPSILON) * KEY_DIM)
            k_scale = tl.rsqrt(tl.sum(k * k) + EPSILON)

            state *= tl.exp(log_decay(tl.load(a_ptr), a_log, dt_bias))
            error = v - tl.sum(k[:, None] * state, 0) * k_scale
            beta = tl.sigmoid(tl.load(a_ptr + NUM_HEADS))
            delta = error * beta
            state = tl.fma(k[:, None], (delta * k_scale)[None, :], state)
            result = tl.sum(q[:, None] * state, 0) * q_scale
            store_rounded(out_ptr + (token * NUM_HEADS + head) * VALUE_DIM + offs_v, result, v_mask)

        tl.store(state_ptrs + new_slot * slot_stride, state, state_mask)
        tl.debug_barrier()
        seq += 1
