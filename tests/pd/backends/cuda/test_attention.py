"""What only the cuda backend's attention has: queries in the served dtype."""

import torch

from tests.pd.backends.variants import GPU, INTERPRETER, on
from tests.support.batches import caches, ragged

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
