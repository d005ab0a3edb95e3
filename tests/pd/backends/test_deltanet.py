"""Gated DeltaNet's operations on the cpu and cuda backends, against the reference."""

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
    weight = torch.randn(window, heads * size)
    x = torch.randn(100, 128)[:, : heads * size]
    return (heads, (window - 1) * size), lambda ops, rows, *rest: ops.causal_conv1d(x[rows], weight, *rest)


def recurrence(key_heads, heads, key_size, value_size):
    qkv = torch.randn(100, 2 * key_heads * key_size + heads * value_size)
    ab = torch.randn(100, 2 * heads) * 3
    ab[3, 0], ab[4, 0] = 1000, -1000
    decay = torch.randn(2 * heads) - 2
    return (heads, key_size, value_size), lambda ops, rows, *rest: ops.gated_delta_rule(
        qkv[rows], ab[rows], decay, *rest
    )


CASES = [(convolution, [4]), (convolution, [2]), (recurrence, [2, 6, 16, 48]), (recurrence, [2, 2, 128, 128])]


@pytest.mark.parametrize(("make", "sizes"), CASES)
def test_results_and_states_and_that_the_old_state_stays(ops, reference, variant, make, sizes):
    shape, operation = make(*sizes)
    batch = ragged(*variant.afford(SPANS, interpreted=SHORT_SPANS))
    before = torch.full((2 * len(SPANS), 2, *shape), math.nan)
    before[4::2] = torch.randn(3, 2, *shape)
    ours, theirs = before.clone(), before.clone()
    rows = slice(len(batch.positions))

    assert_close(operation(ops, rows, ours[:, 1], batch), operation(reference, rows, theirs[:, 1], batch))
    assert_close(ours, theirs, equal_nan=True)
    assert_close(ours[::2], before[::2], atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(("make", "sizes"), CASES)
def test_chunking_changes_no_bit(ops, variant, make, sizes):
    shape, operation = make(*sizes)

    def in_chunks(boundaries):
        states = torch.zeros(2, *shape)
        results = []
        for span in pairwise(boundaries):
            results.append(operation(ops, slice(*span), states, ragged(span)).flatten())
            states[0] = states[1]
        return torch.cat([*results, states.flatten()])

    boundaries = variant.afford([0, 1, 2, 4, 7, 8, 60, 100], interpreted=[0, 1, 3, 7])
    assert torch.equal(in_chunks(boundaries), in_chunks([0, boundaries[-1]]))
