"""What the kernels of MLA and its indexer share: how they find keys in the pages, load rows, and update a softmax."""

from typing import NamedTuple

import triton
import triton.language as tl

from pd.backends.base import TensorPair
from pd.backends.cuda.dtypes import dot, load_as
from pd.backends.cuda.launcher import PagedCache, TritonLauncher, next_power_of_2, paged_cache
from pd.backends.cuda.row_sums import sum_rows

_INITIAL_MAX = tl.constexpr(-1e30)  # Finite, so that a row that has seen no key has weight zero and not NaN.


class LatentCache(NamedTuple):
    """A kernel argument for an MLA layer's two caches, each with one head."""

    latents: PagedCache
    rope_keys: PagedCache


def latent_cache(caches: TensorPair) -> LatentCache:
    return LatentCache(*map(paged_cache, caches))


def dot_block(size: int) -> int:
    """Returns the smallest side of a `dot` operand that holds this many elements."""
    return max(16, next_power_of_2(size))


def takes_hopper_tiles(ops: TritonLauncher) -> bool:
    """Returns whether the largest tiles fit. Only Hopper has the shared memory, and multiplies straight from there."""
    return ops.architecture in ("sm_90", "interpreter")


def wide_program_warps(ops: TritonLauncher) -> int:
    """Returns the warps that make 256 threads. With more, each thread would get too few registers."""
    return 4 if ops.is_amd else 8


@triton.jit
def load_rows(
    row_ptrs: tl.tensor, row_mask: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Loads WIDTH elements from each pointer, as a tile of [rows, BLOCK] that is padded with zeros."""
    column = tl.arange(0, BLOCK)[None, :]
    return load_as(row_ptrs[:, None] + column, row_mask[:, None] & (column < WIDTH), DTYPE)


@triton.jit
def load_pages(pages_ptr: tl.tensor, position: tl.tensor, mask: tl.tensor, PAGE_TOKENS: tl.constexpr) -> tl.tensor:
    """Returns the page of each position, from one sequence's row of the page table."""
    return tl.load(pages_ptr + position.to(tl.uint32) // PAGE_TOKENS, mask, other=0)


@triton.jit
def load_block_pages(
    pages_ptr: tl.tensor, start: tl.tensor, num_keys: tl.tensor, BLOCK_N: tl.constexpr, PAGE_TOKENS: tl.constexpr
) -> tl.tensor:
    """Returns the page of each position in a block of whole pages. A thread loads a page once, for all its rows."""
    index = start // PAGE_TOKENS + tl.arange(0, BLOCK_N // PAGE_TOKENS)
    pages = tl.load(pages_ptr + index, index * PAGE_TOKENS < num_keys, other=0)
    return tl.broadcast_to(pages[:, None], (BLOCK_N // PAGE_TOKENS, PAGE_TOKENS)).reshape(BLOCK_N)


@triton.jit
def cache_rows(
    cache: PagedCache, page: tl.tensor, position: tl.tensor, WIDTH: tl.constexpr, PAGE_TOKENS: tl.constexpr
) -> tl.tensor:
    """Returns a pointer to each position's row, in a cache that has one head."""
    return cache.ptr + page.to(tl.int64) * cache.page_stride + (position & PAGE_TOKENS - 1) * WIDTH


@triton.jit
def empty_softmax(BLOCK_M: tl.constexpr, BLOCK_V: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Returns the `row_max`, `row_sum` and `acc` of an online softmax that has seen no key."""
    zeros = tl.full((BLOCK_M,), 0, tl.float32)
    return zeros + _INITIAL_MAX, zeros, tl.full((BLOCK_M, BLOCK_V), 0, tl.float32)


@triton.jit
def update_softmax(
    row_max: tl.tensor,
    row_sum: tl.tensor,
    acc: tl.tensor,
    products: tl.tensor,  # [BLOCK_M, BLOCK_N], minus infinity for a key that the row does not see
    values: tl.tensor,  # [BLOCK_N, BLOCK_V]
    scale: tl.tensor,  # positive, from a product to a base-2 logarithm
    DTYPE: tl.constexpr,
    FIXED_ORDER: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Adds a block of keys to an online softmax. A row that sees none of them keeps its bits.

    A kernel needs FIXED_ORDER if the batch decides which of several loops takes a block, since each loop may get
    another layout. It can cost shared memory, of which absorbed MLA has none to spare.
    """
    new_max = tl.maximum(row_max, tl.max(products, 1) * scale)
    probs = tl.exp2(tl.fma(products, scale, -new_max[:, None]))
    rescale = tl.exp2(row_max - new_max)
    acc = dot(probs, values, acc * rescale[:, None], DTYPE)
    block_sum = sum_rows(probs) if FIXED_ORDER else tl.sum(probs, 1)
    return new_max, row_sum * rescale + block_sum, acc


@triton.jit
def normalize_softmax(acc: tl.tensor, row_sum: tl.tensor) -> tl.tensor:
    return acc * tl.div_rn(tl.full(row_sum.shape, 1, tl.float32), row_sum)[:, None]
