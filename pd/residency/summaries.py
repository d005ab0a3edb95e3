"""What stays behind of each page: for each head, the highest and the lowest of its keys in each dimension.

They bound what any key of the page can give a query, as in Quest (Tang and others, 2024).
"""

import math

import torch
from torch import Tensor

from pd.residency.choice import SINK_PAGES, Scores

SPARE_PAGES = 16
WIDENED_AT_ONCE = {"cpu": 2**19, "cuda": 2**25}
"""Numbers in float32. A processor should find them in its cache, and a GPU wants few launches."""


class PageKeyBounds:
    def __init__(self, keys: list[Tensor]) -> None:
        """`keys` has each layer's plane of the pool."""
        self.count = 0
        self._keys = keys
        _, heads, _, size = keys[0].shape
        self._bounds = keys[0].new_empty((len(keys), heads, 0, 2 * size), dtype=torch.bfloat16)

    def extend(self, pages: list[int]) -> None:
        """By the sequence's next whole pages, which lie at these places in the pool."""
        if not pages:
            return
        start, end = self.count, self.count + len(pages)
        if end > self._bounds.shape[2]:
            self._bounds = torch.nn.functional.pad(self._bounds[:, :, :start], (0, 0, 0, end - start + SPARE_PAGES))

        places = torch.tensor(pages, device=self._bounds.device)
        for bounds, plane in zip(self._bounds, self._keys, strict=True):
            keys = plane.index_select(0, places).to(torch.bfloat16)
            bounds[:, start:end] = torch.cat([keys.amax(2), keys.amin(2)], dim=2).transpose(0, 1)
        self.count = end

    def score(self, queries: Tensor) -> Scores:
        """For one token's queries, [layers, heads * head size].

        Each head deals its attention out by the bounds, and the shares are squared before they are added. So a head
        that singles a page out counts for more than many that look everywhere. The first pages take no part: heads rest
        their attention there.
        """
        bounds = self._bounds.flatten(0, 1)[:, SINK_PAGES : self.count]
        heads, pages, width = bounds.shape
        grouped = queries.reshape(heads, -1, width // 2) / math.sqrt(width // 2)
        signed = torch.cat([grouped.clamp(min=0), grouped.clamp(max=0)], dim=2)

        scores = queries.new_zeros(self.count)
        at_once = max(1, WIDENED_AT_ONCE[bounds.device.type] // (pages * width))
        for first in range(0, heads, at_once):
            most = signed[first : first + at_once] @ bounds[first : first + at_once].float().mT
            scores[SINK_PAGES:] += most.softmax(2).square().sum((0, 1))
        return scores.cpu().numpy()
