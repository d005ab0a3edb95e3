"""Penalties and bitmasks on each backend, against plain Python."""

import math
import random

import numpy as np
import pytest
import torch

from pd.backends.base import GENERATED_COUNT, PROMPT_COUNT

VOCAB_SIZES = [13, 2051]


def random_logits(vocab_size):
    """Returns three rows that are part of a wider buffer, so that a write beyond a row shows."""
    buffer = torch.randn(3, vocab_size + 5, generator=torch.Generator().manual_seed(0)) * 3
    return buffer, buffer[:, :vocab_size]


@pytest.mark.parametrize("vocab_size", VOCAB_SIZES)
def test_penalties_have_the_bits_of_their_formula(ops, vocab_size):
    rng, (buffer, logits) = random.Random(0), random_logits(vocab_size)
    expected, counts = buffer.numpy().copy(), torch.zeros(4, vocab_size, dtype=torch.int32)
    penalties = [(2, 3, 1.3, 0.1, -0.7), (0, 1, 0.9, 0.0, 0.0)]
    for row, slot, repetition, frequency, presence in penalties:
        for token in range(vocab_size):
            in_prompt, generated = rng.random() < 0.5, rng.choice([0, 0, 1, 7])
            counts[slot, token] = in_prompt * PROMPT_COUNT + generated * GENERATED_COUNT
            value = expected[row, token]
            if in_prompt or generated:
                value = value / np.float32(repetition) if value > 0 else value * np.float32(repetition)
            expected[row, token] = value - np.float32(generated * frequency + presence) if generated else value

    ops.apply_penalties(logits, counts, torch.tensor(penalties, dtype=torch.float64))
    assert buffer.tolist() == expected.tolist()


@pytest.mark.parametrize("vocab_size", VOCAB_SIZES)
def test_a_bitmask_bans_the_tokens_whose_bits_are_clear(ops, vocab_size):
    buffer, logits = random_logits(vocab_size)
    allowed = np.random.default_rng(0).random((2, vocab_size)) < 0.5
    expected = buffer.numpy().copy()
    expected[2, :vocab_size][~allowed[0]] = -math.inf
    expected[0, :vocab_size][~allowed[1]] = -math.inf

    bitmasks = torch.from_numpy(np.packbits(allowed, axis=1, bitorder="little"))
    ops.apply_token_bitmask(logits, torch.tensor([2, 0], dtype=torch.int32), bitmasks)
    assert buffer.tolist() == expected.tolist()
