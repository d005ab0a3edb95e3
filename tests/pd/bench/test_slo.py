import itertools

import pytest

from pd.bench.slo import SLO, RateSearch


@pytest.mark.parametrize("limit", [0.07, 0.9, 1, 5.3])
def test_the_search_closes_in_on_the_limit_from_either_side(limit):
    tried = []
    while rate := RateSearch.of(tried).next_rate(start=1, precision_percent=10):
        tried.append((rate, rate <= limit))
    assert limit / 1.1 <= RateSearch.of(tried).passed <= limit
    assert len(tried) <= 8


@pytest.mark.parametrize(("percent", "requests", "allowed"), [(90, 100, 10), (90, 19, 1), (99.9, 1000, 1), (100, 5, 0)])
def test_the_share_leaves_room_for_a_whole_number_of_misses(percent, requests, allowed):
    assert SLO(percent=percent).allowed_misses(requests) == allowed


def test_the_ttft_deadline_grows_with_the_prompt():
    targets = SLO(ttft_ms=1000, ttft_ms_per_token=4)
    assert not targets.misses_ttft(3.0, prompt_tokens=500)
    assert targets.misses_ttft(3.001, prompt_tokens=500)
    assert not SLO(gap_ms=1).misses_ttft(1000, prompt_tokens=1)


@pytest.mark.parametrize(("gaps", "slow", "misses"), [(99, 0, False), (99, 1, True), (100, 1, False), (250, 3, True)])
def test_one_inter_token_latency_in_a_hundred_may_be_slow(gaps, slow, misses):
    times_s = list(itertools.accumulate([0.2] * slow + [0.01] * (gaps - slow), initial=0))
    assert SLO(gap_ms=100).misses_itl(times_s, output_tokens=gaps + 1) == misses
