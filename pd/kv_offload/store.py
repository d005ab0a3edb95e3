"""Bytes by key: the newest in host memory, and older ones on disk. When both are full the oldest are dropped."""

from collections import Counter, OrderedDict
from collections.abc import Callable

from pd.kv_offload.copier import Bytes
from pd.kv_offload.disk import DiskTier, on_disk

BATCH_BYTES = 8 * 2**20
"""About as much as is written, read or copied in one go."""

FREE_SHARE = 4
"""With a disk, one part in so many of host memory is kept free, and two batches at least."""


class TieredStore:
    def __init__(
        self, host_bytes: int, events: Counter[str], disk: DiskTier | None = None, batch_bytes: int = BATCH_BYTES
    ) -> None:
        self.host_bytes = max(host_bytes, 2 * batch_bytes) if disk else host_bytes
        self.batch_bytes = batch_bytes
        self.reservable_bytes = self.host_bytes - (batch_bytes if disk else 0)  # whatever the disk is doing
        self.disk = disk
        self.keys: set[bytes] = set()
        self.on_change: Callable[[bytes, bool], None] = lambda key, added: None

        self._events = events
        self._host: OrderedDict[bytes, Bytes] = OrderedDict()  # oldest first
        self._leaving: dict[bytes, Bytes] = {}  # Their memory counts as used until the write has ended.
        self._host_used = self._leaving_used = self._set_aside = 0
        self._free_bytes = max(self.host_bytes // FREE_SHARE, 2 * batch_bytes)
        if disk:
            disk.on_loss = self._forget

    def is_congested(self, size: int) -> bool:
        """Whether so much more would push out what the disk is about to take."""
        is_writing = self.disk is not None and self.disk.writing is not None and not self.disk.is_stalled
        return is_writing and self._host_used + size > self._spare_bytes

    def peek(self, key: bytes) -> Bytes | None:
        """None unless it is in host memory."""
        return self._host.get(key, self._leaving.get(key))

    def put(self, key: bytes, data: Bytes) -> bool:
        self.discard(key)
        if not self._make_room(data.size):
            self._events["offload_dropped"] += 1
            return False

        self._host[key] = data
        self._host_used += data.size
        self.keys.add(key)
        self.on_change(key, True)
        self._spill()
        return True

    def touch(self, key: bytes) -> None:
        """Makes it the newest of its tier."""
        if key in self._host:
            self._host.move_to_end(key)
        elif self.disk and key in self.disk.files:
            self.disk.files.move_to_end(key)

    def discard(self, key: bytes) -> None:
        if key not in self.keys:
            return
        if key in self._host:
            self._host_used -= self._host.pop(key).size
        elif self._leaving.pop(key, None) is None and self.disk:
            self.disk.discard(key)
        self._forget(key)

    def reserve(self, size: int) -> bool:
        """Takes host memory for another use."""
        if self._set_aside + size > self.reservable_bytes or not self._make_room(size):
            return False
        self._set_aside += size
        self._spill()
        return True

    def unreserve(self, size: int) -> None:
        self._set_aside -= size

    def poll(self) -> None:
        """Takes in what the disk has done, and gives it more to do."""
        if self.disk is None:
            return
        self.disk.end_reads()
        if job := self.disk.end_write():
            for key in job.files.keys() - self._leaving.keys():
                self.disk.discard(key)
            for key, data in reversed(self._leaving.items()):
                if key not in job.files:
                    self._host[key] = data
                    self._host.move_to_end(key, last=False)
                    self._host_used += data.size
            self._leaving, self._leaving_used = {}, 0
        self._spill()

    @property
    def _spare_bytes(self) -> int:
        return self.host_bytes - self._set_aside - self._leaving_used

    def _make_room(self, size: int) -> bool:
        if size > self._spare_bytes:
            return False
        while self._host_used + size > self._spare_bytes:
            self.discard(next(iter(self._host)))
            self._events["offload_dropped"] += 1
        return True

    def _spill(self) -> None:
        if self.disk is None or self.disk.writing is not None:
            return

        room = self.disk.room_bytes
        while self._host and self.host_bytes - self._set_aside - self._host_used < self._free_bytes:
            key, data = next(iter(self._host.items()))
            room -= on_disk(data.size)
            if room < 0 or self._leaving_used + data.size > self.batch_bytes:
                break
            self._leaving[key] = self._host.pop(key)
            self._host_used -= data.size
            self._leaving_used += data.size
        self.disk.write(dict(self._leaving))

    def _forget(self, key: bytes) -> None:
        self.keys.remove(key)
        self.on_change(key, False)
