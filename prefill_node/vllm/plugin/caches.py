"""Copies tokens' KV out of vLLM's blocks, and lays it out as pd's pages.

vLLM registers one tensor a layer, shaped [kernel blocks, heads, tokens, content], whose strides give its order in
memory. Each of its scheduler's blocks is one kernel block, or several in a row.
"""

import contextlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from wire.kv.layout import Layout
from wire.kv.plan import PageTable, Span

GatherFn = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
"""Takes a layer, and each token's kernel block and offset in it. Returns the two planes as [tokens, heads, size]."""


class IncompatibleCache(Exception):
    """vLLM's cache has an attention backend, a dtype or a shape that pd cannot read."""


def _gather_token_major(layer: Tensor, blocks: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Gathers from a cache in which a token's content is its key and then its value."""
    keys, values = layer[blocks, :, offsets].chunk(2, dim=-1)
    return keys, values


def _gather_transposed_keys(layer: Tensor, blocks: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Gathers from vLLM's CPU cache. A head's block is its keys as [size, tokens], then values as [tokens, size]."""
    count, heads, tokens, content = layer.shape
    keys, values = layer.view(count, heads, 2, tokens, content // 2).unbind(2)
    return keys.view(count, heads, content // 2, tokens)[blocks, :, :, offsets], values[blocks, :, offsets]


def _mla_gather(latent_size: int, padded_size: int) -> GatherFn:
    """Returns the function that gathers from an MLA cache, and pads its RoPE keys to pd's size."""

    def latents(layer: Tensor, blocks: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """The RoPE key follows the latent. vLLM rotates its interleaved pairs, and pd its two halves."""
        content = layer[blocks, :, offsets]
        rotary = content[..., latent_size:]
        padding = rotary.new_zeros(*rotary.shape[:-1], padded_size - rotary.shape[-1])
        return content[..., :latent_size], torch.cat([rotary[..., 0::2], rotary[..., 1::2], padding], dim=-1)

    return latents


KV_BACKENDS: dict[str, GatherFn] = {
    "CPU_ATTN/vec": _gather_transposed_keys,
    "CPU_ATTN/vec16": _gather_transposed_keys,
    "FLASH_ATTN": _gather_token_major,
    "FLASHINFER": _gather_token_major,
    "FLEX_ATTENTION": _gather_token_major,
    "TRITON_ATTN": _gather_token_major,
}
MLA_BACKENDS = ("CPU_MLA", "CUTLASS_MLA", "FLASH_ATTN_MLA", "FLASHINFER_MLA", "FLASHMLA", "TRITON_MLA")


class VllmKVCache:
    """One rank's part of vLLM's KV cache. Making one raises IncompatibleCache unless it fits pd's layout."""

    def __init__(self, layers: Sequence[Tensor], backend: str, block_tokens: int, layout: Layout) -> None:
        self._layers = layers
        self._block_tokens = block_tokens
        self._layout = layout

        first = layout.planes[0]
        self._dtype: torch.dtype = getattr(torch, first.dtype)
        self._heads = len(first.heads_on(0, layout.ranks))
        self._sizes = [plane.head_bytes // self._dtype.itemsize for plane in layout.planes]
        self._is_mla = first.name == "latents"

        known = MLA_BACKENDS if self._is_mla else tuple(KV_BACKENDS)
        if backend not in known:
            raise IncompatibleCache(f"its attention backend is {backend}; for this model pd reads {', '.join(known)}")
        self._gather = _mla_gather(*self._sizes) if self._is_mla else KV_BACKENDS[backend]
        self._check_layers()

        # All links share one CUDA stream, as torch caches memory for each stream. With priority -1, torch takes it from
        # another pool of streams than vLLM's.
        device = layers[0].device
        self._stream = torch.cuda.Stream(device, -1) if device.type == "cuda" else None  # type: ignore[no-untyped-call]

    def copy_to_pages(self, blocks: Sequence[int], span: Span, staging: Tensor) -> PageTable:
        """Fills a staging buffer of bytes with the pages that the span touches, and returns their page table."""
        page_tokens = self._layout.page_tokens
        first_page = span.start // page_tokens
        end_page = -(-span.end // page_tokens)
        pages = (
            staging[: (end_page - first_page) * self._layout.page_bytes]
            .view(self._dtype)
            .view(end_page - first_page, -1)
        )
        widths = [len(self._layers) * self._heads * page_tokens * each for each in self._sizes]
        planes = [
            plane.view(len(pages), len(self._layers), self._heads, page_tokens, -1)
            for plane in torch.split(pages, widths, 1)
        ]

        with self._side_stream():
            tokens = self._locate(
                blocks, torch.arange(first_page * page_tokens, end_page * page_tokens).clamp(max=span.end - 1)
            )
            gathered = zip(*(self._gather(layer, *tokens) for layer in self._layers), strict=True)
            for plane, layers in zip(planes, gathered, strict=True):
                # From [tokens, layers, heads, size] to [pages, layers, heads, page tokens, size].
                plane.copy_(torch.unflatten(torch.stack(layers, dim=1), 0, (-1, page_tokens)).permute(0, 2, 3, 1, 4))
        return PageTable(tuple(range(end_page - first_page)), first_page * page_tokens)

    def _locate(self, blocks: Sequence[int], positions: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the kernel block of each position, and its offset in that block."""
        slots = torch.tensor(blocks)[positions // self._block_tokens] * self._block_tokens
        slots = (slots + positions % self._block_tokens).to(self._layers[0].device)
        kernel_tokens = self._layers[0].shape[2]
        return slots // kernel_tokens, slots % kernel_tokens

    def _side_stream(self) -> contextlib.AbstractContextManager[object]:
        """Selects this cache's own CUDA stream, if any. On vLLM's, a copy and a step would wait for each other."""
        return contextlib.nullcontext() if self._stream is None else torch.cuda.stream(self._stream)

    def _check_layers(self) -> None:
        """Raises IncompatibleCache unless the layers have the count, dtype and shape that the layout implies."""
        count = len(self._layout.planes[0].layers)
        if len(self._layers) != count:
            raise IncompatibleCache(f"it caches {len(self._layers)} layers, and the model has {count}")

        whole = sum(self._sizes)
        # pd pads an MLA model's RoPE key, so vLLM's may be shorter, by whole pairs.
        contents = range(self._sizes[0] + 2, whole + 1, 2) if self._is_mla else (whole,)
        for layer in self._layers:
            if layer.dtype != self._dtype:
                raise IncompatibleCache(f"its cache is {layer.dtype}, and this node's --dtype makes it {self._dtype}")
            _, heads, tokens, content = layer.shape if layer.dim() == 4 else (0, 0, 0, 0)
            is_like_first = layer.shape == self._layers[0].shape
            if heads != self._heads or content not in contents or self._block_tokens % tokens or not is_like_first:
                expected = f"[blocks, {self._heads}, a divisor of {self._block_tokens}, {whole}]"
                raise IncompatibleCache(f"a layer of its cache is {list(layer.shape)}, and pd expects {expected}")
