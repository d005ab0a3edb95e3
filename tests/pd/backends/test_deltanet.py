"""Gated DeltaNet's operations on the cpu and cuda backends, against the reference."""

import math
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from torch.testing import assert_close

from tests.pd.backends.variants import ONE_OF_EACH, on
from tests.support.batches import ragged

SPANS = (0, 1), (0, 40), (9, 10), (5, 7), (100, 135)
SHORT_SPANS = (0, 1), (0, 5), (9, 10), (5, 7), (100, 101)

pytestmark = [pytest.mark.models, on(ONE_OF_EACH)]


def convolution(window, heads=3, size=32):
    weight = torch.randn(window, heads * size)
    x = torch.randn(100, 128)[:, : heads * size]
    return (heads, (window - 1) * size), lambda ops, rows, *rest: ops.causal_conv1d(x[rows], weight, *rest)


def recurrence(key_heads, heads, key_size, value_size, a_log=-2):
    qkv = torch.randn(100, 2 * key_heads * key_size + heads * value_size)
    ab = torch.randn(100, 2 * heads) * 3
    ab[3, 0], ab[4, 0] = 1000, -1000
    decay = torch.randn(2 * heads) + torch.tensor([a_log, -2]).repeat_interleave(heads)
    return (heads, key_size, value_size), lambda ops, rows, *rest: ops.gated_delta_rule(
        qkv[rows], ab[rows], decay, *rest
    )


RECURRENCES = [[2, 6, 16, 48], [2, 2, 128, 128]]
CASES = [(convolution, [4]), (convolution, [2]), *((recurrence, sizes) for sizes in RECURRENCES)]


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


def in_chunks(ops, case, boundaries, prefill_end=0):
    """Runs one sequence in these chunks. Returns its results, and then its last state."""
    shape, operation = case
    states = torch.zeros(2, *shape)
    results = []
    for span in pairwise(boundaries):
        results.append(operation(ops, slice(*span), states, ragged(span, prefill_ends=[prefill_end])).flatten())
        states[0] = states[1]
    return torch.cat([*results, states[1].flatten()])


@pytest.mark.parametrize(("make", "sizes"), CASES)
def test_chunking_changes_no_bit(ops, variant, make, sizes):
    case = make(*sizes)
    boundaries = variant.afford([0, 1, 2, 4, 7, 8, 60, 100], interpreted=[0, 1, 3, 7])
    assert torch.equal(in_chunks(ops, case, boundaries), in_chunks(ops, case, [0, boundaries[-1]]))


# Each sequence's span, and its prefill end: one formula or the other, and both.
MIXED = {(0, 2): 1, (0, 40): 37, (9, 10): 4, (16, 32): 200, (96, 131): 128, (32, 37): 37}
FEW_MIXED = {(0, 2): 1, (0, 20): 19, (9, 10): 4, (16, 32): 200, (32, 35): 35}


def mixed_batch(variant, shape):
    """Returns sequences of both formulas, their batch, and states that are not numbers in the slots that none reads."""
    sequences = variant.afford(MIXED, interpreted=FEW_MIXED)
    states = torch.full((2 * len(sequences), *shape), math.nan)
    states[4::2] = torch.randn(len(sequences) - 2, *shape)
    return sequences, ragged(*sequences, prefill_ends=list(sequences.values())), states


@pytest.mark.parametrize("sizes", [*RECURRENCES, [1, 2, 32, 80, 4], [1, 2, 32, 16, -12]], ids=str)
def test_both_formulas_in_one_batch(ops, reference, variant, sizes):
    """The third case decays by far more within a block than float32 can hold, and the fourth hardly at all."""
    shape, operation = recurrence(*sizes)
    _, batch, before = mixed_batch(variant, shape)
    ours, theirs = before.clone(), before.clone()
    rows = slice(len(batch.positions))

    assert_close(operation(ops, rows, ours, batch), operation(reference, rows, theirs, batch))
    assert_close(ours, theirs, equal_nan=True)
    assert_close(ours[::2], before[::2], atol=0, rtol=0, equal_nan=True)


def test_a_block_of_equal_keys_is_as_accurate_as_any(ops, reference):
    """Repeated tokens with full updates and no decay make the block's triangular system as dense as it can be."""
    qkv = torch.cat([torch.randn(1, 64).expand(32, -1), torch.randn(32, 16)], dim=1)
    ab = torch.tensor([[-30.0, 30.0]]).repeat(32, 1)
    batch = ragged((0, 32), prefill_ends=[32])
    ours, theirs = (
        each.gated_delta_rule(qkv, ab, torch.zeros(2), torch.zeros(2, 1, 32, 16), batch) for each in (ops, reference)
    )
    assert_close(ours, theirs)


@pytest.mark.parametrize("sizes", RECURRENCES, ids=str)
def test_chunks_of_whole_blocks_change_no_bit(ops, variant, sizes):
    case = recurrence(*sizes)
    chunkings, prefill_end = variant.afford(
        ([[0, 16, 64, 80, 91, 92, 100], [0, 48, 95, 100]], 91), interpreted=([[0, 16, 19, 21]], 19)
    )
    whole = in_chunks(ops, case, [0, chunkings[0][-1]], prefill_end)
    for boundaries in chunkings:
        assert torch.equal(in_chunks(ops, case, boundaries, prefill_end), whole)


def test_other_sequences_change_no_bit(ops, variant):
    shape, operation = recurrence(1, 2, 16, 48)
    sequences, batch, together = mixed_batch(variant, shape)
    apart = together.clone()

    one_by_one = []
    for seq, (span, prefill_end) in enumerate(sequences.items()):
        alone = replace(ragged(span, prefill_ends=[prefill_end]), state_slots=batch.state_slots[seq : seq + 1])
        one_by_one.append(operation(ops, slice(*batch.query_start_loc[seq : seq + 2].tolist()), apart, alone))
    assert torch.equal(torch.cat(one_by_one), operation(ops, slice(len(batch.positions)), together, batch))
    assert torch.equal(apart[1::2], together[1::2])


def test_the_prefill_end_decides_each_tokens_formula(ops):
    case = recurrence(1, 1, 16, 16)
    decoded, mixed, prefilled = (in_chunks(ops, case, [0, 19], end)[: 19 * 16].view(19, 16) for end in (0, 16, 19))
    assert torch.equal(mixed[:16], prefilled[:16])
    assert not torch.equal(mixed[16:], prefilled[16:])
    assert not torch.equal(mixed[:16], decoded[:16])
