"""What only the cuda backend's attention has: two tiles, and queries in the served dtype."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from pd.self_test.inputs import SEQUENCE_TOKENS
from tests.pd.backends.variants import GPU, INTERPRETER, on
from tests.support.batches import activations, caches, ragged

HALF_DTYPES = on(INTERPRETER[1:] + GPU[:2])


@HALF_DTYPES
def test_queries_in_the_served_dtype_get_the_float32_result_rounded_to_it(ops, variant, cache_dtype):
    batch = ragged((0, 40), (300, 301))
    keys, values = caches(batch, 1, 16, cache_dtype)
    queries = torch.randn(41, 2 * 16).to(variant.dtype)
    narrow = ops.paged_attention(queries, keys, values, batch)
    wide = ops.paged_attention(queries.float(), keys, values, batch)
    assert (narrow.dtype, wide.dtype) == (variant.dtype, torch.float32)
    assert torch.equal(narrow, wide.to(variant.dtype))


@HALF_DTYPES
def test_each_tile_of_a_prompt_has_the_bits_of_decoding(ops, reference, variant, cache_dtype):
    """The second tile starts inside a token, at the last key of a block: the first place that needs no mask."""
    start = 230
    whole = ragged((start, 290))
    keys, values = caches(whole, 1, 16, cache_dtype)
    queries = activations(60, 5 * 16)
    together = ops.paged_attention(queries, keys, values, whole)
    expected = reference.paged_attention(queries, keys, values, whole)
    assert_close(together, expected, atol=2e-5 + variant.rounding / 8, rtol=1e-4)

    for first, end in [(230, 231), (254, 257), (255, 256), (254, 274), (289, 290)]:
        part = replace(ragged((first, end)), page_table=whole.page_table)
        rows = slice(first - start, end - start)
        assert torch.equal(ops.paged_attention(queries[rows], keys, values, part), together[rows])


@on(INTERPRETER[1:])
@pytest.mark.parametrize("group", [1, 4])
def test_the_self_tests_sequence_and_its_single_token_take_different_tiles(ops, cache_dtype, monkeypatch, group):
    """Each batch gets its result without the other one's kernel."""
    launch = ops.launch
    for num_tokens, unused in [(1, "_long_query_kernel"), (SEQUENCE_TOKENS, "_short_query_kernel")]:
        batch = ragged((0, num_tokens))
        keys, values = caches(batch, 1, 16, cache_dtype)
        values.copy_(torch.ones(()))

        def launch_others(kernel, *arguments, unused=unused, **named):
            if kernel.__name__ != unused:
                launch(kernel, *arguments, **named)

        monkeypatch.setattr(ops, "launch", launch_others)
        result = ops.paged_attention(torch.zeros(num_tokens, group * 16), keys, values, batch)
        assert_close(result, torch.ones_like(result))
