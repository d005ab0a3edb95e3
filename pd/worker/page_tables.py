"""Keeps the running sequences' page tables on the device, so that a step uploads only the pages that are new."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pd.backends.device import Device
from pd.worker.slots import SlotMap

_NO_SLOT = -1


class PageUpdate(NamedTuple):
    """A change to the page list in one slot: it keeps its first `num_kept` pages, and these follow."""

    slot: int
    num_kept: int
    new_pages: list[int]


class PageListTracker:
    """Gives each page list of a batch a slot, and finds what has changed since the last batch that had the list.

    A list is known by its identity. It may grow between steps, but a page that it holds must never be replaced.
    """

    def __init__(self, num_slots: int) -> None:
        self._slots = SlotMap[int](num_slots)
        self._lists: list[list[int] | None] = [None] * num_slots  # by slot; no other list can get their ids
        self._lengths = [0] * num_slots  # how many pages of its list each slot has

    def update(self, page_lists: Sequence[list[int]]) -> tuple[list[int], list[PageUpdate]]:
        """Returns each list's slot, and the changes that the caller must apply to its own copy of the slots."""
        lists = self._lists
        lengths = self._lengths
        slots = self._slots.assign(list(map(id, page_lists)))
        updates = []
        for slot, pages in zip(slots, page_lists, strict=True):
            if lists[slot] is not pages or lengths[slot] != len(pages):
                num_kept = lengths[slot] if lists[slot] is pages else 0
                updates.append(PageUpdate(slot, num_kept, pages[num_kept:]))
                lists[slot] = pages
                lengths[slot] = len(pages)
        return slots, updates


class PageTables:
    """Fills a batch's page table on the device, from a table that has a row for each slot of a PageListTracker."""

    def __init__(self, device: Device, batch_table: Tensor) -> None:
        """`batch_table` is the input of the forward pass, with a row for each sequence of a batch."""
        self._device = device
        self._batch_table = batch_table
        self._table = torch.zeros_like(batch_table)
        self._forget()

    def fill(self, page_lists: Sequence[list[int]]) -> None:
        """Writes each list to its row of the batch's table. The rest of a row is left with pages of other lists."""
        num_pages = max(map(len, page_lists))
        width = self._table.shape[1]
        if num_pages > width:
            raise ValueError(f"a sequence has {num_pages:,} pages, and a page table holds {width:,}")
        try:
            slots, updates = self._tracker.update(page_lists)
            self._write_slots(updates)
            self._copy_rows(slots, updates, num_pages)
        except Exception:
            self._forget()  # The tables may lack some of what was recorded, and the step will run again.
            raise

    def _forget(self) -> None:
        self._tracker = PageListTracker(len(self._table))
        self._row_slots = np.full(len(self._table), _NO_SLOT)  # the slot that each row of the batch's table equals

    def _write_slots(self, updates: list[PageUpdate]) -> None:
        if not updates:
            return
        width = self._table.shape[1]
        starts = np.array([update.slot * width + update.num_kept for update in updates])
        counts = np.array([len(update.new_pages) for update in updates])
        indices = np.arange(counts.sum()) + (starts + counts - counts.cumsum()).repeat(counts)
        pages = np.array([page for update in updates for page in update.new_pages], np.int32)
        self._table.view(-1).index_copy_(0, self._device.upload(indices), self._device.upload(pages))

    def _copy_rows(self, slots: list[int], updates: list[PageUpdate], num_pages: int) -> None:
        """Copies to the batch's table those slots that have changed, or that are in another row than last time."""
        row_slots = np.full(len(self._table), _NO_SLOT)
        row_slots[: len(slots)] = slots
        is_updated = np.zeros(len(self._table), bool)
        is_updated[[update.slot for update in updates]] = True
        rows = np.flatnonzero((row_slots != _NO_SLOT) & ((row_slots != self._row_slots) | is_updated[row_slots]))
        self._row_slots = row_slots
        if len(rows):
            targets, sources = self._device.upload(np.stack([rows, row_slots[rows]]))
            self._batch_table[:, :num_pages].index_copy_(
                0, targets, self._table[:, :num_pages].index_select(0, sources)
            )
