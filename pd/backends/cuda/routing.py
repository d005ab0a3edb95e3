"""Picks each row's experts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pd.backends.base import TopKConfig, TopKOutput
from pd.backends.cuda.launcher import StridedRows, TritonLauncher, ceil_div, next_power_of_2, strided_rows
from pd.backends.cuda.rowwise import logistic

_OUT = tl.constexpr(float("-inf"))
_LOWEST = tl.constexpr(-1e30)
"""The merit of a score that is no number: it can still be picked, so that a row's experts exist and differ."""


def moe_topk(ops: TritonLauncher, logits: Tensor, routing: TopKConfig, bias: Tensor | None = None) -> TopKOutput:
    rows, size = len(logits), routing.num_experts // routing.num_groups
    choices = TopKOutput(ops.empty(rows, routing.top_k, dtype=torch.int32), ops.empty(rows, routing.top_k))
    height = 4  # a row for each warp
    ops.launch(
        _route,
        (ceil_div(rows, height),),
        *(strided_rows(logits), bias, *choices, float(routing.scale), rows),
        *(
            routing.scoring_func == "softmax",
            routing.renormalize,
            routing.top_k,
            routing.num_groups,
            routing.topk_groups,
            size,
        ),
        *(height, next_power_of_2(routing.num_groups), next_power_of_2(size), next_power_of_2(routing.top_k)),
    )
    return choices


@triton.jit(do_not_specialize=["rows"])
def _route(
    logits: StridedRows,
    bias: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    softmax: tl.constexpr,
    normalized: tl.constexpr,
    count: tl.constexpr,
    groups: tl.constexpr,
    kept_groups: tl.constexpr,
    size: tl.constexpr,
    height: tl.constexpr,
    padded_groups: tl.constexpr,
    padded_size: tl.constexpr,
    padded_count: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * height + tl.arange(0, height)[:, None]
    cell = tl.arange(0, padded_groups * padded_size)[None, :]
    exists = (cell // padded_size < groups) & (cell % padded_size < size)
    expert = tl.where(exists, cell // padded_size * size + cell % padded_size, groups * size)

    scores = tl.load(logits.start + tl.minimum(row, rows - 1) * logits.stride + expert, mask=exists, other=_OUT)
    if softmax:
        scores = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    else:
        scores = logistic(scores)
    merits = scores if bias is None else scores + tl.load(bias + expert, mask=exists)
    merits = tl.where(exists, tl.where(merits > _LOWEST, merits, _LOWEST), _OUT)
    if kept_groups < groups:
        merits = _keep_groups(merits.reshape(height, padded_groups, padded_size), kept_groups).reshape(merits.shape)

    place = tl.arange(0, padded_count)[None, :]
    picks, shares = tl.full((height, padded_count), 0, tl.int32), tl.full((height, padded_count), 0, tl.float32)
    for turn in range(count):
        is_best = merits == tl.max(merits, 1, keep_dims=True)
        pick = tl.min(tl.where(is_best, expert, groups * size), 1, keep_dims=True)
        picks = tl.where(place == turn, pick, picks)
        shares = tl.where(place == turn, tl.sum(tl.where(expert == pick, scores, 0), 1, keep_dims=True), shares)
        merits = tl.where(expert == pick, _OUT, merits)

    if normalized:
        shares /= tl.sum(shares, 1, keep_dims=True) + 1e-20
    live = (row < rows) & (place < count)
    tl.store(experts + row * count + place, picks, mask=live)
    tl.store(weights + row * count + place, shares * scale, mask=live)


@triton.jit
def _keep_groups(merits: tl.tensor, kept_groups: tl.constexpr) -> tl.tensor:
    """The merits are [rows, groups, experts of a group]."""
    member = tl.arange(0, merits.shape[2])[None, None, :]
    best = tl.max(merits, 2, keep_dims=True)
    leader = tl.min(tl.where(merits == best, member, merits.shape[2]), 2, keep_dims=True)
    worth = tl.max(merits, 2) + tl.max(tl.where(member == leader, _OUT, merits), 2)

    group = tl.arange(0, merits.shape[1])
    own, other = worth[:, :, None], worth[:, None, :]
    ahead = (other > own) | ((other == own) & (group[None, None, :] < group[None, :, None]))
    return tl.where(tl.sum(ahead.to(tl.int32), 2, keep_dims=True) < kept_groups, merits, _OUT)
