"""Gated DeltaNet's convolution and recurrence.

The convolution and the recurrence's decode formula go token by token, so chunking cannot change a result. The prefill
formula, in `delta_block`, takes blocks whose borders are absolute positions.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pd.backends.base import DELTA_BLOCK_TOKENS, L2_NORM_EPSILON, Batch
from pd.backends.cpu.delta_block import advance_block, block_floats, init_block, load_state, set_gates, store_state
from pd.backends.cpu.formulas import first_decode_row
from pd.backends.cpu.jit import Floats, Ints, Pointer, inline, routine
from pd.backends.cpu.kernel_graph import KernelCall
from pd.backends.cpu.launcher import CpuKernelLauncher, pointer, require_whole_vectors, with_stride
from pd.backends.cpu.rowwise import TASK_ROWS, sum_of_squares
from pd.backends.cpu.scalars import exp, log1p
from pd.backends.cpu.softmax import copy_scaled
from pd.backends.cpu.vectors import LANES, Vector, fma, load, silu, splat, store


class CausalConvArgs(NamedTuple):
    x: Floats  # [tokens, channels]
    x_stride: int
    out: Floats  # [tokens, channels]
    channels: int
    states: Floats  # [slots, heads, window - 1, head_channels]
    slot_stride: int
    seq_ids: Ints
    query_start_loc: Ints
    state_slots: Ints  # [sequences, 2]: the slot to read, and the slot to write
    parents: Ints
    has_parents: int
    weight: Floats  # [window, channels]
    window: int
    head_channels: int


def causal_conv1d(ops: CpuKernelLauncher, x: Tensor, weight: Tensor, states: Tensor, batch: Batch) -> Tensor:
    out = ops.empty(*x.shape)
    num_heads = states.shape[1]
    head_channels = x.shape[1] // num_heads
    require_whole_vectors("a linear-attention head", head_channels)
    args = CausalConvArgs(
        *with_stride(x),
        *with_stride(out),
        *with_stride(states),
        seq_ids=pointer(batch.seq_ids),
        query_start_loc=pointer(batch.query_start_loc),
        state_slots=pointer(batch.state_slots),
        parents=pointer(batch.parents, torch.int32),
        has_parents=int(batch.parents is not None),
        weight=pointer(weight),
        window=len(weight),
        head_channels=head_channels,
    )
    ops.launch(KernelCall(_causal_conv1d, args, TASK_ROWS, parts=num_heads), len(x))
    return out


@inline
def _is_branch(args: "CausalConvArgs | DeltaRuleArgs", seq: int) -> bool:
    return args.has_parents != 0 and args.parents[seq] >= 0


@inline
def _tree_end(args: "CausalConvArgs | DeltaRuleArgs", root_seq: int) -> int:
    """Returns the row after those of a sequence and all its branches."""
    seq = root_seq + 1
    while _is_branch(args, seq):
        seq += 1
    return args.query_start_loc[seq]


@inline
def _conv_state(args: CausalConvArgs, slot: int, head: int) -> Floats:
    return args.states + (slot * args.slot_stride + head * (args.window - 1) * args.head_channels)


@inline
def _load_input(args: CausalConvArgs, seq: int, row: int, head: int, index: int) -> Vector:
    """Loads a vector of a row's channels. A row before the sequence's first comes from its state."""
    rows_before = args.query_start_loc[seq] - row
    read_slot = args.state_slots[2 * seq]
    if rows_before <= 0:
        return load(args.x + (row * args.x_stride + head * args.head_channels + index))
    if read_slot < 0:
        return splat(0.0)
    return load(_conv_state(args, read_slot, head) + ((args.window - 1 - rows_before) * args.head_channels + index))


@inline
def _convolve_row(args: CausalConvArgs, row: int, head: int) -> None:
    """Computes one head of one token. A sequence's last token also writes the new state."""
    seq = args.seq_ids[row]
    oldest_row = row + 1 - args.window
    for index in range(0, args.head_channels, LANES):
        channel = head * args.head_channels + index
        acc = splat(0.0)
        for tap in range(args.window):
            value = _load_input(args, seq, oldest_row + tap, head, index)
            acc = fma(load(args.weight + (tap * args.channels + channel)), value, acc)
            if tap > 0 and row + 1 == args.query_start_loc[seq + 1]:
                new_state = _conv_state(args, args.state_slots[2 * seq + 1], head)
                store(new_state + ((tap - 1) * args.head_channels + index), value)
        store(args.out + (row * args.channels + channel), silu(acc))


def _causal_conv1d(args_ptr: Pointer[CausalConvArgs], row_start: int, row_end: int, head: int, scratch: Floats) -> None:
    """Convolves one head of some rows.

    The task that has a root chain's last row also computes that chain's branches, since they read its new state.
    """
    args = args_ptr[0]
    for row in range(row_start, row_end):
        seq = args.seq_ids[row]
        if not _is_branch(args, seq):
            is_last = row + 1 == args.query_start_loc[seq + 1]
            end = _tree_end(args, seq) if is_last else row + 1
            for current in range(row, end):
                _convolve_row(args, current, head)


class DeltaRuleArgs(NamedTuple):
    qkv: Floats  # [tokens, key heads, 2 * key_size + group_size * value_size]
    qkv_stride: int
    ab: Floats  # [tokens, 2, num_heads]
    ab_stride: int
    out: Floats  # [tokens, num_heads * value_size]
    out_stride: int
    states: Floats  # [slots, num_heads, key_size, value_size]
    slot_stride: int
    seq_ids: Ints
    query_start_loc: Ints
    state_slots: Ints  # [sequences, 2]: the slot to read, and the slot to write
    parents: Ints
    has_parents: int
    positions: Ints
    prefill_ends: Ints
    decay: Floats  # [2, num_heads]: A_log and dt_bias
    num_heads: int
    key_size: int
    value_size: int
    group_size: int  # value heads for each key head


def gated_delta_rule(
    ops: CpuKernelLauncher, qkv: Tensor, ab: Tensor, decay: Tensor, states: Tensor, batch: Batch
) -> Tensor:
    _, num_heads, key_size, value_size = states.shape
    require_whole_vectors("a linear-attention head", key_size, value_size)
    out = ops.empty(len(qkv), num_heads * value_size)
    args = DeltaRuleArgs(
        *with_stride(qkv),
        *with_stride(ab),
        *with_stride(out),
        *with_stride(states),
        seq_ids=pointer(batch.seq_ids),
        query_start_loc=pointer(batch.query_start_loc),
        state_slots=pointer(batch.state_slots),
        parents=pointer(batch.parents, torch.int32),
        has_parents=int(batch.parents is not None),
        positions=pointer(batch.positions),
        prefill_ends=pointer(batch.prefill_ends),
        decay=pointer(decay),
        num_heads=num_heads,
        key_size=key_size,
        value_size=value_size,
        group_size=num_heads * 2 * key_size // (qkv.shape[1] - num_heads * value_size),
    )
    scratch = block_floats(key_size, value_size)  # The decode formula needs less: a query, a key and a delta.
    ops.launch(KernelCall(_gated_delta_rule, args, task_rows=1, parts=num_heads, scratch_floats=scratch), len(qkv))
    return out


@inline
def _fill_zeros(target: Floats, size: int) -> None:
    for index in range(0, size, LANES):
        store(target + index, splat(0.0))


@inline
def _gates(args: DeltaRuleArgs, row: int, head: int) -> tuple[Vector, Vector]:
    """Returns alpha, by which the state decays, and beta, the strength of the update."""
    ab = args.ab + row * args.ab_stride
    dt = np.float64(ab[head]) + args.decay[args.num_heads + head]
    softplus = max(dt, 0.0) + log1p(exp(-abs(dt)))
    alpha = exp(-exp(np.float64(args.decay[head])) * softplus)
    beta = 1 / (1 + exp(-np.float64(ab[args.num_heads + head])))
    return splat(alpha), splat(beta)


@inline
def _key_head_inputs(args: DeltaRuleArgs, row: int, head: int) -> Floats:
    """Returns where the query, the key and the values of a head's key head start."""
    key_head = head // args.group_size
    return args.qkv + (row * args.qkv_stride + key_head * (2 * args.key_size + args.group_size * args.value_size))


@inline
def _value(args: DeltaRuleArgs, row: int, head: int) -> Floats:
    return _key_head_inputs(args, row, head) + (2 * args.key_size + head % args.group_size * args.value_size)


@inline
def _normalize(args: DeltaRuleArgs, row: int, head: int, query: Floats, key: Floats) -> None:
    """Writes a token's query and key with length one. The query is also divided by the root of its size."""
    size = args.key_size
    raw_query = _key_head_inputs(args, row, head)
    raw_key = raw_query + size
    copy_scaled(raw_query, size, 1 / math.sqrt((sum_of_squares(raw_query, size) + L2_NORM_EPSILON) * size), query)
    copy_scaled(raw_key, size, 1 / math.sqrt(sum_of_squares(raw_key, size) + L2_NORM_EPSILON), key)


@routine
def _delta_rule_blocks(
    args: DeltaRuleArgs, row: int, row_end: int, head: int, old_state: Floats, new_state: Floats, scratch: Floats
) -> None:
    """Advances one head's state over these rows by the prefill formula. The two states may be the same."""
    block = init_block(scratch, args.key_size, args.value_size)
    load_state(block, old_state)
    for first_row in range(row, row_end, DELTA_BLOCK_TOKENS):
        num_tokens = min(DELTA_BLOCK_TOKENS, row_end - first_row)
        for token in range(num_tokens):
            key = block.keys_and_queries + 2 * token * args.key_size
            _normalize(args, first_row + token, head, key + args.key_size, key)
            alpha, beta = _gates(args, first_row + token, head)
            set_gates(block, token, alpha, beta)
        out = args.out + (first_row * args.out_stride + head * args.value_size)
        advance_block(block, num_tokens, _value(args, first_row, head), args.qkv_stride, out, args.out_stride)
    store_state(block, new_state)


@inline
def _delta_rule_step(
    args: DeltaRuleArgs, row: int, head: int, old_state: Floats, new_state: Floats, scratch: Floats
) -> None:
    """Advances one head's state by one token, and writes that token's output. The two states may be the same."""
    key_size = args.key_size
    value_size = args.value_size
    query = scratch
    key = scratch + key_size
    delta = scratch + 2 * key_size
    value = _value(args, row, head)
    _normalize(args, row, head, query, key)
    alpha, beta = _gates(args, row, head)

    # delta = (value - alpha * key @ old_state) * beta
    _fill_zeros(delta, value_size)
    for dim in range(key_size):
        k = splat(key[dim])
        for index in range(0, value_size, LANES):
            store(delta + index, fma(k, load(old_state + (dim * value_size + index)), load(delta + index)))
    for index in range(0, value_size, LANES):
        store(delta + index, (load(value + index) - alpha * load(delta + index)) * beta)

    # new_state = alpha * old_state + outer(key, delta), and out = query @ new_state
    out = args.out + (row * args.out_stride + head * value_size)
    _fill_zeros(out, value_size)
    for dim in range(key_size):
        k = splat(key[dim])
        q = splat(query[dim])
        for index in range(0, value_size, LANES):
            updated = fma(k, load(delta + index), alpha * load(old_state + (dim * value_size + index)))
            store(new_state + (dim * value_size + index), updated)
            store(out + index, fma(q, updated, load(out + index)))


@inline
def _advance_sequence(args: DeltaRuleArgs, seq: int, head: int, scratch: Floats) -> None:
    """Runs one head of one sequence: first the tokens of the prefill formula, and then the others."""
    state_size = args.key_size * args.value_size
    read_slot = args.state_slots[2 * seq]
    new_state = args.states + (args.state_slots[2 * seq + 1] * args.slot_stride + head * state_size)
    old_state = new_state
    if read_slot < 0:
        _fill_zeros(new_state, state_size)
    else:
        old_state = args.states + (read_slot * args.slot_stride + head * state_size)

    first_row = args.query_start_loc[seq]
    decode_start = first_decode_row(args, seq)
    if decode_start > first_row:
        _delta_rule_blocks(args, first_row, decode_start, head, old_state, new_state, scratch)
        old_state = new_state
    for row in range(decode_start, args.query_start_loc[seq + 1]):
        _delta_rule_step(args, row, head, old_state, new_state, scratch)
        old_state = new_state


def _gated_delta_rule(
    args_ptr: Pointer[DeltaRuleArgs], row_start: int, row_end: int, head: int, scratch: Floats
) -> None:
    """Runs the recurrence for one head of one sequence and its branches.

    It is called for each row, and returns at once unless the row starts a sequence that is not a branch.
    """
    args = args_ptr[0]
    root_seq = args.seq_ids[row_start]
    if row_start != args.query_start_loc[root_seq] or _is_branch(args, root_seq):
        return

    last_seq = args.seq_ids[_tree_end(args, root_seq) - 1]
    for seq in range(root_seq, last_seq + 1):
        _advance_sequence(args, seq, head, scratch)
