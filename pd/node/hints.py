"""The prefix hints that a node has yet to send to one router, and their numbering. No I/O."""

from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

MAX_HINTS = 50_000
"""The most prefix keys in one heartbeat, which makes 0.9 MB. The rest follow in the next heartbeats."""


class HintBatch(NamedTuple):
    sequence: int
    added: tuple[bytes, ...]
    evicted: tuple[bytes, ...]


class HintStream:
    """One epoch of hints: first every key that the node has, and then the changes, in numbered batches."""

    def __init__(self, epoch: int, keys: Iterable[bytes]) -> None:
        self.epoch = epoch
        self._next_sequence = 0
        self._unsent = dict.fromkeys(keys, True)  # True for a key that was added, and False for an evicted one

    def record(self, added: Iterable[bytes], evicted: Iterable[bytes]) -> None:
        """Queues changes. One that undoes an unsent change cancels it, so the node's capacity bounds the backlog."""
        for keys, is_added in ((added, True), (evicted, False)):
            for key in keys:
                if self._unsent.pop(key, None) is None:
                    self._unsent[key] = is_added

    def next_batch(self) -> HintBatch:
        changes = list(islice(self._unsent.items(), MAX_HINTS))
        for key, _ in changes:
            del self._unsent[key]
        if not self._unsent:
            self._unsent.clear()  # Deleting keys does not shrink a dict, and clearing it does.

        added = tuple(key for key, is_added in changes if is_added)
        evicted = tuple(key for key, is_added in changes if not is_added)
        batch = HintBatch(self._next_sequence, added, evicted)
        self._next_sequence += 1
        return batch
