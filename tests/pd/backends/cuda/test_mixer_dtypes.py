"""The cuda backend's MLA and DeltaNet take activations in the served dtype, with any row stride."""

import pytest
import torch

from tests.pd.backends.variants import GPU, INTERPRETER, on
from tests.support.batches import caches, ragged

pytestmark = on([INTERPRETER[1], GPU[0]])

SPANS = (0, 2), (20, 21)
ROWS = 3


def convolution(ops, batch, cache_dtype):
    weight = torch.randn(4, 32)
    states = torch.randn(4, 2, 3 * 16)
    return [32], lambda x: ops.causal_conv1d(x, weight, states.clone(), batch)


def delta_rule(ops, batch, cache_dtype):
    ab, decay, states = torch.randn(ROWS, 2), torch.randn(2), torch.randn(4, 1, 16, 16)
    return [48], lambda qkv: ops.gated_delta_rule(qkv, ab, decay, states.clone(), batch)


def absorbed_mla(ops, batch, cache_dtype):
    planes = caches(batch, 1, 32, cache_dtype, 16)
    return [64, 32], lambda *queries: ops.mla_attention(queries, planes, batch, 0.2)


def indexer(ops, batch, cache_dtype):
    keys, _ = caches(batch, 1, 16, cache_dtype)
    return [32, 2], lambda queries, weights: ops.indexer_topk(queries, weights, keys, batch, 5)[2]


@pytest.mark.parametrize("make", [convolution, delta_rule, absorbed_mla, indexer])
def test_narrow_activations_give_the_float32_result_rounded_once(ops, variant, make):
    widths, operation = make(ops, ragged(*SPANS), variant.cache_dtype)
    narrow = [torch.randn(ROWS, width + 16).to(variant.dtype)[:, :width] for width in widths]
    expected = operation(*(each.float() for each in narrow))
    if expected.is_floating_point():
        expected = expected.to(variant.dtype)
    torch.testing.assert_close(operation(*narrow), expected, atol=0, rtol=0)
