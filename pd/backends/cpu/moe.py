"""Mixture of experts: top-k routing, and the experts' MLPs as grouped matmuls.

A pair is a token and one expert that it is routed to. `fused_moe` sorts the pairs by expert, copies each token to its
pairs (permute), runs the MLPs, and adds the results back (unpermute). A selected expert's weights are thus read once
for every _MAX_RUN_PAIRS of its pairs, and the other experts' weights are not read. A token's results are added in the
order of its top-k, whatever else is in the batch.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pd.backends.base import ExpertWeights, TopKConfig, TopKOutput
from pd.backends.cpu import linear
from pd.backends.cpu.jit import Floats, Ints, Kernel, Pointer, inline, retype
from pd.backends.cpu.kernel_graph import KernelCall
from pd.backends.cpu.launcher import CpuKernelLauncher, pointer, with_stride
from pd.backends.cpu.rowwise import TASK_ROWS
from pd.backends.cpu.scalars import exp
from pd.backends.cpu.vectors import LANES, fma, load, splat, store

_ALL_ROWS = 2**40  # A task of this many rows is the only task of its call.
_NOT_LOCAL = -1  # stands for the sorted index of a pair whose expert is on another rank
_MAX_RUN_PAIRS = linear.BLOCK_M


class MoETopKArgs(NamedTuple):
    logits: Floats  # [tokens, num_experts]
    logit_stride: int
    has_bias: int
    bias: Floats  # [num_experts]
    expert_ids: Ints  # [tokens, top_k], an output
    weights: Floats  # [tokens, top_k], an output
    num_experts: int
    top_k: int
    is_softmax: int
    renormalize: int
    scale: float
    num_groups: int
    topk_groups: int


def moe_topk(ops: CpuKernelLauncher, logits: Tensor, config: TopKConfig, bias: Tensor | None = None) -> TopKOutput:
    topk = TopKOutput(ops.empty(len(logits), config.top_k, torch.int32), ops.empty(len(logits), config.top_k))
    args = MoETopKArgs(
        *with_stride(logits),
        has_bias=int(bias is not None),
        bias=pointer(bias),
        expert_ids=pointer(topk.expert_ids),
        weights=pointer(topk.weights),
        num_experts=config.num_experts,
        top_k=config.top_k,
        is_softmax=int(config.scoring_func == "softmax"),
        renormalize=int(config.renormalize),
        scale=float(config.scale),
        num_groups=config.num_groups,
        topk_groups=config.topk_groups,
    )
    ops.launch(KernelCall(_moe_topk, args, TASK_ROWS, scratch_floats=4 * config.num_experts), len(logits))
    return topk


@inline
def _argmax(values: Floats, count: int) -> int:
    """Returns the index of the first highest value. The index is valid even if the values are not numbers."""
    best = 0
    for index in range(1, count):
        if values[index] > values[best]:
            best = index
    return best


@inline
def _compute_scores(args: MoETopKArgs, logits: Floats, scores: Floats) -> None:
    """Writes the softmax or the sigmoid of one token's logits."""
    row_max = np.float64(logits[_argmax(logits, args.num_experts)])
    row_sum = 0.0
    for expert in range(args.num_experts):
        logit = np.float64(logits[expert])
        scores[expert] = exp(logit - row_max) if args.is_softmax else 1 / (1 + exp(-logit))
        row_sum += scores[expert]
    if args.is_softmax:
        for expert in range(args.num_experts):
            scores[expert] = scores[expert] / row_sum


@inline
def _mask_worse_groups(args: MoETopKArgs, biased: Floats, scratch: Floats) -> None:
    """Sets the biased scores to minus infinity, except in the `topk_groups` groups whose two best add up to most."""
    group_size = args.num_experts // args.num_groups
    saved = scratch
    group_scores = scratch + args.num_experts
    for expert in range(args.num_experts):
        saved[expert] = biased[expert]
        biased[expert] = -math.inf

    for group in range(args.num_groups):
        members = saved + group * group_size
        best = _argmax(members, group_size)
        highest = members[best]
        members[best] = -math.inf
        group_scores[group] = highest + members[_argmax(members, group_size)]
        members[best] = highest

    for _ in range(args.topk_groups):
        group = _argmax(group_scores, args.num_groups)
        group_scores[group] = -math.inf
        for expert in range(group * group_size, (group + 1) * group_size):
            biased[expert] = saved[expert]


def _moe_topk(args_ptr: Pointer[MoETopKArgs], row_start: int, row_end: int, part: int, scratch: Floats) -> None:
    args = args_ptr[0]
    scores = scratch
    biased = scratch + args.num_experts
    for row in range(row_start, row_end):
        _compute_scores(args, args.logits + row * args.logit_stride, scores)
        for expert in range(args.num_experts):
            biased[expert] = scores[expert] + args.bias[expert] if args.has_bias else scores[expert]
        if args.topk_groups < args.num_groups:
            _mask_worse_groups(args, biased, biased + args.num_experts)

        expert_ids = args.expert_ids + row * args.top_k
        score_sum = 1e-20
        for k in range(args.top_k):
            expert = _argmax(biased, args.num_experts)
            expert_ids[k] = expert
            biased[expert] = -math.inf
            score_sum += scores[expert]
        scale = args.scale / score_sum if args.renormalize else args.scale
        for k in range(args.top_k):
            args.weights[row * args.top_k + k] = scores[expert_ids[k]] * scale


class MoESortArgs(NamedTuple):
    expert_ids: Ints  # [pairs]
    first_expert: int
    num_local_experts: int
    sorted_index: Ints  # [pairs], an output: where each pair lies once they are sorted
    runs: Ints  # [pairs, 2], an output, as `LinearArgs.runs` describes it


class MoEPermuteArgs(NamedTuple):
    """The arguments of both kernels that move data between tokens and their sorted pairs."""

    tokens: Floats  # [tokens, width]
    token_stride: int
    pairs: Floats  # [tokens * top_k, width]
    pair_stride: int
    residual: Floats  # [tokens, width]
    residual_stride: int
    has_residual: int
    sorted_index: Ints  # [tokens, top_k]
    weights: Floats  # [tokens, top_k]
    top_k: int
    width: int


def fused_moe(
    ops: CpuKernelLauncher, x: Tensor, topk: TopKOutput, experts: ExpertWeights, residual: Tensor | None = None
) -> Tensor:
    num_tokens, width = x.shape
    top_k = topk.expert_ids.shape[1]
    num_pairs = num_tokens * top_k
    num_experts = len(experts.up.data)
    sorted_index = ops.empty(num_tokens, top_k, torch.int32)
    runs = ops.empty(num_pairs, 2, torch.int32)
    sort = MoESortArgs(
        pointer(topk.expert_ids), experts.first_expert, num_experts, pointer(sorted_index), pointer(runs)
    )
    ops.launch(KernelCall(_sort_pairs, sort, _ALL_ROWS, scratch_floats=num_experts), num_pairs)

    def move(kernel: Kernel, tokens: Tensor, pairs: Tensor) -> None:
        args = MoEPermuteArgs(
            *with_stride(tokens),
            *with_stride(pairs),
            *with_stride(residual),
            has_residual=int(residual is not None),
            sorted_index=pointer(sorted_index),
            weights=pointer(topk.weights),
            top_k=top_k,
            width=width,
        )
        ops.launch(KernelCall(kernel, args, TASK_ROWS), num_tokens)

    permuted = ops.empty(num_pairs, width)
    move(_permute, x, permuted)
    intermediate = linear.swiglu_linear(ops, permuted, experts.gate, experts.up, runs)
    out = ops.empty(num_tokens, width)
    move(_unpermute, out, linear.linear(ops, intermediate, experts.down, None, runs))
    return out


def _sort_pairs(args_ptr: Pointer[MoESortArgs], row_start: int, num_pairs: int, part: int, scratch: Floats) -> None:
    """Sorts all pairs by expert with a counting sort, and cuts each expert's pairs into runs for the matmuls."""
    args = args_ptr[0]
    counts = retype(scratch, args.sorted_index)
    for expert in range(args.num_local_experts):
        counts[expert] = 0
    for pair in range(num_pairs):
        args.runs[2 * pair] = 0
        args.runs[2 * pair + 1] = 0
        expert = args.expert_ids[pair] - args.first_expert
        if 0 <= expert < args.num_local_experts:
            counts[expert] += 1

    next_index = counts  # Each count is overwritten with the expert's next free index.
    start = 0
    for expert in range(args.num_local_experts):
        end = start + counts[expert]
        for run_start in range(start, end, _MAX_RUN_PAIRS):
            args.runs[2 * run_start] = min(_MAX_RUN_PAIRS, end - run_start)
            args.runs[2 * run_start + 1] = expert
        next_index[expert] = start
        start = end

    for pair in range(num_pairs):
        args.sorted_index[pair] = _NOT_LOCAL
        expert = args.expert_ids[pair] - args.first_expert
        if 0 <= expert < args.num_local_experts:
            args.sorted_index[pair] = next_index[expert]
            next_index[expert] += 1


def _permute(args_ptr: Pointer[MoEPermuteArgs], row_start: int, row_end: int, part: int, scratch: Floats) -> None:
    """Copies each token to the rows of its sorted pairs."""
    args = args_ptr[0]
    for pair in range(row_start * args.top_k, row_end * args.top_k):
        if args.sorted_index[pair] != _NOT_LOCAL:
            source = args.tokens + pair // args.top_k * args.token_stride
            target = args.pairs + args.sorted_index[pair] * args.pair_stride
            for index in range(0, args.width, LANES):
                store(target + index, load(source + index))


def _unpermute(args_ptr: Pointer[MoEPermuteArgs], row_start: int, row_end: int, part: int, scratch: Floats) -> None:
    """Writes each token's residual plus the weighted results of its pairs."""
    args = args_ptr[0]
    for row in range(row_start, row_end):
        for index in range(0, args.width, LANES):
            acc = load(args.residual + (row * args.residual_stride + index)) if args.has_residual else splat(0.0)
            for pair in range(row * args.top_k, (row + 1) * args.top_k):
                if args.sorted_index[pair] != _NOT_LOCAL:
                    result = load(args.pairs + (args.sorted_index[pair] * args.pair_stride + index))
                    acc = fma(splat(args.weights[pair]), result, acc)
            store(args.tokens + (row * args.token_stride + index), acc)
