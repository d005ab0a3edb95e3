"""Turns two layouts, two page tables and a span of tokens into the byte ranges to copy.

The two sides may differ in page size and in tensor-parallel size. The span is cut into runs that lie within one page
on both sides, and its bytes are ordered by run, plane, layer and head. Ranges that are adjacent on both sides are then
merged, so between equal layouts a whole page is at most one copy.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wire.fault_points import fault_point
from wire.kv.layout import Layout, Plane

Offsets = NDArray[np.int64]


class RankPair(NamedTuple):
    """A prefill rank, and a decode rank that it writes to."""

    source: int
    target: int


@dataclass(frozen=True)
class RankRoute:
    """One writer's part of a transfer: both nodes' layouts, and the pair of ranks."""

    source: Layout
    target: Layout
    ranks: RankPair

    def heads(self, plane: Plane) -> list[int]:
        """Returns the heads of a plane that the source rank sends to the target rank.

        Each head reaches each target rank once. Source ranks that hold the same head divide the target ranks between
        them.
        """
        replicas = max(1, self.source.ranks // plane.heads)
        if self.ranks.source % replicas != self.ranks.target % replicas:
            return []
        held = plane.heads_on(self.ranks.source, self.source.ranks)
        return [head for head in plane.heads_on(self.ranks.target, self.target.ranks) if head in held]


@dataclass(frozen=True)
class PageTable:
    """The pages that hold a sequence from `first_token` on, and the byte offset of its recurrent state.

    `first_token` is at a page boundary.
    """

    pages: tuple[int, ...]
    first_token: int = 0
    state_offset: int = 0


class Span(NamedTuple):
    """The tokens from `start` up to `end`. The last span of a transfer also carries the sequence's recurrent state."""

    start: int
    end: int
    last: bool


class Ranges(NamedTuple):
    """An ordered list of byte ranges in a pool."""

    offsets: Offsets
    lengths: Offsets

    def slices(self) -> Iterator[slice]:
        for offset, length in zip(self.offsets.tolist(), self.lengths.tolist(), strict=True):
            yield slice(offset, offset + length)

    def slices_to_write(self) -> Iterator[slice]:
        """Returns `slices` through a fault point. Links use it as they copy, so that a test can pause a copy midway."""
        return fault_point("link.write", self.slices())

    @property
    def size(self) -> int:
        """The total number of bytes."""
        return int(self.lengths.sum())

    def packed(self) -> "Ranges":
        """Returns ranges of the same lengths, laid end to end from offset 0."""
        return Ranges(np.cumsum(self.lengths) - self.lengths, self.lengths)

    def split(self, limit: int) -> Iterator["Ranges"]:
        """Yields the same bytes in order, `limit` at a time. A range that straddles a boundary is cut there."""
        starts = self.packed().offsets
        ends = starts + self.lengths
        for boundary in range(0, self.size, limit):
            inside = slice(np.searchsorted(ends, boundary, "right"), np.searchsorted(starts, boundary + limit))
            first = np.maximum(starts[inside], boundary)
            end = np.minimum(ends[inside], boundary + limit)
            yield Ranges(self.offsets[inside] + first - starts[inside], end - first)


class Copies(NamedTuple):
    """A list of copies: the n-th source range goes to the n-th target range."""

    source: Ranges
    target: Ranges


def writer_pairs(source: Layout, target: Layout) -> set[RankPair]:
    """Returns the pairs of ranks that have something to send. Each is one writer of a transfer."""
    pairs = (RankPair(first, second) for first in range(source.ranks) for second in range(target.ranks))
    return {pair for pair in pairs if any(RankRoute(source, target, pair).heads(plane) for plane in target.planes)}


def plan_copies(route: RankRoute, source: PageTable, target: PageTable, span: Span) -> Copies:
    """Returns the copies that move a span from the source's pages to the target's."""
    source_offsets, lengths = _side_ranges(route, route.source, route.ranks.source, source, span)
    target_offsets, _ = _side_ranges(route, route.target, route.ranks.target, target, span)
    return Copies(*_merge_adjacent(lengths, source_offsets, target_offsets))


def target_ranges(route: RankRoute, target: PageTable, span: Span) -> Ranges:
    """Returns the ranges that `plan_copies` writes, in its order. The receiver needs no source page table for this."""
    offsets, lengths = _side_ranges(route, route.target, route.ranks.target, target, span)
    return _merge_adjacent(lengths, offsets)[0]


def page_ranges(layout: Layout, table: PageTable) -> Ranges:
    """Returns all the bytes of a table's pages and recurrent state, in rising order."""
    pieces = [(page * layout.page_bytes, layout.page_bytes) for page in table.pages]
    if layout.state_bytes:
        pieces.append((table.state_offset, layout.state_bytes))
    offsets, lengths = np.array(sorted(pieces), np.int64).T
    return _merge_adjacent(lengths, offsets)[0]


def _side_ranges(route: RankRoute, layout: Layout, rank: int, table: PageTable, span: Span) -> tuple[Offsets, Offsets]:
    """Returns the offsets and lengths of a span on one side, not yet merged.

    Between equal layouts a whole page is one range, which is quick to plan. Only partial pages go head by head.
    """
    size = layout.page_tokens
    start = -(-span.start // size) * size  # The span's whole pages hold the tokens from `start` to `end`.
    end = span.end // size * size
    if route.source != route.target or route.ranks.source != route.ranks.target or start >= end:
        return _per_head_ranges(route, layout, rank, table, span)

    pages = np.array(table.pages[(start - table.first_token) // size : (end - table.first_token) // size], np.int64)
    page_bytes = layout.page_bytes
    parts = [(pages * page_bytes, np.full(len(pages), page_bytes))]
    if span.start < start:
        parts.insert(0, _per_head_ranges(route, layout, rank, table, Span(span.start, start, last=False)))
    if end < span.end:
        parts.append(_per_head_ranges(route, layout, rank, table, Span(end, span.end, last=False)))
    if span.last and layout.state_bytes:
        parts.append((np.array([table.state_offset]), np.array([layout.state_bytes])))
    if len(parts) == 1:
        return parts[0]
    offsets, lengths = zip(*parts, strict=True)
    return np.concatenate(offsets), np.concatenate(lengths)


def _per_head_ranges(
    route: RankRoute, layout: Layout, rank: int, table: PageTable, span: Span
) -> tuple[Offsets, Offsets]:
    """Returns one range for each run, plane, layer and head. A run is tokens that lie in one page on both sides."""
    tokens = np.arange(span.start + 1, span.end, dtype=np.int64)
    inner = tokens[(tokens % route.source.page_tokens == 0) | (tokens % route.target.page_tokens == 0)]
    boundaries = np.concatenate([[span.start], inner, [span.end]])
    indices, within = np.divmod(boundaries[:-1] - table.first_token, layout.page_tokens)
    page_starts = np.array(table.pages, np.int64)[indices] * layout.page_bytes

    starts, sizes = _head_offsets(route, layout, rank, "token")
    # [runs, heads of all planes and layers], flattened
    offsets = (page_starts[:, None] + starts + within[:, None] * sizes).ravel()
    lengths = (np.diff(boundaries)[:, None] * sizes).ravel()
    if not span.last:
        return offsets, lengths

    starts, sizes = _head_offsets(route, layout, rank, "sequence")
    return np.concatenate([offsets, table.state_offset + starts]), np.concatenate([lengths, sizes])


@functools.lru_cache(64)
def _head_offsets(route: RankRoute, layout: Layout, rank: int, per: str) -> tuple[Offsets, Offsets]:
    """Returns where each of the route's heads starts in a page or a state, and its bytes for one token or sequence."""
    found: list[tuple[int, int]] = []
    for plane in layout.planes:
        if plane.per != per:
            continue
        first = plane.heads_on(rank, layout.ranks).start
        heads = [(head - first) * layout.head_stride(plane) for head in route.heads(plane)]
        offset = layout.plane_offset(plane)
        stride = layout.layer_stride(plane)
        for layer in range(len(plane.layers)):
            found += [(offset + layer * stride + head, plane.head_bytes) for head in heads]

    starts, sizes = np.array(found, np.int64).reshape(-1, 2).T
    return starts, sizes


def _merge_adjacent(lengths: Offsets, *sides: Offsets) -> list[Ranges]:
    """Merges ranges that follow each other on every side, and returns each side's ranges."""
    starts_range = np.zeros(len(lengths), bool)
    starts_range[:1] = True
    for offsets in sides:
        starts_range[1:] |= offsets[1:] != offsets[:-1] + lengths[:-1]

    if starts_range.all():
        return [Ranges(offsets, lengths) for offsets in sides]
    firsts = np.flatnonzero(starts_range)
    joined = np.add.reduceat(lengths, firsts)
    return [Ranges(offsets[firsts], joined) for offsets in sides]
