"""Mixtures of experts. A pair is a row and one expert that it chose.

Pairs are sorted by expert, so each chosen expert's weights are read once and no other's at all. A row's results are
added in the order of its choices, whatever else is in the batch.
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

_ALL_ROWS = 2**40
_ELSEWHERE = -1
_RUN_PAIRS = linear.TASK_ROWS


class MoETopKArgs(NamedTuple):
    logits: Floats
    logit_stride: int
    has_bias: int
    bias: Floats
    chosen: Ints
    weights: Floats
    experts: int
    picks: int
    is_softmax: int
    normalized: int
    scale: float
    groups: int
    kept_groups: int


def moe_topk(ops: CpuKernelLauncher, logits: Tensor, routing: TopKConfig, bias: Tensor | None = None) -> TopKOutput:
    choices = TopKOutput(ops.empty(len(logits), routing.top_k, torch.int32), ops.empty(len(logits), routing.top_k))
    arguments = MoETopKArgs(
        *with_stride(logits),
        has_bias=int(bias is not None),
        bias=pointer(bias),
        chosen=pointer(choices.expert_ids),
        weights=pointer(choices.weights),
        experts=routing.num_experts,
        picks=routing.top_k,
        is_softmax=int(routing.scoring_func == "softmax"),
        normalized=int(routing.renormalize),
        scale=float(routing.scale),
        groups=routing.num_groups,
        kept_groups=routing.topk_groups,
    )
    ops.launch(KernelCall(_route, arguments, TASK_ROWS, 1, 4 * routing.num_experts), len(logits))
    return choices


@inline
def _best(values: Floats, count: int) -> int:
    """A valid index, even among values that are not numbers."""
    best = 0
    for index in range(1, count):
        if values[index] > values[best]:
            best = index
    return best


@inline
def _score(call: MoETopKArgs, logits: Floats, scores: Floats) -> None:
    peak, mass = np.float64(logits[_best(logits, call.experts)]), 0.0
    for expert in range(call.experts):
        logit = np.float64(logits[expert])
        scores[expert] = exp(logit - peak) if call.is_softmax else 1 / (1 + exp(-logit))
        mass += scores[expert]
    for expert in range(call.experts if call.is_softmax else 0):
        scores[expert] = scores[expert] / mass


@inline
def _keep_best_groups(call: MoETopKArgs, merits: Floats, spare: Floats) -> None:
    size, sums = call.experts // call.groups, spare + call.experts
    for expert in range(call.experts):
        spare[expert], merits[expert] = merits[expert], -math.inf

    for group in range(call.groups):
        members = spare + group * size
        best = _best(members, size)
        highest, members[best] = members[best], -math.inf
        sums[group] = highest + members[_best(members, size)]
        members[best] = highest

    for _ in range(call.kept_groups):
        group = _best(sums, call.groups)
        sums[group] = -math.inf
        for expert in range(group * size, (group + 1) * size):
            merits[expert] = spare[expert]


def _route(arguments: Pointer[MoETopKArgs], first: int, end: int, part: int, scratch: Floats) -> None:
    call = arguments[0]
    scores, merits = scratch, scratch + call.experts
    for row in range(first, end):
        _score(call, call.logits + row * call.logit_stride, scores)
        for expert in range(call.experts):
            merits[expert] = scores[expert] + call.bias[expert] if call.has_bias else scores[expert]
        if call.kept_groups < call.groups:
            _keep_best_groups(call, merits, merits + call.experts)

        chosen, mass = call.chosen + row * call.picks, 1e-20
        for pick in range(call.picks):
            chosen[pick] = expert = _best(merits, call.experts)
            merits[expert] = -math.inf
            mass += scores[expert]
        scale = call.scale / mass if call.normalized else call.scale
        for pick in range(call.picks):
            call.weights[row * call.picks + pick] = scores[chosen[pick]] * scale


class MoESortArgs(NamedTuple):
    chosen: Ints
    first_expert: int
    experts: int
    places: Ints  # where each pair lies once they are sorted
    runs: Ints  # as linear layers take them


class MoEPermuteArgs(NamedTuple):
    """Between rows and their sorted pairs."""

    rows: Floats
    row_stride: int
    pairs: Floats
    pair_stride: int
    residual: Floats
    residual_stride: int
    has_residual: int
    places: Ints
    weights: Floats
    picks: int
    width: int


def fused_moe(
    ops: CpuKernelLauncher, source: Tensor, choices: TopKOutput, experts: ExpertWeights, residual: Tensor | None = None
) -> Tensor:
    (rows, width), picks, count = source.shape, choices.expert_ids.shape[1], len(experts.up.data)
    places, runs = ops.empty(rows, picks, torch.int32), ops.empty(rows * picks, 2, torch.int32)
    sort = MoESortArgs(pointer(choices.expert_ids), experts.first_expert, count, pointer(places), pointer(runs))
    ops.launch(KernelCall(_sort, sort, _ALL_ROWS, 1, count), rows * picks)

    def move(kernel: Kernel, whole: Tensor, pairs: Tensor) -> None:
        operands = *with_stride(whole), *with_stride(pairs), *with_stride(residual), int(residual is not None)
        ops.launch(
            KernelCall(
                kernel, MoEPermuteArgs(*operands, pointer(places), pointer(choices.weights), picks, width), TASK_ROWS
            ),
            rows,
        )

    move(_spread, source, pairs := ops.empty(rows * picks, width))
    inner = linear.swiglu_linear(ops, pairs, experts.gate, experts.up, runs)
    move(_collect, target := ops.empty(rows, width), linear.linear(ops, inner, experts.down, None, runs))
    return target


def _sort(arguments: Pointer[MoESortArgs], first: int, pairs: int, part: int, scratch: Floats) -> None:
    call = arguments[0]
    counts = retype(scratch, call.places)
    for member in range(call.experts):
        counts[member] = 0
    for pair in range(pairs):
        call.runs[2 * pair] = call.runs[2 * pair + 1] = 0
        member = call.chosen[pair] - call.first_expert
        if 0 <= member < call.experts:
            counts[member] += 1

    start = 0
    for member in range(call.experts):
        end = start + counts[member]
        for place in range(start, end, _RUN_PAIRS):
            call.runs[2 * place], call.runs[2 * place + 1] = min(_RUN_PAIRS, end - place), member
        counts[member], start = start, end  # From here on it is the expert's next free place.

    for pair in range(pairs):
        call.places[pair], member = _ELSEWHERE, call.chosen[pair] - call.first_expert
        if 0 <= member < call.experts:
            call.places[pair] = counts[member]
            counts[member] += 1


def _spread(arguments: Pointer[MoEPermuteArgs], first: int, end: int, part: int, scratch: Floats) -> None:
    call = arguments[0]
    for pair in range(first * call.picks, end * call.picks):
        if call.places[pair] != _ELSEWHERE:
            source = call.rows + pair // call.picks * call.row_stride
            target = call.pairs + call.places[pair] * call.pair_stride
            for index in range(0, call.width, LANES):
                store(target + index, load(source + index))


def _collect(arguments: Pointer[MoEPermuteArgs], first: int, end: int, part: int, scratch: Floats) -> None:
    call = arguments[0]
    for row in range(first, end):
        for index in range(0, call.width, LANES):
            sums = load(call.residual + (row * call.residual_stride + index)) if call.has_residual else splat(0.0)
            for pair in range(row * call.picks, (row + 1) * call.picks):
                if call.places[pair] != _ELSEWHERE:
                    result = load(call.pairs + (call.places[pair] * call.pair_stride + index))
                    sums = fma(splat(call.weights[pair]), result, sums)
            store(call.rows + (row * call.row_stride + index), sums)
