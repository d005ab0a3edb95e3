"""What the cpu backend's attention does beyond the other backends': bfloat16 products, and a maximum that lags."""

import math
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from pd.backends.cpu.isa import Isa
from tests.pd.backends.variants import CPU, Variant, on
from tests.support.batches import PAGE, caches, ragged

BFLOAT16_DOT = pytest.param(Variant(torch.bfloat16, torch.bfloat16, Isa.AVX512_BF16), id="avx512-bfloat16-cache")
SHAPES = [(3, 64), (1, 16), (7, 128), (16, 64), (5, 80)]


def dense(cache, batch):
    """Returns [heads, positions, size] of a batch's only sequence, in float64."""
    return cache.double()[batch.page_table[0]].transpose(0, 1).flatten(1, 2)[:, : batch.positions[-1] + 1]


def exact_attention(scaled_queries, keys, values, batch):
    """Returns attention in float64, and the same weighted sum of the values' magnitudes."""
    keys, values = dense(keys, batch), dense(values, batch)
    queries = scaled_queries.double().unflatten(1, (len(keys), -1, keys.shape[2]))
    hidden = torch.arange(keys.shape[1]) > batch.positions[:, None]
    probs = torch.einsum("thgd,hkd->hgtk", queries, keys).masked_fill(hidden, -math.inf).softmax(-1)
    return (torch.einsum("hgtk,hkd->thgd", probs, each).flatten(1) for each in (values, values.abs()))


@on([BFLOAT16_DOT])
@pytest.mark.parametrize(("group", "head_size"), SHAPES)
def test_the_bfloat16_instruction_loses_only_the_rounding_of_queries_and_probs(ops, cache_dtype, group, head_size):
    batch = ragged((17, 201))
    keys, values = caches(batch, 2, head_size, cache_dtype)
    queries = torch.randn(len(batch.positions), 2 * group * head_size) * 3
    rounded = (queries * (1 / math.sqrt(head_size))).bfloat16()
    expected, magnitudes = exact_attention(rounded, keys, values, batch)

    # Each probability is off by at most 2**-8 of itself, and so is their sum.
    errors = (ops.paged_attention(queries, keys, values, batch) - expected).abs()
    assert (errors <= 2**-7 * magnitudes).all()
    assert 1e-5 < errors.mean() < 1e-3


@on([*CPU, BFLOAT16_DOT])
@pytest.mark.parametrize(("group", "head_size"), SHAPES)
def test_a_token_has_the_same_bits_in_a_chunk_of_any_size(ops, cache_dtype, group, head_size):
    whole = ragged((0, 150))
    keys, values = caches(whole, 2, head_size, cache_dtype)
    queries = torch.randn(150, 2 * group * head_size) * 5
    together = ops.paged_attention(queries, keys, values, whole)

    for size in 1, 2, 3, 4, 5, 9, 13, 67:
        spans = [(start, min(150, start + size)) for start in range(0, 150, size)]
        chunks = replace(ragged(*spans), page_table=whole.page_table.expand(len(spans), -1))
        assert torch.equal(ops.paged_attention(queries, keys, values, chunks), together)


@on([BFLOAT16_DOT])
@pytest.mark.parametrize("start", [0, 64])
def test_an_odd_last_value_is_not_paired_with_the_empty_slot_after_it(ops, cache_dtype, start):
    batch = ragged((start, 65))
    keys, values = caches(batch, 1, 64, cache_dtype)
    assert values[batch.page_table[0, 64 // PAGE], 0, 1].isnan().all()
    assert ops.paged_attention(torch.randn(65 - start, 3 * 64), keys, values, batch).isfinite().all()


@on(CPU[:1])
@pytest.mark.parametrize("rise_per_block", [-200, -3, 1, 3.9, 4.1, 30, 200])
def test_scores_that_drift_from_block_to_block_lose_no_accuracy(ops, rise_per_block):
    batch = ragged((500, 640))
    keys, values = caches(batch, 1, 64, torch.float32)
    keys.zero_()
    keys[batch.page_table[0], 0, :, 0] = torch.arange(640.0).view(-1, PAGE) / 64
    queries = torch.zeros(140, 64).index_fill(1, torch.tensor(0), 8 * rise_per_block)

    expected, _ = exact_attention(queries / 8, keys, values, batch)
    assert_close(ops.paged_attention(queries, keys, values, batch).double(), expected, atol=3e-6, rtol=0)
