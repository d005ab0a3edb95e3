import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from wire.kv.checksum import xxh3_checksum
from wire.kv.layout import Layout, Plane
from wire.kv.plan import PageTable, RankPair, RankRoute, Span, page_ranges, plan_copies, target_ranges, writer_pairs

PLAIN = (
    Plane(name="keys", layers=(0, 1, 2), dtype="bfloat16", heads=4, head_bytes=6),
    Plane(name="values", layers=(0, 1, 2), dtype="bfloat16", heads=4, head_bytes=4),
)
LATENT_WITH_INDEXER = (
    Plane(name="latent", layers=(0, 1, 2), dtype="bfloat16", heads=1, head_bytes=18),
    Plane(name="indexer", layers=(1,), dtype="fp8", heads=1, head_bytes=5),
)
RECURRENT = (
    Plane(name="state", layers=(0, 2), dtype="float32", heads=8, head_bytes=12, per="sequence"),
    Plane(name="keys", layers=(1,), dtype="bfloat16", heads=2, head_bytes=6),
)

SIZES = [1, 2, 4, 8]


@st.composite
def any_planes(draw):
    """With fewer heads than ranks as well as more, and at least one plane that is kept for each token."""
    kinds = ["token", *draw(st.lists(st.sampled_from(["token", "sequence"]), max_size=2))]
    plane = {"layers": st.sampled_from([(0,), (1, 3)]), "heads": st.sampled_from([*SIZES, 16])}
    plane |= {"dtype": st.just("uint8"), "head_bytes": st.integers(1, 3)}
    named = [st.builds(Plane, name=st.just(str(index)), per=st.just(per), **plane) for index, per in enumerate(kinds)]
    return tuple(draw(st.permutations(list(map(draw, named)))))


def lay_out(layout, rank, table, tokens):
    """Labels each byte of a pool with what belongs there, by walking it in the documented order."""

    def cells(per, slots):
        for plane in (plane for plane in layout.planes if plane.per == per):
            first = rank * plane.heads // layout.ranks
            heads = range(first, first + max(1, plane.heads // layout.ranks))
            yield from itertools.product([plane.name], plane.layers, heads, slots, range(plane.head_bytes))

    labels = {}
    for index, page in enumerate(table.pages):
        start = table.first_token + index * layout.page_tokens
        labelled = list(cells("token", range(start, start + layout.page_tokens)))
        labels |= {at: cell for at, cell in enumerate(labelled, page * len(labelled)) if cell[3] in tokens}
    return labels | dict(enumerate(cells("sequence", [None]), table.state_offset))


def offsets(ranges):
    return [at for piece in ranges.slices() for at in range(piece.start, piece.stop)]


@settings(max_examples=120)
@given(st.data())
def test_each_byte_that_a_rank_needs_reaches_it_once(data):
    planes = data.draw(st.sampled_from([PLAIN, LATENT_WITH_INDEXER, RECURRENT]) | any_planes())
    shapes = st.builds(
        Layout, planes=st.just(planes), page_tokens=st.sampled_from([2, 3, 8]), ranks=st.sampled_from(SIZES)
    )
    source = data.draw(shapes)
    target = data.draw(st.just(source) | shapes)
    first = target.page_tokens * data.draw(st.integers(0, 1))
    boundaries = sorted({first, *data.draw(st.sets(st.integers(first + 1, 20), min_size=1, max_size=3))})
    source_table = PageTable(tuple(data.draw(st.permutations(range(10)))), 0, 50_000)
    target_table = PageTable(tuple(data.draw(st.permutations(range(10)))), first, 60_000)
    tokens = range(first, boundaries[-1])

    landed = [{} for _ in range(target.ranks)]
    for pair in writer_pairs(source, target):
        route, held = RankRoute(source, target, pair), lay_out(source, pair.source, source_table, tokens)
        for start, end in itertools.pairwise(boundaries):
            span = Span(start, end, last=end == boundaries[-1])
            copies = plan_copies(route, source_table, target_table, span)
            assert offsets(target_ranges(route, target_table, span)) == offsets(copies.target)
            for read, written in zip(offsets(copies.source), offsets(copies.target), strict=True):
                assert written not in landed[pair.target]
                landed[pair.target][written] = held[read]

    for rank in range(target.ranks):
        assert landed[rank] == lay_out(target, rank, target_table, tokens)
        assert landed[rank].keys() <= set(offsets(page_ranges(target, target_table)))


def test_whole_pages_that_follow_each_other_are_one_copy():
    layout = Layout(planes=PLAIN, page_tokens=4)
    copies = plan_copies(
        RankRoute(layout, layout, RankPair(0, 0)), PageTable((2, 3, 9)), PageTable((5, 6, 7)), Span(0, 12, True)
    )
    page = 3 * 4 * 4 * (6 + 4)
    assert list(copies.source.slices()) == [slice(2 * page, 4 * page), slice(9 * page, 10 * page)]
    assert list(copies.target.slices()) == [slice(5 * page, 7 * page), slice(7 * page, 8 * page)]


def test_ranks_that_hold_the_same_head_share_the_sending():
    layout = Layout(planes=LATENT_WITH_INDEXER, page_tokens=4, ranks=2)
    assert writer_pairs(layout, layout.model_copy(update={"ranks": 4})) == {(0, 0), (1, 1), (0, 2), (1, 3)}


@pytest.mark.parametrize(("sources", "targets"), list(itertools.product(SIZES, SIZES)))
def test_what_every_rank_has_is_sent_once_to_each_and_the_state_is_sharded(sources, targets):
    planes = (*LATENT_WITH_INDEXER, RECURRENT[0])
    source, target = (Layout(planes=planes, page_tokens=4, ranks=ranks) for ranks in (sources, targets))
    received = [0] * targets
    for pair in writer_pairs(source, target):
        ranges = target_ranges(RankRoute(source, target, pair), PageTable((0, 1), 0, 9000), Span(0, 7, last=True))
        received[pair.target] += ranges.lengths.sum()
    assert received == [7 * (3 * 18 + 5) + 2 * 8 * 12 // targets] * targets


def test_a_checksum_covers_its_ranges_and_nothing_else():
    layout = Layout(planes=PLAIN, page_tokens=4)
    ranges = page_ranges(layout, PageTable((1,)))
    pool = np.zeros(3 * layout.page_bytes, np.uint8)
    clean = xxh3_checksum(pool, ranges)

    pool[[layout.page_bytes - 1, 2 * layout.page_bytes]] = 1
    assert xxh3_checksum(pool, ranges) == clean
    pool[2 * layout.page_bytes - 1] = 1
    assert xxh3_checksum(pool, ranges) != clean


def test_heads_must_divide_over_ranks():
    with pytest.raises(ValueError, match="4 heads of keys do not divide over 3 ranks"):
        Layout(planes=PLAIN, page_tokens=4, ranks=3)
