"""Latent attention and the indexer on the cpu and cuda back ends, against the reference."""

import math
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from tests.support.batches import activations, caches, ragged

SPANS = (0, 1), (63, 66), (0, 75), (200, 201), (127, 140)
FEW_SPANS = (0, 1), (63, 66), (69, 71), (100, 101)


@pytest.mark.parametrize(("heads", "latent", "rotary"), [(4, 32, 16), (50, 512, 64)])
@pytest.mark.parametrize("count", [None, 70])
def test_latent_attention(ops, reference, variant, cache_dtype, heads, latent, rotary, count):
    batch = ragged(*variant.afford(SPANS, interpreted=FEW_SPANS))
    rows, planes = len(batch.positions), caches(batch, 1, latent, cache_dtype, rotary)
    queries = torch.randn(rows, heads * latent), torch.randn(rows, heads * rotary)
    chosen = count and reference.choose(queries[1], torch.randn(rows, heads), planes[1], batch, count)
    ours, theirs = (each.mla_attention(queries, planes, batch, 2 / latent**0.5, chosen) for each in (ops, reference))
    assert_close(ours, theirs, atol=2e-5 + variant.rounding, rtol=1e-4)


def seen(chosen, batch):
    return [row[: position + 1] for row, position in zip(chosen.tolist(), batch.positions.tolist(), strict=True)]


@pytest.mark.parametrize(("heads", "size", "count"), [(1, 16, 64), (16, 128, 1), (7, 32, 70)])
def test_the_indexer_picks_what_the_reference_picks(ops, reference, variant, cache_dtype, heads, size, count):
    """With one head, half of all scores tie at zero."""
    batch = ragged(*variant.afford(SPANS, interpreted=FEW_SPANS))
    rows, (keys, _) = len(batch.positions), caches(batch, 1, size, cache_dtype)
    inputs = activations(rows, heads * size), torch.randn(rows, heads), keys, batch, count
    assert seen(ops.indexer_topk(*inputs), batch) == seen(reference.choose(*inputs), batch)


def test_scores_that_are_not_numbers_pick_positions_that_exist(ops, cache_dtype):
    batch = ragged((99, 100))
    keys, _ = caches(batch, 1, 16, cache_dtype)
    [chosen] = ops.indexer_topk(torch.randn(1, 32), torch.full((1, 2), math.nan), keys, batch, 10).tolist()
    assert len(set(chosen) & set(range(100))) == 10


def test_prefill_and_decode_agree_bit_for_bit(ops, variant, cache_dtype):
    whole = ragged((0, 150))
    planes, plain, rotary = caches(whole, 1, 64, cache_dtype, 16), torch.randn(150, 8 * 64), torch.randn(150, 8 * 16)

    def attend(start, end):
        batch, queries = replace(ragged((start, end)), tables=whole.tables), (plain[start:end], rotary[start:end])
        chosen = ops.indexer_topk(queries[1], plain[start:end, :8], planes[1], batch, 70)
        return ops.mla_attention(queries, planes, batch, 0.2, chosen)

    first, last = variant.afford((0, 150), interpreted=(68, 73))
    singles = [attend(position, position + 1) for position in range(first, last)]
    assert torch.equal(torch.cat(singles), attend(first, last))
