"""Stores bytes by key in two tiers: the newest in host memory, and older ones on disk."""

from collections import Counter, OrderedDict
from collections.abc import Callable

from pd.kv_offload.copier import Bytes
from pd.kv_offload.disk import DiskTier, on_disk

BATCH_BYTES = 8 * 2**20
"""Writes, reads and copies are made in batches of about this size."""

FREE_DIVISOR = 4
"""The store writes to disk while less than 1 / FREE_DIVISOR of its host memory, or less than two batches, is free."""


class TieredStore:
    """An LRU store over host memory and an optional disk tier. A full tier drops its oldest entries.

    An entry is in one of three places: in host memory, being written (and still readable from memory), or on disk. The
    store starts writing before host memory is full, so that `put` seldom has to drop anything and never waits.
    """

    def __init__(
        self, host_bytes: int, events: Counter[str], disk: DiskTier | None = None, batch_bytes: int = BATCH_BYTES
    ) -> None:
        self.host_bytes = max(host_bytes, 2 * batch_bytes) if disk else host_bytes
        self.batch_bytes = batch_bytes
        self.reservable_bytes = self.host_bytes - (batch_bytes if disk else 0)  # A write may hold one batch.
        self.disk = disk
        self.keys: set[bytes] = set()
        self.on_change: Callable[[bytes, bool], None] = lambda key, added: None
        """Called when a key is added to the store or leaves it."""

        self._events = events
        self._host: OrderedDict[bytes, Bytes] = OrderedDict()  # oldest first
        self._writing: dict[bytes, Bytes] = {}  # Their memory counts as used until the write has ended.
        self._host_used_bytes = 0
        self._writing_bytes = 0
        self._reserved_bytes = 0
        self._min_free_bytes = max(self.host_bytes // FREE_DIVISOR, 2 * batch_bytes)
        if disk:
            disk.on_loss = self._forget

    def is_congested(self, size: int) -> bool:
        """Returns whether storing `size` more bytes would drop entries that waiting for the disk's write could save."""
        is_writing = self.disk is not None and self.disk.writing is not None and not self.disk.is_stalled
        return is_writing and self._host_used_bytes + size > self._spare_bytes

    def peek(self, key: bytes) -> Bytes | None:
        """Returns an entry's bytes if they are in host memory, and otherwise None."""
        return self._host.get(key, self._writing.get(key))

    def put(self, key: bytes, data: Bytes) -> bool:
        """Stores an entry in host memory, and drops the oldest to make room. Returns False if it cannot fit."""
        self.discard(key)
        if not self._make_room(data.size):
            self._events["offload_dropped"] += 1
            return False

        self._host[key] = data
        self._host_used_bytes += data.size
        self.keys.add(key)
        self.on_change(key, True)
        self._spill()
        return True

    def touch(self, key: bytes) -> None:
        """Makes an entry the most recently used of its tier."""
        if key in self._host:
            self._host.move_to_end(key)
        elif self.disk and key in self.disk.files:
            self.disk.files.move_to_end(key)

    def discard(self, key: bytes) -> None:
        """Removes an entry from whichever tier has it."""
        if key not in self.keys:
            return
        if key in self._host:
            self._host_used_bytes -= self._host.pop(key).size
        elif self._writing.pop(key, None) is None and self.disk:
            self.disk.discard(key)
        self._forget(key)

    def reserve(self, size: int) -> bool:
        """Takes host memory away from the store, for the swap space. Returns False if there is not enough."""
        if self._reserved_bytes + size > self.reservable_bytes or not self._make_room(size):
            return False
        self._reserved_bytes += size
        self._spill()
        return True

    def unreserve(self, size: int) -> None:
        """Returns reserved host memory to the store."""
        self._reserved_bytes -= size

    def poll(self) -> None:
        """Takes in the disk's finished jobs, and starts its next write. What a write failed to save stays in memory."""
        if self.disk is None:
            return
        self.disk.end_reads()
        if job := self.disk.end_write():
            for key in job.files.keys() - self._writing.keys():  # discarded while they were being written
                self.disk.discard(key)
            for key, data in reversed(self._writing.items()):
                if key not in job.files:
                    self._host[key] = data
                    self._host.move_to_end(key, last=False)
                    self._host_used_bytes += data.size
            self._writing = {}
            self._writing_bytes = 0
        self._spill()

    @property
    def _spare_bytes(self) -> int:
        """The host memory that entries may take: all that is neither reserved nor held by a write."""
        return self.host_bytes - self._reserved_bytes - self._writing_bytes

    def _make_room(self, size: int) -> bool:
        """Drops the oldest entries until `size` more bytes fit. Returns False, and drops none, if they never could."""
        if size > self._spare_bytes:
            return False
        while self._host_used_bytes + size > self._spare_bytes:
            self.discard(next(iter(self._host)))
            self._events["offload_dropped"] += 1
        return True

    def _spill(self) -> None:
        """Starts writing a batch of the oldest entries, if the disk is idle and too little host memory is free."""
        if self.disk is None or self.disk.writing is not None:
            return

        room = self.disk.room_bytes
        while self._host and self.host_bytes - self._reserved_bytes - self._host_used_bytes < self._min_free_bytes:
            key, data = next(iter(self._host.items()))
            room -= on_disk(data.size)
            if room < 0 or self._writing_bytes + data.size > self.batch_bytes:
                break
            self._writing[key] = self._host.pop(key)
            self._host_used_bytes -= data.size
            self._writing_bytes += data.size
        self.disk.write(dict(self._writing))

    def _forget(self, key: bytes) -> None:
        self.keys.remove(key)
        self.on_change(key, False)
