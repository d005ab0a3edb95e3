"""Gated DeltaNet's operations on the cpu and cuda back ends, against the reference."""

import math
from itertools import pairwise

import pytest
import torch
from torch.testing import assert_close

from tests.pd.backends.variants import ONE_OF_EACH, on
from tests.support.batches import ragged

SPANS = (0, 1), (0, 40), (9, 10), (5, 7), (100, 135)
SHORT_SPANS = (0, 1), (0, 5), (9, 10), (5, 7), (100, 101)

pytestmark = on(ONE_OF_EACH)


def convolution(window, heads=3, size=32):
    taps, source = torch.randn(window, heads * size), torch.randn(100, 128)[:, : heads * size]
    return (heads, (window - 1) * size), lambda ops, rows, *rest: ops.causal_conv1d(source[rows], taps, *rest)


def recurrence(key_heads, heads, key_size, value_size):
    source, controls = torch.randn(100, 2 * key_heads * key_size + heads * value_size), torch.randn(100, 2 * heads) * 3
    controls[3, 0], controls[4, 0] = 1000, -1000
    decay = torch.randn(2 * heads) - 2
    return (heads, key_size, value_size), lambda ops, rows, *rest: ops.gated_delta_rule(
        source[rows], controls[rows], decay, *rest
    )


CASES = [(convolution, [4]), (convolution, [2]), (recurrence, [2, 6, 16, 48]), (recurrence, [2, 2, 128, 128])]


@pytest.mark.parametrize(("make", "sizes"), CASES)
def test_results_and_states_and_that_the_old_state_stays(ops, reference, variant, make, sizes):
    (shape, operation), batch = make(*sizes), ragged(*variant.afford(SPANS, interpreted=SHORT_SPANS))
    before = torch.full((2 * len(SPANS), 2, *shape), math.nan)
    before[4::2] = torch.randn(3, 2, *shape)
    ours, theirs, rows = before.clone(), before.clone(), slice(len(batch.positions))

    assert_close(operation(ops, rows, ours[:, 1], batch), operation(reference, rows, theirs[:, 1], batch))
    assert_close(ours, theirs, equal_nan=True)
    assert_close(ours[::2], before[::2], atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(("make", "sizes"), CASES)
def test_chunks_leave_no_trace(ops, variant, make, sizes):
    shape, operation = make(*sizes)

    def in_chunks(borders):
        states, results = torch.zeros(2, *shape), []
        for span in pairwise(borders):
            results.append(operation(ops, slice(*span), states, ragged(span)).flatten())
            states[0] = states[1]
        return torch.cat([*results, states.flatten()])

    borders = variant.afford([0, 1, 2, 4, 7, 8, 60, 100], interpreted=[0, 1, 3, 7])
    assert torch.equal(in_chunks(borders), in_chunks([0, borders[-1]]))
