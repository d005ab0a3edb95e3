"""Keeps packed weights in a file that all nodes of a host map. The first node to want a tensor appends it.

It is one file so that Linux can map it in huge pages, which are larger than a small model's matrices.
An index says where each tensor lies, what it was made from, and its checksum. A node checks both before it uses one.
"""

import contextlib
import json
import logging
import math
import mmap
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
import xxhash
from filelock import FileLock, Timeout
from torch import Tensor

from pd.errors import StartupError
from pd.files import read_checked, write_checked

PACKING_WAIT_S = 600
HUGE_PAGE = 2**21
_CACHE_LINE = 64
_INDEX_FORMAT = "2: start end source checksum"
"""Raise the number when the names of tensors change. Entries under the old names would otherwise stay for ever."""

_BLOCK_BYTES = 2**22
"""A tensor's checksum is made from those of its blocks, so that threads can share the work."""

log = logging.getLogger(__name__)


class _IndexEntry(NamedTuple):
    """A tensor's byte range in the data file, the hash of what it was made from, and its checksum."""

    start: int
    end: int
    source: str
    checksum: str


Index = dict[str, _IndexEntry]


class _BlockChecksum:
    """Computes a tensor's checksum from pieces of any size."""

    def __init__(self) -> None:
        self._blocks: list[xxhash.xxh3_128] = []
        self._room = 0

    def update(self, data: memoryview) -> None:
        while data:
            if self._room == 0:
                self._blocks.append(xxhash.xxh3_128())
                self._room = _BLOCK_BYTES
            part = data[: self._room]
            self._blocks[-1].update(part)
            self._room -= len(part)
            data = data[len(part) :]

    def hexdigest(self) -> str:
        return xxhash.xxh3_128_hexdigest(b"".join(block.digest() for block in self._blocks))


class PackedWeightCache:
    """A cache of tensors in the files NAME.bin and NAME.index, which several processes may use at once.

    `confirm_source` is called once a tensor is written. If it raises, the tensor is not kept.
    """

    def __init__(self, directory: Path, name: str, confirm_source: Callable[[], None] = lambda: None) -> None:
        self._directory = directory
        self._data_path = directory / f"{name}.bin"
        self._index_path = directory / f"{name}.index"
        self._confirm_source = confirm_source
        self._mapped = torch.empty(0, dtype=torch.uint8)
        self._mapped_inode = 0

    def get(
        self, name: str, source: str, shape: tuple[int, ...], dtype: torch.dtype, make: Callable[[], Iterable[Tensor]]
    ) -> Tensor:
        """Returns the tensor of this name, which is made again unless it is intact and was made from this source.

        `source` is a hash of all that decides its bytes. `make` gives it in pieces, so that only one need be in memory.
        """
        key = f"{name} {shape} {dtype}"
        try:
            self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self._locked():
                index = self._read_index()
                if key in index and not self._is_valid(index[key], source):
                    index = self._reset()
                if key not in index:
                    self._append(index, key, source, make())
                return self._map(index[key]).view(dtype).view(shape)
        except OSError as error:
            cause = error.strerror or error
            raise StartupError(
                f"cannot keep packed weights in {self._directory}: {cause}; make room or set --cache-dir"
            ) from error

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Holds the directory's lock.

        Another node may pack for hours, so the wait times out only if that node writes nothing.
        """
        lock = FileLock(self._directory / "lock")
        while not lock.is_locked:
            before = self._written_at()
            try:
                lock.acquire(PACKING_WAIT_S)
            except Timeout:
                if self._written_at() == before:
                    cause = f"holds {lock.lock_file}, and has packed no weights for {PACKING_WAIT_S} s"
                    raise StartupError(f"another process {cause}") from None
        try:
            yield
        finally:
            lock.release()

    def _written_at(self) -> int:
        return max((path.stat().st_mtime_ns for path in self._directory.glob("*.bin")), default=0)

    def _read_index(self) -> Index:
        """Returns the index. Resets the cache first if either file is missing or damaged."""
        payload = read_checked(self._index_path, _INDEX_FORMAT)
        if payload is None or not self._data_path.exists():
            return self._reset()
        index = {key: _IndexEntry(*fields) for key, fields in json.loads(payload).items()}
        return index if self._data_path.stat().st_size >= _end(index) else self._reset()

    def _reset(self) -> Index:
        """Deletes the files, and returns an empty index. They are never overwritten, since nodes may map them."""
        self._index_path.unlink(missing_ok=True)
        self._data_path.unlink(missing_ok=True)
        return {}

    def _is_valid(self, entry: _IndexEntry, source: str) -> bool:
        """Returns whether an entry was made from this source, and its bytes still match its checksum."""
        if entry.source != source:
            return False
        data = self._map(entry).numpy().data
        blocks = [data[start : start + _BLOCK_BYTES] for start in range(0, len(data), _BLOCK_BYTES)]
        with ThreadPoolExecutor(thread_name_prefix="check") as threads:
            digests = b"".join(threads.map(xxhash.xxh3_128_digest, blocks))
        if xxhash.xxh3_128_hexdigest(digests) == entry.checksum:
            return True
        log.warning("%s is damaged, so the weights are packed again", self._data_path)
        return False

    def _append(self, index: Index, key: str, source: str, pieces: Iterable[Tensor]) -> None:
        """Appends a tensor to the data file. The index names it only once all of it is on disk."""
        start = _round_up(_end(index), _CACHE_LINE)
        checksum = _BlockChecksum()
        self._data_path.touch(mode=0o600)
        try:
            end = self._write(start, pieces, checksum)
        except OSError:
            os.truncate(self._data_path, _end(index))
            raise

        self._confirm_source()
        index[key] = _IndexEntry(start, end, source, checksum.hexdigest())
        write_checked(self._index_path, _INDEX_FORMAT, json.dumps(index).encode())

    def _write(self, start: int, pieces: Iterable[Tensor], checksum: _BlockChecksum) -> int:
        """Writes the pieces from `start` on, syncs them to disk, and returns where they end."""
        with self._data_path.open("r+b") as file:
            file.seek(start)
            for piece in pieces:
                data = piece.flatten().view(torch.uint8).numpy().data
                checksum.update(data)
                file.write(data)
            # The file grows sparsely to a power of two, so that it seldom needs to be mapped again.
            file.truncate(max(HUGE_PAGE, 1 << file.tell().bit_length()))
            os.fsync(file.fileno())
            if hasattr(os, "posix_fadvise"):  # Evict the small pages that writing left, so huge pages can be used.
                os.posix_fadvise(file.fileno(), start // HUGE_PAGE * HUGE_PAGE, 0, os.POSIX_FADV_DONTNEED)
            return file.tell()

    def _map(self, entry: _IndexEntry) -> Tensor:
        """Returns an entry's bytes from a read-only mapping, which is renewed if the file grew or was replaced."""
        inode = self._data_path.stat().st_ino  # Another node may have reset the cache.
        if entry.end > len(self._mapped) or inode != self._mapped_inode:
            self._mapped_inode = inode
            with self._data_path.open("rb") as file:
                mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            with contextlib.suppress(AttributeError, OSError):
                mapping.madvise(mmap.MADV_HUGEPAGE)
            with warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors.
                self._mapped = torch.frombuffer(mapping, dtype=torch.uint8)
        return self._mapped[entry.start : entry.end]


def _end(index: Index) -> int:
    return max((entry.end for entry in index.values()), default=0)


def _round_up(size: int, unit: int) -> int:
    return math.ceil(size / unit) * unit
