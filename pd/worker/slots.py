"""Assigns the rows of a table that stays on the device from step to step."""

from collections.abc import Hashable, Sequence
from itertools import filterfalse
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)


class SlotMap(Generic[Key]):
    """Gives each key of a batch a slot, which the key keeps for as long as it is in every batch.

    Nobody has to release a slot. When none is free, those of the keys that are not in the batch are taken back.
    """

    def __init__(self, capacity: int) -> None:
        self._slots: dict[Key, int] = {}
        self._free = list(reversed(range(capacity)))

    def assign(self, keys: Sequence[Key]) -> list[int]:
        """Returns each key's slot. There may be no more distinct keys than slots."""
        new_keys = dict.fromkeys(filterfalse(self._slots.__contains__, keys))
        if len(new_keys) > len(self._free):
            in_batch = set(keys)
            self._free += [self._slots.pop(key) for key in list(self._slots) if key not in in_batch]
        for key in new_keys:
            self._slots[key] = self._free.pop()
        return list(map(self._slots.__getitem__, keys))
