"""Dense MLA, which gives each token to one of its two formulas.

The decode formula multiplies a head's query into the latent space, attends there, and multiplies the result back. Those
products skip the tiles that hold only prefill tokens, for which they would cost half as much again as the attention.
"""

import triton
import triton.language as tl
from torch import Tensor

from pd.backends.base import Batch, LinearWeight, MLAWeights, TensorPair
from pd.backends.cuda.choices import TileConfig
from pd.backends.cuda.dtypes import TRITON_DTYPES, store_rounded
from pd.backends.cuda.formulas import BatchIndex, batch_index, takes_prefill_formula
from pd.backends.cuda.launcher import StridedRows, TritonLauncher, ceil_div, strided_rows
from pd.backends.cuda.mla import mla_attention
from pd.backends.cuda.mla_expanded import expanded_attention
from pd.backends.cuda.tiles import WeightStack, launch_options, matmul_tile, weight_stack

_SMALL_BATCH_TILE = TileConfig(block_m=16, block_n=64, num_warps=4, max_stages=4)
_TILE = TileConfig(block_m=64, block_n=128, num_warps=4, max_stages=3)
_MAX_TOKEN_PROGRAMS = 4  # A larger batch is mostly prompts, for which more programs would only start and exit.


def dense_mla_attention(
    ops: TritonLauncher, queries: TensorPair, caches: TensorPair, weights: MLAWeights, batch: Batch, scale: float
) -> Tensor:
    q_nope, q_rope = queries
    num_tokens = len(q_nope)
    num_heads = len(weights.w_k.data)
    out = q_nope.new_empty(num_tokens, num_heads * weights.w_uv.out_features)

    q_latent = ops.empty(num_tokens, num_heads * weights.w_uk.out_features, dtype=ops.dtype)
    _project_decode_rows(ops, q_nope, weights.w_uk, batch, q_latent)
    latents = mla_attention(ops, (q_latent, q_rope), caches, batch, scale, skip_prefill=True)
    _project_decode_rows(ops, latents, weights.w_uv, batch, out)

    # It comes second, so that its scratch memory can be cut from the larger one that the decode formula has freed.
    expanded_attention(ops, queries, caches, weights, batch, scale, out)
    return out


def _project_decode_rows(ops: TritonLauncher, x: Tensor, stack: LinearWeight, batch: Batch, out: Tensor) -> None:
    """Computes `batched_linear` into the rows of `out` whose tokens take the decode formula."""
    num_tokens = len(x)
    tile = _SMALL_BATCH_TILE if num_tokens <= _SMALL_BATCH_TILE.block_m else _TILE
    token_programs = min(ceil_div(num_tokens, tile.block_m), _MAX_TOKEN_PROGRAMS)
    ops.launch(
        _project_decode_rows_kernel,
        (token_programs, ceil_div(stack.out_features, tile.block_n), len(stack.data)),
        *(strided_rows(x), weight_stack(stack), strided_rows(out), batch_index(batch)),
        *(num_tokens, stack.out_features, stack.in_features),
        DTYPE=TRITON_DTYPES[stack.data.dtype],
        **launch_options(ops, tile, x, stack),
    )


@triton.jit(do_not_specialize=["num_tokens"])
def _project_decode_rows_kernel(
    source: StridedRows,  # [num_tokens, heads * in_features]
    weights: WeightStack,  # [heads, out_features, in_features]
    out: StridedRows,  # [num_tokens, heads * out_features]
    batch: BatchIndex,
    num_tokens: tl.tensor,
    out_features: tl.tensor,
    in_features: tl.tensor,
    DTYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Computes BLOCK_N outputs of one head, for a share of the tiles that have decode tokens."""
    head = tl.program_id(2)
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    tile = _next_decode_tile(batch, tl.program_id(0), tl.num_programs(0), num_tokens, BLOCK_M)
    while tile * BLOCK_M < num_tokens:
        token = tile.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
        token_mask = (token < num_tokens) & ~takes_prefill_formula(batch, token, num_tokens)
        x_ptrs = source.ptr + token * source.stride + head * in_features
        acc = matmul_tile(x_ptrs, token_mask, weights, None, head, offs_n, out_features, in_features, BLOCK_K, DTYPE)
        out_ptrs = out.ptr + token[None, :] * out.stride + head * out_features + offs_n[:, None]
        store_rounded(out_ptrs, acc, token_mask[None, :] & (offs_n[:, None] < out_features))
        tile = _next_decode_tile(batch, tile + tl.num_programs(0), tl.num_programs(0), num_tokens, BLOCK_M)


@triton.jit
def _next_decode_tile(
    batch: BatchIndex, tile: tl.tensor, step: tl.tensor, num_tokens: tl.tensor, BLOCK_M: tl.constexpr
) -> tl.tensor:
    """Returns the first of `tile`, `tile + step` and so on that has a decode token, or one beyond the batch."""
    SEARCH_TILES: tl.constexpr = 8
    index = tl.arange(0, SEARCH_TILES * BLOCK_M)
    found = num_tokens
    while (tile * BLOCK_M < num_tokens) & (found == num_tokens):
        tiles = tile + index // BLOCK_M * step
        token = tiles * BLOCK_M + index % BLOCK_M
        is_decode = (token < num_tokens) & ~takes_prefill_formula(batch, token, num_tokens)
        found = tl.min(tl.where(is_decode, tiles, num_tokens), 0)
        tile += SEARCH_TILES * step
    return found
