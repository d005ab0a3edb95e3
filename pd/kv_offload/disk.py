"""The disk tier: an index for the engine's thread (`DiskTier`), over files that other threads handle (`DiskDirectory`).

Each node has a private directory, inside a parent that nodes may share. It locks that directory for as long as it
lives, so the next node to start can tell a dead node's files and remove them.

A file holds one page's bare bytes. Its checksum stays in the node's memory, so no other process's file can pass for it.
"""

import contextlib
import fcntl
import logging
import math
import os
import re
import secrets
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import xxhash

from pd.config.settings import EngineSettings
from pd.files import cache_directory
from pd.kv_offload.bandwidth import BandwidthEstimator
from pd.kv_offload.copier import Bytes

DIRECTORY_PATTERN = re.compile(r"pd-offload-[0-9a-f]{16}")
FILE_PATTERN = re.compile(r"[0-9]+\.kv")
LOCK = "lock"
LOCK_ATTEMPTS = 5
"""A node that starts at the same moment may remove a new directory before it is locked, as if it were a dead node's."""

BLOCK_BYTES = 4096
MAX_READS = 4
STALL_S = 2.0
"""Once a job has taken this long, nothing waits for the disk until that job ends."""

RETRY_S = 30.0
"""After a write has failed, the directory does not grow for this long."""

log = logging.getLogger(__name__)


class DamagedPageFile(OSError):
    """A file does not hold what was written to it."""


@dataclass(frozen=True)
class PageFile:
    """What the node remembers about a page on disk."""

    name: str
    size: int
    checksum: bytes


def offload_directory(settings: EngineSettings) -> Path:
    """Returns the parent of the nodes' private directories."""
    return settings.offload_dir or cache_directory(settings.cache_dir) / "offload"


@contextlib.contextmanager
def cleanup_on_exit(settings: EngineSettings) -> Iterator[None]:
    """Removes dead nodes' directories when the block ends. It is for a process that kills its nodes as it exits."""
    with contextlib.ExitStack() as stack:
        if settings.offload:
            stack.callback(remove_stale_directories, offload_directory(settings))
        yield


def remove_stale_directories(parent: Path) -> None:
    """Removes the directories that this user's dead nodes have left."""
    for path in parent.glob("pd-offload-*"):
        if DIRECTORY_PATTERN.fullmatch(path.name):
            with contextlib.suppress(OSError):  # Its node is alive, or it is not this user's.
                _DirectoryLock(path).clear()


class DiskDirectory:
    """A node's private directory of page files.

    Every call can block. One thread writes and removes files, and another may read them.
    """

    def __init__(self, parent: Path) -> None:
        parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        remove_stale_directories(parent)
        self._lock = _lock_new_directory(parent)
        self.path = self._lock.path
        self._written = 0
        self._to_remove: list[str] = []

    def write(self, key: bytes, data: Bytes) -> PageFile:
        """Writes a page to a new file. It first removes all files that are due to go, so that the size cap holds."""
        self.remove([])
        self._written += 1
        name = f"{self._written}.kv"
        try:
            with open(name, "xb", opener=self._lock.open) as stream:
                stream.write(data.data)
        except OSError:
            with contextlib.suppress(OSError):
                self.remove([name])
            raise
        return PageFile(name, data.size, _checksum(key, data))

    def read(self, key: bytes, file: PageFile) -> Bytes:
        """Reads a page, and raises DamagedPageFile if its size or its checksum is wrong."""
        data = np.empty(file.size, np.uint8)
        with open(file.name, "rb", opener=self._lock.open) as stream:
            size = stream.readinto(data.data)
        if size != file.size or _checksum(key, data) != file.checksum:
            raise DamagedPageFile(f"{file.name} is damaged")
        return data

    def remove(self, names: list[str]) -> None:
        """Removes files. Those that cannot be removed now are tried again with the next call."""
        self._to_remove += names
        while self._to_remove:
            self._lock.unlink(self._to_remove[-1])
            self._to_remove.pop()

    def close(self) -> None:
        """Removes the directory and its files, as far as it can."""
        with contextlib.suppress(OSError):
            self._lock.clear()


class _DirectoryLock:
    """An exclusive lock on one of this user's directories.

    Files are reached through the directory's descriptor, and never through a symbolic link.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with contextlib.ExitStack() as stack:
            self._directory_fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            stack.callback(os.close, self._directory_fd)
            if os.fstat(self._directory_fd).st_uid != os.getuid():
                raise PermissionError(f"{path} is another user's")

            lock = self.open(LOCK, os.O_RDWR | os.O_CREAT)
            stack.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(lock).st_nlink == 0:
                raise FileNotFoundError(f"{path} has been removed")
            self._descriptors = stack.pop_all()

    def open(self, name: str, flags: int) -> int:
        return os.open(name, flags | os.O_NOFOLLOW, 0o600, dir_fd=self._directory_fd)

    def unlink(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(name, dir_fd=self._directory_fd)

    def clear(self) -> None:
        """Removes pd's files and the directory, and releases the lock. A directory with other files in it stays."""
        with self._descriptors:
            names = [entry.name for entry in os.scandir(self._directory_fd)]
            for name in (*filter(FILE_PATTERN.fullmatch, names), LOCK):
                self.unlink(name)
            self._directory_fd = -1  # The number may be reused once the descriptor is closed.
        self.path.rmdir()


def _lock_new_directory(parent: Path) -> _DirectoryLock:
    """Creates a directory with a random name, and locks it."""
    for _ in range(LOCK_ATTEMPTS):
        path = parent / f"pd-offload-{secrets.token_hex(8)}"
        path.mkdir(mode=0o700)
        with contextlib.suppress(FileNotFoundError, BlockingIOError):
            return _DirectoryLock(path)
    raise OSError("other processes keep removing this node's directory")


def _checksum(key: bytes, data: Bytes) -> bytes:
    checksum = xxhash.xxh3_128(key)
    checksum.update(data.data)
    return checksum.digest()


def on_disk(size: int) -> int:
    """Returns the space that a file of this size takes, in whole blocks."""
    return size + -size % BLOCK_BYTES


@dataclass(eq=False)
class DiskJob:
    """A batch of reads or writes. A disk thread fills it in, and no other thread looks until `future` is done."""

    began_at: float
    files: dict[bytes, PageFile]  # those to read, or those written
    pages: dict[bytes, Bytes]  # those read, or those to write
    seconds: float = 0.0
    future: Future[None] = field(init=False)
    has_ended: bool = False  # set by the engine's thread, once it has seen that `future` is done


class DiskTier:
    """Indexes the pages on disk under a size cap, and hands reads and writes to two threads. No method blocks."""

    def __init__(
        self,
        directory: DiskDirectory,
        cap_bytes: int,
        events: Counter[str],
        now: Callable[[], float] = time.monotonic,
        threads: tuple[Executor, Executor] | None = None,
    ) -> None:
        self.directory = directory
        self.files: OrderedDict[bytes, PageFile] = OrderedDict()  # oldest first
        self.read_rate = BandwidthEstimator(now)
        self.writing: DiskJob | None = None
        self.on_loss: Callable[[bytes], None] = lambda key: None
        """Called when the tier has dropped a page of its own accord, for lack of room or after a failed read."""
        self.wake: Callable[[], object] = lambda: None
        """Called on another thread when a job is done."""

        self._cap_bytes = cap_bytes
        self._full_bytes = cap_bytes  # how much the directory held when a write last failed
        self._used_bytes = 0
        self._events = events
        self._now = now
        self._reader, self._writer = threads or (ThreadPoolExecutor(1, "read"), ThreadPoolExecutor(1, "write"))
        self._reads: list[DiskJob] = []
        self._to_remove: list[str] = []
        self._failed_at = -math.inf
        self._warned_at = -math.inf

    @property
    def room_bytes(self) -> int:
        """How much the directory may hold now. For a while after a failed write, that is what it held then."""
        return self._full_bytes if self._now() - self._failed_at < RETRY_S else self._cap_bytes

    @property
    def is_stalled(self) -> bool:
        """Whether a job has been running for STALL_S or longer."""
        late = (job for job in (self.writing, *self._reads) if job and self._now() - job.began_at >= STALL_S)
        return not all(job.future.done() for job in late)

    def write(self, pages: dict[bytes, Bytes]) -> None:
        """Starts writing pages, which must fit `room_bytes`.

        The oldest files make way. The same job removes them, and the files that were discarded since the last write.
        """
        assert self.writing is None
        needed = sum(on_disk(data.size) for data in pages.values())
        while pages and self.files and self._used_bytes + needed > self.room_bytes:
            self._lose(next(iter(self.files)), "offload_dropped")
        if pages or self._to_remove:
            to_remove, self._to_remove = self._to_remove, []
            self.writing = self._start(self._writer, partial(self._write, to_remove), {}, pages)

    def end_write(self) -> DiskJob | None:
        """Returns the write that has just ended, if one has, and adds its files to the index."""
        job = self.writing
        if job is None or not job.future.done():
            return None

        self.writing = None
        self.files.update(job.files)
        self._used_bytes += sum(on_disk(file.size) for file in job.files.values())
        self._events["offload_written"] += len(job.files)
        if error := job.future.exception():
            self._failed_at = self._now()
            self._full_bytes = self._used_bytes
            self._events["offload_write_errors"] += 1
            self._warn("write to", error)
        return job

    def read(self, keys: list[bytes]) -> DiskJob | None:
        """Starts reading pages, or returns None if too many reads are under way. A read stops at the first bad file."""
        if len(self._reads) >= MAX_READS:
            return None
        self._reads.append(self._start(self._reader, self._read, {key: self.files[key] for key in keys}, {}))
        return self._reads[-1]

    def end_reads(self) -> None:
        """Marks finished reads as ended, and drops each file that could not be read."""
        for job in [job for job in self._reads if job.future.done()]:
            self._reads.remove(job)
            job.has_ended = True
            if job.pages:
                self.read_rate.add(sum(data.size for data in job.pages.values()), job.seconds)
            if error := job.future.exception():
                key = next(key for key in job.files if key not in job.pages)
                if self.files.get(key) is job.files[key]:  # Else it was removed on purpose.
                    self._lose(key, "offload_read_errors")
                    self._warn("read from", error)

    def discard(self, key: bytes) -> None:
        """Removes a page from the index. Its file goes with the next write."""
        file = self.files.pop(key)
        self._used_bytes -= on_disk(file.size)
        self._to_remove.append(file.name)

    def close(self) -> Future[None]:
        """Removes the directory, after the write that is under way."""
        return self._writer.submit(self.directory.close)

    def _lose(self, key: bytes, event: str) -> None:
        self.discard(key)
        self._events[event] += 1
        self.on_loss(key)

    def _warn(self, verb: str, error: BaseException) -> None:
        if self._now() - self._warned_at >= RETRY_S:
            self._warned_at = self._now()
            log.warning("could not %s %s, so some pages will be computed again: %s", verb, self.directory.path, error)

    def _start(
        self, thread: Executor, work: Callable[[DiskJob], None], files: dict[bytes, PageFile], pages: dict[bytes, Bytes]
    ) -> DiskJob:
        job = DiskJob(self._now(), files, pages)
        job.future = thread.submit(work, job)
        job.future.add_done_callback(lambda _: self.wake())
        return job

    def _write(self, to_remove: list[str], job: DiskJob) -> None:
        self.directory.remove(to_remove)
        for key, data in job.pages.items():
            job.files[key] = self.directory.write(key, data)

    def _read(self, job: DiskJob) -> None:
        began_at = self._now()
        for key, file in job.files.items():
            job.pages[key] = self.directory.read(key, file)
            job.seconds = self._now() - began_at
