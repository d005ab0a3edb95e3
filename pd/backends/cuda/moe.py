"""Mixture of experts: the router's top-k, and the experts as grouped matmuls.

The unit of work is a token-expert pair, numbered `token * top_k + slot`. Each expert's pairs are listed and cut into
tiles, so the weights of an expert that no token chose are not read. A token's results are added in the order of its
top-k, which makes the sum batch-invariant.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pd.backends.base import ExpertWeights, LinearWeight, TopKConfig, TopKOutput
from pd.backends.cuda.choices import Candidate, TileConfig
from pd.backends.cuda.dtypes import TRITON_DTYPES, load_as, store_rounded
from pd.backends.cuda.launcher import StridedRows, TritonLauncher, ceil_div, next_power_of_2, strided_rows
from pd.backends.cuda.rowwise import elementwise_tile, launch_elementwise, logistic
from pd.backends.cuda.tiles import WeightStack, launch_options, matmul_tile, weight_stack

_EXCLUDED = tl.constexpr(float("-inf"))
_LOWEST_SCORE = tl.constexpr(-1e30)
"""Replaces a NaN score. Such an expert can still be chosen, so a token's experts always exist and are distinct."""


def moe_topk(ops: TritonLauncher, logits: Tensor, config: TopKConfig, bias: Tensor | None = None) -> TopKOutput:
    num_tokens = len(logits)
    group_size = config.num_experts // config.num_groups
    expert_ids = ops.empty(num_tokens, config.top_k, dtype=torch.int32)
    weights = ops.empty(num_tokens, config.top_k)
    block_m = 4  # one token for each warp
    ops.launch(
        _topk_kernel,
        (ceil_div(num_tokens, block_m),),
        *(strided_rows(logits), bias, expert_ids, weights, float(config.scale), num_tokens),
        SOFTMAX=config.scoring_func == "softmax",
        RENORMALIZE=config.renormalize,
        TOP_K=config.top_k,
        NUM_GROUPS=config.num_groups,
        TOPK_GROUPS=config.topk_groups,
        GROUP_SIZE=group_size,
        BLOCK_M=block_m,
        PADDED_GROUPS=next_power_of_2(config.num_groups),
        PADDED_GROUP_SIZE=next_power_of_2(group_size),
        PADDED_TOP_K=next_power_of_2(config.top_k),
    )
    return TopKOutput(expert_ids, weights)


@triton.jit(do_not_specialize=["num_tokens"])
def _topk_kernel(
    logits: StridedRows,  # [num_tokens, experts]
    bias_ptr: tl.tensor,  # [experts], or None
    expert_ids_ptr: tl.tensor,  # [num_tokens, TOP_K]
    weights_ptr: tl.tensor,  # [num_tokens, TOP_K]
    scale: tl.tensor,
    num_tokens: tl.tensor,
    SOFTMAX: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    TOP_K: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    TOPK_GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    PADDED_GROUP_SIZE: tl.constexpr,
    PADDED_TOP_K: tl.constexpr,
) -> None:
    """Chooses each token's experts by their biased scores, and weighs them by their unbiased scores."""
    NUM_EXPERTS: tl.constexpr = NUM_GROUPS * GROUP_SIZE
    token = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.arange(0, PADDED_GROUPS * PADDED_GROUP_SIZE)[None, :]
    is_expert = (column // PADDED_GROUP_SIZE < NUM_GROUPS) & (column % PADDED_GROUP_SIZE < GROUP_SIZE)
    expert = tl.where(is_expert, column // PADDED_GROUP_SIZE * GROUP_SIZE + column % PADDED_GROUP_SIZE, NUM_EXPERTS)

    logit_ptrs = logits.ptr + tl.minimum(token, num_tokens - 1) * logits.stride + expert
    scores = tl.load(logit_ptrs, mask=is_expert, other=_EXCLUDED)  # [BLOCK_M, padded experts]
    if SOFTMAX:
        scores = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    else:
        scores = logistic(scores)
    biased = scores if bias_ptr is None else scores + tl.load(bias_ptr + expert, mask=is_expert)
    biased = tl.where(is_expert, tl.where(biased > _LOWEST_SCORE, biased, _LOWEST_SCORE), _EXCLUDED)
    if TOPK_GROUPS < NUM_GROUPS:
        grouped = biased.reshape(BLOCK_M, PADDED_GROUPS, PADDED_GROUP_SIZE)
        biased = _keep_best_groups(grouped, TOPK_GROUPS).reshape(biased.shape)

    slot = tl.arange(0, PADDED_TOP_K)[None, :]
    topk_ids = tl.full((BLOCK_M, PADDED_TOP_K), 0, tl.int32)
    topk_weights = tl.full((BLOCK_M, PADDED_TOP_K), 0, tl.float32)
    for k in range(TOP_K):
        is_best = biased == tl.max(biased, 1, keep_dims=True)
        best = tl.min(tl.where(is_best, expert, NUM_EXPERTS), 1, keep_dims=True)  # Ties go to the lower id.
        topk_ids = tl.where(slot == k, best, topk_ids)
        topk_weights = tl.where(slot == k, tl.sum(tl.where(expert == best, scores, 0), 1, keep_dims=True), topk_weights)
        biased = tl.where(expert == best, _EXCLUDED, biased)

    if RENORMALIZE:
        topk_weights /= tl.sum(topk_weights, 1, keep_dims=True) + 1e-20
    mask = (token < num_tokens) & (slot < TOP_K)
    tl.store(expert_ids_ptr + token * TOP_K + slot, topk_ids, mask=mask)
    tl.store(weights_ptr + token * TOP_K + slot, topk_weights * scale, mask=mask)


@triton.jit
def _keep_best_groups(scores: tl.tensor, TOPK_GROUPS: tl.constexpr) -> tl.tensor:
    """Excludes the experts outside each token's best groups. A group's score is the sum of its two best experts'.

    The scores are [tokens, groups, experts of a group].
    """
    index = tl.arange(0, scores.shape[2])[None, None, :]
    best_score = tl.max(scores, 2, keep_dims=True)
    best_index = tl.min(tl.where(scores == best_score, index, scores.shape[2]), 2, keep_dims=True)
    group_scores = tl.max(scores, 2) + tl.max(tl.where(index == best_index, _EXCLUDED, scores), 2)

    group = tl.arange(0, scores.shape[1])
    own = group_scores[:, :, None]
    other = group_scores[:, None, :]
    ranks_higher = (other > own) | ((other == own) & (group[None, None, :] < group[None, :, None]))
    return tl.where(tl.sum(ranks_higher.to(tl.int32), 2, keep_dims=True) < TOPK_GROUPS, scores, _EXCLUDED)


class _PairsByExpert(NamedTuple):
    """The token-expert pairs of each expert on this rank."""

    pairs: Tensor  # [experts, tokens], since a token chooses an expert at most once
    counts: Tensor  # [experts]


def fused_moe(
    ops: TritonLauncher, x: Tensor, topk: TopKOutput, experts: ExpertWeights, residual: Tensor | None = None
) -> Tensor:
    stacks = experts.gate, experts.up, experts.down
    candidate = ops.choices.lookup("fused_moe", x, *stacks, top_k=topk.expert_ids.shape[1])
    return fused_moe_with(ops, x, topk, experts, residual, candidate)


def fused_moe_with(
    ops: TritonLauncher,
    x: Tensor,
    topk: TopKOutput,
    experts: ExpertWeights,
    residual: Tensor | None,
    candidate: Candidate | None,
) -> Tensor:
    """Computes `fused_moe` with a candidate's tile, or with the canonical one."""
    num_tokens, top_k = topk.expert_ids.shape
    num_experts = len(experts.up.data)
    expert_ids = topk.expert_ids.contiguous()
    weights = topk.weights.contiguous()
    by_expert = _PairsByExpert(
        pairs=ops.empty(num_experts, num_tokens, dtype=torch.int32), counts=ops.empty(num_experts, dtype=torch.int32)
    )
    ops.launch(
        _list_pairs_kernel,
        (num_experts,),
        *(expert_ids, *by_expert, experts.first_expert, num_tokens),
        TOP_K=top_k,
        BLOCK=1024,
    )

    tile = candidate.tile if candidate and candidate.tile else _canonical_tile(ops, num_tokens * top_k, num_experts)
    intermediate = _grouped_matmul(ops, tile, x.to(ops.dtype), top_k, by_expert, experts.gate, experts.up)
    results = _grouped_matmul(ops, tile, intermediate, 1, by_expert, experts.down)
    width = experts.down.out_features
    inputs = results, expert_ids, weights, strided_rows(residual), experts.first_expert, num_experts
    return launch_elementwise(ops, _combine_kernel, num_tokens, width, *inputs, dtype=x.dtype, TOP_K=top_k)


def _canonical_tile(ops: TritonLauncher, num_pairs: int, num_experts: int) -> TileConfig:
    if num_pairs <= 16 * num_experts or ops.dtype is torch.float32:
        return TileConfig(block_m=16, block_n=64, num_warps=4)
    return TileConfig(block_m=64, block_n=128, num_warps=8)


def _grouped_matmul(
    ops: TritonLauncher,
    tile: TileConfig,
    x: Tensor,
    pairs_per_row: int,
    by_expert: _PairsByExpert,
    stack: LinearWeight,
    up: LinearWeight | None = None,
) -> Tensor:
    """Multiplies each pair's row of `x` with its expert's matrix, and returns [pairs, out_features].

    The rows of pairs whose expert is on another rank stay unwritten.
    """
    num_pairs = len(x) * pairs_per_row
    num_experts, num_tokens = by_expert.pairs.shape
    out = ops.empty(num_pairs, stack.out_features, dtype=ops.dtype)
    max_m_tiles = min(num_pairs, num_pairs // tile.block_m + num_experts)
    ops.launch(
        _grouped_matmul_kernel,
        (max_m_tiles * ceil_div(stack.out_features, tile.block_n),),
        *(strided_rows(x), weight_stack(stack), weight_stack(up), out, *by_expert),
        *(num_tokens, num_experts, stack.out_features, stack.in_features),
        PAIRS_PER_ROW=pairs_per_row,
        PADDED_EXPERTS=next_power_of_2(num_experts),
        DTYPE=TRITON_DTYPES[ops.dtype],
        **launch_options(ops, tile, x, *filter(None, (stack, up))),
    )
    return out


@triton.jit(do_not_specialize=["first_expert", "num_tokens"])
def _list_pairs_kernel(
    expert_ids_ptr: tl.tensor,  # [num_tokens, TOP_K]
    pairs_ptr: tl.tensor,  # [experts, num_tokens]
    counts_ptr: tl.tensor,  # [experts]
    first_expert: tl.tensor,
    num_tokens: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Lists one local expert's pairs in ascending order."""
    expert = tl.program_id(0)
    count = tl.full((), 0, tl.int32)
    for start in range(0, num_tokens * TOP_K, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        is_own = tl.load(expert_ids_ptr + pair, mask=pair < num_tokens * TOP_K, other=-1) == first_expert + expert
        tl.store(pairs_ptr + expert * num_tokens + count + tl.cumsum(is_own.to(tl.int32), 0) - 1, pair, mask=is_own)
        count += tl.sum(is_own.to(tl.int32), 0)
    tl.store(counts_ptr + expert, count)


@triton.jit(do_not_specialize=["num_tokens", "num_experts"])
def _grouped_matmul_kernel(
    source: StridedRows,  # [pairs / PAIRS_PER_ROW, in_features]
    weights: WeightStack,  # [num_experts, out_features, in_features]
    up: WeightStack,  # like `weights`, or None
    out_ptr: tl.tensor,  # [pairs, out_features]
    pairs_ptr: tl.tensor,  # [num_experts, num_tokens]
    counts_ptr: tl.tensor,  # [num_experts]
    num_tokens: tl.tensor,
    num_experts: tl.tensor,
    out_features: tl.tensor,
    in_features: tl.tensor,
    PAIRS_PER_ROW: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    DTYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Computes one tile of one expert's matmul. The tiles along M are numbered through all experts in turn."""
    num_n_tiles = (out_features + BLOCK_N - 1) // BLOCK_N
    m_tile = tl.program_id(0) // num_n_tiles
    n_tile = tl.program_id(0) % num_n_tiles
    experts = tl.arange(0, PADDED_EXPERTS)
    expert_tiles = (tl.load(counts_ptr + experts, mask=experts < num_experts, other=0) + BLOCK_M - 1) // BLOCK_M
    is_earlier = tl.cumsum(expert_tiles, 0) <= m_tile
    expert = tl.sum(is_earlier.to(tl.int32), 0)
    if expert >= num_experts:  # The grid is an upper bound, since the counts stay on the device.
        return

    offs_m = (m_tile - tl.sum(tl.where(is_earlier, expert_tiles, 0), 0)) * BLOCK_M + tl.arange(0, BLOCK_M)
    pair_mask = offs_m < tl.load(counts_ptr + expert)
    pair = tl.load(pairs_ptr + expert * num_tokens + offs_m, mask=pair_mask, other=0).to(tl.int64)
    offs_n = n_tile * BLOCK_N + tl.arange(0, BLOCK_N)
    x_ptrs = source.ptr + pair // PAIRS_PER_ROW * source.stride
    acc = matmul_tile(x_ptrs, pair_mask, weights, up, expert, offs_n, out_features, in_features, BLOCK_K, DTYPE)
    out_ptrs = out_ptr + pair[None, :] * out_features + offs_n[:, None]  # [BLOCK_N, BLOCK_M]
    tl.store(out_ptrs, acc.to(DTYPE), mask=pair_mask[None, :] & (offs_n[:, None] < out_features))


@triton.jit(do_not_specialize=["first_expert", "num_experts", "num_tokens"])
def _combine_kernel(
    results_ptr: tl.tensor,  # [num_tokens * TOP_K, width]
    expert_ids_ptr: tl.tensor,  # [num_tokens, TOP_K]
    weights_ptr: tl.tensor,  # [num_tokens, TOP_K]
    residual: StridedRows,  # [num_tokens, width], or None
    first_expert: tl.tensor,
    num_experts: tl.tensor,
    out_ptr: tl.tensor,  # [num_tokens, width]
    num_tokens: tl.tensor,
    width: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    """Adds the weighted results of each token's local experts to the residual."""
    token, column, mask = elementwise_tile(num_tokens, width, BLOCK_M, BLOCK_N)
    acc = tl.full((BLOCK_M, BLOCK_N), 0, tl.float32)
    if residual is not None:
        acc = load_as(residual.ptr + token * residual.stride + column, mask)

    for slot in tl.static_range(TOP_K):
        pair = token * TOP_K + slot
        expert = tl.load(expert_ids_ptr + pair, mask=token < num_tokens, other=-1) - first_expert
        is_local = (expert >= 0) & (expert < num_experts)
        result = load_as(results_ptr + pair * width + column, mask & is_local)
        acc += tl.load(weights_ptr + pair, mask=is_local, other=0) * result
    store_rounded(out_ptr + token * width + column, acc, mask)
