"""What happens to heads between their projection and attention: the norm, RoPE and the write into the cache."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pd.backends.base import Batch, QKNorm, TensorPair
from pd.backends.cuda.dtypes import store_rounded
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
    """A tensor whose heads may be normed and rotated, and are then written to the target or to the cache.

    The flags say which fields are read. The others point at the source.
    """

    source: StridedRows
    gain: Tensor
    rotation: StridedRows
    target: Tensor
    cache: PagedCache
    heads: tl.constexpr
    normed: tl.constexpr
    rotated: tl.constexpr
    cached: tl.constexpr


class _CacheIndex(NamedTuple):
    positions: Tensor
    owners: Tensor
    tables: StridedRows
    page_tokens: tl.constexpr


def rope_cos_sin(ops: TritonLauncher, positions: Tensor, frequencies: Tensor, amplitude: float = 1.0) -> Tensor:
    return launch_elementwise(
        ops, _rotation, len(positions), 2 * len(frequencies), positions, frequencies, float(amplitude)
    )


def apply_rope(ops: TritonLauncher, heads: Tensor, rotation: Tensor, head_size: int) -> Tensor:
    target = ops.empty(*heads.shape)
    job = _job(heads, head_size, rotation=rotation, target=target)
    _run(ops, (job,), len(heads), head_size, turned=rotation.shape[1])
    return target


def store_kv(ops: TritonLauncher, heads: Tensor, cache: Tensor, batch: Batch) -> None:
    size = cache.shape[3]
    _run(ops, (_job(heads, size, cache=cache),), len(heads), size, places=_places(batch, cache))


def copy_branch_kv(ops: TritonLauncher, cache: Tensor, batch: Batch) -> None:
    if batch.parents is None:
        return
    _, heads, _, size = cache.shape
    family = _places(batch, cache), batch.query_start_loc, batch.parents
    grid = min(len(batch.positions), len(batch.query_start_loc) - 1), heads
    ops.launch(_inherit, grid, paged_cache(cache), *family, len(batch.positions), size, next_power_of_2(size))


def rope_and_store_kv(
    ops: TritonLauncher,
    queries: Tensor,
    fresh: TensorPair,
    caches: TensorPair,
    norms: QKNorm | None,
    rotation: Tensor,
    batch: Batch,
) -> Tensor:
    target, size = ops.empty(*queries.shape), caches[0].shape[3]
    query_gain, key_gain, epsilon = norms or (None, None, 0.0)
    jobs = (
        _job(queries, size, query_gain, rotation, target=target),
        _job(fresh[0], size, key_gain, rotation, cache=caches[0]),
        _job(fresh[1], size, cache=caches[1]),
    )
    _run(ops, jobs, len(queries), size, rotation.shape[1], epsilon, _places(batch, caches[0]))
    return target


def _job(
    source: Tensor,
    size: int,
    gain: Tensor | None = None,
    rotation: Tensor | None = None,
    target: Tensor | None = None,
    cache: Tensor | None = None,
) -> _HeadTask:
    return _HeadTask(
        source=strided_rows(source),
        gain=source if gain is None else gain,
        rotation=strided_rows(source if rotation is None else rotation),
        target=source if target is None else target,
        cache=PagedCache(source, 0, 0) if cache is None else paged_cache(cache),
        heads=tl.constexpr(source.shape[1] // size),
        normed=tl.constexpr(gain is not None),
        rotated=tl.constexpr(rotation is not None),
        cached=tl.constexpr(cache is not None),
    )


def _places(batch: Batch, cache: Tensor) -> _CacheIndex:
    return _CacheIndex(batch.positions, batch.seq_ids, strided_rows(batch.page_table), tl.constexpr(cache.shape[2]))


def _run(
    ops: TritonLauncher,
    jobs: tuple[_HeadTask, ...],
    rows: int,
    size: int,
    turned: int = 0,
    epsilon: float = 0.0,
    places: _CacheIndex | None = None,
) -> None:
    """The first job has the most heads."""
    height = rows_per_tile(size)
    grid = ceil_div(rows * jobs[0].heads.value, height), len(jobs)
    ops.launch(
        _shape_heads, grid, jobs, places, epsilon, rows, size, turned, height, next_power_of_2(size), num_warps=8
    )


@triton.jit(do_not_specialize=["rows"])
def _rotation(
    positions: tl.tensor,
    frequencies: tl.tensor,
    amplitude: tl.tensor,
    target: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    height: tl.constexpr,
    breadth: tl.constexpr,
) -> None:
    row, column, live = elementwise_tile(rows, width, height, breadth)
    angles = tl.load(positions + row, mask=row < rows).to(tl.float32) * tl.load(frequencies + column % (width // 2))
    values = tl.where(column < width // 2, tl.cos(angles), tl.sin(angles))
    tl.store(target + row * width + column, values * amplitude, mask=live)


@triton.jit(do_not_specialize=["rows"])
def _shape_heads(
    jobs: tl.tuple,
    places: _CacheIndex,
    epsilon: tl.tensor,
    rows: tl.tensor,
    size: tl.constexpr,
    turned: tl.constexpr,
    height: tl.constexpr,
    breadth: tl.constexpr,
) -> None:
    first = tl.program_id(0) * height
    line, column = first + tl.arange(0, height)[:, None], tl.arange(0, breadth)[None, :]
    for index in tl.static_range(len(jobs)):
        if (tl.program_id(1) == index) & (first < rows * jobs[index].heads):
            _do(jobs[index], places, epsilon, rows, line, column, size, turned)


@triton.jit
def _do(
    job: _HeadTask,
    places: _CacheIndex,
    epsilon: tl.tensor,
    rows: tl.tensor,
    line: tl.tensor,
    column: tl.tensor,
    size: tl.constexpr,
    turned: tl.constexpr,
) -> None:
    row, head = (line // job.heads).to(tl.int64), line % job.heads
    live = (row < rows) & (column < size)
    starts = job.source.start + row * job.source.stride + head * size
    values = tl.load(starts + column, mask=live, other=0)
    if job.normed:
        factors = inverse_rms(values, size, epsilon)
        values = values * factors * tl.load(job.gain + column, mask=column < size)

    if job.rotated:
        half: tl.constexpr = turned // 2
        turns, other = live & (column < turned), (column + half) % turned
        partners = tl.load(starts + other, mask=turns)
        if job.normed:
            partners = partners * factors * tl.load(job.gain + other)
        cosines = job.rotation.start + row * job.rotation.stride + column % half
        cosine, sine = tl.load(cosines, mask=turns), tl.load(cosines + half, mask=turns)
        values = tl.where(turns, values * cosine + tl.where(column < half, -partners, partners) * sine, values)

    if not job.cached:
        tl.store(job.target + (row * job.heads + head) * size + column, values, mask=live)
    else:
        position = tl.load(places.positions + row, mask=row < rows, other=0)
        table = places.tables.start + tl.load(places.owners + row, mask=row < rows, other=0) * places.tables.stride
        page = tl.load(table + position // places.page_tokens).to(tl.int64)
        within = head * job.cache.head_stride + position % places.page_tokens * size
        store_rounded(job.cache.start + page * job.cache.stride + within + column, values, live)


@triton.jit(do_not_specialize=["rows"])
def _inherit(
    cache: PagedCache,
    places: _CacheIndex,
    starts: tl.tensor,
    parents: tl.tensor,
    rows: tl.tensor,
    size: tl.constexpr,
    breadth: tl.constexpr,
) -> None:
    """A program takes one head of one branch. It climbs the tree, and notes the page that has each line of its own."""
    owner = tl.program_id(0)
    ancestor = tl.load(parents + owner)
    if (owner > tl.load(places.owners + rows - 1)) | (ancestor < 0):
        return

    first = tl.load(places.positions + tl.load(starts + owner))
    pages, lacking = places.tables.start + first // places.page_tokens, first % places.page_tokens
    line, column = tl.arange(0, places.page_tokens)[:, None], tl.arange(0, breadth)[None, :]
    sources, left = tl.zeros([places.page_tokens, 1], tl.int32), lacking
    while (left > 0) & (ancestor >= 0):
        sources = tl.where(line < left, tl.load(pages + ancestor * places.tables.stride), sources)
        left = tl.load(places.positions + tl.load(starts + ancestor)) - (first - lacking)
        ancestor = tl.load(parents + ancestor)

    cells = cache.start + tl.program_id(1) * cache.head_stride + line * size + column
    live, target = (line < lacking) & (column < size), tl.load(pages + owner * places.tables.stride).to(tl.int64)
    tl.store(cells + target * cache.stride, tl.load(cells + sources.to(tl.int64) * cache.stride, mask=live), mask=live)
