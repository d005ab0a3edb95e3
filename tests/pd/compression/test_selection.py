"""Windows, and the choice of chunks. A token's id here is its position."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from pd.compression.selection import ChunkSelector


def scored(length, score_of):
    selector, windows = ChunkSelector(range(length)), []
    while selector.windows_left:
        windows.append(selector.window())
        selector.add_scores(np.array([score_of(token) for token in windows[-1]], np.float32))
    return selector, windows


def test_the_best_tokens_bring_the_chunks_on_both_sides_of_the_nearest_boundary():
    peaks = {1990: 3, 895: 2, 500: 1}
    selector, _ = scored(3000, lambda token: peaks.get(token, 0) + 9 * (token < 64 or token >= 2880))
    assert selector.runs(0.01) == ((0, 64), (2880, 3000))
    assert selector.runs(0.09) == ((0, 64), (1952, 2016), (2880, 3000))
    assert selector.runs(0.11) == ((0, 64), (864, 928), (1952, 2016), (2880, 3000))


@settings(max_examples=30)
@given(length=st.integers(257, 4000), fraction=st.floats(0.001, 0.999))
def test_each_token_is_scored_once_and_the_kept_fraction_is_filled(length, fraction):
    selector, windows = scored(length, lambda token: token * 7919 % 101)
    runs = selector.runs(fraction)
    kept = [token for run in runs for token in range(*run)]
    ends = [token for token in range(length) if token < 64 or token >= length - 96 - length % 32]

    bodies = [sorted(set(window) - set(ends)) for window in windows]
    assert sorted(sum(bodies, ends)) == list(range(length))
    assert all(
        window == sorted(body + ends) and len(window) <= 1024 for window, body in zip(windows, bodies, strict=True)
    )
    assert kept == sorted({*kept, *ends})
    assert fraction * length - 32 <= len(kept) <= max(fraction * length, len(ends))
