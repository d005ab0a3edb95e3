"""MLA and its indexer on the cpu and cuda backends, against the reference."""

import math
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from tests.support.batches import activations, caches, ragged

SPANS = (0, 1), (63, 66), (0, 75), (200, 201), (127, 140)
FEW_SPANS = (0, 1), (63, 66), (69, 71), (100, 101)


@pytest.mark.parametrize(("heads", "latent", "rotary"), [(4, 32, 16), (50, 512, 64)])
@pytest.mark.parametrize("top_k", [None, 70])
def test_mla_attention(ops, reference, variant, cache_dtype, heads, latent, rotary, top_k):
    batch = ragged(*variant.afford(SPANS, interpreted=FEW_SPANS))
    rows = len(batch.positions)
    planes = caches(batch, 1, latent, cache_dtype, rotary)
    queries = torch.randn(rows, heads * latent), torch.randn(rows, heads * rotary)
    topk_indices = top_k and reference.indexer_topk(queries[1], torch.randn(rows, heads), planes[1], batch, top_k)
    ours, theirs = (
        each.mla_attention(queries, planes, batch, 2 / latent**0.5, topk_indices) for each in (ops, reference)
    )
    assert_close(ours, theirs, atol=2e-5 + variant.rounding, rtol=1e-4)


def defined_part(topk_indices, batch):
    return [row[: position + 1] for row, position in zip(topk_indices.tolist(), batch.positions.tolist(), strict=True)]


@pytest.mark.parametrize(("heads", "size", "top_k"), [(1, 16, 64), (16, 128, 1), (7, 32, 70)])
def test_the_indexer_picks_what_the_reference_picks(ops, reference, variant, cache_dtype, heads, size, top_k):
    """With one head, half of all scores tie at zero."""
    batch = ragged(*variant.afford(SPANS, interpreted=FEW_SPANS))
    rows = len(batch.positions)
    keys, _ = caches(batch, 1, size, cache_dtype)
    inputs = activations(rows, heads * size), torch.randn(rows, heads), keys, batch, top_k
    assert defined_part(ops.indexer_topk(*inputs), batch) == defined_part(reference.indexer_topk(*inputs), batch)


def test_scores_that_are_not_numbers_pick_positions_that_exist(ops, cache_dtype):
    batch = ragged((99, 100))
    keys, _ = caches(batch, 1, 16, cache_dtype)
    [topk_indices] = ops.indexer_topk(torch.randn(1, 32), torch.full((1, 2), math.nan), keys, batch, 10).tolist()
    assert len(set(topk_indices) & set(range(100))) == 10


def test_prefill_and_decode_agree_bit_for_bit(ops, variant, cache_dtype):
    whole = ragged((0, 150))
    planes = caches(whole, 1, 64, cache_dtype, 16)
    q_latent, q_rope = torch.randn(150, 8 * 64), torch.randn(150, 8 * 16)

    def attend(start, end):
        batch = replace(ragged((start, end)), page_table=whole.page_table)
        queries = q_latent[start:end], q_rope[start:end]
        topk_indices = ops.indexer_topk(queries[1], q_latent[start:end, :8], planes[1], batch, 70)
        return ops.mla_attention(queries, planes, batch, 0.2, topk_indices)

    first, last = variant.afford((0, 150), interpreted=(68, 73))
    singles = [attend(position, position + 1) for position in range(first, last)]
    assert torch.equal(torch.cat(singles), attend(first, last))
