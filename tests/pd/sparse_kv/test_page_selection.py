import math

import numpy as np
import pytest
import torch

from pd.sparse_kv.policy import select_pages, update_importance
from pd.sparse_kv.scoring import PageKeyBounds


def importance_of(*values):
    return np.array(values, np.float32)


def test_the_sink_and_the_recent_pages_stay_however_unimportant():
    assert select_pages(importance_of(0, 5, 9, 7, 1, 0, 0), list(range(7)), (), room=5, max_swap_ins=9) == {
        0,
        2,
        3,
        5,
        6,
    }


def test_pages_that_have_no_score_yet_stay():
    assert select_pages(importance_of(0, 5, 9, 7), list(range(8)), (), room=6, max_swap_ins=9) == {0, 2, 4, 5, 6, 7}


@pytest.mark.parametrize(("rival", "winner"), [(1.9, 1), (2.1, 2)])
def test_a_page_must_be_twice_as_important_to_replace_a_resident_one(rival, winner):
    assert select_pages(importance_of(0, 1, rival, 0, 0), [0, 1, 3, 4], (), room=4, max_swap_ins=9) == {0, winner, 3, 4}


def test_the_most_important_pages_that_are_not_lost_are_swapped_in_first():
    importance = importance_of(0, 1, 2, 70, 80, 90, 0, 0)
    assert select_pages(importance, [0, 1, 2, 6, 7], {5}, room=5, max_swap_ins=1) == {0, 2, 4, 6, 7}


def test_importance_spreads_to_neighbours_and_fades():
    assert update_importance(importance_of(6, 0, 0), importance_of(0, 0, 0, 8, 0, 0)).tolist() == [3, 0, 2, 8, 2, 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn])
def test_scores_follow_the_most_that_a_page_could_give(dtype, monkeypatch):
    monkeypatch.setattr("pd.sparse_kv.scoring.MAX_UPCAST_ELEMENTS", {"cpu": 1500})
    torch.manual_seed(0)
    layers = [torch.randn(40, 2, 16, 8).to(torch.float8_e4m3fn).to(dtype) for _ in range(2)]
    queries, places = torch.randn(2, 6 * 8), torch.randperm(40)[:30].tolist()
    key_bounds = PageKeyBounds(layers)
    for run in places[:3], [], places[3:5], places[5:]:
        key_bounds.extend(run)

    expected = torch.zeros(30)
    for keys, of_layer in zip(layers, queries, strict=True):
        for head, query in enumerate(of_layer.view(6, 8)):
            products = keys.float()[places[1:], head // 3] * query
            expected[1:] += (products.amax(1).sum(1) / math.sqrt(8)).softmax(0) ** 2
    np.testing.assert_allclose(key_bounds.score(queries), expected, rtol=1e-4)
