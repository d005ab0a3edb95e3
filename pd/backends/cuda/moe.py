"""Picks each row's experts.

A mixture's experts, as grouped matmuls.

A pick is one row's choice of one expert. Each expert's picks are listed and cut into tiles, so an expert that has none
is not read. A row's results are added in the order of its picks.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pd.backends.base import ExpertWeights, LinearWeight, TopKConfig, TopKOutput
from pd.backends.cuda.dtypes import DTYPES
from pd.backends.cuda.launcher import StridedRows, TritonLauncher, ceil_div, next_power_of_2, strided_rows
from pd.backends.cuda.rowwise import elementwise_tile, launch_elementwise, logistic
from pd.backends.cuda.tiles import TileConfig, WeightStack, matmul_tile, weight_stack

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


class _PairsByExpert(NamedTuple):
    picks: Tensor  # [experts, rows], since a row picks an expert once at most
    lengths: Tensor  # [experts]


def fused_moe(
    ops: TritonLauncher, source: Tensor, choices: TopKOutput, experts: ExpertWeights, residual: Tensor | None = None
) -> Tensor:
    (rows, count), members = choices.expert_ids.shape, len(experts.up.data)
    chosen, weights = choices.expert_ids.contiguous(), choices.weights.contiguous()
    lists = _PairsByExpert(ops.empty(members, rows, dtype=torch.int32), ops.empty(members, dtype=torch.int32))
    ops.launch(_list_picks, (members,), chosen, *lists, experts.first_expert, rows, count, block=1024)

    inner = _products(ops, source.to(ops.dtype), count, lists, experts.gate, experts.up)
    results = _products(ops, inner, 1, lists, experts.down)
    arguments = results, chosen, weights, strided_rows(residual), experts.first_expert, members
    return launch_elementwise(ops, _add_picks, rows, experts.down.out_features, *arguments, count=count)


def _products(
    ops: TritonLauncher,
    source: Tensor,
    picks_per_row: int,
    lists: _PairsByExpert,
    stack: LinearWeight,
    up: LinearWeight | None = None,
) -> Tensor:
    """[picks, outputs], of which the picks of other ranks' experts stay unwritten."""
    picks, (members, rows) = len(source) * picks_per_row, lists.picks.shape
    few = picks <= 16 * members or ops.dtype is torch.float32
    tile = TileConfig(16, 64, warps=4) if few else TileConfig(64, 128, warps=8)
    target = ops.empty(picks, stack.out_features, dtype=ops.dtype)

    most_tiles = min(picks, picks // tile.rows + members)
    ops.launch(
        _multiply_picks,
        (most_tiles * ceil_div(stack.out_features, tile.outputs),),
        *(strided_rows(source), weight_stack(stack), weight_stack(up), target, *lists),
        *(
            rows,
            members,
            stack.out_features,
            stack.in_features,
            picks_per_row,
            next_power_of_2(members),
            DTYPES[ops.dtype],
        ),
        **tile.options(ops, source, *filter(None, (stack, up))),
    )
    return target


@triton.jit(do_not_specialize=["first", "rows"])
def _list_picks(
    chosen: tl.tensor,
    picks: tl.tensor,
    lengths: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    count: tl.constexpr,
    block: tl.constexpr,
) -> None:
    member, length = tl.program_id(0), tl.full((), 0, tl.int32)
    for start in range(0, rows * count, block):
        pick = start + tl.arange(0, block)
        own = tl.load(chosen + pick, mask=pick < rows * count, other=-1) == first + member
        tl.store(picks + member * rows + length + tl.cumsum(own.to(tl.int32), 0) - 1, pick, mask=own)
        length += tl.sum(own.to(tl.int32), 0)
    tl.store(lengths + member, length)


@triton.jit(do_not_specialize=["rows", "members"])
def _multiply_picks(
    source: StridedRows,
    stack: WeightStack,
    up: WeightStack,
    target: tl.tensor,
    picks: tl.tensor,
    lengths: tl.tensor,
    rows: tl.tensor,
    members: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    picks_per_row: tl.constexpr,
    padded_members: tl.constexpr,
    dtype: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    panels = (outputs + tile_outputs - 1) // tile_outputs
    tile, panel = tl.program_id(0) // panels, tl.program_id(0) % panels
    each = tl.arange(0, padded_members)
    tiles = (tl.load(lengths + each, mask=each < members, other=0) + tile_rows - 1) // tile_rows
    passed = tl.cumsum(tiles, 0) <= tile
    member = tl.sum(passed.to(tl.int32), 0)
    if member >= members:
        return

    place = (tile - tl.sum(tl.where(passed, tiles, 0), 0)) * tile_rows + tl.arange(0, tile_rows)
    live = place < tl.load(lengths + member)
    pick = tl.load(picks + member * rows + place, mask=live, other=0).to(tl.int64)
    output = panel * tile_outputs + tl.arange(0, tile_outputs)
    starts = source.start + pick // picks_per_row * source.stride
    total = matmul_tile(starts, live, stack, up, member, output, outputs, inputs, depth, dtype)
    cells = target + pick[None, :] * outputs + output[:, None]
    tl.store(cells, total.to(dtype), mask=live[None, :] & (output[:, None] < outputs))


@triton.jit(do_not_specialize=["first", "members", "rows"])
def _add_picks(
    results: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    residual: StridedRows,
    first: tl.tensor,
    members: tl.tensor,
    target: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    height: tl.constexpr,
    breadth: tl.constexpr,
    count: tl.constexpr,
) -> None:
    row, column, live = elementwise_tile(rows, width, height, breadth)
    total = tl.full((height, breadth), 0, tl.float32)
    if residual is not None:
        total = tl.load(residual.start + row * residual.stride + column, mask=live)

    for place in tl.static_range(count):
        pick = row * count + place
        member = tl.load(chosen + pick, mask=row < rows, other=-1) - first
        here = (member >= 0) & (member < members)
        result = tl.load(results + pick * width + column, mask=live & here, other=0).to(tl.float32)
        total += tl.load(weights + pick, mask=here, other=0) * result
    tl.store(target + row * width + column, total, mask=live)
