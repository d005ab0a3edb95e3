"""MLA and its indexer on the cpu and cuda backends, against the reference."""

import math
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from torch.testing import assert_close

from pd.backends.base import MLAWeights
from pd.backends.cpu import dense_mla
from pd.backends.cpu.backend import CpuBackend
from pd.backends.cpu.isa import Isa
from pd.backends.reference import ReferenceBackend
from pd.runtime.cpu_sharing import CoreAllocation
from tests.pd.backends.variants import CPU, on
from tests.support.batches import activations, caches, ragged

pytestmark = pytest.mark.models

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


@on(CPU[:1])
@pytest.mark.parametrize("heads", [5, 40, 100])
@pytest.mark.parametrize("top_k", [None, 70])
def test_tokens_that_share_a_task_get_the_bits_that_they_get_alone(ops, heads, top_k):
    """The rows cross the border of a block of keys, and the position from which the indexer selects."""
    whole = ragged((50, 95))
    planes = caches(whole, 1, 32, torch.float32, 16)
    q_latent, q_rope = torch.randn(95, heads * 32), torch.randn(95, heads * 16)

    def attend(start, end):
        batch = replace(ragged((start, end)), page_table=whole.page_table)
        queries = q_latent[start:end], q_rope[start:end]
        topk_indices = top_k and ops.indexer_topk(queries[1], q_latent[start:end, :heads], planes[1], batch, top_k)
        return ops.mla_attention(queries, planes, batch, 0.2, topk_indices)

    assert torch.equal(torch.cat([attend(position, position + 1) for position in range(50, 95)]), attend(50, 95))


class DenseLayer:
    """The random weights of a dense MLA layer, and queries for this many rows."""

    def __init__(self, rows, heads=3, latent=32, rotary=16, nope=32, value=16):
        self.w_k = torch.randn(heads, nope, latent) / latent**0.5
        self.w_v = torch.randn(heads, value, latent) / latent**0.5
        self.queries = activations(rows, heads * (nope + rotary)).split([heads * nope, heads * rotary], dim=1)
        self.scale = 1 / math.sqrt(nope + rotary)

    def load(self, ops):
        stacks = {"w_uk": self.w_k.mT, "w_k": self.w_k, "w_uv": self.w_v}
        return MLAWeights(*(ops.load_stack(name, *stack.shape, stack.__getitem__) for name, stack in stacks.items()))

    def attend(self, ops, planes, batch, first_row=0):
        queries = tuple(part[first_row : first_row + len(batch.positions)] for part in self.queries)
        return ops.dense_mla_attention(queries, planes, self.load(ops), batch, self.scale)


# Each sequence's span, and its prefill end: one formula or the other, and both.
MIXED = {(0, 1): 0, (0, 75): 74, (200, 201): 90, (63, 66): 300, (120, 160): 131, (0, 2): 1, (130, 131): 131}
FEW_MIXED = {(0, 1): 0, (0, 18): 17, (100, 101): 90, (62, 67): 65, (70, 71): 71}


@pytest.mark.parametrize(
    ("heads", "latent", "rotary", "nope", "value"), [(3, 32, 16, 48, 16), (2, 512, 64, 128, 128), (1, 64, 16, 16, 80)]
)
def test_both_formulas_of_dense_mla_in_one_batch(
    ops, reference, variant, cache_dtype, heads, latent, rotary, nope, value
):
    sequences = variant.afford(MIXED, interpreted=FEW_MIXED)
    batch = ragged(*sequences, prefill_ends=list(sequences.values()))
    planes = caches(batch, 1, latent, cache_dtype, rotary)
    layer = DenseLayer(len(batch.positions), heads, latent, rotary, nope, value)
    rounding = 2 * torch.finfo(torch.bfloat16).eps if variant.isa is Isa.AVX512_BF16 else variant.rounding
    ours, theirs = (layer.attend(each, planes, batch) for each in (ops, reference))
    assert_close(ours, theirs, atol=2e-5 + rounding, rtol=1e-4)


def test_chunking_changes_no_bit_of_dense_mla(ops, variant, cache_dtype):
    borders, prefill_end = variant.afford(
        ([0, 1, 13, 64, 65, 127, 141, 142, 170], 135), interpreted=([55, 56, 63, 68, 69, 71], 66)
    )
    whole = ragged((0, borders[-1]))
    planes = caches(whole, 1, 32, cache_dtype, 16)
    layer = DenseLayer(borders[-1])

    def attend(start, end):
        batch = replace(ragged((start, end), prefill_ends=[prefill_end]), page_table=whole.page_table)
        return layer.attend(ops, planes, batch, start)

    assert torch.equal(torch.cat([attend(*span) for span in pairwise(borders)]), attend(borders[0], borders[-1]))


def test_other_sequences_change_no_bit_of_dense_mla(ops, variant, cache_dtype):
    sequences = variant.afford(MIXED, interpreted=FEW_MIXED)
    batch = ragged(*sequences, prefill_ends=list(sequences.values()))
    planes = caches(batch, 1, 32, cache_dtype, 16)
    layer = DenseLayer(len(batch.positions))

    one_by_one = []
    for seq, (span, prefill_end) in enumerate(sequences.items()):
        alone = replace(ragged(span, prefill_ends=[prefill_end]), page_table=batch.page_table[seq : seq + 1])
        one_by_one.append(layer.attend(ops, planes, alone, int(batch.query_start_loc[seq])))
    assert torch.equal(torch.cat(one_by_one), layer.attend(ops, planes, batch))


@on(CPU[:1])
def test_a_tasks_border_changes_no_bit_of_dense_mla(ops, monkeypatch):
    batch = ragged(*MIXED, prefill_ends=list(MIXED.values()))
    planes = caches(batch, 1, 32, torch.float32, 16)
    layer = DenseLayer(len(batch.positions))
    in_one_task = layer.attend(ops, planes, batch)
    monkeypatch.setattr(dense_mla, "BLOCK_M", 20)
    assert torch.equal(layer.attend(ops, planes, batch), in_one_task)


@on(CPU)
def test_a_captured_graph_takes_the_formulas_from_each_batch(ops, cache_dtype):
    batch = ragged((0, 50), (20, 30))
    planes = caches(batch, 1, 32, cache_dtype, 16)
    layer = DenseLayer(60)
    weights = layer.load(ops)
    replay = ops.capture(lambda rows: ops.dense_mla_attention(layer.queries, planes, weights, batch, layer.scale), 60)
    for rows, prefill_ends in ((60, [49, 0]), (60, [5, 25]), (50, [0, 0]), (50, [50, 0])):
        batch.prefill_ends[:] = torch.tensor(prefill_ends)
        assert torch.equal(replay(rows), layer.attend(ops, planes, batch.first_rows(rows)))


@pytest.mark.parametrize(("latent", "size"), [(32, 16), (1024, 80)])
def test_dense_mla_with_int8_weights(cache, tmp_path, latent, size):
    """The weights are plus or minus one number, which int8 holds exactly. The first head's make the largest sums."""
    torch.manual_seed(0)
    ops = CpuBackend(torch.bfloat16, Isa.PORTABLE, CoreAllocation(3), cache, tmp_path, int8=True)
    batch = ragged(*MIXED, prefill_ends=list(MIXED.values()))
    planes = caches(batch, 1, latent, torch.bfloat16, 16)
    layer = DenseLayer(len(batch.positions), heads=2, latent=latent, nope=size, value=size)
    layer.w_k = layer.w_k.sign() / latent**0.5
    layer.w_v = layer.w_v.sign() / latent**0.5
    layer.w_v[0] = 1 / latent
    planes[0][batch.page_table[1, 0], 0, 0] = 1
    theirs = layer.attend(ReferenceBackend(torch.float32), planes, batch)
    assert_close(layer.attend(ops, planes, batch), theirs, atol=2e-3, rtol=1e-3)


def test_the_prefill_end_decides_each_tokens_formula(ops, variant, cache_dtype):
    start = variant.afford(70, interpreted=20)
    batch = ragged((start, start + 4))
    planes = caches(batch, 1, 32, cache_dtype, 16)
    layer = DenseLayer(4)
    decoded, mixed, prefilled = (
        layer.attend(ops, planes, replace(batch, prefill_ends=batch.prefill_ends + start + count))
        for count in (0, 2, 4)
    )
    assert torch.equal(mixed, torch.cat([prefilled[:2], decoded[2:]]))
    assert (prefilled != decoded).any(dim=1).all()
