"""Keeps the running sequences' page tables on the device, so that a step uploads only the pages that are new."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pd.backends.device import Device
from pd.worker.slots import SlotMap


class PageTables:
    """Fills a batch's page table on the device, from a slot for each list of pages.

    A list is known by its identity. It may grow between steps, but a page that it holds must never be replaced.
    """

    def __init__(self, device: Device, batch_table: Tensor) -> None:
        """`batch_table` is the input of the forward pass, with a row for each sequence of a batch."""
        self._device = device
        self._batch_table = batch_table
        self._table = torch.zeros_like(batch_table)
        self._slots = SlotMap[int](len(batch_table))
        self._lists: list[list[int] | None] = [None] * len(batch_table)  # by slot; no other list can get their ids
        self._lengths = [0] * len(batch_table)  # how many pages of its list each slot has

    def fill(self, page_lists: Sequence[list[int]]) -> None:
        """Writes each list to its row of the batch's table. The rest of a row is left with pages of other lists."""
        slots = self._slots.assign(list(map(id, page_lists)))
        width = self._table.shape[1]
        changed = {
            slot: pages
            for slot, pages in zip(slots, page_lists, strict=True)
            if self._lists[slot] is not pages or self._lengths[slot] != len(pages)
        }
        indices = []
        new_pages = []
        for slot, pages in changed.items():
            if len(pages) > width:
                raise ValueError(f"a sequence has {len(pages):,} pages, and a page table holds {width:,}")
            known = self._lengths[slot] if self._lists[slot] is pages else 0
            indices.append(np.arange(slot * width + known, slot * width + len(pages)))
            new_pages.append(np.fromiter(pages[known:], np.int32, len(pages) - known))

        upload = self._device.upload
        if changed:
            self._table.view(-1).index_copy_(0, upload(np.concatenate(indices)), upload(np.concatenate(new_pages)))
        for slot, pages in changed.items():  # This comes last, so that an error leaves no page recorded but unwritten.
            self._lists[slot] = pages
            self._lengths[slot] = len(pages)

        used = max(map(len, page_lists))
        self._batch_table[: len(slots), :used] = self._table[:, :used].index_select(0, upload(np.array(slots)))
