"""The steps between the QKV projection and attention: the QK norm, RoPE, and the write to the KV cache."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pd.backends.base import Batch, QKNorm, TensorPair
from pd.backends.cuda.dtypes import load_as, store_rounded
from pd.backends.cuda.launcher import (
    PagedCache,
    StridedRows,
    TritonLauncher,
    ceil_div,
    next_power_of_2,
    paged_cache,
    strided_rows,
)
from pd.backends.cuda.rowwise import elementwise_tile, inverse_rms, launch_elementwise, rows_per_tile


class _HeadTask(NamedTuple):
    """A kernel argument for one tensor whose heads may be normalized and rotated, and are then written out or cached.

    The flags say which fields are read. The others point at the source, since a tuple's field may not be None.
    """

    source: StridedRows  # [tokens, NUM_HEADS * head dim]
    norm_weight_ptr: Tensor  # [head dim]
    cos_sin: StridedRows  # [tokens, rotary dim]
    out_ptr: Tensor  # [tokens, NUM_HEADS * head dim]
    cache: PagedCache
    NUM_HEADS: tl.constexpr
    HAS_NORM: tl.constexpr
    HAS_ROPE: tl.constexpr
    TO_CACHE: tl.constexpr


class _CacheIndex(NamedTuple):
    """A kernel argument that locates each token of the batch in the KV cache."""

    positions_ptr: Tensor  # [tokens]
    seq_ids_ptr: Tensor  # [tokens]
    page_table: StridedRows  # [sequences, pages]
    PAGE_TOKENS: tl.constexpr


def rope_cos_sin(ops: TritonLauncher, positions: Tensor, frequencies: Tensor, scale: float = 1.0) -> Tensor:
    inputs = positions, frequencies, float(scale)
    return launch_elementwise(ops, _cos_sin_kernel, len(positions), 2 * len(frequencies), *inputs)


def apply_rope(ops: TritonLauncher, x: Tensor, cos_sin: Tensor, head_size: int) -> Tensor:
    out = ops.empty(*x.shape, dtype=x.dtype)
    task = _head_task(x, head_size, cos_sin=cos_sin, out=out)
    _launch_tasks(ops, (task,), len(x), head_size, rotary_dim=cos_sin.shape[1])
    return out


def store_kv(ops: TritonLauncher, x: Tensor, cache: Tensor, batch: Batch) -> None:
    head_dim = cache.shape[3]
    task = _head_task(x, head_dim, cache=cache)
    _launch_tasks(ops, (task,), len(x), head_dim, index=_cache_index(batch, cache))


def rope_and_store_kv(
    ops: TritonLauncher,
    queries: Tensor,
    new_kv: TensorPair,
    caches: TensorPair,
    qk_norm: QKNorm | None,
    cos_sin: Tensor,
    batch: Batch,
) -> Tensor:
    """Handles the queries, the keys and the values in one launch."""
    keys, values = new_kv
    key_cache, value_cache = caches
    q_weight, k_weight, epsilon = qk_norm or (None, None, 0.0)
    head_dim = key_cache.shape[3]
    out = ops.empty(*queries.shape, dtype=queries.dtype)
    tasks = (
        _head_task(queries, head_dim, q_weight, cos_sin, out=out),
        _head_task(keys, head_dim, k_weight, cos_sin, cache=key_cache),
        _head_task(values, head_dim, cache=value_cache),
    )
    _launch_tasks(ops, tasks, len(queries), head_dim, cos_sin.shape[1], epsilon, _cache_index(batch, key_cache))
    return out


def copy_branch_kv(ops: TritonLauncher, cache: Tensor, batch: Batch) -> None:
    if batch.parents is None:
        return
    _, num_heads, _, head_dim = cache.shape
    num_tokens = len(batch.positions)
    ops.launch(
        _copy_branch_kernel,
        (min(num_tokens, len(batch.query_start_loc) - 1), num_heads),
        *(paged_cache(cache), _cache_index(batch, cache), batch.query_start_loc, batch.parents, num_tokens),
        HEAD_DIM=head_dim,
        BLOCK_D=next_power_of_2(head_dim),
    )


def _head_task(
    source: Tensor,
    head_dim: int,
    norm_weight: Tensor | None = None,
    cos_sin: Tensor | None = None,
    out: Tensor | None = None,
    cache: Tensor | None = None,
) -> _HeadTask:
    return _HeadTask(
        source=strided_rows(source),
        norm_weight_ptr=source if norm_weight is None else norm_weight,
        cos_sin=strided_rows(source if cos_sin is None else cos_sin),
        out_ptr=source if out is None else out,
        cache=PagedCache(source, 0, 0) if cache is None else paged_cache(cache),
        NUM_HEADS=tl.constexpr(source.shape[1] // head_dim),
        HAS_NORM=tl.constexpr(norm_weight is not None),
        HAS_ROPE=tl.constexpr(cos_sin is not None),
        TO_CACHE=tl.constexpr(cache is not None),
    )


def _cache_index(batch: Batch, cache: Tensor) -> _CacheIndex:
    return _CacheIndex(batch.positions, batch.seq_ids, strided_rows(batch.page_table), tl.constexpr(cache.shape[2]))


def _launch_tasks(
    ops: TritonLauncher,
    tasks: tuple[_HeadTask, ...],
    num_tokens: int,
    head_dim: int,
    rotary_dim: int = 0,
    epsilon: float = 0.0,
    index: _CacheIndex | None = None,
) -> None:
    """Runs the tasks in one launch. The first must have the most heads, since it sets the size of the grid."""
    block_m = rows_per_tile(head_dim)
    ops.launch(
        _norm_rope_store_kernel,
        (ceil_div(num_tokens * tasks[0].NUM_HEADS.value, block_m), len(tasks)),
        *(tasks, index, epsilon, num_tokens),
        HEAD_DIM=head_dim,
        ROTARY_DIM=rotary_dim,
        BLOCK_M=block_m,
        BLOCK_D=next_power_of_2(head_dim),
        num_warps=8,
    )


@triton.jit(do_not_specialize=["num_tokens"])
def _cos_sin_kernel(
    positions_ptr: tl.tensor,  # [num_tokens]
    frequencies_ptr: tl.tensor,  # [width / 2]
    scale: tl.tensor,
    out_ptr: tl.tensor,  # [num_tokens, width]: the cosines, and then the sines
    num_tokens: tl.tensor,
    width: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    token, column, mask = elementwise_tile(num_tokens, width, BLOCK_M, BLOCK_N)
    position = tl.load(positions_ptr + token, mask=token < num_tokens).to(tl.float32)
    angles = position * tl.load(frequencies_ptr + column % (width // 2))
    values = tl.where(column < width // 2, tl.cos(angles), tl.sin(angles))
    tl.store(out_ptr + token * width + column, values * scale, mask=mask)


@triton.jit(do_not_specialize=["num_tokens"])
def _norm_rope_store_kernel(
    tasks: tl.tuple,
    index: _CacheIndex,  # None if no task writes to the cache
    epsilon: tl.tensor,
    num_tokens: tl.tensor,
    HEAD_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Runs one task on BLOCK_M rows, each of which is one head of one token."""
    first_row = tl.program_id(0) * BLOCK_M
    row = first_row + tl.arange(0, BLOCK_M)[:, None]
    dim = tl.arange(0, BLOCK_D)[None, :]
    for number in tl.static_range(len(tasks)):
        if (tl.program_id(1) == number) & (first_row < num_tokens * tasks[number].NUM_HEADS):
            _run_task(tasks[number], index, epsilon, num_tokens, row, dim, HEAD_DIM, ROTARY_DIM)


@triton.jit
def _run_task(
    task: _HeadTask,
    index: _CacheIndex,
    epsilon: tl.tensor,
    num_tokens: tl.tensor,
    row: tl.tensor,  # [BLOCK_M, 1]
    dim: tl.tensor,  # [1, BLOCK_D]
    HEAD_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
) -> None:
    token = (row // task.NUM_HEADS).to(tl.int64)
    head = row % task.NUM_HEADS
    mask = (token < num_tokens) & (dim < HEAD_DIM)
    head_ptrs = task.source.ptr + token * task.source.stride + head * HEAD_DIM
    x = load_as(head_ptrs + dim, mask)  # [BLOCK_M, BLOCK_D]
    if task.HAS_NORM:
        inv_rms = inverse_rms(x, HEAD_DIM, epsilon)
        x = x * inv_rms * tl.load(task.norm_weight_ptr + dim, mask=dim < HEAD_DIM)

    if task.HAS_ROPE:
        # NeoX style: dimension d is paired with d + HALF. The partner is loaded, and normalized, a second time.
        HALF: tl.constexpr = ROTARY_DIM // 2
        rope_mask = mask & (dim < ROTARY_DIM)
        partner_dim = (dim + HALF) % ROTARY_DIM
        partner = load_as(head_ptrs + partner_dim, rope_mask)
        if task.HAS_NORM:
            partner = partner * inv_rms * tl.load(task.norm_weight_ptr + partner_dim)
        cos_ptrs = task.cos_sin.ptr + token * task.cos_sin.stride + dim % HALF
        cos = tl.load(cos_ptrs, mask=rope_mask)
        sin = tl.load(cos_ptrs + HALF, mask=rope_mask)
        x = tl.where(rope_mask, x * cos + tl.where(dim < HALF, -partner, partner) * sin, x)

    if not task.TO_CACHE:
        store_rounded(task.out_ptr + (token * task.NUM_HEADS + head) * HEAD_DIM + dim, x, mask)
    else:
        position = tl.load(index.positions_ptr + token, mask=token < num_tokens, other=0)
        seq = tl.load(index.seq_ids_ptr + token, mask=token < num_tokens, other=0)
        pages_ptrs = index.page_table.ptr + seq * index.page_table.stride
        page = tl.load(pages_ptrs + position // index.PAGE_TOKENS).to(tl.int64)
        page_offset = head * task.cache.head_stride + position % index.PAGE_TOKENS * HEAD_DIM
        store_rounded(task.cache.ptr + page * task.cache.page_stride + page_offset + dim, x, mask)


@triton.jit(do_not_specialize=["num_tokens"])
def _copy_branch_kernel(
    cache: PagedCache,
    index: _CacheIndex,
    query_start_loc_ptr: tl.tensor,  # [sequences + 1]
    parents_ptr: tl.tensor,  # [sequences + 1]
    num_tokens: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Copies one head's KV into the slots that precede a draft branch's first token in that token's page.

    The program climbs the tree, to find for each slot the ancestor whose page holds it.
    """
    seq = tl.program_id(0)
    ancestor = tl.load(parents_ptr + seq)
    if (seq > tl.load(index.seq_ids_ptr + num_tokens - 1)) | (ancestor < 0):
        return

    first_position = tl.load(index.positions_ptr + tl.load(query_start_loc_ptr + seq))
    column_ptr = index.page_table.ptr + first_position // index.PAGE_TOKENS  # that page's column of the page table
    num_missing = first_position % index.PAGE_TOKENS
    slot = tl.arange(0, index.PAGE_TOKENS)[:, None]
    dim = tl.arange(0, BLOCK_D)[None, :]
    source_pages = tl.zeros([index.PAGE_TOKENS, 1], tl.int32)
    num_unresolved = num_missing
    while (num_unresolved > 0) & (ancestor >= 0):
        is_unresolved = slot < num_unresolved
        source_pages = tl.where(is_unresolved, tl.load(column_ptr + ancestor * index.page_table.stride), source_pages)
        ancestor_start = tl.load(index.positions_ptr + tl.load(query_start_loc_ptr + ancestor))
        num_unresolved = ancestor_start - (first_position - num_missing)
        ancestor = tl.load(parents_ptr + ancestor)

    slot_ptrs = cache.ptr + tl.program_id(1) * cache.head_stride + slot * HEAD_DIM + dim  # as if in page 0
    mask = (slot < num_missing) & (dim < HEAD_DIM)
    own_page = tl.load(column_ptr + seq * index.page_table.stride).to(tl.int64)
    target_ptrs = slot_ptrs + own_page * cache.page_stride
    tl.store(target_ptrs, tl.load(slot_ptrs + source_pages.to(tl.int64) * cache.page_stride, mask=mask), mask=mask)
