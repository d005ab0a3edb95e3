import itertools
import statistics

import pytest

from pd.bench.traces import TraceRequest
from pd.bench.workloads import PromptBlock, PromptGenerator, at_rate, replay, synthetic
from pd.errors import StartupError


def test_poisson_arrivals_have_the_rate_and_exponential_gaps():
    arrivals_s = [each.arrival_s for each in at_rate(synthetic(5001, 1, 1), 4)]
    gaps_s = [later - earlier for earlier, later in itertools.pairwise(arrivals_s)]
    assert statistics.mean(gaps_s) == pytest.approx(0.25)
    assert statistics.median(gaps_s) == pytest.approx(0.25 * 0.693, rel=0.05)


def test_a_trace_keeps_its_shape_at_another_rate():
    workload = replay([TraceRequest(at_s, 1, 1) for at_s in (0, 0, 1, 6)])
    assert [each.arrival_s for each in at_rate(workload, 0.25)] == pytest.approx([0, 0, 2, 12])
    with pytest.raises(StartupError, match="all 2 requests arrive at once"):
        at_rate(workload[:2], 1)


@pytest.mark.parametrize(("shrink", "lengths", "shared"), [(1, [1100, 1500, 600], 1024), (8, [138, 188, 75], 128)])
def test_prompts_share_just_the_blocks_that_the_trace_says(shrink, lengths, shared):
    trace = [TraceRequest(0, 1100, 1, (0, 1, 2)), TraceRequest(0, 1500, 1, (0, 1, 3)), TraceRequest(0, 600, 1, (4, 5))]
    prompts = [PromptGenerator(salt="a").token_ids(each.turns[0].blocks) for each in replay(trace, shrink)]
    assert list(map(len, prompts)) == lengths
    assert prompts[0][:shared] == prompts[1][:shared]
    assert prompts[0][shared] != prompts[1][shared]
    assert prompts[0][0] != prompts[2][0]


def test_two_generators_of_one_seed_differ_only_in_the_opening():
    first, second, other = (PromptGenerator(seed).token_ids([PromptBlock("a", 50)]) for seed in (1, 1, 2))
    assert first[:8] != second[:8]
    assert first[8:] == second[8:] != other[8:]


def test_a_turns_prompt_counts_the_whole_chat():
    [chat] = synthetic(1, 10, 5, turns=3, prefix_tokens=100)
    assert [turn.prompt_tokens for turn in chat.turns] == [110, 125, 140]
