"""However the cuda backend's MLA and indexer divide their work and their scratch memory, a token gets the same bits."""

import importlib
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from tests.pd.backends.test_mla import DenseLayer, defined_part
from tests.pd.backends.variants import GPU, INTERPRETER, on
from tests.support.batches import activations, caches, ragged

pytestmark = on(INTERPRETER[1:] + GPU)


@pytest.fixture
def patch(monkeypatch):
    """Returns a function that sets a constant of one of the backend's modules, which only these variants can import."""

    def set_constant(module_name, name, value):
        monkeypatch.setattr(importlib.import_module(f"pd.backends.cuda.{module_name}"), name, value)

    return set_constant


def one_token(batch, row):
    position = int(batch.positions[row])
    return replace(ragged((position, position + 1)), page_table=batch.page_table[batch.seq_ids[row]][None])


@pytest.mark.parametrize("heads", [3, 70])
def test_splits_give_the_same_bits_in_parallel_in_turn_and_for_a_lone_token(ops, reference, variant, patch, heads):
    """With three heads, the tokens on both sides of the border between two splits share a tile."""
    spans = [(5, 6), (511, 513), (1030, 1031)] if heads == 3 else [(5, 6), (515, 516)]
    batch = ragged(*spans)
    rows = len(batch.positions)
    planes = caches(batch, 1, 16, variant.cache_dtype)
    queries = activations(rows, heads * 16), activations(rows, heads * 16)

    in_parallel = ops.mla_attention(queries, planes, batch, 0.3)
    assert_close(
        in_parallel, reference.mla_attention(queries, planes, batch, 0.3), atol=2e-5 + variant.rounding, rtol=0
    )
    lone = ops.mla_attention(tuple(part[1:2] for part in queries), planes, one_token(batch, 1), 0.3)
    assert torch.equal(lone, in_parallel[1:2])
    patch("mla", "_MAX_PARALLEL_TILES", 1)
    assert torch.equal(ops.mla_attention(queries, planes, batch, 0.3), in_parallel)


def test_a_context_with_more_segments_than_splits(ops, reference, variant, patch):
    if variant.device == "cpu":  # The interpreter reads a constant anew at each launch, and is slow.
        patch("mla", "_NUM_KV_SPLITS", importlib.import_module("triton.language").constexpr(2))
    context = variant.afford(16_451, interpreted=1091)
    batch = ragged((context - 1, context))
    planes = caches(batch, 1, 16, variant.cache_dtype)
    queries = activations(1, 16), activations(1, 16)
    planes[1][batch.page_table[0, -1], 0, 1] = queries[1][0].to(variant.cache_dtype)  # A late key has much weight.
    ours, theirs = (each.mla_attention(queries, planes, batch, 0.5) for each in (ops, reference))
    assert_close(ours, theirs, atol=2e-5 + variant.rounding, rtol=0)


def test_selected_keys_are_split_by_their_order(ops, reference, variant):
    batch = ragged((700, 701), (2, 3))
    planes = caches(batch, 1, 16, variant.cache_dtype)
    queries = activations(2, 32), activations(2, 32)
    topk_indices = torch.stack([torch.randperm(701)[:520].sort().values, torch.arange(520)]).int()
    ours, theirs = (each.mla_attention(queries, planes, batch, 0.3, topk_indices) for each in (ops, reference))
    assert_close(ours, theirs, atol=2e-5 + variant.rounding, rtol=0)


def test_keys_beyond_the_scratch_memory_and_rounds_of_heads_change_no_bit(ops, reference, variant, patch):
    """The sequences have 1, 0, 3 and 1 blocks of 128 keys. The third has two query tiles."""
    batch = ragged((0, 3), (9, 10), (130, 262), (20, 22), prefill_ends=[2, 0, 261, 99])
    planes = caches(batch, 1, 32, variant.cache_dtype, 16)
    layer = DenseLayer(len(batch.positions), heads=3, nope=16)
    with_room = layer.attend(ops, planes, batch)
    assert_close(with_room, layer.attend(reference, planes, batch), atol=2e-5 + variant.rounding, rtol=1e-4)

    patch("mla_expanded", "_ROUND_TILES", 1)
    patch("mla_expanded", "_MIN_ROUND_HEADS", 2)
    patch("mla_expanded", "_SCRATCH_BYTES", 2 * 2 * 128 * 32 * variant.dtype.itemsize)  # two blocks for two heads
    assert torch.equal(layer.attend(ops, planes, batch), with_room)


def test_decode_tokens_are_found_behind_more_tiles_than_one_search_takes(ops, reference, variant, patch):
    patch("dense_mla", "_MAX_TOKEN_PROGRAMS", 1)
    batch = ragged((0, 522), (3, 4), prefill_ends=[521, 0])
    planes = caches(batch, 1, 16, variant.cache_dtype)
    layer = DenseLayer(523, heads=1, latent=16, nope=16)
    ours, theirs = (layer.attend(each, planes, batch) for each in (ops, reference))
    assert_close(ours, theirs, atol=2e-5 + variant.rounding, rtol=1e-4)


def test_the_scratch_memory_does_not_grow_with_the_context(ops, variant, patch, monkeypatch):
    launcher = getattr(ops, "_ops", ops)
    allocate = launcher.empty
    sizes = []

    def empty(*shape, **named):
        tensor = allocate(*shape, **named)
        sizes.append(tensor.nbytes)
        return tensor

    def bytes_with(table_pages):
        sizes.clear()
        layer.attend(ops, planes, replace(batch, page_table=torch.zeros(1, table_pages, dtype=torch.int32)))
        return sum(sizes)

    batch = ragged((0, 2), prefill_ends=[1])
    planes = caches(batch, 1, 32, variant.cache_dtype, 16)
    layer = DenseLayer(2, heads=1)
    patch("mla_expanded", "_SCRATCH_BYTES", 2**16)
    monkeypatch.setattr(launcher, "empty", empty)
    assert bytes_with(2**10) == bytes_with(2**16) > 0


def test_the_indexers_tiles_slices_and_splits_change_no_choice(ops, reference, variant, patch):
    """Small integers make every score exact. A slice of three tokens cuts the tiles of both long sequences."""
    batch = ragged((636, 641), (3, 4), (18, 22))
    rows = len(batch.positions)
    keys = torch.randint(-2, 3, (batch.page_table.numel(), 1, 16, 16)).to(variant.cache_dtype)
    inputs = torch.randint(-2, 3, (rows, 3 * 16)).float(), torch.randint(-1, 3, (rows, 3)).float(), keys, batch, 20
    expected = defined_part(reference.indexer_topk(*inputs), batch)
    assert defined_part(ops.indexer_topk(*inputs), batch) == expected

    scan_block = importlib.import_module("pd.backends.cuda.indexer").SCAN_BLOCK
    patch("indexer", "_SCRATCH_FLOATS", 3 * (2 * 1024 + scan_block))
    patch("indexer", "_SCORE_PROGRAMS", 1)
    assert defined_part(ops.indexer_topk(*inputs), batch) == expected
