"""Page tables that stay on the device."""

import random

import pytest
import torch

from pd.worker.page_tables import PageTables
from tests.support.queued import QueuedDevice


class Metered(QueuedDevice):
    uploaded = 0

    def upload(self, array):
        self.uploaded += array.size
        return super().upload(array)


def make(rows, width):
    device, table = Metered(None), torch.zeros(rows, width, dtype=torch.int32)
    return PageTables(device, table), table, device


def test_each_row_has_its_list_however_lists_grow_move_and_are_replaced():
    rng, (tables, table, _) = random.Random(0), make(4, 300)
    lists = [[number] for number in range(7)]
    for _ in range(300):
        rng.choice(lists).append(rng.randrange(1000))
        index = rng.randrange(len(lists))
        if rng.random() < 0.3:
            lists[index] = [rng.randrange(1000) for _ in lists[index]]
        batch = rng.choices(lists, k=rng.randint(1, 4))
        tables.fill(batch)
        assert [table[row, : len(pages)].tolist() for row, pages in enumerate(batch)] == batch


def test_a_step_uploads_only_the_new_page_even_if_a_sequence_has_left_the_batch():
    tables, _, device = make(4, 700)
    lists = [list(range(number, number + 600)) for number in range(4)]
    tables.fill(lists)
    device.uploaded = 0
    lists[2].append(5)
    tables.fill(lists[1:])
    assert device.uploaded == 2 + 2 * 3  # the page with its index, and the slot and the place of each row that moved
    device.uploaded = 0
    tables.fill(lists[1:])
    assert device.uploaded == 0


def test_a_list_that_is_too_long_is_refused_and_harms_no_other():
    tables, table, _ = make(2, 2)
    tables.fill([[1], kept := [2, 3]])
    with pytest.raises(ValueError, match="3 pages"):
        tables.fill([[4, 5, 6], kept])
    tables.fill([kept])
    assert table[0].tolist() == [2, 3]
