"""Reads tokens out of vLLM's blocks, and lays them out as pd's pages.

vLLM registers one tensor a layer, shaped [kernel blocks, heads, tokens, content], whose strides give its order in
memory. Each of its scheduler's blocks is one kernel block, or several in a row.
"""

import contextlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from wire.kv.layout import Layout
from wire.kv.plan import PageTable, Span

Form = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
"""From a layer, and each token's kernel block and place in it, to the two planes as [tokens, heads, size]."""


class IncompatibleCache(Exception):
    pass


def _rows(layer: Tensor, blocks: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
    """A token's content is its key and then its value."""
    keys, values = layer[blocks, :, places].chunk(2, dim=-1)
    return keys, values


def _columns(layer: Tensor, blocks: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
    """A head's block is its keys, with a column for each token, and then its values, with a row for each."""
    count, heads, tokens, content = layer.shape
    keys, values = layer.view(count, heads, 2, tokens, content // 2).unbind(2)
    return keys.view(count, heads, content // 2, tokens)[blocks, :, :, places], values[blocks, :, places]


def _latent_form(latent_size: int, padded_size: int) -> Form:
    def latents(layer: Tensor, blocks: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
        """The rotary key follows the latent. vLLM turns neighbouring pairs of it, and pd its two halves."""
        content = layer[blocks, :, places]
        rotary = content[..., latent_size:]
        padding = rotary.new_zeros(*rotary.shape[:-1], padded_size - rotary.shape[-1])
        return content[..., :latent_size], torch.cat([rotary[..., 0::2], rotary[..., 1::2], padding], dim=-1)

    return latents


PLAIN_BACKENDS: dict[str, Form] = {
    "CPU_ATTN/vec": _columns,
    "CPU_ATTN/vec16": _columns,
    "FLASH_ATTN": _rows,
    "FLASHINFER": _rows,
    "FLEX_ATTENTION": _rows,
    "TRITON_ATTN": _rows,
}
LATENT_BACKENDS = ("CPU_MLA", "CUTLASS_MLA", "FLASH_ATTN_MLA", "FLASHINFER_MLA", "FLASHMLA", "TRITON_MLA")


class VllmKVCache:
    """One rank's part of vLLM's cache. Making one raises UnfitCache unless it fits the layout."""

    def __init__(self, layers: Sequence[Tensor], backend: str, block_tokens: int, layout: Layout) -> None:
        self._layers = layers
        self._block_tokens = block_tokens
        self._layout = layout

        first = layout.planes[0]
        self._dtype: torch.dtype = getattr(torch, first.dtype)
        self._heads = len(first.heads_on(0, layout.ranks))
        self._sizes = [plane.head_bytes // self._dtype.itemsize for plane in layout.planes]
        self._is_latent = first.name == "latents"

        known = LATENT_BACKENDS if self._is_latent else tuple(PLAIN_BACKENDS)
        if backend not in known:
            raise IncompatibleCache(f"its attention back end is {backend}; for this model pd reads {', '.join(known)}")
        self._form = _latent_form(*self._sizes) if self._is_latent else PLAIN_BACKENDS[backend]
        self._check_layers()

        # Only one, as torch caches memory for each. Those of priority -1 come from another pool than vLLM's.
        device = layers[0].device
        self._stream = torch.cuda.Stream(device, -1) if device.type == "cuda" else None  # type: ignore[no-untyped-call]

    def copy_to_pages(self, blocks: Sequence[int], span: Span, stage: Tensor) -> PageTable:
        """Fills the stage's bytes with the pages that the span touches, and says where they lie."""
        size = self._layout.page_tokens
        first, end = span.start // size, -(-span.end // size)
        pages = stage[: (end - first) * self._layout.page_bytes].view(self._dtype).view(end - first, -1)
        widths = [len(self._layers) * self._heads * size * each for each in self._sizes]
        planes = [
            plane.view(len(pages), len(self._layers), self._heads, size, -1) for plane in torch.split(pages, widths, 1)
        ]

        with self._beside_steps():
            tokens = self._locate(blocks, torch.arange(first * size, end * size).clamp(max=span.end - 1))
            found = zip(*(self._form(layer, *tokens) for layer in self._layers), strict=True)
            for plane, layers in zip(planes, found, strict=True):
                # From [tokens, layers, heads, size] to [pages, layers, heads, page tokens, size].
                plane.copy_(torch.unflatten(torch.stack(layers, dim=1), 0, (-1, size)).permute(0, 2, 3, 1, 4))
        return PageTable(tuple(range(end - first)), first * size)

    def _locate(self, blocks: Sequence[int], positions: Tensor) -> tuple[Tensor, Tensor]:
        slots = torch.tensor(blocks)[positions // self._block_tokens] * self._block_tokens
        slots = (slots + positions % self._block_tokens).to(self._layers[0].device)
        kernel_tokens = self._layers[0].shape[2]
        return slots // kernel_tokens, slots % kernel_tokens

    def _beside_steps(self) -> contextlib.AbstractContextManager[object]:
        """On a GPU, vLLM's own stream would make a copy and a step wait for each other."""
        return contextlib.nullcontext() if self._stream is None else torch.cuda.stream(self._stream)

    def _check_layers(self) -> None:
        if len(self._layers) != (count := len(self._layout.planes[0].layers)):
            raise IncompatibleCache(f"it caches {len(self._layers)} layers, and the model has {count}")

        whole = sum(self._sizes)
        contents = range(self._sizes[0] + 2, whole + 1, 2) if self._is_latent else (whole,)
        for layer in self._layers:
            if layer.dtype != self._dtype:
                raise IncompatibleCache(f"its cache is {layer.dtype}, and this node's --dtype makes it {self._dtype}")
            _, heads, tokens, content = layer.shape if layer.dim() == 4 else (0, 0, 0, 0)
            is_like_first = layer.shape == self._layers[0].shape
            if heads != self._heads or content not in contents or self._block_tokens % tokens or not is_like_first:
                expected = f"[blocks, {self._heads}, a divisor of {self._block_tokens}, {whole}]"
                raise IncompatibleCache(f"a layer of its cache is {list(layer.shape)}, and pd expects {expected}")
