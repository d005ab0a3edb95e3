import pytest

from pd.core.stats import StepStats, StepTimeEstimator


def waited(*steps):
    stats = StepStats()
    for step in steps:
        stats.add_step(*step)
    return stats.waited_s


def test_a_lone_sequence_never_waits_however_slow_its_steps_grow():
    assert waited((1, 1, 0), (9, 1, 0)) == 0


def test_a_sequence_that_is_left_out_waits_for_the_whole_step():
    assert waited((2, 1, 3)) == 6


def test_sharing_a_step_is_free_until_the_step_grows():
    assert waited((2, 1, 0), (2, 8, 0)) == 0
    assert waited((2, 1, 0), (3, 8, 0)) == 8


def test_a_prompt_token_costs_what_it_adds_to_a_decode_step_until_the_measurement_expires():
    estimator = StepTimeEstimator()
    estimator.add_step(0.02, num_decodes=2, prompt_tokens=0)
    assert estimator.token_s == 0
    for _ in range(4):
        estimator.add_step(0.02 + 16 * 0.003, num_decodes=2, prompt_tokens=16)
    assert estimator.token_s == pytest.approx(0.003)

    for _ in range(1000):
        estimator.add_step(0.04, num_decodes=2, prompt_tokens=0)
    assert (estimator.token_s, estimator.decode_step_s) == (0, pytest.approx(0.04))
