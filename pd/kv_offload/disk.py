"""A node's private folder of pages, inside one that nodes may share. Every call here can block.

A node locks its folder for as long as it lives, so the next to start can tell a dead node's files and remove them.
A file is a page's bare bytes. Its checksum stays in the node's memory, so no other process's file can pass for it.

The folder as the engine's thread sees it: an index under a cap, and jobs that other threads do. It never waits.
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

OWN_FOLDER = re.compile(r"pd-offload-[0-9a-f]{16}")
OWN_FILE = re.compile(r"[0-9]+\.kv")
LOCK = "lock"
CLAIMS = 5
"""A node that starts at the same moment may take a new folder, not yet locked, for a dead node's."""


class DamagedPageFile(OSError):
    """A file is not what was written."""


@dataclass(frozen=True)
class PageFile:
    name: str
    size: int
    checksum: bytes


def offload_directory(settings: EngineSettings) -> Path:
    return settings.offload_dir or cache_directory(settings.cache_dir) / "offload"


@contextlib.contextmanager
def cleanup_on_exit(settings: EngineSettings) -> Iterator[None]:
    """For a process that kills its nodes as it ends."""
    with contextlib.ExitStack() as stack:
        if settings.offload:
            stack.callback(remove_stale_directories, offload_directory(settings))
        yield


def remove_stale_directories(parent: Path) -> None:
    """Removes what this user's dead nodes have left."""
    for path in parent.glob("pd-offload-*"):
        if OWN_FOLDER.fullmatch(path.name):
            with contextlib.suppress(OSError):  # Its node is alive, or it is not this user's.
                _DirectoryLock(path).clear()


class DiskDirectory:
    """One thread writes and removes. Another may read."""

    def __init__(self, parent: Path) -> None:
        parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        remove_stale_directories(parent)
        self._claim = _claim_new(parent)
        self.path = self._claim.path
        self._written = 0
        self._unwanted: list[str] = []

    def write(self, key: bytes, data: Bytes) -> PageFile:
        """Only once all that should be gone is, so that the cap holds."""
        self.remove([])
        self._written += 1
        name = f"{self._written}.kv"
        try:
            with open(name, "xb", opener=self._claim.open) as stream:
                stream.write(data.data)
        except OSError:
            with contextlib.suppress(OSError):
                self.remove([name])
            raise
        return PageFile(name, data.size, _checksum(key, data))

    def read(self, key: bytes, file: PageFile) -> Bytes:
        data = np.empty(file.size, np.uint8)
        with open(file.name, "rb", opener=self._claim.open) as stream:
            size = stream.readinto(data.data)
        if size != file.size or _checksum(key, data) != file.checksum:
            raise DamagedPageFile(f"{file.name} is damaged")
        return data

    def remove(self, names: list[str]) -> None:
        """What cannot be removed now is tried again with the next call."""
        self._unwanted += names
        while self._unwanted:
            self._claim.unlink(self._unwanted[-1])
            self._unwanted.pop()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._claim.clear()


class _DirectoryLock:
    """The lock on a folder of this user's. Files are reached through its descriptor, and never through a link."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with contextlib.ExitStack() as stack:
            self._folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            stack.callback(os.close, self._folder)
            if os.fstat(self._folder).st_uid != os.getuid():
                raise PermissionError(f"{path} is another user's")

            lock = self.open(LOCK, os.O_RDWR | os.O_CREAT)
            stack.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(lock).st_nlink == 0:
                raise FileNotFoundError(f"{path} has been removed")
            self._descriptors = stack.pop_all()

    def open(self, name: str, flags: int) -> int:
        return os.open(name, flags | os.O_NOFOLLOW, 0o600, dir_fd=self._folder)

    def unlink(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(name, dir_fd=self._folder)

    def clear(self) -> None:
        """Ends the claim. A folder that holds anything but pd's files stays."""
        with self._descriptors:
            names = [entry.name for entry in os.scandir(self._folder)]
            for name in (*filter(OWN_FILE.fullmatch, names), LOCK):
                self.unlink(name)
            self._folder = -1  # Its number may be given to another.
        self.path.rmdir()


def _claim_new(parent: Path) -> _DirectoryLock:
    for _ in range(CLAIMS):
        path = parent / f"pd-offload-{secrets.token_hex(8)}"
        path.mkdir(mode=0o700)
        with contextlib.suppress(FileNotFoundError, BlockingIOError):
            return _DirectoryLock(path)
    raise OSError("other processes keep removing this node's folder")


def _checksum(key: bytes, data: Bytes) -> bytes:
    checksum = xxhash.xxh3_128(key)
    checksum.update(data.data)
    return checksum.digest()


BLOCK_BYTES = 4096
MAX_READS = 4
STALL_S = 2.0
"""Once a job has taken this long, nothing waits for the disk until that job ends."""

RETRY_S = 30.0
"""After a write has failed, the folder does not grow for this long."""

log = logging.getLogger(__name__)


def on_disk(size: int) -> int:
    return size + -size % BLOCK_BYTES


@dataclass(eq=False)
class DiskJob:
    """Its thread fills it in. Nobody looks before `future` is done."""

    began_at: float
    files: dict[bytes, PageFile]  # those to read, or those written
    pages: dict[bytes, Bytes]  # those read, or those to write
    seconds: float = 0.0
    future: Future[None] = field(init=False)
    has_ended: bool = False  # for the engine's thread


class DiskTier:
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
        self.wake: Callable[[], object] = lambda: None
        """Called on another thread when a job is done."""

        self._cap_bytes = self._full_bytes = cap_bytes
        self._used_bytes = 0
        self._events = events
        self._now = now
        self._reader, self._writer = threads or (ThreadPoolExecutor(1, "read"), ThreadPoolExecutor(1, "write"))
        self._reads: list[DiskJob] = []
        self._unwanted: list[str] = []
        self._failed_at = -math.inf
        self._warned_at = -math.inf

    @property
    def room_bytes(self) -> int:
        """What the folder may hold now."""
        return self._full_bytes if self._now() - self._failed_at < RETRY_S else self._cap_bytes

    @property
    def is_stalled(self) -> bool:
        late = (job for job in (self.writing, *self._reads) if job and self._now() - job.began_at >= STALL_S)
        return not all(job.future.done() for job in late)

    def write(self, pages: dict[bytes, Bytes]) -> None:
        """They must fit `room_bytes`. The oldest files make way, and so do those that were discarded."""
        assert self.writing is None
        needed = sum(on_disk(data.size) for data in pages.values())
        while pages and self.files and self._used_bytes + needed > self.room_bytes:
            self._lose(next(iter(self.files)), "offload_dropped")
        if pages or self._unwanted:
            unwanted, self._unwanted = self._unwanted, []
            self.writing = self._start(self._writer, partial(self._write, unwanted), {}, pages)

    def end_write(self) -> DiskJob | None:
        """The write that has just ended, if one has. Its files are now in the index."""
        job = self.writing
        if job is None or not job.future.done():
            return None

        self.writing = None
        self.files.update(job.files)
        self._used_bytes += sum(on_disk(file.size) for file in job.files.values())
        self._events["offload_written"] += len(job.files)
        if error := job.future.exception():
            self._failed_at, self._full_bytes = self._now(), self._used_bytes
            self._events["offload_write_errors"] += 1
            self._warn("write to", error)
        return job

    def read(self, keys: list[bytes]) -> DiskJob | None:
        """None while too many are under way. A read stops at the first file that fails."""
        if len(self._reads) >= MAX_READS:
            return None
        self._reads.append(self._start(self._reader, self._read, {key: self.files[key] for key in keys}, {}))
        return self._reads[-1]

    def end_reads(self) -> None:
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
        file = self.files.pop(key)
        self._used_bytes -= on_disk(file.size)
        self._unwanted.append(file.name)

    def close(self) -> Future[None]:
        """Removes the folder, after the write that is under way."""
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

    def _write(self, unwanted: list[str], job: DiskJob) -> None:
        self.directory.remove(unwanted)
        for key, data in job.pages.items():
            job.files[key] = self.directory.write(key, data)

    def _read(self, job: DiskJob) -> None:
        began_at = self._now()
        for key, file in job.files.items():
            job.pages[key] = self.directory.read(key, file)
            job.seconds = self._now() - began_at
