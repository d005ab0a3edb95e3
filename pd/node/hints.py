"""Queues and numbers the prefix hints that a node has yet to send to one router. This module does no I/O.

A hint says that a page hash has entered or left the node's prefix cache. Routers use hints for cache-aware placement.
"""

from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

MAX_HINTS = 50_000
"""The most page hashes in one heartbeat, which makes 0.9 MB. The rest follow in the next heartbeats."""


class HintBatch(NamedTuple):
    """The hints of one heartbeat."""

    sequence: int  # its number within the epoch, so that the router notices a gap
    added: tuple[bytes, ...]
    evicted: tuple[bytes, ...]


class HintStream:
    """One epoch of hints: first every page hash that the node has, and then the changes, in numbered batches."""

    def __init__(self, epoch: int, hashes: Iterable[bytes]) -> None:
        self.epoch = epoch
        self._next_sequence = 0
        self._unsent = dict.fromkeys(hashes, True)  # True for a hash that was added, and False for an evicted one

    def record(self, added: Iterable[bytes], evicted: Iterable[bytes]) -> None:
        """Queues changes. One that undoes an unsent change cancels it, so the node's capacity bounds the backlog."""
        for hashes, is_added in ((added, True), (evicted, False)):
            for page_hash in hashes:
                if self._unsent.pop(page_hash, None) is None:
                    self._unsent[page_hash] = is_added

    def next_batch(self) -> HintBatch:
        changes = list(islice(self._unsent.items(), MAX_HINTS))
        for page_hash, _ in changes:
            del self._unsent[page_hash]
        if not self._unsent:
            self._unsent.clear()  # Deleting keys does not shrink a dict, and clearing it does.

        added = tuple(page_hash for page_hash, is_added in changes if is_added)
        evicted = tuple(page_hash for page_hash, is_added in changes if not is_added)
        batch = HintBatch(self._next_sequence, added, evicted)
        self._next_sequence += 1
        return batch
