"""The cuda backend's prefill formula of the gated delta rule: how it finds its work, and its hard inputs."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from tests.pd.backends.variants import GPU, INTERPRETER, on
from tests.support.batches import activations, ragged

pytestmark = on(INTERPRETER + GPU)

HEADS = 2
KEY_SIZE = 24
VALUE_SIZE = 16


def inputs(rows):
    qkv = activations(rows, 2 * KEY_SIZE + HEADS * VALUE_SIZE)
    return qkv, torch.randn(rows, 2 * HEADS), torch.randn(2 * HEADS) - 2


def random_states(sequences):
    return torch.randn(2 * sequences, HEADS, KEY_SIZE, VALUE_SIZE)


def assert_matches_reference(ops, reference, variant, arguments, batch):
    ours = random_states(len(batch.prefill_ends))
    theirs = ours.clone()
    tolerance = {"atol": 2e-5 + variant.rounding, "rtol": 1e-4 + variant.rounding}
    qkv, ab, decay = arguments
    found = ops.gated_delta_rule(qkv.to(variant.dtype), ab, decay, ours, batch)
    assert_close(found.float(), reference.gated_delta_rule(*arguments, theirs, batch), **tolerance)
    assert_close(ours, theirs, **tolerance)


def test_short_prompts_whose_blocks_begin_in_one_run_of_rows(ops, reference, variant):
    batch = ragged((0, 2), (7, 8), (16, 19), (0, 1), (32, 66), prefill_ends=[2, 3, 18, 1, 65])
    assert_matches_reference(ops, reference, variant, inputs(len(batch.positions)), batch)


def test_a_block_that_repeats_one_key_with_full_updates_and_no_decay(ops, reference, variant):
    qkv, ab, decay = inputs(16)
    qkv[:, KEY_SIZE : 2 * KEY_SIZE] = qkv[0, KEY_SIZE : 2 * KEY_SIZE].clone()
    ab[:, :HEADS] = -30
    ab[:, HEADS:] = 30
    assert_matches_reference(ops, reference, variant, (qkv, ab, decay), ragged((16, 32), prefill_ends=[32]))


def test_a_strong_decay_costs_the_later_tokens_of_its_block_no_digits(ops, reference, variant):
    qkv, ab, decay = inputs(16)
    ab[1, :HEADS] = 1e7
    assert_matches_reference(ops, reference, variant, (qkv, ab, decay), ragged((16, 32), prefill_ends=[32]))


def test_a_prompt_is_found_behind_more_sequences_than_one_search_takes(ops, reference, monkeypatch):
    """It calls the prefill formula alone, since the interpreter is slow on the other sequences."""
    from pd.backends.cuda import deltanet_chunked

    monkeypatch.setattr(deltanet_chunked, "_MAX_LANES", 1)
    count = deltanet_chunked._SEARCH_SEQUENCES.value + 1
    batch = ragged(*count * [(5, 6)], (0, 3), prefill_ends=[*count * [0], 3])
    arguments = inputs(count + 3)
    device = ops.device
    on_device = replace(batch, **{name: value.to(device) for name, value in vars(batch).items() if value is not None})
    states = random_states(count + 1)
    out = torch.zeros(count + 3, HEADS * VALUE_SIZE, device=device)
    launcher = getattr(ops, "_ops", ops)
    deltanet_chunked.chunked_delta_rule(launcher, *(each.to(device) for each in (*arguments, states)), on_device, out)
    expected = reference.gated_delta_rule(*arguments, states, batch)
    assert_close(out[count:].cpu(), expected[count:])
    assert not out[:count].any()


@pytest.mark.parametrize("stale_prefill_end", [0, 1000])
def test_entries_behind_the_last_sequence_are_ignored(ops, stale_prefill_end):
    """A step's buffers still hold the later sequences of an earlier step."""
    qkv, ab, decay = inputs(3)
    before = random_states(2)
    ours = before.clone()
    batch = ragged((0, 3), (0, 2), prefill_ends=[2, stale_prefill_end]).first_rows(3)
    found = ops.gated_delta_rule(qkv, ab, decay, ours, batch)
    assert torch.equal(found, ops.gated_delta_rule(qkv, ab, decay, before, ragged((0, 3), prefill_ends=[2])))
    assert torch.equal(ours, before)
