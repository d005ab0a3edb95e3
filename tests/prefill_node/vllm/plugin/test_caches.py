"""vLLM's blocks as pd's pages. Each side is written or read one token at a time, as its own description has it."""

import random

import pytest
import torch

from pd.models.base import plane_of
from prefill_node.vllm.plugin.caches import IncompatibleCache, VllmKVCache
from tests.support.standin import make_layer, store
from wire.kv.layout import Layout
from wire.kv.plan import Span

LAYERS, HEADS, SIZE, PAGE, TOKENS = 3, 4, 8, 16, 150
SPANS = [(0, 1), (0, 16), (16, 17), (48, 129), (112, 150), (21, 64)]


def plain(dtype="bfloat16", ranks=1):
    planes = tuple(plane_of(name, range(LAYERS), dtype, HEADS, SIZE) for name in ("keys", "values"))
    return Layout(planes=planes, page_tokens=PAGE, ranks=ranks)


def latent(rotary):
    sizes = {"latents": 32, "rotary keys": rotary}
    planes = tuple(plane_of(name, range(LAYERS), "float32", 1, size) for name, size in sizes.items())
    return Layout(planes=planes, page_tokens=PAGE, ranks=2)


def scattered(block_tokens):
    blocks = random.Random(0).sample(range(12), -(-TOKENS // block_tokens))
    return blocks, [blocks[at // block_tokens] * block_tokens + at % block_tokens for at in range(TOKENS)]


def assert_laid_out(cache, layout, blocks, planes):
    """Each plane is [layers, heads, tokens, size]."""
    for start, end in SPANS:
        stage = torch.zeros(8 * layout.page_bytes, dtype=torch.uint8)
        table = cache.copy_to_pages(blocks, Span(start, end, last=False), stage)
        for at in range(start, end):
            page = stage.view(-1, layout.page_bytes)[table.pages[(at - table.first_token) // PAGE]]
            parts = page.view(planes[0].dtype).split([plane[:, :, :PAGE].numel() for plane in planes])
            for part, plane in zip(parts, planes, strict=True):
                assert torch.equal(part.view(plane[:, :, :PAGE].shape)[:, :, at % PAGE], plane[:, :, at])


@pytest.mark.parametrize(
    ("backend", "order", "block_tokens", "kernel_tokens", "dtype", "ranks"),
    [
        ("CPU_ATTN/vec", "columns", 128, 128, "bfloat16", 1),
        ("CPU_ATTN/vec16", "columns", 48, 48, "float32", 2),
        ("FLASH_ATTN", "tokens", 16, 16, "bfloat16", 1),
        ("FLASHINFER", "heads", 64, 16, "bfloat16", 2),
        ("TRITON_ATTN", "tokens", 24, 8, "float32", 8),
    ],
)
def test_keys_and_values_become_pages(backend, order, block_tokens, kernel_tokens, dtype, ranks):
    heads, (blocks, slots) = max(1, HEADS // ranks), scattered(block_tokens)
    keys, values = torch.randn(2, LAYERS, heads, TOKENS, SIZE).to(getattr(torch, dtype))
    shape = 12 * block_tokens // kernel_tokens, heads, kernel_tokens, 2 * SIZE
    layers = [make_layer(order, *shape, keys.dtype) for _ in range(LAYERS)]
    for index, layer in enumerate(layers):
        for at, slot in enumerate(slots):
            store(order, layer, slot, keys[index, :, at], values[index, :, at])

    layout = plain(dtype, ranks)
    assert_laid_out(VllmKVCache(layers, backend, block_tokens, layout), layout, blocks, [keys, values])


@pytest.mark.parametrize(("rotary", "padded"), [(64, 64), (8, 16)])
def test_a_latent_cache_is_split_and_its_rotary_pairs_become_halves(rotary, padded):
    blocks, slots = scattered(64)
    latents, pairs = torch.randn(LAYERS, 1, TOKENS, 32), torch.randn(LAYERS, 1, TOKENS, rotary // 2, 2)
    layers = torch.full((LAYERS, 12 * 64, 32 + rotary), torch.nan)
    layers[:, slots] = torch.cat([latents, pairs.flatten(-2)], dim=-1)[:, 0]

    halves = torch.cat([pairs[..., 0], pairs[..., 1], torch.zeros(LAYERS, 1, TOKENS, padded - rotary)], dim=-1)
    cache = VllmKVCache(list(layers.view(LAYERS, 12, 1, 64, -1)), "FLASHMLA", 64, latent(padded))
    assert_laid_out(cache, latent(padded), blocks, [latents, halves])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"backend": "CPU_ATTN/amx"}, "backend is CPU_ATTN/amx; for this model pd reads CPU_ATTN/vec"),
        ({"backend": "FLASHMLA"}, "backend is FLASHMLA"),
        ({"dtype": torch.float16}, "its cache is torch.float16, and this node's --dtype makes it torch.bfloat16"),
        ({"dtype": torch.uint8}, "its cache is torch.uint8"),
        ({"count": LAYERS + 1}, "it caches 4 layers, and the model has 3"),
        (
            {"shape": (2, 9, 16, HEADS, SIZE)},
            r"is \[2, 9, 16, 4, 8\], and pd expects \[blocks, 4, a divisor of 16, 16\]",
        ),
        ({"shape": (9, 2 * HEADS, 16, SIZE)}, "pd expects"),
        ({"shape": (9, HEADS, 32, 2 * SIZE)}, "pd expects"),
    ],
)
def test_an_unknown_cache_is_refused_with_the_cause(change, cause):
    given = {"backend": "FLASH_ATTN", "dtype": torch.bfloat16, "count": LAYERS, "shape": (9, HEADS, 16, 16)} | change
    with pytest.raises(IncompatibleCache, match=cause):
        VllmKVCache([torch.zeros(given["shape"], dtype=given["dtype"])] * given["count"], given["backend"], 16, plain())
