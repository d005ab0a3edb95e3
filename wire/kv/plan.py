"""From two layouts and their page tables to a list of copies, and the checksum of what they move."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wire.kv.layout import Layout, Plane

Offsets = NDArray[np.int64]


class RankPair(NamedTuple):
    source: int
    target: int


@dataclass(frozen=True)
class RankRoute:
    """One writer's share of a transfer."""

    source: Layout
    target: Layout
    ranks: RankPair

    def heads(self, plane: Plane) -> list[int]:
        """Each head reaches each target rank once. Where several ranks hold it, they take turns."""
        copies = max(1, self.source.ranks // plane.heads)
        if self.ranks.source % copies != self.ranks.target % copies:
            return []
        held = plane.heads_on(self.ranks.source, self.source.ranks)
        return [head for head in plane.heads_on(self.ranks.target, self.target.ranks) if head in held]


@dataclass(frozen=True)
class PageTable:
    """Where a sequence lies in a pool, from `first_token`, which is at a page border."""

    pages: tuple[int, ...]
    first_token: int = 0
    state_offset: int = 0


class Span(NamedTuple):
    """Tokens `start` to `end`. The last span of a transfer carries the sequence's state as well."""

    start: int
    end: int
    last: bool


class Ranges(NamedTuple):
    offsets: Offsets
    lengths: Offsets

    def slices(self) -> Iterator[slice]:
        for offset, length in zip(self.offsets.tolist(), self.lengths.tolist(), strict=True):
            yield slice(offset, offset + length)

    @property
    def size(self) -> int:
        return int(self.lengths.sum())

    def packed(self) -> "Ranges":
        """The same lengths, end to end from offset 0."""
        return Ranges(np.cumsum(self.lengths) - self.lengths, self.lengths)

    def split(self, limit: int) -> Iterator["Ranges"]:
        """The same bytes in order, `limit` at a time. A range that straddles a border is cut there."""
        starts = self.packed().offsets
        ends = starts + self.lengths
        for border in range(0, self.size, limit):
            inside = slice(np.searchsorted(ends, border, "right"), np.searchsorted(starts, border + limit))
            first, end = np.maximum(starts[inside], border), np.minimum(ends[inside], border + limit)
            yield Ranges(self.offsets[inside] + first - starts[inside], end - first)


class Copies(NamedTuple):
    """The n-th source range goes to the n-th target range."""

    source: Ranges
    target: Ranges


def writer_pairs(source: Layout, target: Layout) -> set[RankPair]:
    pairs = (RankPair(first, second) for first in range(source.ranks) for second in range(target.ranks))
    return {pair for pair in pairs if any(RankRoute(source, target, pair).heads(plane) for plane in target.planes)}


def plan_copies(route: RankRoute, source: PageTable, target: PageTable, span: Span) -> Copies:
    source_offsets, lengths = _pieces(route, route.source, route.ranks.source, source, span)
    target_offsets, _ = _pieces(route, route.target, route.ranks.target, target, span)
    return Copies(*_join(lengths, source_offsets, target_offsets))


def target_ranges(route: RankRoute, target: PageTable, span: Span) -> Ranges:
    """The bytes that `plan_copies` writes, in its order. The receiver needs no source page table for this."""
    offsets, lengths = _pieces(route, route.target, route.ranks.target, target, span)
    return _join(lengths, offsets)[0]


def page_ranges(layout: Layout, table: PageTable) -> Ranges:
    """All the bytes of a table's pages and state, in rising order."""
    pieces = [(page * layout.page_bytes, layout.page_bytes) for page in table.pages]
    if layout.state_bytes:
        pieces.append((table.state_offset, layout.state_bytes))
    offsets, lengths = np.array(sorted(pieces), np.int64).T
    return _join(lengths, offsets)[0]


def _pieces(route: RankRoute, layout: Layout, rank: int, table: PageTable, span: Span) -> tuple[Offsets, Offsets]:
    """Offsets and lengths on one side. Between equal layouts a whole page is one piece, which is quick to plan."""
    size = layout.page_tokens
    start, end = -(-span.start // size) * size, span.end // size * size
    if route.source != route.target or route.ranks.source != route.ranks.target or start >= end:
        return _small_pieces(route, layout, rank, table, span)

    pages = np.array(table.pages[(start - table.first_token) // size : (end - table.first_token) // size], np.int64)
    page_bytes = layout.page_bytes
    parts = [(pages * page_bytes, np.full(len(pages), page_bytes))]
    if span.start < start:
        parts.insert(0, _small_pieces(route, layout, rank, table, Span(span.start, start, last=False)))
    if end < span.end:
        parts.append(_small_pieces(route, layout, rank, table, Span(end, span.end, last=False)))
    if span.last and layout.state_bytes:
        parts.append((np.array([table.state_offset]), np.array([layout.state_bytes])))
    if len(parts) == 1:
        return parts[0]
    offsets, lengths = zip(*parts, strict=True)
    return np.concatenate(offsets), np.concatenate(lengths)


def _small_pieces(route: RankRoute, layout: Layout, rank: int, table: PageTable, span: Span) -> tuple[Offsets, Offsets]:
    """By run, plane, layer and head. A run lies in one page on both sides."""
    tokens = np.arange(span.start + 1, span.end, dtype=np.int64)
    inner = tokens[(tokens % route.source.page_tokens == 0) | (tokens % route.target.page_tokens == 0)]
    borders = np.concatenate([[span.start], inner, [span.end]])
    indices, within = np.divmod(borders[:-1] - table.first_token, layout.page_tokens)
    page_starts = np.array(table.pages, np.int64)[indices] * layout.page_bytes

    starts, sizes = _heads(route, layout, rank, "token")
    offsets = (page_starts[:, None] + starts + within[:, None] * sizes).ravel()
    lengths = (np.diff(borders)[:, None] * sizes).ravel()
    if not span.last:
        return offsets, lengths

    starts, sizes = _heads(route, layout, rank, "sequence")
    return np.concatenate([offsets, table.state_offset + starts]), np.concatenate([lengths, sizes])


@functools.lru_cache(64)
def _heads(route: RankRoute, layout: Layout, rank: int, per: str) -> tuple[Offsets, Offsets]:
    """Where each of the route's heads starts in a page or a state, and its bytes for one token or sequence."""
    found: list[tuple[int, int]] = []
    for plane in layout.planes:
        if plane.per != per:
            continue
        first = plane.heads_on(rank, layout.ranks).start
        heads = [(head - first) * layout.head_stride(plane) for head in route.heads(plane)]
        offset, stride = layout.plane_offset(plane), layout.layer_stride(plane)
        for layer in range(len(plane.layers)):
            found += [(offset + layer * stride + head, plane.head_bytes) for head in heads]

    starts, sizes = np.array(found, np.int64).reshape(-1, 2).T
    return starts, sizes


def _join(lengths: Offsets, *sides: Offsets) -> list[Ranges]:
    """Merges pieces that follow each other on every side."""
    opens = np.zeros(len(lengths), bool)
    opens[:1] = True
    for offsets in sides:
        opens[1:] |= offsets[1:] != offsets[:-1] + lengths[:-1]

    if opens.all():
        return [Ranges(offsets, lengths) for offsets in sides]
    firsts = np.flatnonzero(opens)
    joined = np.add.reduceat(lengths, firsts)
    return [Ranges(offsets[firsts], joined) for offsets in sides]
