"""Comparing another engine's KV lets rounding errors pass, and finds misplaced numbers."""

import pytest
import torch

from decode_node.kv_validation import compare_kv
from pd.models.base import plane_of
from wire.kv.layout import Layout

LAYERS, HEADS, SIZE, PAGE, TOKENS = 4, 2, 32, 16, 69
KEYS, VALUES = 0, 1


def compare(change, dtype="bfloat16", bias=0.0):
    """`change` is given [planes, layers, heads, tokens, size]. This is the second of two ranks."""
    planes = tuple(plane_of(name, range(LAYERS), dtype, 2 * HEADS, SIZE) for name in ("keys", "values"))
    torch.manual_seed(0)
    own = torch.randn(2, LAYERS, HEADS, 5 * PAGE, SIZE)
    theirs = own + 0.05 * torch.randn_like(own)
    theirs[..., TOKENS:, :] = torch.nan
    change(theirs)

    def pages(numbers):
        paged = (numbers + bias).to(getattr(torch, dtype)).unflatten(3, (-1, PAGE)).movedim(3, 0)
        return paged.contiguous().view(torch.uint8).flatten(1).numpy()

    return compare_kv(Layout(planes=planes, page_tokens=PAGE, ranks=2), 1, TOKENS, pages(theirs), pages(own))


def test_rounding_passes_and_so_does_a_token_that_went_to_other_experts():
    assert compare(lambda kv: None, "float32") is None
    assert compare(lambda kv: None, bias=300.0) is None
    assert compare(lambda kv: kv[:, 2:, :, 40].normal_()) is None


def swap(kv, dimension):
    kv.copy_(kv.flip(dimension))


@pytest.mark.parametrize("bias", [0.0, 20.0])
@pytest.mark.parametrize(
    ("change", "place"),
    [
        (lambda kv: swap(kv, 0), "keys of layer 0, head 2,"),
        (lambda kv: swap(kv[:, 2:], 1), "keys of layer 2, head 2,"),
        (lambda kv: swap(kv[VALUES, 3], 0), "values of layer 3, head 2,"),
        (lambda kv: swap(kv[VALUES, 1, 1, 48:64], 0), "values of layer 1, head 3,"),
        (lambda kv: swap(kv[KEYS, :, :, :, :8], -1), "keys of layer 0, head 2,"),
        (lambda kv: kv[VALUES, :, 1, 64].copy_(kv[VALUES, :, 1, 63]), "values of layer 0, head 3, token 64,"),
        (lambda kv: kv[KEYS, 3, 1, 68, 0].fill_(torch.nan), "keys of layer 3, head 3,"),
    ],
)
def test_misplaced_numbers_are_found_and_named(change, place, bias):
    assert place in compare(change, bias=bias)
